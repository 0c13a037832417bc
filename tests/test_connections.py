"""Clients that leave, stall or crowd. Mostly over raw sockets."""

import json
import os
import re
import resource
import shutil
import socket
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer

from support.server import Server
from support.sockets import (
    CONTEXT,
    ENDLESS,
    HELLO,
    ONE_AT_A_TIME,
    PATH,
    ROUTES,
    SHORT,
    body_for,
    connect,
    events_of,
    occupy,
    post,
    read_to_end,
    read_until,
    response_of,
    wait_for,
)
from support.tiny import TOKENIZER_SIZE

MIB = 2**20
LONG_TOKEN = "\x01" * 1000  # JSON spells each of these in six bytes


@pytest.fixture(scope="module")
def model(tiny_model):
    return tiny_model(max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(nybble, model):
    with Server(nybble, model, *ONE_AT_A_TIME) as server:
        yield server
        assert server.stop() == 0, server.log


def cancellations(server):
    return server.log.count(" cancelled ")


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("leave", ["close", "half-close", "reset"])
def test_leaving_cancels_a_request(server, stream, leave):
    before = cancellations(server)
    with connect(server, post(ENDLESS | {"stream": stream, "n": 3})) as connection:
        # A round trip through the workers lets the first request reach the engine.
        assert server.post("/tokenize", {"prompt": "a" * 1000}).status_code == 200
        if leave == "half-close":
            connection.shutdown(socket.SHUT_WR)
            assert b"[DONE]" not in read_to_end(connection)
        elif leave == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, bytes([1] + [0] * 7))
    wait_for(lambda: cancellations(server) == before + 1)
    server.complete(**SHORT)


@pytest.mark.parametrize("stream", [False, True])
def test_leaving_cancels_a_queued_request(server, stream):
    before = cancellations(server)
    with occupy(server):
        with connect(server, post(ENDLESS | {"stream": stream})):
            assert server.post("/tokenize", {"prompt": "a" * 1000}).status_code == 200
        wait_for(lambda: cancellations(server) == before + 1)
    wait_for(lambda: cancellations(server) == before + 2)
    server.complete(**SHORT)


def test_a_stop_string_frees_the_slot(server):
    answer = server.complete(**ENDLESS, n=2, logit_bias={"64": 100}, stop="aaa")
    assert answer["usage"]["completion_tokens"] == 6


def test_leaving_at_any_byte(server):
    request = post(SHORT | {"stream": True})
    for cut in range(len(request)):
        connect(server, request[:cut]).close()
    server.complete(**SHORT)


def test_pipelined_requests_are_answered_in_order(server):
    before = cancellations(server)
    with occupy(server) as blocker, connect(server, post(SHORT)) as connection:
        server.get("/health")  # the rest arrives while the first request waits
        connection.sendall(post(SHORT | {"stream": True}) + b"HEAD /version HTTP/1.1\r\n\r\n")
        connection.sendall(b"GET /nowhere HTTP/1.1\r\nConnection: close\r\n\r\n")
        server.get("/health")
        blocker.close()
        data = read_to_end(connection)
    assert re.findall(rb"HTTP/1.1 (\d+)", data) == [b"200", b"200", b"200", b"404"]
    assert data.index(b'"usage"') < data.index(b"[DONE]")
    assert b'"version"' not in data
    wait_for(lambda: cancellations(server) == before + 1)


def test_a_client_that_half_closes_still_gets_a_ready_answer(server):
    with connect(server, b"GET /version HTTP/1.1\r\n\r\n") as connection:
        connection.shutdown(socket.SHUT_WR)
        assert b'"version"' in read_to_end(connection)


def test_a_stream_over_http_1_0_ends_by_closing(server):
    request = post(SHORT | {"stream": True}, "1.0", "Connection: keep-alive\r\n")
    with connect(server, request) as connection:
        assert len(events_of(response_of(connection).read())) == 20


def test_chunked_bodies_and_expect_continue(server):
    data = json.dumps(SHORT).encode()
    expected = server.complete(**SHORT)["choices"]
    assert (
        server.client.post(PATH, content=iter([data[:9], data[9:]])).json()["choices"] == expected
    )
    head, body = post(SHORT, headers="Expect: 100-continue\r\n").split(b"\r\n\r\n")
    with connect(server, head + b"\r\n\r\n") as connection:
        read_until(connection, b"100 Continue\r\n\r\n")
        connection.sendall(body)
        assert json.load(response_of(connection))["choices"] == expected


def test_refusals_are_json(server):
    assert server.get("/chat/completions").json()["error"]["type"] == "NotFoundError"
    for method, path, allowed in [("GET", PATH, "POST"), ("PATCH", "/health", "GET, HEAD")]:
        response = server.client.request(method, path)
        assert (response.json()["error"]["code"], response.headers["Allow"]) == (405, allowed)
    assert server.client.post(PATH, content=bytes(32 * MIB + 1)).json()["error"]["code"] == 413


def announce(size, path=PATH, headers=""):
    return f"POST {path} HTTP/1.1\r\n{headers}Content-Length: {size}\r\n\r\n".encode()


@pytest.mark.parametrize(
    ("head", "kind"),
    [
        (announce(32 * MIB + 1), "RequestTooLargeError"),
        (announce(2**40, headers="Expect: 100-continue\r\n"), "RequestTooLargeError"),
        (announce(2**40, "/v1/messages?beta=true"), "request_too_large"),
        (
            f"POST {PATH} HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n2000001\r\n".encode(),
            "RequestTooLargeError",
        ),
    ],
    ids=["length", "expect", "anthropic", "chunk"],
)
def test_a_long_body_is_refused_before_it_is_sent(server, head, kind):
    with connect(server, post(SHORT)) as connection:
        assert json.load(response_of(connection))["choices"]
        connection.sendall(head)
        response = response_of(connection)
        assert (response.status, json.load(response)["error"]["type"]) == (413, kind)
    assert response.headers["Access-Control-Allow-Origin"] == "*"
    line = f" 413: the body may be at most {32 * MIB} bytes; id {response.headers['X-Request-Id']}"
    wait_for(lambda: line in server.log)


def test_json_inside_strings_has_the_limits_of_a_body(server):
    def objects(count):
        return json.dumps({"enum": [{}] * count})

    def chat_with(*arguments):
        functions = [{"name": "f", "arguments": text} for text in arguments]
        calls = [{"id": "1", "type": "function", "function": each} for each in functions]
        messages = [*HELLO, {"role": "assistant", "tool_calls": calls}, *HELLO]
        return server.post("/tokenize", {"messages": messages})

    limit = 2**18
    schema = server.post(PATH, SHORT | {"structured_outputs": {"json": objects(limit)}})
    for response in (schema, chat_with(*[objects(limit // 4)] * 4)):
        assert response.status_code == 400 and f"{limit} objects and arrays" in response.text
    assert chat_with(json.dumps({"code": "{}" * limit})).status_code == 200


def peak_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def test_uploads_share_one_bound_and_the_largest_gives_way(serve, model):
    server = serve(model, *ONE_AT_A_TIME)
    before = peak_mib(server)
    with connect(server, announce(200 * MIB) + bytes(200 * MIB)) as connection:
        assert response_of(connection).status == 413
    assert peak_mib(server) < before + 16

    with ExitStack() as stack:
        stalled = [
            stack.enter_context(connect(server, announce(32 * MIB) + bytes(size * MIB)))
            for size in [31] + [30] * 15
        ]
        response = response_of(stalled[0])
        assert (response.status, response.headers["Retry-After"]) == (429, "1")
        assert server.post(PATH, SHORT | {"padding": " " * 20 * MIB}).status_code == 200
    assert peak_mib(server) < before + 400  # 481 MiB were sent


@pytest.mark.parametrize(
    "data",
    [b"hello\r\n\r\n", b"GET /health HTTP/1.1\r\nX: " + b"x" * 65536 + b"\r\n\r\n"],
    ids=["not HTTP", "huge header"],
)
def test_bad_http(server, data):
    with connect(server, data) as connection:
        assert response_of(connection).status == 400


def test_endless_input_behind_a_request_ends_the_connection(server):
    before = cancellations(server)
    with occupy(server) as connection, pytest.raises(ConnectionError):
        for _ in range(128):
            connection.sendall(bytes(MIB))
    wait_for(lambda: cancellations(server) == before + 1)


def test_a_full_queue_answers_429_on_every_route_and_recovers(server):
    def assert_refused(path, body):
        response = server.post(path, body)
        assert (response.status_code, response.headers.get("Retry-After")) == (429, "1"), path
        return response.json()["error"]["type"]

    crowd = post(ENDLESS | {"stream": True, "n": 128})
    before = cancellations(server)
    with ExitStack() as stack:
        stack.enter_context(occupy(server))
        for _ in range(4096 // 128):
            last = stack.enter_context(connect(server, crowd))
            read_until(last, b"200 OK")
        for path in ROUTES:
            kinds = {assert_refused(path, body_for(path, 1, stream=s)) for s in (False, True)}
            assert kinds == {"rate_limit_error" if path == "/v1/messages" else "RateLimitError"}

        # Room for some of a request's choices is not enough.
        last.close()
        wait_for(lambda: cancellations(server) == before + 1)
        assert_refused(PATH, ENDLESS | {"prompt": [[1], [2]], "n": 128, "stream": True})
    wait_for(lambda: cancellations(server) == before + 1 + 4096 // 128)
    server.complete(**SHORT)


@pytest.mark.parametrize("path", ROUTES)
def test_every_route_takes_a_priority(server, path):
    for priority in (-(2**63), 2**63 - 1):
        assert server.post(path, body_for(path, 1, priority=priority)).status_code == 200
    for priority in ("high", 0.5):
        response = server.post(path, body_for(path, 1, priority=priority))
        assert response.status_code == 400 and "priority must be" in response.text


def test_the_log_has_a_line_a_request_and_nothing_a_client_wrote(serve, model):
    server = serve(model, *ONE_AT_A_TIME)
    answer = server.complete("secret", max_tokens=2, ignore_eos=True)
    server.post(PATH, {"model": "secret"})
    assert "/v1/models, /tokenize" in server.get("/secret").json()["error"]["message"]
    server.stop()
    lines = sorted(server.log.splitlines()[-3:])
    assert [line.split(" in ")[0] for line in lines] == [
        "(unknown path) 404",
        f"{PATH} 200",
        f"{PATH} 404",
    ]
    assert lines[1].endswith("; id " + answer["id"].removeprefix("cmpl-"))
    assert "secret" not in server.log


def resident_bytes(server):
    pages = Path(f"/proc/{server.process.pid}/statm").read_text().split()[1]
    return int(pages) * os.sysconf("SC_PAGESIZE")


def with_schema(schema):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    return {"prompt": "Hi", "max_tokens": 1, "response_format": form}


def many_properties():
    return {f"p{i}": {"type": "integer"} for i in range(100_000)}


@pytest.mark.parametrize(
    "make",
    [
        lambda: {"type": "object", "properties": many_properties()},
        lambda: {"enum": [f"v{i}" for i in range(1_000_000)]},
        lambda: {"enum": list(range(1_000_000))},
    ],
    ids=["properties", "strings", "numbers"],
)
def test_a_hopeless_schema_takes_bounded_memory_and_keeps_none(serve, model, make):
    server = serve(model, *ONE_AT_A_TIME)
    before = resident_bytes(server)
    body = with_schema(make())
    for _ in range(5):
        reply = server.post("/v1/completions", body)
        assert reply.status_code == 400 and re.search("too (large|long)", reply.text)
        wait_for(lambda: resident_bytes(server) < before + 40 * MIB)
    assert peak_mib(server) < before / MIB + 200  # most of it is the parsed body


def test_a_large_schema_that_comes_to_little_is_taken(server):
    never = {"properties": {"no": False} | many_properties(), "required": ["no"]}
    for schema in (never, {"enum": [1] * 600_000}):
        assert server.post("/v1/completions", with_schema(schema)).status_code == 200


@pytest.fixture(scope="module")
def wordy_model(tiny_model, tmp_path_factory):
    """Its last token is LONG_TOKEN."""
    folder = tmp_path_factory.mktemp("wordy") / "model"
    shutil.copytree(tiny_model(vocab_size=TOKENIZER_SIZE + 1), folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([AddedToken(LONG_TOKEN, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def streamed_text(path, event):
    if path == "/v1/responses":
        return event["delta"] if event["type"] == "response.output_text.delta" else ""
    if path == "/v1/messages":
        return event["delta"]["text"] if event["type"] == "content_block_delta" else ""
    [choice] = event["choices"]
    return choice["text"] if path == PATH else choice["delta"].get("content") or ""


@pytest.mark.parametrize("path", ROUTES)
def test_a_client_that_stops_reading_costs_little_and_holds_up_nobody(serve, wordy_model, path):
    tokens = 2000
    # Or glibc keeps what growing buffers have left behind.
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": str(2**16)}
    server = serve(wordy_model, *ONE_AT_A_TIME, "--shutdown-timeout", 0, env=environment)
    server.post(path, body_for(path, tokens))  # touches the pages that the stream will need
    before = resident_bytes(server)
    body = body_for(path, tokens, stream=True, logit_bias={TOKENIZER_SIZE: 100})
    with connect(server, post(body, path=path)) as connection:
        response = response_of(connection)
        server.complete(**SHORT)  # has the slot only when all of the stream has been generated
        # A few copies of the text may be kept. With its chunks there would be over 13.
        assert resident_bytes(server) - before < 8 * tokens * len(LONG_TOKEN)
        events = [json.loads(line[6:]) for line in response if line.startswith(b"data: {")]
    assert "".join(streamed_text(path, event) for event in events) == tokens * LONG_TOKEN


def test_running_out_of_descriptors_warns_and_leaves_some_spare(serve, model):
    server = serve(model, *ONE_AT_A_TIME)
    process = Path(f"/proc/{server.process.pid}")

    def seconds_used():
        fields = (process / "stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    limit = 40
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (limit, limit))
    with ExitStack() as stack:
        for _ in range(limit):
            stack.enter_context(connect(server))
        wait_for(lambda: "ulimit -n" in server.log)
        before = seconds_used()
        time.sleep(0.5)
        assert seconds_used() - before < 0.1
        assert len(list((process / "fd").iterdir())) - limit * 3 // 4 in (0, 1)  # with the probe
        assert server.log.count("ulimit -n") == 1
    assert server.get("/health").status_code == 200
