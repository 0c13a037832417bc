"""A tiny chat model that takes images, and the parts that send it one.

NYBBLE_TEST_TEMPLATE may name a published template of Qwen3.5's or GLM's kind, in place of ours.
"""

import base64
import json
import os
from pathlib import Path

from support import towers
from support.images import QWEN_SETTINGS, encode, picture

# With `backwards` it shows the messages in another order, as some templates do with tools' results.
OWN_TEMPLATE = r"""
{%- for message in (messages[::-1] if backwards else messages) %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.content is string %}{{ message.content }}{% else %}
        {%- for part in message.content %}
            {%- if part.type != 'image' %}{{ part.text }}
            {%- elif not blind %}{{ '<|vision_start|><|image_pad|><|vision_end|>' }}{% endif %}
        {%- endfor %}
    {%- endif %}
    {%- for call in message.tool_calls %}{{ call.function.name }}{% endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' ~ opening }}{% endif %}
"""
GIVEN = os.environ.get("NYBBLE_TEST_TEMPLATE")
TEMPLATE = Path(GIVEN).read_text() if GIVEN else OWN_TEMPLATE
START, IMAGE, END = (
    ["<|begin_of_image|>", "<|image|>", "<|end_of_image|>"]
    if "<|begin_of_image|>" in TEMPLATE
    else ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]
)
IMAGE_ID = towers.IMAGE
SETTINGS = QWEN_SETTINGS | {"size": {"shortest_edge": 4096, "longest_edge": 512 * 512}}


def write_seeing_model(folder: Path, family: str = "qwen4_exp") -> Path:
    """Its image token is not a special one, which is the harder case."""
    folder = towers.write_tower_model(folder, family)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    model, added = tokenizer["model"], tokenizer["added_tokens"]
    spellings = {towers.START: START, towers.IMAGE: IMAGE, towers.END: END}
    model["vocab"] = {spellings.get(id, text): id for text, id in model["vocab"].items()}
    model["merges"] = [pair for pair in model["merges"] if "".join(pair) in model["vocab"]]
    model["vocab"] |= {token["content"]: token["id"] for token in added}
    for id, spelling in spellings.items():
        added.append(added[0] | {"id": id, "content": spelling, "special": spelling != IMAGE})
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if family != "glm5_next":
        (folder / "preprocessor_config.json").write_text(json.dumps(SETTINGS))
    return folder


def png(width: int = 75, height: int = 43, seed: int = 0) -> bytes:
    return encode(picture(width, height, seed=seed))


def data_url(data: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(source: bytes | str) -> dict:
    """For OpenAI's chats, from a file or a URL."""
    url = data_url(source) if isinstance(source, bytes) else source
    return {"type": "image_url", "image_url": {"url": url}}


def text_part(text: str) -> dict:
    return {"type": "text", "text": text}
