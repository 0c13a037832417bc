"""A tiny model's experts in each dialect of FP4, written from the dialects' descriptions."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from support.families import tiny_tensors
from support.fp4 import Mxfp4, Nvfp4, modelopt_config, packed
from support.tensors import Tensor, Tensors
from support.tiny import tiny_config, write_model
from support.weights import Config

NOT_EXPERTS = ["lm_head", "self_attn", "linear_attn", "shared_expert"]


def in_modelopt(module: str, weight: Nvfp4) -> Tensors:
    return weight.modelopt_tensors(module)


def in_packed_nvfp4(module: str, weight: Nvfp4) -> Tensors:
    return {
        f"{module}.weight_packed": Tensor("U8", packed(weight.codes)),
        f"{module}.weight_scale": Tensor("F8_E4M3", weight.scales[:, :, 0]),
        f"{module}.weight_global_scale": Tensor.of(np.array([1 / weight.global_scale]), "F32"),
        f"{module}.input_global_scale": Tensor.of(np.array([100]), "F32"),
    }


def mxfp4_as(values: str, values_dtype: str, scales: str, scales_dtype: str) -> Any:
    return lambda module, weight: {
        f"{module}.{values}": Tensor(values_dtype, packed(weight.codes)),
        f"{module}.{scales}": Tensor(scales_dtype, weight.scales[:, :, 0]),
    }


def compressed_tensors_config(group_size: int) -> Config:
    name, strategy = {16: ("nvfp4", "tensor_group"), 32: ("mxfp4", "group")}[group_size]
    weights = {"type": "float", "num_bits": 4, "group_size": group_size, "strategy": strategy}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{name}-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": [f"re:.*{name}" for name in NOT_EXPERTS] + ["re:.*gate$"],
    }


@dataclass(frozen=True)
class Dialect:
    kind: type[Nvfp4] | type[Mxfp4]
    tensors: Callable[[str, Any], Tensors]
    settings: Config


PLAIN_MXFP4 = mxfp4_as("weight", "U8", "weight_scale", "U8")
BLOCK_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}

DIALECTS = {
    "modelopt": Dialect(Nvfp4, in_modelopt, modelopt_config(NOT_EXPERTS)),
    "packed_nvfp4": Dialect(Nvfp4, in_packed_nvfp4, compressed_tensors_config(16)),
    "packed_mxfp4": Dialect(
        Mxfp4, mxfp4_as("weight_packed", "U8", "weight_scale", "U8"), compressed_tensors_config(32)
    ),
    "deepseek": Dialect(
        Mxfp4, mxfp4_as("weight", "I8", "scale", "F8_E8M0"), BLOCK_FP8 | {"expert_dtype": "fp4"}
    ),
    "mimo": Dialect(Mxfp4, PLAIN_MXFP4, BLOCK_FP8 | {"store_dtype": "mxfp4"}),
    "gpt_oss": Dialect(Mxfp4, PLAIN_MXFP4, {"quant_method": "mxfp4"}),
}


def weave_experts(tensors: Tensors, separator: str = "_") -> Tensors:
    """As gpt-oss has them: stacked, and with the rows of gate and up in turn."""
    woven = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for router in [name for name in tensors if name.endswith(".gate.weight")]:
        scope = router.removesuffix("gate.weight") + "experts"
        for fused, parts in {"gate_up_proj": ["gate", "up"], "down_proj": ["down"]}.items():
            for suffix, member, tail in [
                ("blocks", "weight", [16]),
                ("scales", "weight_scale", []),
            ]:
                experts = [
                    np.stack([tensors[f"{scope}.{e}.{p}_proj.{member}"].data for p in parts], 1)
                    for e in range(len(tensors[router].data))
                ]
                rows = len(experts[0]) * len(parts)
                data = np.stack(experts).reshape(len(experts), rows, -1, *tail)
                woven[f"{scope}.{fused}{separator}{suffix}"] = Tensor("U8", data)
    return woven


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    tensors: Tensors

    def write(self, folder: Path, shards: int = 3) -> Path:
        return write_model(folder, self.config, self.tensors, shards)

    def with_settings(self, settings: Config) -> "Checkpoint":
        return replace(self, config=self.config | {"quantization_config": settings})


def fp4_experts(name: str, **settings: Any) -> tuple[Checkpoint, Checkpoint]:
    """A qwen3_moe in this dialect, and its values in F32. No two global scales are alike."""
    dialect = DIALECTS[name]
    config = tiny_config("qwen3_moe", num_experts=4, **settings)
    values = tiny_tensors(config)
    stored = {key: tensor for key, tensor in values.items() if ".experts." not in key}
    for key in [key for key in values if key not in stored]:
        weight = dialect.kind.of(values[key].floats() * (3 if "up_proj" in key else 1))
        stored |= dialect.tensors(key.removesuffix(".weight"), weight)
        values[key] = Tensor("F32", weight.floats())
    stored = weave_experts(stored) if name == "gpt_oss" else stored
    return Checkpoint(config, stored).with_settings(dialect.settings), Checkpoint(config, values)
