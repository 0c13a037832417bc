"""Write a model in NVFP4 as ModelOpt makes it, with scales for its activations.

    python bench/write_calibrated.py MODEL TEXT FOLDER

`--prefill-activations 4` needs such scales, and `nybble convert` makes none. This is for measuring
that setting on a small model. It needs the `nvidia-modelopt` package, and no GPU.
"""

import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from modelopt.torch import export, quantization
from transformers import AutoModelForCausalLM, AutoTokenizer

WINDOW = 1024


def main(source: str, text: Path, folder: Path) -> None:
    # From a folder, ModelOpt copies the tokenizer as it is, which `nybble eval` insists on.
    if not Path(source).is_dir():
        source = snapshot_download(source, allow_patterns=["*.json", "*.safetensors"])
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens = torch.tensor([tokenizer.encode(text.read_text(encoding="utf-8"))])

    def read_text(model: Any) -> None:
        for window in tokens.split(WINDOW, dim=1):
            model(window)

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        quantization.quantize(model, quantization.NVFP4_DEFAULT_CFG, read_text)
        export.export_hf_checkpoint(model, export_dir=folder)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    main(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
