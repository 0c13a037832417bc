"""DFlash, DFlash2 and DSpark: one pass over the last token and the masks that follow it.

Attention runs over the context's rows and the block's together. Every layer gets the same context
rows, made from the target's taps, and what it computes for them is dropped.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import Qwen3Config
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RotaryEmbedding
from transformers.models.qwen3_5.modeling_qwen3_5 import apply_rotary_pos_emb

from support.drafters import target
from support.drafters.cases import Case, flattened
from support.weights import Config

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Block:
    """A row for each draft."""

    states: Tensor  # what the output head reads
    features: Tensor  # what the confidence head reads
    weights: Weights  # with those of the heads, named as in a separate drafter


def under(weights: Weights, scope: str) -> Weights:
    return {name.removeprefix(scope): w for name, w in weights.items() if name.startswith(scope)}


def additive(visible: Tensor) -> Tensor:
    return torch.where(visible, 0.0, -torch.inf)[None, None]


# ---- In Qwen3's manner ----


def layer_mask(config: Config, layer: int, context: int, rows: int) -> Tensor:
    """A window is counted from each row's own position."""
    is_listed = "layer_types" in config and config["layer_types"][layer] == "sliding_attention"
    behind = torch.arange(context, context + rows)[:, None] - torch.arange(context + rows)
    visible = torch.ones_like(behind, dtype=torch.bool)
    if is_listed or config.get("use_swa"):
        visible &= behind < config.get("swa_window_size", config["sliding_window"])
    if config.get("is_causal", is_listed):
        visible &= behind >= 0
    return additive(visible)


def rotation(config: Config, rows: Tensor) -> tuple[Tensor, Tensor]:
    width = int(config["head_dim"] * config.get("partial_rotary_factor", 1))
    theta = config.get("rope_parameters", config)["rope_theta"]
    rope = Qwen3Config(head_dim=width, rope_parameters={"rope_theta": float(theta)})
    return Qwen3RotaryEmbedding(rope)(rows, torch.arange(len(rows))[None])


def attend(config: Config, module: Any, sinks: Tensor, rows: Tensor, mask: Tensor) -> Tensor:
    """Qwen3's attention with what MiMo adds: sinks, scaled values and a partial rotation."""

    def heads(projection: Any) -> Tensor:
        return projection(rows).view(1, len(rows), -1, module.head_dim).transpose(1, 2)

    queries, keys = module.q_norm(heads(module.q_proj)), module.k_norm(heads(module.k_proj))
    queries, keys = apply_rotary_pos_emb(queries, keys, *rotation(config, rows))
    values = heads(module.v_proj) * config.get("attention_value_scale", 1)
    groups, count = module.num_key_value_groups, mask.shape[-2]
    settings = SimpleNamespace(sinks=sinks, num_key_value_groups=groups, training=False)
    output, _ = eager_attention_forward(
        settings, queries[:, :, -count:], keys, values, mask, module.scaling
    )
    return module.o_proj(output.reshape(count, -1))


def kernels(weights: Weights, rows: Tensor) -> Tensor:
    """DFlash2's, as [before or after the sublayer, row, tap, channel]. DFlash's change nothing."""
    if not weights:
        return torch.ones(2, len(rows), 1, 1)
    base = weights["base_kernel"]
    offsets = (rows @ weights["kernel_projection.weight"].T).view(len(rows), *base.shape[:2], -1)
    group = base.shape[-1] // offsets.shape[-1]
    return (base + offsets.repeat_interleave(group, -1)).transpose(0, 1)


def convolve(rows: Tensor, kernel: Tensor) -> Tensor:
    output = torch.zeros_like(rows)
    for tap in range(kernel.shape[1]):
        output[tap:] += kernel[tap:, tap] * rows[: len(rows) - tap]
    return output


def run_layer(
    config: Config, weights: Weights, context: Tensor, rows: Tensor, mask: Tensor
) -> Tensor:
    sizes = ["hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"]
    settings = {key: config[key] for key in [*sizes, "head_dim", "rms_norm_eps"]}
    layer = Qwen3DecoderLayer(Qwen3Config(**settings), 0).requires_grad_(False)
    layer.load_state_dict({name: weights[name] for name in layer.state_dict()})
    no_sinks = torch.full([config["num_attention_heads"]], -torch.inf)
    sinks = weights.get("self_attn.attention_sink_bias", no_sinks)

    normed = layer.input_layernorm(rows)
    before, after = kernels(under(weights, "attention_conv."), normed)
    together = torch.cat([context, convolve(normed, before)])
    rows = rows + convolve(attend(config, layer.self_attn, sinks, together, mask), after)

    normed = layer.post_attention_layernorm(rows)
    before, after = kernels(under(weights, "mlp_conv."), normed)
    return rows + convolve(layer.mlp(convolve(normed, before)), after)


def separate_block(case: Case, tokens: list[int], count: int) -> Block:
    config, weights = flattened(target.read_config(case.drafter)), target.read_weights(case.drafter)
    eps = config["rms_norm_eps"]
    taps = target.taps(case, config["target_layer_ids"], tokens[:-1])
    context = target.rms_norm(taps @ weights["fc.weight"].T, weights["hidden_norm.weight"], eps)

    masks = count - 1 if case.method == "dspark" else count
    rows = target.embed(case, tokens[-1:] + [config["mask_token_id"]] * masks)
    if (path := case.drafter / "mask_embedding.pt").exists():
        rows[1:] = torch.load(path)["embedding"]
    for layer in range(config["num_hidden_layers"]):
        mask = layer_mask(config, layer, len(context), len(rows))
        rows = run_layer(config, under(weights, f"layers.{layer}."), context, rows, mask)
    states = target.rms_norm(rows[-count:], weights["norm.weight"], eps)
    return Block(states, states, weights)


# ---- In DeepSeek's manner ----


def built_in_block(case: Case, tokens: list[int], count: int) -> Block:
    """Every row sees the whole block, and the same window of the context."""
    config, weights = target.read_config(case.model), target.read_weights(case.model)
    taps = target.taps(case, config["dspark_target_layer_ids"], tokens[:-1])
    projected = taps @ weights["mtp.0.main_proj.weight"].T
    context = target.rms_norm(projected, weights["mtp.0.main_norm.weight"], config["rms_norm_eps"])

    def with_context(module: Any, inputs: Any, normed: Tensor) -> Tensor:
        return torch.cat([context[None], normed[:, -count:]], 1)

    ids = torch.tensor([tokens + [config["dspark_noise_token_id"]] * (count - 1)])
    visible = torch.arange(ids.numel()) >= len(context) - config["sliding_window"]
    masks = {"sliding_attention": additive(visible.expand(ids.numel(), -1))}
    model = target.decoder(case.reference / "stack")
    with ExitStack() as hooks, target.outputs_of([model.hc_head]) as mixed:
        for layer in model.layers:
            hooks.enter_context(layer.input_layernorm.register_forward_hook(with_context))
        embedded = target.embed(case, ids[0].tolist())[None]
        result = model(inputs_embeds=embedded, attention_mask=masks, use_cache=False)
    states = result.last_hidden_state[0]
    last = under(weights, f"mtp.{len(model.layers) - 1}.")
    return Block(states[-count:], mixed[0][-count:], last)


# ---- The heads ----


def run_block(case: Case, tokens: list[int], count: int) -> Block:
    return (separate_block if case.drafter else built_in_block)(case, tokens, count)


def markov_codes(block: Block, previous: list[int]) -> Tensor:
    return block.weights["markov_head.markov_w1.weight"][previous]


def scores(case: Case, tokens: list[int], drafts: list[int]) -> Tensor:
    block, previous = run_block(case, tokens, len(drafts)), tokens[-1:] + drafts[:-1]
    logits = target.head(case, block.states)
    if case.method == "dspark":
        bias = markov_codes(block, previous) @ block.weights["markov_head.markov_w2.weight"].T
        return logits + bias
    selector = under(block.weights, "candidate_selector.")
    if not selector:
        return logits
    gates = block.states @ selector["hidden_projection.weight"].T
    edges = (selector["predecessor_codebook"][previous] * gates) @ selector["successor_codebook"].T
    best = logits.topk(flattened(target.read_config(case.drafter))["selector_top_k"]).indices
    return torch.full_like(logits, -torch.inf).scatter(1, best, (logits + edges).gather(1, best))


def confidences(case: Case, tokens: list[int], drafts: list[int]) -> Tensor:
    block = run_block(case, tokens, len(drafts))
    features = torch.cat([block.features, markov_codes(block, tokens[-1:] + drafts[:-1])], -1)
    head = under(block.weights, "confidence_head.proj.")
    return torch.sigmoid(features @ head["weight"][0] + head.get("bias", 0))
