"""A request gets the same tokens and log-probabilities, bit for bit, whatever else is running.

The simulator shows this for the scheduler alone. Here the real kernels answer, over HTTP.
"""

import json
import random
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.tiny import TOKENIZER_SIZE, WINDOWS_AND_LATENTS
from support.weights import layer_is_delta

REQUEST_COUNT = 32
PROMPT_LENGTHS = [1, 2, 17, 40, 63, 64, 65, 5, 128, 9, 193, 30, 300]
SMALL_POOL_TOKENS = 24 * 64
LONG_ANSWER = 700
SMALL_DELTA = {"num_heads": 1, "head_dim": 64}

SAMPLING = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.9},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 1.5, "min_p": 0.05},
    {"temperature": 0.8, "frequency_penalty": 0.5, "presence_penalty": 0.3},
    {"temperature": 1, "logit_bias": {"5": 4, "70": -100}, "stop_token_ids": [5], "min_tokens": 70},
]


def mixed_requests():
    """Every fifth answer is so long that no three of them fit in the small pool. They start all the
    same, so that some request is preempted in whatever order they arrive."""
    draw = random.Random(1)
    requests = []
    for index in range(REQUEST_COUNT):
        length = PROMPT_LENGTHS[index % len(PROMPT_LENGTHS)]
        request = SAMPLING[index % len(SAMPLING)] | {
            "prompt": [draw.randrange(TOKENIZER_SIZE) for _ in range(length)],
            "max_tokens": draw.randrange(70, 100),
            "seed": index,
            "ignore_eos": index % 2 != 0,
            "logprobs": [0, 2, None, 1][index % 4],
            "return_token_ids": True,
        }
        if index % 5 == 1:
            request |= {"max_tokens": LONG_ANSWER, "min_tokens": LONG_ANSWER}
        if index % 6 == 4:
            request |= {"echo": True, "logprobs": 2}
        if index % 12 == 10:
            request |= {"max_tokens": 0, "min_tokens": 0}
        requests.append(request)
    return requests


def answer(server, request):
    return server.complete(**request)["choices"]


def answers_together(server, requests):
    with ThreadPoolExecutor(len(requests)) as threads:
        return list(threads.map(lambda request: answer(server, request), requests))


def small_pool_bytes(model):
    config = json.loads((model / "config.json").read_text())
    head_width = config.get("head_dim", config["hidden_size"] // config["num_attention_heads"])
    layers = sum(not layer_is_delta(config, layer) for layer in range(config["num_hidden_layers"]))
    numbers = 2 * layers * config["num_key_value_heads"] * head_width
    return SMALL_POOL_TOKENS * numbers * 2


def assert_same(found, expected):
    assert [index for index in range(REQUEST_COUNT) if found[index] != expected[index]] == []


@pytest.mark.parametrize(
    ("family", "quantization"),
    [
        ("llama", None),
        ("llama", "mxfp4"),
        ("qwen3", "nvfp4"),
        ("qwen3_moe", None),
        ("qwen3_moe", "nvfp4"),
        ("qwen3_5", None),
        ("qwen3_5_moe", "nvfp4"),
        ("qwen4_exp", None),
    ],
)
def test_answers_do_not_depend_on_company(serve, tiny_model, device, family, quantization):
    model = tiny_model(family)
    flags = ["--device", device, *(["--quantization", quantization] if quantization else [])]
    check_in_company(serve, model, flags, small_pool_bytes(model))


@pytest.mark.parametrize(
    ("family", "settings", "flags"),
    [
        ("gpt_oss", {}, ["--quantization", "mxfp4"]),
        ("mimo_v2_flash", {"num_attention_heads": 2}, ["--kv-cache-dtype", "fp8"]),
        ("glm5_next", {"kv_lora_rank": 128, "linear_attn_config": SMALL_DELTA}, []),
        ("deepseek_v4", {"head_dim": 128}, ["--quantization", "nvfp4"]),
    ],
)
def test_nor_do_they_with_windows_and_latents(
    nybble, serve, tiny_model, device, family, settings, flags
):
    """The settings save the CPU time. A GPU takes only the real widths."""
    model = tiny_model(family, **settings) if device == "cpu" else tiny_model(family)
    flags = ["--device", device, *flags]
    report = subprocess.check_output([nybble, "inspect", model, *flags, "--json"])
    pool_bytes = SMALL_POOL_TOKENS * json.loads(report)["plan"]["bytes_per_token"]
    check_in_company(serve, model, flags, pool_bytes)


def check_in_company(serve, model, flags, pool_bytes):
    flags = [*flags, "--max-num-seqs", REQUEST_COUNT]
    requests = mixed_requests()

    room = ["--max-num-batched-tokens", 2048, "--kv-cache-memory-bytes", 2**28]
    roomy = serve(model, *flags, "--threads", 1, *room)
    alone = [answer(roomy, request) for request in requests]
    # Half of them resume from what they left in the cache, and half are computed anew.
    again = [
        request | {"cache_salt": "new"} if request["seed"] % 2 else request for request in requests
    ]
    assert_same(answers_together(roomy, again), alone)
    roomy.stop()
    assert "preempted" not in roomy.log

    # A tier in RAM, which a GPU has unless told, keeps room for two snapshots in the pool. Those of
    # some models would fill this one, and requests would then run one by one.
    flags += ["--threads", 2, "--max-num-batched-tokens", 100, "--cache-ram", 0]
    cramped = serve(model, *flags, "--kv-cache-memory-bytes", pool_bytes)
    assert_same(answers_together(cramped, requests), alone)
    cramped.stop()
    assert "preempted" in cramped.log

    # Equal answers prove nothing if they are all alike, or if their figures were rounded.
    assert len({tuple(choices[0]["token_ids"]) for choices in alone}) > REQUEST_COUNT - 4
    figures = alone[1][0]["logprobs"]["token_logprobs"]
    assert any(round(figure, 6) != figure for figure in figures)


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe", "qwen4_exp", *WINDOWS_AND_LATENTS])
def test_padding_rows_write_no_cache_through_a_stale_page_table(serve, tiny_model, device, family):
    """A GPU runs 3, 5, 6 or 7 rows in a graph for 4 or 8, over what a larger step has left."""
    flags = ["--device", device, "--max-num-seqs", 8, "--kv-cache-memory-bytes", 2**27]
    server = serve(tiny_model(family), *flags, "--max-parallel-prefills", 8)
    fields = {"seed": 1, "logprobs": 1, "return_token_ids": True, "ignore_eos": True}
    # Hot sampling with a few stop tokens ends each answer at another length.
    ending = {
        "temperature": 2,
        "stop_token_ids": list(range(8)),
        "min_tokens": 8,
        "max_tokens": 200,
    }

    def first_turns(prompts, salt):
        choices = server.complete(prompts, cache_salt=salt, **fields, **ending)["choices"]
        return [choice["prompt_token_ids"] + choice["token_ids"] for choice in choices]

    def second_turn(history, salt):
        body = server.complete([*history, 9], cache_salt=salt, max_tokens=2, **fields)
        assert body["usage"]["prompt_tokens_details"]["cached_tokens"] == len(history) - 1
        return body["choices"]

    draw = random.Random(2)
    prompts = [draw.choices(range(TOKENIZER_SIZE), k=70 + 3 * index) for index in range(8)]
    alone = [(prompt, *first_turns([prompt], "alone")) for prompt in prompts]
    # The last row of each step is the next to end, so that the rows left over are of ended answers.
    alone.sort(key=lambda turn: len(turn[0]) - len(turn[1]))
    assert len({len(history) - len(prompt) for prompt, history in alone}) >= 6
    histories = first_turns([prompt for prompt, _ in alone], "together")
    assert histories == [history for _, history in alone]
    for history in histories:
        assert second_turn(history, "together") == second_turn(history, "alone")
