"""Tiny checkpoints of each family, with a tokenizer and a ChatML template. Needs no torch."""

import itertools
import json
import string
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.families import tiny_tensors
from support.tensors import Tensor, Tensors, write_tensors
from support.weights import Config

ABSENT = object()  # as a setting's value: leave the key out of the config

TOKENIZER_SIZE = 320
CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]  # the last three ids
END_TOKEN = TOKENIZER_SIZE - 1

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)

COMMON: Config = {
    "vocab_size": TOKENIZER_SIZE,
    "num_hidden_layers": 2,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-3,
    "rope_theta": 50000.0,
    "bos_token_id": None,
    "eos_token_id": END_TOKEN,
}

FAMILIES: dict[str, Config] = {
    # Three query heads to a KV head, and no head_dim.
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": 192,
        "intermediate_size": 320,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
    # A tied head, and more logits than the tokenizer has tokens: not a multiple of 16.
    "qwen3": {
        "architectures": ["Qwen3ForCausalLM"],
        "vocab_size": 331,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "qwen3_moe": {
        "architectures": ["Qwen3MoeForCausalLM"],
        "hidden_size": 128,
        "intermediate_size": 192,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "num_experts": 12,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
    },
}

DELTA_RULE: Config = {
    "hidden_size": 128,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": ABSENT,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000.0,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}

SHARED_EXPERT: Config = {
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}

HYBRIDS: dict[str, Config] = {
    # Delta, attention, delta.
    "qwen3_5": {
        **DELTA_RULE,
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "num_hidden_layers": 3,
        "full_attention_interval": 2,
        "intermediate_size": 192,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    # Delta, delta, attention.
    "qwen3_5_moe": {
        **DELTA_RULE,
        **SHARED_EXPERT,
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    # Delta, n-grams and delta, sparse attention that leaves rows out from the 68th token on.
    "qwen4_exp": {
        **DELTA_RULE,
        **SHARED_EXPERT,
        "model_type": "qwen4_exp_text",
        "architectures": ["Qwen4ExpForCausalLM"],
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 3,
        "output_gate_type": "sigmoid",
        "hc_count": 4,
        "hc_lowrank": 64,
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_compress_ratio": 4,
        "indexer_budget": 64,
        "ple_layer_ids": [2],
        "ple_embed_dim": 192,
        "ple_conv_kernel_size": 4,
        "ngram_size": 3,
        "heads_per_ngram": 3,
        "ngram_vocab_size_base": 500,
        "split_ngram_parts": 12,
    },
}

SCORED_EXPERTS: Config = {
    "hidden_size": 128,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 64,
}

WEIGHTED_INDEXER: Config = {"index_n_heads": 6, "index_head_dim": 128, "q_lora_rank": 64}

# Those with windows or latents. Their heads have the real sizes, and their windows are shorter.
WINDOWS_AND_LATENTS: dict[str, Config] = {
    "gpt_oss": {
        "architectures": ["GptOssForCausalLM"],
        "hidden_size": 192,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 24,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
    # Each setting as Xiaomi spells it, and as transformers does.
    "mimo_v2_flash": {
        **SCORED_EXPERTS,
        "architectures": ["MiMoV2FlashForCausalLM"],
        "num_hidden_layers": 3,
        "intermediate_size": 192,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "swa_num_key_value_heads": 2,
        "head_dim": 192,
        "v_head_dim": 128,
        "sliding_window": 70,
        "attention_value_scale": 0.612,
        "hybrid_layer_pattern": [0, 1, 1],
        "moe_layer_freq": [0, 1, 1],
        "swa_rope_theta": 300.0,
        "rope_parameters": {
            "full_attention": {"rope_type": "default", "rope_theta": 50000.0},
            "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
        },
    },
    # Its sparse attention leaves rows out from the 68th token on.
    "glm5_next": {
        **SCORED_EXPERTS,
        **WEIGHTED_INDEXER,
        "architectures": ["Glm5NextForConditionalGeneration"],
        "rope_theta": ABSENT,
        "pad_token_id": None,
        "num_hidden_layers": 3,
        "layer_types": ["linear_attention", "deepseek_sparse_attention", "linear_attention"],
        "mlp_layer_types": ["dense", "sparse", "sparse"],
        "intermediate_size": 192,
        "n_shared_experts": 1,
        "routed_scaling_factor": 1.4,
        "swiglu_limit": 1.5,
        "hc_mult": 4,
        "num_attention_heads": 3,
        "num_key_value_heads": 3,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 256,
        "v_head_dim": 256,
        "index_kpool": 4,
        "index_topk": 64,
        "linear_attn_config": {"num_heads": 2, "head_dim": 128, "gate_lower_bound": -5.0},
        "vision_config": {
            "depth": 1,
            "hidden_size": 16,
            "num_heads": 1,
            "intermediate_size": 16,
            "out_hidden_size": 16,
            "projection_intermediate_size": 16,
        },
    },
    "deepseek_v4": {
        **SCORED_EXPERTS,
        **WEIGHTED_INDEXER,
        "architectures": ["DeepseekV4ForCausalLM"],
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128, 0],
        "num_hash_layers": 1,
        "n_shared_experts": 1,
        "swiglu_limit": 1.5,
        "hc_mult": 4,
        "num_attention_heads": 4,
        "head_dim": 512,
        "qk_rope_head_dim": 64,
        "o_groups": 2,
        "o_lora_rank": 64,
        "sliding_window": 20,
        "index_topk": 12,
        "rope_theta": 300.0,
        "compress_rope_theta": 5000.0,
        "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 256},
    },
}


def tiny_config(family: str, **settings: Any) -> Config:
    config = (
        {"model_type": family}
        | COMMON
        | (FAMILIES | HYBRIDS | WINDOWS_AND_LATENTS)[family]
        | settings
    )
    return {key: value for key, value in config.items() if value is not ABSENT}


def stack_experts(tensors: Tensors) -> Tensors:
    """Fuses each layer's experts into the 3-D tensors gate_up_proj and down_proj."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for router in [name for name in tensors if name.endswith(".gate.weight")]:
        scope = router.removesuffix("gate.weight") + "experts"
        for fused, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            experts = [
                np.concatenate([tensors[f"{scope}.{expert}.{p}_proj.weight"].data for p in parts])
                for expert in range(len(tensors[router].data))
            ]
            stacked[f"{scope}.{fused}"] = Tensor(tensors[router].dtype, np.stack(experts))
    return stacked


def write_tokenizer(folder: Path) -> None:
    """Byte-level BPE: the 256 bytes, a few pairs, and the control tokens."""
    space = "Ġ"
    pairs = itertools.chain(
        itertools.product(space, string.ascii_lowercase), itertools.product("thensr", "aeiouh")
    )
    merges = list(itertools.islice(pairs, TOKENIZER_SIZE - 256 - len(CONTROL_TOKENS)))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(CONTROL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": CONTROL_TOKENS[-1],
        "chat_template": CHAT_TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_model(folder: Path, config: Config, tensors: Tensors | None, shards: int = 1) -> Path:
    """Writes no tokenizer, and with no tensors the config alone."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, indent=2))
    if tensors is not None:
        write_tensors(folder, tensors, shards)
    return folder


def write_tiny_model(
    folder: Path, family: str, *, tokenizer: bool = True, seed: int = 0, **settings: Any
) -> Path:
    """BF16 weights. The settings replace those of the family's config."""
    config = tiny_config(family, **settings)
    write_model(folder, config, tiny_tensors(config, seed=seed))
    if tokenizer:
        write_tokenizer(folder)
    return folder
