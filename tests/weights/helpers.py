import json

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from paceline.engine.errors import StartupError
from paceline.engine.hub import read_config
from paceline.engine.loading import load
from paceline.engine.weights.checkpoint import open_checkpoint
from paceline.kernels import runtime


def write(folder, tensors, config=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or {}))
    return folder


def open_folder(folder, device="cpu", dummy=False):
    return open_checkpoint(folder, read_config(folder), torch.device(device), dummy)


def load_on_meta(config):
    runtime.use(None)
    return load(config, torch.device("meta"), torch.bfloat16)


def skip_unless_served(config):
    try:
        load_on_meta(replace(config, load_format="dummy"))
    except StartupError as error:
        pytest.skip(f"the model is refused from its config alone: {error}")
