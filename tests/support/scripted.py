"""A tiny model that answers by script, for tests that need an exact reply.

It gives replies[n] for the highest n whose cue(n) is in the prompt, and otherwise replies[0]. So a
tool loop puts cue(0) in the question and cue(1) in the tool's result. A reply comes in tokens of a
few bytes that no text gives, cut without regard for tags or characters: a later prompt finds an
answer's state in the cache only if the server has put the sampled tokens back.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from support.tensors import Tensor
from support.tiny import CHAT_TEMPLATE, END_TOKEN, tiny_config, write_model, write_tokenizer

HEAD = 128  # also the most replies
PIECE_BYTES = 3


def cue(reply: int) -> str:
    return f"[[{reply}]]"


def spell(piece: bytes) -> str:
    """As a byte-level vocabulary does."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    return "".join(chr(byte if byte in shown else 256 + hidden.index(byte)) for byte in piece)


class Chains:
    """The model sees only the last token, so each token has one successor. None is the end."""

    def __init__(self, taken: set[str], special: Sequence[str]) -> None:
        self.taken = taken
        self.special = special
        self.successors: dict[str, str | None] = {}

    def _cut(self, text: bytes, after: str | None) -> list[str] | None:
        """From the end, so that replies share their common ends."""
        if not text:
            return []
        for size in range(min(PIECE_BYTES, len(text)), len(text) + 1):
            piece = spell(text[-size:])
            if piece in self.taken or self.successors.get(piece, after) != after:
                continue
            is_new = piece not in self.successors
            self.successors[piece] = after
            if (rest := self._cut(text[:-size], piece)) is not None:
                return [*rest, piece]
            if is_new:
                del self.successors[piece]
        return None

    def add(self, reply: str) -> str | None:
        """Gives its first token."""
        pattern = "|".join(map(re.escape, self.special)) or "(?!)"
        after = None
        for text in filter(None, reversed(re.split(f"({pattern})", reply))):
            if text in self.special:
                assert self.successors.setdefault(text, after) == after, f"{text} comes twice"
                after = text
            else:
                pieces = self._cut(text.encode(), after)
                assert pieces, f"{text!r} is too short to have tokens of its own"
                after = pieces[0]
        return after


def write_weights(
    folder: Path,
    size: int,
    cues: list[int],
    favoured: list[list[int]],
    successors: dict[int, list[int]],
) -> None:
    """An embedding is 1 in place 0 and in a place of its own; ordinary tokens share place 1.

    Attention finds the highest cue, and writes it to one of the last HEAD places. The first
    token that this cue favours comes after a token with no successor, and the others decide
    between several successors.
    """
    places = {token: 2 + index for index, token in enumerate(dict.fromkeys([*cues, *successors]))}
    hidden = (2 + len(places) + HEAD + 127) // 128 * 128
    embedding, head = np.zeros((size, hidden)), np.zeros((size, hidden))
    query, key, value = np.zeros((3, HEAD, hidden))
    output = np.zeros((hidden, HEAD))

    embedding[:, 0] = 1
    embedding[range(size), [places.get(token, 1) for token in range(size)]] = 1
    query[-1, 0] = 16 * HEAD**0.5  # RoPE hardly turns the last place
    head[favoured[0][0], 1] = 40
    for reply, (token, (first, *others)) in enumerate(zip(cues, favoured, strict=True)):
        key[-1, places[token]] = reply + 1
        value[reply, places[token]] = 1
        output[hidden - HEAD + reply, reply] = 1
        head[first, hidden - HEAD + reply] = 100
        head[others, hidden - HEAD + reply] = 50
    for token, following in successors.items():
        head[following, places[token]] = 200

    norm = np.full(hidden, (2 / hidden) ** 0.5)
    layer = {
        "input_layernorm": norm,
        "post_attention_layernorm": norm,
        "self_attn.q_proj": query,
        "self_attn.k_proj": key,
        "self_attn.v_proj": value,
        "self_attn.o_proj": output,
        "mlp.gate_proj": np.zeros((64, hidden)),
        "mlp.up_proj": np.zeros((64, hidden)),
        "mlp.down_proj": np.zeros((hidden, 64)),
    }
    weights = {"model.embed_tokens": embedding, "model.norm": norm, "lm_head": head}
    weights |= {f"model.layers.0.{name}": values for name, values in layer.items()}
    config = tiny_config(
        "llama",
        vocab_size=size,
        hidden_size=hidden,
        intermediate_size=64,
        num_hidden_layers=1,
        num_attention_heads=1,
        head_dim=HEAD,
        rope_theta=1e9,
        rms_norm_eps=1e-6,
    )
    tensors = {f"{name}.weight": Tensor.of(values, "BF16") for name, values in weights.items()}
    write_model(folder, config, tensors)


def begin_tokenizer(folder: Path, template: str, cues: int, special: Sequence[str]) -> Any:
    """Gives tokenizer.json, for the caller to add the replies' pieces to and to write again."""
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary, added = tokenizer["model"]["vocab"], tokenizer["added_tokens"]
    texts = [*map(cue, range(cues)), *special]
    added += [added[0] | {"content": text, "special": text in special} for text in texts]
    for token in added:
        token["id"] = vocabulary[token["content"]] = len(vocabulary)
    return tokenizer


def write_scripted_model(
    folder: Path, replies: Sequence[str], template: str = CHAT_TEMPLATE, special: Sequence[str] = ()
) -> Path:
    """Each of `special` is a special token, which one reply may hold once.

    support/call_formats.py has a template for each format of tool calls.
    """
    assert 0 < len(replies) <= HEAD
    tokenizer = begin_tokenizer(folder, template, len(replies), special)
    vocabulary = tokenizer["model"]["vocab"]
    chains = Chains(set(vocabulary), special)
    firsts = [chains.add(reply) for reply in replies]
    for piece in chains.successors:
        vocabulary.setdefault(piece, len(vocabulary))
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    ids = vocabulary | {None: END_TOKEN}
    write_weights(
        folder,
        len(vocabulary),
        [ids[cue(reply)] for reply in range(len(replies))],
        [[ids[first]] for first in firsts],
        {ids[piece]: [ids[after]] for piece, after in chains.successors.items()},
    )
    return folder
