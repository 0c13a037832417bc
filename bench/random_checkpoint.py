"""Write a Qwen3 shape as a ModelOpt NVFP4 checkpoint of random weights, to time its loading.

    python bench/random_checkpoint.py bench/shapes/moe-30b-a3b FOLDER

As in ModelOpt's exports, each projection of each expert is four tensors, and the embeddings and the
routers are BF16. So is the head, if the config's `ignore` names it. It needs only numpy.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common import BenchError, Config, make_parser, read_config
from tensor_files import (
    DTYPE_BYTES,
    NVFP4_GROUP,
    NVFP4_RMS,
    POOL_BYTES,
    WRITERS,
    Tensor,
    bf16_pool,
    e4m3_pool,
    scalar,
    write_folder,
)

BF16_ONE = b"\x80\x3f"
POOL_STRIDE = 100_003 * 16  # between the starts of one tensor and the next, so that all differ


class Maker:
    """Makes tensors whose products keep the size of their inputs."""

    def __init__(self, config: Config) -> None:
        random = np.random.default_rng(0)
        self.config = config
        self.hidden: int = config["hidden_size"]
        self.pools = {
            "U8": memoryview(random.bytes(POOL_BYTES)),
            "F8_E4M3": memoryview(e4m3_pool(random)),
            "BF16": memoryview(bf16_pool(random, self.hidden**-0.5)),
        }
        self.start = 0

    def random(self, name: str, dtype: str, rows: int, columns: int) -> Tensor:
        self.start = (self.start + POOL_STRIDE) % (POOL_BYTES // 2)
        return Tensor(name, dtype, (rows, columns), self.pools[dtype][self.start :])

    def plain(self, module: str, rows: int) -> Tensor:
        return self.random(f"{module}.weight", "BF16", rows, self.hidden)

    def norm(self, module: str, width: int) -> Tensor:
        return Tensor(f"{module}.weight", "BF16", (width,), BF16_ONE * width)

    def quantized(self, module: str, rows: int, columns: int) -> Iterator[Tensor]:
        yield self.random(f"{module}.weight", "U8", rows, columns // 2)
        yield self.random(f"{module}.weight_scale", "F8_E4M3", rows, columns // NVFP4_GROUP)
        yield scalar(f"{module}.weight_scale_2", columns**-0.5 / NVFP4_RMS)
        yield scalar(f"{module}.input_scale", 1)

    def mlp(self, scope: str, width: int) -> Iterator[Tensor]:
        yield from self.quantized(f"{scope}.gate_proj", width, self.hidden)
        yield from self.quantized(f"{scope}.up_proj", width, self.hidden)
        yield from self.quantized(f"{scope}.down_proj", self.hidden, width)

    def layer(self, scope: str) -> Iterator[Tensor]:
        config, hidden = self.config, self.hidden
        queries = config["num_attention_heads"] * config["head_dim"]
        keys = config["num_key_value_heads"] * config["head_dim"]
        yield self.norm(f"{scope}.input_layernorm", hidden)
        yield self.norm(f"{scope}.self_attn.q_norm", config["head_dim"])
        yield self.norm(f"{scope}.self_attn.k_norm", config["head_dim"])
        yield from self.quantized(f"{scope}.self_attn.q_proj", queries, hidden)
        yield from self.quantized(f"{scope}.self_attn.k_proj", keys, hidden)
        yield from self.quantized(f"{scope}.self_attn.v_proj", keys, hidden)
        yield from self.quantized(f"{scope}.self_attn.o_proj", hidden, queries)
        yield self.norm(f"{scope}.post_attention_layernorm", hidden)
        if config["model_type"] == "qwen3":
            yield from self.mlp(f"{scope}.mlp", config["intermediate_size"])
            return
        yield self.plain(f"{scope}.mlp.gate", config["num_experts"])
        for expert in range(config["num_experts"]):
            yield from self.mlp(f"{scope}.mlp.experts.{expert}", config["moe_intermediate_size"])

    def head(self) -> Iterator[Tensor]:
        if "lm_head" in self.config["quantization_config"]["ignore"]:
            yield self.plain("lm_head", self.config["vocab_size"])
        else:
            yield from self.quantized("lm_head", self.config["vocab_size"], self.hidden)

    def model(self) -> Iterator[Tensor]:
        yield self.plain("model.embed_tokens", self.config["vocab_size"])
        for layer in range(self.config["num_hidden_layers"]):
            yield from self.layer(f"model.layers.{layer}")
        yield self.norm("model.norm", self.hidden)
        if not self.config.get("tie_word_embeddings"):
            yield from self.head()


def cut_into_shards(tensors: list[Tensor]) -> dict[str, list[Tensor]]:
    """A shard for each writer. Inside one, tensors have the safetensors library's order."""
    total = sum(tensor.size for tensor in tensors)
    shards: dict[int, list[Tensor]] = {}
    done = 0
    for tensor in tensors:
        shards.setdefault(done * WRITERS // total, []).append(tensor)
        done += tensor.size
    return {
        f"model-{number:05}-of-{len(shards):05}.safetensors": sorted(
            shard, key=lambda tensor: (-DTYPE_BYTES[tensor.dtype], tensor.dtype, tensor.name)
        )
        for number, shard in enumerate(shards.values(), 1)
    }


def write_checkpoint(shape: Path, folder: Path) -> int:
    """Returns the size of the tensors."""
    config = read_config(shape)
    if config.get("model_type") not in ("qwen3", "qwen3_moe"):
        raise BenchError(f"{shape}: model_type must be qwen3 or qwen3_moe")
    files = cut_into_shards(list(Maker(config).model()))
    size = write_folder(shape, folder, files)
    places = {tensor.name: name for name, tensors in files.items() for tensor in tensors}
    index = {"metadata": {"total_size": size}, "weight_map": places}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    return size


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("shape", type=Path, help="a folder with a config.json")
    parser.add_argument("folder", type=Path, help="a new or empty folder")
    arguments = parser.parse_args()
    try:
        size = write_checkpoint(arguments.shape, arguments.folder)
    except KeyError as error:
        sys.exit(f"error: the field {error} is missing from config.json")
    except (BenchError, OSError, json.JSONDecodeError) as error:
        sys.exit(f"error: {error}")
    print(f"wrote {size / 2**30:.2f} GiB to {arguments.folder}")


if __name__ == "__main__":
    main()
