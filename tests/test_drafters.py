"""Each drafter against PyTorch. A wrong one would only be slow, so no answer could show it."""

import json
import subprocess

import numpy as np
import pytest

from support import drafters
from support.oracle import random_prompt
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
