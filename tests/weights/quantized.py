"""Tiny checkpoints in every weight format, each written by that format's own library.

    folder = quantized.checkpoint("nvfp4_modelopt")
    logits = quantized.reference_model("nvfp4_modelopt")(tokens).logits

The libraries are those in tests/oracles.txt. For a machine without them, write the folders elsewhere with
`python -m tests.weights.writers FOLDER`, and set PACELINE_QUANTIZED to that folder.
"""

import functools
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import tiny


class Case(NamedTuple):
    kind: str
    activation_bits: int
    writer: str
    settings: dict
    model: str = "gemma4"
    wrapped: bool = False

    def base(self):
        return tiny.checkpoint(self.model, wrapped=self.wrapped, num_hidden_layers=2)


def _compressed(kind, activation_bits, preset, model="gemma4", wrapped=False, **changes):
    return Case(kind, activation_bits, "compressed_tensors", {"preset": preset, **changes}, model, wrapped)


CASES = {
    "nvfp4_compressed": _compressed("nvfp4", 4, "NVFP4", wrapped=True),
    "nvfp4_weight_only": _compressed("nvfp4", 16, "NVFP4A16", "llama"),
    "fp8_tensor": _compressed("fp8", 8, "FP8", "qwen3"),
    "fp8_channel": _compressed("fp8", 8, "FP8_DYNAMIC"),
    "fp8_channel_experts": _compressed("fp8", 8, "FP8_DYNAMIC", "gemma4_moe"),
    "fp8_block_experts": _compressed("fp8", 8, "FP8_BLOCK", "gemma4_moe"),
    "int4_asymmetric": _compressed("int4", 16, "W4A16_ASYM", group_size=32),
    "int4_experts": _compressed("int4", 16, "W4A16", "gemma4_moe", group_size=32),
    "int8_asymmetric": _compressed("int8", 16, "W8A16", symmetric=False, strategy="group", group_size=64),
    "int8_channel": _compressed("int8", 8, "W8A8", "llama"),
    "fp8_deepseek": Case("fp8", 8, "transformers_fp8", {"scale_fmt": "ue8m0"}, "qwen3"),
    "nvfp4_modelopt": Case("nvfp4", 4, "modelopt", {"preset": "NVFP4_DEFAULT_CFG", "fp8_cache": True}),
    "nvfp4_modelopt_experts": Case("nvfp4", 4, "modelopt", {"preset": "NVFP4_DEFAULT_CFG"}, "gemma4_moe"),
    "fp8_modelopt": Case("fp8", 8, "modelopt", {"preset": "FP8_DEFAULT_CFG"}, "llama"),
    "awq": Case("int4", 16, "awq", {"group_size": 64, "kept": "layers.0.self_attn.k_proj"}),
    "gptq_experts": Case("int4", 16, "gptq", {"bits": 4, "group_size": 32}, "qwen3_moe"),
    "gptq_int8": Case("int8", 16, "gptq", {"bits": 8, "group_size": -1}, "llama"),
}


def checkpoint(case):
    return _root() / case


def reference_model(case):
    """transformers in float32, on the weights as the format's library dequantizes them."""
    return tiny.reference_model(checkpoint(case) / "dequantized")


@functools.cache
def _root():
    if folder := os.environ.get("PACELINE_QUANTIZED"):
        return Path(folder).resolve()
    if not all(map(find_spec, ["compressed_tensors", "modelopt", "auto_round"])):
        pytest.skip("needs `pip install --no-deps -r tests/oracles.txt`")
    folder = tiny.new_folder()
    subprocess.run([sys.executable, "-m", "tests.weights.writers", folder], cwd=Path(__file__).parents[2], check=True)
    return folder
