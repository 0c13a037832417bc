"""The speed table's rows that `nybble bench` measures."""

from collections.abc import Iterator
from typing import Any

from common import run_for_json
from speed_result import Result, Setup
from speed_rows import Decode, DecodeBandwidth, DraftStep, Prefill, PrefillRate, RankShare, Work

ROUTING_TOLERANCE = 0.1
# Assumed for PCIe 5 x16: a write's way from one card to another, and the rate of each direction.
PCIE_SECONDS = 2e-6
PCIE_BYTES_PER_SECOND = 50e9


def decode_result(work: Decode, case: dict[str, Any]) -> Result:
    rate, share = case["tokens_per_second"], 100 * case["bandwidth_share"]
    if isinstance(work, DecodeBandwidth):
        result = Result(share, [f"{rate:,.0f} tok/s"])
    elif isinstance(work, DraftStep):
        result = Result(1e3 * case["step_seconds"], [f"{case['drafts_per_step']:.1f} drafts"])
    else:
        result = Result(rate, [f"{share:.0f}% of read bandwidth"])
    if "experts_per_layer" in case:
        experts, uniform = case["experts_per_layer"], case["uniform_experts_per_layer"]
        result.notes.append(f"{experts:.1f} experts a layer, {uniform:.1f} if uniform")
        if abs(experts / uniform - 1) > ROUTING_TOLERANCE:
            return Result.failure(f"the routing is not uniform: {result.notes[-1]}")
    return result


def rank_result(report: dict[str, Any], case: dict[str, Any]) -> Result:
    """Of one row at 2 ranks. The step has run the exchanges' kernels, so only the bus is added.
    A value of a sum travels with a tag of its own size, and each rank sends half of the join."""
    sums, term, join = (
        report[key] for key in ("sums_per_step", "sum_bytes_per_row", "join_bytes_per_row")
    )
    bus = (sums + 1) * PCIE_SECONDS + (sums * 2 * term + join / 2) / PCIE_BYTES_PER_SECOND
    notes = [
        f"{1e3 * case['step_seconds']:.2f} ms a step",
        f"{sums} sums of {term / 1024:.0f} KiB and a join of {join / 1024:.0f} KiB",
        f"{1 / (case['step_seconds'] + bus):,.0f} tok/s predicted for 2 cards on PCIe 5",
    ]
    return Result(case["tokens_per_second"], notes)


def active_parameters(inspection: dict[str, Any]) -> float:
    shares = {"embeddings": 0.0, "output head": 0.0}
    shares["routed experts"] = inspection["experts_per_token"] / inspection["experts"]
    parts = inspection["parts"]
    return sum(int(part["parameters"]) * shares.get(part["part"], 1) for part in parts)


def rate_result(setup: Setup, work: PrefillRate, case: dict[str, Any]) -> Result:
    flags = ["--load-format", "dummy", "--device", "cpu", "--json"]
    active = active_parameters(run_for_json(setup.nybble, "inspect", setup.shape, *flags))
    attending = sum(layers.operations(work.tokens) for layers in work.attention) / work.tokens
    rate = case["tokens_per_second"]
    return Result(rate * (2 * active + attending) / 1e12, [f"{rate:,.0f} tok/s"])


def measure_engine(setup: Setup, works: list[Work]) -> Iterator[Result]:
    decodes = [work for work in works if isinstance(work, Decode)]
    prefills = [work for work in works if isinstance(work, Prefill)]
    flags = [*setup.flags, "--load-format", "dummy", "--json", "--repeats", setup.repeats]
    flags += ["--concurrency", ",".join(str(work.streams) for work in decodes) or "none"]
    flags += ["--prefill", ",".join(str(work.tokens) for work in prefills) or "none"]
    if decodes:
        [(context, tokens)] = {(work.context, work.tokens) for work in decodes}
        flags += ["--context", context, "--decode-tokens", tokens]
    report = run_for_json(setup.nybble, "bench", setup.shape, *flags)

    for work in works:
        case = report["decode" if isinstance(work, Decode) else "prefill"].pop(0)
        if "skipped" in case:
            yield Result.skip(case["skipped"])
        elif isinstance(work, RankShare):
            yield rank_result(report, case)
        elif isinstance(work, Decode):
            yield decode_result(work, case)
        elif isinstance(work, PrefillRate):
            yield rate_result(setup, work, case)
        else:
            yield Result(case["tokens_per_second"])
