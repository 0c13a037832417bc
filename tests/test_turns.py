"""Conversations resume from checkpoints: what each request computes, and that a hit changes no bit.

NYBBLE_TEST_TEMPLATE may name a chat template of Qwen3.5's kind, to use in place of ours.
"""

import itertools
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.server import Server
from support.thinking import (
    CLOSING,
    VOCABULARY,
    babbling,
    drawing_from,
    token_ids,
    write_thinking_model,
)
from support.tiny import HYBRIDS
from support.turns import (
    PAGE,
    RAW,
    SLACK,
    Client,
    assert_resumes_after_answer,
    closed_answer,
    common,
    excess,
    prose,
    say,
    turns_of,
)

POOL = ("--kv-cache-memory-bytes", "256M", "--max-num-seqs", 8)
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks a word up"}}]

# What happens to text does not depend on the model.
one_family = pytest.mark.parametrize("model", ["qwen3_5_moe"], indirect=True)


@pytest.fixture(scope="module", params=[*HYBRIDS, "qwen3"])
def model(request, tiny_model, tmp_path_factory):
    tiny = tiny_model(request.param, vocab_size=VOCABULARY)
    return write_thinking_model(tiny, tmp_path_factory.mktemp("thinking"))


@pytest.fixture(scope="module")
def server(nybble, model, device):
    flags = (
        "--device",
        device,
        *POOL,
        *RAW,
        "--no-enable-prefix-caching",
        "--enable-prefix-caching",
    )
    with Server(nybble, model, *flags) as running:
        yield running


@pytest.fixture
def client(server, model):
    return Client(server, **babbling(model))


def assert_as_afresh(client, messages, turn):
    fresh = client.stranger().chat(messages)
    assert (fresh.cached, fresh.prompt, fresh.result) == (0, turn.prompt, turn.result)


def tokenize(server, messages):
    return server.post("/tokenize", {"messages": messages}).json()["tokens"]


@pytest.mark.parametrize("thinking", [True, False])
def test_twenty_turns(server, model, thinking, record_property):
    fields = babbling(model, CLOSING) if thinking else babbling(model)
    client = Client(server, **fields, chat_template_kwargs={"enable_thinking": thinking})
    lengths = random.Random(thinking)
    messages = [say("system", prose("system", 100))]
    turns = []
    for number in range(20):
        messages.append(say("user", prose(number, lengths.randrange(1, 70))))
        turns.append(client.chat(messages, max_tokens=lengths.randrange(2, 50), seed=number))
        messages.append(say("assistant", turns[-1].text))
    excesses = [excess(*pair) for pair in itertools.pairwise(turns)]
    record_property("worst_excess", max(excesses))
    assert min(excesses) >= 0 and max(excesses) <= SLACK
    assert {CLOSING in turn.text for turn in turns} == {False, thinking}

    again = client.chat(messages[:-1])
    assert len(again.prompt) - again.cached <= SLACK
    assert_as_afresh(client, messages[:-1], again)


@one_family
def test_every_place_in_a_page_is_within_the_slack(client, record_property):
    """The checkpoint must lie before the generation prompt even when a page ends inside that."""
    excesses = []
    for length in range(PAGE):
        other = client.stranger()
        messages = [say("user", prose(0, PAGE + length))]
        first = other.chat(messages, max_tokens=2)
        messages += [say("assistant", first.text), say("user", "A")]
        excesses.append(excess(first, other.chat(messages, max_tokens=1)))
    record_property("worst_excess", max(excesses))
    assert max(excesses) <= SLACK


def test_a_tool_loop_keeps_its_answers_and_then_drops_their_reasoning(client, model):
    client.fields |= {"tools": TOOLS, "tool_choice": "none"}
    messages = [say("user", prose("task", 200))]
    turns = []
    for step in range(4):
        turns.append(closed_answer(client, model, messages))
        reasoning, content = turns[-1].text.split(CLOSING)
        parsed = say("assistant", content, reasoning_content=reasoning)
        messages += [parsed if step % 2 else say("assistant", turns[-1].text)]
        messages += [say("tool", prose(step, 40 * step))]
    for before, turn in itertools.pairwise(turns):
        assert_resumes_after_answer(before, turn)

    messages[-1] = say("user", "AND NOW?")
    after = client.chat(messages)
    assert common(turns[-1].prompt, after.prompt) < len(turns[0].prompt)
    assert 0 <= excess(turns[-1], after) <= SLACK


def test_a_tool_loop_whose_answers_are_rewritten(client):
    """Tool calls come back in the template's own form, so each turn resumes before its answer."""
    call = {"id": "1", "type": "function", "function": {"name": "look", "arguments": '{"a": 1}'}}
    messages = [say("user", prose("task", 150))]
    before = client.chat(messages)
    for step in range(4):
        messages += [say("assistant", None, tool_calls=[call]), say("tool", prose(step, 90 + step))]
        turn = client.chat(messages)
        assert 0 <= excess(before, turn) <= SLACK
        before = turn
    assert_as_afresh(client, messages, turn)


def test_an_edited_ending_of_a_long_prompt(client):
    text = prose("long", 2100)
    first = client.chat(text)
    edited = text[:-200] + prose("edit", 200)
    second = client.chat(edited)
    assert 0 <= excess(first, second) <= 512
    assert_as_afresh(client, edited, second)


@pytest.mark.parametrize("tools", [[], TOOLS], ids=["system", "tools"])
def test_conversations_share_their_instructions(client, tools):
    client.fields |= {"tools": tools, "tool_choice": "none"}
    system = say("system", prose("system", 250))
    first = client.chat([system, say("user", prose(1, 150))])
    messages = [system, say("user", prose(2, 150))]
    second = client.chat(messages)
    assert second.cached == common(first.prompt, second.prompt) // PAGE * PAGE > 0
    assert_as_afresh(client, messages, second)


def test_where_two_prompts_diverged_a_third_resumes(client):
    texts = [prose("document", 300) + prose(number, 150) for number in range(3)]
    _, second, third = (client.chat(text) for text in texts)
    assert third.cached == common(second.prompt, third.prompt) // PAGE * PAGE > 0
    assert_as_afresh(client, texts[2], third)


def test_concurrent_requests_compute_their_prefix_once(client):
    system = say("system", prose("system", 700))
    conversations = [[system, say("user", prose(number, 100))] for number in range(5)]
    with ThreadPoolExecutor(len(conversations)) as pool:
        turns = list(pool.map(client.chat, conversations))
    shared = common(turns[0].prompt, turns[1].prompt) // PAGE * PAGE
    assert sorted(turn.cached for turn in turns) == [0] + [shared] * 4
    assert_as_afresh(client, conversations[-1], turns[-1])


def test_choices_compute_their_prompt_once(client, server):
    """Only a stream tells each choice's usage. The total counts a prompt by its first choice."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    prompts = [prose(1, 300), prose(2, 200), prose(1, 300) + prose(3, 100)]
    body = client.fields | {"prompt": prompts, "n": 3, "stream_options": options}
    *chunks, last = server.stream("/v1/completions", body)
    cached = {
        chunk["choices"][0]["index"]: chunk["usage"]["prompt_tokens_details"]["cached_tokens"]
        for chunk in chunks
    }
    assert [cached[index] for index in range(9)] == [0, 256, 256, 0, 192, 192, 256, 384, 384]
    assert last["usage"]["prompt_tokens"] == 900
    assert last["usage"]["prompt_tokens_details"]["cached_tokens"] == 256


def test_a_response_checkpoint_gives_the_bits_of_a_replay(serve, model, device):
    """The answer was read by generated rows, so no fresh prompt is its like on a GPU. But a request
    that is preempted, and whose checkpoints are evicted, computes the same rows again."""
    flags = ("--device", device, "--kv-cache-memory-bytes", "1792K", "--max-num-seqs", 2)
    server = serve(model, *flags, "--cache-ram", 0)
    pool = int(re.search(r"cache: (\d+) tokens", server.log)[1])
    context = server.get("/v1/models").json()["data"][0]["max_model_len"]
    assert pool == context
    length = context - 3 * PAGE

    def second_turn(*others):
        """On a busy machine the others may evict the checkpoint before this turn is submitted."""
        for _ in range(5):
            client = Client(server, ignore_eos=True, logprobs=0)
            first = client.complete(prose(0, 90), max_tokens=70)
            prompts = [*others, first.prompt + first.answer + list(range(30))]
            turn = turns_of(server.complete(prompts, **client.fields | {"max_tokens": length}))[-1]
            if turn.cached == len(first.saved) or not others:
                break
        assert_resumes_after_answer(first, turn)
        return turn.result

    resumed = second_turn()
    assert "preempt" not in server.log
    # This one is older, and ends by filling the whole pool.
    replayed = second_turn([7] * (context - length))
    server.stop()
    assert "preempt" in server.log
    assert replayed == resumed


@one_family
@pytest.mark.parametrize("route", ["chat", "completions"])
def test_salts_share_nothing(client, server, route):
    unsalted = Client(server, **client.fields | {"cache_salt": None})
    clients = [client, client.stranger(), unsalted]
    ask = Client.chat if route == "chat" else Client.complete
    text = prose(route, 200)
    assert [ask(each, text).cached for each in clients] == [0, 0, 0]
    assert [ask(each, text).cached for each in clients] == [192, 192, 192]


@one_family
def test_each_answer_keeps_its_tokens_under_its_own_salt(client, server, model):
    messages = [say("user", "GO")]
    for _ in range(3):
        before = closed_answer(client, model, messages)
        messages += [say("assistant", before.text), say("tool", "OK")]
    turn = client.chat(messages)
    assert_resumes_after_answer(before, turn)
    stranger = client.stranger().chat(messages)
    assert stranger.cached == 0
    assert stranger.prompt == tokenize(server, messages) != turn.prompt
    assert turn.prompt.count(token_ids(model)[CLOSING]) == 3


def test_text_goes_on_from_any_choice(client, server, model):
    ids = token_ids(model)
    client.fields |= drawing_from([ids[letter] for letter in "then"]) | {"max_tokens": 30}
    text = "Once"
    before = None
    for choice in range(3):
        turns = turns_of(server.complete(text, **client.fields, n=3))
        if before:
            assert_resumes_after_answer(before, turns[0])
        before = turns[choice]
        text += before.text
    plain = server.post("/tokenize", {"prompt": text}).json()["tokens"]
    assert len(plain) < len(before.saved)
    assert client.complete(text, echo=True).prompt == plain, "a score has no history"


@one_family
def test_a_streamed_answer_is_remembered_by_its_last_chunk(client, server, model):
    ids = token_ids(model)
    fields = client.fields | drawing_from([ids[letter] for letter in "then"]) | {"max_tokens": 30}
    text, tokens = "Once", []
    for chunk in server.stream("/v1/completions", fields | {"prompt": text}):
        (choice,) = chunk["choices"]
        text += choice["text"]
        tokens += choice.get("prompt_token_ids", []) + choice["token_ids"]
        if choice["finish_reason"]:
            turn = client.complete(text)
    assert (turn.prompt, turn.cached) == (tokens, len(tokens) - 1)


@one_family
@pytest.mark.parametrize("skip_special_tokens", [True, False])
def test_an_answer_of_broken_characters_and_special_tokens(server, model, skip_special_tokens):
    ids = token_ids(model)
    # The bytes of "é", in any order.
    drawn = [ids[text] for text in ["Ã", "©", "A", "<|im_start|>"]]
    client = Client(server, **drawing_from(drawn), skip_special_tokens=skip_special_tokens)
    client.fields["chat_template_kwargs"] = {"enable_thinking": False}
    question = say("user", "GO")
    choices = client.choices([question], max_tokens=20, n=24)
    assert {tuple(turn.answer[-2:]) for turn in choices} >= {(drawn[0], drawn[1])}
    assert any(turn.answer[-1] == drawn[0] for turn in choices)
    for before in choices:
        turn = client.chat([question, say("assistant", before.text), say("tool", "OK")])
        assert_resumes_after_answer(before, turn)


@one_family
def test_an_answer_that_a_stop_string_cut_is_read_as_text(client, server, model):
    ids = token_ids(model)
    client.fields |= drawing_from([ids[letter] for letter in "thenX"])
    first = client.complete("Once", max_tokens=200, min_tokens=20, stop="X")
    text = "Once" + first.text + "X"
    assert len(first.answer) < 200
    assert client.complete(text).prompt == client.stranger().complete(text).prompt


@one_family
def test_without_prefix_caching_there_is_no_history(serve, client, model, device):
    flags = (
        "--device",
        device,
        *POOL,
        *RAW,
        "--enable-prefix-caching",
        "--no-enable-prefix-caching",
    )
    forgetful = Client(serve(model, *flags, "--embeddings-on-host"), **client.fields)
    text = prose(0, 200)
    first = forgetful.complete(text, max_tokens=200)
    assert first.result == client.complete(text, max_tokens=200).result
    second = forgetful.complete(text + first.text)
    fresh = client.stranger().complete(text + first.text)
    assert (second.cached, second.prompt, second.result) == (0, fresh.prompt, fresh.result)
    assert second.prompt != client.complete(text + first.text).prompt


def test_the_terminal_chat_remembers_as_the_server_does(nybble, serve, tiny_model):
    """Random answers are mostly broken characters, so a forgotten one changes the next."""
    model = tiny_model("qwen3_5_moe")
    client = Client(serve(model, "--device", "cpu", *POOL, *RAW), temperature=1, max_tokens=20)
    messages = []
    for question in "ABC":
        messages.append(say("user", question))
        messages.append(say("assistant", client.chat(messages).text))
    assert client.stranger().chat(messages[:-1]).text != messages[-1]["content"]
    command = [nybble, "chat", model, "--device", "cpu", "--max-tokens=20", "--temperature=1"]
    shown = subprocess.run([*command, "--seed=1"], input=b"A\nB\nC\n", capture_output=True)
    assert shown.stdout.decode() == "".join(answer["content"] + "\n" for answer in messages[1::2])
