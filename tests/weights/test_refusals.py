"""What cannot be loaded exactly stops the start, naming the tensor and the cause."""

import json

import pytest
import torch
from safetensors.torch import load_file

from paceline.engine.errors import StartupError
from tests.weights import quantized
from tests.weights.helpers import open_folder, write

MODULE = "model.layers.0.self_attn.q_proj"


def with_nan(tensor):
    poisoned = tensor.float()
    poisoned.view(-1)[-1] = torch.nan
    return poisoned.to(tensor.dtype)


def load_changed(case, folder, name, change):
    source = quantized.checkpoint(case)
    tensors = load_file(source / "model.safetensors")
    tensors[name] = change(tensors.get(name))
    kept = {key: tensor for key, tensor in tensors.items() if tensor is not None}
    return open_folder(write(folder, kept, json.loads((source / "config.json").read_text())))


@pytest.mark.parametrize(
    "case, part, change, message",
    [
        ("nvfp4_modelopt", "weight_scale_2", lambda _: None, "lacks the tensor .*weight_scale_2"),
        ("nvfp4_modelopt", "weight_scale", with_nan, "NaN or infinity"),
        ("nvfp4_modelopt", "weight_scale", lambda t: t.view(torch.uint8), "weight_scale .* is U8, not F8_E4M3"),
        ("nvfp4_modelopt", "pre_quant_scale", lambda _: torch.ones(128), "pre_quant_scale: no supported format"),
        ("nvfp4_weight_only", "weight_global_scale", torch.zeros_like, "NaN or infinity"),
        ("nvfp4_weight_only", "weight_packed", lambda t: t[1:], r"has shape \[255, 64\].*calls for \[256, 64\]"),
        ("fp8_channel", "weight", with_nan, "NaN or infinity"),
        ("fp8_channel", "weight", lambda t: t.float().to(torch.float8_e5m2), "it is F8_E5M2"),
        ("fp8_channel", "weight", lambda t: t.bfloat16(), "weight_scale: no supported format"),
        ("fp8_channel", "weight_scale", lambda _: None, "lacks the tensor .*weight_scale,"),
        ("fp8_channel", "weight_scale", lambda t: t[1:], r"scales of shape \[255, 1\] do not fit"),
        ("int4_asymmetric", "weight_zero_point", lambda _: None, "lacks the tensor .*weight_zero_point"),
        ("int4_asymmetric", "weight_scale", lambda t: t[:, :2].clone(), "declared groups of 32"),
        ("int4_asymmetric", "weight_g_idx", lambda _: torch.arange(128).int() % 4, "activation order"),
        ("gptq_experts", "g_idx", lambda t: t.flip(0), "g_idx: activation order"),
        ("awq", "qzeros", lambda t: t[:1], "qzeros .* has shape"),
    ],
)
def test_a_faulty_module_is_named(tmp_path, case, part, change, message):
    checkpoint = load_changed(case, tmp_path, f"{MODULE}.{part}", change)
    with pytest.raises(StartupError, match=message) as error:
        checkpoint.matrix(MODULE, 256, 128)
    assert MODULE in str(error.value)


def test_one_missing_expert_is_named(tmp_path):
    name = "model.layers.0.experts.5.up_proj.weight_packed"
    with pytest.raises(StartupError, match=f"lacks the tensor {name}"):
        load_changed("int4_experts", tmp_path, name, lambda _: None).experts("model.layers.0.experts", 8, 128, 64)


def test_plain_tensors_are_checked(tmp_path):
    checkpoint = open_folder(write(tmp_path, {"a.weight": torch.ones(2, 3), "b.weight": with_nan(torch.ones(2, 3))}))
    for read, message in [
        (lambda: checkpoint.tensor("a.weight", (3, 2)), r"a.weight in model.safetensors has shape \[2, 3\]"),
        (lambda: checkpoint.tensor("a.bias", (2,)), "lacks the tensor a.bias"),
        (lambda: checkpoint.matrix("c", 2, 3), "lacks the tensor c.weight"),
        (lambda: checkpoint.matrix("b", 2, 3), "b.weight: .*NaN"),
        (lambda: checkpoint.experts("a.experts", 1, 2, 3), "neither a.experts.gate_up_proj nor"),
    ]:
        with pytest.raises(StartupError, match=message):
            read()


def test_finish_names_what_was_neither_read_nor_skipped(tmp_path):
    names = ["read", "tower.0", "tower.0.more", "attn.k_scale", *(f"unused.{index}" for index in range(6))]
    checkpoint = open_folder(write(tmp_path, {name: torch.ones(1) for name in names}))
    checkpoint.tensor("read", (1,))
    checkpoint.skip(r"tower\.\d")
    with pytest.raises(StartupError, match="for: tower.0.more, unused.0, unused.1, unused.2, unused.3 and 2 more"):
        checkpoint.finish()


def test_cache_scales_must_be_positive(tmp_path):
    scales = {"a.k_scale": 0.5, "a.v_scale": 2.0, "b.k_scale": 1.0, "b.v_scale": 0.0}
    checkpoint = open_folder(write(tmp_path, {name: torch.tensor([scale]) for name, scale in scales.items()}))
    assert checkpoint.cache_scales("a") == (0.5, 2.0)
    assert checkpoint.cache_scales("c") is None
    with pytest.raises(StartupError, match="b.v_scale is 0.0"):
        checkpoint.cache_scales("b")


def compressed(weights, **settings):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **settings}


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"quant_method": "bitsandbytes"}, "'bitsandbytes', which is not supported"),
        ({"group_size": 64, "bits": 4}, "quant_method is None"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's W4A8_AWQ"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 128}, "3-bit integer"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 128, "checkpoint_format": "marlin"}, "marlin layout"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMV"}, "gemv layout"),
        ({"quant_method": "awq"}, "malformed.*bits"),
        (compressed({"type": "int", "num_bits": 6}), "6-bit integer"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 32}), "4-bit float weights in groups of 32"),
        (compressed({"type": "int", "num_bits": 4}, transform_config={"config_groups": {}}), "transform_config"),
        (compressed({"type": "int", "num_bits": 4}, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed({"type": "int", "num_bits": 4}, ignore=["re:("]), "malformed"),
    ],
)
@pytest.mark.parametrize("dummy", [False, True])
def test_an_unsupported_scheme_is_refused_before_any_weight_is_read(tmp_path, settings, message, dummy):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    with pytest.raises(StartupError, match=message):
        open_folder(tmp_path, dummy=dummy)


def test_only_a_gptq_bias_of_zeros_is_harmless(tmp_path):
    source = load_file(quantized.checkpoint("gptq_int8") / "model.safetensors")
    layer = {name.removeprefix(MODULE): tensor for name, tensor in source.items() if name.startswith(MODULE)}
    tensors = {module + part: tensor.clone() for module in "ab" for part, tensor in layer.items()}
    checkpoint = open_folder(write(tmp_path, tensors | {"a.bias": torch.zeros(256), "b.bias": torch.ones(256)}))
    for module in "ab":
        checkpoint.matrix(module, 256, 128)
    with pytest.raises(StartupError, match="no place for: b.bias.$"):
        checkpoint.finish()
