"""FP8 checkpoints from their makers' descriptions, sharing no code with the program under test."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from support.families import tiny_tensors
from support.fp4 import E4M3, E8M0, Codes, is_projection, nearest_code
from support.fp4_dialects import Checkpoint
from support.tensors import Floats, Tensor, Tensors
from support.tiny import tiny_config
from support.weights import Config

WHOLE = 1 << 20


@dataclass(frozen=True)
class Dialect:
    block: tuple[int, int]
    suffix: str
    dtype: str
    settings: Config
    shape: Callable[[int, int], tuple[int, ...]] = lambda down, across: (down, across)

    def round(self, weight: Floats) -> tuple[Codes, Tensor, Floats]:
        """The bytes, their scales, and the values that those stand for."""
        rows, columns = (np.arange(size) for size in weight.shape)
        largest = np.maximum.reduceat(np.abs(weight), rows[:: self.block[0]], axis=0)
        wanted = np.maximum.reduceat(largest, columns[:: self.block[1]], axis=1) / np.float32(448)
        if self.dtype in ("U8", "F8_E8M0"):
            stored = Tensor(self.dtype, np.searchsorted(E8M0, wanted).clip(1).astype(np.uint8))
            scales = E8M0[stored.data]
        else:
            stored = Tensor.of(wanted, self.dtype)
            scales = stored.floats()
        spread = scales[rows // self.block[0]][:, columns // self.block[1]]
        codes = nearest_code(np.abs(weight) / spread, E4M3)
        values = np.copysign(E4M3[codes] * spread, weight)
        signs = np.signbit(weight).astype(np.uint8) * np.uint8(128)
        shaped = stored.data.reshape(self.shape(*scales.shape))
        return codes | signs, Tensor(self.dtype, shaped), values


SPARED = ["lm_head", "in_proj_a", "in_proj_b"]


def modelopt(algorithm: str) -> Config:
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": SPARED}


def blocks(side: int) -> Config:
    return {"quant_method": "fp8", "weight_block_size": [side, side], "ignored_layers": SPARED}


BY_CHANNEL = {"type": "float", "num_bits": 8, "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": BY_CHANNEL}},
    "ignore": ["lm_head"],
}

MXFP8 = Dialect((1, 32), "weight_scale", "U8", modelopt("MXFP8"))
DIALECTS = {
    "mxfp8": MXFP8,
    "tensor": Dialect((WHOLE, WHOLE), "weight_scale", "F32", modelopt("FP8"), lambda *_: ()),
    "channel": Dialect(
        (1, WHOLE), "weight_scale", "F32", modelopt("FP8_PER_CHANNEL_PER_TOKEN"), lambda n, _: (n,)
    ),
    "compressed": Dialect((1, WHOLE), "weight_scale", "F16", COMPRESSED),
    "modelopt_block": Dialect(
        (128, 128), "weight_scale", "F32", modelopt("FP8_PB_WO"), lambda n, k: (n, 1, k, 1)
    ),
    "block": Dialect((128, 128), "weight_scale_inv", "BF16", blocks(128)),
    "small_block": Dialect((32, 32), "weight_scale_inv", "F32", blocks(32)),
    "deepseek": Dialect((32, 32), "scale", "F8_E8M0", blocks(32)),
}


def with_fp8(
    stored: Tensors, values: Tensors, names: list[str], dialect: Dialect, seed: int = 0
) -> None:
    """Rounds these weights in both. They are made uneven first, so that a wrong scale shows."""
    random = np.random.default_rng(seed)
    for name in names:
        weight = values[name].floats()
        for axis, size in enumerate(weight.shape):
            gains = random.uniform(0.5, 1.5, -(-size // 32)).astype(np.float32).repeat(32)[:size]
            weight = weight * np.expand_dims(gains, 1 - axis)
        codes, scales, rounded = dialect.round(weight)
        stored[name] = Tensor("F8_E4M3", codes)
        stored[name.removesuffix("weight") + dialect.suffix] = scales
        values[name] = Tensor("F32", rounded)


def fp8_model(family: str, name: str, **settings: Any) -> tuple[Checkpoint, Checkpoint]:
    """A model with its projections in this dialect, and its values in F32."""
    config = tiny_config(family, **settings)
    values = tiny_tensors(config)
    stored = dict(values)
    with_fp8(stored, values, list(filter(is_projection, values)), DIALECTS[name])
    checkpoint = Checkpoint(config, stored).with_settings(DIALECTS[name].settings)
    return checkpoint, Checkpoint(config, values)


def stack_experts(tensors: Tensors, experts: int) -> Tensors:
    """As transformers holds block FP8."""
    stacked = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for router in [name for name in tensors if name.endswith(".gate.weight")]:
        scope = router.removesuffix("gate.weight") + "experts"
        for fused, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            for suffix in ("", "_scale_inv"):
                members = [
                    [tensors[f"{scope}.{expert}.{part}_proj.weight{suffix}"] for part in parts]
                    for expert in range(experts)
                ]
                data = np.stack([np.concatenate([part.data for part in one]) for one in members])
                stacked[f"{scope}.{fused}{suffix}"] = Tensor(members[0][0].dtype, data)
    return stacked
