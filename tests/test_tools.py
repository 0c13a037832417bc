"""`nybble check` and `nybble bench`: their verdicts, arithmetic and output. Never their speed."""

import json
import shutil
import subprocess

import pytest

QUICK = ("--context", 40, "--decode-tokens", 9, "--concurrency", "1,5", "--prefill", 300)
POOL = ("--kv-cache-memory-bytes", 2**24)

OPS = [
    "linear",
    "attention",
    "sparse",
    "delta",
    "mix",
    "inject",
    "moe",
    "embed",
    "lookup",
    "sample",
]


def run(*command):
    return subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, timeout=600, check=False
    )


@pytest.fixture
def bench(nybble):
    def run_bench(model, *flags, device="cpu"):
        done = run(nybble, "bench", model, "--device", device, *QUICK, *POOL, "--json", *flags)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run_bench


def test_every_tuned_op_passes_the_check(nybble, device):
    done = run(nybble, "check", "--device", device)
    lines = done.stdout.splitlines()
    # Hundreds of passes would push a failure out of a log.
    complaints = "\n".join(line for line in lines if not line.startswith("ok "))
    assert done.returncode == 0, complaints + done.stderr
    cases = [line.split() for line in lines if line.startswith("ok ")]
    assert {case[2] for case in cases} == {*OPS, "latent", "hyper", "drafter's", "tower's"}
    assert all(case[1].startswith(device) for case in cases)
    assert done.stdout.endswith(f"\n{len(cases)} passed, 0 failed\n")


def test_check_runs_only_the_named_cases(nybble):
    done = run(nybble, "check", "embed f16|mix 3 streams of 192", "--device", "cpu")
    cases = [line.split()[1:4] for line in done.stdout.splitlines() if line.startswith("ok ")]
    paths = ("cpu", "cpu-float32", "cpu-portable")
    assert cases == [[path, *name] for name in (("embed", "f16"), ("mix", "3")) for path in paths]


def test_checking_nothing_is_no_pass(nybble):
    done = run(nybble, "check", "delta|convolution", "--device", "cpu")
    assert (done.returncode, done.stdout) == (1, "")
    assert '"convolution"' in done.stderr


@pytest.mark.parametrize("repeats", [3, 4])
def test_bench_reports_the_median_run(bench, tiny_model, repeats):
    report = bench(tiny_model("llama"), "--repeats", repeats)
    assert report["dummy_weights"] is False
    assert [case["concurrency"] for case in report["decode"]] == [1, 5]
    for case in report["decode"]:
        assert len(case["run_seconds"]) == repeats
        seconds = sorted(case["run_seconds"])[repeats // 2]
        assert case["tokens_per_second"] == pytest.approx(case["concurrency"] * 9 / seconds)
        step_bytes = case["step_weight_bytes"] + case["step_cache_bytes"]
        share = 9 * step_bytes / seconds / report["read_bytes_per_second"]
        assert case["bandwidth_share"] == pytest.approx(share)
        assert "experts_per_layer" not in case
    (case,) = report["prefill"]
    assert case["first_token_seconds"] == sorted(case["run_seconds"])[repeats // 2]
    assert case["tokens_per_second"] == pytest.approx(300 / case["first_token_seconds"])


def test_bench_counts_the_bytes_that_the_config_implies(bench, tiny_model, device):
    model = tiny_model("qwen3_moe")
    config = json.loads((model / "config.json").read_text())
    layers, hidden, head = config["num_hidden_layers"], config["hidden_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    experts, top_k = config["num_experts"], config["num_experts_per_tok"]
    rows = layers * (2 * (heads + kv_heads) * head + experts) + config["vocab_size"]
    expert_bytes = 2 * 3 * hidden * config["moe_intermediate_size"]

    one, five = bench(model, "--repeats", 1, device=device)["decode"]
    assert one["experts_per_layer"] == one["uniform_experts_per_layer"] == top_k
    assert top_k < five["experts_per_layer"] < experts
    assert five["uniform_experts_per_layer"] == pytest.approx(
        experts * (1 - (1 - top_k / experts) ** 5)
    )
    for case in (one, five):
        # Norms, and rows that pad a matrix to whole tiles, come on top.
        least = 2 * rows * hidden + layers * case["experts_per_layer"] * expert_bytes
        assert least <= case["step_weight_bytes"] < 1.02 * least
        # Three steps go untimed, so the timed ones attend to 44 through 52 positions.
        position_bytes = layers * 2 * kv_heads * head * 2
        assert case["step_cache_bytes"] == case["concurrency"] * 48 * position_bytes


@pytest.mark.parametrize("family", ["qwen3_5", "qwen4_exp"])
def test_bench_counts_recurrent_state_and_only_the_chosen_rows(bench, tiny_model, family, device):
    model = tiny_model(family)
    config = json.loads((model / "config.json").read_text())
    flags = ("--repeats", 2, "--context", 200, "--concurrency", 3)
    (case,) = bench(model, *flags, device=device)["decode"]
    # Two delta layers in FP32 and one of attention, at 208 positions on average.
    matrix = 4 * config["linear_key_head_dim"] * config["linear_value_head_dim"]
    expected = 2 * config["linear_num_value_heads"] * matrix
    row = 2 * 2 * config["num_key_value_heads"] * config["head_dim"]
    expected += config.get("indexer_budget", 208) * row
    expected += (
        208 * 2 * config.get("indexer_head_dim", 0) / config.get("indexer_compress_ratio", 1)
    )
    assert case["step_cache_bytes"] == 3 * expected


@pytest.mark.parametrize(
    ("family", "numbers"),
    [
        ("gpt_oss", (24 + 208) * 2 * (64 + 64)),
        ("mimo_v2_flash", (208 + 2 * 70 * 2) * (192 + 128)),
        # The chosen latents, the index keys, and two layers of two matrices in FP32.
        ("glm5_next", 64 * 512 + 208 / 4 * 128 + 2 * 2 * 2 * 128 * 128),
        # Three windows, the chosen rows, all that pool 128 positions, and the index keys.
        ("deepseek_v4", (3 * 20 + 12 + 208 / 128) * 512 + 208 / 4 * 128),
    ],
)
def test_bench_counts_windows_and_pooled_rows(bench, tiny_model, family, numbers):
    """In numbers of 16 bits, at 208 positions on average."""
    (case,) = bench(tiny_model(family), "--context", 200, "--concurrency", 1)["decode"]
    assert case["step_cache_bytes"] == 2 * numbers


@pytest.mark.parametrize(
    ("flags", "section", "reason"),
    [
        (("--prefill", "64,4096"), "prefill", "needs 4097 positions, and the model has 4096"),
        (("--prefill", "255,256", "--max-model-len", 256), "prefill", "--max-model-len is 256"),
        (("--concurrency", "4,5", "--max-num-seqs", 4), "decode", "--max-num-seqs is 4"),
        (
            ("--concurrency", "64,65", "--max-num-seqs", 65, "--max-num-batched-tokens", 64),
            "decode",
            "--max-num-batched-tokens is 64",
        ),
        # Three pages, and streams that end exactly at the end of one.
        (
            ("--concurrency", "3,4", "--context", 51, "--kv-cache-memory-bytes", 100_000),
            "decode",
            "needs a cache of 256 tokens, not 192",
        ),
    ],
)
def test_bench_runs_what_just_fits_and_skips_the_rest(bench, tiny_model, flags, section, reason):
    fits, too_large = bench(tiny_model("llama"), "--repeats", 1, *flags)[section]
    assert fits["tokens_per_second"] > 0
    assert reason in too_large["skipped"]
    assert "tokens_per_second" not in too_large


def test_bench_warns_of_a_plan_that_is_long_for_a_cpu(nybble, tiny_model):
    command = [nybble, "bench", tiny_model("llama"), "--device", "cpu"]
    # The second prefill is skipped, so it does not count.
    assert "hours" not in run(*command, *QUICK, "--prefill", "64,1M").stderr
    command += ["--concurrency", "1,4", "--context", "100", "--prefill", "50", "--repeats", "100"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        line = next(line for line in process.stderr if "hours" in line or "run 1 of" in line)
        process.kill()
    assert "55000 prompt tokens" in line


AGENTS = ("--agents", 10, "--agent-context", 500, "--agent-turns", 2, "--long-prompt", 700)
AGENTS += ("--agent-input", 40, "--agent-output", 8, "--prefill-compute-share", 0.9)
# 55 pages. A conversation takes 8, and its snapshot 5 more.
SMALL_POOL = ("--kv-cache-memory-bytes", "3.5M", "--max-num-seqs", 8)


def test_agents_restore_from_ram_and_recompute_without_it(bench, tiny_model, device):
    def agents(ram):
        flags = (*AGENTS, *SMALL_POOL, "--max-model-len", 704, "--cache-ram", ram)
        return bench(tiny_model("qwen3_5_moe"), *flags, device=device)

    report = agents("64M")
    counts, restores = report["agents"], report["restores"]
    assert (counts["turns"], counts["restored_turns"], counts["recomputed_tokens"]) == (20, 20, 0)
    assert restores["count"] > 0
    rate = restores["bytes"] / restores["seconds"]
    assert restores["pinned_share"] == pytest.approx(rate / report["pinned_bytes_per_second"])

    report = agents(0)
    counts, restores = report["agents"], report["restores"]
    assert counts["restored_turns"] < counts["turns"] == 20
    assert 0 < counts["recomputed_tokens"] <= 10 * (411 + 459)  # all that the turns go on from
    assert restores["count"] == 0 and "pinned_share" not in restores


def test_agents_stream_beside_the_long_prompt(bench, tiny_model):
    model = tiny_model("qwen3_5_moe", max_position_embeddings=30_000)
    prompt = bench(model, *AGENTS, "--kv-cache-memory-bytes", "128M")["long_prompt"]
    assert prompt["streamed_throughout"] and prompt["streamed_tokens"] >= 2 * 3
    assert prompt["longest_gap_seconds"] > 0
    assert 0 < prompt["prefill_share"] <= 1 and prompt["prefill_share_setting"] == 0.9

    # The streams have room for two tokens, and the prompt takes eight steps.
    flags = ("--agent-output", 2, "--long-prompt", 500, "--max-model-len", 502)
    flags += ("--max-num-batched-tokens", 100)
    assert not bench(model, *AGENTS, *flags)["long_prompt"]["streamed_throughout"]


def test_agents_print_a_table_or_say_what_they_lack(nybble, tiny_model):
    command = (nybble, "bench", tiny_model("qwen3_5_moe"), "--device", "cpu", *AGENTS)
    command += ("--kv-cache-memory-bytes", "64M")
    assert "\n  turns restored      20 of 20\n" in run(*command).stdout
    for flags, way_out in [
        (("--agent-context", 96), "raise --agent-context"),
        (("--kv-cache-memory-bytes", "1M"), "raise --kv-cache-memory-bytes"),
        (("--max-model-len", 700), "lower --agent-context or --long-prompt"),
        (("--max-num-seqs", 2), "--max-num-seqs of at least 3"),
    ]:
        done = run(*command, *flags)
        assert (done.returncode, done.stdout) == (1, "")
        assert way_out in done.stderr.splitlines()[-1]


def test_bench_of_a_bare_config_needs_dummy_weights_and_says_so(nybble, tiny_model, tmp_path):
    shutil.copy(tiny_model("qwen3_moe") / "config.json", tmp_path)
    command = (nybble, "bench", tmp_path, "--device", "cpu", *QUICK, *POOL)
    refused = run(*command)
    assert (refused.returncode, refused.stdout) == (1, "")
    assert "--load-format dummy" in refused.stderr

    table = run(*command, "--load-format", "dummy", "--prefill", "none").stdout.splitlines()
    assert ", dummy, " in table[1]
    assert table[-3].split()[-3:] == ["experts/layer", "if", "uniform"]
    streams, total, each, *_, uniform = table[-1].split()
    assert (streams, uniform) == ("5", "9.2")
    assert float(total) == pytest.approx(5 * float(each), abs=0.5)
