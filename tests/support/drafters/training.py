"""A tiny Qwen3.5 and its MTP layer, trained together on a language that they can learn at once.

Each token follows from the two before it, by a table. So a drafter needs the model's state, or its
own keys and values, as well as the last token.
"""

import json
import random
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig, Qwen3_5TextModel
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5RMSNorm

from support import tensors
from support.tiny import write_model

SYMBOLS = 8
LENGTH = 32
DEPTH = 3
STEPS = 200
HIDDEN = 64

SETTINGS = {
    "vocab_size": 64,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "layer_types": ["full_attention"],
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "initializer_range": 0.05,
}
# For each last token, every earlier one leads elsewhere.
TABLE = [random.Random(last).sample(range(SYMBOLS), SYMBOLS) for last in range(SYMBOLS)]


def sentence(first: int, second: int, length: int) -> list[int]:
    tokens = [first, second]
    while len(tokens) < length:
        tokens.append(TABLE[tokens[-1]][tokens[-2]])
    return tokens


class Mtp(nn.Module):
    def __init__(self, config: Qwen3_5TextConfig) -> None:
        super().__init__()
        self.pre_fc_norm_embedding = Qwen3_5RMSNorm(HIDDEN)
        self.pre_fc_norm_hidden = Qwen3_5RMSNorm(HIDDEN)
        self.fc = nn.Linear(2 * HIDDEN, HIDDEN, bias=False)
        self.stack = Qwen3_5TextModel(config)

    def forward(self, embeddings: Tensor, states: Tensor) -> Tensor:
        both = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(states)]
        joined = self.fc(torch.cat(both, -1))
        return self.stack(inputs_embeds=joined, use_cache=False).last_hidden_state


def loss_of(model: Qwen3_5ForCausalLM, mtp: Mtp, tokens: Tensor) -> Tensor:
    states = model.model(tokens[:, :LENGTH], use_cache=False).last_hidden_state
    loss = torch.zeros(())
    for depth in range(1 + DEPTH):
        if depth > 0:
            states = mtp(model.model.embed_tokens(tokens[:, depth : depth + LENGTH]), states)
        wanted = tokens[:, depth + 1 : depth + 1 + LENGTH]
        loss = loss + nn.functional.cross_entropy(model.lm_head(states).mT, wanted)
    return loss


def write_trained_model(folder: Path) -> Path:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    config = Qwen3_5TextConfig(**SETTINGS)
    model, mtp = Qwen3_5ForCausalLM(config), Mtp(config)
    optimizer = torch.optim.Adam([*model.parameters(), *mtp.parameters()], 3e-3)
    starts = [(first, second) for first in range(SYMBOLS) for second in range(SYMBOLS)]
    text = torch.tensor([sentence(*start, LENGTH + DEPTH + 1) for start in starts])
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model, mtp, text[torch.randperm(len(text))[:16]]).backward()
        optimizer.step()

    weights = model.state_dict()
    for name, weight in mtp.state_dict().items():
        if "embed_tokens" not in name:
            weights["mtp." + name.removeprefix("stack.")] = weight
    stored = {name: tensors.Tensor.of(weight.numpy(), "BF16") for name, weight in weights.items()}
    return write_model(folder, json.loads(config.to_json_string()), stored)
