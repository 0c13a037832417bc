"""--prefill-activations, against transformers with its experts' operands rounded by PyTorch."""

import json
import re
import subprocess

import numpy as np
import pytest

from support.fp4 import Nvfp4, modelopt_checkpoint, modelopt_config
from support.oracle import Tolerance, load_oracle, oracle_logprobs, prompt_with_ends, score
from support.server import Server, StartError
from support.tensors import Tensor
from support.tiny import tiny_config, tiny_tensors, write_model

SMALL = ["--kv-cache-memory-bytes", "16M", "--max-model-len", 512]
PROMPT = prompt_with_ends(150)
# Two right results may lie on both sides of a rounding's edge. In one layer, that moves one token.
ALMOST_TIGHT = Tolerance(mean=1e-3, tail=5e-4, outliers=0.1)


def input_scale(module):
    """They differ from module to module, clip some rows, and make no ties."""
    return np.float32((2 + sum(module.encode()) % 7) / 2711.3)


def write_calibrated(folder, family="qwen3_moe", layers=1, changes=None):
    """The folder of a ModelOpt checkpoint, and its tensors as they were and as they are rounded."""
    config = tiny_config(family, num_hidden_layers=layers)
    tensors = tiny_tensors(config, "BF16")
    names = [name for name in tensors if re.search(r"\.(gate|up|down)_proj\.weight$", name)]
    stored, values = modelopt_checkpoint(tensors, names)
    for module in (name.removesuffix(".weight") for name in names):
        stored[f"{module}.input_scale"] = Tensor.of(np.array(input_scale(module)), "F32")
    stored = {name: tensor for name, tensor in (stored | (changes or {})).items() if tensor}
    quantization = {"quantization_config": modelopt_config(["*self_attn*", "lm_head"])}
    return write_model(folder, config | quantization, stored), config, tensors, values


def through_e4m3(values):
    import torch

    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def rows_in_8_bits(rows, _):
    factor = rows.new_tensor(448) / rows.abs().amax(-1, keepdim=True)
    return through_e4m3(rows * factor) / factor


def rows_in_4_bits(rows, scale):
    blocks = rows.reshape(len(rows), -1, 16)
    steps = through_e4m3(blocks.abs().amax(-1, keepdim=True) / (6 * scale)) * scale
    sizes = (blocks / steps).nan_to_num(0).clamp(-6, 6)
    spacings = 0.5 * (1 + (sizes.abs() > 2) + 2 * (sizes.abs() > 4))
    return ((sizes / spacings).round() * spacings * steps).reshape(rows.shape)


def narrow_experts(model, tensors, bits, prompt_rows):
    """Makes the first layer's experts round the first rows of what they are given."""
    import torch

    experts = model.model.layers[0].mlp.experts
    scope = "model.layers.0.mlp.experts"
    count = len(experts.down_proj)
    largest = max(
        input_scale(f"{scope}.{e}.{p}_proj") for e in range(count) for p in ("gate", "up")
    )

    def product(rows, module):
        stored = Nvfp4.of(tensors[f"{module}.weight"].floats())
        weight = narrow = torch.tensor(stored.floats())
        if bits == 8:  # the largest scale is 448, so the shift is by 3
            exact = (weight / stored.global_scale).bfloat16().float()
            narrow = through_e4m3(exact / 8) * 8 * stored.global_scale
        scale = float(input_scale(module) if "down" in module else largest)
        rounding = rows_in_8_bits if bits == 8 else rows_in_4_bits
        rounded = rounding(rows[:prompt_rows].bfloat16().float(), scale)
        return torch.cat([rounded @ narrow.T, rows[prompt_rows:] @ weight.T])

    def forward(rows, chosen, weights):
        total = torch.zeros_like(rows)
        for expert in range(count):
            gate, up = (product(rows, f"{scope}.{expert}.{p}_proj") for p in ("gate", "up"))
            output = product(torch.nn.functional.silu(gate) * up, f"{scope}.{expert}.down_proj")
            total += output * (weights * (chosen == expert)).sum(-1, keepdim=True)
        return total

    experts.forward = forward


@pytest.mark.parametrize(("bits", "device"), [(8, "reference"), (4, "reference"), (4, "cpu")])
def test_prompt_rows_agree_with_a_rounded_oracle_and_others_stay(serve, tmp_path, bits, device):
    folder, config, tensors, values = write_calibrated(tmp_path / "stored")
    flags = ["--device", device, "--dtype", "float32", "--prefill-activations", bits]
    server = serve(folder, *SMALL, *flags)
    assert f"prefill activations: {bits} bits in 1 of 1 expert layers" in server.log
    scored = score(server, PROMPT, 20)
    oracle = load_oracle(write_model(tmp_path / "values", config, values))

    def expected(prompt_rows):
        narrow_experts(oracle, tensors, bits, prompt_rows)
        return oracle_logprobs(oracle, scored.tokens)

    ALMOST_TIGHT.check(scored, expected(len(PROMPT)))
    assert not ALMOST_TIGHT.allows(scored.errors(expected(1))[0])
    assert not ALMOST_TIGHT.allows(scored.errors(expected(len(scored.tokens)))[1])


DOWN = "model.layers.1.mlp.experts.2.down_proj"


def scalar(value):
    return Tensor("F32", np.array(value, dtype=np.float32))


@pytest.mark.parametrize("scale", [None, scalar(0)])
def test_a_layer_that_lacks_a_scale_stays_at_16_bits(serve, tmp_path, scale):
    folder, *_ = write_calibrated(tmp_path, layers=2, changes={f"{DOWN}.input_scale": scale})
    log = serve(folder, *SMALL, "--device", "cpu", "--prefill-activations", 4).log
    assert "4 bits in 1 of 2 expert layers; the others stay at 16" in log


def test_a_bad_scale_is_named_only_where_it_is_needed(nybble, serve, tmp_path):
    folder, *_ = write_calibrated(tmp_path, layers=2, changes={f"{DOWN}.input_scale": scalar(-1)})
    serve(folder, *SMALL, "--device", "cpu", "--prefill-activations", 8)
    with pytest.raises(StartError, match=f"--prefill-activations 4: .*{DOWN}.input_scale"):
        Server(nybble, folder, *SMALL, "--device", "cpu", "--prefill-activations", 4)


def test_compressed_tensors_scale_divides(serve, tmp_path):
    def logprobs(name, changes):
        folder, *_ = write_calibrated(tmp_path / name, layers=2, changes=changes)
        server = serve(folder, *SMALL, "--device", "cpu", "--prefill-activations", 4)
        return list(score(server, PROMPT, 1).logprobs)

    divided = {f"{DOWN}.input_scale": None, f"{DOWN}.input_global_scale": scalar([4096])}
    assert logprobs("a", divided) == logprobs("b", {f"{DOWN}.input_scale": scalar(1 / 4096)})


def test_saved_state_is_shared_by_equal_arithmetic_alone(serve, tiny_model, tmp_path):
    def ask(bits):
        flags = ["-q", "mxfp4", "--cache-dir", tmp_path, "--prefill-activations", bits]
        server = serve(tiny_model("qwen3_moe"), *SMALL, "--device", "cpu", *flags)
        answer = server.complete(PROMPT, max_tokens=4, ignore_eos=True, temperature=0, logprobs=0)
        assert server.stop() == 0
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, answer["choices"][0]["logprobs"]["token_logprobs"], server.log

    _, wide, _ = ask(16)
    cached, narrow, _ = ask(8)
    assert cached == 0 and narrow != wide
    assert ask(8)[:2] == (128, narrow)
    cached, declined, log = ask(4)
    assert (cached, declined) == (128, wide)
    assert "stay at 16 bits: --prefill-activations 4 needs NVFP4 weights with calibrated" in log


def test_only_eval_narrows_a_dense_model(nybble, serve, tiny_model, tmp_path):
    folder = tiny_model("llama")
    flags = ["--device", "cpu", "-q", "nvfp4", "--prefill-activations", "8"]
    assert "it is for routed experts" in serve(folder, *SMALL, *flags).log
    (tmp_path / "text").write_text("The quick brown fox jumps over the lazy dog. " * 3)

    def divergence(bits):
        reference = ["--reference-quantization", "nvfp4", "--reference-prefill-activations", bits]
        text = ["--text", tmp_path / "text", "--window", "128", "--json"]
        command = [nybble, "eval", folder, *text, *flags, *reference]
        return json.loads(subprocess.check_output(command))["kl"]["mean"]

    assert divergence("8") == 0 < divergence("16")
