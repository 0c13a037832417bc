"""The checkpoints, with tensors and settings named as their makers publish them."""

import re
from dataclasses import dataclass
from pathlib import Path

from support.families import MAKERS, SINK, Shared, tiny_tensors
from support.tensors import Tensors
from support.tiny import stack_experts, tiny_config, write_model, write_tokenizer
from support.weights import GATE_SIZE, LOGIT_SIZE, Config, Maker

SEED = 1  # not the target's, whose tensors have the same names
RANK = 64
MASK_TOKEN = 300


@dataclass(frozen=True)
class Case:
    family: str  # the target's
    method: str
    model: Path
    drafter: Path | None  # of one that is not part of the target's checkpoint
    reference: Path  # what transformers loads: the target alone, and a built-in drafter's layers


# ---- Drafters in the target's checkpoint ----

# Such a drafter's layers are those of its family, so they are made as a model with these settings.
QWEN_LAYER: Config = {"num_hidden_layers": 1, "full_attention_interval": 1}
WINDOW_LAYER: Config = {"num_hidden_layers": 1, "compress_ratios": [0], "num_hash_layers": 0}
STACKS: dict[str, Config] = {
    "qwen3_5-mtp": QWEN_LAYER,
    "qwen3_5_moe-mtp": QWEN_LAYER,
    "qwen4_exp-mtp": QWEN_LAYER | {"ple_layer_ids": []},
    "glm5_next-mtp": {
        "num_hidden_layers": 1,
        "layer_types": ["deepseek_sparse_attention"],
        "mlp_layer_types": ["sparse"],
    },
    "deepseek_v4-mtp": WINDOW_LAYER,
    "mimo_v2_flash-mtp": {
        "num_hidden_layers": 1,
        "hybrid_layer_pattern": [1],
        "moe_layer_freq": [0],
        "layer_types": ["sliding_attention"],
        "mlp_layer_types": ["dense"],
    },
    "deepseek_v4-dspark": WINDOW_LAYER | {"num_hidden_layers": 3, "compress_ratios": [0, 0, 0]},
}

# From that model's names to the published ones. The first match counts; the rest is not stored.
QWEN_NAMES = {r"model\.(layers|norm|hyper_connection_mixer)": r"mtp.\1"}
PUBLISHED: dict[str, dict[str, str]] = {
    "qwen3_5-mtp": QWEN_NAMES,
    "qwen3_5_moe-mtp": QWEN_NAMES,
    "qwen4_exp-mtp": QWEN_NAMES,
    "glm5_next-mtp": {
        r"(model\.language_model\.layers)\.0\.(?!hc_)": r"\1.3.",
        r"(model\.language_model)\.norm": r"\1.layers.3.shared_head.norm",
    },
    "deepseek_v4-mtp": {"layers": "mtp", "(norm|hc_head)": r"mtp.0.\1"},
    "mimo_v2_flash-mtp": {
        r"model\.layers\.0\.post_attention": "model.mtp.layers.0.pre_mlp",
        r"model\.layers": "model.mtp.layers",
        r"model\.norm": "model.mtp.layers.0.final_layernorm",
    },
    "deepseek_v4-dspark": {"layers": "mtp", "(norm|hc_head)": r"mtp.2.\1"},
}

# The norm of the embedding, the norm of the target's state, and one projection or one for each.
QWEN_NORMS = ("mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden")
JOINED = ("enorm", "hnorm", "eh_proj")
FUSIONS: dict[str, tuple[str, ...]] = {
    "qwen3_5": (*QWEN_NORMS, "mtp.fc"),
    "qwen3_5_moe": (*QWEN_NORMS, "mtp.fc"),
    "qwen4_exp": (*QWEN_NORMS, "mtp.fc_embedding", "mtp.fc_hidden"),
    "glm5_next": tuple(f"model.language_model.layers.3.{name}" for name in JOINED),
    "deepseek_v4": ("mtp.0.enorm", "mtp.0.hnorm", "mtp.0.e_proj", "mtp.0.h_proj"),
    "mimo_v2_flash": tuple(f"model.mtp.layers.0.{name}" for name in JOINED),
}

TARGET_SETTINGS: dict[str, Config] = {
    "qwen3_5-mtp": {"mtp_num_hidden_layers": 1},
    "qwen3_5_moe-mtp": {"mtp_num_hidden_layers": 1},
    "qwen4_exp-mtp": {"mtp_num_hidden_layers": 1},
    "glm5_next-mtp": {"num_nextn_predict_layers": 1},
    "deepseek_v4-mtp": {"num_nextn_predict_layers": 1},
    "deepseek_v4-dspark": {
        "num_nextn_predict_layers": 1,  # as published, although there are three
        "dspark_block_size": 5,
        "dspark_noise_token_id": MASK_TOKEN,
        "dspark_target_layer_ids": [1, 2],
        "dspark_markov_rank": RANK,
    },
    "qwen3-dflash": {"num_hidden_layers": 4},
    "qwen3-dspark": {"num_hidden_layers": 4},
}


def fusion(maker: Maker, family: str) -> None:
    embedding_norm, state_norm, *projections = FUSIONS[family]
    hidden = maker.hidden
    maker.norm(embedding_norm, hidden)
    maker.norm(state_norm, hidden * maker.config.get("hc_count", 1))
    for module in projections:
        maker.linear(module, (hidden, 2 * hidden // len(projections)), 1)


def dspark_heads(maker: Maker, scope: str, bias: bool) -> None:
    codes = (maker.config["vocab_size"], RANK)
    maker.linear(f"{scope}markov_head.markov_w1", codes, RANK**0.5)
    maker.linear(f"{scope}markov_head.markov_w2", codes, LOGIT_SIZE / 2)
    maker.linear(f"{scope}confidence_head.proj", (1, maker.hidden + RANK), 0.3, bias)


def built_in_tensors(name: str, case: Case, config: Config) -> Tensors:
    stack_config = config | STACKS[name]
    stack = tiny_tensors(stack_config, seed=SEED)
    write_model(case.reference / "stack", stack_config, stack)

    maker = MAKERS.get(case.family, Maker)(config, "BF16", SEED)
    for old, tensor in stack.items():
        for pattern, new in PUBLISHED[name].items():
            if match := re.match(pattern, old):
                maker.tensors[match.expand(new) + old[match.end() :]] = tensor
                break
    if case.method == "mtp":
        fusion(maker, case.family)
    else:
        taps = len(config["dspark_target_layer_ids"])
        maker.linear("mtp.0.main_proj", (maker.hidden, taps * maker.hidden), 1)
        maker.norm("mtp.0.main_norm", maker.hidden)
        dspark_heads(maker, "mtp.2.", bias=False)
    return stack_experts(maker.tensors) if case.family == "qwen4_exp" else maker.tensors


# ---- Drafters in a folder of their own ----

BLOCK_DRAFTER: Config = {
    "architectures": ["DFlashDraftModel"],
    "model_type": "qwen3",
    "num_hidden_layers": 2,
    "intermediate_size": 192,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "hidden_act": "silu",
    "attention_bias": False,
    "rms_norm_eps": 1e-2,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
}
ROPE: Config = {"rope_parameters": {"rope_type": "default", "rope_theta": 2000.0}}
TAPS: Config = {"block_size": 8, "mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1]}
DFLASH2: Config = {
    **ROPE,
    "architectures": ["DFlash2DraftModel"],
    "is_causal": False,
    "layer_types": ["sliding_attention"] * 2,
    "use_sliding_window": True,
    "sliding_window": 40,
    "dflash_config": {
        **TAPS,
        "conv_kernel_size": 2,
        "conv_group_size": 16,
        "selector_rank": RANK,
        "selector_top_k": 16,
    },
}
SEPARATE: dict[str, Config] = {
    # The older spelling.
    "qwen3-dflash": {
        "head_dim": 64,
        "rope_theta": 2000.0,
        "block_size": 16,
        "layer_types": ["full_attention"] * 2,
        "dflash_config": {"mask_token_id": MASK_TOKEN, "target_layer_ids": [0, 1, 2]},
    },
    # With nothing said, the sliding layer is causal and the other is not.
    "qwen3_5_moe-dflash": {
        **ROPE,
        "layer_types": ["sliding_attention", "full_attention"],
        "use_sliding_window": True,
        "sliding_window": 40,
        "dflash_config": TAPS | {"block_size": 16},
    },
    # It taps the target's last layer, and has a mask vector of its own.
    "mimo_v2_flash-dflash": {
        "v_head_dim": 128,
        "partial_rotary_factor": 0.5,
        "rope_theta": 2000,
        "sliding_window": 40,
        "block_size": 8,
        "dflash_config": {
            **TAPS,
            "target_layer_ids": [0, 2],
            "use_swa": True,
            "swa_window_size": 40,
            "backbone_rotary_base": 50000,
            "attention_value_scale": 0.612,
            "attention_sink_bias": True,
        },
    },
    "glm5_next-dflash2": DFLASH2,
    "qwen4_exp-dflash2": DFLASH2,
    "qwen3-dspark": {
        **ROPE,
        "architectures": ["Qwen3DSparkModel"],
        "layer_types": ["full_attention"] * 2,
        "block_size": 7,
        "mask_token_id": MASK_TOKEN,
        "target_layer_ids": [0, 2],
        "markov_rank": RANK,
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    },
}


def flattened(config: Config) -> Config:
    return config | config.get("dflash_config", {})


def convolution(maker: Shared, module: str) -> None:
    taps, group = maker.config["conv_kernel_size"], maker.config["conv_group_size"]
    maker.vector(f"{module}.base_kernel", (2, taps, maker.hidden), 0.4, mean=0.4)
    shape = (2 * taps * maker.hidden // group, maker.hidden)
    maker.linear(f"{module}.kernel_projection", shape, 0.3)


def separate_tensors(config: Config) -> Tensors:
    maker = Shared(config, "BF16", SEED)
    hidden = maker.hidden
    maker.linear("fc", (hidden, len(config["target_layer_ids"]) * hidden), 1)
    maker.norm("hidden_norm", hidden)
    maker.norm("norm", hidden)
    for layer in range(config["num_hidden_layers"]):
        scope = f"layers.{layer}"
        maker.layer(scope, layer)
        if config.get("attention_sink_bias"):
            heads = config["num_attention_heads"]
            maker.vector(f"{scope}.self_attn.attention_sink_bias", heads, 1, mean=SINK)
        if "conv_kernel_size" in config:
            convolution(maker, f"{scope}.attention_conv")
            convolution(maker, f"{scope}.mlp_conv")
    if "selector_rank" in config:
        codes = (config["vocab_size"], RANK)
        maker.vector("candidate_selector.predecessor_codebook", codes, 1)
        maker.bare_linear("candidate_selector.successor_codebook", codes, GATE_SIZE)
        maker.linear("candidate_selector.hidden_projection", (RANK, hidden), 1)
    if "markov_rank" in config:
        dspark_heads(maker, "", bias=True)
    return maker.tensors


def write_mask_vector(folder: Path, hidden: int) -> None:
    import torch

    vector = torch.randn(hidden, generator=torch.Generator().manual_seed(SEED))
    saved = {"mask_token_id": MASK_TOKEN, "embedding": vector.bfloat16()}
    torch.save(saved, folder / "mask_embedding.pt")


def write_separate(name: str, folder: Path, target: Config) -> None:
    config = BLOCK_DRAFTER | SEPARATE[name]
    config |= {key: target[key] for key in ("hidden_size", "vocab_size")}
    config["num_target_layers"] = target["num_hidden_layers"]
    write_model(folder, config, separate_tensors(flattened(config)))
    if target["model_type"] == "mimo_v2_flash":
        write_mask_vector(folder, config["hidden_size"])


# ---- Both ----

CASES = [*STACKS, *SEPARATE]


def write_case(name: str, folder: Path, **settings: int) -> Case:
    """BF16 weights, and the tiny tokenizer."""
    family, method = name.removesuffix("2").split("-")
    model, drafter = folder / "model", None
    if name in SEPARATE:
        drafter = model / "dflash" if family == "mimo_v2_flash" else folder / "drafter"
    case = Case(family, method, model, drafter, folder / "reference")

    config = tiny_config(family, **TARGET_SETTINGS.get(name, {}), **settings)
    tensors = tiny_tensors(config)
    write_model(case.reference / "target", config, tensors)
    if drafter:
        write_separate(name, drafter, config)
    else:
        tensors |= built_in_tensors(name, case, config)
    write_tokenizer(write_model(model, config, tensors))
    return case
