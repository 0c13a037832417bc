"""--hf-overrides gives what the same change to config.json gives."""

import json
import shutil

import pytest

from support.server import refusal
from support.tiny import ABSENT, DELTA_RULE

SMALL = ("--device", "cpu", "--threads", 1, "--kv-cache-memory-bytes", "64M")
PROMPT = list(range(1, 200))

YARN = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 4096}
LLAMA3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
HYBRID = DELTA_RULE["rope_parameters"]
INSIDE = {"rope_theta": ABSENT, "rope_parameters": {"rope_theta": 50000.0}}


def behaviour(server):
    answer = server.complete(PROMPT, echo=True, logprobs=0, max_tokens=0)
    length = server.get("/v1/models").json()["data"][0]["max_model_len"]
    return length, answer["choices"][0]["logprobs"]["token_logprobs"]


@pytest.mark.parametrize(
    ("family", "before", "overrides", "after"),
    [
        ("llama", {}, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ("llama", INSIDE, {"rope_scaling": YARN}, {"rope_scaling": YARN}),
        ("llama", INSIDE, {"rope_theta": 500}, {"rope_theta": 500}),
        ("llama", {"rope_scaling": LLAMA3}, {"rope_parameters": YARN}, {"rope_scaling": YARN}),
        ("llama", {"rope_scaling": YARN}, {"rope_scaling": None}, {}),
        (
            "llama",
            {"rope_scaling": YARN},
            {"rope_parameters": {"factor": 3}},
            {"rope_scaling": YARN | {"factor": 3}},
        ),
        (
            "qwen4_exp",
            {},
            {"text_config": {"max_position_embeddings": 9000, "rope_parameters": YARN}},
            {"max_position_embeddings": 9000, "rope_parameters": HYBRID | YARN},
        ),
    ],
)
def test_it_is_as_if_the_file_were_changed(serve, tiny_model, family, before, overrides, after):
    model = tiny_model(family, **before)
    patched = behaviour(serve(model, *SMALL, "--hf-overrides", json.dumps(overrides)))
    assert patched == behaviour(serve(tiny_model(family, **after), *SMALL))
    assert patched[1] != behaviour(serve(model, *SMALL))[1]


def sections(**kinds):
    return {"rope_scaling": ABSENT, "rope_parameters": kinds}


LINEAR = {"rope_type": "linear", "factor": 4}
POOLED = {"rope_type": "yarn", "factor": 16, "original_max_position_embeddings": 256}
# The same model as its maker spells it, and as transformers saves it.
SPELLINGS = {
    "mimo_v2_flash": (
        {"rope_parameters": ABSENT, "rope_theta": 50000.0, "rope_scaling": YARN},
        {"rope_theta": ABSENT, "swa_rope_theta": ABSENT}
        | sections(
            full_attention=YARN | {"rope_theta": 50000.0},
            sliding_attention=YARN | {"rope_theta": 300.0},
        ),
    ),
    "deepseek_v4": (
        {},
        {"compress_rope_theta": ABSENT}
        | sections(
            main={"rope_type": "default", "rope_theta": 300.0},
            compress=POOLED | {"rope_theta": 5000.0, "attention_factor": 1.0},
        ),
    ),
}


@pytest.mark.parametrize("family", SPELLINGS)
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": None},
        {"rope_scaling": LINEAR},
        {"rope_scaling": YARN | {"factor": 3}},
        {"rope_scaling": {"factor": 32}},
        {"rope_scaling": {"attn_factor": 0.5}},
        {"rope_theta": 700},
        {"rope_parameters": {"rope_theta": 700}},
        {"swa_rope_theta": 900, "compress_rope_theta": 900},
    ],
    ids=json.dumps,
)
def test_sections_for_kinds_of_layer_change_as_the_makers_keys(
    serve, tiny_model, family, overrides
):
    makers, saved = (tiny_model(family, **spelling) for spelling in SPELLINGS[family])
    flags = (*SMALL, "--hf-overrides", json.dumps(overrides))
    patched = behaviour(serve(saved, *flags))
    assert patched == behaviour(serve(makers, *flags))
    assert patched[1] != behaviour(serve(saved, *SMALL))[1]


def test_two_kinds_of_layer_stretch_from_the_same_context(serve, tiny_model):
    def scaled(**scaling):
        overrides = json.dumps({"rope_scaling": scaling})
        return behaviour(serve(tiny_model("mimo_v2_flash"), *SMALL, "--hf-overrides", overrides))

    assert scaled(rope_type="linear", factor=4)[0] == 4 * 4096
    assert scaled(rope_type="yarn", factor=2) == scaled(**YARN)


def test_settings_reach_a_nested_config(serve, tiny_model, tmp_path):
    model = shutil.copytree(tiny_model("qwen3_5"), tmp_path / "model")
    text = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": text}))
    changes = {"rms_norm_eps": 0.1, "rope_parameters": HYBRID | YARN}
    expected = behaviour(serve(tiny_model("qwen3_5", **changes), *SMALL))
    for overrides in [changes, {"text_config": changes}]:
        assert behaviour(serve(model, *SMALL, "--hf-overrides", json.dumps(overrides))) == expected


def test_errors_name_the_flag(serve, tiny_model):
    model = tiny_model()
    message = refusal(serve, model, "--hf-overrides.rope_scaling.type", "dynamic")
    assert "config.json with --hf-overrides: " in message and "dynamic" in message
    assert "--hf-overrides" in refusal(serve, model, "--max-model-len", 8192)


def test_the_disk_cache_is_not_shared_with_other_overrides(serve, tiny_model, tmp_path):
    def cached_with(*flags):
        tiers = ("--cache-dir", tmp_path, "--cache-ram", "16M")
        with serve(tiny_model(), *SMALL, *tiers, *flags) as server:
            usage = server.complete(PROMPT, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"] > 0

    theta = "--hf-overrides.rope_theta"
    runs = [(), (theta, 500), (theta, 600), (theta, 500), ()]
    assert [cached_with(*flags) for flags in runs] == [False, False, False, True, True]
