"""Rerun the table of speeds on this machine's GPU, and judge each row.

    python bench/speed_table.py --json before.json
    python bench/speed_table.py --only 'moe-*,http-1' --baseline before.json

The rows and their targets are in speed_rows.py. Speeds have targets on an H200 and an H100 only.
The status is 1 if a row fails, misses its target, or loses over 3% against the baseline.
It needs numpy and nvidia-smi.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from card import Card, find_card
from common import BUILD, SHAPES, BenchError, count, make_parser
from speed_agents import measure_agents
from speed_engine import measure_engine
from speed_http import measure_server, measure_start
from speed_image import measure_image
from speed_result import Result, Setup
from speed_rows import TABLE, Agents, Decode, Group, Prefill, Row, Screenshot, Start

TOLERATED_LOSS = 0.03
COLUMNS = "{:<20} {:<32} {:>8} {:<7} {:>8}  {:<11} {}"

Figures = dict[str, float | None]  # by the row's name


@dataclass(frozen=True)
class Line:
    """A row as it is printed and saved."""

    name: str
    shape: str
    work: str
    figure: float | None
    unit: str
    target: float | None
    verdict: str  # in capitals if it is bad news
    notes: list[str]

    def __str__(self) -> str:
        figure, target = spell(self.figure), spell(self.target)
        cells = (self.name, self.work, figure, self.unit, target, self.verdict)
        return COLUMNS.format(*cells, "; ".join(self.notes)).rstrip()


def spell(number: float | None) -> str:
    if number is None:
        return "-"
    return f"{number:,.0f}" if number >= 100 else f"{number:.2f}"


def select(table: list[Group], patterns: list[str]) -> list[Group]:
    """The rows that match, and those that their targets are shares of."""
    rows = [row for group in table for row in group.rows]
    names: set[str | None] = set()
    for pattern in patterns:
        matches = [row for row in rows if fnmatchcase(row.name, pattern)]
        if not matches:
            raise BenchError(f"{pattern!r} is none of {', '.join(row.name for row in rows)}")
        names.update(row.name for row in matches)
    for row in reversed(rows):
        if row.name in names:
            names.add(row.share_of)
    groups = [replace(g, rows=[row for row in g.rows if row.name in names]) for g in table]
    return [group for group in groups if group.rows]


def measure(group: Group, card: Card, options: argparse.Namespace) -> Iterator[Result]:
    """A result for each row, whatever happens."""
    works = [row.work for row in group.rows]
    if card.mebibytes < group.shape.gibibytes * 1024:
        reason = f"{group.shape.name} needs a card of {group.shape.gibibytes} GiB"
        yield from (Result.skip(reason) for _ in works)
        return
    setup = Setup(
        nybble=options.nybble,
        shape=options.shapes / group.shape.name,
        flags=("--device", "cuda", *group.flags),
        repeats=1 if group.once else options.repeats,
        card=card,
        scratch=options.scratch,
    )
    if isinstance(works[0], Decode | Prefill):
        results = measure_engine(setup, works)
    elif isinstance(works[0], Agents):
        results = measure_agents(setup, works)
    elif isinstance(works[0], Start):
        results = measure_start(setup, works)
    elif isinstance(works[0], Screenshot):
        results = measure_image(setup, works)
    else:
        results = measure_server(setup, works)
    try:
        for result in results:
            works = works[1:]
            yield result
    except (BenchError, OSError) as error:
        yield from (Result.failure(str(error)) for _ in works)


def find_target(row: Row, card: Card, figures: Figures) -> float | None:
    if row.target is None or not (row.work.on_any_card or card.is_a("H200") or card.is_a("H100")):
        return None
    if row.share_of:
        whole = figures[row.share_of]
        return None if whole is None else row.target * whole
    return row.target * (row.work.on_h100 if card.is_a("H100") else 1)


def judge(row: Row, result: Result, target: float | None, before: float | None) -> str:
    if result.figure is None:
        return "FAILED" if result.failed else "skipped"
    sign = -1 if row.work.less_is_better else 1
    faults = []
    if target is not None and sign * (result.figure - target) < 0:
        faults.append("MISS")
    if before and row.work.is_steady and sign * (result.figure / before - 1) < -TOLERATED_LOSS:
        faults.append("LOSS")
    return ", ".join(faults) or ("-" if target is None else "ok")


def run_table(
    table: list[Group], card: Card, baseline: Figures, options: argparse.Namespace
) -> Iterator[Line]:
    figures: Figures = {}
    for group in table:
        for row, result in zip(group.rows, measure(group, card, options), strict=True):
            figure = figures[row.name] = result.figure
            target, before = find_target(row, card, figures), baseline.get(row.name)
            notes = []
            if figure is not None and before:
                notes.append(f"{figure / before - 1:+.1%} from {spell(before)}")
            if figure is not None and row.share_of and (whole := figures[row.share_of]):
                notes.append(f"{figure / whole:.1%} of {row.share_of}")
            yield Line(
                name=row.name,
                shape=group.shape.name,
                work=str(row.work),
                figure=figure,
                unit=row.work.unit,
                target=target,
                verdict=judge(row, result, target, before),
                notes=notes + result.notes,
            )


def read_baseline(path: Path, card: Card) -> Figures:
    try:
        saved = json.loads(path.read_text(encoding="utf-8"))
        if saved["card"] != card.name:
            raise BenchError(f"{path} is from the {saved['card']}, and this is the {card.name}")
        return {row["name"]: row["figure"] for row in saved["rows"]}
    except (KeyError, TypeError, ValueError) as error:
        raise BenchError(f"{path} is not a file that --json wrote") from error


def report(table: list[Group], options: argparse.Namespace) -> bool:
    """Returns whether all is well."""
    began = time.monotonic()
    card = find_card()
    baseline = read_baseline(options.baseline, card) if options.baseline else {}
    print(f"{card.name}, {card.mebibytes:,} MiB")
    print(COLUMNS.format("row", "work", "figure", "", "target", "verdict", "notes"), flush=True)
    lines = []
    for line in run_table(table, card, baseline, options):
        print(line, flush=True)
        lines.append(line)
        if options.json:  # after each row, so that a run that is cut short leaves what it has
            saved = {"card": card.name, "rows": [asdict(line) for line in lines]}
            options.json.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
    bad = [line.name for line in lines if line.verdict.isupper()]
    print(f"{time.monotonic() - began:.0f} s; not well: {', '.join(bad) or 'none'}", flush=True)
    return not bad


def main(arguments: list[str], table: list[Group]) -> int:
    parser = make_parser(__doc__)
    names = ", ".join(row.name for group in table for row in group.rows)
    add = parser.add_argument
    add("--nybble", type=Path, default=BUILD / "nybble", metavar="PATH", help="our program")
    add("--only", default="*", metavar="NAMES", help=f"with commas and wildcards, of: {names}")
    add("--repeats", type=count, default=3, metavar="N", help="of the short rows (default: 3)")
    add("--json", type=Path, metavar="FILE", help="save the results")
    add("--baseline", type=Path, metavar="FILE", help="an earlier --json of the same card")
    add("--shapes", type=Path, default=SHAPES, metavar="DIR", help="in place of bench/shapes")
    add("--scratch", type=Path, metavar="DIR", help="where the start row puts 18 GB for a while")
    options = parser.parse_args(arguments)
    try:
        return 0 if report(select(table, options.only.split(",")), options) else 1
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    # So that the server stops and the scratch files go, as after Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:], TABLE))
