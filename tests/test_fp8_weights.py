"""Each dialect of FP8 against transformers, which is given the same values in FP32."""

import json
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from support.converting import PROMPT, SMALL, answer_bits, convert, run_convert, tensor_bytes
from support.fp4 import is_projection
from support.fp4_dialects import fp4_experts
from support.fp8 import DIALECTS, MXFP8, fp8_model, stack_experts, with_fp8
from support.oracle import check_tightly, check_within_rounding, load_oracle, score, to_bf16
from support.server import refusal
from support.tensors import Tensor, read_tensors

UP = "model.layers.0.mlp.up_proj"
CPU = ["--device", "cpu"]
RAGGED = {"num_hidden_layers": 1, "hidden_size": 192, "num_experts": 4}


@pytest.fixture
def check(serve, tmp_path):
    def check_checkpoint(stored, values, device="cpu"):
        folder = stored.write(tmp_path / "stored")
        server = serve(folder, *SMALL, "--device", device, "--dtype=float32")
        check_tightly(load_oracle(values.write(tmp_path / "values")), score(server, PROMPT, 4))
        assert "warning" not in server.log

    return check_checkpoint


def inspected(nybble, folder, *flags):
    """The report, and all that was printed."""
    result = subprocess.run([nybble, "inspect", folder, "--json", *flags], capture_output=True)
    return json.loads(result.stdout), result.stdout + result.stderr


@pytest.mark.parametrize("dialect", DIALECTS)
def test_agrees_with_transformers(check, dialect):
    check(*fp8_model("qwen3_moe", dialect, moe_intermediate_size=192, **RAGGED))


@pytest.mark.parametrize("dialect", ["block", "channel"])
def test_a_matrix_that_loads_in_slices(check, dialect):
    check(*fp8_model("llama", dialect, num_hidden_layers=1, intermediate_size=2112))


@pytest.mark.parametrize("dialect", ["block", "channel", "mxfp8"])
def test_default_arithmetic_agrees(serve, tmp_path, device, dialect):
    stored, values = fp8_model("qwen3_moe", dialect, moe_intermediate_size=192, **RAGGED)
    scored = score(serve(stored.write(tmp_path / "stored"), *SMALL, "--device", device), PROMPT, 30)
    check_within_rounding(load_oracle(values.write(tmp_path / "values")), scored, to_bf16)


def test_a_hybrid_on_the_reference(check):
    check(*fp8_model("qwen3_5", "block"), device="reference")


def test_stacked_experts_have_the_same_bits(nybble, serve, tmp_path):
    stored, _ = fp8_model("qwen3_moe", "block", moe_intermediate_size=128, **RAGGED)
    stacked = replace(stored, tensors=stack_experts(stored.tensors, 4))
    expected = answer_bits(serve, stored.write(tmp_path / "apart"), "--quantization", "fp8")
    assert answer_bits(serve, stacked.write(tmp_path / "stacked")) == expected
    apart, together = (inspected(nybble, tmp_path / name)[0] for name in ("apart", "stacked"))
    assert together["parts"] == apart["parts"]


@pytest.mark.parametrize("experts", ["modelopt", "deepseek"])
def test_fp8_attention_beside_fp4_experts(check, experts):
    stored, values = fp4_experts(experts)
    names = [name for name in filter(is_projection, values.tensors) if "self_attn" in name]
    layers = {"model.layers.0.self_attn": "FP8", "model.layers.1.self_attn": "MXFP8"}
    dialects = {"0": DIALECTS["tensor"], "1": MXFP8}
    if experts == "deepseek":
        dialects = dict.fromkeys(dialects, replace(DIALECTS["deepseek"], block=(128, 128)))
    else:
        layers |= {f"model.layers.{layer}.mlp.experts": "NVFP4" for layer in dialects}
        recipe = {module: {"quant_algo": algorithm} for module, algorithm in layers.items()}
        stored = stored.with_settings({"quant_method": "modelopt", "quantized_layers": recipe})
    for layer, dialect in dialects.items():
        with_fp8(stored.tensors, values.tensors, [n for n in names if f".{layer}." in n], dialect)
    check(stored, values)


def spoiled(value):
    def spoil(tensor):
        data = tensor.data.copy()
        data.flat[-1] = value
        return Tensor(tensor.dtype, data)

    return spoil


@pytest.mark.parametrize(
    ("dialect", "member", "change", "message"),
    [
        ("mxfp8", "weight", spoiled(0x7F), "NaN"),
        ("block", "weight", spoiled(0xFF), "NaN"),
        ("mxfp8", "weight_scale", spoiled(247), "far too large"),
        ("deepseek", "scale", spoiled(255), "NaN"),
        ("tensor", "weight_scale", spoiled(np.inf), "far too large"),
        ("channel", "weight_scale", spoiled(-1), "negative"),
        ("small_block", "weight_scale_inv", spoiled(np.nan), "NaN"),
        ("small_block", "weight_scale_inv", lambda old: Tensor("F32", old.data.T), "32x32"),
        ("mxfp8", "weight_scale", lambda old: Tensor.of(old.data, "BF16"), "32x32"),
        ("mxfp8", "weight_scale", lambda old: Tensor("I8", old.data), "must be F32"),
        ("tensor", "weight_scale", lambda _: None, "is missing"),
    ],
)
def test_a_wrong_tensor_is_named(serve, tmp_path, dialect, member, change, message):
    stored, _ = fp8_model("llama", dialect, num_hidden_layers=1, intermediate_size=320)
    name = f"{UP}.{member}"
    if tensor := change(stored.tensors.pop(name)):
        stored.tensors[name] = tensor
    log = refusal(serve, stored.write(tmp_path), *SMALL)
    assert name in log
    assert message in log


def test_flags_that_do_not_fit_are_refused(nybble, serve, tiny_model, tmp_path):
    folder = fp8_model("llama", "block", tie_word_embeddings=False)[0].write(tmp_path / "source")
    assert "already in FP8" in refusal(serve, folder, *SMALL, "-q", "mxfp8")
    assert "stored as fp8" in refusal(serve, folder, *SMALL, "--module-format", "mlp=nvfp4")
    assert "use --quantization mxfp8" in refusal(serve, tiny_model("llama"), *SMALL, "-q", "fp8")
    _, log = run_convert(nybble, folder, tmp_path / "new", "--module-format", "lm_head=mxfp8")
    assert "cannot name another format" in log


def test_convert_rounds_by_the_rule_and_as_loading_does(nybble, serve, tiny_model, tmp_path):
    source = tiny_model("qwen3_moe")
    target = convert(nybble, source, tmp_path / "new", "-q", "mxfp8")
    written = read_tensors(target)
    for name, tensor in read_tensors(source).items():
        if is_projection(name):
            codes, scales, _ = MXFP8.round(tensor.floats())
            assert np.array_equal(written[name].data, codes)
            assert np.array_equal(written[f"{name}_scale"].data, scales.data)
    assert answer_bits(serve, target, *CPU) == answer_bits(serve, source, *CPU, "-q", "mxfp8")


@pytest.mark.parametrize("dialect", ["nvfp4", "mxfp8", "channel", "compressed"])
def test_convert_adds_mxfp8_to_a_quantized_checkpoint(nybble, serve, tmp_path, dialect):
    if dialect == "nvfp4":
        stored, pattern, more = fp4_experts("modelopt")[0], "self_attn", ["--csf"]
    else:
        stored, _ = fp8_model("llama", dialect, tie_word_embeddings=False)
        pattern, more = "lm_head", []
    source = stored.write(tmp_path / "source")
    flags = ["--module-format", f"{pattern}=mxfp8"]
    target = convert(nybble, source, tmp_path / "new", *flags, *more)
    assert answer_bits(serve, target, *CPU) == answer_bits(serve, source, *CPU, *flags)
    written = tensor_bytes(target)
    for name, tensor in tensor_bytes(source).items():
        if name.endswith(".weight"):
            is_rounded = pattern in name and "norm" not in name
            assert written[name][0] == "F8_E4M3" if is_rounded else written[name] == tensor


def test_a_gpu_is_planned_for_eight_bits(nybble, tmp_path):
    def planned(checkpoint, name):
        report, _ = inspected(nybble, checkpoint.write(tmp_path / name), "--device-memory=8GiB")
        return report["plan"]["weight_bytes"]

    stored, values = fp8_model("llama", "block", head_dim=64)
    narrow = sum(t.data.size for t in stored.tensors.values() if t.dtype == "F8_E4M3")
    assert 0.9 * narrow < planned(values, "values") - planned(stored, "stored") < narrow
