"""The speed table's rows that one run of `nybble bench --agents` measures."""

from collections.abc import Iterator
from typing import Any

from common import run_for_json
from speed_result import Result, Setup
from speed_rows import Agents, RestoreRate, ShareError, TurnsRestored, Work

Report = dict[str, Any]


def turns_result(report: Report) -> Result:
    agents = report["agents"]
    notes = [
        f"{agents['restored_turns']} of {agents['turns']} turns",
        f"{agents['recomputed_tokens']:,} tokens recomputed",
        f"a pool of {report['pool_tokens']:,}",
    ]
    return Result(100 * agents["restored_turns"] / agents["turns"], notes)


def rate_result(report: Report) -> Result:
    restores = report["restores"]
    if "pinned_share" not in restores:
        return Result.failure("nothing was restored from RAM")
    rate, pinned = restores["bytes_per_second"] / 1e9, report["pinned_bytes_per_second"] / 1e9
    notes = [f"{restores['count']} restores at {rate:.1f} GB/s, of {pinned:.1f}"]
    return Result(100 * restores["pinned_share"], notes)


def share_result(report: Report) -> Result:
    prompt = report["long_prompt"]
    if not prompt["streamed_throughout"] or "prefill_share" not in prompt:
        wait = prompt["first_token_seconds"]
        return Result.failure(f"the streams did not last the {wait:.1f} s of the long prompt")
    share, setting = prompt["prefill_share"], prompt["prefill_share_setting"]
    notes = [
        f"{share:.3f}, set to {setting:g}",
        f"{prompt['prefill_share_of_wait']:.3f} of the {prompt['first_token_seconds']:.1f} s wait",
        f"the engine's longest gap is {1e3 * prompt['longest_gap_seconds']:.0f} ms",
    ]
    if report["agents"]["preemptions"]:
        notes.append("the pool was full, and requests were preempted")
    return Result(abs(share - setting), notes)


RESULTS = {TurnsRestored: turns_result, RestoreRate: rate_result, ShareError: share_result}


def measure_agents(setup: Setup, works: list[Work]) -> Iterator[Result]:
    rows = [work for work in works if isinstance(work, Agents)]
    [(count, context, long_prompt)] = {(row.count, row.context, row.long_prompt) for row in rows}
    flags = [*setup.flags, "--load-format", "dummy", "--json", "--agents", count]
    flags += ["--agent-context", context, "--long-prompt", long_prompt]
    report = run_for_json(setup.nybble, "bench", setup.shape, *flags)
    for row in rows:
        yield RESULTS[type(row)](report)
