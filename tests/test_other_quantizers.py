"""Checkpoints that compressed-tensors and ModelOpt write, and ours as transformers reads them.

Each test is skipped unless its package is installed.
"""

import json

import pytest

from support.converting import PROMPT, SMALL, convert
from support.families import tiny_tensors
from support.oracle import check_tightly, load_oracle, score
from support.tensors import Tensor, read_tensors
from support.tiny import tiny_config, write_model

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def check(serve):
    def check_folder(folder, oracle):
        server = serve(folder, *SMALL, "--device", "cpu", "--dtype", "float32")
        check_tightly(oracle, score(server, PROMPT, 8))
        assert "warning" not in server.log

    return check_folder


def decompressed(folder):
    """It is decompressed to BF16, and then widened."""
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        dtype=torch.bfloat16,
        experts_implementation="eager",
        quantization_config=transformers.CompressedTensorsConfig(dequantize=True),
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return torch.nn.Module.float(model).requires_grad_(False)


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3", ["-q", "nvfp4"]),
        ("qwen3_5", ["-q", "nvfp4", "--module-format", "mlp=mxfp4", "layers.0=bf16"]),
        ("qwen3_moe", ["-q", "mxfp4"]),
        ("qwen3_moe", ["-q", "nvfp4", "--module-format", "experts=mxfp4"]),
        ("llama", ["-q", "mxfp8"]),
        ("qwen3", ["-q", "nvfp4", "--module-format", "self_attn=mxfp8"]),
    ],
)
def test_transformers_reads_what_we_write(nybble, tiny_model, tmp_path, check, family, flags):
    pytest.importorskip("compressed_tensors")
    folder = convert(nybble, tiny_model(family), tmp_path / "new", *flags)
    check(folder, decompressed(folder))


@pytest.mark.parametrize("quantization", ["nvfp4", "mxfp8"])
def test_compressed_tensors_reads_our_experts(nybble, tiny_model, tmp_path, check, quantization):
    """transformers misreads the scales of these experts, so the package is called by itself."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import QuantizationConfig
    from compressed_tensors.compressors import BaseCompressor
    from safetensors.torch import load_file

    folder = convert(nybble, tiny_model("qwen3_moe"), tmp_path / "new", "-q", quantization)
    config = json.loads((folder / "config.json").read_text())
    settings = QuantizationConfig.model_validate(config.pop("quantization_config"))
    (scheme,) = settings.config_groups.values()
    compressor = BaseCompressor.get_value_from_registry(settings.format)
    stored = load_file(folder / "model.safetensors")
    values = read_tensors(tiny_model("qwen3_moe"))
    for name in values:
        module = name.removesuffix(".weight")
        if f"{module}.weight_scale" in stored:
            members = compressor.compression_param_names(scheme)
            state = {member: stored[f"{module}.{member}"] for member in members}
            weight = compressor.decompress(state, scheme)["weight"]
            values[name] = Tensor("F32", weight.float().numpy())
    check(folder, load_oracle(write_model(tmp_path / "values", config, values)))


def extremes(weight, settings):
    """The least and the largest of the weights that share each scale."""
    import torch

    if settings.strategy == "tensor":
        return torch.aminmax(weight.reshape(1, -1), dim=1)
    rows, columns = settings.block_structure or (1, settings.group_size or weight.shape[1])
    largest = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
    return -largest(-weight[None])[0], largest(weight[None])[0]


@pytest.mark.parametrize(
    "preset", ["NVFP4A16", "MXFP4A16", "MXFP8A16", "FP8", "FP8_DYNAMIC", "FP8_BLOCK"]
)
def test_we_read_what_compressed_tensors_writes(tiny_model, tmp_path, check, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    model, oracle = load_oracle(tiny_model("llama")), load_oracle(tiny_model("llama"))
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, module in model.named_modules():
        if not hasattr(module, "quantization_scheme"):
            continue
        settings, weight, global_scale = module.quantization_scheme.weights, module.weight, None
        if preset == "NVFP4A16":
            global_scale = utils.generate_gparam(weight.min(), weight.max())
            module.weight_global_scale.data.copy_(global_scale)
        low, high = extremes(weight, settings)
        scale, zero = utils.calculate_qparams(low, high, settings, global_scale)
        module.weight_scale.data.copy_(scale)
        rounded = quantization.fake_quantize(
            weight, scale, zero, settings, global_scale=global_scale
        )
        oracle.get_submodule(name).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    check(tmp_path, oracle)


@pytest.mark.parametrize("recipe", ["NVFP4_DEFAULT_CFG", "MXFP4_DEFAULT_CFG"])
def test_we_read_what_modelopt_writes(tiny_model, tmp_path, check, recipe):
    pytest.importorskip("modelopt")
    import torch
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor
    from safetensors.torch import load_file

    model, oracle = load_oracle(tiny_model("llama")), load_oracle(tiny_model("llama"))
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.tensor([PROMPT])))
    export.export_hf_checkpoint(model, export_dir=tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name, weight in oracle.named_parameters():
        if f"{name}_scale" in tensors:
            is_nvfp4 = f"{name}_scale_2" in tensors
            stored = (NVFP4QTensor if is_nvfp4 else MXFP4QTensor)(
                weight.shape, torch.float32, tensors[name]
            )
            weight.copy_(
                stored.dequantize(
                    scale=tensors[f"{name}_scale"],
                    double_scale=tensors.get(f"{name}_scale_2"),
                    block_sizes={-1: 16 if is_nvfp4 else 32},
                )
            )
    check(tmp_path, oracle)


@pytest.mark.parametrize(
    "recipe",
    [
        "MXFP8_DEFAULT_CFG",
        "FP8_DEFAULT_CFG",
        "FP8_PER_CHANNEL_PER_TOKEN_CFG",
        "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    ],
)
def test_we_read_the_fp8_that_modelopt_writes(tiny_model, tmp_path, check, recipe):
    pytest.importorskip("modelopt")
    import torch
    from modelopt.torch import export, quantization
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor
    from safetensors.torch import load_file

    config = tiny_config("llama", hidden_size=384, intermediate_size=256, head_dim=128)
    source = write_model(tmp_path / "source", config, tiny_tensors(config))
    model, oracle = load_oracle(source), load_oracle(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.tensor([PROMPT])))
    export.export_hf_checkpoint(model, export_dir=tmp_path / "new")
    tensors = load_file(tmp_path / "new" / "model.safetensors")
    for name, weight in oracle.named_parameters():
        if (scale := tensors.get(f"{name}_scale")) is None:
            continue
        kind = MXFP8QTensor if "MXFP8" in recipe else FP8QTensor
        options = {"scale": scale[:, None] if "CHANNEL" in recipe else scale}
        if "BLOCKWISE" in recipe:
            options = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        weight.copy_(kind(weight.shape, torch.float32, tensors[name]).dequantize(**options))
    check(tmp_path / "new", oracle)
