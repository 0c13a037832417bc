"""Drafts change how many steps an answer takes, and no bit of it.

Random drafters are right only where the noise decides, which they share with the model. So most
requests here are very hot, or are biased to a few tokens, which also makes them repeat themselves.
"""

import json
import random
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pytest

from support import drafters, thinking
from support.server import refusal
from support.sockets import wait_for
from support.tensors import read_tensors
from support.tiny import FAMILIES, HYBRIDS, TOKENIZER_SIZE, WINDOWS_AND_LATENTS, write_model

ROOMY = ["--kv-cache-memory-bytes", "128M", "--max-num-seqs", 4, "--max-model-len", 512]
CPU = ["--device", "cpu", "--threads", 1, *ROOMY]
POOL_PAGES = 9
LETTERS = dict.fromkeys(range(64, 67), 30)  # a, b and c
SCHEMA = {
    "type": "array",
    "items": {"type": "string", "pattern": "^[abc]{2,7}$"},
    "minItems": 3,
    "maxItems": 6,
}
FIELDS = {"logprobs": 2, "return_token_ids": True, "ignore_eos": True}
SAMPLING = [
    {"temperature": 20, "max_tokens": 200},
    {"temperature": 0, "logit_bias": LETTERS, "max_tokens": 200},
    {"temperature": 3, "logit_bias": LETTERS, "max_tokens": 200, "frequency_penalty": 0.2},
    {"temperature": 20, "top_k": 300, "top_p": 0.98, "repetition_penalty": 3, "max_tokens": 41},
    {"temperature": 20, "stop_token_ids": list(range(30)), "min_tokens": 17, "max_tokens": 90},
    {"temperature": 20, "stop": ["a", "e"], "max_tokens": 90},
    *[
        {"temperature": 3, "logit_bias": LETTERS, "structured_outputs": {"json": SCHEMA}}
        | {"max_tokens": 150, "ignore_eos": False}
    ]
    * 2,
]


def on(device):
    return ["--device", device, "--threads", 1, *ROOMY]


def drafting(method, drafts=7, **more):
    config = {"method": method, "num_speculative_tokens": drafts, "adaptive": False} | more
    return ["--speculative-config", json.dumps(config)]


def flags_of(case, **more):
    return drafting(case.method, **more, **({"model": str(case.drafter)} if case.drafter else {}))


def metric(server, name):
    return float(re.search(rf"^{name}\b\S* (\S+)", server.get("/metrics").text, re.M)[1])


def counter(server, name):
    """An answer arrives a moment before its last step is counted."""
    wait_for(lambda: metric(server, "vllm:num_requests_running") == 0)
    return metric(server, f"{name}_total")


def drafts_of(server):
    """How many were checked, and how many accepted."""
    names = ["draft_tokens", "accepted_tokens"]
    return [counter(server, f"vllm:spec_decode_num_{name}") for name in names]


def prompt_of(seed, length):
    return random.Random(seed).choices(range(TOKENIZER_SIZE), k=length)


def converse(server, seed):
    """Two turns. A stop string ends its answer late, so that one is not gone on from."""
    fields = FIELDS | SAMPLING[seed] | {"seed": seed}
    prompt = prompt_of(seed, [70, 3, 60, 130][seed % 4])
    [first] = server.complete(prompt, **fields)["choices"]
    if "structured_outputs" in fields:
        jsonschema.validate(json.loads(first["text"]), SCHEMA)
    if "stop" in fields:
        return first
    fields |= {"max_tokens": 20, "min_tokens": 0}
    return first, server.complete([*prompt, *first["token_ids"], 9], **fields)["choices"]


def crowd(server):
    """These start together, and outgrow a small pool together."""
    prompts = [prompt_of(seed, 5 + seed) for seed in range(4)]
    fields = FIELDS | {"temperature": 5, "logit_bias": LETTERS, "seed": 1, "max_tokens": 330}
    return server.complete(prompts, **fields)["choices"]


def check_answers(nybble, serve, model, speculation, device, least_accepted=100):
    flags = ["--device", device, "--threads", 2, *ROOMY]
    plain = serve(model, *flags, "--no-speculation")
    expected = [converse(plain, seed) for seed in range(len(SAMPLING))]
    expected_of_crowd = crowd(plain)
    assert drafts_of(plain) == [0, 0]
    plain.stop()

    # So small a pool that requests preempt one another, and their checkpoints come back from RAM.
    report = subprocess.check_output(
        map(str, [nybble, "inspect", model, *flags, *speculation, "--json"])
    )
    plan = json.loads(report)["plan"]
    page = plan["cache_bytes"] // (plan["cache_tokens"] // 64)
    pool = POOL_PAGES * page + 2 * plan["bytes_per_sequence"]
    cramped = [
        "--kv-cache-memory-bytes",
        pool,
        "--cache-ram",
        "256M",
        "--max-num-batched-tokens",
        100,
    ]
    server = serve(model, *flags, *speculation, *cramped)
    with ThreadPoolExecutor(len(SAMPLING)) as threads:
        assert (
            list(threads.map(lambda seed: converse(server, seed), range(len(SAMPLING)))) == expected
        )
    assert crowd(server) == expected_of_crowd
    checked, accepted = drafts_of(server)
    assert least_accepted < accepted < checked - 100
    assert counter(server, "vllm:num_preemptions") > 0
    assert counter(server, "nybble_cache_restores") > 0


@pytest.mark.parametrize("family", [*FAMILIES, *HYBRIDS, *WINDOWS_AND_LATENTS])
def test_ngram_changes_no_answer(nybble, serve, tiny_model, device, family):
    speculation = drafting("ngram", prompt_lookup_min=2)
    check_answers(nybble, serve, tiny_model(family), speculation, device)


@pytest.mark.parametrize("name", drafters.CASES)
def test_no_drafter_changes_an_answer(nybble, serve, case_of, name, device):
    case = case_of(name)
    # DFlash2 draws from its 16 best tokens, which seldom hold a hot sample.
    least_accepted = 5 if name.endswith("dflash2") else 100
    check_answers(nybble, serve, case.model, flags_of(case), device, least_accepted)


@pytest.mark.parametrize("name", drafters.CASES)
def test_a_gpu_would_load_the_drafter(nybble, case_of, name):
    """It also reads the model's head anew, under whatever name, for a copy in 4 bits."""
    case = case_of(name)

    def report(*flags):
        command = [nybble, "inspect", case.model, "--device-memory", "80GiB", "--json", *flags]
        return json.loads(subprocess.check_output(command))

    drafted, plain = report(*flags_of(case)), report("--no-speculation")
    assert drafted["notes"] == plain["notes"]
    assert drafted["plan"]["weight_bytes"] > plain["plan"]["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen4_exp-mtp", ["-q", "nvfp4", "--kv-cache-dtype", "fp8", "--embeddings-on-host"]),
        ("qwen3-dspark", ["-q", "mxfp4", "--kv-cache-dtype", "fp8", "--embeddings-on-host"]),
        ("glm5_next-mtp", ["-tp", 2]),
        ("qwen3-dspark", ["-tp", 2]),
    ],
)
def test_nor_with_other_settings(serve, case_of, name, flags, device):
    case = case_of(name)
    if "-tp" in flags and device == "cuda":
        flags = [*flags, "--share-gpu"]
    if name == "glm5_next-mtp":
        flags = [*flags, "-dcp", 2]
    plain = serve(case.model, *on(device), *flags, "--no-speculation")
    server = serve(case.model, *on(device), *flags, *flags_of(case, drafts=2))
    for seed in range(len(SAMPLING)):
        assert converse(server, seed) == converse(plain, seed)
    assert drafts_of(server)[1] > 20


@pytest.mark.parametrize("name", ["qwen3_5-mtp", "qwen3-dflash", "deepseek_v4-dspark"])
def test_nor_while_the_number_of_drafts_adapts(serve, case_of, name, device):
    """As by default. Steps that are planned ahead then alternate with those that cannot be."""
    case, seeds = case_of(name), range(len(SAMPLING))
    plain = serve(case.model, *on(device), "--no-speculation")
    server = serve(case.model, *on(device), *flags_of(case, adaptive=True))
    expected = [converse(plain, seed) for seed in seeds]
    assert converse(server, 0) == expected[0]
    with ThreadPoolExecutor(len(seeds)) as threads:
        assert list(threads.map(lambda seed: converse(server, seed), seeds)) == expected
    checked, accepted = drafts_of(server)
    assert 0 < accepted < checked


def test_a_thinking_budget_ends_among_drafts(serve, tiny_model, tmp_path, device):
    """The guide must count the drafts that it looks past, and then force the closing tag."""
    tiny = tiny_model("qwen3_5", vocab_size=thinking.VOCABULARY)
    model = thinking.write_thinking_model(tiny, tmp_path)
    plain, server = serve(model, *on(device)), serve(model, *on(device), *drafting("ngram"))
    for budget in range(10, 19):
        fields = {"thinking_token_budget": budget, "logit_bias": {64: 100}, "temperature": 0}
        [choice] = server.chat("Hi", max_tokens=40, **fields)["choices"]
        assert choice["message"]["reasoning"].strip() == "a" * budget
        assert [choice] == plain.chat("Hi", max_tokens=40, **fields)["choices"]
    assert drafts_of(server)[1] > 100


@pytest.mark.parametrize("name", ["qwen4_exp-mtp", "mimo_v2_flash-mtp", "qwen3_5_moe-dflash"])
def test_a_drafters_state_comes_back_from_the_disk(serve, case_of, tmp_path, name, device):
    """Then it draws the very drafts that it drew from the whole prompt."""
    case = case_of(name)
    flags = [
        *on(device),
        *flags_of(case, drafts=3),
        "--cache-dir",
        tmp_path,
        "--cache-disk",
        "200M",
    ]
    seen = []
    for cached in [0, 192]:
        server = serve(case.model, *flags)
        body = server.complete(prompt_of(0, 194), temperature=4, seed=1, max_tokens=300, **FIELDS)
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
        seen.append((body["choices"], drafts_of(server)))
        server.stop()
    assert seen[0] == seen[1]


def test_a_cache_from_a_run_without_the_drafter_is_a_miss_and_makes_room(
    serve, case_of, tmp_path, device
):
    def run(seeds, *flags):
        disk = ["--cache-dir", tmp_path, "--cache-disk", "32M"]
        server = serve(case_of("qwen3_5-mtp").model, *on(device), *disk, *flags)
        bodies = [
            server.complete(prompt_of(seed, 66), temperature=0, max_tokens=2, **FIELDS)
            for seed in seeds
        ]
        server.stop()
        assert "warning" not in server.log
        return bodies[0]["usage"]["prompt_tokens_details"]["cached_tokens"], bodies[0]["choices"]

    _, answer = run([0], "--no-speculation")
    assert run([0]) == (0, answer)
    assert run([0], "--no-speculation") == (64, answer)
    run(range(1, 40))
    assert run([0], "--no-speculation") == (0, answer)


def test_a_trained_drafter_is_on_by_default_and_is_mostly_right(serve, tmp_path, device):
    from support.drafters import training

    server = serve(training.write_trained_model(tmp_path), *on(device))
    assert "speculation: mtp, up to 3 drafts" in server.log
    for first in range(training.SYMBOLS):
        text = training.sentence(first, 1, training.LENGTH)
        body = server.complete(text[:4], temperature=0, max_tokens=len(text) - 4, **FIELDS)
        assert body["choices"][0]["token_ids"] == text[4:]
    checked, accepted = drafts_of(server)
    assert accepted > 0.9 * checked > 0


@pytest.mark.parametrize("name", ["qwen3_5-mtp", "qwen3-dflash", "qwen3-dspark"])
def test_a_drafter_has_the_models_own_noise(serve, case_of, name, device):
    """At this temperature, little else decides."""
    case = case_of(name)
    server = serve(case.model, *on(device), *flags_of(case))
    server.complete([1], temperature=1000, seed=1, max_tokens=400, **FIELDS)
    checked, accepted = drafts_of(server)
    assert accepted > 0.9 * checked > 0


def test_a_drafter_that_is_wrong_is_seldom_asked(serve, case_of, device):
    server = serve(case_of("qwen3_5-mtp").model, *on(device))
    server.complete([1], temperature=1e-3, presence_penalty=2, seed=1, max_tokens=400, **FIELDS)
    checked, accepted = drafts_of(server)
    assert accepted < 10 and 0 < checked < 100


# ---- The settings ----


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("deepseek_v4-dspark", [], "speculation: dspark, up to 5 drafts"),
        ("deepseek_v4-dspark", ["-sc.method", "mtp"], "speculation: dspark, up to 5 drafts"),
        ("deepseek_v4-mtp", ["-sc.method", "deepseek_mtp"], "speculation: mtp, up to 3 drafts"),
        ("deepseek_v4-mtp", ["--no-speculation"], "skipping the multi-token prediction layer"),
        ("deepseek_v4-mtp", ["-sc.method", "ngram"], "speculation: ngram, up to 7 drafts"),
        ("deepseek_v4-mtp", ["-sc.method", "eagle3"], "its method must be mtp, dflash, dspark or"),
        ("deepseek_v4-mtp", ["-sc.num_speculative_tokens", 15], "is cut from 15 to 7"),
        ("mimo_v2_flash-dflash", ["-sc.method", "dflash"], "speculation: dflash, up to 7 drafts"),
        ("mimo_v2_flash-dflash", [], "speculation: dflash, up to 7 drafts"),
        ("mimo_v2_flash-dflash", ["-sc.num_speculative_tokens", 3], "dflash, up to 3 drafts"),
        ("mimo_v2_flash-dflash", ["-sc.method", "mtp"], "to use the one in dflash/"),
        ("qwen3-dflash", ["-sc.method", "mtp"], "is off: found no mtp drafter in the model's"),
        ("qwen3-dflash", ["-sc.model", "./missing"], "is off: "),
        ("qwen4_exp-mtp", ["--load-format", "dummy", "-sc.method", "mtp"], "speculation: mtp"),
    ],
)
def test_what_is_chosen(serve, case_of, name, flags, message):
    server = serve(case_of(name).model, *CPU, *flags)
    assert message in server.log
    assert server.complete([1, 2], max_tokens=9, **FIELDS)["usage"]["completion_tokens"] == 9


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hidden_size": 64}, "hidden_size is 64, but the model's is"),
        ({"target_layer_ids": [0, 9]}, "target_layer_ids has 9, but the model has 4 layers"),
        ({"target_layer_ids": []}, "must list from 1 to 32"),
        ({"target_layer_ids": [0]}, "tensor fc.weight has the shape"),
        ({"mask_token_id": None}, "mask_token_id is missing"),
        ({"mask_token_id": 10**6}, "mask_token_id"),
        ({"markov_head_type": "rnn"}, "markov_head_type"),
        ({"draft_vocab_size": 100}, "draft_vocab_size"),
        ({"enable_confidence_head": False}, "unexpected tensor confidence_head"),
    ],
)
def test_a_wrong_drafter_is_left_out_with_its_reason(serve, case_of, tmp_path, change, message):
    case = case_of("qwen3-dspark")
    config = json.loads((case.drafter / "config.json").read_text())
    write_model(tmp_path, config | change, read_tensors(case.drafter))
    server = serve(case.model, *CPU, "-sc.model", tmp_path)
    assert re.search(f"warning: speculation is off: .*{re.escape(message)}", server.log)
    server.complete([1, 2], max_tokens=9, **FIELDS)
    assert drafts_of(server) == [0, 0]


def test_a_drafter_that_nobody_asked_for_gives_way_to_the_context(nybble, serve, case_of):
    model = case_of("qwen3_5-mtp").model
    command = [nybble, "inspect", model, *CPU, "--no-speculation", "--json"]
    plan = json.loads(subprocess.check_output(map(str, command)))["plan"]
    just_enough = ["--kv-cache-memory-bytes", plan["cache_bytes"] * 512 // plan["cache_tokens"]]
    assert "starting again as with --no-speculation" in serve(model, *CPU, *just_enough).log
    assert "the cache holds only" in refusal(serve, model, *CPU, *just_enough, *drafting("mtp"))


def test_a_context_that_is_cut_names_the_drafter(serve, case_of):
    model, flags = case_of("qwen3_5-mtp").model, ["--device", "cpu", "--max-num-seqs", 1]
    flags += ["--kv-cache-memory-bytes", "1M"]
    advice = "the context would be longer with --no-speculation"
    drafted, plain = serve(model, *flags).log, serve(model, *flags, "--no-speculation").log
    assert advice in drafted and advice not in plain
    shorter, longer = (int(re.search(r"to the (\d+) that", log)[1]) for log in (drafted, plain))
    assert shorter < longer


def test_a_gpus_plan_has_the_drafter_and_its_copy_of_the_head(nybble):
    def weights(*flags):
        shape = Path(__file__).parent.parent / "bench/shapes/flash-next-125b"
        command = [nybble, "inspect", shape, "--load-format", "dummy", "--device-memory", "140G"]
        report = subprocess.check_output(map(str, [*command, *flags, "--json"]))
        return json.loads(report)["plan"]["weight_bytes"]

    head = 248320 * 2560
    rule = ["--module-format", "lm_head=nvfp4"]
    layer = weights(*drafting("mtp"), *rule) - weights(*rule)
    assert layer > 512 * 3 * 640 * 2560 * 2
    assert weights(*drafting("mtp")) - weights() - layer == pytest.approx(head * 9 / 16, rel=0.01)


def test_the_smallest_steps_have_drafts(serve, case_of, device):
    flags = ["--max-num-batched-tokens", 64, *drafting("mtp", prompt_lookup_max=0)]
    server = serve(case_of("qwen3_5-mtp").model, *on(device), *flags)
    server.complete([1], max_tokens=20, **FIELDS)
    assert drafts_of(server)[0] > 20


def test_a_damaged_mask_vector_is_named(serve, case_of, tmp_path):
    case = case_of("mimo_v2_flash-dflash")
    path = shutil.copytree(case.drafter, tmp_path / "drafter") / "mask_embedding.pt"
    whole = path.read_bytes()
    for damaged in [b"", whole[: len(whole) // 2], whole.replace(b"BFloat16", b"Complex8")]:
        path.write_bytes(damaged)
        assert (
            f"{path} must hold one tensor" in serve(case.model, *CPU, "-sc.model", path.parent).log
        )


@pytest.mark.parametrize("value", ["0", "2.5", '"three"'])
def test_a_wrong_number_of_drafts_is_refused(serve, tiny_model, value):
    log = refusal(serve, tiny_model(), "-sc.num_speculative_tokens", value)
    assert "--speculative-config: " in log and "num_speculative_tokens" in log


def test_bench_reports_steps_and_accepted_drafts(nybble, case_of, device):
    plan = ["--concurrency", "1,3", "--prefill", 70, "--context", 20, "--decode-tokens", 30]
    command = [
        nybble,
        "bench",
        case_of("qwen3_5-mtp").model,
        *on(device),
        *drafting("mtp", 3),
        *plan,
    ]
    report = json.loads(subprocess.check_output(map(str, [*command, "--json"])))
    for row in report["decode"]:
        assert row["drafts_per_step"] == 3 and 0 <= row["accepted_drafts_per_step"] < 3
        each = row["steps_per_second"] * (1 + row["accepted_drafts_per_step"])
        assert row["tokens_per_second"] == pytest.approx(row["concurrency"] * each)


def test_bench_runs_where_the_context_has_no_room_to_spare(nybble, case_of):
    plan = ["--concurrency", 1, "--prefill", "none", "--context", 200, "--decode-tokens", 30]
    command = [nybble, "bench", case_of("qwen3_5-mtp").model, *CPU, "--max-model-len", 280, *plan]
    [row] = json.loads(subprocess.check_output(map(str, [*command, "--json"])))["decode"]
    assert row["steps_per_second"] > 0
