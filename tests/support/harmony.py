"""Tiny models that speak Harmony, gpt-oss's format, with its markers as special tokens."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from support.scripted import Chains, begin_tokenizer, cue, spell, write_weights

NAMES = ["start", "channel", "constrain", "message", "end", "call", "return"]
MARKERS = [f"<|{name}|>" for name in NAMES]

ANALYSIS = "<|channel|>analysis<|message|>"
PREAMBLE = "<|channel|>commentary<|message|>"
FINAL = "<|channel|>final<|message|>"
NEXT = "<|end|><|start|>assistant"

# It writes messages as gpt-oss's template does, and has that one's demands: one call in a message,
# one text before it, a description for each tool, and a string as the default of a choice.
TEMPLATE = r"""
{%- macro say(header, body, end='<|end|>') %}
    {{- '<|start|>' ~ header ~ '<|message|>' ~ body ~ end }}
{%- endmacro %}
{{- say('system', 'Reasoning: ' + reasoning_effort | default('medium') + '\n') }}
{%- set instructed = messages[0].role in ['system', 'developer'] %}
{%- set instructions %}
    {{- messages[0].content if instructed }}
    {%- for tool in (tools or []) | map(attribute='function') %}
        {{- '\n// ' + tool.description + '\ntype ' + tool.name }}
        {%- for schema in tool.parameters.properties.values() if schema.enum %}
            {{- ' // default: ' + schema.default if schema.default is defined }}
        {%- endfor %}
    {%- endfor %}
{%- endset %}
{{- say('developer', instructions) if instructions }}
{%- set state = namespace(answered=0, tool=none) %}
{%- for message in messages %}
    {%- if message.role == 'assistant' and not message.tool_calls %}
        {%- set state.answered = loop.index %}
    {%- endif %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == 'user' %}
        {{- say('user', message.content) }}
    {%- elif message.role == 'tool' %}
        {{- say(state.tool + ' to=assistant<|channel|>commentary', message.content | tojson) }}
    {%- elif message.tool_calls %}
        {{- raise_exception('One text only.') if message.thinking and message.content }}
        {%- if (message.thinking or message.content) and loop.index > state.answered %}
            {{- say('assistant<|channel|>analysis', message.thinking or message.content) }}
        {%- endif %}
        {%- set call = message.tool_calls[0].function %}
        {%- set state.tool = 'functions.' ~ call.name %}
        {%- set header = 'assistant to=' ~ state.tool ~ '<|channel|>commentary json' %}
        {{- say(header, call.arguments | tojson, '<|call|>') }}
    {%- elif message.role == 'assistant' %}
        {{- say('assistant<|channel|>final', message.content) }}
    {%- endif %}
{%- endfor %}
{{- '<|start|>assistant' if add_generation_prompt }}
"""


def template() -> str:
    """NYBBLE_TEST_TEMPLATE may name another, such as the published one."""
    given = os.environ.get("NYBBLE_TEST_TEMPLATE")
    return Path(given).read_text() if given else TEMPLATE


def _messages_of(reply: str, chains: Chains) -> list[list[str]]:
    """Each as tokens: one for each marker and for the text between two, and pieces of the body."""
    messages = []
    pattern = r"(.*?<\|message\|>)(.*?)(<\|(?:end|call|return)\|>)"
    for header, body, end in re.findall(pattern, reply, re.DOTALL):
        words = filter(None, re.split(r"(<\|\w+\|>)", header))
        tokens = [spell(word.encode()) for word in words]
        chains.taken.update(tokens)
        piece = chains.add(body + end)
        while piece is not None:
            tokens.append(piece)
            piece = chains.successors[piece]
        messages.append(tokens)
    return messages


def write_harmony_script(folder: Path, replies: Sequence[str]) -> Path:
    """As write_scripted_model(). Each reply ends with <|call|> or <|return|>; no config lists them.

    A marker has many successors. So the last piece of a body is a cue too, which favours the next
    message's header and first piece. The bodies before an <|end|> must all end differently.
    """
    tokenizer = begin_tokenizer(folder, template(), len(replies), MARKERS)
    ids = tokenizer["model"]["vocab"]
    chains = Chains(set(ids), MARKERS)
    cues: list[str] = []
    favoured, steps = [], []
    for number, reply in enumerate(replies):
        messages = _messages_of(reply, chains)
        cues += [cue(number), *(message[-2] for message in messages[:-1])]
        for message in messages:
            head = message[: message.index("<|message|>") + 2]
            # A budget forces the role in other tokens, and the model goes on from there.
            favoured.append(head[2:] + head[:2] if head[0] == "<|start|>" else head)
        steps += itertools.pairwise(itertools.chain(*messages))
    assert len(set(cues)) == len(cues)

    successors: dict[int, list[int]] = {}
    for step in steps:
        token, following = (ids.setdefault(text, len(ids)) for text in step)
        successors.setdefault(token, []).append(following)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    favoured_ids = [[ids[text] for text in texts] for texts in favoured]
    write_weights(folder, len(ids), [ids[text] for text in cues], favoured_ids, successors)
    return folder


def write_random_model(tiny: Path, folder: Path) -> Path:
    """Copies a tiny model that has logits to spare."""
    shutil.copytree(tiny, folder, dirs_exist_ok=True)
    tokenizer = begin_tokenizer(folder, template(), 0, MARKERS)
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    return folder
