"""--cache-dir on the real server: restarts change no bit, and nothing in the folder does harm.

tests/unit/test_disk*.c have the disk's own rules.
"""

import itertools
import random
import resource
import sqlite3
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import httpx
import pytest

from support.call_formats import FORMATS
from support.scripted import cue, write_scripted_model
from support.server import Server, refusal
from support.sockets import wait_for
from support.thinking import VOCABULARY, babbling, write_thinking_model
from support.turns import (
    PAGE,
    RAW,
    SLACK,
    Client,
    assert_resumes_after_answer,
    closed_answer,
    excess,
    prose,
    say,
)

HYBRID, ATTENTION = "qwen3_5_moe", "qwen3"
SMALL = ("--threads", 1, "--kv-cache-memory-bytes", "16M", "--max-num-seqs", 4)
SMALL += ("--max-model-len", 2048)
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks a word up"}}]
KILLS = 100

hybrid_only = pytest.mark.parametrize("model", [HYBRID], indirect=True)


@pytest.fixture(scope="module", params=[HYBRID, ATTENTION])
def model(request, tiny_model, tmp_path_factory):
    tiny = tiny_model(request.param, vocab_size=VOCABULARY)
    return write_thinking_model(tiny, tmp_path_factory.mktemp("thinking"))


def flags_for(folder, device="cpu"):
    return ("--device", device, *SMALL, *RAW, "--cache-dir", folder, "--cache-ram", "64M")


def client_of(server, model):
    return Client(server, **babbling(model), cache_salt="the same in every run")


def blocks_in(folder):
    return sorted(folder.glob("nybble-cache-v1/??/*"))


def count(folder, database, rows):
    with closing(sqlite3.connect(folder / f"nybble-cache-v1/{database}.sqlite")) as connection:
        return connection.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]


# ---- Restarts ----


def converse(next_server, model):
    """A question, two rounds of tools and another question, each to the server given for it."""
    messages = [say("system", prose("system", 150)), say("user", prose("task", 200))]
    turns = []
    for role in ["tool", "tool", "user", None]:
        client = client_of(next_server(), model)
        client.fields |= {"tools": TOOLS, "tool_choice": "none"}
        turns.append(closed_answer(client, model, messages))
        messages += [say("assistant", turns[-1].text), say(role, prose(len(messages), 90))]
    return turns


@pytest.mark.parametrize("writes", ["always", "on-evict"])
def test_a_chat_resumes_after_each_restart_with_the_same_bits(
    serve, model, device, writes, tmp_path
):
    steady = serve(model, "--device", device, *SMALL, *RAW)
    expected = converse(lambda: steady, model)
    steady.stop()
    servers = []

    def restart():
        assert not servers or servers[-1].stop() == 0
        servers.append(serve(model, *flags_for(tmp_path, device), "--cache-writes", writes))
        return servers[-1]

    turns = converse(restart, model)
    assert [(turn.prompt, turn.result) for turn in turns] == [
        (turn.prompt, turn.result) for turn in expected
    ]
    assert_resumes_after_answer(turns[0], turns[1])
    assert_resumes_after_answer(turns[1], turns[2])
    assert all(0 <= excess(*pair) <= SLACK for pair in itertools.pairwise(turns))
    assert not any("warning" in server.log for server in servers)


def test_a_parsed_tool_call_resumes_after_a_kill(serve, tmp_path):
    """The call comes back in other words, so only a remembered answer gives its tokens."""
    form = FORMATS["hermes"]
    replies = [form.reply([("look", {"word": "nybble", "page": 4})], compact=True), "All done."]
    (tmp_path / "model").mkdir()
    model = write_scripted_model(tmp_path / "model", replies, form.template)
    flags = ("--device", "cpu", *SMALL, "--cache-dir", tmp_path / "cache")
    messages = [say("user", cue(0))]

    server = serve(model, *flags)
    first = server.chat(messages, tools=TOOLS)
    saved = first["usage"]["total_tokens"] - 1
    wait_for(lambda: count(tmp_path / "cache", "index", f"checkpoint WHERE row_count = {saved}"))
    wait_for(lambda: count(tmp_path / "cache", "notes", "note") == 2)
    server.process.kill()

    answer = first["choices"][0]["message"]
    messages += [answer, say("tool", cue(1), tool_call_id=answer["tool_calls"][0]["id"])]
    second = serve(model, *flags).chat(messages, tools=TOOLS)
    assert second["choices"][0]["message"]["content"] == replies[1]
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] == saved


@hybrid_only
def test_the_disk_keeps_what_a_queued_request_needs(serve, model, tmp_path):
    """Those ahead of it write more than the disk holds."""
    flags = (*flags_for(tmp_path), "--max-num-seqs", 1, "--cache-disk", "8M")
    prompts = [random.Random(seed).choices(range(10, 250), k=900) for seed in range(8)]
    server = serve(model, *flags)
    for prompt in prompts[:2]:
        client_of(server, model).complete(prompt)
    assert server.stop() == 0

    server = serve(model, *flags)
    client = client_of(server, model)
    together = server.complete([*prompts[2:], prompts[0]], **client.fields | {"max_tokens": 300})
    assert together["usage"]["prompt_tokens_details"]["cached_tokens"] == 896
    assert client.complete(prompts[1]).cached == 0


def test_other_weights_never_hit(serve, tiny_model, tmp_path):
    cached = []
    for seed in [0, 1, 0]:
        server = serve(tiny_model(HYBRID, seed=seed), *flags_for(tmp_path))
        cached.append(Client(server, cache_salt=None).complete([5] * 200).cached)
        server.stop()
    assert cached == [0, 0, 192]


# ---- Sharing and damage ----


def draw_prompts(seed, number):
    """They begin alike, as conversations with one system prompt do."""
    draw = random.Random(seed)
    return [[7] * 150 + draw.choices(range(300), k=draw.randrange(70, 400)) for _ in range(number)]


PROMPTS = draw_prompts(0, 12)


def whole_pages(prompt):
    return (len(prompt) - 1) // PAGE * PAGE


@pytest.fixture(scope="module")
def expected(nybble, model):
    """The answers to PROMPTS, with no cache at all."""
    with Server(nybble, model, "--device", "cpu", *SMALL, "--no-enable-prefix-caching") as server:
        return [client_of(server, model).complete(prompt).result for prompt in PROMPTS]


def ask_all(server, model, expected):
    """Gives what each found in the cache."""
    client = client_of(server, model)
    turns = [client.complete(prompt) for prompt in PROMPTS]
    assert [turn.result for turn in turns] == expected
    return [turn.cached for turn in turns]


def test_two_servers_share_a_folder(serve, model, expected, tmp_path):
    servers = [serve(model, *flags_for(tmp_path)) for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda server: ask_all(server, model, expected), servers))
    [prompt] = draw_prompts(1, 1)
    first = client_of(servers[0], model).complete(prompt)
    servers[0].stop()
    second = client_of(servers[1], model).complete(prompt)
    assert (second.cached, second.result) == (whole_pages(prompt), first.result)
    servers[1].stop()
    assert not any("warning" in server.log for server in servers)
    cached = ask_all(serve(model, *flags_for(tmp_path)), model, expected)
    assert cached == [whole_pages(prompt) for prompt in PROMPTS]


def truncate(data, draw):
    return data[: draw.randrange(len(data))]


def flip(data, draw):
    for _ in range(1 + len(data) // 20000):
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
    return data


@pytest.mark.parametrize("damage", [truncate, flip])
def test_damaged_files_are_misses(serve, model, expected, damage, tmp_path):
    def run():
        server = serve(model, *flags_for(tmp_path))
        cached = ask_all(server, model, expected)
        assert server.stop() == 0
        return sum(cached), server.log

    def spoil(paths):
        for path in paths:
            if data := bytearray(path.read_bytes()):
                path.write_bytes(damage(data, draw))

    draw = random.Random(0)
    everything = sum(map(whole_pages, PROMPTS))
    run()
    spoil(blocks_in(tmp_path)[::4])
    cached, log = run()
    assert cached < everything and "is damaged" in log
    spoil(blocks_in(tmp_path))
    assert run()[0] < everything
    assert run()[0] == everything
    for pattern in ["*-wal", "*-shm", "*.sqlite"]:
        spoil(sorted(tmp_path.glob(f"*/{pattern}")))
        run()


@hybrid_only
def test_a_hundred_kills(nybble, model, expected, tmp_path, record_property):
    """The folder holds only some of the prompts, so there is always writing and evicting."""
    flags = (*flags_for(tmp_path), "--cache-disk", "3M")
    draw = random.Random(0)
    restores = 0
    for kill in range(KILLS):
        if kill % 5 == 0:
            command = [nybble, "serve", model, "--port", "0", *map(str, flags)]
            with subprocess.Popen(command, stderr=subprocess.DEVNULL) as starting:
                time.sleep(draw.uniform(0, 0.03))
                starting.kill()
            continue
        with Server(nybble, model, *flags) as server, suppress(httpx.TransportError):
            client = client_of(server, model)
            for number in itertools.count():
                index = draw.randrange(len(PROMPTS))
                turn = client.complete(PROMPTS[index])
                assert turn.result == expected[index]
                if number == 0:
                    restores += turn.cached > 0
                    threading.Timer(draw.uniform(0, 0.04), server.process.kill).start()
        assert server.process.returncode == -9 and number > 0, server.log
        assert "damaged" not in server.log
    record_property("restores", restores)
    assert restores > KILLS // 5

    with Server(nybble, model, *flags) as server:
        ask_all(server, model, expected)
        wait_for(lambda: count(tmp_path, "index", "writing") == 0)
        wait_for(lambda: len(blocks_in(tmp_path)) == count(tmp_path, "index", "block"))
        wait_for(lambda: not list(tmp_path.glob("*/*.tmp")))
    assert sum(path.stat().st_size for path in blocks_in(tmp_path)) <= 3 << 20


@hybrid_only
def test_a_disk_that_takes_nothing_is_a_warning(serve, model, expected, tmp_path):
    server = serve(model, *flags_for(tmp_path))
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    ask_all(server, model, expected)
    assert server.stop() == 0
    assert 1 <= server.log.count("disk cache: cannot") <= 2


@hybrid_only
def test_a_folder_that_cannot_be_written_is_refused(serve, model, tmp_path):
    """Permissions would not stop root, but nobody can write inside a file."""
    (tmp_path / "file").touch()
    said = refusal(serve, model, *flags_for(tmp_path / "file" / "cache"))
    assert "--cache-dir" in said and str(tmp_path / "file") in said
