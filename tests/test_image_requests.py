"""Images in each dialect, from the official clients to the prompt, the cache and the errors."""

import base64
import http.client
import io
import itertools
import json
import select
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import anthropic
import httpx
import openai
import pytest
from PIL import Image

from support.images import encode, picture, png_file
from support.seeing import (
    END,
    GIVEN,
    IMAGE,
    IMAGE_ID,
    START,
    TEMPLATE,
    data_url,
    image_part,
    png,
    text_part,
    write_seeing_model,
)
from support.server import Server
from support.terminal import Terminal
from support.web_site import redirect, serving

CONTEXT = 2048
CPU = ("--device", "cpu", "--threads", 1, "--max-model-len", CONTEXT)
SMALL = (*CPU, "--kv-cache-memory-bytes", "64M", "--max-num-seqs", 2)
CHAT = "/v1/chat/completions"
WIDE = png(200, 90)
TALL = encode(picture(70, 333), "JPEG")
SQUARE = encode(picture(130, 130, "RGBA"), "WEBP")
CAPTION = "1" * 130  # so that a checkpoint lies behind the last image
HUGE = png_file(60000, 60000, zlib.compress(b""))
DAMAGED = png_file(75, 43, zlib.compress(b"too few rows"))  # only decoding shows it

with_our_template = pytest.mark.skipif(bool(GIVEN), reason="it needs the tests' own template")


def user(*parts):
    return {"role": "user", "content": list(parts)}


def block(data):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(data).decode()}
    return {"type": "image", "source": source}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def input_text(text):
    return {"type": "input_text", "text": text}


def agent_chat(image=image_part, arguments="{}"):
    call = {"id": "a", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return [
        {"role": "system", "content": "Be brief."},
        user(text_part("Is é "), image(WIDE), image(TALL), text_part(" the same?")),
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": [image(SQUARE), text_part(CAPTION)]},
    ]


@pytest.fixture(scope="module")
def server(nybble, seeing_model):
    with Server(nybble, seeing_model, *SMALL, "--allowed-media-domains", "127.0.0.1") as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    return openai.OpenAI(base_url=server.url + "/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def claude(server):
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)


def process(folder, processor, image_processor, video_processor):
    """The tokens of agent_chat(), by transformers' classes of these names."""
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.image_token = IMAGE
    processor = getattr(transformers, processor)(
        getattr(transformers, image_processor).from_pretrained(folder),
        tokenizer,
        getattr(transformers, video_processor)(),
        chat_template=TEMPLATE,
    )
    messages = agent_chat(lambda _: {"type": "image"}, arguments={})
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(data)).convert("RGB") for data in (WIDE, TALL, SQUARE)]
    return list(processor(text=[text], images=images)["input_ids"][0])


@pytest.fixture(scope="module")
def expected(seeing_model):
    return process(
        seeing_model, "Qwen3VLProcessor", "Qwen2VLImageProcessor", "Qwen3VLVideoProcessor"
    )


@pytest.fixture
def site():
    with serving(WIDE) as site:
        yield site


def tokenize(server, messages, **fields):
    response = server.post("/tokenize", {"messages": messages, **fields})
    assert response.status_code == 200, response.text
    return response.json()["tokens"]


def runs(tokens):
    return [len(list(run)) for token, run in itertools.groupby(tokens) if token == IMAGE_ID]


def refusal(server, messages, **fields):
    response = server.post(CHAT, {"messages": messages, "max_tokens": 1, **fields})
    assert response.status_code == 400, response.text
    assert response.json()["error"]["param"] == "messages"
    return response.json()["error"]["message"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_chat(server, client, expected):
    assert runs(expected) == [18, 20, 16]
    assert tokenize(server, agent_chat()) == expected
    reply = client.chat.completions.create(
        model=server.model,
        messages=agent_chat(),
        max_tokens=2,
        n=2,
        extra_body={"return_token_ids": True},
    )
    assert reply.prompt_token_ids == expected
    assert reply.usage.prompt_tokens == len(expected)


def test_glm(serve, tmp_path):
    folder = write_seeing_model(tmp_path, "glm5_next")
    names = [f"Glm5Next{kind}Processor" for kind in ("", "Image", "Video")]
    reply = serve(folder, *SMALL).chat(agent_chat(), max_tokens=2, return_token_ids=True)
    assert reply["prompt_token_ids"] == process(folder, *names)


def test_anthropic(server, claude, expected):
    result = [block(SQUARE), text_part(CAPTION)]
    fields = {
        "model": server.model,
        "system": "Be brief.",
        "messages": [
            agent_chat(block)[1],
            {
                "role": "assistant",
                "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}],
            },
            user({"type": "tool_result", "tool_use_id": "a", "content": result}),
        ],
    }
    assert claude.messages.count_tokens(**fields).input_tokens == len(expected)
    server.chat(agent_chat(), max_tokens=1, cache_salt="anthropic")
    salt = {"cache_salt": "anthropic"}
    with claude.messages.stream(**fields, max_tokens=2, extra_body=salt) as stream:
        usage = stream.get_final_message().usage
    assert usage.input_tokens + usage.cache_read_input_tokens == len(expected)
    assert usage.input_tokens < len(CAPTION)  # so the images and their places are the chat's


def test_responses_and_their_store(server, client, expected):
    question = [input_text("Is é "), input_image(WIDE), input_image(TALL), input_text(" the same?")]
    output = [input_image(SQUARE), input_text(CAPTION)]
    items = [
        user(*question),
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": output},
    ]
    fields = {"model": server.model, "instructions": "Be brief."}
    assert client.responses.input_tokens.count(**fields, input=items).input_tokens == len(expected)
    fields |= {"max_output_tokens": 2, "extra_body": {"cache_salt": "responses"}}
    first = client.responses.create(**fields, input=items)
    assert first.usage.input_tokens == len(expected)
    second = client.responses.create(**fields, input="And?", previous_response_id=first.id)
    assert second.usage.input_tokens > len(expected)
    assert second.usage.input_tokens_details.cached_tokens >= 64


def test_text_that_spells_a_placeholder_is_no_image(server):
    forged = START + IMAGE + END
    assert runs(tokenize(server, [user(text_part(forged), image_part(WIDE))])) == [18]
    # Instructions may name a token that is not special. It is then one token, and no image's.
    messages = [{"role": "system", "content": forged}, user(image_part(WIDE))]
    assert runs(tokenize(server, messages)) == [1, 18]
    server.chat(messages, max_tokens=1)


@with_our_template
def test_images_follow_their_messages_when_a_template_reorders_them(server):
    backwards = {"chat_template_kwargs": {"backwards": True}}
    assert runs(tokenize(server, agent_chat(), **backwards)) == [16, 18, 20]
    server.chat(agent_chat(), max_tokens=1, **backwards)


@with_our_template
def test_a_template_that_leaves_an_image_out_is_refused(server):
    said = refusal(server, agent_chat(), chat_template_kwargs={"blind": True})
    assert "shows 0 images where the messages have 3" in said


@with_our_template
@pytest.mark.parametrize("drawn", [ord("a") - ord("!"), IMAGE_ID], ids=["letter", "placeholder"])
def test_the_next_turn_resumes_after_the_answer(server, drawn):
    asked = [user(image_part(png(320, 320, seed=drawn)))]
    first = server.chat(asked, max_tokens=70, logit_bias={drawn: 100})
    turns = [*asked, first["choices"][0]["message"], user(image_part(TALL))]
    assert cached(server.chat(turns, max_tokens=1)) == first["usage"]["total_tokens"] - 1


@with_our_template
def test_a_chat_resumes_from_disk_unless_its_image_differs(serve, seeing_model, tmp_path):
    def asked(seed):
        return [user(text_part("1" * 70), image_part(png(320, 320, seed)))]

    server = serve(seeing_model, *SMALL, "--cache-dir", tmp_path)
    first = server.chat(asked(0), max_tokens=9, logit_bias={ord("a") - ord("!"): 100})
    assert server.stop() == 0
    server = serve(seeing_model, *SMALL, "--cache-dir", tmp_path)
    more = [first["choices"][0]["message"], user(text_part("b"))]
    assert cached(server.chat(asked(1) + more, max_tokens=1)) <= 70
    assert cached(server.chat(asked(0) + more, max_tokens=1)) == first["usage"]["total_tokens"] - 1


@with_our_template
def test_boundaries_lie_around_a_message_that_is_only_an_image(server):
    def ask(seed, opening):
        messages = [{"role": "system", "content": "1" * 70}, user(image_part(png(512, 512, seed)))]
        return server.chat(messages, max_tokens=1, chat_template_kwargs={"opening": opening * 200})

    ask(0, "2")
    assert cached(ask(0, "3")) == 320  # of the 70 digits and the image's 256 tokens
    assert cached(ask(1, "2")) == 64


@pytest.mark.parametrize(
    ("part", "said"),
    [
        (image_part(HUGE), "60000"),
        (image_part(WIDE[:-100]), "cut short"),
        (image_part(DAMAGED), "damaged"),
        (image_part(encode(picture(), "GIF")), "GIF"),
        (image_part("data:image/png;base64,*"), "base64"),
        (image_part("cat.png"), "must begin with"),
        ({"type": "input_image", "file_id": "file-1"}, "file_id"),
        ({"type": "video_url"}, "video_url is not supported"),
    ],
)
def test_a_wrong_image_is_refused_by_its_place(server, part, said):
    messages = [user(image_part(WIDE)), user(text_part("a"), part)]
    message = refusal(server, messages, stream=True)
    assert message.startswith("messages[1]: content[1]: ") and said in message


@pytest.mark.parametrize("data", [HUGE, DAMAGED], ids=["huge", "damaged"])
def test_places_in_the_other_dialects(server, client, claude, data):
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(data)]}
    messages = [user(text_part("a")), user(text_part("b"), result)]
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[1\]: content\[1\]: content\[0"):
        claude.messages.create(model=server.model, messages=messages, max_tokens=1)
    output = {"type": "function_call_output", "call_id": "a", "output": [input_image(data)]}
    with pytest.raises(openai.BadRequestError, match=r"input\[1\]: output\[0\]: "):
        client.responses.create(model=server.model, input=[user(input_text("a")), output])


def test_too_long_a_request_decodes_nothing(server):
    parts = [image_part(DAMAGED), *[image_part(encode(Image.new("RGB", (512, 512))))] * 8]
    assert refusal(server, [user(*parts)]).startswith("This model's maximum context length is")


def test_requests_take_turns_at_decoding(server):
    slow = encode(Image.new("1", (6000, 6000)))
    with ExitStack() as stack:
        sockets = []
        for request in range(4):  # as many as there are threads
            parts = [image_part(slow + bytes([request, i])) for i in range(100)]
            body = {
                "messages": [user(*parts, image_part(DAMAGED))],
                "mm_processor_kwargs": {"max_pixels": 1},
            }
            connection = http.client.HTTPConnection(server.url.removeprefix("http://"))
            stack.enter_context(closing(connection))
            connection.request("POST", CHAT, json.dumps(body), {"Content-Type": "application/json"})
            sockets.append(connection.sock)
        time.sleep(0.5)
        server.chat([user(image_part(png(seed=8)))], max_tokens=1)
        assert select.select(sockets, [], [], 0)[0] == []


def test_a_history_of_screenshots_fits_in_a_body(server):
    messages = [user(image_part(png(700, 500)))] * 30  # 42 MB
    assert len(runs(tokenize(server, messages))) == 30
    assert "at most 1024 images" in refusal(server, [user(*[image_part(png(8, 8))] * 1025)])


def test_vllms_limits(serve, seeing_model, server):
    large = [user(image_part(png(512, 512)))]
    assert runs(tokenize(server, large, mm_processor_kwargs={"max_pixels": 128 * 128})) == [16]
    assert runs(tokenize(server, large, mm_processor_kwargs={"max_pixels": 2**40})) == [256]
    server.chat(large, max_tokens=1, mm_processor_kwargs={"max_pixels": 1, "fps": 2})
    flags = ["--limit-mm-per-prompt.image", 1, "--mm-processor-kwargs", '{"max_pixels": 65536}']
    limited = serve(seeing_model, *SMALL, *flags)
    assert "ignoring" not in limited.log
    assert runs(tokenize(limited, large)) == [64]
    assert "messages[1]: content[0]: a request may have at most 1" in refusal(limited, large * 2)
    assert "--allowed-media-domains" in refusal(limited, [user(image_part(server.url))])


@pytest.mark.parametrize(
    "flags", [["--language-model-only"], ["--limit-mm-per-prompt", '{"image": 0}']]
)
def test_images_can_be_turned_off(serve, seeing_model, flags):
    said = refusal(serve(seeing_model, *SMALL, *flags), [user(image_part(WIDE))])
    assert flags[0] in said and "--drop-unsupported-media" in said


def test_a_text_stands_in_for_what_the_model_cannot_take(serve, tiny_model):
    odd = ["--limit-mm-per-prompt", "image=2", "--mm-processor-kwargs", '{"fps": 1}']
    server = serve(tiny_model(), *SMALL, "--drop-unsupported-media", *odd)
    assert server.log.count("warning: ignoring") == 2
    messages = [user(text_part("a"), image_part(HUGE), {"type": "input_audio"}, text_part("b"))]
    left_out = "was left out here, as this model cannot take it.]"
    text = f"a\n[An image {left_out}\n[A recording {left_out}\nb"
    assert tokenize(server, messages) == tokenize(server, [user(text_part(text))])
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(WIDE)]}
    body = {"messages": [user(result)], "max_tokens": 1}
    assert server.post("/v1/messages", body).status_code == 200


def test_a_text_stands_in_for_a_format_that_is_not_read(serve, seeing_model, site):
    flags = ["--drop-unsupported-media", "--allowed-media-domains", "127.0.0.1"]
    server = serve(seeing_model, *SMALL, *flags)
    stand_in = text_part("[An image was left out here, as this model cannot take it.]")

    def among_others(part):
        return [user(text_part("a"), part, image_part(f"{site.url}/image"), part, image_part(TALL))]

    expected = tokenize(server, among_others(stand_in))
    assert runs(expected) == [18, 20]
    for data in (encode(picture(), "GIF"), encode(picture(), "BMP"), b"<svg></svg>"):
        reply = server.chat(among_others(image_part(data)), max_tokens=1, return_token_ids=True)
        assert reply["prompt_token_ids"] == expected
    for data, said in ((DAMAGED, "damaged"), (HUGE, "60000"), (b"noise", "format is unknown")):
        assert said in refusal(server, among_others(image_part(data)))


def test_remote_images(server, claude, site):
    url = f"{site.url}/image"
    parts = [image_part(url), image_part(TALL), image_part(url), image_part(redirect(site, url))]
    same = [image_part(data) for data in (WIDE, TALL, WIDE, WIDE)]
    first = server.chat([user(*parts)], max_tokens=1)
    assert len(site.seen) == 3  # a URL is fetched once for a request
    assert cached(server.chat([user(*same)], max_tokens=1)) >= 64
    assert len(tokenize(server, [user(*parts)])) == first["usage"]["prompt_tokens"]
    messages = [user({"type": "image", "source": {"type": "url", "url": url}})]
    count = claude.messages.count_tokens(model=server.model, messages=messages).input_tokens
    assert count == len(tokenize(server, [user(image_part(WIDE))]))


def test_remote_images_that_are_refused(server, site):
    other = f"{site.other_url}/image"
    for url, said in [
        (other, "--allowed-media-domains does not allow"),
        (redirect(site, other), "--allowed-media-domains does not allow"),
        (f"{site.url}/missing", "status 404"),
        (f"{site.url}/endless", "has more than"),
    ]:
        message = refusal(server, [user(image_part(f"{site.url}/image"), image_part(url))])
        assert message.startswith("messages[0]: content[1]: ") and said in message
    assert all(headers["Host"].startswith("127.0.0.1") for _, headers in site.seen)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_a_slow_host_holds_no_worker_and_has_a_deadline(server, site):
    with ThreadPoolExecutor(6) as pool:
        messages = [user(image_part(f"{site.url}/silent"))]
        slow = [pool.submit(refusal, server, messages) for _ in range(6)]
        wait_until(lambda: len(site.seen) == 6, 8)
        server.chat([user(image_part(png(seed=7)))], max_tokens=1)
        assert not any(request.done() for request in slow)
        assert all("within 10 s" in request.result() for request in slow)


def test_a_fetch_ends_with_its_request(server, site):
    with suppress(httpx.ReadTimeout):
        server.post(CHAT, {"messages": [user(image_part(f"{site.url}/drip"))]}, timeout=1)
    assert site.hung_up.wait(5)  # well before the deadline


def test_the_terminal_chat(nybble, seeing_model, server, tmp_path, tiny_model):
    def answer_to(*messages):
        reply = server.chat(list(messages), max_tokens=8, temperature=0)
        return reply["choices"][0]["message"]["content"]

    def command(model, *flags):
        words = [nybble, "chat", model, *CPU, "--temperature", 0, "--max-tokens", 8, *flags]
        return [str(word) for word in words]

    def run(*arguments):
        return subprocess.run(command(*arguments), input=b"a\nb\n", capture_output=True)

    (tmp_path / "a b.png").write_bytes(WIDE)
    (tmp_path / "bad.png").write_bytes(DAMAGED)
    asked = user(image_part(WIDE), text_part("a"))
    first = answer_to(asked)
    second = answer_to(asked, {"role": "assistant", "content": first}, user(text_part("b")))
    if not GIVEN:  # the server would take the reasoning apart
        assert first != answer_to(user(text_part("a")))
        shown = run(seeing_model, "--image", tmp_path / "a b.png").stdout.decode()
        assert shown == f"{first}\n{second}\n"
    assert b"bad.png: " in run(seeing_model, "--image", tmp_path / "bad.png").stderr
    assert b"no vision tower" in run(tiny_model(), "--image", tmp_path / "a b.png").stderr

    with Terminal(command(seeing_model)) as screen:
        assert "/image FILE" in screen.type("")
        assert "cannot open" in screen.type(f"/image {tmp_path}/none\r")
        assert "next message" in screen.type(f"/image '{tmp_path}/a b.png' \r")
        assert "error" not in screen.type("a\r") + screen.type("/clear\r") + screen.type("a\r")
