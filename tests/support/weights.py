"""Random weights: the pieces, and those of Llama and Qwen. Needs no torch.

Freshly initialised weights hide mistakes: their attention is flat, and their norms are all ones.
Here every parameter has a size that matters, which test_oracle.py proves.
"""

import itertools
import zlib
from typing import Any

import numpy as np

from support.tensors import Floats, Tensor, Tensors

Config = dict[str, Any]

LOGIT_SIZE = 2.0
QUERY_KEY_SIZE = 1.5  # attention scores have its square as their deviation
# Rounding often changes an indexer's last choice. Under sharper attention a few such rows would
# outweigh all others, and the calibrated bound would hold only by luck.
SPARSE_QUERY_KEY_SIZE = 1.2
# A head norm so near to 1 would hardly be missed. So the query's is this much larger, and the
# key's this much smaller, which leaves the scores as they are.
SPARSE_NORM_SKEW = 2
ROUTER_SIZE = 2.0
GATE_SIZE = 1.5  # of what goes into a sigmoid
DELTA_MEMORY = (400, 8)  # in tokens, of the first head and of the last


def is_hybrid(config: Config) -> bool:
    return config["model_type"].startswith(("qwen3_5", "qwen4_exp"))


def layer_is_delta(config: Config, layer: int) -> bool:
    if config.get("layer_types"):
        return bool(config["layer_types"][layer] == "linear_attention")
    return is_hybrid(config) and (layer + 1) % config.get("full_attention_interval", 4) != 0


def primes_from(start: int, count: int) -> list[int]:
    primes = (n for n in itertools.count(start) if all(n % d for d in range(2, int(n**0.5) + 1)))
    return list(itertools.islice(primes, count))


def table_shards(config: Config, module: str, rows: Tensor) -> Tensors:
    """Cut as transformers cuts them: the last may be shorter."""
    length = -(-len(rows.data) // config["split_ngram_parts"])
    return {
        f"{module}.shard_{shard}.weight": Tensor(rows.dtype, rows.data[first : first + length])
        for shard, first in enumerate(range(0, len(rows.data), length))
    }


class Maker:
    """Collects random tensors. Each depends on the seed and on its own name alone."""

    def __init__(self, config: Config, dtype: str, seed: int) -> None:
        self.config = config
        self.hidden: int = config["hidden_size"]
        self.dtype = dtype
        self.seed = seed
        self.tensors: Tensors = {}

    def random(self, name: str) -> np.random.Generator:
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])

    def add(self, name: str, values: Floats) -> None:
        self.tensors[name] = Tensor.of(values, self.dtype)

    def plain_norm(self, module: str, width: int, size: float = 1, offset: float = 0) -> None:
        spread = self.random(module).random(width, dtype=np.float32) + np.float32(0.5)
        self.add(f"{module}.weight", spread * np.float32(size) - np.float32(offset))

    def norm(self, module: str, width: int, size: float = 1) -> None:
        """A hybrid multiplies by one more than it stores."""
        self.plain_norm(module, width, size, offset=is_hybrid(self.config))

    def uneven_norm(self, module: str, width: int) -> None:
        """For one that only feeds a dot product, in which mild differences would average out."""
        self.add(f"{module}.weight", 1.5 * self.random(module).standard_normal(width))

    def linear(self, module: str, shape: tuple[int, int], size: float, bias: bool = False) -> None:
        """Turns inputs of size 1 into outputs of about `size`."""
        random = self.random(module)
        # Parts and experts differ in size, and so in their global scales once quantized.
        deviation = np.float32(size * random.uniform(0.75, 1.25) / shape[1] ** 0.5)
        self.add(f"{module}.weight", random.standard_normal(shape, dtype=np.float32) * deviation)
        if bias:
            self.add(f"{module}.bias", random.standard_normal(shape[0], dtype=np.float32) / 2)

    def convolution(self, module: str, channels: int, taps: int) -> None:
        values = self.random(module).standard_normal((channels, 1, taps), dtype=np.float32)
        self.add(f"{module}.weight", values / np.float32(taps**0.5))

    def mlp(self, scope: str, width: int, bias: bool = False) -> None:
        self.linear(f"{scope}.gate_proj", (width, self.hidden), 1, bias)
        self.linear(f"{scope}.up_proj", (width, self.hidden), 1, bias)
        self.linear(f"{scope}.down_proj", (self.hidden, width), 1.5, bias)

    def attention(self, scope: str) -> None:
        config, hidden = self.config, self.hidden
        heads = config["num_attention_heads"]
        kv_heads = config.get("num_key_value_heads") or heads
        implied_width = 128 if config["model_type"] == "qwen3" else hidden // heads
        width = config.get("head_dim", 256 if is_hybrid(config) else implied_width)
        bias = config.get("attention_bias", False)
        is_sparse = "indexer_n_heads" in config
        queries_and_gates = heads * width * (2 if is_hybrid(config) else 1)
        self.linear(f"{scope}.q_proj", (queries_and_gates, hidden), QUERY_KEY_SIZE, bias)
        self.linear(f"{scope}.k_proj", (kv_heads * width, hidden), QUERY_KEY_SIZE, bias)
        self.linear(f"{scope}.v_proj", (kv_heads * width, hidden), 1, bias)
        self.linear(f"{scope}.o_proj", (hidden, heads * width), 1.5, bias)
        if config["model_type"] != "llama":
            size = SPARSE_QUERY_KEY_SIZE if is_sparse else QUERY_KEY_SIZE
            skew = SPARSE_NORM_SKEW if is_sparse else 1
            self.norm(f"{scope}.q_norm", width, size * skew)
            self.norm(f"{scope}.k_norm", width, size / skew)
        if is_sparse:
            self.indexer(f"{scope}.indexer")

    def indexer(self, scope: str) -> None:
        """The second head is the first one negated, so that ReLU lets one of the two through.

        Otherwise many groups would score exactly 0, and torch breaks such ties in no fixed order.
        """
        heads, width = self.config["indexer_n_heads"], self.config["indexer_head_dim"]
        self.linear(f"{scope}.index_qk_proj", ((heads + 1) * width, self.hidden), 1)
        weight = self.tensors[f"{scope}.index_qk_proj.weight"].floats()
        weight[width : 2 * width] = -weight[:width]
        self.add(f"{scope}.index_qk_proj.weight", weight)
        self.uneven_norm(f"{scope}.q_layernorm", width)
        self.uneven_norm(f"{scope}.k_layernorm", width)

    def delta(self, scope: str) -> None:
        config, hidden = self.config, self.hidden
        heads = config["linear_num_value_heads"]
        value_width = config.get("linear_value_head_dim", 128)
        keys = config["linear_num_key_heads"] * config.get("linear_key_head_dim", 128)
        values = heads * value_width
        self.linear(f"{scope}.in_proj_qkv", (2 * keys + values, hidden), 1)
        self.linear(f"{scope}.in_proj_z", (values, hidden), GATE_SIZE)
        self.linear(f"{scope}.in_proj_b", (heads, hidden), GATE_SIZE)
        self.linear(f"{scope}.in_proj_a", (heads, hidden), GATE_SIZE)
        taps = config.get("linear_conv_kernel_dim", 4)
        self.convolution(f"{scope}.conv1d", 2 * keys + values, taps)
        bias = self.random(scope).uniform(-3, -1, heads)
        self.add(f"{scope}.dt_bias", bias)
        rates = 1 / np.geomspace(*DELTA_MEMORY, heads)
        self.add(f"{scope}.A_log", np.log(rates / np.logaddexp(0, bias + 1)))
        self.plain_norm(f"{scope}.norm", value_width)
        self.linear(f"{scope}.out_proj", (hidden, values), 1)

    def feed_forward(self, scope: str, layer: int) -> None:
        config = self.config
        experts = config.get("num_local_experts", config.get("num_experts", 0))
        is_sparse = (layer + 1) % config.get("decoder_sparse_step", 1) == 0
        if not experts or not is_sparse or layer in config.get("mlp_only_layers", []):
            self.mlp(scope, config["intermediate_size"], config.get("mlp_bias", False))
            return
        self.linear(f"{scope}.gate", (experts, self.hidden), ROUTER_SIZE)
        for expert in range(experts):
            self.mlp(f"{scope}.experts.{expert}", config["moe_intermediate_size"])
        if is_hybrid(config):
            self.mlp(f"{scope}.shared_expert", config["shared_expert_intermediate_size"])
            self.linear(f"{scope}.shared_expert_gate", (1, self.hidden), GATE_SIZE)

    def gated_residual(self, scope: str, writes: bool = True) -> None:
        """The model divides two of these outputs by the number of streams, and the gates halve
        what is read."""
        streams, rank = self.config.get("hc_count", 4), self.config["hc_lowrank"]
        width = streams * self.hidden
        self.norm(f"{scope}.hc_norm", width, 2)
        self.linear(f"{scope}.input_mix_weight_down", (rank, width), streams / 2)
        self.linear(f"{scope}.input_mix_weight_up", (width, rank), GATE_SIZE)
        if writes:
            self.linear(f"{scope}.block_inject_weight", (streams, width), streams / 2)

    def ngram_table(self, scope: str, index: int, embedding_width: int) -> None:
        config, random = self.config, self.random(scope)
        longest = config.get("ngram_size", 3)
        heads = (longest - 1) * config["heads_per_ngram"]
        sizes = np.array(primes_from(config["ngram_vocab_size_base"], (index + 1) * heads)[-heads:])
        constants = {
            # Not those that the config's seed implies: the stored ones count.
            "layer_multipliers": random.integers(2**63 // config["vocab_size"], size=longest) | 1,
            "ngram_heads_vocab_sizes": sizes,
            "ngram_heads_offsets": sizes.cumsum() - sizes,
        }
        self.tensors |= {f"{scope}.{name}": Tensor("I64", v) for name, v in constants.items()}
        multiple = config.get("make_ngram_vocab_size_divisible_by", 128)
        shape = (-(-sizes.sum() // multiple) * multiple, embedding_width // heads)
        rows = Tensor.of(random.standard_normal(shape, dtype=np.float32), self.dtype)
        self.tensors |= table_shards(config, f"{scope}.ngram_embedding", rows)

    def ngram(self, scope: str, index: int) -> None:
        width = self.config.get("hc_count", 4) * self.hidden
        embedding_width = self.config.get("ple_embed_dim", self.hidden)
        self.ngram_table(f"{scope}.ple_embedding", index, embedding_width)
        self.linear(f"{scope}.key_proj", (width, embedding_width), 1)
        self.linear(f"{scope}.value_proj", (self.hidden, embedding_width), 1.5)
        self.uneven_norm(f"{scope}.norm_key", width)
        self.uneven_norm(f"{scope}.norm_query", width)
        self.norm(f"{scope}.norm_conv", width, 1.5)
        self.convolution(f"{scope}.conv1d", width, self.config.get("ple_conv_kernel_size", 4))

    def layer(self, scope: str, layer: int) -> None:
        ngram_layers = self.config.get("ple_layer_ids") or []
        if layer + 1 in ngram_layers:
            self.ngram(f"{scope}.ple", ngram_layers.index(layer + 1))
        if layer_is_delta(self.config, layer):
            self.delta(f"{scope}.linear_attn")
        else:
            self.attention(f"{scope}.self_attn")
        self.feed_forward(f"{scope}.mlp", layer)
        if "hc_lowrank" in self.config:
            self.gated_residual(f"{scope}.attn_hyper_connection")
            self.gated_residual(f"{scope}.mlp_hyper_connection")
        else:
            self.norm(f"{scope}.input_layernorm", self.hidden)
            self.norm(f"{scope}.post_attention_layernorm", self.hidden)


def usual_tensors(config: Config, dtype: str, seed: int) -> Tensors:
    """Of Llama and Qwen."""
    maker = Maker(config, dtype, seed)
    vocabulary = (config["vocab_size"], maker.hidden)
    # Without embeddings as large as what the layers add, a hybrid magnifies rounding severalfold.
    is_large = is_hybrid(config) and not config.get("tie_word_embeddings")
    maker.linear(
        "model.embed_tokens", vocabulary, (2 * maker.hidden) ** 0.5 if is_large else LOGIT_SIZE
    )
    for layer in range(config["num_hidden_layers"]):
        maker.layer(f"model.layers.{layer}", layer)
    if "hc_lowrank" in config:
        maker.gated_residual("model.hyper_connection_mixer", writes=False)
    else:
        maker.norm("model.norm", maker.hidden)
    if not config.get("tie_word_embeddings"):
        maker.linear("lm_head", vocabulary, LOGIT_SIZE)
    return maker.tensors
