"""Each family and weight format against transformers, through prefill and through decode."""

import copy
import json
import re
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import pytest

from support import fp4
from support.converting import convert
from support.oracle import (
    TIGHT,
    Scored,
    activation_rounding,
    check_tightly,
    check_within_rounding,
    load_oracle,
    oracle_logprobs,
    prompt_with_ends,
    random_prompt,
    rounding_tolerance,
    score,
    settle_ties,
    to_bf16,
    to_int8,
)
from support.tensors import read_tensors
from support.tiny import (
    FAMILIES,
    HYBRIDS,
    WINDOWS_AND_LATENTS,
    tiny_config,
    tiny_tensors,
    write_model,
)
from support.trained import SLICE_VOCABULARY
from support.weights import is_hybrid

WEIGHTS = ["bf16", "f16", "modelopt", "nvfp4", "mxfp4"]
MODELS = [(family, weights) for family in FAMILIES for weights in WEIGHTS]
MODELS += [("qwen3_5", weights) for weights in ("bf16", "f16", "modelopt", "nvfp4")]
MODELS += [("qwen3_5_moe", weights) for weights in ("bf16", "modelopt", "mxfp4")]
MODELS += [("qwen4_exp", weights) for weights in ("bf16", "modelopt_experts", "nvfp4")]
OTHER_MODELS = [(family, "bf16") for family in WINDOWS_AND_LATENTS]
OTHER_MODELS += [("mimo_v2_flash", "mxfp4"), ("glm5_next", "nvfp4"), ("deepseek_v4", "mxfp4")]
ALL_FAMILIES = [*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS]

# Prompts take several chunks, and both they and their answers cross pages. The long one's answer
# starts past any first split of attention, and in the middle of an indexer's group.
SMALL_SERVER = ["--max-num-batched-tokens", 192, "--max-model-len", 2048, "--max-num-seqs", 4]
SMALL_SERVER += ["--kv-cache-memory-bytes", 2**27]
PROMPT = prompt_with_ends(301)
LONG_PROMPT = prompt_with_ends(1130)
ANSWER_TOKENS = 100
# For a steady mean. A near tie of an indexer or a router makes one token's error a hundred times
# the usual, and a recurrent layer passes it on to the next few.
UNEVEN_ANSWER_TOKENS = {"qwen4_exp": 200, "qwen3_5_moe": 400} | dict.fromkeys(
    WINDOWS_AND_LATENTS, 400
)

TIGHT_SERVER = ["--device", "cpu", "--dtype", "float32"]

# Llama carries the biases, so that every kind of tensor is in some model here.
SETTINGS = {"llama": {"attention_bias": True, "mlp_bias": True}}


@dataclass(frozen=True)
class Case:
    folder: Path
    flags: list
    oracle_folder: Path  # the same weights, with FP4 widened to FP32
    answer_tokens: int = ANSWER_TOKENS


def write_case(folder, family, weights):
    config = tiny_config(family, **SETTINGS.get(family, {}))
    tensors = tiny_tensors(config, "F16" if weights == "f16" else "BF16")
    stored, values, stored_config, flags = tensors, tensors, config, []
    if weights.startswith("modelopt"):
        names = list(filter(fp4.is_projection, tensors))
        if weights == "modelopt_experts":
            names = [name for name in names if ".experts." in name]
        stored, values = fp4.modelopt_checkpoint(tensors, names)
        stored_config = config | {"quantization_config": fp4.modelopt_config(["lm_head"])}
    elif weights in ("nvfp4", "mxfp4"):
        values = fp4.quantized(tensors, weights)
        flags = ["--quantization", weights]
    return Case(
        write_model(folder / "stored", stored_config, stored),
        SMALL_SERVER + flags,
        write_model(folder / "oracle", config, values),
        UNEVEN_ANSWER_TOKENS.get(family, ANSWER_TOKENS),
    )


@pytest.mark.parametrize(("family", "weights"), MODELS)
def test_float32_agrees_tightly(serve, tmp_path, family, weights):
    case = write_case(tmp_path, family, weights)
    server = serve(case.folder, *case.flags, *TIGHT_SERVER)
    prompt = PROMPT if family in HYBRIDS and weights != "bf16" else LONG_PROMPT
    check_tightly(load_oracle(case.oracle_folder), score(server, prompt, ANSWER_TOKENS))


@pytest.mark.parametrize(("family", "weights"), MODELS)
def test_default_arithmetic_agrees(serve, tmp_path, family, weights, device):
    case = write_case(tmp_path, family, weights)
    server = serve(case.folder, *case.flags, "--device", device)
    oracle = load_oracle(case.oracle_folder)
    rounding = activation_rounding(device, fp4=weights not in ("bf16", "f16"))
    is_thorough = weights == "bf16" or (weights == "modelopt" and family in FAMILIES)
    for prompt in (PROMPT, LONG_PROMPT) if is_thorough else (PROMPT,):
        check_within_rounding(oracle, score(server, prompt, case.answer_tokens), rounding)


@pytest.mark.parametrize(("family", "weights"), OTHER_MODELS)
def test_windows_and_latents_agree(serve, tmp_path, family, weights, device):
    """An answer wraps every window several times, and closes three groups of 128."""
    case = write_case(tmp_path, family, weights)
    oracle = load_oracle(case.oracle_folder)
    if device == "cpu":
        tight = serve(case.folder, *case.flags, *TIGHT_SERVER)
        check_tightly(oracle, score(tight, PROMPT, case.answer_tokens))
    scored = score(serve(case.folder, *case.flags, "--device", device), PROMPT, case.answer_tokens)
    check_within_rounding(oracle, scored, activation_rounding(device, fp4=weights != "bf16"))


@pytest.mark.parametrize("family", ALL_FAMILIES)
def test_reference_device_agrees_tightly(serve, tmp_path, family):
    case = write_case(tmp_path, family, "modelopt")
    server = serve(case.folder, *case.flags, "--device", "reference")
    check_tightly(load_oracle(case.oracle_folder), score(server, PROMPT, 30))


def noticer(serve, case, prompt, answer_tokens):
    """Gives the oracle, and a function that says whether a changed one breaks the loosest bound,
    both through prefill and through decode."""
    scored = score(serve(case.folder, *case.flags, *TIGHT_SERVER), prompt, answer_tokens)
    oracle = load_oracle(case.oracle_folder)
    exact = oracle_logprobs(oracle, scored.tokens)
    TIGHT.check(scored, exact)
    loosest = rounding_tolerance(oracle, scored.tokens, exact, to_int8)

    def is_noticed(model):
        return not any(map(loosest.allows, scored.errors(oracle_logprobs(model, scored.tokens))))

    return oracle, is_noticed


def tensor_kinds(model):
    return {
        re.sub(r"\.\d+\.", ".*.", name) for name in model.state_dict() if "ngram_heads" not in name
    }


def with_reset(model, kind):
    """A copy in which those norms multiply by one, or those other tensors are zero."""
    is_zero_centered = is_hybrid(model.config.to_dict()) and "linear_attn" not in kind
    damaged = copy.deepcopy(model)
    is_factor = "norm" in kind and not kind.endswith("bias") and not is_zero_centered
    for name, parameter in damaged.state_dict().items():
        if fnmatch(name, kind):
            parameter.fill_(1 if is_factor else 0)
    return damaged


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS])
def test_the_loosest_bound_has_power(serve, tmp_path, family):
    """It notices any one kind of tensor being reset, and --quantization being ignored."""
    oracle, is_noticed = noticer(serve, write_case(tmp_path, family, "bf16"), PROMPT[:120], 60)
    kinds = [kind for kind in tensor_kinds(oracle) if "indexer" not in kind]
    assert len(kinds) >= 13
    assert [kind for kind in kinds if not is_noticed(with_reset(oracle, kind))] == []
    for weights in ("nvfp4", "mxfp4"):
        rounded = write_case(tmp_path / weights, family, weights)
        assert is_noticed(load_oracle(rounded.oracle_folder))


@pytest.mark.parametrize("family", WINDOWS_AND_LATENTS)
def test_the_loosest_bound_has_power_with_windows_and_latents(serve, tmp_path, family):
    """It notices any one kind of tensor being reset, tables and the router's bias among them."""
    oracle, is_noticed = noticer(serve, write_case(tmp_path, family, "bf16"), PROMPT[:150], 80)
    kinds = [kind for kind in tensor_kinds(oracle) if "visual" not in kind]
    assert len(kinds) >= 17
    assert [kind for kind in kinds if not is_noticed(with_reset(oracle, kind))] == []


def test_the_loosest_bound_has_power_over_sparse_attention(serve, tmp_path):
    """The indexer's tensors take a longer prompt to show, as does attending to every row."""
    oracle, is_noticed = noticer(serve, write_case(tmp_path, "qwen4_exp", "bf16"), PROMPT, 50)
    kinds = [kind for kind in tensor_kinds(oracle) if "indexer" in kind]
    assert len(kinds) == 3
    assert [kind for kind in kinds if not is_noticed(with_reset(oracle, kind))] == []
    indexer = oracle.model.layers[-1].self_attn.indexer
    indexer.register_forward_hook(lambda module, inputs, chosen: chosen | True)
    assert is_noticed(oracle)


@pytest.mark.parametrize("family", HYBRIDS)
def test_the_loosest_bound_notices_state_lost_long_ago(serve, tmp_path, family):
    """The delta rule forgets everything once, some 200 tokens before the answer."""
    oracle, is_noticed = noticer(serve, write_case(tmp_path, family, "bf16"), PROMPT, 50)

    def forget(module, inputs, decays):
        decays[:, 100] = 3000

    for name, module in oracle.named_modules():
        if name.endswith("in_proj_a"):
            module.register_forward_hook(forget)
    assert is_noticed(oracle)


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss", "mimo_v2_flash"])
def test_a_router_may_choose_otherwise_only_at_a_near_tie(tmp_path, family):
    from support.ties import Routers

    oracle = load_oracle(write_case(tmp_path, family, "bf16").oracle_folder)
    tokens = PROMPT[:120]
    with Routers() as routers:
        exact = oracle_logprobs(oracle, tokens)
    closest = routers.gaps[0].argsort().tolist()

    def share_left_unexplained(positions):
        with Routers([(position, 0) for position in positions]):
            scored = Scored(tokens, oracle_logprobs(oracle, tokens), 1)
        _, settled = settle_ties(oracle, scored, to_bf16)
        return abs(scored.logprobs - settled).sum() / abs(scored.logprobs - exact).sum()

    assert share_left_unexplained(closest[:2]) == 0
    assert share_left_unexplained(closest[30:32]) > 0.8


def check_gpu_against_cpu(serve, case, prompt):
    """The GPU answers; the CPU then scores that same text, in FP32."""
    scored = score(serve(case.folder, *case.flags, "--device", "cuda"), prompt, case.answer_tokens)
    on_cpu = score(serve(case.folder, *case.flags, *TIGHT_SERVER), scored.tokens, 1)
    oracle = load_oracle(case.oracle_folder)
    exact = oracle_logprobs(oracle, scored.tokens)
    rounding_tolerance(oracle, scored.tokens, exact, to_bf16).check(scored, on_cpu.logprobs[:-1])


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("family", "weights"), [model for model in MODELS if model[1] not in ("f16", "nvfp4")]
)
def test_gpu_agrees_with_cpu(serve, tmp_path, family, weights, device):
    check_gpu_against_cpu(serve, write_case(tmp_path, family, weights), LONG_PROMPT)


def slice_case(real_slice, folder, quantization):
    if not quantization:
        return Case(real_slice, SMALL_SERVER, real_slice)
    config = json.loads((real_slice / "config.json").read_text())
    write_model(folder, config, fp4.quantized(read_tensors(real_slice), quantization))
    return Case(real_slice, [*SMALL_SERVER, "--quantization", quantization], folder)


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_gpu_agrees_with_cpu_on_trained_slice(serve, tmp_path, device, real_slice, quantization):
    case = slice_case(real_slice, tmp_path, quantization)
    check_gpu_against_cpu(serve, case, random_prompt(len(LONG_PROMPT), SLICE_VOCABULARY))


def test_trained_slice_agrees(serve, device, real_slice):
    assert sum(path.stat().st_size for path in real_slice.iterdir()) < 35e6
    server = serve(real_slice, *SMALL_SERVER, "--device", device)
    scored = score(server, random_prompt(200, SLICE_VOCABULARY), 60)
    check_within_rounding(load_oracle(real_slice), scored, to_bf16)


STORY = (
    "The lighthouse keeper climbed the stairs each evening at dusk. There were 214 of them, and "
    "she had long since stopped counting. At the top she wiped the salt from the glass, trimmed "
    "the wick, and wrote the direction of the wind in a ledger that nobody had ever asked to see. "
    "One night in November, a ship appeared where no ship should have been, and"
)


@pytest.mark.parametrize("quantization", [None, "nvfp4"])
def test_trained_model_agrees(nybble, serve, tmp_path, real_model, quantization):
    """numpy is slow to round so many weights, so the oracle has them from `nybble convert`."""
    import torch

    oracle = load_oracle(real_model)
    flags = SMALL_SERVER.copy()
    if quantization:
        flags += ["--quantization", quantization]
        rounded = read_tensors(convert(nybble, real_model, tmp_path / "fp4", "-q", quantization))
        for name, parameter in oracle.named_parameters():
            if fp4.is_projection(name):
                weight = fp4.read_weight(rounded, name.removesuffix(".weight"))
                parameter.copy_(torch.from_numpy(weight.floats()))

    server = serve(real_model, *flags, *TIGHT_SERVER)
    prompt = server.post("/tokenize", {"prompt": STORY}).json()["tokens"]
    check_tightly(oracle, score(server, prompt, 20))

    scored = score(serve(real_model, *flags, "--device", "cpu"), prompt, 20)
    check_within_rounding(oracle, scored, activation_rounding("cpu", fp4=bool(quantization)))


@pytest.mark.parametrize("flags", [[], ["--quantization", "nvfp4"]], ids=["bf16", "nvfp4"])
def test_trained_model_answers_sensibly(serve, real_model, flags):
    """Only a question that it can answer in BF16 says anything of its rounding."""
    server = serve(real_model, *flags, "--device", "cpu", *SMALL_SERVER)
    for question, answer in [
        ("What is the capital of France?", "Paris"),
        ("What is the largest planet in the solar system?", "Jupiter"),
        ("Who wrote Romeo and Juliet?", "Shakespeare"),
    ]:
        choice = server.chat(question, temperature=0, max_tokens=24)["choices"][0]
        assert re.search(answer, choice["message"]["content"])
