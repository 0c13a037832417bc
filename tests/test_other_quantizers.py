"""Checkpoints that compressed-tensors and ModelOpt write, and ours as transformers reads them."""

import json

import pytest

from support.converting import PROMPT, SMALL, convert
from support.families import tiny_tensors
from support.oracle import check_tightly, load_oracle, score
from support.server import refusal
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
    folder = convert(nybble, tiny_model(family), tmp_path / "new", *flags)
    check(folder, decompressed(folder))


@pytest.mark.parametrize("quantization", ["nvfp4", "mxfp8"])
def test_compressed_tensors_reads_our_experts(nybble, tiny_model, tmp_path, check, quantization):
    """transformers misreads the scales of these experts, so the package is called by itself."""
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


def export_with_modelopt(source, recipe, folder):
    """Gives the tensors that it wrote."""
    import torch
    from modelopt.torch import export, quantization
    from safetensors.torch import load_file

    model = load_oracle(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda m: m(torch.tensor([PROMPT])))
    export.export_hf_checkpoint(model, export_dir=folder)
    return load_file(folder / "model.safetensors")


def dequantized_fp4(values, scale, global_scale):
    import torch
    from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

    kind, group = (MXFP4QTensor, 32) if global_scale is None else (NVFP4QTensor, 16)
    shape = torch.Size([*values.shape[:-1], 2 * values.shape[-1]])
    return kind(shape, torch.float32, values).dequantize(
        scale=scale, double_scale=global_scale, block_sizes={-1: group}
    )


def oracle_with(source, weights, folder):
    config = json.loads((source / "config.json").read_text())
    values = {name: Tensor("F32", weight.contiguous().numpy()) for name, weight in weights.items()}
    assert values
    return load_oracle(write_model(folder, config, read_tensors(source) | values))


@pytest.mark.parametrize(
    ("family", "recipe"),
    [
        ("llama", "NVFP4_DEFAULT_CFG"),
        ("llama", "MXFP4_DEFAULT_CFG"),
        ("qwen3_moe", "NVFP4_DEFAULT_CFG"),
    ],
)
def test_we_read_what_modelopt_writes(tiny_model, tmp_path, check, family, recipe):
    tensors = export_with_modelopt(tiny_model(family), recipe, tmp_path / "new")
    weights = {
        name: dequantized_fp4(values, tensors[f"{name}_scale"], tensors.get(f"{name}_scale_2"))
        for name, values in tensors.items()
        if f"{name}_scale" in tensors
    }
    check(tmp_path / "new", oracle_with(tiny_model(family), weights, tmp_path / "oracle"))


@pytest.mark.parametrize(
    "recipe", ["NVFP4_MLP_ONLY_CFG", "FP8_DEFAULT_CFG", "FP8_PER_CHANNEL_PER_TOKEN_CFG"]
)
def test_we_read_modelopts_gpt_oss(tiny_model, tmp_path, check, recipe):
    """ModelOpt cannot read its stacks back. That the values are near the source's shows that they
    are taken as it meant them."""
    source = tiny_model("gpt_oss")
    tensors = export_with_modelopt(source, recipe, tmp_path / "new")
    weights = {}
    for name, original in read_tensors(source).items():
        scale = tensors.get(f"{name}_weight_scale", tensors.get(f"{name}_scale"))
        if scale is None:
            continue
        values = tensors[name]
        if "NVFP4" in recipe:
            turned = (values.mT.contiguous(), scale.mT.contiguous())
            weights[name] = dequantized_fp4(*turned, tensors[f"{name}_weight_scale_2"]).mT
        else:
            weights[name] = values.float() * scale.reshape(-1, *[1] * (values.dim() - 1))
        assert abs(weights[name].numpy() - original.floats()).mean() < original.floats().std() / 8
    check(tmp_path / "new", oracle_with(source, weights, tmp_path / "oracle"))


@pytest.mark.parametrize(
    "recipe", ["MXFP4_DEFAULT_CFG", "MXFP8_DEFAULT_CFG", "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG"]
)
def test_modelopts_other_stacks_are_refused(serve, tiny_model, tmp_path, recipe):
    export_with_modelopt(tiny_model("gpt_oss"), recipe, tmp_path)
    assert "use its NVFP4 or FP8 export" in refusal(serve, tmp_path, *SMALL, "--device", "cpu")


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
    import torch
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP8QTensor

    config = tiny_config("llama", hidden_size=384, intermediate_size=256, head_dim=128)
    source = write_model(tmp_path / "source", config, tiny_tensors(config))
    tensors, oracle = export_with_modelopt(source, recipe, tmp_path / "new"), load_oracle(source)
    for name, weight in oracle.named_parameters():
        if (scale := tensors.get(f"{name}_scale")) is None:
            continue
        kind = MXFP8QTensor if "MXFP8" in recipe else FP8QTensor
        options = {"scale": scale[:, None] if "CHANNEL" in recipe else scale}
        if "BLOCKWISE" in recipe:
            options = {"scale": scale[:, 0, :, 0], "block_sizes": {-1: 128, -2: 128}}
        weight.copy_(kind(weight.shape, torch.float32, tensors[name]).dequantize(**options))
    check(tmp_path / "new", oracle)
