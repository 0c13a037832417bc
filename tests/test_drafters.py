"""Each drafter against PyTorch. A wrong one would only be slow, so no answer could show it."""

import json
import subprocess

import numpy as np
import pytest

from support import drafters
from support.oracle import random_prompt
from support.tiny import TOKENIZER_SIZE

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
