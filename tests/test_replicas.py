"""--data-parallel-size on the real server. tests/unit/test_replicas.c has the races."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.server import Server, refusal
from support.sockets import (
    CONTEXT,
    ENDLESS,
    PATIENCE_SECONDS,
    SHORT,
    connect,
    occupy,
    post,
    read_to_end,
    read_until,
    wait_for,
)
from support.turns import Client, assert_resumes_after_answer

CPU = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "16M")
TWO = ("--data-parallel-size", 2)


@pytest.fixture(scope="module", params=["qwen3", "qwen4_exp"])
def model(request, tiny_model):
    return tiny_model(request.param)


@pytest.fixture(scope="module")
def long_model(tiny_model):
    return tiny_model(max_position_embeddings=CONTEXT)


def by_engine(server, name, **labels):
    families = list(text_string_to_metric_families(server.get("/metrics").text))
    assert len({family.name for family in families}) == len(families)  # each is in one piece
    return {
        int(sample.labels["engine"]): sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    }


def tokens(seed, count):
    return [(seed + 7 * i) % 200 + 1 for i in range(count)]


def converse(client, seed, turns=3):
    prompt, all_turns = tokens(seed, 150), []
    for turn in range(turns):
        all_turns.append(client.complete(prompt, max_tokens=20, ignore_eos=True))
        prompt = prompt + all_turns[-1].answer + tokens(turn, 30)
    return all_turns


def test_any_engine_gives_the_bits_of_one_alone(serve, model):
    alone = serve(model, *CPU)
    expected = [converse(Client(alone), seed) for seed in range(6)]
    server = serve(model, *CPU, "-dp", 3)
    with ThreadPoolExecutor(6) as pool:
        chats = list(pool.map(lambda seed: converse(Client(server), seed), range(6)))
    assert chats == expected  # their cached tokens too
    generated = by_engine(server, "vllm:generation_tokens_total")
    assert sum(generated.values()) == 6 * 3 * 20 and min(generated.values()) > 0


@pytest.mark.parametrize("family", ["llama", "qwen3_5_moe"])
def test_a_conversation_stays_until_its_engine_is_full_and_then_restores(serve, tiny_model, family):
    model = tiny_model(family, max_position_embeddings=CONTEXT)
    flags = ("--device", "cpu", "--threads", 1, "--max-num-seqs", 1, "--max-model-len", 20_000)
    server = serve(model, *flags, *TWO)
    client = Client(server, ignore_eos=True)
    first, second = converse(client, 1, turns=2)
    assert_resumes_after_answer(first, second)
    assert by_engine(server, "vllm:prompt_tokens_total")[1] == 0

    history = second.prompt + second.answer
    rival = client.fields | {"prompt": history, "max_tokens": 19_000, "stream": True}
    with connect(server, post(rival)) as connection:
        read_until(connection, b"data: ")
        moved = client.complete([*history, 5, 6])
    assert_resumes_after_answer(second, moved)
    assert moved.result == client.stranger().complete(moved.prompt).result
    assert by_engine(server, "vllm:external_prefix_cache_hits_total") == {0: 0, 1: moved.cached}
    assert by_engine(server, "nybble_cache_size_bytes", tier="pool").keys() == {0, 1}
    assert by_engine(server, "nybble_cache_size_bytes", tier="ram").keys() == {0}
    wait_for(lambda: re.search(rf"\({moved.cached} cached\).* restored .*; engine 1; ", server.log))


def test_sigterm_saves_every_engines_conversations_for_any_number_of_engines(
    serve, model, tmp_path
):
    flags = (*CPU, "--cache-dir", tmp_path, "--cache-writes", "on-evict")
    server = serve(model, *flags, *TWO)
    turns = [converse(Client(server, cache_salt="s"), seed, turns=1)[0] for seed in range(2)]
    assert by_engine(server, "vllm:generation_tokens_total") == {0: 20, 1: 20}
    assert server.stop() == 0
    client = Client(serve(model, *flags), cache_salt="s")
    for turn in turns:
        assert_resumes_after_answer(turn, client.complete([*turn.prompt, *turn.answer, 1]))


def test_one_failed_engine_fails_the_others_requests_and_the_process(build_dir, long_model):
    requests = post(ENDLESS | {"prompt": [2], "stream": True}) + b"GET /health HTTP/1.1\r\n\r\n"
    with (
        Server(build_dir / "tests" / "failing_server", long_model, *TWO) as server,
        occupy(server) as bystander,
        connect(server, requests) as connection,
    ):
        stream, health = read_to_end(connection).split(b"data: [DONE]")
        assert b"fell off the bus" in stream and b"HTTP/1.1 503" in health
        assert b"fell off the bus" in read_to_end(bystander)
        assert server.process.wait(PATIENCE_SECONDS) == 1


def test_the_engines_divide_the_threads(serve, long_model):
    server = serve(long_model, *CPU, "--threads", 4, "-dp", 3, "--max-model-len", 100)
    found = re.findall(r"engine (\d): device: CPU \(.*, (\d+) thread", server.log)
    assert dict(found) == {"0": "2", "1": "1", "2": "1"}
    assert server.complete(**SHORT)["usage"]["completion_tokens"] == SHORT["max_tokens"]


def test_a_fault_that_all_engines_meet_is_told_once(serve, long_model):
    said = refusal(serve, long_model, *CPU, *TWO, "--chat-template", "{% if %}")
    assert said.count("error: ") == 1 and "abandoned" not in said
    said = refusal(serve, long_model, *CPU, *TWO, "--max-model-len", CONTEXT + 1)
    assert said.count("error: ") == 1 and "error: --max-model-len" in said


def report_of(nybble, *arguments):
    command = [nybble, *map(str, arguments), "--device", "cpu", "--threads", "1", "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def test_inspect_plans_for_one_engines_part_of_the_ram(nybble, long_model):
    whole = report_of(nybble, "inspect", long_model)["plan"]
    part = report_of(nybble, "inspect", long_model, "-dp", 4)
    assert part["plan"]["total_bytes"] == whole["total_bytes"] // 4
    assert part["plan"]["weight_bytes"] == whole["weight_bytes"]
    assert "each of the 4 engines" in part["notes"][0]


def test_bench_deals_a_batch_among_the_engines(nybble, long_model):
    plan = ("--context", 70, "--decode-tokens", 4, "--prefill", 100, "--repeats", 1)
    plan += ("--max-num-seqs", 2, "--max-model-len", 256)
    report = report_of(nybble, "bench", long_model, *plan, *TWO, "--concurrency", "1,3,4,5")
    assert report["engines"] == 2
    assert ["skipped" in case for case in report["decode"]] == [False, False, False, True]
    one, _, four, _ = report["decode"]
    assert four["step_weight_bytes"] == one["step_weight_bytes"]
    assert four["step_cache_bytes"] == 2 * one["step_cache_bytes"]
