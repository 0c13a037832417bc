"""--load-format dummy: a model from its config alone, that costs what a trained one would."""

import json
import math
import subprocess
from pathlib import Path

import pytest

from support.oracle import random_prompt
from support.tiny import write_model

SHAPES = Path(__file__).parent.parent / "bench/shapes"
MIXTURES = ["moe-30b-a3b", "hybrid-35b-a3b", "flash-next-125b"]
CPU_MIXTURES = ["gpt-oss-120b", "mimo-flash-36-layers"]
CPU_MIXTURES += ["glm-flash-32-layers", "deepseek-flash-36-layers"]
VOCABULARY = 4096
FLAGS = ["--load-format", "dummy", "--max-model-len", "512", "--kv-cache-memory-bytes", str(2**27)]
FLAGS += ["--max-num-seqs", "32"]


def narrow_shape(name, **settings):
    """The config of one of the benchmark's shapes, with its depth and routing but far narrower."""
    narrow = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "moe_intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "eos_token_id": VOCABULARY - 1,
        "shared_expert_intermediate_size": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
        "hc_lowrank": 64,
        "ple_embed_dim": 256,
        "indexer_budget": 64,
        "intermediate_size": 64,
        "swa_num_key_value_heads": 1,
        "v_head_dim": 64,
        "q_lora_rank": 64,
        "kv_lora_rank": 64,
        "qk_nope_head_dim": 64,
        "index_n_heads": 2,
        "linear_num_heads": 1,
        "o_groups": 1,
        "o_lora_rank": 64,
    }
    config = json.loads((SHAPES / name / "config.json").read_text())
    return config | {key: narrow[key] for key in narrow.keys() & config.keys()} | settings


@pytest.mark.parametrize("shape", MIXTURES)
def test_routing_is_spread(nybble, tmp_path, device, shape):
    check_routing(nybble, tmp_path, device, narrow_shape(shape))


@pytest.mark.parametrize("shape", CPU_MIXTURES)
def test_routing_is_spread_in_cpu_families(nybble, tmp_path, shape):
    check_routing(nybble, tmp_path, "cpu", narrow_shape(shape, num_attention_heads=1, head_dim=192))


def check_routing(nybble, tmp_path, device, config):
    folder = write_model(tmp_path, config, None)
    command = [nybble, "bench", folder, *FLAGS, "--device", device, "--json"]
    command += ["--concurrency", "8,32", "--prefill", "none", "--repeats", "1"]
    command += ["--context", "4", "--decode-tokens", "8"]
    report = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    (experts,) = (count for key, count in config.items() if key.endswith("_experts"))
    chosen = config["num_experts_per_tok"]
    for streams, result in zip((8, 32), report["decode"], strict=True):
        uniform = experts * (1 - (1 - chosen / experts) ** streams)
        assert result["experts_per_layer"] == pytest.approx(uniform, rel=0.1)


def greedy_answers(server):
    prompts = [random_prompt(length, VOCABULARY) for length in range(8, 16)]
    body = server.complete(
        prompts, temperature=0, max_tokens=200, ignore_eos=True, logprobs=0, return_token_ids=True
    )
    for choice in body["choices"]:
        assert all(-math.log(VOCABULARY) < p < 0 for p in choice["logprobs"]["token_logprobs"])
    return [choice["token_ids"] for choice in body["choices"]]


@pytest.mark.parametrize(
    ("shape", "tied"), [(MIXTURES[0], True), *((shape, False) for shape in MIXTURES)]
)
def test_greedy_streams_stay_apart(serve, tmp_path, device, shape, tied):
    config = narrow_shape(shape, num_hidden_layers=4, tie_word_embeddings=tied)
    folder = write_model(tmp_path, config, None)
    answers = greedy_answers(serve(folder, *FLAGS, "--device", device))
    steps = list(zip(*answers, strict=True))[-100:]
    assert sum(len(set(tokens)) for tokens in steps) > 0.9 * len(answers) * len(steps)
    # A tied head scores b after a as it does a after b, so there a stream may take turns on a few.
    variety = sum(len(set(answer)) for answer in answers) / len(answers)
    assert variety > (5 if tied else 100)
    assert greedy_answers(serve(folder, *FLAGS, "--device", device)) == answers
