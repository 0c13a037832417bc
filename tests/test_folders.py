"""Model folders as they really come, against transformers; and broken ones, refused by name."""

import json

import numpy as np
import pytest

from support import fp4
from support.oracle import check_tightly, load_oracle, prompt_with_ends, score
from support.server import refusal
from support.tensors import Tensor, read_tensors
from support.tiny import (
    ABSENT,
    END_TOKEN,
    HYBRIDS,
    TOKENIZER_SIZE,
    stack_experts,
    tiny_config,
    tiny_tensors,
    write_model,
    write_tokenizer,
)

FLAGS = ["--device", "cpu", "--dtype", "float32", "--max-num-seqs", 2, "--threads", 1]
FLAGS += ["--kv-cache-memory-bytes", 2**24]
PROMPT = prompt_with_ends(100)

HEAD = "lm_head.weight"
EMBEDDING = "model.embed_tokens.weight"
K_PROJ = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture
def scores(serve):
    return lambda folder, *flags: score(serve(folder, *FLAGS, *flags), PROMPT, 8)


@pytest.fixture
def check(scores):
    def check_folder(folder, oracle_folder=None):
        check_tightly(load_oracle(oracle_folder or folder), scores(folder))

    return check_folder


def yarn(**settings):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 1024}
    return {"rope_scaling": scaling | settings}


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 128,
}
MINIMAL = dict.fromkeys(
    ["rms_norm_eps", "rope_theta", "max_position_embeddings", "tie_word_embeddings"], ABSENT
)
HYBRID_MINIMAL = {"num_hidden_layers": 4} | dict.fromkeys(
    ["full_attention_interval", "rope_parameters", "head_dim"]
    + ["linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"],
    ABSENT,
)
SPARSE_MINIMAL = dict.fromkeys(
    ["output_gate_type", "hc_count", "ple_embed_dim", "ple_conv_kernel_size", "ngram_size"], ABSENT
)
PARTIAL_YARN = yarn(rope_theta=50000.0, partial_rotary_factor=0.25)["rope_scaling"]

CONFIGS = {
    "rope_parameters": (
        "qwen3",
        {"rope_theta": ABSENT, "rope_parameters": {"rope_type": "default", "rope_theta": 700.0}},
    ),
    "linear_by_type": ("llama", {"rope_scaling": {"type": "linear", "factor": 2.5}}),
    "llama3": ("llama", {"rope_scaling": LLAMA3}),
    "llama3_parameters": (
        "llama",
        {"rope_theta": ABSENT, "rope_parameters": LLAMA3 | {"rope_theta": 500000.0}},
    ),
    "yarn": ("qwen3", yarn()),
    "yarn_no_original": ("qwen3", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
    "yarn_original_outside": ("llama", yarn() | {"original_max_position_embeddings": 256}),
    "yarn_implied_factor": ("llama", yarn(factor=None, original_max_position_embeddings=512)),
    "yarn_ramp": ("llama", yarn(beta_fast=16.0, beta_slow=2.0, truncate=False)),
    "yarn_attention_factor": ("llama", yarn(attention_factor=0.8)),
    "yarn_mscale": ("llama", yarn(mscale=2.0, mscale_all_dim=0.5)),
    "yarn_lone_mscale": ("llama", yarn(mscale=2.0)),
    "llama_defaults": ("llama", MINIMAL | {"num_key_value_heads": ABSENT}),
    "llama_head_dim": ("llama", {"head_dim": 128, "mlp_bias": True}),
    "qwen3_defaults": ("qwen3", MINIMAL | {"head_dim": ABSENT, "num_key_value_heads": None}),
    "qwen3_bias": ("qwen3", {"attention_bias": True}),
    "qwen3_unused_window": ("qwen3", {"sliding_window": 8, "max_window_layers": 0}),
    "moe_defaults": (
        "qwen3_moe",
        MINIMAL | {"num_attention_heads": 2, "head_dim": ABSENT, "norm_topk_prob": ABSENT},
    ),
    "moe_default_top_k": ("qwen3_moe", {"num_experts_per_tok": ABSENT}),
    "moe_local_experts": ("qwen3_moe", {"num_experts": ABSENT, "num_local_experts": 5}),
    "moe_some_layers": (
        "qwen3_moe",
        {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
    "hybrid_tied_with_biases": ("qwen3_5", {"tie_word_embeddings": True, "attention_bias": True}),
    "hybrid_defaults": ("qwen3_5", MINIMAL | HYBRID_MINIMAL),
    "hybrid_moe_defaults": (
        "qwen3_5_moe",
        MINIMAL | HYBRID_MINIMAL | {"num_experts": 9, "num_experts_per_tok": ABSENT},
    ),
    "hybrid_layer_types": (
        "qwen3_5_moe",
        {"layer_types": ["full_attention", "linear_attention", "full_attention"]},
    ),
    "hybrid_unequal_widths": (
        "qwen3_5",
        {"linear_key_head_dim": 48, "linear_value_head_dim": 80, "linear_conv_kernel_dim": 3},
    ),
    "hybrid_outer_rotary_share": (
        "qwen3_5",
        {"rope_parameters": ABSENT, "rope_theta": 700.0, "partial_rotary_factor": 0.5},
    ),
    "hybrid_wide_shared_expert": ("qwen3_5_moe", {"shared_expert_intermediate_size": 192}),
    "hybrid_always_renormalizes": (
        "qwen3_5_moe",
        {"norm_topk_prob": False, "output_gate_type": "swish"},
    ),
    "gpt_oss_always_renormalizes": ("gpt_oss", {"norm_topk_prob": False}),
    "sparse_defaults": (
        "qwen4_exp",
        MINIMAL | HYBRID_MINIMAL | SPARSE_MINIMAL | {"head_dim": 64, "heads_per_ngram": 2},
    ),
    "sparse_yarn": ("qwen4_exp", {"rope_parameters": PARTIAL_YARN}),
    "sparse_two_of_each": (
        "qwen4_exp",
        {"num_hidden_layers": 4, "full_attention_interval": 2, "ple_layer_ids": [1, 3]},
    ),
    "sparse_other_sizes": (
        "qwen4_exp",
        {"hc_count": 3, "ngram_size": 4, "heads_per_ngram": 4, "ple_conv_kernel_size": 2}
        | {"indexer_n_heads": 3, "indexer_head_dim": 64, "indexer_budget": 12},
    ),
    "sparse_end_tokens": ("qwen4_exp", {"eos_token_id": [END_TOKEN, PROMPT[50]]}),
    "sparse_no_ngrams": (
        "qwen4_exp",
        {"ple_layer_ids": ABSENT, "norm_topk_prob": False, "attention_bias": True},
    ),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config(tiny_model, check, name):
    family, settings = CONFIGS[name]
    check(tiny_model(family, tokenizer=False, **settings))


def test_attn_factor_multiplies_as_in_vllm(tiny_model, check):
    same_scale = yarn(attention_factor=0.75 * (1 + 0.1 * float(np.log(4))))
    check(tiny_model("llama", **yarn(attn_factor=0.75)), tiny_model("llama", **same_scale))


@pytest.mark.parametrize("family", ["llama", "qwen3", "qwen3_moe", *HYBRIDS])
def test_saved_by_transformers(tiny_model, tmp_path, check, family):
    """In F32 and in shards, with transformers' own spelling of the config."""
    load_oracle(tiny_model(family)).save_pretrained(tmp_path, max_shard_size="500KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    check(tmp_path)


def save_with_vision_tower(text_model, folder):
    import transformers

    tower = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    tower |= {"out_hidden_size": text_model.config.hidden_size, "num_position_embeddings": 16}
    config = transformers.AutoConfig.for_model(
        text_model.config.model_type.removesuffix("_text"),
        text_config=text_model.config.to_dict(),
        vision_config=tower,
        tie_word_embeddings=text_model.config.tie_word_embeddings,
    )
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text_model.model.state_dict())
    model.lm_head.load_state_dict(text_model.lm_head.state_dict())
    model.save_pretrained(folder)


@pytest.mark.parametrize("family", HYBRIDS)
def test_vision_tower_and_drafter_are_skipped(serve, tiny_model, tmp_path, family):
    """As published: the tower, tensors for multi-token prediction, and one with a tied head."""
    oracle = load_oracle(tiny_model(family, tie_word_embeddings=family == "qwen3_5"))
    saved, folder = tmp_path / "saved", tmp_path / "published"
    save_with_vision_tower(oracle, saved)
    tensors = read_tensors(saved)
    assert "model.language_model.embed_tokens.weight" in tensors
    assert sum(name.startswith("model.visual.") for name in tensors) > 10
    tensors |= {"mtp.fc.weight": ones(128, 256), "mtp.layers.0.mlp.gate.weight": ones(8, 128)}
    write_tokenizer(write_model(folder, json.loads((saved / "config.json").read_text()), tensors))

    server = serve(folder, *FLAGS)
    check_tightly(oracle, score(server, PROMPT, 8))
    assert server.log.count("vision tower") == 1

    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [{"role": "user", "content": [image]}]
    response = server.post("/v1/chat/completions", {"messages": messages})
    assert response.status_code == 400
    assert "image" in response.json()["error"]["message"]


def test_symlinked_shards(tmp_path, check):
    config = tiny_config("qwen3_moe")
    blobs = write_model(tmp_path / "blobs", config, tiny_tensors(config), shards=3)
    snapshot = tmp_path / "snapshot"
    snapshot.mkdir()
    for blob in blobs.iterdir():
        (snapshot / blob.name).symlink_to(f"../blobs/{blob.name}")
    check(snapshot)


@pytest.mark.parametrize("stored", ["both", "head_only", "different"])
def test_tied_head(tmp_path, check, stored):
    config = tiny_config("qwen3")
    tensors = tiny_tensors(config)
    tensors[HEAD] = (tiny_tensors(config, seed=1) if stored == "different" else tensors)[EMBEDDING]
    if stored == "head_only":
        del tensors[EMBEDDING]
    check(write_model(tmp_path, config, tensors))


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_stacked_experts(tmp_path, check, scores, family):
    config = tiny_config(family)
    tensors = tiny_tensors(config)
    stacked = write_model(tmp_path / "stacked", config, stack_experts(tensors))
    check(stacked)

    # Each expert's gate and up get their own global scales, however they were stored.
    separate = write_model(tmp_path / "separate", config, tensors)
    results = [scores(folder, "--quantization", "nvfp4") for folder in (stacked, separate)]
    assert list(results[0].logprobs) == list(results[1].logprobs)


def test_old_rotary_tensors_are_ignored(tiny_model, tmp_path, check):
    config = tiny_config("llama")
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": Tensor.of(np.ones(32), "F32")}
    check(write_model(tmp_path, config, tiny_tensors(config) | stale), tiny_model("llama"))


def write_partly_nvfp4(folder, names):
    """Gives the ModelOpt checkpoint, and its values in FP32."""
    config = tiny_config("qwen3_moe")
    tensors = tiny_tensors(config)
    stored, values = fp4.modelopt_checkpoint(tensors, list(filter(names, tensors)))
    write_model(folder / "stored", config, stored, shards=2)
    recipe = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["*.self_attn.*"]}}
    (folder / "stored" / "hf_quant_config.json").write_text(json.dumps(recipe))
    return folder / "stored", write_model(folder / "values", config, values)


def test_modelopt_checkpoint_stays_as_it_is(tmp_path, check, scores):
    stored, values = write_partly_nvfp4(tmp_path, lambda name: ".experts." in name or name == HEAD)
    check(stored, values)
    plain = scores(stored)
    for name in ("nvfp4", "modelopt", "modelopt_fp4"):
        assert list(scores(stored, "--quantization", name).logprobs) == list(plain.logprobs)


def test_generation_config(serve, tmp_path):
    config = tiny_config("llama")
    write_tokenizer(write_model(tmp_path, config, tiny_tensors(config)))

    def answer(server, **fields):
        body = server.complete(PROMPT, max_tokens=12, return_token_ids=True, seed=1, **fields)
        return body["choices"][0]["token_ids"], body["choices"][0]["finish_reason"]

    server = serve(tmp_path, *FLAGS)
    greedy, _ = answer(server, temperature=0)
    assert answer(server)[0] != greedy
    end = next(index for index in range(3, 11) if greedy[index] not in greedy[:index])

    settings = {"top_k": 1, "eos_token_id": [TOKENIZER_SIZE - 3, greedy[end]]}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings))
    server = serve(tmp_path, *FLAGS)
    assert answer(server) == (greedy[: end + 1], "stop")
    assert answer(server, ignore_eos=True) == (greedy, "length")
    assert answer(server, ignore_eos=True, top_k=100)[0] != greedy


def ones(*shape, dtype="BF16"):
    return Tensor.of(np.ones(shape), dtype)


# A tensor of qwen3_moe, and what stands in its place.
BROKEN_TENSORS = {
    "missing_matrix": (K_PROJ, None),
    "missing_norm": ("model.layers.0.self_attn.q_norm.weight", None),
    "missing_expert": ("model.layers.1.mlp.experts.11.down_proj.weight", None),
    "missing_head": (HEAD, None),
    "transposed": (K_PROJ, ones(128, 64)),
    "short_norm": ("model.norm.weight", ones(64)),
    "short_vocabulary": (EMBEDDING, ones(TOKENIZER_SIZE - 1, 128)),
    "misshapen_stack": ("model.layers.0.mlp.experts.down_proj", ones(12, 64, 128)),
    "unexpected_bias": ("model.layers.0.self_attn.q_proj.bias", ones(512)),
    "unexpected_layer": ("model.layers.2.input_layernorm.weight", ones(128)),
    "unexpected_expert": ("model.layers.0.mlp.experts.12.up_proj.weight", ones(64, 128)),
    "mixed_formats": (K_PROJ, ones(64, 128, dtype="F16")),
    "not_finite": (K_PROJ, Tensor("BF16", np.full((64, 128), 0x7FC0, dtype=np.uint16))),
}


def integers(*values):
    return Tensor("I64", np.array(values, dtype=np.int64))


DELTA = "model.layers.0.linear_attn"
NGRAM = "model.layers.1.ple.ple_embedding"

# Likewise of qwen4_exp.
BROKEN_HYBRID_TENSORS = {
    "missing_decay": (f"{DELTA}.A_log", None),
    "infinite_decay": (f"{DELTA}.A_log", Tensor.of(np.full(3, 100), "F32")),
    "few_taps": (f"{DELTA}.conv1d.weight", ones(640, 1, 3)),
    "padded_beta": (f"{DELTA}.in_proj_b.weight", ones(16, 128)),
    "ungated_queries": ("model.layers.2.self_attn.q_proj.weight", ones(768, 128)),
    "missing_indexer": ("model.layers.2.self_attn.indexer.index_qk_proj.weight", None),
    "missing_shared_gate": ("model.layers.0.mlp.shared_expert_gate.weight", None),
    "one_stream_norm": ("model.hyper_connection_mixer.hc_norm.weight", ones(128)),
    "unexpected_final_norm": ("model.norm.weight", ones(128)),
    "missing_multipliers": (f"{NGRAM}.layer_multipliers", None),
    "float_multipliers": (f"{NGRAM}.layer_multipliers", ones(3, dtype="F32")),
    "empty_head": (f"{NGRAM}.ngram_heads_vocab_sizes", integers(5, 5, 0, 5, 5, 5)),
    "few_offsets": (f"{NGRAM}.ngram_heads_offsets", integers(0, 500)),
}


@pytest.mark.parametrize("case", BROKEN_TENSORS | BROKEN_HYBRID_TENSORS)
def test_broken_tensor_is_named(serve, tmp_path, case):
    name, replacement = (BROKEN_TENSORS | BROKEN_HYBRID_TENSORS)[case]
    config = tiny_config("qwen3_moe" if case in BROKEN_TENSORS else "qwen4_exp")
    tensors = {key: value for key, value in tiny_tensors(config).items() if key != name}
    if replacement:
        tensors[name] = replacement
    folder = write_model(tmp_path, config, tensors)
    assert name.removesuffix(".weight") in refusal(serve, folder, *FLAGS)


def test_unsupported_config_is_named(serve, tmp_path):
    """tests/unit/test_model.c has the other cases."""
    folder = write_model(tmp_path, tiny_config("llama", hidden_act="gelu"), None)
    assert 'config.json: hidden_act is "gelu"' in refusal(serve, folder, *FLAGS)


@pytest.mark.parametrize(
    ("names", "flags", "message"),
    [
        (K_PROJ.__eq__, [], "q_proj is bf16 but model.layers.1.self_attn.k_proj is nvfp4"),
        (EMBEDDING.__eq__, [], "model.embed_tokens is nvfp4"),
        (fp4.is_projection, ["--quantization", "mxfp4"], "already in NVFP4"),
        (fp4.is_projection, ["--quantization", "awq"], "modelopt_fp4"),
    ],
    ids=["mixed", "embedding", "twice", "unknown"],
)
def test_wrong_quantization_is_refused(serve, tmp_path, names, flags, message):
    stored, _ = write_partly_nvfp4(tmp_path, names)
    assert message in refusal(serve, stored, *FLAGS, *flags)
