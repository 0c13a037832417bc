"""The speed table's row for an image. A chat needs a tokenizer, so the shape gets one of bytes."""

import base64
import http.client
import json
import shutil
import statistics
import struct
import tempfile
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from client import HOST, Body
from common import BenchError
from server import Server
from speed_http import ROW_SECONDS
from speed_result import Result, Setup
from speed_rows import Screenshot, Work

MARKS = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>"]  # the ids after the bytes'
TEMPLATE = (
    "{% for message in messages %}{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '" + "".join(MARKS) + "' }}"
    "{% endfor %}{% endif %}{% endfor %}"
)
GLYPH = (18, 9)  # its height and width


def write_byte_tokenizer(folder: Path) -> None:
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    characters = [*visible, *range(256, 512 - len(visible))]
    level = {"type": "ByteLevel", "add_prefix_space": False}
    tokenizer = {
        "model": {
            "type": "BPE",
            "vocab": {chr(c): i for i, c in enumerate(characters)},
            "merges": [],
        },
        "added_tokens": [
            {"id": 256 + i, "content": m, "special": True} for i, m in enumerate(MARKS)
        ],
        "pre_tokenizer": level,
        "decoder": level,
    }
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(TEMPLATE, encoding="utf-8")


def screenshot(work: Screenshot, seed: int) -> bytes:
    """A PNG of something like a screen full of text."""
    random = np.random.default_rng(seed)
    glyphs = random.choice(np.array([30, 30, 30, 120, 230], np.uint8), (64, *GLYPH))
    glyphs[:24] = 30
    text = glyphs[
        random.integers(64, size=(work.height // GLYPH[0] + 1, work.width // GLYPH[1] + 1))
    ]
    grey = text.transpose(0, 2, 1, 3).reshape(len(text) * GLYPH[0], -1)[: work.height, : work.width]
    rows = np.pad(grey.repeat(3, axis=1), ((0, 0), (1, 0)))
    header = struct.pack(">IIBBBBB", work.width, work.height, 8, 2, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(rows.tobytes()), b"IEND"]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def time_answer(server: Server, parts: list[Body]) -> tuple[float, int]:
    """The seconds to an answer of one token, and the prompt's tokens."""
    body = json.dumps({"messages": [{"role": "user", "content": parts}], "max_tokens": 1}).encode()
    connection = http.client.HTTPConnection(HOST, server.port, timeout=ROW_SECONDS)
    try:
        began = time.perf_counter()
        connection.request(
            "POST", "/v1/chat/completions", body, {"Content-Type": "application/json"}
        )
        response = connection.getresponse()
        content = response.read()
        seconds = time.perf_counter() - began
    finally:
        connection.close()
    if response.status != http.HTTPStatus.OK:
        raise BenchError(f"status {response.status}: {content.decode(errors='replace')}")
    usage = json.loads(content)["usage"]
    if usage["prompt_tokens_details"]["cached_tokens"] > 0:
        raise BenchError("a prompt was cached")
    return seconds, usage["prompt_tokens"]


def time_image(server: Server, work: Screenshot, repeats: int) -> Result:
    """The first image only warms up, and is noted."""
    added = []
    for turn in range(1 + repeats):
        file = screenshot(work, turn)
        url = "data:image/png;base64," + base64.b64encode(file).decode()
        image = {"type": "image_url", "image_url": {"url": url}}
        question = {"type": "text", "text": f"{turn}: what does this say?"}
        without, text_tokens = time_answer(server, [question])
        seconds, tokens = time_answer(server, [question, image])
        added.append(1e3 * (seconds - without))
    notes = [
        f"{tokens - text_tokens:,} tokens from {len(file) / 1e6:.2f} MB",
        f"{1e3 * without:.0f} ms without it",
        f"the server's first added {added[0]:.0f} ms",
    ]
    return Result(statistics.median(added[1:]), notes)


def measure_image(setup: Setup, works: list[Work]) -> Iterator[Result]:
    [work] = works
    assert isinstance(work, Screenshot)
    with tempfile.TemporaryDirectory(prefix="nybble-", dir=setup.scratch) as scratch:
        folder = shutil.copytree(setup.shape, Path(scratch) / "model")
        write_byte_tokenizer(folder)
        with Server(setup.nybble, folder, [*setup.flags, "--load-format", "dummy"]) as server:
            yield time_image(server, work, setup.repeats)
