"""The side-by-side script, with the real `nybble bench` and a stand-in for llama-bench."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from support.scripts import write_script

gguf = pytest.importorskip("gguf")

SCRIPT = Path(__file__).parent.parent / "bench/compare_llama_cpp.py"

# Keeps the model that it is given, and reports two settings, of which the faster must count.
FAKE_PEER = """#!/bin/sh
cp "$2" "$0.gguf"
echo '[{"avg_ts": 2.0}, {"avg_ts": 4.0}]'
"""

# It is as fast as its last argument, which says whether to repack, and a half.
FAKE_IK = """#!/bin/sh
[ "$1" = --help ] && exec echo "-rtr, --run-time-repack"
cp "$2" "$0.gguf"
for last; do :; done
echo "[{\\"avg_ts\\": $last.5}]"
"""
FAKE_BATCHED = """#!/bin/sh
touch llama.log
printf '|PP|\\n|--|\\n|1|2|3|4|5|6|7|8|9|10|\\n'
"""

# Each logs its arguments. The stand-in for nybble gives what a GPU would.
FAKE_GPU_PEER = """#!/bin/sh
echo "$GGML_CUDA_GRAPH_OPT $*" >> "$0.log"
echo '[{"avg_ts": 4.0, "gpu_info": "CARD"}]'
"""
FAKE_GPU_NYBBLE = """#!/bin/sh
echo "$*" >> "$0.log"
echo '{"decode": [{"tokens_per_second": 8}], "prefill": [{"tokens_per_second": 12}]}'
"""


def compare(nybble, peers, shape, *flags, folder=None):
    sizes = ["--rounds", "1", "--context", "4", "--decode-tokens", "4", "--prefill", "8"]
    command = [sys.executable, SCRIPT, *peers, shape, "--nybble", nybble, *sizes, *flags]
    return subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_ratios_are_against_the_peers_best_on_q4_0(nybble, tiny_model, tmp_path, family):
    peer = write_script(tmp_path / "peer", FAKE_PEER)
    result = compare(nybble, [peer], tiny_model(family))
    assert result.returncode == 0, result.stderr

    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[2:]]
    assert [row[0] for row in rows] == ["Decode after 4", "Prefill of 8"]
    for _, ours, theirs, ratio, _ in rows:
        assert float(theirs) == 4.0
        assert float(ratio) == pytest.approx(float(ours) / 4.0, abs=0.02)

    for tensor in gguf.GGUFReader(tmp_path / "peer.gguf").tensors:
        if len(tensor.shape) > 1 and "gate_inp" not in tensor.name:
            assert tensor.tensor_type == gguf.GGMLQuantizationType.Q4_0
            weights = gguf.dequantize(tensor.data, tensor.tensor_type)
            assert np.std(weights) == pytest.approx(weights.shape[-1] ** -0.5, rel=0.1)


def test_ik_llama_cpp_is_known_by_its_flags_and_times_a_batch(nybble, tmp_path):
    peer = write_script(tmp_path / "llama-bench", FAKE_IK)
    write_script(tmp_path / "llama-batched-bench", FAKE_BATCHED)
    config = json.loads((SCRIPT.parent / "shapes/hybrid-35b-a3b/config.json").read_text())
    small = {"hidden_size": 128, "vocab_size": 512, "num_experts": 8, "linear_num_value_heads": 16}
    (tmp_path / "config.json").write_text(json.dumps(config | small))
    flags = ["--streams", "2", "--layers", "4"]
    result = compare(nybble, ["./llama-bench"], tmp_path, *flags, folder=tmp_path)
    assert result.returncode == 0, result.stderr
    assert not (tmp_path / "llama.log").exists()
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()]
    assert [(row[0], row[2]) for row in rows if len(row) > 1] == [
        ("Work", "ik_llama.cpp Q4_0, tok/s"),
        ("Decode after 4", "1.5"),
        ("Decode after 128, 2 streams", "8.0"),
        ("Prefill of 8", "1.5"),
    ]
    names = {tensor.name for tensor in gguf.GGUFReader(f"{peer}.gguf").tensors}
    assert {"blk.2.ssm_a", "blk.3.attn_q.weight"} <= names and "blk.4.ssm_a" not in names


def test_two_peers_take_the_same_turns_and_a_long_prompt_gives_two_rows(
    nybble, tiny_model, tmp_path
):
    peers = [write_script(tmp_path / "plain", FAKE_PEER), write_script(tmp_path / "ik", FAKE_IK)]
    write_script(tmp_path / "llama-batched-bench", FAKE_BATCHED)
    result = compare(nybble, peers, tiny_model("qwen3"), "--context", "--long", "70")
    assert result.returncode == 0, result.stderr
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()]
    assert [(row[0], row[2], row[5]) for row in rows if len(row) > 1] == [
        ("Work", "llama.cpp Q4_0, tok/s", "ik_llama.cpp Q4_0, tok/s"),
        ("Prefill of 8", "4.0", "1.5"),
        ("Prefill of 70", "6.0", "6.0"),
        ("Decode after 70", "8.0", "8.0"),
    ]
    assert float(rows[2][6]) == pytest.approx(float(rows[2][1]) / 1.5, abs=0.05)


def test_a_failing_peer_is_named(nybble, tiny_model):
    result = compare(nybble, [shutil.which("false")], tiny_model("qwen3"))
    assert result.returncode == 1
    assert result.stderr.startswith(f"error: {shutil.which('false')} --model ")


def test_on_a_gpu_both_do_the_same_work_there(tiny_model, tmp_path):
    peer = write_script(tmp_path / "peer", FAKE_GPU_PEER)
    ours = write_script(tmp_path / "ours", FAKE_GPU_NYBBLE)
    command = [sys.executable, SCRIPT, peer, tiny_model("qwen3_moe"), "--nybble", ours]
    command += ["--device", "cuda"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "| Decode after 1024 | 8.0 | 4.0 | 2.00 |" in printed
    assert "| Prefill of 8192 | 12.0 | 4.0 | 3.00 |" in printed

    decode, prefill = (tmp_path / "peer.log").read_text().splitlines()
    assert decode.startswith("1 ") and decode.endswith("--n-gen 128 --n-depth 1024")
    assert "-ngl 999 --flash-attn 1 " in prefill and "--ubatch-size 2048" in prefill
    assert (tmp_path / "ours.log").read_text().count("--device cuda") == 2

    write_script(peer, FAKE_GPU_PEER.replace("CARD", ""))
    assert "found no GPU" in subprocess.run(command, capture_output=True, text=True).stderr
