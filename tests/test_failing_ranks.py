"""A rank that fails or hangs ends the server. tests/drivers/failing_rank.c has the faults."""

import os

import pytest

from support.server import Server, StartError
from support.sockets import PATIENCE_SECONDS, connect, post, read_to_end

FLAGS = ["-tp", 3, "--share-gpu", "--threads", 1, "--max-num-seqs", 1]
FLAGS += ["--kv-cache-memory-bytes", "16M"]
PAST_THE_FAULT = {"prompt": [1] * 90, "max_tokens": 200, "ignore_eos": True}
# A failure must not have to wait for the deadline, so it gets one that outlasts the test.
DEADLINES = {"fail": 3600, "vanish": 3600, "hang": 1, "dawdle": 1}
GPU_DEADLINE_FACTOR = 9  # the driver and NCCL take a while to start
FELL_OFF = "rank 1: the device fell off the bus"


@pytest.fixture
def serve_with(build_dir, tiny_model, device, request):
    def start(fault, when, ranks="threads"):
        if (device, ranks) == ("cuda", "processes"):
            request.getfixturevalue("nccl")
        deadline = DEADLINES[fault] * (GPU_DEADLINE_FACTOR if device == "cuda" else 1)
        return Server(
            build_dir / "failing_rank",
            tiny_model("llama"),
            *FLAGS,
            *("--device", device, "--distributed-timeout-seconds", deadline),
            env=os.environ | {"FAULT": f"{fault} {when}"},
            launcher=request.getfixturevalue("mpirun")(3) if ranks == "processes" else (),
        )

    return start


def assert_failed(status, ranks):
    """mpirun's status may be that of a rank that it has killed."""
    assert status == 1 if ranks == "threads" else status > 0


@pytest.mark.parametrize(
    ("fault", "when", "ranks", "message"),
    [
        ("fail", "open", "threads", FELL_OFF),
        ("fail", "load", "threads", FELL_OFF),
        ("fail", "load", "processes", FELL_OFF),
        ("hang", "load", "threads", r"rank 1 hangs: it has got nowhere for \d s while loading"),
        ("hang", "load", "processes", r"rank 1 hangs: it has got nowhere for \d s while loading"),
    ],
)
def test_a_fault_at_the_start(serve_with, fault, when, ranks, message):
    with pytest.raises(StartError, match=message) as failure:
        serve_with(fault, when, ranks)
    assert_failed(failure.value.status, ranks)


@pytest.mark.parametrize(
    ("fault", "ranks", "message"),
    [
        ("fail", "threads", FELL_OFF),
        ("fail", "processes", FELL_OFF),
        ("hang", "threads", "rank 1 hangs"),
    ],
)
def test_a_fault_in_mid_step(serve_with, fault, ranks, message):
    requests = post(PAST_THE_FAULT | {"stream": True}) + b"GET /health HTTP/1.1\r\n\r\n"
    with serve_with(fault, "step", ranks) as server, connect(server, requests) as connection:
        stream, health = read_to_end(connection).decode().split("data: [DONE]")
        assert stream.count("data: ") > 1
        assert message in stream.rpartition("data: ")[2]
        assert "HTTP/1.1 503" in health
        assert_failed(server.process.wait(PATIENCE_SECONDS), ranks)


@pytest.mark.parametrize("device", ["cpu"])
def test_a_load_may_outlast_the_deadline_while_it_gets_on(serve_with):
    """The others wait for the slow rank's 16 pieces, of a tenth of a second each."""
    with serve_with("dawdle", "load") as server:
        assert server.complete([1], max_tokens=1)["usage"]["completion_tokens"] == 1


@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_peer_memory_that_loses_writes_is_given_up(serve, serve_with, tiny_model, device):
    request = {"prompt": [1] * 9, "max_tokens": 9, "temperature": 0, "logprobs": 1}
    with serve_with("vanish", "probe") as server:
        assert "through peer memory: nothing from rank 1 reaches rank 0 in 2 s" in server.log
        assert "exchange: through pinned host memory" in server.log
        found = server.complete(**request)["choices"]
    sound = serve(tiny_model("llama"), *FLAGS, "--device", device)
    assert found == sound.complete(**request)["choices"]
