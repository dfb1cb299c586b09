import json

import torch
from safetensors.torch import save_file

from paceline.engine.hub import read_config
from paceline.engine.weights.checkpoint import open_checkpoint


def write(folder, tensors, config=None):
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config or {}))
    return folder


def open_folder(folder, device="cpu", dummy=False):
    return open_checkpoint(folder, read_config(folder), torch.device(device), dummy)
