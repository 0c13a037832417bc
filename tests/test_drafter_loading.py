"""Which drafter is found, and what its checkpoint may hold."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.converting import convert, run_convert
from support.mock_hub import MODEL, MockHub
from support.server import refusal
from support.tensors import Tensor, read_tensors
from support.tiny import write_model

CPU = ["--device", "cpu", "--threads", 1, "--max-num-seqs", 1, "--max-model-len", 256]
CPU += ["--kv-cache-memory-bytes", "32M"]
GLMS_LAYER = "model.language_model.layers.3"


def rewritten(source, target, tensors):
    config = json.loads((source / "config.json").read_text())
    return write_model(target, config, dict(read_tensors(source)) | tensors)


def junk(*modules):
    return {f"{module}.weight": Tensor.of(np.ones((4, 4)), "BF16") for module in modules}


@pytest.mark.parametrize(
    ("name", "copies"),
    [
        ("deepseek_v4-mtp", ["mtp.0.emb.tok_emb", "mtp.0.head"]),
        ("deepseek_v4-dspark", ["mtp.0.embed", "mtp.1.emb.tok_emb", "mtp.2.head"]),
        ("glm5_next-mtp", [f"{GLMS_LAYER}.embed_tokens", f"{GLMS_LAYER}.shared_head.head"]),
        ("qwen3-dspark", ["embed_tokens", "lm_head", "embed", "head"]),
    ],
)
def test_a_drafter_may_repeat_the_embeddings_and_the_head(serve, case_of, tmp_path, name, copies):
    case = case_of(name)
    folder = rewritten(case.drafter or case.model, tmp_path, junk(*copies))
    model = [case.model, "-sc.model", folder] if case.drafter else [folder]
    assert f"speculation: {case.method}," in serve(*model, *CPU).log


@pytest.mark.parametrize(
    "module", ["markov_head.head", "markov_head.embed", "hc_head", "confidence_head"]
)
def test_its_own_heads_are_not_taken_for_such_copies(serve, case_of, tmp_path, module):
    folder = rewritten(case_of("deepseek_v4-dspark").model, tmp_path, junk(f"mtp.2.{module}"))
    assert f"unexpected tensor mtp.2.{module}.weight" in serve(folder, *CPU).log


def test_the_model_may_be_named_as_its_own_drafter_by_any_path(serve, case_of, tmp_path):
    model = case_of("deepseek_v4-dspark").model
    (tmp_path / "link").symlink_to(model)
    for method, name in [
        ("dspark", f"{model}/"),
        ("dspark", tmp_path / "link"),
        ("mtp", f"{model}/."),
    ]:
        log = serve(model, *CPU, "-sc.method", method, "-sc.model", name).log
        assert "speculation: dspark," in log and "warning" not in log


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_a_model_that_the_method_has_no_use_for_gets_a_warning(serve, case_of, method):
    flags = [case_of("qwen3_5-mtp").model, *CPU, "-sc.method", method, "-sc.model"]
    log = serve(*flags, "./other").log
    assert 'warning: ignoring the model "./other"' in log and f"speculation: {method}," in log
    assert "warning" not in serve(*flags, "[ngram]").log


@pytest.fixture
def mimo_with_both(case_of, tmp_path):
    model = shutil.copytree(case_of("mimo_v2_flash-mtp").model, tmp_path / "model")
    shutil.copytree(case_of("mimo_v2_flash-dflash").drafter, model / "dflash")
    return model


def test_a_shipped_dflash_comes_before_mtp(serve, mimo_with_both):
    model = mimo_with_both
    assert "speculation: dflash," in serve(model, *CPU).log
    assert "speculation: mtp," in serve(model, *CPU, "-sc.method", "mtp").log
    assert "speculation" not in serve(model, *CPU, "--load-format", "dummy").log
    (model / "dflash/model.safetensors").unlink()
    log = serve(model, *CPU).log
    assert "warning: skipping dflash/: " in log and "speculation: mtp," in log


@pytest.mark.parametrize(("row", "reason"), [(-1, "not finite"), (0, "rank 1 could not load")])
def test_mtp_stands_in_for_a_dflash_that_one_rank_cannot_load(serve, mimo_with_both, row, reason):
    folder = mimo_with_both / "dflash"
    name = "layers.0.mlp.up_proj.weight"
    values = read_tensors(folder)[name].floats().copy()
    values[row, -1] = np.nan
    spoilt = rewritten(folder, folder.with_name("spoilt"), {name: Tensor.of(values, "BF16")})
    shutil.move(spoilt / "model.safetensors", folder / "model.safetensors")
    log = serve(mimo_with_both, *CPU, "-tp", 2).log
    assert "skipping dflash/: " in log and reason in log and "speculation: mtp," in log


def test_mtp_stands_in_for_a_dflash_that_does_not_fit(serve, mimo_with_both):
    """Without its windows, its cache grows with the context."""
    path = mimo_with_both / "dflash/config.json"
    config = json.loads(path.read_text())
    config |= {"layer_types": ["full_attention"] * config["num_hidden_layers"]}
    config |= {"use_sliding_window": False, "sliding_window": None}
    for key in ("use_swa", "swa_window_size"):
        config["dflash_config"].pop(key, None)
    path.write_text(json.dumps(config))
    flags = [mimo_with_both, *CPU, "--kv-cache-memory-bytes", "200K"]
    log = serve(*flags).log
    assert "starting again as with -sc.method mtp" in log and "speculation: mtp," in log
    assert "--no-speculation" not in log
    assert "starting again" not in refusal(serve, *flags, "-sc.method", "dflash")


@pytest.fixture
def hub():
    hub = MockHub()
    yield hub
    hub.stop()


def test_it_is_downloaded_unless_it_would_not_run(
    serve, hub, mimo_with_both, tmp_path, monkeypatch
):
    paths = [path for path in mimo_with_both.rglob("*") if path.is_file()]
    cache = tmp_path / "cache"
    hub.publish({str(path.relative_to(mimo_with_both)): path.read_bytes() for path in paths})
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    serve(MODEL, *CPU, "--no-speculation")
    serve(MODEL, *CPU, "-sc.method", "mtp")
    assert not list(cache.rglob("dflash"))
    shutil.rmtree(cache)
    hub.faults["dflash/model.safetensors"] = [404] * 20
    log = serve(MODEL, *CPU).log
    assert "warning: skipping dflash/: " in log and "speculation: mtp," in log
    hub.faults.clear()
    assert "speculation: dflash," in serve(MODEL, *CPU).log
    [snapshot] = cache.glob("*/snapshots/*")
    for model, drafter in [(MODEL, snapshot), (snapshot, MODEL)]:
        assert "speculation: dflash," in serve(model, *CPU, "-sc.model", drafter).log


def weight_bytes(nybble, model, *flags, device=CPU):
    command = [nybble, "inspect", model, *device, *flags, "--json"]
    return json.loads(subprocess.check_output(map(str, command)))["plan"]["weight_bytes"]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("qwen3_5_moe-mtp", "mtp"),
        ("glm5_next-mtp", "layers.3"),
        ("deepseek_v4-dspark", "mtp.2"),
        ("qwen3_5_moe-dflash", "mlp.down_proj"),
    ],
)
def test_a_module_format_may_be_for_the_drafter_alone(nybble, serve, case_of, name, pattern):
    case = case_of(name)
    model = [case.model, *(["-sc.model", case.drafter] if case.drafter else [])]
    narrowed, spared = (["--module-format", f"{pattern}={to}"] for to in ("nvfp4", "bf16"))
    assert f"speculation: {case.method}," in serve(*model, *CPU, *narrowed).log
    assert weight_bytes(nybble, *model, *narrowed) < weight_bytes(nybble, *model)
    model += ["-q", "nvfp4"]
    assert weight_bytes(nybble, *model, *spared) > weight_bytes(nybble, *model)


@pytest.mark.parametrize("device", [CPU, ["--device-memory", "80GiB"]], ids=["cpu", "gpu plan"])
def test_a_block_drafters_keys_and_values_are_held_twice(nybble, case_of, device):
    case = case_of("qwen3-dflash")
    sizes = {name: tensor.data.nbytes for name, tensor in read_tensors(case.drafter).items()}
    copies = sum(size for name, size in sizes.items() if "k_proj" in name or "v_proj" in name)
    alone = weight_bytes(nybble, case.model, device=device)
    added = weight_bytes(nybble, case.model, "-sc.model", case.drafter, device=device) - alone
    if device != CPU:
        config = json.loads((case.model / "config.json").read_text())
        added -= config["vocab_size"] * config["hidden_size"] * 9 // 16  # the head's NVFP4 copy
    assert added - sum(sizes.values()) == pytest.approx(copies, rel=0.05)


def test_such_a_pattern_needs_no_drafter_but_must_match_one(serve, case_of):
    flags = [case_of("qwen3_5_moe-mtp").model, *CPU, "--module-format"]
    serve(*flags, "mtp=nvfp4", "--no-speculation")
    assert "matches no projection" in refusal(serve, *flags, "mtp.nothing=nvfp4")


def test_convert_says_that_it_copies_a_drafter(nybble, case_of, tmp_path):
    model, target = case_of("qwen3_5_moe-mtp").model, tmp_path / "new"
    status, log = run_convert(nybble, model, target, "--module-format", "mtp=nvfp4")
    assert status == 1 and "is for the drafter, which convert copies" in log
    convert(nybble, model, target, "-q", "nvfp4", "--module-format", "mtp=bf16")


def test_deepseeks_shape_has_dspark_only_on_request(nybble):
    def report(*flags):
        shape = Path(__file__).parent.parent / "bench/shapes/deepseek-flash-36-layers"
        command = [nybble, "inspect", shape, "--load-format", "dummy", "--device-memory", "160GiB"]
        return json.loads(subprocess.check_output([*command, *flags, "--json"]))

    plain, drafted = report(), report("-sc.method", "dspark")
    assert plain == report("--no-speculation")
    assert drafted["notes"] == plain["notes"]
    assert drafted["plan"]["weight_bytes"] > plain["plan"]["weight_bytes"]
