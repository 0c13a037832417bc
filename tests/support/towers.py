"""Tiny checkpoints with a vision tower and a drafter, and conversations with images for them."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from support.drafters.cases import write_case
from support.images import GLM_SETTINGS, QWEN_SETTINGS, encode, picture, read_as_vllm
from support.oracle import Scored, random_prompt
from support.tensors import Tensor, Tensors, read_tensors
from support.tiny import write_model, write_tokenizer
from support.weights import Config, Maker

TOWER_FAMILIES = ["qwen3_5", "qwen3_5_moe", "qwen4_exp", "glm5_next"]
START, IMAGE, END = 300, 301, 302
SCOPE = "model.visual"

# Heads of 72 and of 64, and MLPs that need padding.
QWEN_TOWER: Config = {"depth": 2, "intermediate_size": 144, "num_position_embeddings": 25}
TOWERS: dict[str, Config] = {
    "qwen3_5": QWEN_TOWER | {"hidden_size": 576, "num_heads": 8},
    "qwen3_5_moe": QWEN_TOWER | {"hidden_size": 128, "num_heads": 2, "hidden_act": "gelu"},
    "qwen4_exp": QWEN_TOWER | {"hidden_size": 64, "num_heads": 2},
    "glm5_next": {
        "depth": 2,
        "hidden_size": 128,
        "num_heads": 2,
        "intermediate_size": 80,
        "projection_intermediate_size": 208,
        "swiglu_limit": 1.5,
    },
}
PROCESSORS = {
    "qwen": QWEN_SETTINGS | {"size": {"shortest_edge": 4096, "longest_edge": 80 * 32 * 32}},
    "glm": GLM_SETTINGS | {"min_image_tokens": 4, "max_image_tokens": 80},
}


class TowerMaker(Maker):
    def layer_norm(self, module: str, width: int) -> None:
        self.plain_norm(module, width)
        self.add(f"{module}.bias", self.random(f"{module}.bias").standard_normal(width) / 2)

    def convolution_of(self, module: str, shape: tuple[int, ...], size: float) -> None:
        self.linear(module, (shape[0], int(np.prod(shape[1:]))), size, bias=True)
        flat = self.tensors[f"{module}.weight"]
        self.tensors[f"{module}.weight"] = Tensor(flat.dtype, flat.data.reshape(shape))

    def attention_of(self, scope: str) -> None:
        self.linear(f"{scope}.attn.qkv", (3 * self.hidden, self.hidden), 1.2, bias=True)
        self.linear(f"{scope}.attn.proj", (self.hidden, self.hidden), 1.5, bias=True)

    def qwen(self, features: int) -> Tensors:
        hidden, inner = self.hidden, self.config["intermediate_size"]
        self.convolution_of(f"{SCOPE}.patch_embed.proj", (hidden, 3, 2, 16, 16), 3)
        table = (self.config["num_position_embeddings"], hidden)
        self.linear(f"{SCOPE}.pos_embed", table, hidden**0.5)
        for layer in range(self.config["depth"]):
            scope = f"{SCOPE}.blocks.{layer}"
            self.layer_norm(f"{scope}.norm1", hidden)
            self.attention_of(scope)
            self.layer_norm(f"{scope}.norm2", hidden)
            self.linear(f"{scope}.mlp.linear_fc1", (inner, hidden), 1, bias=True)
            self.linear(f"{scope}.mlp.linear_fc2", (hidden, inner), 1.5, bias=True)
        self.layer_norm(f"{SCOPE}.merger.norm", hidden)
        self.linear(f"{SCOPE}.merger.linear_fc1", (4 * hidden, 4 * hidden), 1, bias=True)
        self.linear(f"{SCOPE}.merger.linear_fc2", (features, 4 * hidden), 2, bias=True)
        return self.tensors

    def glm(self, features: int) -> Tensors:
        hidden, inner = self.hidden, self.config["projection_intermediate_size"]
        self.convolution_of(f"{SCOPE}.patch_embed.proj", (hidden, 3, 2, 14, 14), 1.5)
        for layer in range(self.config["depth"]):
            scope = f"{SCOPE}.blocks.{layer}"
            self.plain_norm(f"{scope}.norm1", hidden)
            self.attention_of(scope)
            for norm in ("q_norm", "k_norm"):
                self.plain_norm(f"{scope}.attn.{norm}", hidden // self.config["num_heads"], 1.3)
            self.plain_norm(f"{scope}.norm2", hidden)
            self.mlp(f"{scope}.mlp", self.config["intermediate_size"], bias=True)
        self.plain_norm(f"{SCOPE}.post_layernorm", hidden)
        self.convolution_of(f"{SCOPE}.downsample", (features, hidden, 2, 2), 1)
        self.linear(f"{SCOPE}.merger.proj", (features, features), 1)
        self.layer_norm(f"{SCOPE}.merger.post_projection_norm", features)
        for part in ("gate_proj", "up_proj"):
            self.linear(f"{SCOPE}.merger.{part}", (inner, features), 1.5)
        self.linear(f"{SCOPE}.merger.down_proj", (features, inner), 3)
        return self.tensors


def with_tower(family: str, text: Config) -> Config:
    vision = TOWERS[family] | {"out_hidden_size": text["hidden_size"]}
    if family == "glm5_next":
        tokens = {"image_start_token_id": START, "image_end_token_id": END}
        return text | tokens | {"vision_config": vision, "image_token_id": IMAGE}
    tokens = {"vision_start_token_id": START, "vision_end_token_id": END, "image_token_id": IMAGE}
    return {"model_type": family, "text_config": text, "vision_config": vision, **tokens}


def nested(name: str) -> str:
    is_flat = name.startswith("model.") and not name.startswith("model.language_model.")
    return name.replace("model.", "model.language_model.", 1) if is_flat else name


def write_tower_model(folder: Path, family: str) -> Path:
    """Gives the model's folder. Beside it lies `oracle`, the same without its drafter."""
    case = write_case(f"{family}-mtp", folder / "text")
    config = with_tower(family, json.loads((case.model / "config.json").read_text()))
    maker = TowerMaker(config["vision_config"], "BF16", 0)
    kind = "glm" if family == "glm5_next" else "qwen"
    tower = getattr(maker, kind)(config["vision_config"]["out_hidden_size"])
    for name, source in {"model": case.model, "oracle": case.reference / "target"}.items():
        tensors = {nested(name): tensor for name, tensor in read_tensors(source).items()}
        write_tokenizer(write_model(folder / name, config, tensors | tower))
        (folder / name / "preprocessor_config.json").write_text(json.dumps(PROCESSORS[kind]))
    return folder / "model"


def write_picture(folder: Path, width: int, height: int, seed: int = 0) -> Path:
    path = folder / f"{width}x{height}-{seed}.png"
    path.write_bytes(encode(picture(width, height, seed=seed)))
    return path


@dataclass
class Conversation:
    """A prompt, as the driver and as transformers take it."""

    prompt: list[int]
    images: list[dict[str, Any]]
    pixels: Any  # what the image processor gives

    def request(self, max_tokens: int, *, scores: bool = False) -> dict[str, Any]:
        fields = {"prompt": self.prompt, "images": self.images}
        return fields | {"max_tokens": max_tokens, "scores": scores}


def converse(model: Path, *parts: int | list[int] | Path) -> Conversation:
    """Each part is an image's file, some tokens, or a number of random ones."""
    import transformers

    settings = json.loads((model / "preprocessor_config.json").read_text())
    kind = settings.pop("image_processor_type").removesuffix("Fast")
    paths = [part for part in parts if isinstance(part, Path)]
    pictures = [read_as_vllm(path.read_bytes()) for path in paths]
    pixels = getattr(transformers, kind)(**settings)(pictures, return_tensors="pt")
    counts = iter((pixels["image_grid_thw"].prod(dim=1) // 4).tolist())
    prompt: list[int] = []
    images = []
    for part in parts:
        if isinstance(part, Path):
            images.append({"path": str(part), "position": len(prompt) + 1})
            prompt += [START, *[IMAGE] * next(counts), END]
        else:
            prompt += part if isinstance(part, list) else random_prompt(part, START)
    return Conversation(prompt, images, pixels)


class SeeingOracle:
    """Stands in for a model of text in support.oracle, and shows it one conversation's images."""

    def __init__(self, model: Any, conversation: Conversation) -> None:
        self.model = model
        self.conversation = conversation
        self.named_parameters = model.named_parameters

    def __call__(self, ids: Any, **options: Any) -> Any:
        import torch

        # An answer may have the image token too, and there it is text.
        length = len(self.conversation.prompt)
        in_image = (ids == IMAGE) & (torch.arange(ids.shape[1]) < length)
        masks = (in_image[..., None], None)
        self.model.model.get_placeholder_mask = lambda *_, **__: masks
        if hasattr(self.model.model, "get_rope_index"):
            options["mm_token_type_ids"] = in_image.int()
        return self.model(input_ids=ids, **self.conversation.pixels, **options)


def load_seeing_oracle(model: Path) -> Any:
    import torch
    import transformers

    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    oracle, report = transformers.AutoModelForImageTextToText.from_pretrained(
        model.parent / "oracle",
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return oracle.requires_grad_(False)


def see(build_dir: Path, model: Path, *batches: list[Any], **options: Any) -> list[Any]:
    """The answers to all requests in turn. Those of one batch run together."""
    command = [str(build_dir / "tests/see_images"), json.dumps({"model": str(model), **options})]
    lines = "".join(json.dumps(batch) + "\n" for batch in batches)
    result = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return [answer for line in result.stdout.splitlines() for answer in json.loads(line)]


def scored(conversation: Conversation, answer: dict[str, Any]) -> Scored:
    tokens = conversation.prompt + answer["tokens"]
    return Scored(tokens, np.array(answer["logprobs"], dtype=np.float64), len(answer["tokens"]))
