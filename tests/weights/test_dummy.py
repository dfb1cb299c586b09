import json

import pytest
import torch

from tests.weights.helpers import open_folder

LAYER = "model.language_model.layers.0"


def dummy(folder, settings):
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings}))
    return open_folder(folder, dummy=True)


@pytest.mark.parametrize(
    "folder, module, kind, activation_bits",
    [
        ("google--gemma-4-31B-it", f"{LAYER}.mlp.up_proj", "plain", 16),
        ("RedHatAI--gemma-4-31B-it-NVFP4", f"{LAYER}.self_attn.q_proj", "nvfp4", 4),
        ("RedHatAI--gemma-4-31B-it-NVFP4", "lm_head", "plain", 16),
        ("RedHatAI--gemma-4-31B-it-NVFP4", "model.language_model.embed_tokens", "plain", 16),
        ("RedHatAI--gemma-4-31B-it-FP8-block", f"{LAYER}.mlp.up_proj", "fp8", 8),
        ("RedHatAI--gemma-4-31B-it-FP8-block", "model.embed_vision.embedding_projection", "plain", 16),
        ("cyankiwi--gemma-4-31B-it-AWQ-4bit", f"{LAYER}.mlp.up_proj", "int4", 16),
        ("nvidia--Gemma-4-31B-IT-NVFP4", f"{LAYER}.self_attn.q_proj", "plain", 16),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", f"{LAYER}.mlp.up_proj", "plain", 16),
        ("nvidia--Gemma-4-26B-A4B-NVFP4", f"{LAYER}.experts.0.up_proj", "nvfp4", 4),
        ("nvidia--Qwen3.6-27B-NVFP4", f"{LAYER}.linear_attn.in_proj_qkv", "fp8", 8),
        ("nvidia--Qwen3.6-27B-NVFP4", f"{LAYER}.linear_attn.in_proj_a", "plain", 16),
        ("nvidia--Qwen3.6-27B-NVFP4", "lm_head", "nvfp4", 16),
        ("nvidia--DeepSeek-V3.2-NVFP4", "model.layers.0.self_attn.o_proj", "nvfp4", 4),
        ("deepseek-ai--DeepSeek-V3.2", "model.layers.3.mlp.gate", "plain", 16),
    ],
)
def test_modules_take_the_format_that_real_configs_declare(checkpoints, folder, module, kind, activation_bits):
    matrix = open_folder(checkpoints / folder, dummy=True).matrix(module, 8, 256)
    assert (matrix.kind, matrix.activation_bits) == (kind, activation_bits)


def test_gptq_overrides_by_module(tmp_path):
    overrides = {"-:.*attn.*": {}, r"+:.*\.down_proj": {"bits": 8}}
    checkpoint = dummy(tmp_path, {"quant_method": "gptq", "bits": 4, "group_size": 32, "dynamic": overrides})
    modules = "a.self_attn.q_proj", "a.mlp.down_proj", "a.mlp.up_proj", "lm_head"
    assert [checkpoint.matrix(module, 8, 64).kind for module in modules] == ["plain", "int8", "int4", "plain"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "settings",
    [
        None,
        {"quant_algo": "NVFP4"},
        {"quant_algo": "FP8"},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        {"quant_method": "awq", "bits": 4, "group_size": 32},
        {"quant_method": "gptq", "bits": 8, "group_size": -1},
    ],
)
def test_matrices_are_seeded_centred_and_keep_the_size_of_their_inputs(tmp_path, settings, device):
    dummy(tmp_path, settings)
    gate, up, down = (m.dequantize() for m in open_folder(tmp_path, device, True).experts("a.experts", 4, 704, 64))
    assert (gate.shape, down.shape) == ((256, 704), (2816, 64))
    for weight in (gate, down):
        scaled = weight * weight.shape[1] ** 0.5
        assert abs(scaled.mean()) < 0.02 and 0.9 < scaled.std() < 1.1
    assert not torch.equal(gate, up)
    assert torch.equal(up, open_folder(tmp_path, device, True).matrix("a.experts.0.up_proj", 256, 704).dequantize())


def test_other_tensors_are_neutral(tmp_path):
    checkpoint = dummy(tmp_path, None)
    assert checkpoint.tensor("model.norm.weight", (4,)).tolist() == [1] * 4
    assert checkpoint.tensor("q_proj.bias", (4,)).tolist() == [0] * 4
    assert checkpoint.tensor("d2t", (4,)).dtype == torch.int64
    assert len(checkpoint.tensor("embed_tokens.weight", (512, 16)).unique(dim=0)) == 512
