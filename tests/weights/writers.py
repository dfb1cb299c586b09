"""Writes tiny quantized checkpoints with each format's own library: python -m tests.weights.writers FOLDER

Each lands in FOLDER/CASE, and that library's dequantization of it, in float32, in FOLDER/CASE/dequantized.
This runs as a process of its own because the libraries patch transformers when they are imported.
"""

import json
import re
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.weights.quantized import CASES

LINEAR = re.compile(r"(?!.*(vision|visual|router)).*(_proj|in_proj_qkv|in_proj_z)\.weight")


def compressed_tensors(base, folder, preset, **changes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as ct

    linears = _linears(base)
    model = torch.nn.Module()
    for name, linear in linears.items():
        _parent(model, name).add_module(name.rpartition(".")[2], linear)
    scheme = ct.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    ct.apply_quantization_config(model, ct.QuantizationConfig(config_groups={"group_0": scheme}))
    weights = {name: _calibrate(linear, scheme.weights) for name, linear in linears.items()}
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    stored = {
        name: tensor.bfloat16() if name.endswith(".weight_scale") and tensor.dtype == torch.float32 else tensor
        for name, tensor in model.state_dict().items()
    }
    _save(base, folder, linears, stored)
    compressor.update_config(folder)
    return weights


def _parent(model, name):
    for part in name.split(".")[:-1]:
        if not hasattr(model, part):
            model.add_module(part, torch.nn.Module())
        model = getattr(model, part)
    return model


def _calibrate(linear, arguments):
    """Sets the scales from the weight's extremes, as llm-compressor does, and returns the rounded weight."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight, overall = linear.weight, None
    block = arguments.block_structure or (
        len(weight) if arguments.strategy == "tensor" else 1,
        arguments.group_size or weight.shape[1],
    )
    least, most = (sign * torch.max_pool2d(sign * weight[None], block, ceil_mode=True)[0] for sign in (-1, 1))
    if hasattr(linear, "weight_global_scale"):
        overall = linear.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    scale, zero = calculate_qparams(least, most, arguments, overall)
    linear.weight_scale.copy_(scale.bfloat16().view_as(linear.weight_scale))
    linear.weight_zero_point.copy_(zero.view_as(linear.weight_scale))
    for name, parameter in linear.named_parameters():
        if name.startswith("input") and name.endswith("scale"):
            parameter.fill_(1.0)
    return fake_quantize(weight, linear.weight_scale, linear.weight_zero_point, arguments, global_scale=overall)


def modelopt(base, folder, preset, fp8_cache=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    settings = getattr(mtq, preset)
    if fp8_cache:
        settings = {**settings, "quant_cfg": [*settings["quant_cfg"], *mtq.FP8_KV_CFG["quant_cfg"]]}
    model = tiny.reference_model(base).bfloat16()
    mtq.quantize(model, settings, lambda model: model(torch.arange(3, 259).view(4, 64)))
    export_hf_checkpoint(model, export_dir=folder)
    stored, weights = load_file(folder / "model.safetensors"), {}
    for module in (name.removesuffix(".weight_scale") for name in stored if name.endswith(".weight_scale")):
        codes, scale = stored[f"{module}.weight"], stored[f"{module}.weight_scale"]
        if codes.dtype == torch.uint8:
            packed = NVFP4QTensor(torch.Size((len(codes), 2 * codes.shape[1])), torch.float32, codes)
            overall = stored[f"{module}.weight_scale_2"]
            weights[module] = packed.dequantize(scale=scale, double_scale=overall, block_sizes={-1: 16})
        else:
            weights[module] = codes.float() * (scale.view(-1, 1) if scale.ndim < 2 else scale)
    return weights


def transformers_fp8(base, folder, **settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config = FineGrainedFP8Config(**settings)
    quantizer = Fp8Quantize(SimpleNamespace(quantization_config=config))
    linears, stored, weights = _linears(base), {}, {}
    for name, linear in linears.items():
        stored |= quantizer.convert({f"{name}.weight": [linear.weight]})
        scales = torch.kron(stored[f"{name}.weight_scale_inv"].float(), torch.ones(config.weight_block_size))
        weights[name] = stored[f"{name}.weight"].float() * scales
    _save(base, folder, linears, stored, config.to_dict())
    return weights


def awq(base, folder, group_size, kept):
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm

    linears = {name: linear for name, linear in _linears(base).items() if kept not in name}
    stored, weights = {}, {}
    for name, linear in linears.items():
        scales, zeros = _min_max(linear.weight, 4, group_size)
        layer = WQLinear_GEMM.from_linear(linear, 4, group_size, scales=scales.T, zeros=zeros.T, device="cpu")
        stored |= layer.state_dict(prefix=f"{name}.")
        weights[name] = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, group_size).T
    settings = {"bits": 4, "group_size": group_size, "version": "gemm", "zero_point": True}
    _save(base, folder, linears, stored, {"quant_method": "awq", "modules_to_not_convert": [kept], **settings})
    return weights


def gptq(base, folder, bits, group_size):
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear

    linears, stored, weights = _linears(base), {}, {}
    for name, linear in linears.items():
        layer = QuantLinear(bits, group_size, linear.in_features, linear.out_features, bias=False, g_idx=True)
        layer.pack(linear, *_min_max(linear.weight, bits, layer.group_size), device="cpu")
        stored |= {key: tensor.clone() for key, tensor in layer.state_dict(prefix=f"{name}.").items()}
        del layer.g_idx  # with it, the forward pass drops outputs beyond the number of inputs
        weights[name] = layer.float()(torch.eye(linear.in_features)).T
    settings = {"bits": bits, "group_size": group_size, "desc_act": False, "sym": False}
    _save(base, folder, linears, stored, {"quant_method": "gptq", **settings})
    return weights


def _min_max(weight, bits, group_size):
    least, most = weight.unflatten(1, (-1, group_size)).aminmax(dim=2)
    scales = ((most - least) / (2**bits - 1)).half().float()
    return scales, (-least / scales).round()


def _split_tensors(base):
    """With a linear module for each expert's projection, as quantizers store them."""
    tensors = {}
    for name, tensor in load_file(base / "model.safetensors").items():
        experts, _, projection = name.rpartition(".")
        if not experts.endswith(".experts"):
            tensors[name] = tensor
            continue
        parts = projection.split("_")[:-1]
        for index, expert in enumerate(tensor):
            for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{experts}.{index}.{part}_proj.weight"] = weight.clone()
    return tensors


def _linears(base):
    linears = {}
    for name, weight in _split_tensors(base).items():
        if LINEAR.fullmatch(name):
            linear = linears[name.removesuffix(".weight")] = torch.nn.Linear(*weight.shape[::-1], bias=False)
            linear.weight.copy_(weight)
    return linears


def _save(base, folder, replaced, stored, quantization_config=None):
    kept = {name: tensor for name, tensor in _split_tensors(base).items() if name[: -len(".weight")] not in replaced}
    _write(base, folder, kept | stored, {"quantization_config": quantization_config} if quantization_config else {})


def _save_dequantized(base, folder, weights):
    tensors = load_file(base / "model.safetensors")
    for name, tensor in tensors.items():
        module, _, projection = name.rpartition(".")
        if module.endswith(".experts"):
            parts = [f"{module}.{i}.{part}_proj" for i in range(len(tensor)) for part in projection.split("_")[:-1]]
            tensors[name] = torch.cat([weights[part] for part in parts]).view_as(tensor)
        elif projection == "weight":
            tensors[name] = weights.get(module, tensor)
    _write(base, folder, tensors, {})


def _write(base, folder, tensors, config_changes):
    folder.mkdir(parents=True, exist_ok=True)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((base / "config.json").read_text()) | config_changes
    (folder / "config.json").write_text(json.dumps(config, indent=2))


@torch.no_grad()
def main(root):
    bases = {name: case.base() for name, case in CASES.items()}
    # auto-round imports this for calibration, which its packers do not need.
    sys.modules["datasets"] = MagicMock(__spec__=sys.__spec__)
    for name, case in CASES.items():
        weights = globals()[case.writer](bases[name], root / name, **case.settings)
        _save_dequantized(bases[name], root / name / "dequantized", weights)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
