"""The chat template that is built in for DeepSeek-V4, whose checkpoints have none."""

import hashlib
import json
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer

from support.call_formats import FORMATS
from support.dialects import FLAGS, user
from support.scripted import cue, write_scripted_model
from support.text import TextError, text_modules
from support.tiny import write_tokenizer

SOURCE = Path(__file__).parent.parent / "src/text/chat/builtin/deepseek_v4.jinja"
BEGIN, END = "<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"
USER, ASSISTANT = "<｜User｜>", "<｜Assistant｜>"
MARKERS = [USER, ASSISTANT, "<think>", "</think>", "｜DSML｜", "<｜title｜>"]
FUNCTION = {"name": "look", "description": "Sees é", "parameters": {"type": "object"}}
TOOLS = [{"type": "function", "function": FUNCTION}]
DSML = FORMATS["dsml"]


def answer(content, reasoning=None, **more):
    return {"role": "assistant", "content": content, "reasoning_content": reasoning, **more}


def call(id, arguments):
    return {"id": id, "type": "function", "function": {"name": "look", "arguments": arguments}}


def result(id, content):
    return {"role": "tool", "tool_call_id": id, "content": content}


def write_folder(folder, model_type="deepseek_v4"):
    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([BEGIN, END])
    tokenizer.add_tokens([AddedToken(marker, normalized=True) for marker in MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text("{}")
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    return tokenizer


@pytest.fixture(scope="module")
def ours(build_dir):
    with text_modules(build_dir) as modules:
        yield modules


@pytest.fixture
def prompt(ours, tmp_path):
    write_folder(tmp_path)
    ours.call("load", folder=tmp_path)

    def make(messages, tools=None, add_generation_prompt=True, **kwargs):
        fields = {"tools": tools, "add_generation_prompt": add_generation_prompt, "kwargs": kwargs}
        text = ours.call("decode", ids=ours.call("prompt", messages=messages, **fields))
        assert text.startswith(BEGIN)
        return text.removeprefix(BEGIN)

    return make


def test_it_is_only_for_that_family_and_only_in_want_of_another(ours, tmp_path):
    write_folder(tmp_path, "llama")
    ours.call("load", folder=tmp_path)
    with pytest.raises(TextError, match="no chat template"):
        ours.call("prompt", messages=[user("A")])
    write_folder(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("its own")
    ours.call("load", folder=tmp_path)
    assert ours.call("decode", ids=ours.call("prompt", messages=[user("A")])) == "its own"


def test_earlier_reasoning_is_dropped(prompt):
    messages = [{"role": "developer", "content": "S"}, user("A"), answer(" B\n", "R"), user("C")]
    dropped = f"S{USER}A{ASSISTANT}</think> B\n{END}{USER}C{ASSISTANT}"
    kept = f"S{USER}A{ASSISTANT}<think>R</think> B\n{END}"
    assert prompt(messages) == dropped + "<think>"
    for off in [{"thinking": False}, {"enable_thinking": False}, {"reasoning_effort": "none"}]:
        assert prompt(messages, **off) == dropped + "</think>"
    assert prompt(messages, drop_thinking=False) == f"{kept}{USER}C{ASSISTANT}<think>"
    assert prompt(messages[:3], add_generation_prompt=False) == kept

    messages[2] = answer("R</think> B\n")
    assert prompt(messages) == dropped + "<think>"


def test_a_tool_loop(prompt):
    arguments = {"path": "a\n", "lines": [1, {"to": "é"}], "all": True}
    calls = [call("1", json.dumps(arguments)), call("2", "{broken")]
    messages = [user("A"), answer("B", "R", tool_calls=calls), result("2", "D"), result("1", "C")]
    opening, turns = prompt([*messages, user("E")], TOOLS).split(USER, 1)
    assert f"\n\n{json.dumps(FUNCTION, ensure_ascii=False)}\n\n" in opening
    assert turns == (
        f"A{ASSISTANT}<think>R</think>"
        + DSML.reply([("look", arguments), ("look", {"arguments": "{broken"})], "B")
        + f"{END}{USER}<tool_result>C</tool_result>\n\n<tool_result>D</tool_result>\n\nE"
        + f"{ASSISTANT}<think>"
    )
    instructed = prompt([{"role": "system", "content": "S"}, user("A")], TOOLS)
    assert instructed.startswith(f"S{opening}{USER}")


@pytest.mark.parametrize(
    ("fields", "digest"),
    [
        ({"tools": TOOLS}, "45ce9b01cb100a6b"),
        ({"reasoning_effort": "high"}, "bb801db1ee375ed0"),
        ({"reasoning_effort": "xhigh"}, "bb801db1ee375ed0"),
        ({"reasoning_effort": "max"}, "4748988f80c001d4"),
    ],
)
def test_the_wording_that_the_model_was_trained_on(prompt, fields, digest):
    """The digests are of what DeepSeek's encoder gives."""
    text = BEGIN + prompt([user("A")], **fields)
    assert hashlib.sha256(text.encode()).hexdigest().startswith(digest)


def test_an_effort_needs_thinking(prompt):
    assert prompt([user("A")], reasoning_effort="medium") == f"{USER}A{ASSISTANT}<think>"
    assert prompt([user("A")], reasoning_effort="max", thinking=False).startswith(USER)


def test_an_unknown_role_is_refused(prompt):
    with pytest.raises(TextError, match='no role "critic"'):
        prompt([{"role": "critic", "content": "A"}])


def test_markers_from_users_and_tools_stay_text(ours, tmp_path):
    added = write_folder(tmp_path).get_added_tokens_decoder()
    ours.call("load", folder=tmp_path)

    def added_tokens(text):
        messages = [user(text), answer("", tool_calls=[call("1", "{}")]), result("1", text)]
        tools = [{"type": "function", "function": FUNCTION | {"description": text}}]
        return [id for id in ours.call("prompt", messages=messages, tools=tools) if id in added]

    assert added_tokens("".join([BEGIN, END, *MARKERS])) == added_tokens("plain")


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_a_served_loop_resumes_after_its_call(serve, tmp_path, tool_choice):
    schema = {"type": "object", "properties": {"lines": {"type": "array"}}}
    tools = [{"type": "function", "function": {"name": "look", "parameters": schema}}]
    reply = "Hm.</think>\n\n" + DSML.reply([("look", {"lines": [1, 2]})], compact=True)
    folder = write_scripted_model(tmp_path, [reply, "Seen.</think>Fine."], SOURCE.read_text())
    server = serve(folder, *FLAGS, "--max-model-len", 2048)
    fields = {"tools": tools, "temperature": 0, "max_tokens": 100}
    first = server.chat(cue(0), **fields, tool_choice=tool_choice)
    message = first["choices"][0]["message"]
    (made,) = message["tool_calls"]
    assert (message["reasoning"], made["function"]["arguments"]) == ("Hm.", '{"lines": [1,2]}')

    second = server.chat([user(cue(0)), message, result(made["id"], cue(1))], **fields)
    assert second["choices"][0]["message"]["content"] == "Fine."
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached == first["usage"]["total_tokens"] - 1
