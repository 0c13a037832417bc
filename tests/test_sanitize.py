"""bench/sanitize.py, with nybble on the CPU and a stand-in for compute-sanitizer."""

import json
import shlex
import time
from pathlib import Path

import pytest

import sanitize
from support.scripts import write_script

SHORT = "attention 2/1 heads of 64, rope"
LONG = "attention 1/1 heads of 64, rope 64, norms, to 2,500"
BANNER = "echo '========= COMPUTE-SANITIZER'"
CHECK = '"$@"'
CLEAN = "echo '========= RACECHECK SUMMARY: 0 hazards displayed (0 errors, 0 warnings)'"
WARNING = "echo '========= Warning: Race reported between Write access at attend_kernel+0x7d0'"
# It notes its flags and drops them. The lines of the tool then have the check as their arguments.
TOOL = """#!/bin/bash
[ "$1" = --version ] && exit
echo "${*@Q}" >>"$0.calls"
while [ "$2" != check ]; do shift; done
"""


@pytest.fixture
def record(tmp_path):
    return tmp_path / "record.json"


@pytest.fixture
def run(nybble, tmp_path, record):
    """run(tool's lines, *flags) gives the exit status, and the tool's command lines."""
    on_cpu = write_script(tmp_path / "on-cpu", f'#!/bin/sh\nexec "{nybble}" "$@" --device cpu\n')

    def run(lines, *flags):
        tool = write_script(tmp_path / "tool", TOOL + "\n".join(lines) + "\n")
        calls = tmp_path / "tool.calls"
        calls.write_text("")
        given = [record, "--nybble", on_cpu, "--sanitizer", tool, "--only", SHORT, *flags]
        status = sanitize.main([str(flag) for flag in given])
        return status, [shlex.split(line) for line in calls.read_text().splitlines()]

    return run


def value_of(flag, call):
    return call[call.index(flag) + 1]


def cases_of(calls):
    return sorted(case for call in calls for case in value_of("check", call).split("|"))


def test_every_case_runs_once_and_a_second_run_has_nothing_left(run, record, capsys):
    status, calls = run([BANNER, CHECK, CLEAN], "--jobs", 2)
    cases = json.loads(record.read_text())["cases"]
    assert status == 0
    assert len(cases) > sanitize.CASES_A_JOB and all(SHORT in case for case in cases)
    assert cases_of(calls) == sorted(cases)
    assert not any(
        "--launch-count" in call or "--force-blocking-launches" in call for call in calls
    )
    assert f"{len(cases)} of {len(cases)} cases are clean" in capsys.readouterr().out
    assert run([BANNER, CHECK, CLEAN]) == (0, [])


@pytest.mark.parametrize(
    ("stopped", "more_jobs"),
    [
        ([], 0),
        (["0 to 5", "0 to 2", "0 to 0", "1 to 2"], 3),
        (["36 to the last"], 6),
        (["36 to the last", "42 to 47", "72 to the last"], 6 + 1 + 12),
    ],
)
def test_the_jobs_of_a_long_case_leave_out_no_launch(run, record, stopped, more_jobs):
    _, planned = run([BANNER], "--only", LONG)
    saved = json.loads(record.read_text())
    saved["stopped"] = [f"{LONG} (launches {launches})" for launches in stopped]
    record.write_text(json.dumps(saved))

    status, calls = run([BANNER, CHECK, CLEAN], "--only", LONG, "--jobs", 1)
    assert status == 0 and len(calls) == len(planned) + more_jobs > 2
    assert set(cases_of(calls)) == {LONG}
    covered = 0
    for call in calls:
        assert int(value_of("--launch-skip", call)) == covered
        covered += int(value_of("--launch-count", call))
    assert value_of("--launch-count", calls[-1]) == "0"


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param([BANNER, CHECK, WARNING, CLEAN], id="a warning"),
        pytest.param([BANNER, CHECK, CLEAN.replace("0 hazards", "10 hazards")], id="hazards"),
        pytest.param([BANNER, CHECK], id="no summary"),
        pytest.param([BANNER, CHECK, CLEAN, "exit 3"], id="a bad status"),
        pytest.param([BANNER, f"{CHECK} | sed s/^ok/FAIL/", CLEAN], id="no case passes"),
    ],
)
def test_a_job_that_is_not_plainly_clean_fails_and_stays_to_do(run, record, capsys, lines):
    status, calls = run(lines)
    assert status == 1
    assert f"{len(calls)} jobs failed, and 0 are left" in capsys.readouterr().out
    assert json.loads(record.read_text())["clean"] == {}


def has_ended(process_id):
    try:
        return Path(f"/proc/{process_id}/stat").read_text().split()[2] == "Z"
    except OSError:
        return True


def test_the_time_limit_ends_a_job_with_its_children_and_divides_it(run, tmp_path, capsys):
    first_fails = f"mkdir {tmp_path}/once || {{ {CHECK}; {CLEAN}; exit; }}"
    _, calls = run([BANNER, first_fails], "--jobs", 1)
    capsys.readouterr()

    hangs = f"sleep 600 & echo $! >{tmp_path}/child; wait"
    assert run([BANNER, hangs], "--seconds", 3, "--jobs", 1) == (1, calls[:1])
    assert f"0 jobs failed, and {sanitize.CASES_A_JOB} are left" in capsys.readouterr().out
    while not has_ended((tmp_path / "child").read_text().strip()):
        time.sleep(0.05)

    status, parts = run([BANNER, CHECK, CLEAN], "--jobs", 1)
    assert status == 0
    assert sorted(value_of("check", part) for part in parts) == cases_of(calls[:1])
    assert not any("--force-blocking-launches" in part for part in parts)
    assert run([]) == (0, [])


def test_a_stopped_job_that_had_to_wait_for_its_turn_comes_back_whole(run, tmp_path, capsys):
    _, planned = run([BANNER], "--jobs", 1)
    second_hangs = f"mkdir {tmp_path}/once || sleep 600"
    assert run([BANNER, second_hangs], "--seconds", 3, "--jobs", 1) == (1, planned[:2])
    assert "\nstopped " in capsys.readouterr().out
    assert "|" in value_of("check", planned[1])
    assert run([BANNER, CHECK, CLEAN], "--jobs", 1) == (0, planned)


def test_the_last_jobs_share_all_the_cores(run, record, monkeypatch):
    monkeypatch.setattr(sanitize.os, "sched_getaffinity", lambda _: set(range(8)))
    _, calls = run([BANNER, CHECK, CLEAN], "--only", LONG, "--jobs", 4)
    assert {value_of("--racecheck-num-workers", call) for call in calls} == {"2"}

    saved = json.loads(record.read_text())
    del saved["clean"][f"{LONG} (launches 0 to 5)"]
    record.write_text(json.dumps(saved))
    status, [last] = run([BANNER, CHECK, CLEAN], "--only", LONG, "--jobs", 4)
    assert status == 0 and value_of("--racecheck-num-workers", last) == "8"


def test_a_job_that_is_cut_short_still_shows_its_hazard():
    job = sanitize.Job(("a case",))
    begun = "========= COMPUTE-SANITIZER\n"
    assert sanitize.judge(job, "racecheck", None, begun) == "stopped"
    assert sanitize.judge(job, "racecheck", None, begun + "========= Error: Race\n") == "FAIL"


def test_a_record_of_something_else_is_refused_and_kept(run, record, tmp_path, capsys):
    run([BANNER, CHECK, CLEAN])
    before = record.read_text()
    rebuilt = write_script(tmp_path / "rebuilt", (tmp_path / "on-cpu").read_text() + "\n")
    for what, flags in [
        ("build", ["--nybble", rebuilt]),
        ("--tool", ["--tool", "memcheck"]),
        ("--only", ["--only", LONG]),
    ]:
        assert run([], *flags) == (1, [])
        assert f"is for another {what}" in capsys.readouterr().err
        assert record.read_text() == before

    record.write_text("[1, 2]")
    assert run([]) == (1, [])
    assert "is not a record" in capsys.readouterr().err
    assert record.read_text() == "[1, 2]"


def test_a_bare_name_is_the_program_in_this_folder(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, calls = run([BANNER, CHECK, CLEAN], "--nybble", "on-cpu")
    assert status == 0 and str(tmp_path / "on-cpu") in calls[0]


def test_a_check_that_fails_without_the_tool_is_an_error(run, capsys):
    assert run([BANNER, CHECK, CLEAN], "--only", "no such op") == (1, [])
    assert 'no case has "no such op"' in capsys.readouterr().err
