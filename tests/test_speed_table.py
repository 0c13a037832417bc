"""bench/speed_table.py on tiny shapes, with nybble on the CPU and a stand-in for nvidia-smi."""

import asyncio
import json
import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from safetensors import safe_open

import speed_agents
import speed_engine
import speed_http
import speed_rows as rows
import speed_table
from card import Card
from common import SHAPES, BenchError, run_for_json
from random_checkpoint import write_checkpoint
from server import Server
from speed_rows import Group, Row, Shape
from support.scripts import write_script
from support.tiny import tiny_config, write_model

CPU_FLAGS = ["--device", "cpu", "--threads", "1", "--max-num-seqs", "8"]
CPU_FLAGS += ["--kv-cache-memory-bytes", "64M"]
TINY = Shape("tiny", 1)
# The card's use grows after the first look.
FAKE_SMI = """#!/bin/sh
case "$*" in
*memory.total*) echo 'NVIDIA H100 80GB HBM3, 10000' ;;
*) if [ -e "$0.seen" ]; then echo 9800; else touch "$0.seen"; echo 9600; fi ;;
esac
"""
ENGINE = Group(
    TINY,
    [
        Row("one", rows.Decode(1, 8, 16), 1),
        Row("prefill", rows.Prefill(64), 1e9),
        Row("four", rows.DecodeBandwidth(4, 8, 16), 1e-9),
        Row("too-many", rows.Decode(9, 8, 16), 1),
    ],
)
SERVED = [
    Row("http-1", rows.HttpStream(8, 400), 0.001, share_of="one"),
    Row("http-8", rows.HttpLoad(streams=8, prompt=70, tokens=20), 1),
    Row("same-bits", rows.SameBits((1, 300), tokens=8, streams=8, crowd_prompt=10), 100),
    Row("gap", rows.HttpGap(context=70, long_prompt=200, tokens=4000), 1e-3),
]
AGENTS = [
    Row("turns", rows.TurnsRestored(2, 3400, 200), 100),
    Row("restore", rows.RestoreRate(2, 3400, 200), 60),
]
TABLE = [
    ENGINE,
    rows.portable(TINY, ENGINE.rows[1]),
    Group(TINY, SERVED),
    Group(TINY, AGENTS),
    Group(TINY, [Row("memory", rows.Memory(crowd_prompt=10, tokens=2), 97)]),
    Group(Shape("huge", 90), [Row("huge", rows.Decode(1), 1)]),
    Group(TINY, [Row("broken", rows.Prefill(8), 1)], flags=("--no-such-flag",)),
    Group(Shape("seeing", 1), [Row("image", rows.Screenshot(320, 200), 1e6)]),
    Group(TINY, [Row("start", rows.Start(8), 100)]),
]


@pytest.fixture
def shape(tmp_path):
    recipe = json.loads((SHAPES / "moe-30b-a3b/config.json").read_text())["quantization_config"]
    config = tiny_config("qwen3_moe", quantization_config=recipe, num_attention_heads=2)
    return write_model(tmp_path / "tiny", config, None)


def write_seeing_shape(folder):
    shutil.copytree(SHAPES / rows.HYBRID_VISION.name, folder)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] = tiny_config("qwen3_5_moe")
    config["vision_config"] |= {"depth": 1, "hidden_size": 128, "out_hidden_size": 128}
    write_model(folder, config, None)


@pytest.fixture
def run(nybble, shape, tmp_path, monkeypatch):
    """run(*flags) gives the exit status, and the saved rows by name."""
    write_seeing_shape(tmp_path / "seeing")
    write_script(tmp_path / "nvidia-smi", FAKE_SMI)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    on_cpu = f'#!/bin/sh\nexec "{nybble}" "$@" {" ".join(CPU_FLAGS)}\n'
    flags = ["--nybble", write_script(tmp_path / "on-cpu", on_cpu), "--shapes", tmp_path]
    flags += ["--repeats", 1, "--scratch", tmp_path, "--json", saved := tmp_path / "saved.json"]

    def run(*more):
        saved.write_text('{"rows": []}')
        status = speed_table.main([str(flag) for flag in (*flags, *more)], TABLE)
        return status, {row["name"]: row for row in json.loads(saved.read_text())["rows"]}

    return run


def test_every_kind_of_row_runs_and_is_judged(run, tmp_path, capsys):
    status, saved = run()
    assert status == 1
    assert {name: row["verdict"] for name, row in saved.items()} == {
        **dict.fromkeys(["one", "four", "http-1", "http-8", "same-bits", "turns", "start"], "ok"),
        "image": "ok",
        **dict.fromkeys(["too-many", "huge"], "skipped"),
        **dict.fromkeys(["prefill", "gap", "memory"], "MISS"),
        "prefill-portable": saved["prefill-portable"]["verdict"],
        **dict.fromkeys(["restore", "broken"], "FAILED"),
    }
    targets = {name: row["target"] for name, row in saved.items()}
    assert (targets["one"], targets["http-8"], targets["prefill"]) == (0.8, 0.8, 1e9)
    assert targets["prefill-portable"] == 0.6 * saved["prefill"]["figure"]
    assert saved["prefill-portable"]["figure"] > 0
    assert saved["memory"]["notes"] == [
        "9,600 MiB when ready, 9,800 at the peak, of 10,000",
        "8 slots, 4,096 tokens",
    ]
    assert saved["turns"]["notes"][:2] == ["6 of 6 turns", "0 tokens recomputed"]
    assert saved["restore"]["notes"] == ["nothing was restored from RAM"]
    assert saved["image"]["notes"][0].startswith("79 tokens")
    assert saved["too-many"]["notes"] == ["--max-num-seqs is 8"]
    assert "--no-such-flag" in saved["broken"]["notes"][0]
    assert not list(tmp_path.glob("nybble-*"))
    assert "not well: prefill, " in capsys.readouterr().out


def test_a_loss_against_the_same_card_is_flagged(run, tmp_path, capsys):
    baseline = tmp_path / "baseline.json"
    before = {"one": 1e9, "http-1": 1e-3, "start": 1e-6}
    figures = [{"name": name, "figure": figure} for name, figure in before.items()]
    baseline.write_text(json.dumps({"card": "NVIDIA H100 80GB HBM3", "rows": figures}))
    status, saved = run("--only", "h*-1,start", "--baseline", baseline)
    verdicts = {name: row["verdict"] for name, row in saved.items()}
    assert (status, verdicts) == (1, {"one": "LOSS", "http-1": "ok", "start": "LOSS"})
    assert run("--only", "four", "--baseline", baseline)[0] == 0

    baseline.write_text(json.dumps({"card": "NVIDIA H200", "rows": figures}))
    assert run("--baseline", baseline) == (1, {})
    assert run("--only", "five") == (1, {})
    errors = capsys.readouterr().err
    assert "is from the NVIDIA H200" in errors and "'five' is none of one, " in errors


def test_the_real_table_has_targets_for_hopper_alone():
    def targets(card):
        figures, found = {}, {}
        for group in rows.TABLE:
            assert (SHAPES / group.shape.name).is_dir()
            for row in group.rows:
                found[row.name] = speed_table.find_target(row, Card(card, 0), figures)
                figures[row.name] = 1000
        return {name: target for name, target in found.items() if target}

    names = {row.name for group in rows.TABLE for row in group.rows}
    assert names - set(targets("NVIDIA H200")) == {"moe-1-512", "glm-1-4k", "deepseek-1-4k"}
    ratios = {"agents-turns": 100, "agents-restore": 60, "agents-share": 0.05}
    assert targets("NVIDIA L40S") == {"same-bits": 100, "memory": 97, **ratios}


def test_the_tables_block_drafter_suits_its_model(nybble):
    """One that did not would only be left out, and then cost nothing."""
    flags = ["--load-format", "dummy", "--device-memory", "80GiB", "--json"]
    inspect = [nybble, "inspect", SHAPES / rows.MOE.name, *flags]
    alone = run_for_json(*inspect)["plan"]
    drafted = run_for_json(*inspect, "-sc.model", rows.MOE_DFLASH)["plan"]
    assert drafted["bytes_per_token"] - alone["bytes_per_token"] == 5 * 2 * 4 * 128 * 2


def test_a_prefills_operations_count_active_parameters_and_the_rows_read():
    assert rows.Attention(3, 10).operations(4) == 2 * 3 * 10 * (1 + 2 + 3 + 4)
    assert rows.Attention(1, 1, most_rows=2, pooling=2).operations(7) == 2 * (0 + 1 + 1 + 4 * 2)
    sizes = {"embeddings": 900, "output head": 900, "attention": 7, "routed experts": 80}
    parts = [{"part": part, "parameters": size} for part, size in sizes.items()]
    inspection = {"parts": parts, "experts": 8, "experts_per_token": 2}
    assert speed_engine.active_parameters(inspection) == 7 + 20


def test_the_agents_pool_holds_480k_tokens():
    config = json.loads((SHAPES / rows.HYBRID_AGENTS.name / "config.json").read_text())
    layers = config["num_hidden_layers"] // config["full_attention_interval"]
    token_bytes = layers * 2 * config["num_key_value_heads"] * config["head_dim"] * 2
    assert rows.AGENTS_FLAGS[:2] == ("--kv-cache-memory-bytes", f"{480 * token_bytes // 1024}M")


def test_the_agents_figures_come_from_their_report():
    restores = {"count": 3, "bytes_per_second": 2e9, "pinned_share": 0.5}
    prompt = {"prefill_share": 0.25, "prefill_share_setting": 0.5, "streamed_throughout": True}
    prompt |= {"first_token_seconds": 1, "longest_gap_seconds": 1, "prefill_share_of_wait": 1}
    report = {"restores": restores, "pinned_bytes_per_second": 4e9, "long_prompt": prompt}
    report["agents"] = {"preemptions": 0}
    assert speed_agents.rate_result(report).figure == 50
    assert speed_agents.share_result(report).figure == 0.25
    prompt["streamed_throughout"] = False
    assert speed_agents.share_result(report).failed


def test_a_gap_counts_if_any_of_it_lies_within_the_long_prompts_time():
    assert speed_http.gaps_during([0, 100, 103, 104, 109, 200], began=101, ended=105) == [3, 1, 5]


def test_uneven_routing_fails_the_row():
    case = {"tokens_per_second": 1, "bandwidth_share": 1, "uniform_experts_per_layer": 100}
    for experts, fails in ((91, False), (89, True), (111, True)):
        result = speed_engine.decode_result(rows.Decode(8), case | {"experts_per_layer": experts})
        assert result.failed == fails


def test_work_that_was_not_done_is_noticed(nybble, shape, monkeypatch):
    def complete(body):
        return asyncio.run(speed_http.complete(server, body))[0]

    with Server(nybble, shape, [*CPU_FLAGS, "--load-format", "dummy"]) as server:
        body = server.request(200, 5)
        assert len(complete(body).token_times()) == 5
        with pytest.raises(BenchError, match=r"are \(200, 192, 5, 5\)"):
            complete(body).token_times()
        with pytest.raises(BenchError, match="status 400"):
            complete(server.request(5000, 5)).token_times()

        work = replace(SERVED[2].work, crowd_prompt=server.max_model_len)
        assert speed_http.finish(server, speed_http.compare_bits(server, work)).failed

        request = server.request
        monkeypatch.setattr(server, "request", lambda *a, **k: request(*a, **k) | {"seed": -1})
        result = speed_http.finish(server, speed_http.compare_bits(server, SERVED[2].work))
        assert result.figure == 0 and "differs" in result.notes[0]


def test_the_checkpoint_has_modelopts_layout(shape, tmp_path):
    write_checkpoint(shape, folder := tmp_path / "checkpoint")
    places = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 1

    def read(name):
        with safe_open(folder / places[name], "numpy") as file:
            return file.get_tensor(name)

    first, second = (read(f"model.layers.1.mlp.experts.{i}.up_proj.weight") for i in (0, 11))
    assert (first.shape, first.dtype) == ((64, 128 // 2), np.uint8)
    assert (first != second).mean() > 0.9
