"""Requests that share one server, over HTTP: who goes first, and what a small pool costs them.

The simulator has the rules in full. These show that the flags and fields reach them.
"""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from support.sockets import (
    CONTEXT,
    ENDLESS,
    ONE_AT_A_TIME,
    PATH,
    ROUTES,
    SHORT,
    body_for,
    connect,
    post,
    read_until,
    wait_for,
)
from support.tiny import TOKENIZER_SIZE


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(max_position_embeddings=CONTEXT)


def enqueue(server, body, path=PATH):
    """A stream's status is sent once the engine has the request."""
    connection = connect(server, post(body | {"stream": True}, path=path))
    read_until(connection, b"200 OK")
    return connection


def answered(server):
    """The path and the prompt's length of each, in order."""
    return re.findall(r"^(\S+) 200 in \S+ s, (\d+) prompt tokens", server.log, re.MULTILINE)


def test_a_lower_priority_goes_first(serve, model):
    server = serve(model, *ONE_AT_A_TIME)
    priorities = dict(zip(ROUTES, [2**40, None, -3, 7], strict=True))
    with ExitStack() as stack:
        blocker = stack.enter_context(enqueue(server, ENDLESS | {"priority": -4}))
        for path, priority in priorities.items():
            stack.enter_context(enqueue(server, body_for(path, 2, priority=priority), path))
        blocker.close()
        wait_for(lambda: len(answered(server)) == len(ROUTES))
    expected = sorted(ROUTES, key=lambda path: priorities[path] or 0)
    assert [path for path, _ in answered(server)] == expected


@pytest.mark.parametrize(
    ("lanes", "length", "order"), [("auto", CONTEXT - 1, ["3"]), (1, 3000, ["3000", "3"])]
)
def test_a_short_prompt_passes_a_long_one_if_it_has_a_lane(serve, model, lanes, length, order):
    """The longer of the two would take minutes."""
    server = serve(model, "--device", "cpu", "--threads", 1, "--max-parallel-prefills", lanes)
    with enqueue(server, {"prompt": [5] * length, "max_tokens": 1}):
        server.complete(**SHORT)
        wait_for(lambda: len(answered(server)) >= len(order))
        assert [tokens for _, tokens in answered(server)] == order


def converse(server):
    """Each turn of eight conversations: what it found in the cache, and its answer."""
    draw = random.Random(3)
    fields = {"max_tokens": 9, "ignore_eos": True, "seed": 1, "logprobs": 2}
    histories = [draw.choices(range(TOKENIZER_SIZE), k=300 + 23 * index) for index in range(8)]

    def take_turn(history):
        body = server.complete(history, return_token_ids=True, **fields)
        [choice] = body["choices"]
        history += choice["token_ids"]
        return body["usage"]["prompt_tokens_details"]["cached_tokens"], choice

    turns = []
    with ThreadPoolExecutor(len(histories)) as threads:
        for _ in range(3):
            turns += threads.map(take_turn, histories)
            for history in histories:
                history += draw.choices(range(TOKENIZER_SIZE), k=30)
    return turns


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen4_exp"])
def test_turns_restore_from_ram_with_the_same_bits(serve, tiny_model, device, family):
    check_restoring(serve, tiny_model(family), device, "2M")


@pytest.mark.parametrize(
    ("family", "small_pool"), [("gpt_oss", "600K"), ("glm5_next", "2M"), ("deepseek_v4", "2M")]
)
def test_so_do_windows_and_pooled_rows(serve, tiny_model, device, family, small_pool):
    check_restoring(serve, tiny_model(family), device, small_pool)


def check_restoring(serve, model, device, small_pool):
    def turns_with(pool, ram):
        flags = ("--device", device, "--max-num-seqs", 4, "--max-model-len", 1024)
        flags += ("--kv-cache-memory-bytes", pool, "--cache-ram", ram)
        return converse(serve(model, *flags))

    roomy = turns_with("256M", 0)
    # All but the 30 new tokens, and the last one of the answer before.
    assert all(cached == len(choice["prompt_token_ids"]) - 31 for cached, choice in roomy[8:])
    assert turns_with(small_pool, "128M") == roomy
    assert [cached for cached, _ in turns_with(small_pool, 0)] != [cached for cached, _ in roomy]
