"""--kv-cache-dtype fp8, against transformers with its cache rounded by PyTorch."""

import re
from dataclasses import replace

import numpy as np
import pytest

from support.oracle import (
    Tolerance,
    load_oracle,
    oracle_logprobs,
    prompt_with_ends,
    rounding_tolerance,
    score,
    to_bf16,
)
from support.server import Server, StartError
from support.tensors import Tensor
from support.tiny import WINDOWS_AND_LATENTS, tiny_config, tiny_tensors, write_model

FP8 = ["--kv-cache-dtype", "fp8", "--kv-cache-memory-bytes", "16M", "--max-model-len", 512]
ATTENTION = "model.layers.0.self_attn"
PROMPT = prompt_with_ends(150)
# Now and then, two right results lie on both sides of a rounding's edge. In one layer, that moves
# only a few tokens.
ALMOST_TIGHT = Tolerance(mean=2e-4, tail=5e-4, outliers=0.1)


def write_with_scales(folder, scales):
    config = tiny_config("qwen3", num_hidden_layers=1)
    tensors = tiny_tensors(config, "BF16")
    extra = {f"{ATTENTION}.{name}": scalar(value) for name, value in scales.items()}
    return (
        write_model(folder / "stored", config, tensors | extra),
        write_model(folder / "oracle", config, tensors),
    )


def scalar(value):
    return Tensor("F32", np.array(value, dtype=np.float32))


def with_fp8_cache(model, key_scale, value_scale):
    import torch
    from transformers import DynamicCache

    def through_fp8(rows, scale):
        return (rows / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale

    class Cache(DynamicCache):
        def update(self, keys, values, *others):
            keys, values = through_fp8(keys, key_scale), through_fp8(values, value_scale)
            return super().update(keys, values, *others)

    def with_cache(ids, use_cache):
        return model(ids, past_key_values=Cache())

    with_cache.named_parameters = model.named_parameters
    return with_cache


def rounded_logprobs(model, tokens, *scales):
    return oracle_logprobs(with_fp8_cache(model, *scales), tokens)


@pytest.mark.parametrize(
    ("stored", "scales", "back_end"),
    [
        ({}, (1, 1), "cpu"),
        ({"k_proj.k_scale": 0.004, "v_proj.v_scale": 37}, (0.004, 37), "cpu"),
        ({"k_scale": 0.3, "v_scale": [0.07]}, (0.3, 0.07), "reference"),
        ({"kv_scale": 0.3}, (0.3, 0.3), "cpu"),
    ],
)
def test_it_agrees_with_a_rounded_oracle(serve, tmp_path, stored, scales, back_end):
    folder, oracle_folder = write_with_scales(tmp_path, stored)
    scored = score(serve(folder, *FP8, "--device", back_end, "--dtype", "float32"), PROMPT, 40)
    oracle = load_oracle(oracle_folder)
    ALMOST_TIGHT.check(scored, rounded_logprobs(oracle, scored.tokens, *scales))
    for wrong in ([1.1 * scales[0], scales[1]], [scales[0], 1.1 * scales[1]]):
        errors, _ = scored.errors(rounded_logprobs(oracle, scored.tokens, *wrong))
        assert not ALMOST_TIGHT.allows(errors)


def test_the_usual_arithmetic_agrees_within_rounding(serve, tmp_path, device):
    """Both scales are so small that many numbers saturate, which shows even through BF16."""
    scales = (0.003, 0.002)
    folder, oracle_folder = write_with_scales(
        tmp_path, {"k_scale": scales[0], "v_scale": scales[1]}
    )
    scored = score(serve(folder, *FP8, "--device", device), PROMPT, 100)
    oracle = load_oracle(oracle_folder)
    exact = rounded_logprobs(oracle, scored.tokens, *scales)
    tolerance = rounding_tolerance(with_fp8_cache(oracle, *scales), scored.tokens, exact, to_bf16)
    tolerance.check(scored, exact)
    for wrong in ([1, scales[1]], [scales[0], 1]):
        for errors in scored.errors(rounded_logprobs(oracle, scored.tokens, *wrong)):
            assert not tolerance.allows(errors)


@pytest.mark.parametrize("scale", [0, -1, float("nan"), 1e30, [1, 1]])
def test_a_bad_scale_is_named(nybble, tmp_path, scale):
    folder, _ = write_with_scales(tmp_path, {"k_scale": scale})
    with pytest.raises(StartError, match=f"tensor {ATTENTION}.k_scale"):
        Server(nybble, folder, *FP8, "--device", "cpu")


@pytest.mark.parametrize("name", ["k_proj.k_bias", "v_proj.v_bias"])
def test_an_affine_cache_is_refused_by_name(nybble, tmp_path, name):
    folder, _ = write_with_scales(tmp_path, {name: [0.5] * 64})
    with pytest.raises(StartError, match=f"{name} belongs to ModelOpt's affine KV cache"):
        Server(nybble, folder, "--device", "cpu")


def test_twice_the_tokens_fit(serve, tiny_model, device):
    def tokens(kind):
        server = serve(tiny_model(), *FP8, "--device", device, "--kv-cache-dtype", kind)
        return int(re.search(r"cache: (\d+) tokens", server.log)[1])

    assert tokens("fp8") == pytest.approx(2 * tokens("auto"), rel=0.02)


@pytest.mark.parametrize("family", ["llama", "qwen4_exp", *WINDOWS_AND_LATENTS])
def test_a_restart_hits_with_the_same_bits_and_only_in_fp8(
    serve, tiny_model, tmp_path, family, device
):
    def ask(*flags):
        server = serve(
            tiny_model(family), *FP8, "--device", device, "--cache-dir", tmp_path, *flags
        )
        answer = server.complete(PROMPT, max_tokens=9, ignore_eos=True, temperature=0, logprobs=0)
        assert server.stop() == 0
        cached = answer["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, answer["choices"][0]["logprobs"]["token_logprobs"]

    cached, first = ask()
    assert cached == 0
    assert ask() == (128, first)
    cached, wide = ask("--kv-cache-dtype", "auto")
    assert cached == 0 and wide != first


@pytest.mark.parametrize("family", WINDOWS_AND_LATENTS)
def test_windows_latents_and_pooled_rows_are_rounded_alike_on_both_back_ends(
    serve, tiny_model, family
):
    """It moves their results, and the reference's just as the CPU's."""
    folder = tiny_model(family)
    scored = score(serve(folder, *FP8, "--device", "cpu", "--dtype", "float32"), PROMPT, 40)
    again = score(serve(folder, *FP8, "--device", "reference"), scored.tokens, 1).logprobs[:-1]
    moved = np.abs(scored.logprobs - oracle_logprobs(load_oracle(folder), scored.tokens))
    assert 0.003 < np.median(moved) < 0.1
    assert np.median(np.abs(scored.logprobs - again)) < np.median(moved) / 20


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("family", WINDOWS_AND_LATENTS)
def test_a_gpu_loses_as_much_to_it_as_the_cpu(serve, tiny_model, family, device):
    """BF16 tips many numbers over a rounding's edge, so only the size of the loss is the same."""
    folder = tiny_model(family)
    on_gpu = score(serve(folder, *FP8, "--device", device), PROMPT, 150)
    on_cpu = score(serve(folder, *FP8, "--device", "cpu", "--dtype", "float32"), on_gpu.tokens, 1)
    exact = oracle_logprobs(load_oracle(folder), on_gpu.tokens)
    expected = replace(on_gpu, logprobs=on_cpu.logprobs[:-1]).errors(exact)
    for loss, cpu_loss in zip(on_gpu.errors(exact), expected, strict=True):
        assert 0.5 < np.median(loss) / np.median(cpu_loss) < 2
