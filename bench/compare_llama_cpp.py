"""Compare nybble's speed with the Q4_0 of llama.cpp or ik_llama.cpp, with random weights.

    pip install -r bench/requirements.txt
    python bench/compare_llama_cpp.py PATH/TO/llama-bench bench/shapes/dense-0.6b --threads 2
    python bench/compare_llama_cpp.py PATH/TO/llama-bench bench/shapes/moe-30b-a3b --device cuda

The two programs take turns, so that both meet the same neighbours and the same clock speed.
On a CPU, both have all matrices but the routers in 4 bits. llama.cpp runs with flash attention on
and off, ik_llama.cpp with its repacking on and off, and the faster counts. Build them natively:
some packaged builds have no vector code. On a GPU llama.cpp has all layers there, flash attention,
a micro-batch of 2,048 and GGML_CUDA_GRAPH_OPT=1. Its model is written to TMPDIR, and then deleted.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import BUILD, BenchError, Config, count, make_parser, run_for_json, run_for_text
from gguf_shapes import read_shape, write_gguf

BATCH_CONTEXT = 128
ROUTERS = ["*.mlp.gate", "*.shared_expert_gate"]


@dataclass(frozen=True)
class Device:
    peer_flags: str
    repeats: int  # of a row in one turn
    defaults: dict[str, Any]  # of our own flags


DEVICES = {
    "cpu": Device(
        peer_flags="-ngl 0 --flash-attn 0,1",
        repeats=1,
        defaults={"threads": 2, "rounds": 3, "context": [16, 1024], "prefill": [512]},
    ),
    # A GPU has no neighbours, and a load takes longer than a run: so one turn, of several runs.
    "cuda": Device(
        peer_flags="-ngl 999 --flash-attn 1 --batch-size 2048 --ubatch-size 2048",
        repeats=3,
        defaults={"threads": 8, "rounds": 1, "context": [1024], "prefill": [8192]},
    ),
}


@dataclass(frozen=True)
class Work:
    """One row of the table: decode after `context` tokens, or a prefill if that is None."""

    tokens: int
    context: int | None = None
    streams: int = 1

    def __str__(self) -> str:
        if self.context is None:
            return f"Prefill of {self.tokens}"
        streams = f", {self.streams} streams" if self.streams > 1 else ""
        return f"Decode after {self.context}{streams}"


def overrides(options: argparse.Namespace) -> Config:
    changes: Config = {"num_hidden_layers": options.layers} if options.layers else {}
    if options.device == "cpu":
        method = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        changes["quantization_config"] = method | {"ignore": ROUTERS}
    return changes


def is_ik_llama_cpp(program: str) -> bool:
    usage = subprocess.run([program, "--help"], capture_output=True, text=True, check=False)
    return "--run-time-repack" in usage.stdout


def time_nybble(options: argparse.Namespace, work: Work) -> float:
    flags = f"--load-format dummy --device {options.device} --threads {options.threads} --json"
    flags += f" --repeats {DEVICES[options.device].repeats}"
    if work.context is None:
        flags += f" --concurrency none --prefill {work.tokens}"
    else:
        flags += f" --concurrency {work.streams} --context {work.context}"
        flags += f" --decode-tokens {work.tokens} --prefill none"
    changes = ["--hf-overrides", json.dumps(overrides(options))]
    report = run_for_json(options.nybble, "bench", options.shape, *flags.split(), *changes)
    [result] = report["prefill" if work.context is None else "decode"]
    if "skipped" in result:
        raise BenchError(f"{work}: nybble skipped it: {result['skipped']}")
    return float(result["tokens_per_second"])


def time_llama_cpp(options: argparse.Namespace, model: Path, work: Work) -> float:
    device = DEVICES[options.device]
    flags = f"--threads {options.threads} {device.peer_flags}"
    flags += f" --repetitions {device.repeats} --output json"
    if work.context is None:
        flags += f" --n-prompt {work.tokens} --n-gen 0"
    else:
        flags += f" --n-prompt 0 --n-gen {work.tokens} --n-depth {work.context}"
    results = run_for_json(options.llama_bench, "--model", model, *flags.split())
    if options.device == "cuda" and not all(result["gpu_info"] for result in results):
        raise BenchError(f"{options.llama_bench} found no GPU: build it with -DGGML_CUDA=ON")
    return max(float(result["avg_ts"]) for result in results)


def time_ik_llama_cpp(options: argparse.Namespace, model: Path, work: Work) -> float:
    flags = f"--threads {options.threads} -ngl 0 --repetitions 1 --output json --n-gen 0"
    if work.context is None:
        flags += f" --n-prompt {work.tokens}"
    else:
        flags += f" --n-prompt 0 -gp {work.context},{work.tokens}"
    command = [options.llama_bench, "--model", model, *flags.split()]
    return max(float(run_for_json(*command, "-rtr", repack)[0]["avg_ts"]) for repack in (0, 1))


def time_batch(options: argparse.Namespace, model: Path, work: Work) -> float:
    """By the llama-batched-bench beside llama-bench. Its table's eighth column has the decode."""
    program = Path(options.llama_bench).with_name("llama-batched-bench")
    flags = f"--threads {options.threads} -ngl {0 if options.device == 'cpu' else 999}"
    flags += f" -npp {BATCH_CONTEXT} -ntg {work.tokens} -npl {work.streams}"
    flags += f" -c {work.streams * (BATCH_CONTEXT + work.tokens)}"
    rates = []
    for setting in ["", "-rtr"] if options.is_ik else ["-fa on", "-fa off"]:
        command = [program, "--model", model, *flags.split(), *setting.split()]
        lines = run_for_text(*command, with_errors=True).splitlines()
        rows = [line.split("|") for line in lines if line.startswith("|")]
        if len(rows) < 3:
            raise BenchError(f"{program} printed no result")
        rates.append(float(rows[-1][8]))
    return max(rates)


def time_peer(options: argparse.Namespace, model: Path, work: Work) -> float:
    if work.streams > 1:
        return time_batch(options, model, work)
    return (time_ik_llama_cpp if options.is_ik else time_llama_cpp)(options, model, work)


def compare(options: argparse.Namespace, model: Path, work: Work) -> str:
    ours, theirs = [], []
    for _ in range(options.rounds):
        ours.append(time_nybble(options, work))
        theirs.append(time_peer(options, model, work))
    ratios = [mine / peer for mine, peer in zip(ours, theirs, strict=True)]
    return (
        f"| {work} | {statistics.median(ours):.1f} | {statistics.median(theirs):.1f} "
        f"| {statistics.median(ratios):.2f} | {min(ratios):.2f} to {max(ratios):.2f} |"
    )


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("llama_bench", help="the peer's llama-bench program")
    add("shape", type=Path, help="a folder with a config.json, such as those in bench/shapes")
    add("--nybble", default=BUILD / "nybble", help="our program")
    add("--device", choices=DEVICES, default="cpu", help="for both (default: cpu)")
    add("--threads", type=count, help="for both (default: 2; with cuda, 8)")
    add("--rounds", type=count, help="turns for each row (default: 3; with cuda, 1 of 3 runs)")
    add("--context", type=count, nargs="+", help="(default: 16 1024; with cuda, 1024)")
    add("--decode-tokens", type=count, default=128, help="(default: 128)")
    add("--prefill", type=count, nargs="+", help="(default: 512; with cuda, 8192)")
    add("--streams", type=count, help=f"also decode so many at once, after {BATCH_CONTEXT} tokens")
    add("--layers", type=count, help="cut the shape to so many")
    parser.set_defaults(**DEVICES[parser.parse_args().device].defaults)
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ.setdefault("GGML_CUDA_GRAPH_OPT", "1")  # llama.cpp's fastest decode on a GPU
    works = [Work(options.decode_tokens, context) for context in options.context]
    if options.streams:
        works.append(Work(options.decode_tokens, BATCH_CONTEXT, options.streams))
    works += [Work(tokens) for tokens in options.prefill]
    try:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "q4_0.gguf"
            write_gguf(read_shape(options.shape) | overrides(options), model)
            options.is_ik = options.device == "cpu" and is_ik_llama_cpp(options.llama_bench)
            peer = "ik_llama.cpp" if options.is_ik else "llama.cpp"
            print(f"| Work | nybble, tok/s | {peer} Q4_0, tok/s | Median ratio | Range |")
            print("|---|---|---|---|---|", flush=True)
            for work in works:
                print(compare(options, model, work), flush=True)
    except KeyError as error:
        sys.exit(f"error: the field {error} is missing from config.json or from a report")
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
