"""Log-probabilities from a server and from transformers in FP32, and how far apart they are."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.server import Server
from support.tiny import END_TOKEN, TOKENIZER_SIZE

Logprobs = NDArray[np.float64]
Rounding = Callable[[Any], Any]  # of a torch tensor


@dataclass(frozen=True)
class Scored:
    """A prompt and its answer, with the log-probability of each token but the first."""

    tokens: list[int]
    logprobs: Logprobs
    generated: int

    def errors(self, expected: Logprobs) -> tuple[Logprobs, Logprobs]:
        """Those that came from prompt rows, and those from generated rows."""
        errors = np.abs(self.logprobs - expected)
        # The answer's first token still comes from the prompt's last row.
        first_decoded = len(errors) - self.generated + 1
        return errors[:first_decoded], errors[first_decoded:]


def random_prompt(length: int, vocabulary: int) -> list[int]:
    return [int(token) for token in np.random.default_rng(length).integers(vocabulary, size=length)]


def prompt_with_ends(length: int) -> list[int]:
    """For a tiny model. N-grams start anew after the end token: it comes alone, twice running, one
    token apart, on both sides of a page's edge, and last."""
    prompt = random_prompt(length, TOKENIZER_SIZE)
    for position in (1, 20, 21, 40, 42, 63, 128, 191, length - 1):
        if position < length:
            prompt[position] = END_TOKEN
    return prompt


def score(server: Server, prompt: list[int], generated: int) -> Scored:
    choice = server.complete(
        prompt,
        max_tokens=generated,
        ignore_eos=True,
        temperature=1,
        seed=1,
        echo=True,
        logprobs=0,
        return_token_ids=True,
    )["choices"][0]
    tokens = prompt + choice["token_ids"]
    first, *logprobs = choice["logprobs"]["token_logprobs"]
    assert first is None
    assert len(tokens) == len(prompt) + generated == len(logprobs) + 1
    return Scored(tokens, np.array(logprobs, dtype=np.float64), generated)


def load_oracle(folder: Path) -> Any:
    """Fails unless transformers knows every tensor of the folder, and misses none."""
    import torch
    import transformers

    torch.set_num_threads(1)  # on models this small, more threads mostly wait for each other
    transformers.logging.disable_progress_bar()
    # GLM has no class without its vision tower, of which the folders have no weights.
    has_tower = json.loads((folder / "config.json").read_text())["model_type"] == "glm5_next"
    auto = (
        transformers.AutoModelForImageTextToText if has_tower else transformers.AutoModelForCausalLM
    )
    model, report = auto.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager", output_loading_info=True
    )
    if has_tower:
        report["missing_keys"] = [key for key in report["missing_keys"] if ".visual." not in key]
    assert not any(report.values()), report
    return model.requires_grad_(False)


def oracle_logprobs(model: Any, tokens: list[int]) -> Logprobs:
    import torch

    ids = torch.tensor(tokens)
    logits = model(ids[None, :-1], use_cache=False).logits[0]
    chosen = torch.log_softmax(logits, dim=-1).gather(1, ids[1:, None])
    return np.array(chosen[:, 0].tolist())


@dataclass(frozen=True)
class Tolerance:
    """On absolute differences in nats. `tail` holds for all but the worst `outliers` of them."""

    mean: float
    tail: float
    outliers: float = 0

    def measure(self, errors: Logprobs) -> tuple[float, float]:
        return float(errors.mean()), float(np.quantile(errors, 1 - self.outliers))

    def allows(self, errors: Logprobs) -> bool:
        mean, tail = self.measure(errors)
        return mean <= self.mean and tail <= self.tail

    def check(self, scored: Scored, expected: Logprobs) -> None:
        for phase, errors in zip(("prefill", "decode"), scored.errors(expected), strict=True):
            if len(errors) > 0:
                mean, tail = self.measure(errors)
                report = f"mean {mean:.2g} of {self.mean:.2g}, tail {tail:.2g} of {self.tail:.2g}"
                print(f"{phase}: {report}")
                assert self.allows(errors), f"{phase}: {report}"


# With --dtype float32, only the order of FP32 sums differs.
TIGHT = Tolerance(mean=5e-5, tail=5e-4)


def to_bf16(rows: Any) -> Any:
    return rows.bfloat16().float()


def to_int8(rows: Any) -> Any:
    groups = rows.unflatten(-1, (-1, 32))
    steps = groups.abs().amax(dim=-1, keepdim=True).clamp_min(1e-30) / 127
    return ((groups / steps).round() * steps).flatten(-2)


def activation_rounding(device: str, fp4: bool) -> Rounding:
    """The coarsest that the default arithmetic may use."""
    return to_int8 if device == "cpu" and fp4 else to_bf16


def rounding_tolerance(
    model: Any, tokens: list[int], exact: Logprobs, rounding: Rounding
) -> Tolerance:
    """A small multiple of what rounding its activations does to transformers itself.

    It rounds where a device may: every projection's input, and in BF16 what is projected for a
    mixer, an n-gram layer or a GELU, and the queries and keys again after RoPE. A vision tower's
    convolutions are projections too. The effect differs severalfold between models, so one fixed
    bound would let mistakes pass. The outliers are for tokens where it decides a near tie of a
    router or an indexer.
    """
    import torch

    narrow = re.compile("[qkv]_proj|in_proj|key_proj|value_proj|visual.*(qkv|fc1|downsample)")
    narrowed = {id(weight) for name, weight in model.named_parameters() if narrow.search(name)}

    class Rounded(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func in (torch.nn.functional.linear, torch.conv2d, torch.conv3d):
                output = func(rounding(args[0]), *args[1:])
                return to_bf16(output) if id(args[1]) in narrowed else output
            if func is torch.nn.functional.scaled_dot_product_attention:
                args = (*map(to_bf16, args[:3]), *args[3:])
            if func in (torch.Tensor.matmul, torch.bmm) and args[1].shape[-2] > 1:
                args = (rounding(args[0]), args[1])  # gpt-oss's experts, DeepSeek's groups
            if func is torch.matmul and args[0].shape[-1] > 4:  # indexers, and attention with sinks
                args = tuple(map(to_bf16, args))
            return func(*args, **(kwargs or {}))

    with Rounded():
        errors = np.abs(oracle_logprobs(model, tokens) - exact)
    # An indexer's ties move nearly a tenth of the tokens. The percentile must lie clear of those,
    # or it jumps between the two kinds of error from one prompt to the next.
    outliers = 0.15 if any("indexer" in name for name, _ in model.named_parameters()) else 0.05
    return Tolerance(2 * errors.mean(), 3 * float(np.quantile(errors, 1 - outliers)), outliers)


def check_tightly(model: Any, scored: Scored) -> None:
    TIGHT.check(scored, oracle_logprobs(model, scored.tokens))


def settle_ties(model: Any, scored: Scored, rounding: Rounding) -> tuple[Tolerance, Logprobs]:
    """The bound where rounding changes no router's choice, which is far tighter, and the oracle's
    figures if its routers decide each near tie in the way that fits the scored ones better."""
    from support.ties import Routers, Tie, near_ties

    with Routers() as choices:
        expected = oracle_logprobs(model, scored.tokens)
    with Routers(like=choices) as rounded:
        tolerance = rounding_tolerance(model, scored.tokens, expected, rounding)
    swapped: list[Tie] = []
    for tie in near_ties(choices, rounded):
        with Routers([*swapped, tie]):
            other = oracle_logprobs(model, scored.tokens)
        if np.abs(scored.logprobs - other).sum() < np.abs(scored.logprobs - expected).sum():
            swapped.append(tie)
            expected = other
    print(f"ties that went the other way: {swapped}")
    return tolerance, expected


def check_within_rounding(model: Any, scored: Scored, rounding: Rounding) -> None:
    """With routers, the first bound depends on how many ties rounding happens to turn, here and on
    the device. The second does not, but it takes a pass of the model for each tie."""
    expected = oracle_logprobs(model, scored.tokens)
    tolerance = rounding_tolerance(model, scored.tokens, expected, rounding)
    if not all(tolerance.allows(errors) for errors in scored.errors(expected) if len(errors) > 0):
        tolerance, expected = settle_ties(model, scored, rounding)
    tolerance.check(scored, expected)
