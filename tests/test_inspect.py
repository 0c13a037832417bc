"""nybble inspect: on folders, on a mock hub, and against what a real start allocates."""

import json
import math
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.csf import edit_json, write_container
from support.families import tiny_tensors
from support.fp4 import is_projection, modelopt_checkpoint, modelopt_config
from support.fp4_dialects import fp4_experts
from support.mock_hub import MODEL, MockHub
from support.tensors import Tensor, read_tensors
from support.tiny import (
    FAMILIES,
    HYBRIDS,
    WINDOWS_AND_LATENTS,
    tiny_config,
    write_model,
    write_tokenizer,
)

SHAPES = Path(__file__).parent.parent / "bench/shapes"
GPU = ["--device-memory", "80GiB"]
GIB = 2**30
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub():
    hub = MockHub()
    yield hub
    hub.stop()


@pytest.fixture
def run(nybble, hub, tmp_path):
    """It knows no hub but the mock. Checks after each run that nothing temporary is left."""
    temporary = tmp_path / "temporary"
    temporary.mkdir()
    environment = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "TMPDIR": str(temporary)}

    def run_inspect(*words, **variables):
        result = subprocess.run(
            [nybble, "inspect", "--threads", "1", *map(str, words)],
            env=environment | variables,
            capture_output=True,
            text=True,
            timeout=60,
        )
        assert not list(temporary.iterdir())
        return result

    return run_inspect


@pytest.fixture
def inspect(run):
    def report_of(*words, **variables):
        result = run(*words, "--json", **variables)
        assert result.stdout, result.stderr
        report = json.loads(result.stdout)
        assert result.returncode == (0 if report["supported"] and report["plan"]["fits"] else 1)
        return report

    return report_of


def parts_of(report):
    return {(p["part"], p["format"]): (p["parameters"], p["bytes"]) for p in report["parts"]}


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def write_modelopt(folder, family="qwen3_moe", shards=3):
    """With the routed experts in NVFP4."""
    config = tiny_config(family)
    tensors = tiny_tensors(config, seed=0)
    names = [name for name in tensors if is_projection(name) and ".experts." in name]
    config["quantization_config"] = modelopt_config(["lm_head", "self_attn", "linear_attn"])
    write_tokenizer(write_model(folder, config, modelopt_checkpoint(tensors, names)[0], shards))
    return folder


def check_against_a_start(inspect, build_dir, folder, dtype, *quantization):
    cache = 3_000_000
    start = [build_dir / "tests/count_memory", folder, dtype, str(cache), *quantization]
    real = json.loads(subprocess.run(start, capture_output=True, check=True).stdout)
    flags = ["--dtype", dtype, "--kv-cache-memory-bytes", cache, "--device", "cpu"]
    plan = inspect(folder, *flags, *(f"--quantization={name}" for name in quantization))["plan"]
    plan["allocated"] = sum(plan[f"{use}_bytes"] for use in ("weight", "step", "state", "cache"))
    assert {key: plan[key] for key in real} == real
    assert plan["cache_bytes"] == plan["cache_tokens"] * plan["bytes_per_token"] > 0.9 * cache
    assert plan["estimates"] == []


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS])
def test_the_plan_is_what_a_start_allocates(inspect, build_dir, tiny_model, family):
    check_against_a_start(inspect, build_dir, tiny_model(family), "float32")
    check_against_a_start(inspect, build_dir, tiny_model(family), "auto", "mxfp4")


def test_a_quantized_checkpoint_by_part(inspect, build_dir, tmp_path):
    folder = write_modelopt(tmp_path / "model")
    report = inspect(folder)
    layers, hidden, experts, width, vocabulary = 2, 128, 12, 64, 320
    routed = layers * experts * 3 * hidden * width
    attention = layers * hidden * 64 * (8 + 1 + 1 + 8)
    norms = layers * (2 * hidden + 2 * 64) + hidden
    sixteen_bit = {
        "embeddings": vocabulary * hidden,
        "output head": vocabulary * hidden,
        "attention": attention,
        "routers": layers * experts * hidden,
        "norms": norms,
    }
    assert parts_of(report) == {
        ("routed experts", "nvfp4"): (routed, routed * 9 // 16 + layers * experts * 3 * 8),
        **{(part, "bf16"): (count, 2 * count) for part, count in sixteen_bit.items()},
    }
    assert report["bytes"] == sum(tensor.data.nbytes for tensor in read_tensors(folder).values())
    assert (report["family"], report["experts"], report["from_config"]) == ("qwen3_moe", 12, False)
    check_against_a_start(inspect, build_dir, folder, "auto")


@pytest.mark.parametrize("family", [*FAMILIES, "qwen3_5", "qwen3_5_moe"])
def test_a_config_alone_says_what_its_weights_would(inspect, tiny_model, tmp_path, family):
    whole = inspect(tiny_model(family), *GPU)
    alone = inspect(write_model(tmp_path / "model", tiny_config(family), None), *GPU)
    assert (whole["from_config"], alone["from_config"]) == (False, True)
    assert alone["plan"] == whole["plan"]
    assert alone["parameters"] == whole["parameters"]
    assert {part for part, _ in parts_of(alone)} == {part for part, _ in parts_of(whole)}


def test_a_gpu_plan_and_what_it_calls_estimates(inspect, run):
    model = SHAPES / "moe-30b-a3b"
    report = inspect(model, "-q", "nvfp4", *GPU)
    plan = report["plan"]
    assert round(report["parameters"] / 1e9, 1) == 30.5  # as Qwen3-30B-A3B's card has it
    assert plan["bytes_per_token"] == 48 * 2 * 4 * 128 * 2 + 4
    assert plan["weight_bytes"] == pytest.approx(report["bytes"], rel=1e-3)
    taken = plan["weight_bytes"] + plan["step_bytes"] + plan["cache_bytes"] + GIB // 2
    assert 0 <= 0.9 * 80 * GIB - taken < 64 * plan["bytes_per_token"]
    assert plan["estimates"] == ["step_bytes", "cache_bytes", "cache_tokens"]
    table = run(model, "-q", "nvfp4", *GPU).stdout
    assert f"~{plan['cache_tokens']} tokens" in table
    assert "~ marks an estimate" in table
    halved = inspect(model, *GPU, "--hf-overrides", '{"num_key_value_heads": 2}')
    assert halved["plan"]["bytes_per_token"] == 48 * 2 * 2 * 128 * 2 + 4
    in_fp8 = inspect(model, "-q", "nvfp4", *GPU, "--kv-cache-dtype", "fp8")["plan"]
    assert in_fp8["cache_tokens"] == pytest.approx(2 * plan["cache_tokens"], rel=1e-3)
    assert "estimate" not in run(model, "-q", "nvfp4", "--device", "cpu").stdout


def write_large_config(folder, **settings):
    """In BF16."""
    config = json.loads((SHAPES / "moe-30b-a3b/config.json").read_text()) | settings
    del config["quantization_config"]
    return write_model(folder, config, None)


def test_what_does_not_fit_says_why(inspect, run, tmp_path):
    model = write_large_config(tmp_path / "model")

    def plan(*flags):
        return inspect(model, *flags)["plan"]

    assert "weights alone take 56.87 GiB" in plan("--device-memory", "24GiB")["reason"]
    assert "before any cache" in plan("--device-memory", "58GiB")["reason"]
    small = ["-q", "nvfp4", "--device-memory", "22GiB"]
    cut = plan(*small)
    assert cut["fits"] and cut["max_model_len"] == cut["cache_tokens"] < 40960
    assert "max_model_len" in cut["estimates"]
    assert "the context is cut" in run(model, *small).stdout
    assert "--max-model-len 40960 needs" in plan(*small, "--max-model-len", 40960)["reason"]
    assert "leave one out" in run(model, *GPU, "--device", "cpu").stderr
    assert "about 24GiB" in run(model, "--device-memory", "24GB").stdout


def test_a_model_far_larger_than_this_machine(inspect, tmp_path):
    model = write_large_config(tmp_path / "model", num_experts=1024, moe_intermediate_size=16384)
    report = inspect(model, "--device", "cpu")
    assert report["plan"]["weight_bytes"] > 9e12
    assert "weights alone" in report["plan"]["reason"]


@pytest.mark.parametrize(
    ("family", "setting"),
    [
        ("qwen3", {"head_dim": 96}),
        ("qwen3_5", {"linear_key_head_dim": 96}),
        ("qwen4_exp", {"indexer_head_dim": 96}),
        ("mimo_v2_flash", {"v_head_dim": 64}),
        ("glm5_next", {"kv_lora_rank": 256}),
        ("glm5_next", {"index_head_dim": 64}),
        ("deepseek_v4", {"hidden_size": 8256}),
    ],
)
def test_a_gpu_takes_fewer_shapes(inspect, tmp_path, family, setting):
    folder = write_model(tmp_path / "model", tiny_config(family, **setting), None)
    assert inspect(folder, "--device", "cpu")["supported"]
    assert "use --device cpu" in inspect(folder, *GPU)["reason"]


def zeros(dtype, *shape):
    storage = {"BF16": np.uint16, "F32": np.float32, "I32": np.int32}.get(dtype, np.uint8)
    return Tensor(dtype, np.zeros(shape, storage))


def test_a_family_and_formats_that_do_not_run_are_still_described(inspect, run, tmp_path):
    tensors = {
        "model.layers.0.mlp.experts.down_proj_blocks": zeros("U8", 2, 64, 2, 16),
        "model.layers.0.mlp.experts.down_proj_scales": zeros("U8", 2, 64, 2),
        "model.layers.0.self_attn.q_proj.weight": zeros("F8_E4M3", 128, 128),
        "model.layers.0.self_attn.q_proj.weight_scale_inv": zeros("F32", 1, 1),
        "model.layers.0.self_attn.o_proj.weight": zeros("F8_E4M3", 64, 64),
        "model.layers.0.self_attn.o_proj.weight_scale": zeros("U8", 64, 2),
        "model.layers.0.mlp.up_proj.qweight": zeros("I32", 8, 64),
        "model.layers.0.mlp.up_proj.scales": zeros("BF16", 1, 64),
        "model.layers.0.mlp.shared_experts.up_proj.weight_packed": zeros("U8", 64, 32),
        "model.layers.0.mlp.shared_experts.up_proj.weight_scale": zeros("F8_E4M3", 64, 4),
        "model.visual.blocks.0.attn.qkv.weight": zeros("BF16", 4, 4),
        "mtp.layers.0.mlp.up_proj.weight": zeros("BF16", 2, 2),
        "gain": zeros("F32", 3),
    }
    folder = write_model(tmp_path / "model", {"model_type": "novel\x1b[2J"}, tensors)
    report = inspect(folder)
    assert "is not supported; these are: llama" in report["reason"]
    assert parts_of(report) == {
        ("attention", "fp8"): (16384, 16388),
        ("attention", "mxfp8"): (4096, 4224),
        ("feed-forward", "packed int"): (4096, 2176),
        ("routed experts", "mxfp4"): (8192, 4352),
        ("shared experts", "nvfp4"): (4096, 2304),
        ("drafter", "bf16"): (4, 8),
        ("vision and audio", "bf16"): (16, 32),
        ("other", "f32"): (3, 12),
    }
    table = run(folder).stdout
    assert "routed experts mxfp4 8.19 K 4.25 KiB 4.25" in " ".join(table.split())
    assert "novel" in table and "\x1b" not in table


def test_the_verdict_is_the_loaders(inspect, run, tiny_model, tmp_path):
    config = tiny_config("llama")
    tensors = tiny_tensors(config, seed=0)
    del tensors["model.norm.weight"]
    report = inspect(write_model(tmp_path / "short", config, tensors))
    assert "tensor model.norm.weight is missing" in report["reason"]
    assert report["parameters"] == sum(math.prod(tensor.data.shape) for tensor in tensors.values())

    other = shutil.copytree(tiny_model(), tmp_path / "other")
    (other / "tokenizer.json").rename(other / "tokenizer.model")
    assert "tokenizer.model is not supported" in inspect(other)["reason"]
    assert "token ids only" in inspect(tiny_model(tokenizer=False))["notes"][0]

    partial = write_modelopt(tmp_path / "partial")
    first, *others = sorted(partial.glob("*.safetensors"))
    first.unlink()
    assert f"lacks 1 of its 3 shards, such as {first.name}" in inspect(partial)["reason"]
    for shard in others:
        shard.unlink()
    assert (inspect(partial)["supported"], inspect(partial)["from_config"]) == (True, True)

    (partial / "config.json").write_text('{"a": [' + "[]," * 2**21 + "0]}")
    assert "objects and arrays" in run(partial).stderr
    assert "config.json" in run(tmp_path / "temporary").stderr


def overlap(content):
    size = int.from_bytes(content[:8], "little")
    header = json.loads(content[8 : 8 + size])
    header["twin"] = header["model.norm.weight"]
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + content[8 + size :]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:5], "only 5 bytes"),
        (lambda content: content[:100], "truncated in its header"),
        (lambda content: content[:-1], "which is truncated"),
        (overlap, "overlap"),
        (lambda content: b"\xff" * 8 + content[8:], "claims a header of 18446744073709551615"),
        (lambda content: (10**8).to_bytes(8, "little") + content[8:], "truncated in its header"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_a_damaged_header_is_named(inspect, hub, tiny_model, tmp_path, damage, message):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    (folder / WEIGHTS).write_bytes(damage((folder / WEIGHTS).read_bytes()))
    hub.publish(files_of(folder))
    for model in (folder, MODEL):
        report = inspect(model)
        assert report["reason"].startswith(f"{model}/{WEIGHTS}: ")
        assert message in report["reason"]
        assert report["from_config"] and report["parameters"] > 0


def ranges_of_weights(hub):
    requests = [seen for seen in hub.downloads() if seen.path.endswith(".safetensors")]
    return [[int(end) for end in seen.range.removeprefix("bytes=").split("-")] for seen in requests]


@pytest.mark.parametrize(("family", "shards"), [("qwen3_moe", 1), ("qwen4_exp", 3)])
def test_the_hub_gives_the_same_report_with_no_download(inspect, hub, tmp_path, family, shards):
    folder = write_modelopt(tmp_path / "model", family, shards)
    hub.publish(files_of(folder))
    report = inspect(MODEL, *GPU)
    assert report["supported"] and not report["from_config"]
    assert report | {"model": str(folder)} == inspect(folder, *GPU)
    fetched = sum(last + 1 - first for first, last in ranges_of_weights(hub))
    assert 0 < fetched < report["bytes"] / 10
    store = tmp_path / ".cache/huggingface/hub/models--acme--tiny"
    assert not list(store.glob("snapshots/*/*.safetensors"))
    assert not (store / "refs").exists()


@pytest.mark.parametrize("faults", [["no-range"] * 2, ["drop", 503], ["drop", "no-range"]])
def test_headers_arrive_through_faults(inspect, hub, tmp_path, faults):
    folder = write_modelopt(tmp_path / "model", shards=1)
    hub.publish(files_of(folder))
    hub.faults[WEIGHTS] = list(faults)
    assert inspect(MODEL, *GPU) | {"model": str(folder)} == inspect(folder, *GPU)
    assert not hub.faults[WEIGHTS]


def test_a_hub_without_ranges_is_not_read_to_a_far_tensor(run, hub, tiny_model):
    far = 2**21
    header = {
        "a": {"dtype": "U8", "shape": [far], "data_offsets": [0, far]},
        "ple_embedding.b": {"dtype": "I64", "shape": [1], "data_offsets": [far, far + 8]},
    }
    text = json.dumps(header).encode()
    content = len(text).to_bytes(8, "little") + text + bytes(far + 8)
    hub.publish(files_of(tiny_model()) | {WEIGHTS: content})
    hub.faults[WEIGHTS] = ["no-range"] * 2
    assert "does not send parts of a file" in run(MODEL).stderr


@pytest.mark.parametrize(
    ("damaged", "setting", "named"),
    [
        ("metadata/config.json", {"hidden_act": "gelu"}, "metadata/config.json"),
        ("metadata/config.json", {"vocab_size": 64}, "tensors/model-0000"),
        ("manifest.json", {"family": "other"}, "manifest.json"),
    ],
)
def test_a_container_is_refused_by_its_own_paths(inspect, hub, tmp_path, damaged, setting, named):
    root = write_container(tmp_path / "container", fp4_experts("modelopt")[0], "nvfp4")
    edit_json(root / damaged, lambda file: file.update(setting))
    hub.publish({str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.*")})
    for model in (root, MODEL):
        assert inspect(model)["reason"].startswith(f"{model}/{named}")


@pytest.mark.parametrize("name", ["manifest.json", "build-contract.json"])
def test_a_container_needs_both_its_lists(inspect, tmp_path, name):
    root = write_container(tmp_path / "container", fp4_experts("modelopt")[0], "nvfp4")
    (root / name).unlink()
    assert inspect(root)["reason"] == f"{root} lacks {name}: finish the download"


def test_other_weights_on_the_hub_are_named(inspect, run, hub, tiny_model):
    files = files_of(tiny_model())
    files["pytorch_model.bin"] = files.pop(WEIGHTS)
    hub.publish(files)
    report = inspect(MODEL)
    assert report["reason"].startswith(f"{MODEL} has no {WEIGHTS}, and pytorch_model.bin is a")
    assert not [seen for seen in hub.seen if seen.path.endswith(".bin")]
    assert "check the spelling" in run("acme/absent").stderr


def test_a_cached_copy_serves_and_stays_usable(inspect, hub, build_dir, tiny_model, tmp_path):
    hub.publish(files_of(tiny_model()))
    environment = {"HOME": str(tmp_path), "HF_ENDPOINT": hub.url}
    subprocess.run([build_dir / "tests/resolve_model", MODEL], env=environment, check=True)
    hub.seen.clear()
    older = inspect(MODEL, *GPU)
    assert not hub.downloads() and not older["from_config"]
    hub.publish(files_of(tiny_model("qwen3")))
    assert inspect(MODEL, *GPU)["family"] == "qwen3"
    assert inspect(MODEL, *GPU, HF_HUB_OFFLINE="1") == older


TOKEN_LOG = 4


@pytest.mark.parametrize(
    ("shape", "numbers"),
    [
        ("gpt-oss-120b", 18 * 8 * (64 + 64)),
        ("mimo-flash-36-layers", 7 * 4 * (192 + 128)),
        ("glm-flash-32-layers", 8 * (512 + 128 // 4)),
        ("deepseek-flash-36-layers", 17 * (512 + 128) // 4 + 17 * 512 // 64),
    ],
)
def test_a_token_costs_no_window_and_only_its_latents(inspect, shape, numbers):
    plan = inspect(SHAPES / shape, "--device", "cpu", "--kv-cache-memory-bytes", "1G")["plan"]
    assert plan["bytes_per_token"] == 2 * numbers + TOKEN_LOG


GRAPH_BYTES = 128 * 2**20  # a GPU's plan leaves them to the driver, for each rank
FEW = {"vocab_size": 1024, "eos_token_id": 1, "num_hidden_layers": 2}
FEW_EXPERTS = FEW | {"n_routed_experts": 8, "moe_intermediate_size": 256, "intermediate_size": 256}
CUT_SHAPES = {
    "gpt-oss-120b": FEW | {"num_local_experts": 4, "intermediate_size": 320},
    "mimo-flash-36-layers": FEW_EXPERTS,
    "glm-flash-32-layers": FEW_EXPERTS
    | {
        "layer_types": ["linear_attention", "deepseek_sparse_attention"],
        "first_k_dense_replace": 1,
    },
    "deepseek-flash-36-layers": FEW_EXPERTS | {"compress_ratios": [4, 128], "num_hash_layers": 1},
}


def write_shape(folder, shape, settings):
    config = json.loads((SHAPES / shape / "config.json").read_text())
    return write_model(folder, config | settings, None)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("shape", "ranks", "team"),
    [*((shape, 1, 1) for shape in CUT_SHAPES), ("glm-flash-32-layers", 2, 2)],
)
def test_a_gpu_plan_is_what_a_start_allocates(
    inspect, build_dir, tmp_path, device, shape, ranks, team
):
    """With the real heads, and the longest context. The plan counts a copy of the experts' input,
    which only Hopper's kernels always make."""
    folder = write_shape(tmp_path / "model", shape, CUT_SHAPES[shape])
    cache, sequences = 2**24, 8
    start = [build_dir / "tests/count_gpu_memory", folder, cache, sequences, ranks, team]
    real = int(subprocess.check_output(list(map(str, start))))
    flags = ["--kv-cache-memory-bytes", cache, "--max-num-seqs", sequences]
    plan = inspect(folder, *GPU, *flags, "-tp", ranks, "-dcp", team)["plan"]
    planned = sum(plan[f"{use}_bytes"] for use in ("weight", "step", "state", "cache"))
    assert -0.01 < (planned - ranks * GRAPH_BYTES - real) / plan["step_bytes"] < 0.03


PRESET_CACHE = ["--kv-cache-memory-bytes", 4777312256]
CSF = ["--hf-overrides", '{"quantization_config": {"weight_scale_encoding": "csf"}}']


@pytest.mark.parametrize(
    ("flags", "weights"),
    [
        ([*PRESET_CACHE, "--no-speculation"], 176.1),
        ([*PRESET_CACHE, "-sc.method", "mtp", *CSF], 173.0),
        (["--gpu-memory-utilization", 1, "-sc.method", "mtp", "--embeddings-on-host"], 179.5),
    ],
)
def test_glm_in_nvfp4_fits_two_cards_with_a_million_tokens(inspect, tmp_path, flags, weights):
    """All 45 layers, with the experts and the dense MLPs in NVFP4, as NVIDIA publishes it. The
    sizes are those of the vLLM stack's preset. A "96 GB" RTX PRO 6000 has 97,887 MiB."""
    folder = write_shape(tmp_path / "model", "glm-flash-32-layers", {"num_hidden_layers": 45})
    cards = ["--device-memory", "97887MiB", "-tp", 2, "-dcp", 2, "--kv-cache-dtype", "fp8"]
    sizes = ["--max-num-seqs", 8, "--max-num-batched-tokens", 3072]
    plan = inspect(folder, *cards, *sizes, *flags)["plan"]
    assert round(plan["weight_bytes"] / GIB, 1) == weights
    assert plan["fits"]
    assert plan["cache_tokens"] >= plan["max_model_len"] == 2**20
