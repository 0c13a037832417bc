"""A tiny chat model that takes images, and the parts that send it one.

NYBBLE_TEST_TEMPLATE may name a published template of Qwen3.5's or GLM's kind, in place of ours.
"""

import base64
import json
import os
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from support.images import QWEN_SETTINGS, encode, picture
from support.oracle import load_oracle
from support.tiny import TOKENIZER_SIZE, write_tiny_model, write_tokenizer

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
START_ID, IMAGE_ID, END_ID = range(TOKENIZER_SIZE, TOKENIZER_SIZE + 3)
SETTINGS = QWEN_SETTINGS | {"size": {"shortest_edge": 4096, "longest_edge": 512 * 512}}
TOWER = {"depth": 1, "hidden_size": 128, "intermediate_size": 128, "num_heads": 2}


def write_seeing_model(folder: Path) -> Path:
    """Its image token is not a special one, which is the harder case."""
    import torch
    import transformers

    text = load_oracle(write_tiny_model(folder / "text", "qwen3_5", vocab_size=336))
    config = transformers.AutoConfig.for_model(
        "qwen3_5",
        text_config=text.config.to_dict(),
        vision_config=TOWER
        | {"out_hidden_size": text.config.hidden_size, "num_position_embeddings": 16},
        tie_word_embeddings=text.config.tie_word_embeddings,
        vision_start_token_id=START_ID,
        image_token_id=IMAGE_ID,
        vision_end_token_id=END_ID,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    model.model.language_model.load_state_dict(text.model.state_dict())
    model.lm_head.load_state_dict(text.lm_head.state_dict())
    folder = folder / "seeing"
    model.save_pretrained(folder)

    write_tokenizer(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for spelling in START, IMAGE, END:
        tokenizer.add_tokens([AddedToken(spelling, special=spelling != IMAGE, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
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
