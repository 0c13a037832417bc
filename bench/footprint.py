"""Measure a server on the CPU: the time to its first token, its peak memory and its cost when idle.

    python bench/footprint.py bench/shapes/dense-0.6b
    python bench/footprint.py bench/shapes/hybrid-35b-a3b --layers 8 --dummy

The shape is written to TMPDIR as a checkpoint of random weights, and so lies in the page cache.
Each run starts a server, asks for one token, and then reads a longer prompt and answers it. The
memory is the kernel's peak of the resident size, which counts mapped files too. A hybrid's saved
checkpoints are counted with the rest, and not with the cache in use. Then the server is left alone
for a second, and its threads' time on a core is summed.
"""

import argparse
import asyncio
import json
import re
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import BUILD, BenchError, count, make_parser, read_config, run_for_json
from random_checkpoint import write_checkpoint
from server import Server
from speed_http import complete

FIRST_PROMPT = 16
ANSWER_TOKENS = 64
SETTLE_SECONDS = 0.1
IDLE_SECONDS = 1


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_bytes: int
    idle_share: float  # of one core


def peak_resident_bytes(server: Server) -> int:
    status = Path(f"/proc/{server.process.pid}/status").read_text(encoding="utf-8")
    [kibibytes] = re.findall(r"^VmHWM:\s*(\d+) kB", status, re.MULTILINE)
    return int(kibibytes) * 1024


def seconds_on_a_core(server: Server) -> float:
    files = Path(f"/proc/{server.process.pid}/task").glob("*/schedstat")
    nanoseconds = [int(file.read_text(encoding="utf-8").split()[0]) for file in files]
    if not nanoseconds:
        raise BenchError("this kernel keeps no schedstat for a thread")
    return sum(nanoseconds) / 1e9


def idle_share(server: Server) -> float:
    time.sleep(SETTLE_SECONDS)
    before = seconds_on_a_core(server)
    time.sleep(IDLE_SECONDS)
    return (seconds_on_a_core(server) - before) / IDLE_SECONDS


def answer(server: Server, prompt: int, tokens: int) -> float:
    """Returns when the first token came."""
    [stream] = asyncio.run(complete(server, server.request(prompt, tokens)))
    return stream.token_times()[0]


def run_once(options: argparse.Namespace, model: Path, flags: list[str]) -> Run:
    began = time.perf_counter()
    with Server(options.nybble, model, flags) as server:
        seconds = answer(server, FIRST_PROMPT, 1) - began
        answer(server, options.prompt, ANSWER_TOKENS)
        return Run(seconds, peak_resident_bytes(server), idle_share(server))


def write_model(options: argparse.Namespace, scratch: Path) -> Path:
    config = read_config(options.shape)
    config["num_hidden_layers"] = options.layers or config["num_hidden_layers"]
    (scratch / "config.json").write_text(json.dumps(config), encoding="utf-8")
    if options.dummy:
        return scratch
    write_checkpoint(scratch, scratch / "stored")
    return scratch / "stored"


def report(options: argparse.Namespace, model: Path) -> None:
    flags = ["--device", "cpu", "--threads", str(options.threads)]
    flags += ["--load-format", "dummy"] if options.dummy else []
    plan = run_for_json(options.nybble, "inspect", model, *flags, "--json")["plan"]
    tokens = FIRST_PROMPT + options.prompt + ANSWER_TOKENS
    cache = tokens * plan["bytes_per_token"] + plan["bytes_per_sequence"]
    runs = [run_once(options, model, flags) for _ in range(options.repeats)]
    peak, seconds = max(run.peak_bytes for run in runs), [run.seconds for run in runs]
    print(
        f"To the first token: {statistics.median(seconds):.2f} s "
        f"({min(seconds):.2f} to {max(seconds):.2f})"
    )
    for name, size in {
        "Peak memory": peak,
        "Weights": plan["weight_bytes"],
        "Cache in use": cache,
        "The rest": peak - plan["weight_bytes"] - cache,
    }.items():
        print(f"{name}: {size / 1e6:.0f} MB")
    print(f"Idle: {max(run.idle_share for run in runs):.3%} of one core")


def main() -> None:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("shape", type=Path, help="a folder with a config.json, such as those in bench/shapes")
    add("--nybble", type=Path, default=BUILD / "nybble", help="our program")
    add("--layers", type=count, help="cut the shape to so many")
    add("--dummy", action="store_true", help="make the weights at the start, and store none")
    add("--threads", type=count, default=2, help="(default: 2)")
    add("--prompt", type=count, default=2048, help="tokens of the longer one (default: 2048)")
    add("--repeats", type=count, default=3, help="(default: 3)")
    options = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="nybble-") as scratch:
            report(options, write_model(options, Path(scratch)))
    except KeyError as error:
        sys.exit(f"error: the field {error} is missing from config.json")
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
