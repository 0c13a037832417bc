"""Ranks as processes that mpirun starts."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.oracle import prompt_with_ends
from support.server import Server, StartError
from support.sockets import ENDLESS, PATIENCE_SECONDS, connect, post, read_to_end, read_until

FLAGS = ["--device", "cpu", "--threads", 1, "--max-num-seqs", 4, "--kv-cache-memory-bytes", "16M"]
PROMPT = prompt_with_ends(133)


def turn(server, **fields):
    body = server.complete(PROMPT, max_tokens=4, seed=1, logprobs=1, **fields)
    return body["usage"]["prompt_tokens_details"]["cached_tokens"], body["choices"]


def rank_pid(server, rank):
    def descendants(pid):
        lists = Path(f"/proc/{pid}/task").glob("*/children")
        children = [int(child) for path in lists for child in path.read_text().split()]
        return [process for child in children for process in [child, *descendants(child)]]

    (pid,) = (
        pid
        for pid in descendants(server.process.pid)
        if f"_RANK={rank}\0".encode() in Path(f"/proc/{pid}/environ").read_bytes()
    )
    return pid


def test_processes_give_the_bits_of_threads_and_share_their_checkpoints(
    serve, mpirun, tiny_model, tmp_path
):
    """Each reads what the other wrote, so every rank's part makes the way to the disk and back.
    The requests overlap, so that checkpoints move between the processes while steps run."""
    model = tiny_model("qwen4_exp")
    flags = [*FLAGS, "-tp", 3, "-dcp", 3, "--cache-dir", tmp_path]
    masked = {"structured_outputs": {"regex": "[a-h]{40}"}}

    def turns(server, salt):
        requests = [{"cache_salt": f"{salt}{i}"} | (masked if i % 2 else {}) for i in range(8)]
        with ThreadPoolExecutor(4) as clients:
            return list(clients.map(lambda fields: turn(server, **fields), requests))

    threads = serve(model, *flags)
    computed = turns(threads, "threads")
    resumed = [(128, answer) for _, answer in computed]
    assert threads.stop() == 0

    processes = serve(model, *flags, launcher=mpirun(3))
    assert turns(processes, "threads") == resumed
    assert turns(processes, "processes") == computed
    os.kill(rank_pid(processes, 0), signal.SIGTERM)
    assert processes.process.wait(PATIENCE_SECONDS) == 0

    assert turns(serve(model, *flags), "processes") == resumed


def test_two_network_namespaces(nybble, serve, mpirun, tiny_model):
    probe = "ip link add name cable type veth && mount -t sysfs sysfs /sys && nsenter --version"
    if subprocess.run(f"unshare -rnm sh -c '{probe}'", shell=True, capture_output=True).returncode:
        pytest.skip("this machine allows no network namespaces")
    if b"HYDRA" not in subprocess.check_output(["mpirun", "--version"]):
        pytest.skip("only MPICH's mpirun reaches a rank that has another loopback")
    model = tiny_model("qwen3_moe", moe_intermediate_size=128)
    arguments = map(str, [nybble, model, json.dumps(PROMPT), *FLAGS, "-tp", 2])
    command = ["unshare", "-rn", sys.executable, "-m", "support.two_hosts", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout.splitlines()[-1])
    assert report["choices"] == turn(serve(model, *FLAGS, "-tp", 2))[1]
    sums, hidden, float_bytes = 5, 128, 4
    assert report["bytes"] > sums * len(PROMPT) * hidden * float_bytes


@pytest.mark.parametrize(
    ("ranks", "other", "message"),
    [
        (3, "same", "mpirun has started 2 processes"),
        (2, "retrained", "differs in its config or its weights"),
        (2, "missing", "there is no folder"),
    ],
)
def test_ranks_that_do_not_go_together_are_refused(
    nybble, serve, mpirun, tiny_model, tmp_path, ranks, other, message
):
    """The first must not wait for a second that has failed, so its deadline outlasts the test."""
    folders = {"same": tiny_model(), "retrained": tiny_model(seed=1), "missing": tmp_path / "none"}
    flags = [*FLAGS, "-tp", ranks, "--distributed-timeout-seconds", 3600]
    second = [":", "-n", 1, nybble, "serve", folders[other], *flags]
    with pytest.raises(StartError, match=message) as failure:
        serve(tiny_model(), *flags, *second, launcher=mpirun(1))
    assert failure.value.status > 0


def test_only_mpirun_needs_the_module(nybble, mpirun, tiny_model, tmp_path):
    alone = Path(shutil.copy(nybble, tmp_path))
    with Server(alone, tiny_model(), *FLAGS, "-tp", 2) as server:
        assert "libmpi" not in Path(f"/proc/{server.process.pid}/maps").read_text()
    with pytest.raises(StartError, match=r"needs nybble-mpi\.so"):
        Server(alone, tiny_model(), *FLAGS, "-tp", 2, launcher=mpirun(2))


def test_a_process_that_stands_still_ends_the_server(serve, mpirun, tiny_model):
    flags = [*FLAGS, "-tp", 2, "--distributed-timeout-seconds", 2]
    server = serve(tiny_model(), *flags, launcher=mpirun(2))
    second = rank_pid(server, 1)
    request = post(ENDLESS | {"max_tokens": 4000, "stream": True})
    with connect(server, request + b"GET /health HTTP/1.1\r\n\r\n") as connection:
        read_until(connection, b"data: ")
        os.kill(second, signal.SIGSTOP)
        stream, health = read_to_end(connection).split(b"data: [DONE]")
    assert b"rank 1 hangs" in stream
    assert b"HTTP/1.1 503" in health
    assert server.process.wait(PATIENCE_SECONDS) > 0
