"""Each drafter against PyTorch. A wrong one would only be slow, so no answer could show it."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from support import drafters, fp4, fp4_dialects, fp8
from support.fp4_dialects import BLOCK_FP8, Checkpoint
from support.oracle import random_prompt
from support.tensors import Tensor, read_tensors
from support.tiny import TOKENIZER_SIZE
from support.weights import LOGIT_SIZE

PROMPT_LENGTH = 170
TOKENS = random_prompt(PROMPT_LENGTH + 36, TOKENIZER_SIZE)
TOLERANCE = 2e-4


@pytest.fixture(scope="module", params=drafters.CASES)
def case(request, tmp_path_factory):
    return drafters.write_case(request.param, tmp_path_factory.mktemp(request.param))


def draw_drafts(build_dir, case, device="cpu", ranks=1):
    arguments = [case.model, case.drafter or "", device, ranks, PROMPT_LENGTH, *TOKENS]
    command = [build_dir / "tests" / "draw_drafts", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert f"speculation: {case.method}," in result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def test_drafts_agree_with_pytorch(build_dir, case):
    """After right and wrong drafts, across a page's end, and beside another sequence."""
    steps = draw_drafts(build_dir, case)
    assert {len(step["tokens"]) for step in steps} == set(range(1, 8))
    for step in steps:
        context = TOKENS[: step["position"]]
        expected = drafters.draft_scores(case, context, step["tokens"]).numpy()
        np.testing.assert_allclose(step["last_logits"], expected[-1], atol=TOLERANCE)
        assert step["tokens"] == expected.argmax(-1).tolist()
        rated = case.method == "dspark"
        confidences = drafters.confidences(case, context, step["tokens"]) if rated else []
        np.testing.assert_allclose(step["confidences"], confidences, atol=TOLERANCE)


@pytest.mark.parametrize(("device", "ranks"), [("reference", 1), ("cpu", 3)])
def test_drafts_are_alike_on_other_devices(build_dir, case, device, ranks):
    others = draw_drafts(build_dir, case, device, ranks)
    for step, other in zip(draw_drafts(build_dir, case), others, strict=True):
        assert (other["position"], other["tokens"]) == (step["position"], step["tokens"])
        np.testing.assert_allclose(other["last_logits"], step["last_logits"], atol=TOLERANCE)


BLOCKS = fp8.Dialect((128, 128), "weight_scale_inv", "F32", BLOCK_FP8)
DEEPSEEKS_BLOCKS = fp8.Dialect((128, 128), "scale", "F8_E8M0", BLOCK_FP8)
DEEPSEEKS_DENSE = r"attn\.(wq_[ab]|wkv|wo_[ab])|shared_experts\.w.|(\.[eh]|main)_proj"
# Which modules are in block FP8, how that is stored, and the kind and dialect of FP4 experts.
QUANTIZED = {
    "deepseek_v4-mtp": (DEEPSEEKS_DENSE, DEEPSEEKS_BLOCKS, (fp4.Mxfp4, "deepseek")),
    "deepseek_v4-dspark": (DEEPSEEKS_DENSE, DEEPSEEKS_BLOCKS, (fp4.Mxfp4, "deepseek")),
    "glm5_next-mtp": (r"mlp\..*_proj|q_[ab]_proj|_mqa", BLOCKS, None),
    "qwen3_5_moe-mtp": (r"self_attn\..*_proj", BLOCKS, (fp4.Nvfp4, "modelopt")),
    "mimo_v2_flash-mtp": (r"mlp\..*_proj", BLOCKS, None),
    "glm5_next-dflash2": (r"_proj|^fc", BLOCKS, None),
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_quantized_drafter_drafts_as_its_values_do(build_dir, case_of, tmp_path, name):
    case, (dense, blocks, experts) = case_of(name), QUANTIZED[name]
    part = "drafter" if case.drafter else "model"
    source = getattr(case, part)
    config = json.loads((source / "config.json").read_text())
    stored, values = dict(read_tensors(source)), dict(read_tensors(source))
    own = [key for key in values if case.drafter or re.search(r"mtp\.|layers\.3\.", key)]
    in_fp8 = list(filter(re.compile(rf"({dense})\.weight").search, own))
    in_fp4 = [key for key in own if experts and ".experts." in key]
    assert in_fp8 and bool(in_fp4) == bool(experts)
    fp8.with_fp8(stored, values, in_fp8, blocks)
    for key in in_fp4:
        kind, dialect = experts
        weight = kind.of(values[key].floats())
        stored |= fp4_dialects.DIALECTS[dialect].tensors(key.removesuffix(".weight"), weight)
        values[key] = Tensor("F32", weight.floats())

    quantized = Checkpoint(config, stored).with_settings(BLOCK_FP8).write(tmp_path / "quantized")
    plain = Checkpoint(config, values).write(tmp_path / "plain")
    runs = [draw_drafts(build_dir, replace(case, **{part: path})) for path in (quantized, plain)]
    for step, expected in zip(*runs, strict=True):
        assert step["tokens"] == expected["tokens"]
        np.testing.assert_allclose(step["last_logits"], expected["last_logits"], atol=TOLERANCE)


@pytest.fixture(scope="module", params=drafters.CASES)
def gpu_case(request, has_gpu, tmp_path_factory):
    """In BF16, the tiny GLM would choose other rows or experts in most steps. So it takes all."""
    if not has_gpu:
        pytest.skip("nybble finds no GPU")
    name = request.param
    settings = {"index_topk": 256, "num_experts_per_tok": 8} if name.startswith("glm") else {}
    return drafters.write_case(name, tmp_path_factory.mktemp(name), **settings)


def errors_of_step(case, step):
    """Of the last logits, and of the worst choice of a draft: in deviations of the right logits."""
    expected = drafters.draft_scores(case, TOKENS[: step["position"]], step["tokens"]).numpy()
    got, last = np.array(step["last_logits"]), expected[-1]
    # DFlash2 bans all but its candidates, of which rounding may change the last.
    kept = np.isfinite(got) & np.isfinite(last)
    chosen = expected[range(len(expected)), step["tokens"]]
    errors = np.sqrt(np.mean((got[kept] - last[kept]) ** 2)), np.max(expected.max(-1) - chosen)
    # The few best lie closer together than logits do.
    deviation = last.std() if np.isfinite(last).all() else LOGIT_SIZE
    return np.array(errors) / deviation


@pytest.mark.parametrize(
    ("kind", "ranks", "allowed"), [("cuda", 1, 0.1), ("cuda", 2, 0.1), ("cuda-4-bit", 1, 0.15)]
)
def test_a_gpus_drafts_agree_with_pytorch(build_dir, gpu_case, kind, ranks, allowed):
    """Rounding may change a step's experts or chosen rows, so a few steps may be further off."""
    case = gpu_case
    steps = draw_drafts(build_dir, case, kind, ranks)
    assert {len(step["tokens"]) for step in steps} == set(range(1, 8))
    errors = np.array([errors_of_step(case, step) for step in steps])
    # A choice errs by the difference of two logits' errors, and the worst of seven counts.
    assert (np.sort(errors, axis=0)[-3] < [allowed, 3 * allowed]).all(), errors
    if case.method == "dspark":
        for step in steps:
            expected = drafters.confidences(case, TOKENS[: step["position"]], step["tokens"])
            np.testing.assert_allclose(step["confidences"], expected, atol=0.1)
