"""The README's commands, as typed, on the real configs cut down to a size that a CPU can run."""

import json

import pytest

from tests.serving import running_server

NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 16, "head_dim": 16}


def narrowed(source, target, section):
    config = json.loads((source / "config.json").read_text())
    (config[section] if section else config).update(NARROW)
    target.mkdir()
    (target / "config.json").write_text(json.dumps(config))
    return target


@pytest.mark.parametrize(
    "model, drafter, layers",
    [
        ("RedHatAI--gemma-4-31B-it-NVFP4", "RedHatAI--gemma-4-31B-it-speculator.dflash", "transformer_layer_config"),
        ("Qwen--Qwen3.8-27B", "incoai--Qwen3.8-27B-DFlash2", None),
    ],
)
def test_a_folder_of_configs_is_served_on_random_weights(checkpoints, tmp_path, model, drafter, layers):
    model = narrowed(checkpoints / model, tmp_path / "model", "text_config")
    drafter = narrowed(checkpoints / drafter, tmp_path / "drafter", layers)
    speculation = json.dumps({"method": "dflash", "model": str(drafter), "num_speculative_tokens": 7})
    with running_server(model, "--speculative-config", speculation, "--load-format", "dummy") as server:
        reply = server.post("/v1/completions", prompt=[5, 6, 7], max_tokens=4, ignore_eos=True, return_token_ids=True)
        assert len(reply.json()["choices"][0]["token_ids"]) == 4
        assert server.metric("vllm:spec_decode_num_drafts_total") > 0
        assert server.post("/v1/completions", prompt="text").status_code == 400
