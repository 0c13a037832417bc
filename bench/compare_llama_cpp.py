"""Compare nybble's speed with the Q4_0 of llama.cpp or ik_llama.cpp, with random weights.

    pip install -r bench/requirements.txt
    python bench/compare_llama_cpp.py PATH/TO/llama-bench bench/shapes/dense-0.6b --threads 2
    python bench/compare_llama_cpp.py ONE/llama-bench OTHER/llama-bench bench/shapes/dense-0.6b
    python bench/compare_llama_cpp.py PATH/TO/llama-bench bench/shapes/moe-30b-a3b --device cuda

The programs take turns, so that all meet the same neighbours and the same clock speed.
On a CPU, they have all matrices but the routers in 4 bits. llama.cpp runs with flash attention on
and off, ik_llama.cpp with its repacking on and off, and the faster counts. Build them natively:
some packaged builds have no vector code. On a GPU llama.cpp has all layers there, flash attention,
a micro-batch of 2,048 and GGML_CUDA_GRAPH_OPT=1. Its model is written to TMPDIR, and then deleted.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from common import BUILD, BenchError, Config, count, make_parser, run_for_json
from gguf_shapes import read_shape, write_gguf
from llama_cpp_peers import Peer, Rates, Work

BATCH_CONTEXT = 128
ROUTERS = ["*.mlp.gate", "*.shared_expert_gate"]

# A GPU has no neighbours, and a load takes longer than a run: so one turn, of several runs.
DEFAULTS: dict[str, dict[str, Any]] = {
    "cpu": {"threads": 2, "rounds": 3, "repeats": 1, "context": [16, 1024], "prefill": [512]},
    "cuda": {"threads": 8, "rounds": 1, "repeats": 3, "context": [1024], "prefill": [8192]},
}


def overrides(options: argparse.Namespace) -> Config:
    changes: Config = {"num_hidden_layers": options.layers} if options.layers else {}
    if options.device == "cpu":
        method = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        changes["quantization_config"] = method | {"ignore": ROUTERS}
    return changes


def time_nybble(options: argparse.Namespace, work: Work) -> Rates:
    flags = f"--load-format dummy --device {options.device} --threads {options.threads} --json"
    flags += f" --repeats {options.repeats}"
    flags += f" --prefill {work.prompt if work.times_prefill else 'none'}"
    if work.decode_tokens:
        flags += f" --concurrency {work.streams} --context {work.prompt}"
        flags += f" --decode-tokens {work.decode_tokens}"
    else:
        flags += " --concurrency none"
    changes = ["--hf-overrides", json.dumps(overrides(options))]
    report = run_for_json(options.nybble, "bench", options.shape, *flags.split(), *changes)
    rates = {"prefill": 0.0, "decode": 0.0}
    for part in rates:
        for result in report[part]:
            if "skipped" in result:
                raise BenchError(f"nybble skipped a {part} of {work.prompt}: {result['skipped']}")
            rates[part] = float(result["tokens_per_second"])
    return work.rates(**rates)


def print_row(cells: list[str]) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(options: argparse.Namespace, peers: list[Peer], work: Work) -> None:
    turns = [
        [time_nybble(options, work), *(peer.time(work) for peer in peers)]
        for _ in range(options.rounds)
    ]
    for name in turns[0][0]:
        ours, *others = zip(*([rates[name] for rates in turn] for turn in turns), strict=True)
        cells = [name, f"{statistics.median(ours):.1f}"]
        for theirs in others:
            ratios = [mine / peer for mine, peer in zip(ours, theirs, strict=True)]
            cells += [f"{statistics.median(theirs):.1f}", f"{statistics.median(ratios):.2f}"]
            cells.append(f"{min(ratios):.2f} to {max(ratios):.2f}")
        print_row(cells)


def list_works(options: argparse.Namespace) -> list[Work]:
    tokens = options.decode_tokens
    works = [Work(context, tokens) for context in options.context]
    if options.streams:
        works.append(Work(BATCH_CONTEXT, tokens, options.streams))
    works += [Work(prompt, times_prefill=True) for prompt in options.prefill]
    if options.long:
        works.append(Work(options.long, tokens, times_prefill=True))
    return works


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("llama_bench", nargs="+", help="each peer's llama-bench program")
    add("shape", type=Path, help="a folder with a config.json, such as those in bench/shapes")
    add("--nybble", default=BUILD / "nybble", help="our program")
    add("--device", choices=DEFAULTS, default="cpu", help="for all (default: cpu)")
    add("--threads", type=count, help="for all (default: 2; with cuda, 8)")
    add("--rounds", type=count, help="turns for each row (default: 3; with cuda, 1 of 3 runs)")
    add("--context", type=count, nargs="*", help="(default: 16 1024; with cuda, 1024)")
    add("--decode-tokens", type=count, default=128, help="(default: 128)")
    add("--prefill", type=count, nargs="*", help="(default: 512; with cuda, 8192)")
    add("--streams", type=count, help=f"also decode so many at once, after {BATCH_CONTEXT} tokens")
    add("--long", type=count, help="also read a prompt of so many tokens, and decode after it")
    add("--layers", type=count, help="cut the shape to so many")
    parser.set_defaults(**DEFAULTS[parser.parse_args().device])
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    os.environ.setdefault("GGML_CUDA_GRAPH_OPT", "1")  # llama.cpp's fastest decode on a GPU
    try:
        with tempfile.TemporaryDirectory() as folder:
            model = Path(folder) / "q4_0.gguf"
            write_gguf(read_shape(options.shape) | overrides(options), model)
            peers = [
                Peer(program, model, options.device == "cuda", options.threads, options.repeats)
                for program in options.llama_bench
            ]
            titles = ["Work", "nybble, tok/s"]
            for peer in peers:
                titles += [f"{peer.name} Q4_0, tok/s", "Median ratio", "Range"]
            print_row(titles)
            print("|---" * len(titles) + "|", flush=True)
            for work in list_works(options):
                compare(options, peers, work)
    except KeyError as error:
        sys.exit(f"error: the field {error} is missing from config.json or from a report")
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
