"""A token id that the embedding table has no row for is a 400, however it arises."""

import json
import shutil

import pytest

from support.dialects import FLAGS, user
from support.scripted import begin_tokenizer
from support.server import Server
from support.tiny import TOKENIZER_SIZE

ROWS = TOKENIZER_SIZE + 1
# The table has a row for the first alone.
LAST, BEYOND, CLOSE, CALL = "[[0]]", "[[1]]", "</think>", "<tool_call>"
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}<think>"
TOOLS = [{"type": "function", "function": {"name": "look"}}]


@pytest.fixture(scope="module")
def server(nybble, tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("short")
    shutil.copytree(tiny_model(vocab_size=ROWS), folder, dirs_exist_ok=True)
    tokenizer = begin_tokenizer(folder, TEMPLATE, 2, [CLOSE, CALL])
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Server(nybble, folder, *FLAGS, "--tool-call-parser", "hermes") as server:
        yield server


def from_text(text):
    chat = {"messages": [user(text)], "max_tokens": 1}
    return [
        ("/v1/completions", "prompt", {"prompt": text}),
        ("/v1/completions", "prompt", {"prompt": ["a", text], "echo": True, "logprobs": 1}),
        ("/v1/chat/completions", "messages", chat),
        ("/v1/chat/completions", "messages", chat | {"stream": True}),
        ("/v1/responses", "input", {"input": text, "max_output_tokens": 1}),
        ("/v1/responses/input_tokens", "input", {"input": text}),
        ("/v1/messages", None, chat),
        ("/v1/messages/count_tokens", None, chat),
        ("/tokenize", "prompt", {"prompt": text}),
        ("/tokenize", "messages", chat),
    ]


def from_id(id):
    chat = {"messages": [user("a")], "max_tokens": 1}
    cases = [
        ("/v1/completions", "prompt", {"prompt": [1, id]}),
        ("/v1/completions", "prompt", {"prompt": [[1], [id]]}),
        ("/detokenize", "tokens", {"tokens": [id]}),
    ]
    for field, value in [("stop_token_ids", [id]), ("logit_bias", {str(id): 1})]:
        cases += [
            ("/v1/completions", field, {"prompt": "a", field: value}),
            ("/v1/chat/completions", field, chat | {field: value}),
            ("/v1/responses", field, {"input": "a", "max_output_tokens": 1, field: value}),
            ("/v1/messages", None, chat | {field: value}),
        ]
    return cases


def refusal(server, path, field, body):
    response = server.post(path, body)
    assert response.status_code == 400, (path, body)
    error = response.json()["error"]
    assert error.get("param") == field
    return error["message"]


def test_the_last_row_is_taken(server):
    for path, _, body in from_text(LAST) + from_id(ROWS - 1):
        assert server.post(path, body).status_code == 200, (path, body)


@pytest.mark.parametrize("id", [ROWS, 2**31, 2**32 + 1, 2**64 + 1, -1])
def test_an_id_is_refused(server, id):
    for case in from_id(id):
        refusal(server, *case)


def test_a_text_that_gives_such_an_id_is_refused(server):
    for case in from_text(f"a {BEYOND}"):
        assert f"token id {ROWS} ({BEYOND})" in refusal(server, *case)


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("thinking_token_budget", {"thinking_token_budget": 1}),
        ("guided_regex", {"guided_regex": "a"}),
        ("tools", {"tools": TOOLS, "tool_choice": "required"}),
    ],
)
def test_a_tag_that_would_be_forced_is_refused(server, field, fields):
    body = {"messages": [user("a")], "max_tokens": 4} | fields
    assert "token" in refusal(server, "/v1/chat/completions", field, body)
