"""What the scripts in this folder share: paths, errors, flags and the running of programs."""

import argparse
import json
import shlex
import subprocess
from pathlib import Path
from typing import Any

BUILD = Path(__file__).parent.parent / "build"
SHAPES = Path(__file__).parent / "shapes"

Config = dict[str, Any]


class BenchError(Exception):
    """Something that the user can put right."""


def read_config(folder: Path) -> Config:
    """With the sizes of attention that a config may leave out."""
    config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config |= config.get("text_config", {})
    heads = config["num_attention_heads"]
    return {"head_dim": config["hidden_size"] // heads, "num_key_value_heads": heads} | config


def run_for_text(*words: object, with_errors: bool = False, folder: Path | None = None) -> str:
    command = [str(word) for word in words]
    result = subprocess.run(command, capture_output=True, text=True, check=False, cwd=folder)
    if result.returncode != 0:
        raise BenchError(f"{shlex.join(command)} failed:\n{result.stderr or result.stdout}")
    return result.stdout + (result.stderr if with_errors else "")


def run_for_json(*words: object) -> Any:
    return json.loads(run_for_text(*words))


def make_parser(description: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)
