"""A model that is split over ranks, against the same model on one."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

from support import csf
from support.fp4_dialects import fp4_experts
from support.fp8 import fp8_model
from support.oracle import TIGHT, Tolerance, prompt_with_ends, score
from support.server import refusal
from support.sockets import wait_for
from support.tensors import Tensor
from support.tiny import (
    FAMILIES,
    HYBRIDS,
    TOKENIZER_SIZE,
    WINDOWS_AND_LATENTS,
    stack_experts,
    tiny_config,
    tiny_tensors,
    write_model,
)

SMALL = ["--threads", 1, "--max-model-len", 512, "--kv-cache-memory-bytes", "16M"]
CPU = ["--device", "cpu", *SMALL]
ON_GPU = pytest.mark.parametrize("device", ["cuda"], indirect=True)
TIGHT_CPU = [*CPU, "--dtype", "float32", "--max-num-seqs", 1, "--max-num-batched-tokens", 128]
PROMPT = prompt_with_ends(133)

# No number of ranks divides these evenly, and the larger numbers leave some ranks with nothing.
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 320}
SHAPES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen3": {"num_attention_heads": 10, "num_key_value_heads": 5, "head_dim": 64},
    "qwen3_moe": EXPERTS | {"num_attention_heads": 12, "num_key_value_heads": 2, "head_dim": 32},
    "qwen3_5": {"linear_num_key_heads": 5, "linear_num_value_heads": 10, "linear_key_head_dim": 32}
    | {"linear_value_head_dim": 32},
    "qwen3_5_moe": EXPERTS | {"shared_expert_intermediate_size": 128},
    "qwen4_exp": {"num_experts": 4, "moe_intermediate_size": 128},
    "gpt_oss": {"num_attention_heads": 6, "num_hidden_layers": 4, "intermediate_size": 320},
    "mimo_v2_flash": {"num_attention_heads": 6, "moe_intermediate_size": 128},
    "glm5_next": {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "moe_intermediate_size": 128},
    "deepseek_v4": {"num_attention_heads": 6, "o_groups": 3, "head_dim": 128},
}
# A GPU takes no heads of 32, and only latents of 512. In BF16, one near tie of gpt-oss's router
# moves a token by more than all rounding of an answer together, so it gets no choice of experts.
FOR_GPU = {
    "gpt_oss": {"num_local_experts": 2},
    "qwen3_moe": {"head_dim": 64},
    "qwen3_5": {"linear_key_head_dim": 128, "linear_value_head_dim": 128},
    "glm5_next": {"kv_lora_rank": 512},
    "deepseek_v4": {"head_dim": 512},
}


def on(device):
    on_gpu = ["--share-gpu"] if device == "cuda" else []
    return ["--device", device, *on_gpu, *SMALL]


@pytest.fixture
def model(tiny_model, request):
    on_gpu = "device" in request.fixturenames and request.getfixturevalue("device") == "cuda"
    changes = FOR_GPU if on_gpu else {}
    return lambda family: tiny_model(family, **SHAPES[family] | changes.get(family, {}))


def scored(serve, folder, *flags, prompt=PROMPT, generated=8):
    server = serve(folder, *flags)
    result = score(server, prompt, generated)
    server.stop()
    return result


def assert_agree(serve, folder, splits, *flags, prompt=PROMPT):
    alone = scored(serve, folder, *flags, prompt=prompt)
    for split in splits:
        found = scored(serve, folder, *flags, *split.split(), prompt=prompt)
        assert found.tokens == alone.tokens, split
        TIGHT.check(found, alone.logprobs)


@pytest.mark.parametrize(
    ("index", "family"), list(enumerate([*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS]))
)
def test_every_family_agrees_with_one_rank(serve, model, index, family):
    """Each also takes a turn at the larger numbers."""
    splits = [f"-tp {ranks} -dcp {spread}" for ranks in (2, 3, 4) for spread in (1, ranks)]
    larger = ["-tp 5", "-tp 8 -dcp 8", "-tp 7 -dcp 7", "-tp 6 -dcp 2", "-tp 5 -dcp 5", "-tp 7"]
    splits += ["-tp 8", larger[index % len(larger)]]
    assert_agree(serve, model(family), splits, *TIGHT_CPU)


def assert_round_alike(serve, folder, device, splits, *flags, prompt=PROMPT, generated=40):
    """In the device's own arithmetic. Outliers are for near ties of a router or an indexer."""
    few = [*on(device), "--max-num-seqs", 1, "--max-num-batched-tokens", 128, *flags]
    alone = serve(folder, *few)
    exact = serve(folder, *TIGHT_CPU, *flags)
    for split in splits:
        found = scored(serve, folder, *few, *split.split(), prompt=prompt, generated=generated)
        truth, of_one = (score(one, found.tokens, 1).logprobs[:-1] for one in (exact, alone))
        usual = replace(found, logprobs=of_one).errors(truth)
        for errors, of_phase in zip(found.errors(truth), usual, strict=True):
            bound = Tolerance(4 * of_phase.mean(), 3 * np.quantile(of_phase, 0.8), outliers=0.2)
            assert bound.allows(errors), (split, bound, bound.measure(errors))


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS])
def test_ranks_round_about_as_much_as_one(serve, model, family, device):
    assert_round_alike(serve, model(family), device, ["-tp 2", "-tp 3", "-tp 4"])


@ON_GPU
@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS])
def test_a_spread_cache_rounds_about_as_much_as_one_rank(serve, model, family, device):
    splits = [f"-tp {ranks} -dcp {ranks}" for ranks in (2, 3, 4)]
    assert_round_alike(serve, model(family), device, splits)


@ON_GPU
@pytest.mark.parametrize(
    ("family", "split", "cache"),
    [
        ("gpt_oss", "-tp 4 -dcp 2", "auto"),
        ("mimo_v2_flash", "-tp 3 -dcp 3", "fp8"),
        ("qwen4_exp", "-tp 6 -dcp 6", "fp8"),
        ("glm5_next", "-tp 2 -dcp 2", "fp8"),
        ("deepseek_v4", "-tp 4 -dcp 4", "auto"),
    ],
)
def test_a_long_spread_cache_rounds_about_as_much(serve, model, family, split, cache, device):
    """Each rank has more than a page and a budget, and some have no head."""
    flags = ["--kv-cache-dtype", cache]
    prompt = prompt_with_ends(430)
    assert_round_alike(serve, model(family), device, [split], *flags, prompt=prompt, generated=24)


@pytest.mark.parametrize("family", ["qwen3", "qwen4_exp", "glm5_next", "deepseek_v4"])
def test_a_spread_cache_agrees_where_each_rank_has_more_than_a_page_and_a_budget(
    serve, model, family
):
    splits = ["-tp 2 -dcp 2", "-tp 4 -dcp 4", "-tp 6 -dcp 6"]
    assert_agree(serve, model(family), splits, *TIGHT_CPU, prompt=prompt_with_ends(470))


@pytest.mark.parametrize("family", ["llama", "qwen4_exp", "gpt_oss", "deepseek_v4"])
def test_the_reference_agrees_with_one_rank(serve, model, family):
    flags = ["--device", "reference", *SMALL, "--embeddings-on-host", "--max-num-seqs", 1]
    assert_agree(serve, model(family), ["-tp 6 -dcp 3"], *flags, prompt=PROMPT[:90])


def test_a_cache_that_is_spread_over_4_ranks_holds_4_times_the_tokens(serve, tiny_model):
    def tokens(*flags):
        log = serve(tiny_model("llama", head_dim=128), *CPU, "-tp", 4, *flags).log
        return int(re.search(r"cache: (\d+) tokens", log).group(1))

    assert 3.9 < tokens("-dcp", 4) / tokens() <= 4


def test_heads_that_must_stay_together_and_a_vocabulary_that_runs_out(serve, tiny_model):
    """Four heads of 16 fill a matrix's least columns, and the last of 6 ranks gets no token."""
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 16}
    folder = tiny_model("qwen3", tokenizer=False, vocab_size=70, eos_token_id=1, **heads)
    prompt = [token % 70 for token in PROMPT]
    assert_agree(serve, folder, ["-tp 2", "-tp 6", "-tp 3 -dcp 3"], *TIGHT_CPU, prompt=prompt)


def in_csf(dialect, encode, encoding):
    plain = fp4_experts(dialect, moe_intermediate_size=320)[0]
    settings = plain.config["quantization_config"] | {"weight_scale_encoding": encoding}
    return replace(plain, tensors=csf.compressed(plain.tensors, encode)).with_settings(settings)


CHECKPOINTS = {
    "modelopt": lambda: fp4_experts("modelopt", moe_intermediate_size=320)[0],
    "woven mxfp4": lambda: fp4_experts("gpt_oss", moe_intermediate_size=320)[0],
    "csf slabs": lambda: in_csf("deepseek", csf.slabs, "csf"),
    "csf blocks": lambda: in_csf("modelopt", csf.blocks, "csf_32x2_v1"),
    "fp8 blocks": lambda: fp8_model("qwen3_5", "block")[0],
    "fp8 by row": lambda: fp8_model("llama", "channel")[0],
    "mxfp8": lambda: fp8_model("llama", "mxfp8")[0],
}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_every_format_is_cut_right(serve, tmp_path, name):
    folder = CHECKPOINTS[name]().write(tmp_path)
    assert_agree(serve, folder, ["-tp 3"], *TIGHT_CPU, prompt=PROMPT[:30])


def test_stacked_experts_are_quantized_alike(serve, tmp_path):
    config = tiny_config("qwen3_5_moe", **SHAPES["qwen3_5_moe"])
    folder = write_model(tmp_path, config, stack_experts(tiny_tensors(config)))
    assert_agree(serve, folder, ["-tp 3"], *TIGHT_CPU, "-q", "nvfp4", prompt=PROMPT[:30])


def test_a_fault_in_one_ranks_slice_is_found(serve, tmp_path):
    config = tiny_config("llama")
    tensors = tiny_tensors(config)
    name = "model.layers.1.mlp.down_proj.weight"
    values = tensors[name].floats()
    values[-1, -1] = np.inf
    folder = write_model(tmp_path, config, tensors | {name: Tensor.of(values, "F32")})
    assert f"{name} has a value that is not finite" in refusal(serve, folder, *CPU, "-tp", 3)


# ---- The same bits ----


def mixed_requests(count):
    draw = random.Random(1)
    kinds = [{"temperature": 0}, {"top_p": 0.9}, {"structured_outputs": {"regex": "[a-h]{40}"}}]
    return [
        kinds[index % 3]
        | {"prompt": draw.choices(range(TOKENIZER_SIZE), k=[1, 5, 70, 9, 20][index % 5])}
        | {"max_tokens": 6, "seed": index, "logprobs": 1}
        for index in range(count)
    ]


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("qwen3_5_moe", "-tp 3"),
        ("qwen4_exp", "-tp 3"),
        ("qwen4_exp", "-tp 3 -dcp 3"),
        ("llama", "-tp 3 -dcp 3 --kv-cache-dtype fp8"),
        ("deepseek_v4", "-tp 3 -dcp 3"),
    ],
)
def test_a_request_has_the_same_bits_alone_and_among_31_others(serve, model, family, split, device):
    flags = [*split.split(), "--max-num-seqs", 32, "--no-enable-prefix-caching"]
    server = serve(model(family), *on(device), *flags, "--max-parallel-prefills", 32)
    requests = mixed_requests(32)

    def answer(request):
        return server.complete(**request)["choices"][0]

    alone = [answer(request) for request in requests]
    with ThreadPoolExecutor(len(requests)) as threads:
        assert list(threads.map(answer, requests)) == alone
    assert all(re.fullmatch("[a-h]+", choice["text"]) for choice in alone[2::3])
    assert len({choice["text"] for choice in alone}) > 24


@ON_GPU
@pytest.mark.parametrize(
    ("family", "heads"),
    [
        ("llama", {"num_attention_heads": 128, "num_key_value_heads": 1, "head_dim": 256}),
        ("deepseek_v4", {"num_attention_heads": 64}),
    ],
)
def test_a_spread_step_has_the_same_bits_in_slabs(serve, tiny_model, family, heads, device):
    """With so many heads, a team takes 512 rows at a time."""
    flags = [*on(device), "-tp", 2, "-dcp", 2, "--max-model-len", 1024, "--max-num-seqs", 1]
    folder = tiny_model(family, **heads)
    whole, in_chunks = (
        scored(serve, folder, *flags, "--max-num-batched-tokens", rows, prompt=PROMPT * 5)
        for rows in (1024, 256)
    )
    assert whole.tokens == in_chunks.tokens
    assert np.array_equal(whole.logprobs, in_chunks.logprobs)


def turn(server, prompt, **fields):
    """How much of the prompt was cached, and the answer."""
    body = server.complete(prompt, max_tokens=4, seed=1, logprobs=1, ignore_eos=True, **fields)
    return body["usage"]["prompt_tokens_details"]["cached_tokens"], body["choices"]


def test_checkpoints_come_back_from_the_disk_for_the_same_split_only(
    serve, model, tmp_path, device
):
    def restarted(*flags):
        cache = ["--cache-dir", tmp_path, "--cache-ram", "32M", "--max-num-seqs", 2]
        server = serve(model("qwen4_exp"), *on(device), *cache, *flags)
        turns = [turn(server, PROMPT), turn(server, PROMPT)]
        assert server.stop() == 0
        return turns

    splits = [[], ["-tp", 3], ["-tp", 3, "-dcp", 3]]
    answers = []
    for split in splits:
        (cached, answer), from_pool = restarted(*split)
        assert (cached, from_pool) == (0, (128, answer))
        answers.append(answer)
    assert [restarted(*split)[0] for split in splits] == [(128, answer) for answer in answers]


@ON_GPU
def test_the_fallback_has_the_bits_of_peer_memory(serve, model, device):
    """NCCL takes no two threads on one card, so this comes to pinned host memory."""
    usual = serve(model("qwen3_5_moe"), *on(device), "-tp", 3)
    other = serve(model("qwen3_5_moe"), *on(device), "-tp", 3, "--disable-custom-all-reduce")
    assert "exchange: through peer memory" in usual.log
    assert "cannot exchange through NCCL" in other.log
    assert "exchange: through pinned host memory" in other.log
    assert turn(other, PROMPT) == turn(usual, PROMPT)


@ON_GPU
@pytest.mark.parametrize(
    ("family", "width", "quantization"),
    [
        ("llama", 256, None),
        ("llama", 6144, None),
        ("llama", 8192, None),
        ("llama", 256, "nvfp4"),
        ("qwen3_moe", 256, "nvfp4"),
        ("qwen3_moe", 256, "mxfp4"),
    ],
)
def test_a_sum_has_the_same_bits_in_any_kernel(
    serve, tiny_model, family, width, quantization, device
):
    """Alone, the product down makes it, in another kernel at each width. In a batch a norm does."""
    sizes = {"intermediate_size": width, "mlp_bias": True}
    if family == "qwen3_moe":
        sizes = {"moe_intermediate_size": width, "head_dim": 64}
    flags = ["-tp", 2, "--max-num-seqs", 4, "--no-enable-prefix-caching"]
    flags += ["-q", quantization] if quantization else []
    server = serve(tiny_model(family, **sizes), *on(device), *flags)
    request = {"max_tokens": 12, "temperature": 0, "logprobs": 1, "ignore_eos": True}
    [alone] = server.complete(PROMPT[:5], **request)["choices"]
    batch = server.complete([PROMPT[:5]] * 4, **request)["choices"]
    assert [choice["logprobs"] for choice in batch] == [alone["logprobs"]] * 4


@ON_GPU
def test_nccl_has_the_bits_of_peer_memory(serve, model, device, mpirun, nccl):
    flags = [*on(device), "-tp", 3, "--max-num-seqs", 2]
    processes = serve(model("qwen3_5_moe"), *flags, launcher=mpirun(3))
    assert "exchange: through NCCL" in processes.log
    assert turn(processes, PROMPT) == turn(serve(model("qwen3_5_moe"), *flags), PROMPT)


def test_replicas_may_have_ranks(serve, model):
    expected = turn(serve(model("qwen3_5"), *CPU, "-tp", 2), PROMPT)
    server = serve(model("qwen3_5"), *CPU, "-tp", 2, "-dp", 2)
    assert turn(server, PROMPT) == expected
    assert turn(server, PROMPT, cache_salt="for the other engine") == expected
    wait_for(lambda: "; engine 1; " in server.log)


# ---- The other commands ----


def report_of(nybble, *arguments):
    command = [nybble, *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=False).stdout)


def test_eval_takes_ranks(nybble, model, tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog " * 3)
    flags = [model("qwen3"), "--device", "cpu", "--threads", 1, "--dtype", "float32"]
    reading = ["eval", *flags, "--text", tmp_path / "text", "--reference", model("qwen3")]
    one, three = (report_of(nybble, *reading, "-tp", ranks) for ranks in (1, 3))
    assert three["perplexity"] == pytest.approx(one["perplexity"], rel=1e-4)


def test_inspect_plans_for_several_cards(nybble, pytestconfig):
    shape = pytestconfig.rootpath / "bench/shapes/flash-next-125b"
    one, two = (
        report_of(nybble, "inspect", shape, "--device-memory", "48GiB", "-tp", ranks)["plan"]
        for ranks in (1, 2)
    )
    assert (one["fits"], two["fits"]) == (False, True)
    assert two["total_bytes"] == 2 * one["total_bytes"]
    assert one["weight_bytes"] < two["weight_bytes"] < 1.03 * one["weight_bytes"]
    assert two["weight_bytes_read_per_token"] / 2 < 0.6 * one["weight_bytes_read_per_token"]


@pytest.mark.parametrize("ranks", [2, 3])
def test_check_tests_the_exchange(nybble, device, ranks):
    command = [nybble, "check", "--device", device, "--share-gpu", "-tp", str(ranks)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "15 passed, 0 failed" in result.stdout


def test_bench_times_one_rank_alone(nybble, model, device):
    folder = model("qwen3_moe")
    config = json.loads((folder / "config.json").read_text())
    plan = ["--concurrency", 1, "--context", 64, "--decode-tokens", 4, "--prefill", "none"]
    report = report_of(nybble, "bench", folder, *on(device), *plan, "-tp", 2, "--rank-alone")
    assert report["device"].startswith("the first of 2 ranks")
    assert report["decode"][0]["step_seconds"] > 0
    assert report["sums_per_step"] == 1 + 2 * config["num_hidden_layers"]
    assert report["sum_bytes_per_row"] == 4 * config["hidden_size"]


def test_a_spread_must_divide_the_ranks(serve, tiny_model):
    assert "must divide" in refusal(serve, tiny_model(), "-tp", 4, "-dcp", 3)
