import logging

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from paceline.engine.errors import StartupError
from paceline.engine.weights import quantize as module
from paceline.engine.weights.quantize import quantize, resolve_quantization

NVFP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def gaussian(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).bfloat16()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind, error, activation_bits", [("fp8", 0.03, 8), ("nvfp4", 0.11, 16)])
def test_every_row_errs_as_little_as_the_format_allows(kind, error, activation_bits, device, monkeypatch):
    monkeypatch.setattr(module, "SLAB_VALUES", 5000)
    weight = (gaussian(33, 2048) * torch.logspace(-8, 4, 33)[:, None].bfloat16()).to(device)
    matrix = quantize(weight, kind)
    assert (matrix.kind, matrix.activation_bits) == (kind, activation_bits)
    assert ((matrix.dequantize() - weight).norm(dim=1) / weight.float().norm(dim=1)).max() < error


@given(inputs=st.integers(1, 70), seed=st.integers(0, 99), power=st.integers(1, 5))
def test_nvfp4_picks_the_nearest_code(inputs, seed, power):
    weight = gaussian(3, inputs, seed=seed) ** power
    matrix = quantize(weight, "nvfp4")
    steps = matrix.group_scales.float().repeat_interleave(16, dim=1)[:, :inputs] * matrix.row_scales[:, None]
    nearest = (steps[..., None] * NVFP4_VALUES - weight.abs()[..., None]).abs().amin(dim=2)
    assert ((matrix.dequantize() - weight).abs() <= nearest + 1e-5 * steps).all()


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_zeros_stay_zeros_and_the_weight_is_not_changed(kind):
    weight = gaussian(2, 32).float()
    weight[0], weight[1, :16] = 0, 0
    before = weight.clone()
    assert torch.equal(quantize(weight, kind).dequantize()[before == 0], torch.zeros(48))
    assert torch.equal(weight, before)


@pytest.mark.parametrize(
    "value, stored, expected, notice",
    [
        (None, "nvfp4 (modelopt)", None, False),
        ("None", None, None, False),
        ("FP8", None, "fp8", False),
        ("nvfp4", "nvfp4 (modelopt)", "nvfp4", True),
        ("modelopt_fp4", "nvfp4 (compressed-tensors)", None, True),
        ("awq_marlin", "int4 (compressed-tensors)", None, True),
        ("compressed-tensors", "int4 (awq)", None, True),
    ],
)
def test_the_flag(value, stored, expected, notice, caplog):
    caplog.set_level(logging.INFO)
    assert resolve_quantization(value, stored) == expected
    assert bool(caplog.records) == notice


@pytest.mark.parametrize(
    "value, stored, advice",
    [
        ("awq", None, "nvfp4"),
        ("modelopt", None, "fp8"),
        ("awq", "fp8 (fp8)", "nvfp4"),
        ("int8", "int4 (awq)", "fp8"),
        ("bitsandbytes", "int4 (awq)", "nvfp4"),
    ],
)
def test_a_flag_that_cannot_be_honoured_names_the_nearest_that_can(value, stored, advice):
    with pytest.raises(StartupError, match=f"--quantization {value} cannot.*Use --quantization {advice}"):
        resolve_quantization(value, stored)
