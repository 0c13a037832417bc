"""NVFP4 and MXFP4 from their definitions, sharing no code with the program under test."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from support.tensors import Floats, Tensor, Tensors

Codes = NDArray[np.uint8]

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=np.float32)
SIGNED_E2M1 = np.concatenate([E2M1, -E2M1])
E4M3 = np.array(
    [
        code * 2.0**-9 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10)
        for code in range(127)
    ],
    dtype=np.float32,
)
E8M0 = np.exp2(np.arange(-127, 128)).astype(np.float32)


def nearest_code(magnitudes: Floats, values: Floats) -> Codes:
    """The index of the nearest of the rising `values`, and the even one at a tie."""
    codes = np.zeros(magnitudes.shape, dtype=np.uint8)
    for lower, midpoint in enumerate((values[:-1] + values[1:]) / 2):
        codes += magnitudes >= midpoint if lower % 2 else magnitudes > midpoint
    return codes


def largest_in_groups(groups: Floats) -> Floats:
    """By halving, which is many times faster in numpy than a max over a short axis."""
    largest = np.abs(groups)
    while largest.shape[-1] > 1:
        largest = np.maximum(largest[..., 0::2], largest[..., 1::2])
    return largest


def e2m1_codes(scaled: Floats) -> Codes:
    signs = (scaled < 0).astype(np.uint8) * np.uint8(8)
    return nearest_code(np.abs(scaled), E2M1) | signs


def packed(codes: Codes) -> Codes:
    rows = codes.reshape(len(codes), -1)
    return rows[:, 0::2] | rows[:, 1::2] << 4


def unpacked(values: Codes, group: int) -> Codes:
    return np.stack([values & 15, values >> 4], axis=-1).reshape(len(values), -1, group)


@dataclass(frozen=True)
class Nvfp4:
    codes: Codes  # [rows, groups, 16]
    scales: Codes  # [rows, groups, 1]
    global_scale: np.float32

    @staticmethod
    def of(weight: Floats) -> "Nvfp4":
        """As ModelOpt rounds: each group's largest becomes 6."""
        groups = weight.reshape(weight.shape[0], -1, 16)
        largest = largest_in_groups(groups)
        global_scale = largest.max() / np.float32(6 * 448)
        wanted = np.maximum(largest / (6 * global_scale), E4M3[1])
        scales = nearest_code(np.where(largest == 0, np.float32(1), wanted), E4M3)
        return Nvfp4(e2m1_codes(groups / (E4M3[scales] * global_scale)), scales, global_scale)

    def floats(self) -> Floats:
        groups = SIGNED_E2M1.take(self.codes) * E4M3[self.scales] * self.global_scale
        return groups.reshape(len(groups), -1)

    def modelopt_tensors(self, module: str) -> Tensors:
        return {
            f"{module}.weight": Tensor("U8", packed(self.codes)),
            f"{module}.weight_scale": Tensor("F8_E4M3", self.scales[:, :, 0]),
            f"{module}.weight_scale_2": Tensor.of(np.array(self.global_scale), "F32"),
            f"{module}.input_scale": Tensor.of(np.array(0.01), "F32"),
        }


def squared_errors(columns: Floats, scales: Floats) -> Floats:
    """Of each group, summed in order. `columns` is [element, group]."""
    errors = np.zeros_like(scales)
    inverses = 1 / scales
    for magnitudes in columns:
        sizes = np.minimum(magnitudes * inverses, 6)
        spacings = np.float32(0.5) * (1 + (sizes > 2) + 2 * (sizes > 4)).astype(np.float32)
        errors += np.square(magnitudes - scales * (np.rint(sizes / spacings) * spacings))
    return errors


def least_error_scales(groups: Floats, scales: Floats, tries: int) -> Codes:
    """For each group the best of the rising `scales`, from 1 up, and at a tie the lowest.

    It tries that many, from the last that is at most a third of the group's largest, downwards.
    """
    columns = np.abs(groups).reshape(-1, groups.shape[-1]).T.copy()
    highest = np.searchsorted(scales, columns.max(axis=0) / 3, side="right") - 1
    candidates = np.maximum(highest + np.arange(1 - tries, 1)[:, None], 1)
    errors = np.stack([squared_errors(columns, scales[row]) for row in candidates])
    best = np.take_along_axis(candidates, errors.argmin(axis=0)[None], axis=0)
    return best.astype(np.uint8).reshape(*groups.shape[:-1], 1)


def searched_nvfp4(weight: Floats, largest: float) -> Nvfp4:
    """`largest` is the largest magnitude among the weights that share the global scale."""
    global_scale = np.float32(2.0 ** (math.floor(math.log2(largest)) - 10))
    groups = weight.reshape(len(weight), -1, 16) / global_scale
    scales = least_error_scales(groups, E4M3, tries=14)
    return Nvfp4(e2m1_codes(groups / E4M3[scales]), scales, global_scale)


@dataclass(frozen=True)
class Mxfp4:
    codes: Codes  # [rows, groups, 32]
    scales: Codes  # [rows, groups, 1]

    @staticmethod
    def of(weight: Floats) -> "Mxfp4":
        groups = weight.reshape(len(weight), -1, 32)
        scales = least_error_scales(groups, E8M0, tries=3)
        return Mxfp4(e2m1_codes(groups / E8M0[scales]), scales)

    def floats(self) -> Floats:
        groups = SIGNED_E2M1.take(self.codes) * E8M0[self.scales]
        return groups.reshape(len(groups), -1)


PROJECTIONS = [
    "([qkvo]|gate|up|down|out)_proj",
    "in_proj_(qkv|z)",
    "q_[ab]_proj|kv_a_proj_with_mqa",
    r"w[123]|attn\.(wq_[ab]|wkv|wo_[ab])",
]


def is_projection(name: str) -> bool:
    """What --quantization rounds, given experts that are stored one by one."""
    return bool(re.search(rf"\.({'|'.join(PROJECTIONS)})\.weight$", name))


def fused_with(name: str) -> str:
    """The same for all the projections that run as one matrix."""
    fused = r"\.([qkv]_proj|gate_proj|up_proj|w[13]|in_proj_(qkv|z))\.weight$"
    return re.sub(fused, ".fused", name)


def searched(tensors: Tensors, quantization: str) -> dict[str, Nvfp4 | Mxfp4]:
    """What --quantization should make of the projections."""
    weights = {name: tensors[name].floats() for name in filter(is_projection, tensors)}
    if quantization == "mxfp4":
        return {name: Mxfp4.of(weight) for name, weight in weights.items()}
    largest: dict[str, float] = {}
    for name, weight in weights.items():
        largest[fused_with(name)] = max(largest.get(fused_with(name), 0), np.abs(weight).max())
    return {
        name: searched_nvfp4(weight, largest[fused_with(name)]) for name, weight in weights.items()
    }


def quantized(tensors: Tensors, quantization: str) -> Tensors:
    """The tensors with those projections, in F32."""
    rounded = searched(tensors, quantization)
    return tensors | {name: Tensor("F32", weight.floats()) for name, weight in rounded.items()}


def read_weight(tensors: Tensors, module: str) -> Nvfp4 | Mxfp4:
    """From the dialect of compressed-tensors."""
    values = tensors[f"{module}.weight_packed"].data
    scales = tensors[f"{module}.weight_scale"].data[:, :, None]
    if divisor := tensors.get(f"{module}.weight_global_scale"):
        return Nvfp4(unpacked(values, 16), scales, 1 / divisor.data[0])
    return Mxfp4(unpacked(values, 32), scales)


def modelopt_config(ignore: list[str]) -> dict[str, Any]:
    return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignore}


def modelopt_checkpoint(tensors: Tensors, names: list[str]) -> tuple[Tensors, Tensors]:
    """The tensors with the named weights in ModelOpt's NVFP4, and the same values in F32."""
    stored = dict(tensors)
    values = dict(tensors)
    for name in names:
        weight = Nvfp4.of(tensors[name].floats())
        stored |= weight.modelopt_tensors(name.removesuffix(".weight"))
        values[name] = Tensor("F32", weight.floats())
    return stored, values
