"""Write a model in FP4 with plain round-to-nearest, to compare with `--quantization`'s search.

    python bench/write_nearest.py MODEL nvfp4|mxfp4 FOLDER

Each block takes its scale from its largest weight. MODEL is a dense Llama or Qwen in one file, as
a folder or a hub id. It needs the packages of tests/requirements.txt, and no GPU.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
from safetensors.torch import load_file, save_file


def rounded(name: str, weight: Any, kind: str) -> dict[str, Any]:
    """By ModelOpt's rules, and under its names."""
    if kind == "nvfp4":
        values, scales, global_scale = NVFP4QTensor.quantize(weight.float(), 16)
        tensors = {f"{name}_scale_2": global_scale}
    else:
        values, scales = MXFP4QTensor.quantize(weight.float(), 32)
        tensors = {}
    packed = values._quantized_data
    return tensors | {name: packed, f"{name}_scale": scales.reshape(len(weight), -1)}


def main(source: Path, kind: str, folder: Path) -> None:
    if not source.is_dir():
        source = Path(snapshot_download(str(source), allow_patterns=["*.json", "*.safetensors"]))
    tensors = load_file(source / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors |= rounded(name, tensors[name], kind)
    folder.mkdir(parents=True)
    save_file(tensors, folder / "model.safetensors")
    for path in source.glob("*.json"):
        shutil.copyfile(path, folder / path.name)
    config = json.loads((source / "config.json").read_text())
    config["quantization_config"] = {
        "quant_method": "modelopt",
        "quant_algo": f"W4A16_{kind.upper()}",
        "ignore": ["lm_head"],
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    if len(sys.argv) != 4 or sys.argv[2] not in ("nvfp4", "mxfp4"):
        sys.exit(__doc__)
    main(Path(sys.argv[1]), sys.argv[2], Path(sys.argv[3]))
