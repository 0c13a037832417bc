"""/v1/responses, through OpenAI's own client."""

import json

import pytest

from support.dialects import (
    CONTEXT,
    FLAGS,
    FUNCTION,
    GREETING,
    PATCH,
    THOUGHT,
    ask,
    openai_client,
    user,
    write_agent,
)
from support.server import Server

TOOLS = [{"type": "function", "strict": False, **FUNCTION}]


@pytest.fixture(scope="module")
def server(nybble, tmp_path_factory):
    with Server(nybble, write_agent(tmp_path_factory.mktemp("agent")), *FLAGS) as server:
        yield server
        assert server.stop() == 0, server.log


@pytest.fixture(scope="module")
def client(server):
    return openai_client(server)


@pytest.fixture(params=["whole", "streamed"])
def create(request, client):
    def streamed(**fields):
        with client.responses.stream(**fields) as stream:
            return list(stream)[-1].response

    send = client.responses.create if request.param == "whole" else streamed
    return lambda items, **fields: send(model="tiny", input=items, **fields)


def count(client, items, **fields):
    return client.responses.input_tokens.count(input=items, **fields).input_tokens


def test_an_answer_repeats_its_request(create, client):
    answer = create("hi", instructions="Be kind.", top_p=0.7, metadata={"a": "é"})
    assert (answer.output_text, answer.status, answer.model) == (GREETING, "completed", "tiny")
    assert (answer.instructions, answer.top_p, answer.metadata) == ("Be kind.", 0.7, {"a": "é"})
    assert answer.usage.input_tokens == count(client, "hi", instructions="Be kind.")
    assert answer.usage.output_tokens_details.reasoning_tokens == 0


def test_an_answer_that_is_cut_short(create):
    answer = create("hi", max_output_tokens=3)
    assert (answer.status, answer.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (answer.output[0].status, answer.usage.output_tokens) == ("incomplete", 3)


@pytest.mark.parametrize("history", ["previous_response_id", "items", "references"])
def test_a_tool_loop_resumes_from_each_answer(create, history):
    items, fields, answers = [user(ask("two calls"))], {}, []
    for following in "one call", "verdict", None:
        answer = create(items, tools=TOOLS, store=history != "items", **fields)
        if answers:
            cached = answer.usage.input_tokens_details.cached_tokens
            assert cached >= answers[-1].usage.total_tokens - 1
        answers.append(answer)
        if history == "previous_response_id":
            items, fields = [], {"previous_response_id": answer.id}
        elif history == "items":
            items += answer.output
        else:
            items += [{"type": "item_reference", "id": item.id} for item in answer.output]
        items += [
            {"type": "function_call_output", "call_id": item.call_id, "output": ask(following)}
            for item in answer.output
            if item.type == "function_call"
        ]

    reasoning, message, *calls = answers[0].output
    assert reasoning.content[0].text.strip() == THOUGHT
    assert message.content[0].text.strip() == "Let me see."
    calls += answers[1].output
    assert [(call.name, json.loads(call.arguments)["city"]) for call in calls] == [
        ("weather", city) for city in ("Oslo", "Zürich", "Lima")
    ]
    assert answers[2].output_text == "Lima is the warmest."
    usage = answers[0].usage
    assert len(THOUGHT) / 6 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens / 2


def test_events_add_up_to_the_response(client):
    with client.responses.stream(model="tiny", input=ask("two calls"), tools=TOOLS) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:2]] == ["response.created", "response.in_progress"]
    output = client.responses.retrieve(stream.get_final_response().id).output
    assert len(output) == 4
    for index, item in enumerate(output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.status) == ("response.output_item.added", "in_progress")
        assert (own[-1].type, own[-1].item) == ("response.output_item.done", item)
        assert {event.item_id for event in own[1:-1]} == {item.id}
        deltas = [event.delta for event in own if event.type.endswith(".delta")]
        text = item.arguments if item.type == "function_call" else item.content[0].text
        assert len(deltas) > 2 and "".join(deltas) == text


def test_the_store(create, client):
    import openai

    first = create("one", instructions="Only for this turn.")
    second = create("two", previous_response_id=first.id)
    assert client.responses.retrieve(first.id).output_text == GREETING
    client.responses.delete(first.id)
    said = {"role": "assistant", "content": GREETING}
    assert count(client, "three", previous_response_id=second.id) == count(
        client, [user("one"), said, user("two"), said, user("three")]
    )
    for gone in first.id, create("hi", store=False).id:
        for use in client.responses.retrieve, client.responses.delete:
            with pytest.raises(openai.NotFoundError):
                use(gone)
        with pytest.raises(openai.NotFoundError, match="previous_response_id"):
            create("hi", previous_response_id=gone)
    with pytest.raises(openai.BadRequestError, match="stream"):
        client.responses.retrieve(second.id, stream=True)


def test_reasoning_comes_back_from_whatever_the_client_kept(create, client):
    item = create(ask("thought"), store=False, include=["reasoning.encrypted_content"]).output[0]

    def length_with(**kept):
        said = {"role": "assistant", "content": "a"}
        return count(client, [{"type": "reasoning", "summary": []} | kept, said, user("b")])

    length = length_with(content=[item.content[0].to_dict()])
    assert length == length_with(encrypted_content=item.encrypted_content)
    assert length == length_with(summary=[{"type": "summary_text", "text": THOUGHT}])
    assert length > length_with(encrypted_content="gAAAA-from-another-server")


def test_a_broken_call_is_text(create):
    answer = create(ask("broken call"), tools=TOOLS)
    assert [item.type for item in answer.output] == ["message"]
    assert "oops and so on" in answer.output_text


def test_tools_in_the_manner_of_codex(create):
    grammar = {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"}
    tools = [
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {"type": "namespace", "name": "maps", "description": "", "tools": TOOLS},
        {"type": "web_search", "external_web_access": False},
    ]
    fields = {"tools": tools, "store": False, "prompt_cache_key": "a"}
    items = [{"role": "developer", "content": "Be careful."}, user(ask("codex"))]
    answer = create(items, **fields)
    patch, call = answer.output
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
    assert (call.type, call.namespace, call.name) == ("function_call", "maps", "weather")
    results = [
        {"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "done"},
        {"type": "function_call_output", "call_id": call.call_id, "output": "rain"},
    ]
    after = create([*items, patch, call, *results], **fields)
    assert after.usage.input_tokens_details.cached_tokens >= answer.usage.total_tokens - 1


@pytest.mark.parametrize(
    ("field", "value", "said"),
    [
        ("input", None, "input must be"),
        ("input", [], "at least one"),
        ("input", [user("a"), user([{"type": "input_image"}])], "[1]: content[0]: images"),
        ("input", [user([{"type": "input_file"}])], "input_file"),
        ("input", [{"type": "web_search_call"}], "web_search_call"),
        ("input", [{"type": "function_call_output"}], "call_id is required"),
        ("input", "#" * CONTEXT, "shorten the input"),
        ("instructions", [], "instructions"),
        ("max_output_tokens", CONTEXT, "lower max_output_tokens"),
        ("tools", [{"type": "web_search"}], "web_search"),
        ("tool_choice", {"type": "allowed_tools"}, "tool_choice"),
        ("tool_choice", "required", "not in tools"),
        ("text", {"format": {"type": "json_schema"}}, "text.format"),
        ("reasoning", "high", "reasoning"),
        ("include", ["message.output_text.logprobs"], "logprobs"),
        ("background", True, "background"),
        ("conversation", "conv_1", "conversation"),
        ("store", "yes", "store"),
    ],
)
def test_bad_input_is_named(server, field, value, said):
    error = server.post("/v1/responses", {"input": "hi"} | {field: value}).json()["error"]
    assert error["code"] == 400 and error["param"].startswith(field) and said in error["message"]
