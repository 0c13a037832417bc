"""gpt-oss, MiMo, GLM and DeepSeek as their makers publish them, and as transformers saves them."""

import json
import re
import subprocess

import numpy as np
import pytest

from support import fp4, fp4_dialects, fp8
from support.converting import answer_bits, convert, run_convert, tensor_bytes
from support.fp4_dialects import Checkpoint
from support.oracle import (
    check_tightly,
    check_within_rounding,
    load_oracle,
    prompt_with_ends,
    score,
    to_bf16,
)
from support.server import refusal
from support.tensors import Tensor
from support.tiny import ABSENT, WINDOWS_AND_LATENTS, tiny_config, tiny_tensors

CPU = ["--device", "cpu"]
FLAGS = [*CPU, "--dtype", "float32", "--max-num-seqs", 1, "--threads", 1, "--max-model-len", 256]
FLAGS += ["--kv-cache-memory-bytes", 2**25, "--no-speculation"]
PROMPT = prompt_with_ends(140)
BLOCKS = fp8.Dialect((128, 128), "weight_scale_inv", "F32", fp4_dialects.BLOCK_FP8)


def tiny(family, **settings):
    config = tiny_config(family, **settings)
    return Checkpoint(config, tiny_tensors(config))


def junk(*shape):
    return Tensor.of(np.ones(shape), "BF16")


@pytest.fixture
def agrees(serve, tmp_path):
    """With each list of flags, and with no warning. Returns the last log."""

    def check(stored, plain, *flag_lists):
        oracle = load_oracle(plain.write(tmp_path / "oracle"))
        folder = stored.write(tmp_path / "stored")
        for flags in [[], *flag_lists]:
            server = serve(folder, *FLAGS, *flags)
            check_tightly(oracle, score(server, PROMPT, 6))
            server.stop()
            assert "going by the tensors" not in server.log
        return server.log

    return check


@pytest.mark.parametrize("original_format", [True, False])
@pytest.mark.parametrize("family", WINDOWS_AND_LATENTS)
def test_saved_by_transformers(serve, tiny_model, tmp_path, family, original_format):
    """With its spelling of the config, and its maker's names for tensors or its own."""
    oracle = load_oracle(tiny_model(family))
    oracle.save_pretrained(tmp_path, save_original_format=original_format)
    check_tightly(oracle, score(serve(tmp_path, *FLAGS), PROMPT, 6))


# ---- gpt-oss ----


def gpt_oss_in_mxfp4():
    """As published, and the same values as transformers holds them."""
    plain = tiny("gpt_oss")
    stored, values = dict(plain.tensors), dict(plain.tensors)
    for name in [name for name in values if re.search(r"experts\.\w+_proj$", name)]:
        rows = stored.pop(name).floats().transpose(0, 2, 1)
        weight = fp4.Mxfp4.of(rows.reshape(-1, rows.shape[-1]))
        blocks = fp4.packed(weight.codes).reshape(*rows.shape[:2], -1, 16)
        stored[f"{name}_blocks"] = Tensor("U8", blocks)
        stored[f"{name}_scales"] = Tensor("U8", weight.scales.reshape(blocks.shape[:3]))
        values[name] = Tensor("F32", weight.floats().reshape(rows.shape).transpose(0, 2, 1).copy())
    settings = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}
    return Checkpoint(plain.config, stored).with_settings(settings), Checkpoint(
        plain.config, values
    )


def test_gpt_oss(agrees):
    agrees(*gpt_oss_in_mxfp4(), ["-tp", 2])


def test_gpt_oss_in_16_bits_is_quantized_to_the_published_bits(nybble, serve, tiny_model, tmp_path):
    expected = answer_bits(serve, gpt_oss_in_mxfp4()[0].write(tmp_path / "published"), *CPU)
    source, rule = tiny_model("gpt_oss"), ["--module-format", "experts=mxfp4"]
    assert answer_bits(serve, source, *CPU, *rule) == expected
    converted = convert(nybble, source, tmp_path / "converted", *rule, "--csf")
    assert answer_bits(serve, converted, *CPU) == expected


def gpt_oss_of_modelopt(algorithm, **settings):
    """Its experts' bytes are transposed. Also gives the same values as transformers holds them."""
    plain = tiny("gpt_oss", **settings)
    stored, values = dict(plain.tensors), dict(plain.tensors)
    for name in [name for name in values if re.search(r"experts\.\w+_proj$", name)]:
        experts, inputs, outputs = values[name].data.shape
        rows = values[name].floats().transpose(0, 2, 1).reshape(-1, inputs)
        stacked = (experts, outputs, -1)

        def turned(dtype, data, stacked=stacked):
            return Tensor(dtype, data.reshape(stacked).transpose(0, 2, 1).copy())

        if algorithm == "NVFP4":
            weight = fp4.Nvfp4.of(rows)
            stored[name], rounded = turned("U8", fp4.packed(weight.codes)), weight.floats()
            stored[f"{name}_weight_scale"] = turned("F8_E4M3", weight.scales)
            stored[f"{name}_weight_scale_2"] = Tensor.of(np.array(weight.global_scale), "F32")
        else:
            codes, stored[f"{name}_weight_scale"], rounded = fp8.DIALECTS["tensor"].round(rows)
            stored[name] = turned("F8_E4M3", codes)
        stored[f"{name}_input_scale"] = Tensor.of(np.array(0.01), "F32")
        values[name] = turned("F32", rounded)
    recipe = fp8.modelopt(algorithm) | {"ignore": ["lm_head", "self_attn", "router"]}
    return Checkpoint(plain.config, stored).with_settings(recipe), Checkpoint(plain.config, values)


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_gpt_oss_of_modelopt(agrees, algorithm):
    agrees(*gpt_oss_of_modelopt(algorithm, intermediate_size=320), ["-tp", 3])


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_an_expert_of_modelopts_that_is_read_in_pieces(agrees, algorithm):
    sizes = {"hidden_size": 1024, "intermediate_size": 2176, "num_local_experts": 2}
    agrees(*gpt_oss_of_modelopt(algorithm, num_hidden_layers=1, **sizes))


@pytest.mark.parametrize("algorithm", ["NVFP4", "FP8"])
def test_modelopts_stacks_are_inspected_and_converted(nybble, serve, tmp_path, algorithm):
    source = gpt_oss_of_modelopt(algorithm)[0].write(tmp_path / "source")
    command = [nybble, "inspect", source, "--json", *CPU, "--max-model-len", "256"]
    report = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    experts = [part for part in report["parts"] if part["part"] == "routed experts"]
    assert {part["format"] for part in experts} == {algorithm.lower(), "bf16"}  # the biases
    sizes = [part["parameters"] for part in experts if part["format"] != "bf16"]
    assert sizes == [2 * 6 * 3 * 192 * 192]

    rule = ["--module-format", "self_attn=mxfp8"]
    converted = convert(nybble, source, tmp_path / "converted", *rule)
    assert answer_bits(serve, converted, *CPU) == answer_bits(serve, source, *CPU, *rule)
    stacks = {name: data for name, data in tensor_bytes(source).items() if "experts" in name}
    assert stacks.items() <= tensor_bytes(converted).items()
    if algorithm == "NVFP4":
        assert "CSF has no form" in run_convert(nybble, source, tmp_path / "csf", *rule, "--csf")[1]


def test_a_stack_has_one_scale_for_its_activations(serve, tmp_path):
    source = gpt_oss_of_modelopt("NVFP4")[0].write(tmp_path)
    assert "4 bits in 2 of 2" in serve(source, *FLAGS, "--prefill-activations", 4).log


# ---- MiMo ----

XIAOMIS_KEYS = {
    "model_type": "mimo_v2",
    "rope_parameters": {"rope_type": "default", "type": "default", "rope_theta": 50000.0},
    "partial_rotary_factor": 0.334,
    "rms_norm_eps": None,
    "layernorm_epsilon": 1e-3,
    "sliding_window_size": 70,
    "n_shared_experts": None,
    "routed_scaling_factor": None,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
CHUNKS = 2


def mimo_in_chunks():
    """Each layer's queries, keys and values are rounded to block FP8 together, a chunk at a time.

    Gives those chunks' codes and scales by layer, and the model with the rounded values."""
    heads = {"num_key_value_heads": CHUNKS, "swa_num_key_value_heads": 2 * CHUNKS}
    plain = tiny("mimo_v2_flash", **heads, hidden_size=256)
    chunks = {}
    for layer in range(plain.config["num_hidden_layers"]):
        scope = f"model.layers.{layer}.self_attn"
        names = [f"{scope}.{part}_proj.weight" for part in "qkv"]
        parts = [np.split(plain.tensors[name].floats(), CHUNKS) for name in names]
        edges = np.cumsum([len(part[0]) for part in parts[:2]])
        rounded = [BLOCKS.round(np.concatenate(chunk)) for chunk in zip(*parts, strict=True)]
        chunks[scope] = [(codes, scales.data) for codes, scales, _ in rounded], edges
        for index, name in enumerate(names):
            pieces = [np.split(values, edges)[index] for _, _, values in rounded]
            plain.tensors[name] = Tensor("F32", np.concatenate(pieces))
    return chunks, plain


def without_qkv(plain):
    tensors = {k: v for k, v in plain.tensors.items() if not re.search(r"\.[qkv]_proj\.", k)}
    config = plain.config | XIAOMIS_KEYS
    del config["sliding_window"]
    return Checkpoint(config, tensors)


def mimo_as_published():
    chunks, plain = mimo_in_chunks()
    stored = without_qkv(plain)
    for scope, (pieces, _) in chunks.items():
        codes, scales = map(np.concatenate, zip(*pieces, strict=True))
        stored.tensors[f"{scope}.qkv_proj.weight"] = Tensor("F8_E4M3", codes)
        stored.tensors[f"{scope}.qkv_proj.weight_scale_inv"] = Tensor("F32", scales)
    for name in ["model.mtp.layers.0.enorm", "visual.blocks.0.attn.sinks", "speech_embeddings.0"]:
        stored.tensors[f"{name}.weight"] = junk(4)
    return stored, plain


def test_mimo_with_one_matrix_in_chunks(agrees):
    log = agrees(*mimo_as_published(), ["-tp", 4], ["-tp", 3])
    assert [log.count(part) for part in ("vision", "audio", "multi-token")] == [1, 1, 1]


def test_mimo_with_those_chunks_cut_apart(agrees):
    """As in MiMo-V2-Flash: a block that straddles keys and values has its scale with the keys'."""
    chunks, plain = mimo_in_chunks()
    stored = without_qkv(plain)
    for scope, (pieces, edges) in chunks.items():
        for index, part in enumerate("qkv"):
            codes = np.concatenate([np.split(codes, edges)[index] for codes, _ in pieces])
            scales = np.concatenate([np.split(s, -(-edges // 128))[index] for _, s in pieces])
            stored.tensors[f"{scope}.{part}_proj.weight"] = Tensor("F8_E4M3", codes)
            stored.tensors[f"{scope}.{part}_proj.weight_scale_inv"] = Tensor("F32", scales)
    assert len(stored.tensors["model.layers.0.self_attn.k_proj.weight_scale_inv"].data) == 4
    agrees(
        stored.with_settings(BLOCKS.settings | {"ignored_layers": ["o_proj", "mlp"]}),
        plain,
        ["-tp", 2],
    )


def test_mimo_with_one_matrix_in_16_bits(nybble, agrees, tmp_path):
    """Its parts are in order. It can be quantized on loading, but not converted."""
    plain = tiny("mimo_v2_flash", num_key_value_heads=2, swa_num_key_value_heads=4)
    stored = without_qkv(plain)
    for layer in range(plain.config["num_hidden_layers"]):
        scope = f"model.layers.{layer}.self_attn"
        parts = [plain.tensors[f"{scope}.{part}_proj.weight"].data for part in "qkv"]
        stored.tensors[f"{scope}.qkv_proj.weight"] = Tensor("BF16", np.concatenate(parts))
    agrees(stored, plain)
    status, log = run_convert(nybble, tmp_path / "stored", tmp_path / "fp4", "-q", "mxfp4")
    assert (status, "--module-format self_attn=bf16" in log) == (1, True), log
    spared = ["-q", "mxfp4", "--module-format", "self_attn=bf16"]
    convert(nybble, tmp_path / "stored", tmp_path / "fp4", *spared)


def test_mimo_pro_has_as_many_kv_heads_in_its_windows(agrees):
    """transformers insists on twice as many, so it gets each of them twice."""
    stored = tiny("mimo_v2_flash", num_key_value_heads=2, swa_num_key_value_heads=2)
    doubled = dict(stored.tensors)
    for name in filter(re.compile(r"layers\.[12]\.self_attn\.[kv]_proj").search, stored.tensors):
        heads = doubled[name].data.reshape(2, -1, stored.config["hidden_size"])
        doubled[name] = Tensor("BF16", heads.repeat(2, axis=0).reshape(-1, heads.shape[-1]))
    agrees(
        Checkpoint(stored.config | XIAOMIS_KEYS, stored.tensors), Checkpoint(stored.config, doubled)
    )


# ---- GLM ----


def glm_as_published(latent_matrix="bf16"):
    """In block FP8, with its settings nested, its drafter as one more layer, and its tower."""
    plain = tiny("glm5_next")
    tensors = dict(plain.tensors)
    names = list(filter(re.compile(r"(mlp\..*_proj|q_[ab]_proj|_mqa)\.weight").search, tensors))
    latent = "model.language_model.layers.1.self_attn.kv_b_proj"
    fp8.with_fp8(
        tensors, plain.tensors, names + [f"{latent}.weight"] * (latent_matrix == "fp8"), BLOCKS
    )
    if latent_matrix == "nvfp4":
        weight = fp4.Nvfp4.of(tensors[f"{latent}.weight"].floats())
        tensors |= weight.modelopt_tensors(latent)
        plain.tensors[f"{latent}.weight"] = Tensor("F32", weight.floats())
    tensors |= {"model.language_model.layers.3.enorm.weight": junk(4), "model.visual.a": junk(4)}
    text = plain.config | {"model_type": "glm5_next_text", "head_dim": 0}
    spared = ["self_attn.[qkvo]_proj"]
    settings = BLOCKS.settings | {"modules_to_not_convert": spared}
    stored = Checkpoint({"model_type": "glm5_next", "text_config": text}, tensors)
    return stored.with_settings(settings), plain


@pytest.mark.parametrize("latent_matrix", ["bf16", "fp8", "nvfp4"])
def test_glm(agrees, latent_matrix):
    log = agrees(*glm_as_published(latent_matrix), ["-tp", 3, "-dcp", 3])
    assert [log.count(part) for part in ("vision", "multi-token")] == [1, 1]


def test_glm_without_a_floor_under_its_decays(agrees):
    heads = {"linear_num_heads": 2, "linear_attn_config": ABSENT, "linear_lower_bound": None}
    plain = Checkpoint(tiny_config("glm5_next", **heads), tiny("glm5_next").tensors)
    agrees(plain, plain)


# ---- DeepSeek ----


def deepseek_as_published():
    plain = tiny("deepseek_v4", moe_intermediate_size=128)
    tensors = dict(plain.tensors)
    dense = re.compile(r"(attn\.(wq_a|wkv|wo_[ab])|wq_b|shared_experts\.w.)\.weight")
    dialect = fp8.Dialect((128, 128), "scale", "F8_E8M0", BLOCKS.settings)
    fp8.with_fp8(tensors, plain.tensors, list(filter(dense.search, tensors)), dialect)
    for name in [name for name in plain.tensors if ".experts." in name]:
        weight = fp4.Mxfp4.of(tensors[name].floats())
        tensors |= fp4_dialects.DIALECTS["deepseek"].tensors(name.removesuffix(".weight"), weight)
        plain.tensors[name] = Tensor("F32", weight.floats())
    tensors["mtp.0.attn.wkv.weight"] = junk(4, 4)
    stored = Checkpoint(plain.config | {"expert_dtype": "fp4"}, tensors)
    return stored.with_settings(BLOCKS.settings), plain


def test_deepseek(agrees):
    assert agrees(*deepseek_as_published(), ["-tp", 2, "-dcp", 2]).count("multi-token") == 1


def test_deepseek_keeps_its_names_through_csf(nybble, serve, tmp_path, device):
    source = deepseek_as_published()[0].write(tmp_path / "source")
    compressed = convert(nybble, source, tmp_path / "csf", "--csf")
    flags = ["--device", device, "--no-speculation"]
    assert answer_bits(serve, compressed, *flags) == answer_bits(serve, source, *flags)
    restored = convert(nybble, compressed, tmp_path / "restored", "--no-csf")
    assert tensor_bytes(restored) == tensor_bytes(source)


@pytest.mark.parametrize("expert", [8, -1, 2**32])
def test_a_token_may_list_only_experts_that_exist(serve, tmp_path, expert):
    model = tiny("deepseek_v4")
    model.tensors["layers.0.ffn.gate.tid2eid"].data[-1, -1] = expert
    log = refusal(serve, model.write(tmp_path), *FLAGS)
    assert "layers.0.ffn.gate.tid2eid has a value outside 0 to 7" in log


def test_a_missing_tensor_is_named_as_its_maker_would(serve, tmp_path):
    model = tiny("deepseek_v4")
    del model.tensors["layers.1.attn.indexer.compressor.wgate.weight"]
    log = refusal(serve, model.write(tmp_path), *FLAGS)
    assert "tensor layers.1.attn.indexer.compressor.wgate.weight is missing" in log


# ---- All ----


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("published", "settings", "lengths"),
    [
        (gpt_oss_in_mxfp4, {"num_experts_per_tok": 6}, (140, 30)),
        (mimo_as_published, {"num_experts_per_tok": 8}, (140, 30)),
        (glm_as_published, {}, (140, 300)),
        (deepseek_as_published, {}, (301, 400)),
    ],
    ids=["gpt_oss", "mimo", "glm", "deepseek"],
)
def test_a_gpu_agrees_in_the_published_formats(
    serve, tmp_path, published, settings, lengths, device
):
    """Near ties call for a long answer. With no indexer, choosing every expert leaves none."""
    stored, plain = (Checkpoint(model.config | settings, model.tensors) for model in published())
    flags = ["--device", device, "--max-num-seqs", 1, "--max-model-len", 1024, "--no-speculation"]
    server = serve(stored.write(tmp_path / "stored"), *flags, "--kv-cache-memory-bytes", 2**25)
    scored = score(server, prompt_with_ends(lengths[0]), lengths[1])
    check_within_rounding(load_oracle(plain.write(tmp_path / "oracle")), scored, to_bf16)


@pytest.mark.parametrize("family", WINDOWS_AND_LATENTS)
def test_converting_gives_the_bits_of_quantizing_on_load(
    nybble, serve, tiny_model, tmp_path, family, device
):
    converted = convert(nybble, tiny_model(family), tmp_path / "converted", "-q", "nvfp4", "--csf")
    expected = answer_bits(serve, tiny_model(family), "--device", device, "-q", "nvfp4")
    assert answer_bits(serve, converted, "--device", device) == expected


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt_oss", "layer_types", ["sliding_attention", "chunked_attention"]),
        ("gpt_oss", "layer_types", ["sliding_attention"]),
        ("gpt_oss", "sliding_window", None),
        ("mimo_v2_flash", "n_group", 2),
        ("mimo_v2_flash", "scoring_func", "softmax"),
        ("mimo_v2_flash", "swa_num_key_value_heads", 3),
        ("mimo_v2_flash", "hybrid_layer_pattern", [0, 1]),
        ("glm5_next", "index_kpool", 16),
        ("glm5_next", "indexer_types", ["full", "shared", "full"]),
        ("glm5_next", "qk_rope_head_dim", 64),
        ("glm5_next", "index_kpool_always_select_tail", False),
        ("deepseek_v4", "compress_ratios", [0, 2, 128]),
        ("deepseek_v4", "o_groups", 3),
        ("deepseek_v4", "num_key_value_heads", 2),
        ("deepseek_v4", "hc_mult", 5),
    ],
)
def test_a_setting_that_is_not_supported_is_named(serve, tmp_path, family, key, value):
    (tmp_path / "config.json").write_text(json.dumps(tiny_config(family, **{key: value})))
    assert key in refusal(serve, tmp_path, *FLAGS, "--load-format", "dummy")
