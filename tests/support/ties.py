"""Lets transformers' routers choose otherwise where two experts all but tie.

Rounding decides such a tie, and either choice is right. In a tiny model the other one makes that
token's error a hundred times the usual, so a few of them outweigh all the other errors together.
"""

from collections.abc import Collection, Sequence
from typing import Any

import torch

Tie = tuple[int, int]  # a token's position, and which router

# A tie is a gap within so many times the median of what rounding does to that router's gaps.
REACH = 8


class Routers(torch.overrides.TorchFunctionMode):
    """For one pass of a model. Routers call torch.topk, whereas indexers call a tensor's method."""

    def __init__(self, swapped: Collection[Tie] = (), like: "Routers | None" = None) -> None:
        """Where `swapped`, the runner-up replaces the last choice. Or all choose `like` others."""
        super().__init__()
        self.swapped, self.like = swapped, like
        self.orders: list[Any] = []
        self.gaps: list[Any] = []  # from each token's last choice to its runner-up

    def __torch_function__(
        self, func: Any, _: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is not torch.topk or result.indices.shape == args[0].shape:
            return result
        scores, count, router = args[0], result.indices.shape[-1], len(self.orders)
        order = self.like.orders[router] if self.like else scores.argsort(descending=True)
        for position in (position for position, which in self.swapped if which == router):
            order[position, [count - 1, count]] = order[position, [count, count - 1]]
        ranked = scores.gather(-1, order)
        self.orders.append(order)
        self.gaps.append(ranked[:, count - 1] - ranked[:, count])
        return torch.return_types.topk((ranked[:, :count].clone(), order[:, :count]))


def near_ties(exact: Routers, rounded: Routers) -> list[Tie]:
    """In the order of their positions. `rounded` has chosen like `exact`."""
    ties = []
    for router, (gaps, moved) in enumerate(zip(exact.gaps, rounded.gaps, strict=True)):
        is_near = gaps <= REACH * (moved - gaps).abs().median()
        ties += [(position, router) for position in is_near.nonzero().flatten().tolist()]
    return sorted(ties)
