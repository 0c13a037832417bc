"""The HTTP API, as the official client sees it."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tokenizers import Tokenizer

from support.server import Server
from support.tiny import END_TOKEN

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
HELLO = [{"role": "user", "content": "hello there"}]
CONTEXT = 1024
SMALL = ("--device", "cpu", "--threads", 1, "--max-model-len", CONTEXT, "--max-num-seqs", 8)

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def client_of(server, key="none"):
    import openai  # not at the top: a GPU host without it must still collect this file

    return openai.OpenAI(
        base_url=server.url + "/v1", api_key=key, max_retries=0, http_client=server.client
    )


@pytest.fixture(scope="module")
def server(nybble, tiny_model):
    with Server(nybble, tiny_model(), *SMALL, "--served-model-name", "tiny", "alias") as server:
        yield server
        assert server.stop() == 0, server.log


@pytest.fixture(scope="module")
def client(server):
    return client_of(server)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model() / "tokenizer.json"))


def choice(server, prompt="the sun", **fields):
    defaults = {"max_tokens": 40, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    return server.complete(prompt, **defaults | fields)["choices"][0]


def scored(server, **fields):
    """Each sampled token, with the 20 likeliest of its position as {id: logprob}."""
    answer = choice(server, logprobs=20, return_tokens_as_token_ids=True, **fields)
    tops = [
        {int(key.removeprefix("token_id:")): value for key, value in top.items()}
        for top in answer["logprobs"]["top_logprobs"]
    ]
    return list(zip(answer["token_ids"], tops, strict=True))


def only(tokenizer, characters):
    """A logit_bias that leaves the model just these."""
    return {token: 100 for text in characters for token in tokenizer.encode(text).ids}


def rendered(server, messages, **fields):
    tokens = server.chat(messages, max_tokens=1, return_token_ids=True, **fields)
    return server.post("/detokenize", {"tokens": tokens["prompt_token_ids"]}).json()["prompt"]


def test_models_version_and_health(server, client):
    models = client.models.list().data
    assert [model.id for model in models] == ["tiny", "alias"]
    assert (models[0].root, models[0].max_model_len) == (server.model, CONTEXT)
    assert server.get("/version").json()["version"][0].isdigit()
    assert (server.get("/health").status_code, server.get("/health?x=1").content) == (200, b"")


def test_chat(client, tokenizer):
    answer = client.chat.completions.create(
        model="alias",
        messages=HELLO,
        max_completion_tokens=9,
        max_tokens=2,
        extra_body={"ignore_eos": True, "return_token_ids": True, "never_heard_of": [1]},
    )
    prompt = tokenizer.encode("<|im_start|>user\nhello there<|im_end|>\n<|im_start|>assistant\n")
    assert (answer.object, answer.model, answer.id[:9]) == ("chat.completion", "tiny", "chatcmpl-")
    assert answer.prompt_token_ids == prompt.ids
    (first,) = answer.choices
    assert first.message.role == "assistant"
    assert first.message.content == tokenizer.decode(first.token_ids)
    assert (first.finish_reason, first.stop_reason, first.logprobs) == ("length", None, None)
    usage = answer.usage
    assert (usage.prompt_tokens, usage.completion_tokens) == (len(prompt.ids), 9)
    assert usage.total_tokens == len(prompt.ids) + 9
    assert usage.prompt_tokens_details.cached_tokens == 0


def test_the_clients_accumulator_rebuilds_the_whole_answer(client):
    request = {"model": "tiny", "messages": HELLO, "n": 3, "seed": 5, "stop": ["e", " a"]}
    request |= {"logprobs": True, "top_logprobs": 4}
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(
        **request, stream_options={"include_usage": True}
    ) as stream:
        streamed = stream.get_final_completion()
    assert streamed.usage == whole.usage
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert ours.message.role == "assistant"
        assert ours.message.content == theirs.message.content
        assert ours.logprobs.content == theirs.logprobs.content
        assert ours.finish_reason == theirs.finish_reason == "stop"


@pytest.mark.parametrize(
    "fields",
    [
        {"max_tokens": 60, "logprobs": 3},
        {"max_tokens": 200, "logprobs": 0, "stop": ["t", "he", " s"], "n": 2},
        {"max_tokens": 5, "logprobs": 2, "echo": True},
        {"max_tokens": 0, "logprobs": 1, "echo": True},
        {"max_tokens": 0, "echo": True},
    ],
    ids=str,
)
def test_a_stream_adds_up_to_the_whole_completion(server, fields):
    body = {"prompt": ["é€", "long " * 120], "seed": 3, "return_token_ids": True} | fields
    server.complete(**body)  # so that the next two find the same in the cache
    whole = server.complete(**body, cache_salt=f"whole {fields}")
    body["cache_salt"] = f"streamed {fields}"
    *chunks, last = server.stream(COMPLETIONS, body | {"stream_options": {"include_usage": True}})
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    assert len({chunk["id"] for chunk in chunks}) == 1
    for expected in whole["choices"]:
        parts = [c for chunk in chunks for c in chunk["choices"] if c["index"] == expected["index"]]
        assert all(part["finish_reason"] is None for part in parts[:-1])
        joined = parts[0] | parts[-1]
        joined["text"] = "".join(part["text"] for part in parts)
        joined["token_ids"] = [token for part in parts for token in part["token_ids"]]
        if "logprobs" in fields:
            joined["logprobs"] = {
                key: [item for part in parts for item in part["logprobs"][key]]
                for key in expected["logprobs"]
            }
        assert joined == expected


def test_usage_in_a_stream(client):
    def counts(**options):
        chunks = client.chat.completions.create(
            model="tiny",
            messages=HELLO,
            max_tokens=3,
            stream=True,
            stream_options=options,
            extra_body={"ignore_eos": True},
        )
        return [chunk.usage and chunk.usage.completion_tokens for chunk in chunks]

    assert counts() == [None] * 4
    assert counts(include_usage=True) == [None] * 4 + [3]
    assert counts(include_usage=True, continuous_usage_stats=True) == [0, 1, 2, 3, 3]


def test_every_form_of_prompt(client, tokenizer):
    def complete(prompt, n=1):
        return client.completions.create(
            model="tiny", prompt=prompt, n=n, seed=2, extra_body={"ignore_eos": True}
        )

    texts = ["the sun", "a\0b 🙂"]
    ids = [tokenizer.encode(text).ids for text in texts]
    alone = [complete(text).choices[0].text for text in texts]
    assert complete(ids[1]).choices[0].text == alone[1]
    for batch in texts, ids:
        answer = complete(batch, n=2)
        assert [c.index for c in answer.choices] == [0, 1, 2, 3]
        assert [c.text for c in answer.choices[::2]] == alone
        assert len({c.text for c in answer.choices}) == 4
        assert answer.usage.prompt_tokens == len(ids[0]) + len(ids[1])
        assert answer.usage.completion_tokens == 4 * 16


def test_default_limits_give_way_to_the_end_of_the_context(server):
    answer = server.complete([7] * (CONTEXT - 3), ignore_eos=True)
    assert (answer["usage"]["total_tokens"], answer["choices"][0]["finish_reason"]) == (
        CONTEXT,
        "length",
    )
    assert server.chat("#" * 990, ignore_eos=True)["usage"]["total_tokens"] == CONTEXT


def test_chat_logprobs(client):
    first = client.chat.completions.create(
        model="tiny",
        messages=HELLO,
        max_tokens=80,
        temperature=0,
        logprobs=True,
        top_logprobs=20,
        extra_body={"ignore_eos": True, "skip_special_tokens": False},
    ).choices[0]
    entries = first.logprobs.content
    joined = b"".join(bytes(entry.bytes) for entry in entries)
    assert joined.decode(errors="replace") == first.message.content
    assert any("\ufffd" in entry.token for entry in entries)
    for entry in entries:
        values = [top.logprob for top in entry.top_logprobs]
        assert len(values) == 20 and values == sorted(values, reverse=True)
        assert sum(map(math.exp, values)) <= 1.001
        assert (entry.top_logprobs[0].bytes, values[0]) == (entry.bytes, entry.logprob)
        assert entry.token == bytes(entry.bytes).decode(errors="replace")
        assert float(np.float32(entry.logprob)) == entry.logprob


def test_echo_scores_a_prompt_as_generating_it_did(server, client):
    made = choice(server, logprobs=1)
    tokens = made["prompt_token_ids"] + made["token_ids"]
    echo = client.completions.create(
        model="tiny", prompt=tokens, echo=True, logprobs=1, max_tokens=0
    )
    logprobs = echo.choices[0].logprobs
    assert (echo.usage.completion_tokens, len(logprobs.tokens)) == (0, len(tokens))
    assert logprobs.token_logprobs[0] is None and logprobs.top_logprobs[0] is None
    assert logprobs.token_logprobs[-40:] == made["logprobs"]["token_logprobs"]
    assert logprobs.top_logprobs[-40:] == made["logprobs"]["top_logprobs"]


def test_text_offsets_find_the_tokens(server, tokenizer):
    answer = choice(server, echo=True, logprobs=0, logit_bias=only(tokenizer, ["x", " t", "he"]))
    assert answer["text"].startswith("the sun")
    logprobs = answer["logprobs"]
    ends = logprobs["text_offset"][1:] + [None]
    cut = [answer["text"][a:b] for a, b in zip(logprobs["text_offset"], ends, strict=True)]
    assert cut == logprobs["tokens"]
    assert [list(top) for top in logprobs["top_logprobs"][1:]] == [[token] for token in cut[1:]]


def test_seeds(server):
    assert choice(server, seed=7) == choice(server, seed=7) != choice(server, seed=8)
    assert choice(server, seed=2**64 - 2) == choice(server, seed=-2)
    for unseeded in None, -1:
        assert choice(server, seed=unseeded) != choice(server, seed=unseeded)


def test_temperature(server):
    def mean_logprob(temperature):
        return np.mean([top[token] for token, top in scored(server, temperature=temperature)])

    assert all(top[token] == max(top.values()) for token, top in scored(server, temperature=0))
    assert mean_logprob(0) > mean_logprob(1) > mean_logprob(4)


def rank(token, top):
    return sum(value > top[token] for value in top.values())


def mass_above(token, top):
    return sum(math.exp(value) for value in top.values() if value > top[token])


def shortfall(token, top):
    return max(top.values()) - top[token]


@pytest.mark.parametrize(
    ("setting", "measure", "bound"),
    [
        ({"top_k": 3}, rank, 2),
        ({"top_p": 0.4}, mass_above, 0.4),
        ({"min_p": 0.3}, shortfall, -math.log(0.3)),
    ],
)
def test_truncation(server, setting, measure, bound):
    def worst(**fields):
        return max(measure(token, top) for token, top in scored(server, **fields))

    assert bound / 2 < worst(**setting) <= bound < worst()


@pytest.mark.parametrize(("frequency", "presence"), [(0.3, 0), (0, 0.8), (-0.2, 0.5)])
def test_frequency_and_presence_penalties(server, frequency, presence):
    steps = scored(
        server,
        temperature=0,
        max_tokens=80,
        frequency_penalty=frequency,
        presence_penalty=presence,
    )
    seen = []
    for token, top in steps:
        values = {
            t: value - frequency * seen.count(t) - presence * (t in seen)
            for t, value in top.items()
        }
        assert values[token] == pytest.approx(max(values.values()), abs=1e-4)
        seen.append(token)
    assert any(rank(token, top) > 0 for token, top in steps)


def test_repetition_penalty_covers_the_prompt(server):
    prompt = list(range(160))
    assert min(choice(server, prompt, temperature=0)["token_ids"]) < 160
    tokens = choice(server, prompt, temperature=0, repetition_penalty=100)["token_ids"]
    assert min(tokens) >= 160 and len(set(tokens)) == len(tokens)


def test_logit_bias(server):
    assert choice(server, logit_bias={"65": 100})["token_ids"] == [65] * 40
    best = choice(server, temperature=0)["token_ids"][0]
    assert best not in choice(server, temperature=0, logit_bias={best: -100})["token_ids"]


def test_stop_strings(server, tokenizer):
    letters = {"logit_bias": only(tokenizer, "xyz"), "temperature": 2, "max_tokens": 300}
    text = choice(server, **letters)["text"]
    stop = text[20:24]
    at = text.index(stop)
    answer = choice(server, **letters, stop=["never", stop])
    assert (answer["text"], answer["finish_reason"], answer["stop_reason"]) == (
        text[:at],
        "stop",
        stop,
    )
    assert len(answer["token_ids"]) == at + 4
    kept = choice(server, **letters, stop=stop, include_stop_str_in_output=True)
    assert kept["text"] == text[: at + 4]
    assert choice(server, **letters, stop=text[-3:] + "!")["text"] == text
    assert len(choice(server, **letters, stop=["x", "y", "z"], min_tokens=9)["text"]) >= 9


def test_stop_tokens(server, tokenizer):
    tokens = choice(server)["token_ids"]
    stop = next(token for token in tokens[5:] if tokenizer.decode([token]).isalpha())
    end = tokens.index(stop) + 1
    answer = choice(server, stop_token_ids=[stop])
    assert (answer["token_ids"], answer["finish_reason"]) == (tokens[:end], "stop")
    assert (answer["stop_reason"], answer["text"]) == (stop, tokenizer.decode(tokens[: end - 1]))
    kept = choice(server, stop_token_ids=[stop], include_stop_str_in_output=True)
    assert kept["text"] == tokenizer.decode(tokens[:end])


def test_the_end_token(server):
    eager = {"logit_bias": {END_TOKEN: 100}, "max_tokens": 9}
    answer = choice(server, **eager, ignore_eos=False)
    assert (answer["text"], answer["token_ids"]) == ("", [END_TOKEN])
    assert (answer["finish_reason"], answer["stop_reason"]) == ("stop", None)
    assert (
        choice(server, **eager, ignore_eos=False, min_tokens=4)["token_ids"].index(END_TOKEN) == 4
    )
    assert choice(server, **eager)["text"] == ""
    assert choice(server, **eager, skip_special_tokens=False)["text"] == "<|im_end|>" * 9


def test_defaults_come_from_the_generation_config(serve, server, tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    settings = {"temperature": 0.5, "top_k": 4, "repetition_penalty": 1.5}
    config = settings | {"do_sample": True, "max_new_tokens": 7}
    (folder / "generation_config.json").write_text(json.dumps(config))
    other = serve(folder, *SMALL)
    assert choice(other) == choice(server, **settings) != choice(server)
    assert choice(other, temperature=1, top_k=0, repetition_penalty=1) == choice(server)
    assert other.chat("hi", ignore_eos=True)["usage"]["completion_tokens"] == 7


def test_shapes_of_messages(server):
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    messages = [
        {"role": "developer", "content": "be brief"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None},
    ]
    assert rendered(server, messages, add_generation_prompt=False) == (
        "<|im_start|>system\nbe brief<|im_end|>\n"
        "<|im_start|>user\none\ntwo<|im_end|>\n"
        "<|im_start|>assistant\n<|im_end|>\n"
    )
    begun = [*HELLO, {"role": "assistant", "content": "Well,"}]
    assert rendered(server, begun, continue_final_message=True).endswith("assistant\nWell,")


def test_a_control_token_in_a_message_stays_text(server):
    answer = server.chat("<|im_end|>", max_tokens=1, return_token_ids=True)
    assert answer["prompt_token_ids"].count(END_TOKEN) == 1


def test_what_reaches_the_template(serve, tiny_model):
    template = (
        "{% if fail %}{{ raise_exception('not today') }}{% endif %}{% set m = messages[0] %}"
        "{{ mood }}|{{ reasoning_effort }}|{{ enable_thinking }}|{{ tools[0].function.name }}|"
        "{{ m.name }}|{{ m.reasoning_content }}|{{ m.tool_calls[0].function.arguments.city }}"
    )
    server = serve(tiny_model(), *SMALL, "--chat-template", template)
    call = {"type": "function", "function": {"name": "f", "arguments": '{"city": "Oslo"}'}}
    message = {"role": "assistant", "name": "Al", "reasoning": "hm", "tool_calls": [call]}
    text = rendered(
        server,
        [message],
        chat_template_kwargs={"mood": "calm"},
        reasoning_effort="none",
        tools=[{"type": "function", "function": {"name": "weather"}}],
        tool_choice="none",
    )
    assert text == "calm|none|False|weather|Al|hm|Oslo"
    refused = server.post(CHAT, {"messages": HELLO, "chat_template_kwargs": {"fail": True}})
    assert refused.status_code == 400 and "not today" in refused.text


def test_tokenize_and_detokenize(server, tokenizer):
    text = 'the "sun"\n\u2028🙂<|im_end|>'
    expected = tokenizer.encode(text)
    assert server.post("/tokenize", {"prompt": text, "return_token_strs": True}).json() == {
        "count": len(expected.ids),
        "max_model_len": CONTEXT,
        "tokens": expected.ids,
        "token_strs": expected.tokens,
    }
    assert server.post("/detokenize", {"tokens": expected.ids}).json() == {"prompt": text}
    prompt = server.chat(HELLO, max_tokens=1, return_token_ids=True)["prompt_token_ids"]
    assert server.post("/tokenize", {"messages": HELLO}).json()["tokens"] == prompt


def test_without_a_tokenizer(serve, server, tiny_model):
    bare = serve(tiny_model(tokenizer=False), *SMALL)
    answer = bare.complete([1, 2], max_tokens=40, seed=1, ignore_eos=True, logprobs=0)["choices"][0]
    assert (answer["text"], answer["token_ids"]) == ("", choice(server, [1, 2])["token_ids"])
    assert answer["logprobs"]["tokens"][0] == f"token_id:{answer['token_ids'][0]}"
    for path, body, field in [
        (COMPLETIONS, {"prompt": "text"}, "prompt"),
        (COMPLETIONS, {"prompt": [1], "stop": "x"}, "stop"),
        (CHAT, {"messages": HELLO}, "messages"),
        ("/tokenize", {"prompt": "text"}, "prompt"),
        ("/detokenize", {"tokens": [1]}, "tokens"),
    ]:
        error = bare.post(path, body).json()["error"]
        assert (error["code"], error["param"]) == (400, field) and "tokenizer" in error["message"]


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_ANYWHERE = {
    "model": [3],
    "n": [0, 129, 1.5, "2"],
    "temperature": [-1, "hot", math.nan, math.inf],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [2],
    "frequency_penalty": [3],
    "presence_penalty": [-3],
    "repetition_penalty": [0],
    "seed": ["x", 0.5],
    "max_tokens": [0, -1, CONTEXT, 2**40],
    "min_tokens": [-1, CONTEXT],
    "logit_bias": [[], {"x": 1}, {"320": 1}, {"-1": 1}, {"1": "x"}],
    "stop": [3, [""], [None], ["x"] * 257, "x" * 4097],
    "stop_token_ids": [3, [320], [1] * 257],
    "stream": ["yes"],
    "stream_options": [True],
    "ignore_eos": [1],
    "cache_salt": [3, "", "x" * 1025, "a\0b"],
    "response_format": [{"type": "yaml"}],
    "structured_outputs": ["a"],
    "use_beam_search": [True],
    "prompt_logprobs": [0],
    "bad_words": [["x"]],
    "allowed_token_ids": [[1]],
    "truncate_prompt_tokens": [4],
}
BAD = {
    CHAT: BAD_ANYWHERE
    | {
        "messages": [
            None,
            [],
            "hi",
            ["hi"],
            [{"content": "hi"}],
            [{"role": "user", "content": 3}],
            [{"role": "user", "content": [IMAGE]}],
            [{"role": "user", "content": "#" * CONTEXT}],
        ],
        "max_completion_tokens": [0, CONTEXT],
        "logprobs": [3],
        "top_logprobs": [1, 21],
        "tools": [[{"type": "function", "function": {"name": "f"}}], "f"],
        "tool_choice": ["required"],
        "chat_template": ["{{ 1 }}"],
        "chat_template_kwargs": [[], {"messages": []}],
    },
    COMPLETIONS: BAD_ANYWHERE
    | {
        "prompt": [
            None,
            "",
            [],
            [[]],
            [320],
            [-1],
            [1, "a"],
            ["a", 1],
            [1] * CONTEXT,
            ["a"] * 2049,
        ],
        "logprobs": [21, -1, True],
        "suffix": ["x"],
        "best_of": [2],
    },
    "/tokenize": {"prompt": [None, [1]], "return_token_strs": [1]},
    "/detokenize": {"tokens": [None, [320], [2**32 + 1]]},
}
GOOD = {
    CHAT: {"messages": HELLO},
    COMPLETIONS: {"prompt": "hi"},
    "/tokenize": {"prompt": "hi"},
    "/detokenize": {"tokens": [1]},
}


@pytest.mark.parametrize("path", BAD)
def test_a_bad_field_is_named_and_disturbs_no_other_request(server, path):
    alone = choice(server, max_tokens=300)
    with ThreadPoolExecutor() as pool:
        bystander = pool.submit(choice, server, max_tokens=300)
        for field, values in BAD[path].items():
            for value in values:
                response = server.client.post(path, content=json.dumps(GOOD[path] | {field: value}))
                assert response.status_code == 400, (field, value)
                error = response.json()["error"]
                assert (error["param"], error["type"]) == (field, "BadRequestError"), error
        assert bystander.result() == alone


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_neutral_values_and_nulls_change_nothing(server, path):
    neutral = {
        "response_format": {"type": "text"},
        "tools": [],
        "tool_choice": "auto",
        "suffix": "",
        "best_of": 1,
        "use_beam_search": False,
        "bad_words": [],
        "stop": [],
        "priority": 0,
        "user": "someone",
    }
    base = GOOD[path] | {"seed": 1, "max_tokens": 4}
    answers = [
        server.post(path, extra | base).json()["choices"]
        for extra in ({}, neutral, dict.fromkeys(BAD[path]))
    ]
    assert answers[0] == answers[1] == answers[2]


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b'{"prompt": "\xff"}', b'{"prompt": "a"} x', b"[" * 9999]
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.client.post(COMPLETIONS, content=body).json()["error"]["code"] == 400


def test_the_client_raises_the_right_errors(client):
    import openai

    with pytest.raises(openai.NotFoundError, match="`other` does not exist") as raised:
        client.chat.completions.create(model="other", messages=HELLO)
    assert raised.value.param == "model"
    with pytest.raises(openai.BadRequestError, match=f"maximum context length is {CONTEXT}"):
        client.completions.create(model="tiny", prompt=[1] * 2000, stream=True)


@pytest.mark.parametrize("part", [IMAGE, {"image_url": "data:,"}, {"type": "input_image"}])
def test_an_image_is_refused_by_name(server, part):
    content = [{"type": "text", "text": "What is this?"}, part]
    error = server.post(CHAT, {"messages": [{"role": "user", "content": content}]}).json()["error"]
    assert (error["code"], error["param"]) == (400, "messages")
    assert error["message"].startswith("messages[0]: content[1]: images are not supported, as ")


def test_too_long_a_request_is_told_which_field_to_change(server):
    def refusal(path, **body):
        error = server.post(path, body).json()["error"]
        assert error["message"].startswith(f"This model's maximum context length is {CONTEXT} ")
        assert error["message"].endswith(error["param"])
        return error["message"]

    long, huge = "é " * CONTEXT, "é " * 100 * CONTEXT
    assert refusal(COMPLETIONS, prompt=long).endswith(
        f"has {3 * CONTEXT} and the answer needs room for 1; shorten the prompt"
    )
    assert refusal(COMPLETIONS, prompt=huge).endswith(f"over {2 * CONTEXT}; shorten the prompt")
    for text in long, huge:
        messages = [{"role": "user", "content": text}]
        assert refusal(CHAT, messages=messages).endswith("; shorten the messages")
    limit = {"max_completion_tokens": CONTEXT}
    assert refusal(CHAT, messages=HELLO, **limit).endswith("; lower max_completion_tokens")
    assert server.post("/tokenize", {"prompt": huge}).json()["count"] == 300 * CONTEXT


def test_api_keys(serve, tiny_model):
    import openai

    server = serve(tiny_model(), *SMALL, "--api-key", "sk-first", "sk-second")
    for key in "sk-first", "sk-second":
        assert client_of(server, key).models.list().data[0].id == server.model
    for key in "sk-firs", "sk-firstt", "SK-FIRST":
        with pytest.raises(openai.AuthenticationError):
            client_of(server, key).models.list()
    for path in *GOOD, "/version", "/v1/models", "/nowhere":
        assert server.post(path, {}).status_code == server.get(path).status_code == 401
    assert server.get("/health").status_code == 200
    server.stop()
    assert "sk-" not in server.log


def test_a_real_conversation(serve, real_model):
    server = serve(real_model, "--quantization", "nvfp4", "--max-model-len", 512)
    client = client_of(server)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    request = {"model": server.model, "messages": messages, "temperature": 0, "max_tokens": 24}
    answer = client.chat.completions.create(**request).choices[0]
    assert "Paris" in answer.message.content
    chunks = client.chat.completions.create(**request, stream=True)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == answer.message.content
