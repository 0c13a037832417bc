"""Time answers with a --speculative-config and without, in turns, and check that they are equal.

    python bench/speculation.py MODEL -- --quantization nvfp4 --threads 1

MODEL is the folder of a chat model. One task has it repeat a source file with a small change, where
many drafts are right. In the next it writes freely, and in the last it samples noise.
"""

import difflib
import json
import re
import statistics
import sys
import time
import urllib.request
from pathlib import Path
from typing import Any

from client import HOST, Body
from common import BUILD, BenchError, count, make_parser
from server import Server

SOURCE = Path(__file__).parent / "speculation_source.txt"
TOKENS = 300
BEGUN = 20  # characters
OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def tasks(text: str) -> dict[str, Body]:
    """The answer is begun for the model, as a small one may otherwise only talk about the task."""
    ask = "Repeat this file exactly, but rename BenchError to UsageError."
    repeating = [
        {"role": "user", "content": f"```python\n{text}```\n\n{ask}"},
        {"role": "assistant", "content": f"```python\n{text[:BEGUN]}"},
    ]
    going_on = {"continue_final_message": True, "add_generation_prompt": False}
    return {
        "repeat a file": {"messages": repeating, "temperature": 0} | going_on,
        "write an essay": {"messages": [{"role": "user", "content": "Why is the sea salty?"}]},
        "sample noise": {"messages": repeating[:1], "temperature": 5, "top_p": 1, "top_k": 0},
    }


def fetch(server: Server, path: str, body: Body | None = None) -> str:
    content = json.dumps(body).encode() if body else None
    url = f"http://{HOST}:{server.port}{path}"
    request = urllib.request.Request(url, content, {"Content-Type": "application/json"})
    with OPENER.open(request) as response:
        return str(response.read().decode())


def answer(server: Server, task: Body, tokens: int) -> tuple[Any, float]:
    body = task | {"max_tokens": tokens, "ignore_eos": True, "seed": 1, "return_token_ids": True}
    start = time.perf_counter()
    choices = json.loads(fetch(server, "/v1/chat/completions", body))["choices"]
    return choices, time.perf_counter() - start


def decode(server: Server, task: Body) -> tuple[Any, float]:
    """The answer, and its seconds less those of a first token."""
    _, first = answer(server, task, 1)
    choices, seconds = answer(server, task, TOKENS)
    return choices, seconds - first


def drafts(server: Server) -> tuple[float, float]:
    page = fetch(server, "/metrics")
    checked, accepted = (
        sum(map(float, re.findall(rf"^vllm:spec_decode_num_{name}_total\S* (\S+)", page, re.M)))
        for name in ("draft_tokens", "accepted_tokens")
    )
    return checked, accepted


def compare(plain: Server, drafting: Server, name: str, task: Body, repeats: int) -> None:
    for server in (plain, drafting):
        answer(server, task, 1)  # from here on, the prompt is in the cache
    before = drafts(drafting)
    ratios = []
    for _ in range(repeats):
        (expected, slow), (found, fast) = decode(plain, task), decode(drafting, task)
        if found != expected:
            raise BenchError(f"{name}: the answers differ")
        ratios.append(slow / fast)
    after = drafts(drafting)
    checked, accepted = ((new - old) / repeats for old, new in zip(before, after, strict=True))
    print(
        f"{name:16} {statistics.median(ratios):5.2f} times as fast "
        f"({min(ratios):.2f} to {max(ratios):.2f}); "
        f"{accepted:.0f} of {checked:.0f} drafts were right, in {TOKENS} tokens"
    )


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("flags", nargs="*", help="for both servers")
    parser.add_argument("--config", default='{"method": "ngram"}', help="the --speculative-config")
    parser.add_argument("--source", type=Path, default=SOURCE, help="the file to repeat")
    parser.add_argument("--repeats", type=count, default=7)
    parser.add_argument("--nybble", type=Path, default=BUILD / "nybble")
    given = parser.parse_intermixed_args()
    with (
        Server(given.nybble, given.model, [*given.flags, "--no-speculation"]) as plain,
        Server(given.nybble, given.model, [*given.flags, "-sc", given.config]) as drafting,
    ):
        text = given.source.read_text(encoding="utf-8")
        for name, task in tasks(text).items():
            compare(plain, drafting, name, task, given.repeats)
        [choice], _ = answer(plain, tasks(text)["repeat a file"], TOKENS)
    copy = choice["message"]["content"]
    likeness = difflib.SequenceMatcher(None, copy, text[BEGUN:][: len(copy)], False).ratio()
    print(f"the repeated file is {likeness:.0%} like the original")


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"error: {error}")
