"""bench/time_ops.c and bench/compare_pytorch.py, on the CPU with a tiny shape."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest

from support.tiny import tiny_config, write_model

SCRIPT = Path(__file__).parent.parent / "bench/compare_pytorch.py"
SVG = "{http://www.w3.org/2000/svg}"


@pytest.fixture
def shape(tmp_path):
    config = tiny_config("qwen3_moe", hidden_size=64, num_attention_heads=1)
    return write_model(tmp_path / "tiny", config, None)


def run(*words, **options):
    return subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)


def test_both_row_types_are_timed_with_spread_routing(build_dir, shape):
    result = run(build_dir / "time_ops", shape / "config.json", "cpu", 1, 4, 257, check=True)
    timings = {(t["op"], t["tokens"]): t for t in json.loads(result.stdout)["timings"]}
    assert list(timings) == [(op, tokens) for op in ("moe", "linear") for tokens in (1, 4, 257)]
    assert all(0 < t["microseconds"] < math.inf and t["weight_sets"] > 1 for t in timings.values())
    assert timings["moe", 1]["distinct_experts"] == 3
    assert timings["moe", 4]["distinct_experts"] == pytest.approx(12 * (1 - 0.75**4), rel=0.1)
    assert "distinct_experts" not in timings["moe", 257]  # only generated rows are counted


def test_bad_arguments_are_named(build_dir, shape, tmp_path):
    dense = write_model(tmp_path / "dense", tiny_config("qwen3"), None)
    for folder, tokens, message in ((shape, "0", "TOKENS must"), (dense, "1", "num_experts")):
        result = run(build_dir / "time_ops", folder / "config.json", "cpu", tokens)
        assert result.returncode == 1 and message in result.stderr


@pytest.mark.parametrize(
    ("humming", "note"),
    [
        ("raise OSError('no\\ncompiler')", "Humming NVFP4 did not run: OSError: no compiler"),
        ("import os; print('noise'); os._exit(7)", "The peers ended with status 7."),
    ],
)
def test_a_broken_peer_is_one_note(build_dir, shape, tmp_path, humming, note):
    (tmp_path / "humming.py").write_text(humming)
    saved, chart = tmp_path / "ops.json", tmp_path / "ops.svg"
    flags = ["--time-ops", build_dir / "time_ops", "--shape", shape, "--device", "cpu"]
    flags += ["--tokens", 1, 8, "--json", saved, "--peer-seconds", 200]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "OMP_NUM_THREADS": "1"}
    printed = run(sys.executable, SCRIPT, *flags, env=env, check=True).stdout
    report = json.loads(saved.read_text())
    assert report["notes"] == [note]
    assert [timing["side"] for timing in report["timings"]].count("PyTorch BF16") == 4

    again = run(sys.executable, SCRIPT, "--load", saved, "--chart", chart, check=True)
    assert again.stdout == printed
    assert len(ElementTree.parse(chart).findall(f"{SVG}circle")) == len(report["timings"]) == 8
