"""A next-token layer, run as a one-layer model of its family whose input is replaced.

Row p has position p, and is made of the state at p and the token at p + 1.
"""

from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from support.drafters import target
from support.drafters.cases import FUSIONS, Case
from support.weights import is_hybrid


def handing_over(case: Case, model: Any) -> Any:
    """The module whose output a draft step takes, in the target and in the drafter alike."""
    return model.layers[-1] if case.family in ("qwen4_exp", "deepseek_v4") else model.norm


def fuse(case: Case, states: Tensor, tokens: list[int]) -> Tensor:
    config, weights = target.read_config(case.model), target.read_weights(case.model)
    embedding_norm, state_norm, *projections = (
        weights[f"{module}.weight"] for module in FUSIONS[case.family]
    )
    eps, offset = config["rms_norm_eps"], int(is_hybrid(config))
    embedded = target.rms_norm(target.embed(case, tokens), embedding_norm + offset, eps)
    # Qwen's streams lie side by side and so share one mean square. DeepSeek's have one each.
    normed = target.rms_norm(states, state_norm + offset, eps)
    if len(projections) == 1:
        return torch.cat([embedded, normed], -1) @ projections[0].T
    streams = normed.reshape(len(tokens), -1, config["hidden_size"]) @ projections[1].T
    return (streams + (embedded @ projections[0].T)[:, None]).reshape(states.shape)


def with_plain_residual(layer: Any, rows: Tensor, _: Tensor, **inputs: Any) -> Any:
    """GLM's drafter has no streams. The one returned is its own mean."""
    rows = rows + layer.self_attn(layer.input_layernorm(rows), inputs["attention_mask"])[0]
    rows = rows + layer.mlp(layer.post_attention_layernorm(rows))
    return rows[:, :, None], None


def step(case: Case, states: Tensor, tokens: list[int]) -> tuple[Tensor, Tensor]:
    """The last row's scores, and the state that it hands to the next step."""
    model = target.decoder(case.reference / "stack")
    layer, rows = model.layers[0], fuse(case, states, tokens)[None]
    usual = layer.forward

    def with_rows(_: Tensor, **inputs: Any) -> Any:
        return usual(rows, **inputs)

    is_plain = case.family == "glm5_next"
    forward = partial(with_plain_residual, layer, rows) if is_plain else with_rows
    with (
        patch.object(layer, "forward", forward),
        target.outputs_of([handing_over(case, model)]) as handed,
    ):
        output = model(torch.tensor([tokens]), use_cache=False).last_hidden_state
    return target.head(case, output[0, -1]), handed[0][-1:]


def scores(case: Case, tokens: list[int], drafts: list[int]) -> Tensor:
    source = handing_over(case, target.decoder(case.reference / "target"))
    (states,) = target.target_outputs(case, [source], tokens[:-1])
    rows = []
    for drawn in range(len(drafts)):
        row, state = step(case, states, tokens[1:] + drafts[:drawn])
        rows.append(row)
        states = torch.cat([states, state])
    return torch.stack(rows)
