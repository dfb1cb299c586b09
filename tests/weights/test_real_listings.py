"""The loader accounts for every tensor of the real checkpoints, on the meta device."""

import os
import re
from pathlib import Path

import pytest

from paceline.engine.config import EngineConfig, Speculation
from paceline.engine.weights.files import list_tensors
from tests.weights.helpers import load_on_meta, skip_unless_served
from tests.weights.listing import write_stand_in

FOLDERS = sorted(path.parent.name for path in Path(os.environ.get("PACELINE_CHECKPOINTS", "")).glob("*/tensors.txt"))
DRAFTERS = r"(?i)dflash|eagle|assistant"
TARGETS = {"gemma-4-31B": "google--gemma-4-31B-it", "A4B": "google--gemma-4-26B-A4B-it", "Qwen": "Qwen--Qwen3.8-27B"}
ALWAYS_SUPPORTED = r"(?i).*gemma-4-31B(?!.*(eagle|assistant))"


@pytest.mark.parametrize("name", FOLDERS)
def test_every_tensor_is_read_or_known_to_be_harmless(checkpoints, tmp_path_factory, name):
    def stand_in(name):
        return str(write_stand_in(checkpoints / name, tmp_path_factory.mktemp("stand-in")))

    config = EngineConfig(model=stand_in(name), speculation=None)
    entries = list_tensors(Path(config.model))
    totals = f"# {len(entries)} tensors, {sum(entry.size for entry in entries.values())} bytes"
    assert totals in (checkpoints / name / "tensors.txt").read_text()
    if re.search(DRAFTERS, name):
        target = next(folder for part, folder in TARGETS.items() if part in name)
        config = EngineConfig(model=stand_in(target), speculation=Speculation(model=config.model))
    if not re.match(ALWAYS_SUPPORTED, name):
        skip_unless_served(config)
    load_on_meta(config)
