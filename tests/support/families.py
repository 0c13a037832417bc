"""Random weights for a config of any family, named as its maker publishes them. Needs no torch."""

import numpy as np

from support.tensors import Tensor, Tensors
from support.weights import (
    DELTA_MEMORY,
    GATE_SIZE,
    LOGIT_SIZE,
    QUERY_KEY_SIZE,
    ROUTER_SIZE,
    SPARSE_QUERY_KEY_SIZE,
    Config,
    Maker,
    usual_tensors,
)

SINK = 5.0  # about as much as a window's other scores together


class Shared(Maker):
    """What these families have in common."""

    embedding, head, prefix = "model.embed_tokens", "lm_head", "model."
    projections = ("gate_proj", "up_proj", "down_proj")

    def vector(self, name: str, shape: int | tuple[int, ...], size: float, mean: float = 0) -> None:
        self.add(name, (mean + size * self.random(name).standard_normal(shape)).astype(np.float32))

    def bare_linear(self, name: str, shape: tuple[int, int], size: float) -> None:
        self.vector(name, shape, size / shape[1] ** 0.5)

    def mlp(self, scope: str, width: int, bias: bool = False) -> None:
        gate, up, down = self.projections
        self.linear(f"{scope}.{gate}", (width, self.hidden), 1)
        self.linear(f"{scope}.{up}", (width, self.hidden), 1)
        self.linear(f"{scope}.{down}", (self.hidden, width), 1.5)

    def scored_experts(self, scope: str, choice_bias: str | None) -> None:
        count, width = self.config["n_routed_experts"], self.config["moe_intermediate_size"]
        self.linear(f"{scope}.gate", (count, self.hidden), ROUTER_SIZE)
        if choice_bias:
            self.vector(f"{scope}.gate.{choice_bias}", count, 0.3)
        for expert in range(count):
            self.mlp(f"{scope}.experts.{expert}", width)
        if self.config.get("n_shared_experts"):
            self.mlp(f"{scope}.shared_experts", width)

    def hyper_connection(self, stem: str, writes: bool = True) -> None:
        streams = self.config["hc_mult"]
        rows = (2 + streams) * streams if writes else streams
        size = GATE_SIZE if writes else 4  # or the last norm would undo most of what it does
        self.bare_linear(f"{stem}_fn", (rows, streams * self.hidden), size)
        # Streams that mixed freely would soon be all alike, and it would not matter which is read.
        keeping = np.append(np.zeros(2 * streams), 6 * np.eye(streams))[:rows]
        base = keeping + size * self.random(stem).standard_normal(rows)
        self.add(f"{stem}_base", base if writes else np.linspace(2, -10, rows))
        self.vector(f"{stem}_scale", 3 if writes else 1, 0.2, mean=1)

    def index_queries(self, module: str) -> None:
        """The second head is the first one negated, as in Maker.indexer()."""
        heads, width = self.config["index_n_heads"], self.config["index_head_dim"]
        self.linear(module, (heads * width, self.config["q_lora_rank"]), 1)
        weight = self.tensors[f"{module}.weight"].floats()
        weight[width : 2 * width] = -weight[:width]
        self.add(f"{module}.weight", weight)

    def layer_norms(self, scope: str) -> None:
        self.norm(f"{scope}.input_layernorm", self.hidden)
        self.norm(f"{scope}.post_attention_layernorm", self.hidden)

    def make(self) -> Tensors:
        vocabulary = (self.config["vocab_size"], self.hidden)
        self.linear(self.embedding, vocabulary, (2 * self.hidden) ** 0.5)
        for layer in range(self.config["num_hidden_layers"]):
            self.layer(f"{self.prefix}layers.{layer}", layer)
        self.norm(f"{self.prefix}norm", self.hidden)
        self.linear(self.head, vocabulary, LOGIT_SIZE)
        return self.tensors


class GptOss(Shared):
    def layer(self, scope: str, layer: int) -> None:
        config, hidden = self.config, self.hidden
        heads, width = config["num_attention_heads"], config["head_dim"]
        keys = (config["num_key_value_heads"] * width, hidden)
        self.linear(f"{scope}.self_attn.q_proj", (heads * width, hidden), 1, bias=True)
        self.linear(f"{scope}.self_attn.k_proj", keys, 1, bias=True)
        self.linear(f"{scope}.self_attn.v_proj", keys, 1, bias=True)
        self.linear(f"{scope}.self_attn.o_proj", (hidden, heads * width), 1.5, bias=True)
        self.vector(f"{scope}.self_attn.sinks", heads, 1, mean=SINK)

        # transformers holds the activation's limit at 7, so the gates are large.
        count, middle = config["num_local_experts"], config["intermediate_size"]
        experts = f"{scope}.mlp.experts"
        self.linear(f"{scope}.mlp.router", (count, hidden), ROUTER_SIZE, bias=True)
        self.vector(f"{experts}.gate_up_proj", (count, hidden, 2 * middle), 4 / hidden**0.5)
        self.vector(f"{experts}.gate_up_proj_bias", (count, 2 * middle), 1.5)
        self.vector(f"{experts}.down_proj", (count, middle, hidden), 0.12 / middle**0.5)
        self.vector(f"{experts}.down_proj_bias", (count, hidden), 0.5)
        self.layer_norms(scope)


class Mimo(Shared):
    def layer(self, scope: str, layer: int) -> None:
        config, hidden = self.config, self.hidden
        slides = config["hybrid_layer_pattern"][layer]
        heads, width, values = (
            config[k] for k in ("num_attention_heads", "head_dim", "v_head_dim")
        )
        kv_heads = config["swa_num_key_value_heads" if slides else "num_key_value_heads"]
        self.linear(f"{scope}.self_attn.q_proj", (heads * width, hidden), QUERY_KEY_SIZE)
        self.linear(f"{scope}.self_attn.k_proj", (kv_heads * width, hidden), QUERY_KEY_SIZE)
        self.linear(f"{scope}.self_attn.v_proj", (kv_heads * values, hidden), 1.5)
        self.linear(f"{scope}.self_attn.o_proj", (hidden, heads * values), 1.5)
        if slides:
            self.vector(f"{scope}.self_attn.attention_sink_bias", heads, 1, mean=SINK)
        if config["moe_layer_freq"][layer]:
            self.scored_experts(f"{scope}.mlp", "e_score_correction_bias")
        else:
            self.mlp(f"{scope}.mlp", config["intermediate_size"])
        self.layer_norms(scope)


class Glm(Shared):
    embedding, prefix = "model.language_model.embed_tokens", "model.language_model."

    def delta(self, scope: str) -> None:
        settings, hidden = self.config["linear_attn_config"], self.hidden
        heads, width = settings["num_heads"], settings["head_dim"]
        for part in "qkv":
            self.linear(f"{scope}.{part}_proj", (heads * width, hidden), 1)
            self.convolution(f"{scope}.{part}_conv1d", heads * width, 4)
        for part in "fg":
            self.linear(f"{scope}.{part}_a_proj", (width, hidden), 1)
            self.linear(f"{scope}.{part}_b_proj", (heads * width, width), GATE_SIZE)
        self.linear(f"{scope}.b_proj", (heads, hidden), GATE_SIZE)
        self.add(f"{scope}.A_log", np.linspace(-0.5, 0.5, heads))
        self.add(
            f"{scope}.dt_bias", -np.log(5 * np.tile(np.geomspace(*DELTA_MEMORY, width), heads))
        )
        self.norm(f"{scope}.o_norm", width)
        self.linear(f"{scope}.o_proj", (hidden, heads * width), 2)

    def attention(self, scope: str) -> None:
        config, hidden = self.config, self.hidden
        heads, rank = config["num_attention_heads"], config["q_lora_rank"]
        latent, keys, values = (
            config[k] for k in ("kv_lora_rank", "qk_nope_head_dim", "v_head_dim")
        )
        self.linear(f"{scope}.q_a_proj", (rank, hidden), 1)
        self.norm(f"{scope}.q_a_layernorm", rank, SPARSE_QUERY_KEY_SIZE)
        self.linear(f"{scope}.q_b_proj", (heads * keys, rank), 1)
        self.linear(f"{scope}.kv_a_proj_with_mqa", (latent, hidden), 1)
        self.norm(f"{scope}.kv_a_layernorm", latent, SPARSE_QUERY_KEY_SIZE)
        self.linear(f"{scope}.kv_b_proj", (heads * (keys + values), latent), 1)
        self.linear(f"{scope}.o_proj", (hidden, heads * values), 3)

        scope, width = f"{scope}.indexer", config["index_head_dim"]
        self.index_queries(f"{scope}.wq_b")
        self.linear(f"{scope}.wk", (width, hidden), 1)
        self.uneven_norm(f"{scope}.k_norm", width)
        self.vector(f"{scope}.k_norm.bias", width, 1.5)
        self.linear(f"{scope}.weights_proj", (config["index_n_heads"], hidden), 1)
        self.bare_linear(f"{scope}.index_kpool_compress_gate", (width, hidden), GATE_SIZE)
        self.vector(f"{scope}.index_kpool_compress_ape", (4, width), GATE_SIZE)

    def layer(self, scope: str, layer: int) -> None:
        is_delta = self.config["layer_types"][layer] == "linear_attention"
        (self.delta if is_delta else self.attention)(f"{scope}.self_attn")
        if self.config["mlp_layer_types"][layer] == "sparse":
            self.scored_experts(f"{scope}.mlp", "e_score_correction_bias")
        else:
            self.mlp(f"{scope}.mlp", self.config["intermediate_size"])
        self.layer_norms(scope)
        self.hyper_connection(f"{scope}.hc_attn")
        self.hyper_connection(f"{scope}.hc_ffn")


class DeepSeek(Shared):
    embedding, head, prefix = "embed", "head", ""
    projections = ("w1", "w3", "w2")

    def compressor(self, scope: str, ratio: int, width: int) -> None:
        sources = 2 * width if ratio == 4 else width
        self.linear(f"{scope}.wkv", (sources, self.hidden), 1)
        self.linear(f"{scope}.wgate", (sources, self.hidden), GATE_SIZE)
        self.vector(f"{scope}.ape", (ratio, sources), GATE_SIZE)
        self.norm(f"{scope}.norm", width, 1.6)

    def attention_with(self, scope: str, ratio: int) -> None:
        config, hidden = self.config, self.hidden
        heads, width, rank = (config[k] for k in ("num_attention_heads", "head_dim", "q_lora_rank"))
        low = config["o_groups"] * config["o_lora_rank"]
        self.linear(f"{scope}.wq_a", (rank, hidden), 1)
        self.uneven_norm(f"{scope}.q_norm", rank)
        self.linear(f"{scope}.wq_b", (heads * width, rank), 1)
        self.linear(f"{scope}.wkv", (width, hidden), 1)
        self.norm(f"{scope}.kv_norm", width, SPARSE_QUERY_KEY_SIZE)
        self.vector(f"{scope}.attn_sink", heads, 1, mean=SINK)
        self.linear(f"{scope}.wo_a", (low, heads * width // config["o_groups"]), 1)
        self.linear(f"{scope}.wo_b", (hidden, low), 2)
        if ratio:
            self.compressor(f"{scope}.compressor", ratio, width)
        if ratio == 4:
            self.index_queries(f"{scope}.indexer.wq_b")
            self.linear(f"{scope}.indexer.weights_proj", (config["index_n_heads"], hidden), 1)
            self.compressor(f"{scope}.indexer.compressor", ratio, config["index_head_dim"])
            self.uneven_norm(f"{scope}.indexer.compressor.norm", config["index_head_dim"])

    def layer(self, scope: str, layer: int) -> None:
        config = self.config
        self.attention_with(f"{scope}.attn", config["compress_ratios"][layer])
        is_listed = layer < config["num_hash_layers"]
        self.scored_experts(f"{scope}.ffn", None if is_listed else "bias")
        if is_listed:
            order = self.random(scope).random((config["vocab_size"], config["n_routed_experts"]))
            listed = order.argsort()[:, : config["num_experts_per_tok"]]
            self.tensors[f"{scope}.ffn.gate.tid2eid"] = Tensor("I64", np.ascontiguousarray(listed))
        self.norm(f"{scope}.attn_norm", self.hidden)
        self.norm(f"{scope}.ffn_norm", self.hidden)
        self.hyper_connection(f"{scope}.hc_attn")
        self.hyper_connection(f"{scope}.hc_ffn")

    def make(self) -> Tensors:
        self.hyper_connection("hc_head", writes=False)
        return super().make()


MAKERS: dict[str, type[Shared]] = {
    "gpt_oss": GptOss,
    "mimo_v2_flash": Mimo,
    "mimo_v2": Mimo,
    "glm5_next": Glm,
    "deepseek_v4": DeepSeek,
}


def tiny_tensors(config: Config, dtype: str = "BF16", seed: int = 0) -> Tensors:
    """Experts come one by one, but for gpt-oss's, and a tied head is not stored."""
    maker = MAKERS.get(config["model_type"])
    return maker(config, dtype, seed).make() if maker else usual_tensors(config, dtype, seed)
