"""Tiny targets with a drafter each, and what that drafter should score, in FP32 with no cache.

The last of `tokens` has just been sampled, so the target has read the others. Torch is imported
only when it is needed.
"""

from typing import Any

from support.drafters.cases import CASES, Case, write_case

__all__ = ["CASES", "Case", "confidences", "draft_scores", "write_case"]


def draft_scores(case: Case, tokens: list[int], drafts: list[int]) -> Any:
    """Row j has the scores that draft j is drawn from, once drafts[:j] have been drawn."""
    from support.drafters import blocks, mtp

    return (mtp if case.method == "mtp" else blocks).scores(case, tokens, drafts)


def confidences(case: Case, tokens: list[int], drafts: list[int]) -> Any:
    """DSpark's estimate of each draft's chance of being accepted."""
    from support.drafters import blocks

    return blocks.confidences(case, tokens, drafts)
