"""Writes a shape as llama.cpp and ik_llama.cpp read it, with random weights in Q4_0."""

import math
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from common import BenchError, Config, read_config

HYBRID = "qwen3_5_moe_text"
ARCHITECTURES = {"llama": "llama", "qwen3": "qwen3", "qwen3_moe": "qwen3moe", HYBRID: "qwen35moe"}
Q4_0 = gguf.GGMLQuantizationType.Q4_0
Q4_0_BLOCK = np.dtype([("scale", "<f2"), ("codes", "u1", 16)])
Q4_0_BLOCK_WEIGHTS = 32
Q4_0_CODE_DEVIATION = 4.6  # of codes spread evenly from -8 to 7

Shape = tuple[int, ...]


def read_shape(folder: Path) -> Config:
    config = read_config(folder)
    if config.get("model_type") not in ARCHITECTURES:
        raise BenchError(f"{folder}: model_type must be one of {', '.join(ARCHITECTURES)}")
    return config


def attention_shapes(config: Config) -> dict[str, Shape]:
    hidden = config["hidden_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    shapes: dict[str, Shape] = {
        "attn_q": (2 * queries if config["model_type"] == HYBRID else queries, hidden),
        "attn_k": (keys, hidden),
        "attn_v": (keys, hidden),
        "attn_output": (hidden, queries),
    }
    if config["model_type"] != "llama":
        shapes["attn_q_norm"] = shapes["attn_k_norm"] = (config["head_dim"],)
    return shapes


def delta_shapes(config: Config) -> dict[str, Shape]:
    hidden, heads = config["hidden_size"], config["linear_num_value_heads"]
    values = heads * config["linear_value_head_dim"]
    channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
    return {
        "attn_qkv": (channels, hidden),
        "attn_gate": (values, hidden),
        "ssm_conv1d": (channels, config["linear_conv_kernel_dim"]),
        "ssm_dt": (heads,),
        "ssm_a": (heads,),
        "ssm_alpha": (heads, hidden),
        "ssm_beta": (heads, hidden),
        "ssm_norm": (config["linear_value_head_dim"],),
        "ssm_out": (hidden, values),
    }


def mlp_shapes(suffix: str, width: int, hidden: int, *experts: int) -> dict[str, Shape]:
    inward, outward = (*experts, width, hidden), (*experts, hidden, width)
    return {f"ffn_gate{suffix}": inward, f"ffn_up{suffix}": inward, f"ffn_down{suffix}": outward}


def layer_shapes(config: Config, layer: int) -> dict[str, Shape]:
    hidden, is_hybrid = config["hidden_size"], config["model_type"] == HYBRID
    is_delta = is_hybrid and (layer + 1) % config["full_attention_interval"] != 0
    shapes = delta_shapes(config) if is_delta else attention_shapes(config)
    shapes["attn_norm"] = shapes["post_attention_norm" if is_hybrid else "ffn_norm"] = (hidden,)
    if "num_experts" not in config:
        return shapes | mlp_shapes("", config["intermediate_size"], hidden)
    shapes["ffn_gate_inp"] = (config["num_experts"], hidden)
    shapes |= mlp_shapes("_exps", config["moe_intermediate_size"], hidden, config["num_experts"])
    if is_hybrid:
        shapes["ffn_gate_inp_shexp"] = (hidden,)
        shapes |= mlp_shapes("_shexp", config["shared_expert_intermediate_size"], hidden)
    return shapes


def tensor_shapes(config: Config) -> dict[str, Shape]:
    table = (config["vocab_size"], config["hidden_size"])
    shapes: dict[str, Shape] = {"token_embd": table, "output_norm": (config["hidden_size"],)}
    if not config.get("tie_word_embeddings"):
        shapes["output"] = table
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"blk.{layer}.{name}": s for name, s in layer_shapes(config, layer).items()}
    endings = {"ssm_dt": ".bias", "ssm_a": ""}
    return {name + endings.get(name.split(".")[-1], ".weight"): s for name, s in shapes.items()}


def is_quantized(name: str, shape: Shape) -> bool:
    """llama.cpp's own quantizer leaves vectors, routers and convolutions in FP32 too."""
    return len(shape) > 1 and "gate_inp" not in name and "conv1d" not in name


def random_tensor(name: str, shape: Shape, random: np.random.Generator) -> NDArray[Any]:
    deviation = shape[-1] ** -0.5
    if len(shape) == 1:
        return np.full(shape, -1 if name.endswith("ssm_a") else 1, np.float32)
    if not is_quantized(name, shape):
        return random.normal(0, deviation, shape).astype(np.float32)
    length = math.prod(shape) // Q4_0_BLOCK_WEIGHTS
    blocks = np.frombuffer(random.bytes(length * Q4_0_BLOCK.itemsize), Q4_0_BLOCK).copy()
    blocks["scale"] = random.choice([-1, 1], length) * deviation / Q4_0_CODE_DEVIATION
    return blocks.view(np.uint8)


def describe_hybrid(writer: gguf.GGUFWriter, config: Config) -> None:
    rope, heads = config["rope_parameters"], config["linear_num_value_heads"]
    writer.add_rope_dimension_count(int(config["head_dim"] * rope["partial_rotary_factor"]))
    writer.add_rope_dimension_sections([*rope["mrope_section"], 0])
    writer.add_full_attention_interval(config["full_attention_interval"])
    writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_inner_size(heads * config["linear_value_head_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_time_step_rank(heads)
    writer.add_ssm_group_count(config["linear_num_key_heads"])


def describe_model(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config.get("intermediate_size", 0))
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if config["model_type"] == HYBRID:
        describe_hybrid(writer, config)
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def write_gguf(config: Config, path: Path) -> None:
    """One tensor at a time, so that a large shape need not fit in memory."""
    writer = gguf.GGUFWriter(path, ARCHITECTURES[config["model_type"]])
    describe_model(writer, config)
    shapes = tensor_shapes(config)
    for name, shape in shapes.items():
        kind = Q4_0 if is_quantized(name, shape) else gguf.GGMLQuantizationType.F32
        size = math.prod(gguf.quant_shape_to_byte_shape(shape, kind))
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    random = np.random.default_rng(0)
    experts: dict[str, NDArray[Any]] = {}  # nearly all the bytes, so all layers get the first's
    for name, shape in shapes.items():
        role = name.split(".")[-2]
        tensor = experts[role] if role in experts else random_tensor(name, shape, random)
        if role.endswith("_exps"):
            experts[role] = tensor
        writer.write_tensor_data(tensor)
    writer.close()
