"""Time our MoE layer and dense linear beside PyTorch's BF16, and humming-kernels if it runs.

    cmake --build build --target time_ops
    python bench/compare_pytorch.py --json ops.json
    python bench/compare_pytorch.py --load ops.json --chart ops.svg

MoE layer: ours is the whole op, with its norm, router, routing, both FP4 products, the
activation and the weighted sum. The peers run only the two grouped products and the activation, on
rows that are already gathered and sorted by a uniformly random routing.

Dense linear: the product alone on every side, at the size of a layer's queries, keys and values.

Every side takes turns on sets of weights, of which even one token reads 256 MiB. The peers run from
CUDA graphs. So do we up to 256 tokens; more are prompt rows, which are launched one by one.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from chart import Panel, draw_chart
from common import BUILD, SHAPES, BenchError, count, make_parser, read_config, run_for_json

TITLES = {"moe": "MoE layer, µs", "linear": "Dense linear, µs"}
TOKENS = [1, 8, 32, 128, 512, 2048, 8192]

Report = dict[str, Any]  # "device", "shape", "timings" and "notes"


def kill_group(process: subprocess.Popen[str]) -> None:
    """With the compilers that it may have started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def ask_peers(peers: subprocess.Popen[str], task: Report, seconds: int) -> list[Report]:
    """All the timings and notes that they gave before they ended, for whatever reason."""
    try:
        output, errors = peers.communicate(json.dumps(task) + "\n", seconds)
        last_words = "".join(errors.strip().splitlines()[-1:])
        trouble = f"ended with status {peers.returncode}. {last_words}" if peers.returncode else ""
    except subprocess.TimeoutExpired:
        kill_group(peers)
        output, _ = peers.communicate()
        trouble = f"were stopped after {seconds} s: see --peer-seconds"
    ours = ('{"side"', '{"note"')  # a library may print too
    lines = [json.loads(line) for line in output.splitlines() if line.startswith(ours)]
    return lines + ([{"note": f"The peers {trouble}".strip()}] if trouble else [])


def our_side(options: argparse.Namespace) -> tuple[str, list[str]]:
    """Its name, and the flags of time_ops."""
    name, flags = f"nybble {options.format.upper()}", []
    if options.format == "mxfp4":
        flags.append("--mxfp4")
    if options.prefill_activations != 16:
        name += f", prefill in {options.prefill_activations} bits"
        flags.append(f"--prefill-{options.prefill_activations}")
    return name, flags


def measure(options: argparse.Namespace) -> Report:
    config, tokens = read_config(options.shape), sorted(set(options.tokens))
    if not options.time_ops.is_file():
        raise BenchError(f"{options.time_ops} is missing: cmake --build build --target time_ops")
    side, flags = our_side(options)
    # The peers import torch while we are timed, and leave the GPU alone until they get their task.
    with subprocess.Popen(
        [sys.executable, Path(__file__).with_name("time_peers.py")],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
        process_group=0,
    ) as peers:
        try:
            ours = run_for_json(
                options.time_ops, *flags, options.shape / "config.json", options.device, *tokens
            )
            task = {"config": config, "tokens": tokens, "device": options.device}
            theirs = ask_peers(peers, task, options.peer_seconds)
        finally:
            kill_group(peers)
    return {
        "device": ours["device"],
        "shape": options.shape.name,
        "timings": [{"side": side, **timing} for timing in ours["timings"]]
        + [line for line in theirs if "side" in line],
        "notes": list(dict.fromkeys(line["note"] for line in theirs if "note" in line)),
    }


def make_panels(report: Report) -> dict[str, Panel]:
    panels: dict[str, Panel] = {}
    for timing in report["timings"]:
        points = panels.setdefault(TITLES[timing["op"]], {}).setdefault(timing["side"], [])
        points.append((timing["tokens"], timing["microseconds"]))
    return panels


def print_tables(report: Report) -> None:
    print(f"{report['shape']} on {report['device']}")
    for title, panel in make_panels(report).items():
        sizes = [tokens for tokens, _ in next(iter(panel.values()))]  # ours come first
        print(f"\n| {title}, by tokens | {' | '.join(f'{size:,}' for size in sizes)} |")
        print("|---" * (1 + len(sizes)) + "|")
        for side, points in panel.items():
            cells = {tokens: f"{microseconds:,.1f}" for tokens, microseconds in points}
            print(f"| {side} | {' | '.join(cells.get(size, '') for size in sizes)} |")
    print("", *report["notes"], sep="\n")


def parse_options() -> argparse.Namespace:
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--shape", type=Path, default=SHAPES / "moe-30b-a3b", help="(default: moe-30b-a3b)")
    add("--time-ops", type=Path, default=BUILD / "time_ops", metavar="PATH", help="our program")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="(default: cuda)")
    add("--format", choices=["nvfp4", "mxfp4"], default="nvfp4", help="ours (default: nvfp4)")
    add("--prefill-activations", type=int, choices=[16, 8, 4], default=16, help="(default: 16)")
    add("--tokens", type=count, nargs="+", default=TOKENS, help=f"(default: {TOKENS})")
    add("--peer-seconds", type=count, default=30, help="for both, compiling too (default: 30)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--load", type=Path, metavar="FILE", help="show an earlier --json, and time nothing")
    add("--chart", type=Path, metavar="FILE.svg", help="draw the results")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    try:
        report = json.loads(options.load.read_bytes()) if options.load else measure(options)
        print_tables(report)
        if options.json:
            options.json.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
        if options.chart:
            chart = draw_chart(make_panels(report), "tokens", report["device"])
            options.chart.write_text(chart, encoding="utf-8")
    except KeyError as error:
        sys.exit(f"error: the field {error} is missing from config.json or from a report")
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
