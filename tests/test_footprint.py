"""bench/footprint.py, on small shapes. No figure of speed is judged."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parent.parent / "bench"
HIDDEN, VOCABULARY = 128, 1 << 17
SMALL = {"hidden_size": HIDDEN, "vocab_size": VOCABULARY, "eos_token_id": 0}


def measure(nybble, folder, name, *flags):
    config = json.loads((BENCH / "shapes" / name / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | SMALL))
    command = [sys.executable, BENCH / "footprint.py", folder, "--nybble", nybble, "--layers", "1"]
    command += ["--prompt", "200", "--repeats", "1", *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("flags", [[], ["--dummy"]])
def test_the_peak_is_split_into_weights_cache_and_the_rest(nybble, tmp_path, flags):
    result = measure(nybble, tmp_path, "dense-0.6b", *flags)
    assert result.returncode == 0, result.stderr
    assert result.stdout.startswith("To the first token: ")
    peak, weights, cache, rest = map(int, re.findall(r"(-?\d+) MB", result.stdout))
    embeddings_and_fp4_head = HIDDEN * VOCABULARY * (2 + 4.5 / 8) / 1e6
    assert weights == pytest.approx(embeddings_and_fp4_head, abs=2)
    assert cache == 1  # 280 tokens of 4 KiB
    assert rest == pytest.approx(peak - weights - cache, abs=2) and rest < 200
    assert re.search(r"^Idle: \d+\.\d+% of one core$", result.stdout, re.MULTILINE)


def test_a_shape_that_cannot_be_stored_is_named(nybble, tmp_path):
    result = measure(nybble, tmp_path, "hybrid-35b-a3b")
    assert result.returncode == 1 and "model_type must be qwen3 or qwen3_moe" in result.stderr
