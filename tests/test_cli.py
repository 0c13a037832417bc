"""The command line, and how `serve` starts."""

import json
import os
import random
import re
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from support.server import StartError

COMMANDS = ["serve", "chat", "bench", "inspect", "eval", "convert", "check"]
SMALL = ("--device", "cpu", "--threads", 1)


@pytest.fixture
def run(nybble):
    def run(*arguments):
        return subprocess.run(
            [nybble, *arguments], capture_output=True, text=True, errors="replace", timeout=120
        )

    return run


def flags_of(run, command):
    return re.findall(r"^  (?:-\w+, )?(--[\w-]+)", run(command, "--help").stdout, re.MULTILINE)


def test_version_and_overview(run):
    assert re.fullmatch(r"nybble \d+\.\d+\.\d+\n", run("--version").stdout)
    overview = run("--help")
    assert overview.returncode == 0
    assert all(f"\n  {command} " in overview.stdout for command in COMMANDS)


def test_the_manual_and_the_help_list_the_same_flags(run):
    manual = (Path(__file__).parent.parent / "docs" / "commands.md").read_text()
    documented = set(re.findall(r"^\| `(?:-\w+`, `)?(--[\w-]+)", manual, re.MULTILINE))
    on_this_page = ["serve", "chat", "check"]
    assert {flag for command in on_this_page for flag in flags_of(run, command)} == documented


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "name a command"),
        ("srve m", "unknown command 'srve'; did you mean serve?"),
        ("hello", "unknown command 'hello'; see nybble --help"),
        ("serve", "name a model"),
        ("--port=1 serve a", "name a command before the flags"),
        ("serve a b", "unexpected argument 'b'"),
        ("serve a --model b", "unexpected argument 'a' beside --model"),
        ("serve m --prot=1", "unknown flag --prot; did you mean --port?"),
        ("serve m -port 1", "did you mean --port?"),
        ("serve m --max_model_length 1", "did you mean --max-model-len?"),
        ("serve m --tensor-paralel-size 1", "did you mean --tensor-parallel-size?"),
        ("serve m --no-async-schedulnig", "did you mean --no-async-scheduling?"),
        ("serve m --max-num 1", "unknown flag --max-num; see nybble serve --help"),
        ("serve m --no-host", "unknown flag --no-host"),
        ("chat m --temp 0", "did you mean --temperature?"),
        ("check --port 1", "unknown flag --port; it is for nybble serve, not check"),
        ("serve m --port.a 1", "--port is not JSON"),
        ("serve m -sc.a..b 1", "--speculative-config takes keys as in"),
        ("serve m -sc [] -sc.a 1", "--speculative-config takes a JSON object"),
        ("serve m --override-generation-config {top_k:1}", "a JSON object (invalid JSON at"),
        ("serve m --allowed-origins []", "a JSON array of one string or more"),
        ("serve m --allowed-origins https://a.example/", "with no path or pattern"),
        ("serve m --allowed-origins a.example", "such as https://"),
        ("serve m --kv-offloading-size 1G", "a number of GiB"),
        ("serve m --print-config --cache-disk 1G", "--cache-disk needs --cache-dir"),
        ("serve m --port", "--port needs a value"),
        ("serve m --host --port 1", "--host needs a value"),
        ("serve m --port 65536", "--port takes a whole number from 0 to 65535, not '65536'"),
        ("serve m --port=", "--port takes"),
        ("serve m --api-key=", "--api-key takes"),
        ("serve m --max-model-len 0", "--max-model-len takes auto"),
        ("serve m --max-model-len 1.5K", "--max-model-len takes"),
        ("serve m --max-num-seqs 8x", "--max-num-seqs takes"),
        ("serve m --gpu-memory-utilization nan", "--gpu-memory-utilization takes"),
        ("serve m --max-num-seqs 1kB", "--max-num-seqs takes"),
        ("serve m --kv-cache-memory-bytes 2GBs", "--kv-cache-memory-bytes takes"),
        ("serve m --kv-cache-memory-bytes 1.5", "--kv-cache-memory-bytes takes"),
        ("serve m --cache-ram GB", "--cache-ram takes 0, or a size"),
        ("serve m --cache-disk 0", "--cache-disk takes a size"),
        ("serve m --cache-writes never", "--cache-writes takes one of always|on-evict"),
        ("serve m --prefill-compute-share 0", "--prefill-compute-share takes a number from 0.01"),
        ("serve m --max-parallel-prefills 0", "--max-parallel-prefills takes auto"),
        ("serve m --dtype int8", "--dtype takes one of auto|"),
        ("chat m --seed 1e30", "--seed takes"),
        ("bench m --concurrency 1,,2", "--concurrency takes"),
        ("bench m --json=yes", "--json takes no value"),
    ],
)
def test_a_wrong_command_line(run, line, message):
    result = run(*line.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert message in result.stderr and result.stderr.count("\n") == 1


def test_any_arguments_give_help_or_one_line_of_error(run):
    """The trailing --help keeps a line that happens to be right from running."""
    values = ["", "-", "--", "=", "1", "-1", "8K", "1.5k", "1.", "9" * 400, "1,2", ",", "a\nb", "é"]
    values += ["{}", '{"a": [1]}', '["*"]', "["]
    generator = random.Random(0)
    statuses = set()
    for command in COMMANDS:
        flags = flags_of(run, command)
        for _ in range(20):
            arguments = []
            for flag in generator.sample(flags, 2):
                value = generator.choice(values)
                forms = [[flag, value], [f"{flag}={value}"], [value], [f"{flag}.a", value]]
                arguments += generator.choice(forms)
            result = run(command, *arguments, "--help")
            assert (result.returncode, result.stderr.count("\n")) in [(0, 0), (2, 1)], arguments
            statuses.add(result.returncode)
    assert statuses == {0, 2}


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        (["--max-model-len", "2k"], 2000),
        (["--max_model_len=2K"], 2048),
        (["--max-model-len", "1.001k"], 1001),
        (["--max-model-len", "99", "--max-model-len", "-1"], 4096),
    ],
)
def test_vllms_spellings(serve, tiny_model, flags, length):
    server = serve(tiny_model(), *SMALL, *flags)
    assert server.get("/v1/models").json()["data"][0]["max_model_len"] == length


def test_sizes_take_units(serve, tiny_model):
    def tokens_in(size):
        server = serve(tiny_model(), *SMALL, "--kv-cache-memory-bytes", size)
        return server.get("/v1/models").json()["data"][0]["max_model_len"]

    decimal, binary = tokens_in(1_500_000), tokens_in(3 * 2**19)
    assert decimal < binary
    assert {tokens_in(size) for size in ["1.5m", "1.5MB", "1500kb"]} == {decimal}
    assert {tokens_in(size) for size in ["1.5M", "1.5MiB", "1536Ki"]} == {binary}


def test_a_taken_port_fails_before_the_model_is_looked_for(run, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        result = run("serve", "--model", tmp_path / "missing", "--port", port)
    assert result.returncode == 1
    assert f"port {port}" in result.stderr and "--port" in result.stderr


def test_a_model_that_cannot_load(serve, tmp_path):
    with pytest.raises(StartError, match="config.json") as raised:
        serve(tmp_path)
    assert raised.value.status == 1


def test_ipv6(nybble, tiny_model):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    command = [nybble, "serve", tiny_model(), "--host", "::1", "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            ready = next(line for line in process.stderr if "http://" in line)
            url = re.search(r"http://\[::1\]:\d+", ready).group()
            assert httpx.get(url + "/health", trust_env=False).status_code == 200
        finally:
            process.terminate()


@pytest.mark.parametrize("kind", ["chat", "text", "ids"])
def test_the_printed_curl_line_works(serve, tiny_model, tmp_path, kind):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    folder = shutil.copytree(tiny_model(tokenizer=kind != "ids"), tmp_path / "model")
    if kind == "text":
        (folder / "tokenizer_config.json").write_text("{}")
    name = 'it\'s "$(odd)" \\'
    environment = os.environ | {"VLLM_API_KEY": "sk-hidden", "no_proxy": "127.0.0.1"}
    flags = (*SMALL, "--max-model-len", 128, "--served-model-name", name)
    server = serve(folder, *flags, env=environment)
    assert server.get("/v1/models").status_code == 401
    while "\ncurl " not in server.log:
        time.sleep(0.01)
    line = re.search(r"^curl .*", server.log, re.MULTILINE).group()
    assert "sk-hidden" not in line
    output = subprocess.check_output(line, shell=True, env=environment, stderr=subprocess.DEVNULL)
    answer = json.loads(output)
    assert answer["model"] == name
    assert ("message" in answer["choices"][0]) == (kind == "chat")
    assert ("token_ids" in answer["choices"][0]) == (kind == "ids")
