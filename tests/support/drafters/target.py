"""The target in transformers, and the states that drafters take from it."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from support.drafters.cases import Case
from support.oracle import load_oracle
from support.tensors import read_tensors
from support.weights import Config

load = lru_cache(maxsize=4)(load_oracle)


@lru_cache(maxsize=4)
def read_weights(folder: Path) -> dict[str, Tensor]:
    stored = read_tensors(folder).items()
    return {name: torch.from_numpy(t.floats()) for name, t in stored if t.dtype == "BF16"}


def read_config(folder: Path) -> Config:
    return json.loads((folder / "config.json").read_text())


def decoder(folder: Path) -> Any:
    model = load(folder).model
    return getattr(model, "language_model", model)


def embed(case: Case, tokens: list[int]) -> Tensor:
    return decoder(case.reference / "target").embed_tokens(torch.tensor(tokens))


def head(case: Case, states: Tensor) -> Tensor:
    return load(case.reference / "target").lm_head(states)


def rms_norm(rows: Tensor, weight: Tensor, eps: float) -> Tensor:
    return nn.functional.rms_norm(rows, weight.shape, weight, eps)


@contextmanager
def outputs_of(modules: list[nn.Module]) -> Iterator[list[Tensor]]:
    """Each module's first result, without its batch dimension, in the order in which they run."""
    outputs = []

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        outputs.append((output[0] if isinstance(output, tuple) else output)[0])

    hooks = [module.register_forward_hook(keep) for module in modules]
    try:
        yield outputs
    finally:
        for hook in hooks:
            hook.remove()


def target_outputs(case: Case, modules: list[nn.Module], tokens: list[int]) -> list[Tensor]:
    with outputs_of(modules) as outputs:
        decoder(case.reference / "target")(torch.tensor([tokens]), use_cache=False)
    return outputs


def taps(case: Case, layers: list[int], tokens: list[int]) -> Tensor:
    """What those layers put out, side by side.

    Streams are averaged, but for Qwen's: there a tap is what the next block reads from them."""
    model = decoder(case.reference / "target")
    sources = list(model.layers)
    if case.family == "qwen4_exp":
        sources = [layer.attn_hyper_connection for layer in sources[1:]]
        sources.append(model.hyper_connection_mixer)
    outputs = target_outputs(case, [sources[layer] for layer in layers], tokens)
    return torch.cat([rows.mean(1) if rows.ndim == 3 else rows for rows in outputs], -1)
