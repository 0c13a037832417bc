"""Compressed scales in each layout, against the checkpoint that they were made of."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from support import csf
from support.converting import SMALL, answer_bits, convert, run_convert, tensor_bytes
from support.fp4_dialects import NOT_EXPERTS, fp4_experts
from support.mock_hub import MODEL, MockHub
from support.server import refusal
from support.tensors import Tensor, read_tensors
from support.tiny import write_tokenizer

KINDS = {"nvfp4": "modelopt", "mxfp4": "deepseek"}
WIDE = {"hidden_size": 512, "moe_intermediate_size": 256, "head_dim": 64}
SCALES = "model.layers.1.mlp.experts.2.down_proj.weight_scale"


def with_spread_scales(checkpoint):
    """So that rows differ in their bases, and have exceptions."""
    random = np.random.default_rng(0)
    tensors = dict(checkpoint.tensors)
    for name, tensor in tensors.items():
        if name.endswith((".weight_scale", ".scale")):
            reach = 24 if tensor.dtype == "F8_E4M3" else 3
            lowered = tensor.data - random.integers(reach, size=tensor.data.shape, dtype=np.uint8)
            tensors[name] = Tensor(tensor.dtype, lowered)
    return replace(checkpoint, tensors=tensors)


def planned_weight_bytes(nybble, folder):
    command = [nybble, "inspect", folder, "--json", "--device-memory=8GiB"]
    return json.loads(subprocess.check_output(command))["plan"]["weight_bytes"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", KINDS)
def test_each_layout_gives_the_same_bits(serve, tmp_path, device, kind):
    plain = with_spread_scales(fp4_experts(KINDS[kind])[0])
    root = csf.write_container(tmp_path / "container", plain, kind)
    folders = [root, csf.write_serving_directory(tmp_path / "serving", root, kind)]
    for encoding, encode in {"csf": csf.slabs, "csf_32x2_v1": csf.blocks}.items():
        settings = plain.config["quantization_config"] | {"weight_scale_encoding": encoding}
        for bases in (csf.best_bases, csf.useless_bases):
            checkpoint = replace(plain, tensors=csf.compressed(plain.tensors, encode, bases))
            folder = tmp_path / f"{encoding}-{bases.__name__}"
            folders.append(checkpoint.with_settings(settings).write(folder))
    expected = answer_bits(serve, plain.write(tmp_path / "plain"), "--device", device)
    for folder in folders:
        assert answer_bits(serve, folder, "--device", device) == expected, folder.name


@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_keeps_scales_compressed(nybble, serve, tmp_path, device, kind):
    """With few exceptions, but for a row that has almost nothing else."""
    plain = fp4_experts(KINDS[kind], num_hidden_layers=1, **WIDE)[0]
    for name, tensor in plain.tensors.items():
        if name.endswith((".weight_scale", ".scale")):
            least = tensor.data.max(axis=1, keepdims=True) - (15 if kind == "nvfp4" else 1)
            tensor.data[:] = np.maximum(tensor.data, least)
            tensor.data[3] -= np.arange(tensor.data.shape[1], dtype=np.uint8) * 3
    folders = [plain.write(tmp_path / "plain")]
    for encode in (csf.slabs, csf.blocks):
        streams = replace(plain, tensors=csf.compressed(plain.tensors, encode))
        folders.append(streams.write(tmp_path / encode.__name__))

    expected, *others = (answer_bits(serve, folder, "--device", device) for folder in folders)
    assert others == [expected, expected]
    large, *small = (planned_weight_bytes(nybble, folder) for folder in folders)
    scales = 4 * 3 * 512 * 256 // (16 if kind == "nvfp4" else 32)
    assert small[0] == small[1] < large - scales * (0.35 if kind == "nvfp4" else 0.65)


@pytest.mark.parametrize("kind", KINDS)
def test_blocks_of_several_pages_and_clipped_tiles_expand(nybble, tmp_path, kind):
    sizes = {"hidden_size": 320, "moe_intermediate_size": 1472, "num_hidden_layers": 1}
    plain = with_spread_scales(fp4_experts(KINDS[kind], num_experts_per_tok=1, **sizes)[0])
    first = {name: tensor for name, tensor in plain.tensors.items() if ".experts.0." in name}
    others = {name: tensor for name, tensor in plain.tensors.items() if name not in first}
    streams = csf.compressed(first, csf.blocks)
    assert all(len(streams[name].data) > 1 for name in streams if name.endswith("page_bases"))
    source = replace(plain, tensors=others | streams).write(tmp_path / "source")
    expanded = convert(nybble, source, tmp_path / "expanded", "--no-csf")
    assert tensor_bytes(expanded) == tensor_bytes(plain.write(tmp_path / "plain"))


@pytest.mark.parametrize("dialect", ["modelopt", "packed_nvfp4", "packed_mxfp4", "deepseek"])
def test_compressing_picks_the_best_bases_and_is_undone(nybble, tmp_path, dialect):
    plain = with_spread_scales(fp4_experts(dialect)[0])
    source = plain.write(tmp_path / "source")
    small = convert(nybble, source, tmp_path / "small", "--csf")
    expected = replace(plain, tensors=csf.compressed(plain.tensors)).write(tmp_path / "expected")
    assert tensor_bytes(small) == tensor_bytes(expected)

    restored = convert(nybble, small, tmp_path / "restored", "--no-csf")
    assert tensor_bytes(restored) == tensor_bytes(source)
    assert "csf" not in str(config_of(restored))
    if dialect != "modelopt":  # the next test has its config
        assert config_of(small)["quantization_config"]["weight_scale_encoding"] == "csf"
        assert config_of(restored) == config_of(source)


@pytest.mark.parametrize("origin", ["16 bits", "config.json", "hf_quant_config.json"])
def test_nvfp4_is_written_as_other_engines_know_it(nybble, serve, tmp_path, origin):
    """In ModelOpt's dialect, with an entry in config.json for the experts, and an index."""
    stored, values = fp4_experts("modelopt", num_hidden_layers=1)
    plain = {"16 bits": values, "config.json": stored}.get(origin)
    source = (plain or replace(stored, config=values.config)).write(tmp_path / "source", shards=1)
    if not plain:
        settings = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"}
        settings["exclude_modules"] = NOT_EXPERTS
        (source / origin).write_text(json.dumps({"quantization": settings}))
    flags = ["--module-format", "experts=nvfp4"]
    small = convert(nybble, source, tmp_path / "small", "--csf", *flags)

    settings = config_of(small)["quantization_config"]
    algorithm = "W4A16_NVFP4" if origin == "16 bits" else "NVFP4"
    entry = {"quant_algo": algorithm, "group_size": 16, "weight_scale_encoding": "csf"}
    assert (settings["quant_method"], settings["quant_algo"]) == ("modelopt", "MIXED_PRECISION")
    assert settings["quantized_layers"] == {"model.layers.0.mlp.experts": entry}
    assert plain or settings["kv_cache_scheme"]["num_bits"] == 8
    assert not (small / "hf_quant_config.json").exists()
    names = json.loads((small / "model.safetensors.index.json").read_text())["weight_map"]
    for member in ("weight", "weight_scale_2", "weight_scale.nvfp4_csf_fixed"):
        assert f"model.layers.0.mlp.experts.3.up_proj.{member}" in names
    assert answer_bits(serve, small) == answer_bits(serve, source, *flags)


def test_a_mixed_recipe_marks_its_experts(nybble, tmp_path):
    plain, _ = fp4_experts("modelopt", num_hidden_layers=1)
    names = ["model.layers.0.mlp.experts", "mtp.layers.0.mlp.experts"]
    layers = {name: {"quant_algo": "NVFP4"} for name in names}
    settings = {"quant_method": "modelopt", "quantized_layers": layers}
    source = plain.with_settings(settings).write(tmp_path / "source")
    (source / "hf_quant_config.json").write_text(json.dumps({"quantized_layers": layers}))
    small = convert(nybble, source, tmp_path / "small", "--csf")
    layers[names[0]]["weight_scale_encoding"] = "csf"
    assert config_of(small)["quantization_config"] == settings
    assert json.loads((small / "hf_quant_config.json").read_text()) == {"quantized_layers": layers}


@pytest.mark.parametrize("kind", KINDS)
def test_a_container_converts_to_an_ordinary_folder(nybble, serve, tmp_path, kind):
    plain, _ = fp4_experts(KINDS[kind])
    root = csf.write_container(tmp_path / "container", plain, kind)
    write_tokenizer(root / "metadata")
    assert serve(root, *SMALL).chat("Hello", max_tokens=1)["usage"]["prompt_tokens"] > 5
    expected = tensor_bytes(plain.write(tmp_path / "plain"))
    (root / "NOTICE").write_text("terms")
    for source in (root, csf.write_serving_directory(tmp_path / "serving", root, kind)):
        target = tmp_path / f"from-{source.name}"
        assert f"from {root}: NOTICE\n" in run_convert(nybble, source, target, "--no-csf")[1]
        assert tensor_bytes(target) == expected
        assert config_of(target) == plain.config
        assert (target / "tokenizer.json").exists()
        assert "would change the source" in run_convert(nybble, source, root / "new", "--csf")[1]


@pytest.mark.parametrize("dialect", ["modelopt", "packed_nvfp4"])
def test_a_container_comes_from_the_hub(nybble, tmp_path, dialect):
    plain, _ = fp4_experts(dialect)
    root = csf.write_container(tmp_path / "container", plain, "nvfp4")
    files = {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*.*")}
    hub = MockHub()
    hub.publish(files)
    environment = {"HOME": str(tmp_path), "TMPDIR": str(tmp_path), "HF_ENDPOINT": hub.url}
    try:
        command = [nybble, "inspect", MODEL]
        table = subprocess.check_output(command, env=environment, text=True)
        online = run_convert(nybble, MODEL, tmp_path / "online", "--no-csf", env=environment)
    finally:
        hub.stop()
    assert "routed experts nvfp4 csf 196.61 K" in " ".join(table.split())
    assert not list(tmp_path.glob("nybble-inspect-*"))
    environment["HF_HUB_OFFLINE"] = "1"
    offline = run_convert(nybble, MODEL, tmp_path / "offline", "--no-csf", env=environment)
    assert (online[0], offline[0]) == (0, 0), (online, offline)
    assert tensor_bytes(tmp_path / "offline") == tensor_bytes(plain.write(tmp_path / "plain"))


def test_a_container_may_be_made_of_links(serve, tmp_path):
    root = csf.write_container(tmp_path / "container", fp4_experts("modelopt")[0], "nvfp4")
    expected = answer_bits(serve, root)
    for name in ("metadata", "tensors"):
        (root / name).symlink_to((root / name).rename(tmp_path / f"moved-{name}"))
    assert answer_bits(serve, root) == expected


def test_quantizing_compresses_on_the_way(nybble, serve, tiny_model, tmp_path):
    source = tiny_model("qwen3_5_moe")
    status, log = run_convert(nybble, source, tmp_path / "small", "-q", "nvfp4", "--csf")
    assert status == 0
    assert "CSF: the experts' scales take" in log
    streams = [name for name in read_tensors(tmp_path / "small") if "_csf_" in name]
    assert len(streams) == 3 * 8 * 3 * 2
    assert answer_bits(serve, tmp_path / "small") == answer_bits(serve, source, "-q", "nvfp4")


@pytest.mark.parametrize(
    ("encode", "suffix", "damage", "message"),
    [
        (csf.slabs, "nvfp4_csf_fixed", lambda data: data[1:], "config.json implies"),
        (csf.slabs, "nvfp4_csf_exceptions", lambda data: data[::-1], "out of order"),
        (csf.blocks, "csf32_offsets", lambda data: data + 1, "do not start at 0"),
        (csf.blocks, "csf32_bases", lambda data: data * 0 + 0x80, "negative or NaN"),
    ],
)
def test_a_bad_stream_is_named(serve, tmp_path, encode, suffix, damage, message):
    """tests/unit/test_csf.c has the other faults."""
    plain = with_spread_scales(fp4_experts("modelopt")[0])
    tensors = csf.compressed(plain.tensors, encode)
    name = f"{SCALES}.{suffix}"
    tensors[name] = Tensor(tensors[name].dtype, damage(tensors[name].data))
    log = refusal(serve, replace(plain, tensors=tensors).write(tmp_path), *SMALL)
    assert name in log
    assert message in log


def first_shard(**changes):
    return lambda manifest: manifest["shards"][0].update(changes)


MANIFEST = "container/manifest.json"
CONTRACT = "container/build-contract.json"
SERVING = "serving/config.json"


@pytest.mark.parametrize(
    ("files", "edit", "message"),
    [
        ([MANIFEST], lambda file: file.update(family="other"), 'family is "other", but "tiny"'),
        ([MANIFEST, CONTRACT], lambda file: file.update(schema="x4t/1"), 'schema "x4t/1"'),
        ([MANIFEST, CONTRACT], lambda file: file.update(codec=csf.CODECS["mxfp4"]), "supported"),
        ([MANIFEST], lambda file: file.update(shards={}), "shards must be a list"),
        ([MANIFEST], first_shard(file="../a.safetensors"), "with no folder"),
        ([MANIFEST], first_shard(target_file_bytes=5), "should have 5 bytes"),
        ([MANIFEST], lambda file: file["shards"].append({"file": "a.safetensors"}), "no tensor"),
        ([CONTRACT], lambda file: file["source_names"].update({SCALES: "a"}), f"tensor {SCALES}"),
        ([CONTRACT], lambda file: file.pop("source_names"), "source_names must map"),
        ([SERVING], lambda file: file["quantization_config"].update(format_version=2), "be 1"),
        (
            [SERVING],
            lambda file: file["quantization_config"].update(checkpoint_root="../container"),
            "not the absolute path",
        ),
    ],
)
def test_a_bad_container_is_refused(serve, tmp_path, files, edit, message):
    plain, _ = fp4_experts("modelopt", num_hidden_layers=1)
    root = csf.write_container(tmp_path / "container", plain, "nvfp4")
    serving = csf.write_serving_directory(tmp_path / "serving", root, "nvfp4")
    for file in files:
        csf.edit_json(tmp_path / file, edit)
    log = refusal(serve, serving, *SMALL)
    assert files[0].partition("/")[2] in log
    assert message in log
