"""Run every case of `nybble check --quick` under compute-sanitizer, several at a time.

    python bench/sanitize.py race.json
    python bench/sanitize.py race.json --seconds 600      # stop then; the same command goes on
    python bench/sanitize.py memory.json --tool memcheck

The whole check runs first without the tool, which must pass, and names the cases. The record keeps
those and what has been clean, for one build. A job that outlasted a run comes back in parts.
The status is 0 once all of it has been clean.
"""

import argparse
import hashlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from common import BUILD, BenchError, count, make_parser, run_for_text

CASES_A_JOB = 4  # they share the tool's start
# A context of thousands takes so long that its launches are dealt to several jobs. The last job
# takes all that are left, so these two decide only how even the jobs are.
POSITIONS_A_JOB = 400
LAUNCHES_A_JOB = 6

PASSED_CASE = re.compile(r"^ok +\S+ +(.+?) +\S+ +\S+ +\S+$", re.MULTILINE)
LONG_CONTEXT = re.compile(r" (\d+,\d{3})$")
TOOL_LINE = re.compile(r"========= (.*)")
BANNER = "COMPUTE-SANITIZER"
# Anything else that the tool says counts against a job, even a warning.
CLEAN_SUMMARIES = {
    "racecheck": "RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)",
    "memcheck": "ERROR SUMMARY: 0 errors",
}


@dataclass(frozen=True)
class Job:
    """One process: some whole cases, or some of the launches of one."""

    cases: tuple[str, ...]
    first_launch: int = 0
    launches: int = 0  # 0 is all the rest

    @property
    def is_part(self) -> bool:
        return self.first_launch > 0 or self.launches > 0

    def __str__(self) -> str:
        last = self.first_launch + self.launches - 1 if self.launches else "the last"
        part = f" (launches {self.first_launch} to {last})" if self.is_part else ""
        return "|".join(self.cases) + part


def deal_launches(case: str, first: int, last: int) -> list[Job]:
    """Even jobs from launch `first` up to `last`, and one for all the rest."""
    even = [Job((case,), i, LAUNCHES_A_JOB) for i in range(first, last, LAUNCHES_A_JOB)]
    return [*even, Job((case,), last)]


def divide(job: Job) -> list[Job]:
    """Smaller jobs that do the same work; none for one launch, or for one short case."""
    if len(job.cases) > 1:
        return [Job((case,)) for case in job.cases]
    if job.launches > 1:
        half = job.launches // 2
        return [
            Job(job.cases, job.first_launch, half),
            Job(job.cases, job.first_launch + half, job.launches - half),
        ]
    if job.is_part and job.launches == 0:
        return deal_launches(job.cases[0], job.first_launch, 2 * job.first_launch)
    return []


def plan_jobs(cases: list[str]) -> list[Job]:
    """The short ones come first, as they try the most kernels in the least time."""
    short = [case for case in cases if not LONG_CONTEXT.search(case)]
    jobs = [Job(tuple(short[i : i + CASES_A_JOB])) for i in range(0, len(short), CASES_A_JOB)]
    for case in cases:
        if context := LONG_CONTEXT.search(case):
            last = int(context[1].replace(",", "")) // POSITIONS_A_JOB * LAUNCHES_A_JOB
            jobs += deal_launches(case, 0, last)
    return jobs


class Record:
    """One build's cases, the seconds of each job that was clean, and those that outlasted a run."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.path: Path = options.record
        build = hashlib.sha256(options.nybble.read_bytes()).hexdigest()
        self.subject = {"build": build, "--tool": options.tool, "--only": options.only}
        self.cases: list[str] = []
        self.clean: dict[str, float] = {}
        self.stopped: set[str] = set()
        if self.path.exists():
            self.read()
        self.save()  # a path that cannot be written fails before any work

    def read(self) -> None:
        try:
            saved = json.loads(self.path.read_text(encoding="utf-8"))
            for name, value in self.subject.items():
                if saved["subject"][name] != value:
                    raise BenchError(f"{self.path} is for another {name}: name a new file")
            self.cases, self.clean = list(saved["cases"]), dict(saved["clean"])
            self.stopped = set(saved.get("stopped", []))
        except (KeyError, TypeError, ValueError) as error:
            raise BenchError(f"{self.path} is not a record that this script wrote") from error

    def save(self) -> None:
        saved = {
            "subject": self.subject,
            "cases": self.cases,
            "clean": self.clean,
            "stopped": sorted(self.stopped),
        }
        draft = self.path.with_name(f"{self.path.name}.{os.getpid()}")
        draft.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
        draft.replace(self.path)

    def left_of(self, job: Job) -> list[Job]:
        if str(job) in self.clean:
            return []
        if str(job) in self.stopped and (parts := divide(job)):
            return [left for part in parts for left in self.left_of(part)]
        return [job]

    def jobs_left(self) -> list[Job]:
        return [left for job in plan_jobs(self.cases) for left in self.left_of(job)]


def list_cases(options: argparse.Namespace) -> list[str]:
    only = [options.only] if options.only else []
    report = run_for_text(options.nybble, "check", *only, "--device", "cuda")
    cases = list(dict.fromkeys(PASSED_CASE.findall(report)))
    if not cases:
        raise BenchError(f"{options.nybble} named no case:\n{report}")
    print(f"Without the tool: {report.splitlines()[-1]}", flush=True)
    return cases


def make_command(job: Job, threads: int, options: argparse.Namespace) -> list[str]:
    # Each process takes a port, and the tool tries only ten by default.
    tool = [options.sanitizer, "--tool", options.tool, "--max-connections", 10 + options.jobs]
    if options.tool == "racecheck":
        tool += ["--racecheck-num-workers", threads]
    if job.is_part:
        tool += ["--launch-skip", job.first_launch, "--launch-count", job.launches]
        # Or a slow step would outlast nybble's deadline. Other cases must not block, as some of
        # their kernels wait for the host.
        tool += ["--force-blocking-launches"]
    check = ["check", "|".join(job.cases), "--quick", "--device", "cuda", "--threads", threads]
    return [str(word) for word in [*tool, options.nybble, *check]]


def judge(job: Job, tool: str, status: int | None, output: str) -> str:
    """`status` is None for a job that was cut short."""
    said = set(TOOL_LINE.findall(output)) - {BANNER}
    if said - {CLEAN_SUMMARIES[tool]}:
        return "FAIL"
    if status is None:
        return "stopped"
    ran_all = set(job.cases) <= set(PASSED_CASE.findall(output))
    return "clean" if status == 0 and said and ran_all else "FAIL"


class Run:
    """A job's processes, in a group of their own so that they can be ended together."""

    def __init__(self, job: Job, waited: bool, threads: int, options: argparse.Namespace) -> None:
        self.job = job
        self.waited = waited  # for another job to end
        self.tool: str = options.tool
        self.began = time.monotonic()
        self.output = tempfile.TemporaryFile()  # noqa: SIM115
        self.process = subprocess.Popen(
            make_command(job, threads, options),
            stdin=subprocess.DEVNULL,
            stdout=self.output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )

    def finish(self, record: Record) -> bool:
        """Ends it if it still runs. Returns False if it showed a fault."""
        seconds = time.monotonic() - self.began
        status = self.process.poll()
        if status is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
        with self.output:
            self.output.seek(0)
            output = self.output.read().decode(errors="replace")
        verdict = judge(self.job, self.tool, status, output)
        if verdict == "clean":
            record.clean[str(self.job)] = round(seconds, 1)
        elif verdict == "stopped" and not self.waited:
            # One that waited may only have been late, and dividing those need never end.
            record.stopped.add(str(self.job))
        record.save()
        print(f"{verdict:<7} {seconds:5.0f} s  {self.job}", flush=True)
        if verdict == "FAIL":
            print(f"{output}Its status was {self.process.returncode}.", flush=True)
        return verdict != "FAIL"


def run_jobs(record: Record, deadline: float, options: argparse.Namespace) -> int:
    """Returns how many failed."""
    waiting = record.jobs_left()
    first = waiting[: options.jobs]
    # Racecheck gains from every thread, so a few long jobs at the end get all the cores.
    threads = max(len(os.sched_getaffinity(0)) // max(len(first), 1), 1)
    runs: list[Run] = []
    failures = 0
    try:
        while (waiting or runs) and time.monotonic() < deadline:
            if waiting and len(runs) < options.jobs:
                job = waiting.pop(0)
                runs.append(Run(job, job not in first, threads, options))
            elif ended := next((run for run in runs if run.process.poll() is not None), None):
                runs.remove(ended)
                failures += not ended.finish(record)
            else:
                time.sleep(0.05)
    finally:
        failures += sum(not run.finish(record) for run in runs)
    return failures


def sanitize(options: argparse.Namespace) -> bool:
    deadline = time.monotonic() + (options.seconds or float("inf"))
    run_for_text(options.sanitizer, "--version")
    record = Record(options)
    if not record.cases:
        record.cases = list_cases(options)
        record.save()
    failures = run_jobs(record, deadline, options)
    left = record.jobs_left()
    clean = set(record.cases).difference(*(job.cases for job in left))
    print(
        f"{len(clean)} of {len(record.cases)} cases are clean under {options.tool}; "
        f"{failures} jobs failed, and {len(left) - failures} are left"
    )
    return not left


def main(arguments: list[str]) -> int:
    parser = make_parser(__doc__)
    jobs = max(len(os.sched_getaffinity(0)) // 2, 1)
    add = parser.add_argument
    add("record", type=Path, help="a file that keeps the progress")
    add("--tool", choices=CLEAN_SUMMARIES, default="racecheck", help="default: racecheck")
    add("--only", default="", metavar="NAMES", help="cases, as `nybble check` takes them")
    add("--jobs", type=count, default=jobs, metavar="N", help="at once (default: half the cores)")
    add("--seconds", type=count, metavar="N", help="stop the jobs this long after the start")
    add("--nybble", type=Path, default=BUILD / "nybble", metavar="PATH", help="our program")
    add("--sanitizer", default="compute-sanitizer", metavar="PATH", help="if not on the PATH")
    options = parser.parse_args(arguments)
    options.nybble = options.nybble.absolute()  # a bare name is this folder's, not the PATH's
    try:
        return 0 if sanitize(options) else 1
    except (BenchError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main(sys.argv[1:]))
