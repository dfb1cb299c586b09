"""In float32, prompts with images get transformers' tokens and log-probabilities, however they are scheduled."""

import hashlib
import itertools
import json
import shutil
import subprocess
import sys
from typing import NamedTuple

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.engine.config import EngineConfig, Speculation
from paceline.engine.errors import StartupError
from paceline.engine.hub import read_config
from paceline.engine.protocol import Image, Sampling, Submit
from paceline.engine.vision.families import find_family
from tests import tiny
from tests.draft import tiny_drafters
from tests.engine.harness import Harness, Reply, assert_greedy_as, prompts
from tests.images import seeing
from tests.images.stand_ins import picture
from tests.weights.helpers import load_on_meta
from tests.weights.listing import write_stand_in

WIDE, TALL, SMALL = picture(500, 300, 1), picture(200, 420, 2), picture(70, 90, 3)
every_style = pytest.mark.parametrize("style", seeing.STYLES)


class Asked(NamedTuple):
    prompt: list
    pictures: list
    reply: Reply


class Viewer(Harness):
    def __init__(self, folder, **settings):
        super().__init__(folder, **settings)
        self._folder = folder
        self._family = find_family(EngineConfig(model=str(folder)), folder, read_config(folder))
        self.encoded = []
        tower = self.loaded.encoder._tower
        self.loaded.encoder._tower = lambda patches, grid: self.encoded.append(grid) or tower(patches, grid)

    def ask(self, *parts, max_tokens=8, **sampling):
        """Each part is a picture, some tokens, or a length of text."""
        opener, placeholder, closer = self._family.markers
        prompt, images, pictures = [], [], []
        for part in parts:
            if isinstance(part, int | list):
                prompt += part if isinstance(part, list) else prompts(part, seed=part)[0]
                continue
            grid, patches = self._family.process(part)
            digest, whole = hashlib.sha256(patches).digest(), self._family.whole_images
            images.append(Image(start=len(prompt) + 1, grid=grid, digest=digest, patches=patches, whole=whole))
            prompt += [opener, *[placeholder] * images[-1].tokens, closer]
            pictures.append(part)
        request_id, sampling = next(self._ids), Sampling(max_tokens=max_tokens, logprobs=2, **sampling)
        self.engine.handle(Submit(id=request_id, prompt=prompt, sampling=sampling, images=images))
        return Asked(prompt, pictures, self.replies.setdefault(request_id, Reply()))

    def check(self, *asked):
        self.drain()
        for prompt, pictures, reply in asked:
            assert_greedy_as(seeing.Reference(self._folder, pictures), prompt, reply)
        return [each.reply.start.cached_tokens for each in asked]


@pytest.mark.parametrize("budget", [8192, 100, 16])
@pytest.mark.parametrize("style", [*seeing.STYLES, "gemma4_moe", "qwen3_5_moe"])
def test_several_images_beside_text_in_chunks(style, budget):
    viewer = Viewer(seeing.checkpoint(style), max_num_batched_tokens=budget)
    viewer.check(viewer.ask(SMALL), viewer.ask(20), viewer.ask(50, WIDE, TALL, 140, SMALL, 70), viewer.ask(63, TALL, 3))
    assert len(viewer.encoded) == 3
    viewer.check(*[viewer.ask(length) for length in range(5, 10)])  # in slots that images have left


def test_an_image_longer_than_the_window_and_the_budget():
    viewer = Viewer(seeing.checkpoint("gemma4", soft_tokens=280), max_num_batched_tokens=64)
    viewer.check(viewer.ask(5, max_tokens=20), viewer.ask(10, WIDE, 4))


@every_style
def test_the_prefix_cache_knows_images_by_content(style):
    viewer = Viewer(seeing.checkpoint(style), max_num_batched_tokens=64)
    first = viewer.ask(100, WIDE, 80)
    assert viewer.check(first) == [0]
    assert viewer.check(viewer.ask(100, WIDE.copy(), 80)) == [(len(first.prompt) - 1) // 64 * 64]
    assert viewer.check(viewer.ask(100, picture(*WIDE.size, seed=9), 80)) == [64]
    # The last shared page ends inside the image, which is a place to resume only if attention is causal there.
    (hit,) = viewer.check(viewer.ask(100, WIDE, 79))
    assert hit == {"gemma4": 64, "gemma4_e2b": 128, "qwen3_5": 192}[style]
    assert viewer.check(viewer.ask(100, WIDE, 80, first.reply.tokens, TALL, 5))[0] >= 192
    assert len(viewer.encoded) == 3


@every_style
def test_preemption(style):
    memory = {"gemma4": 5 << 20, "gemma4_e2b": 1640 << 10, "qwen3_5": 2 << 20}[style]
    viewer = Viewer(seeing.checkpoint(style), kv_cache_memory_bytes=memory)
    viewer.check(*[viewer.ask(10 + index, SMALL, 9, max_tokens=220) for index in range(5)])
    assert viewer.totals.preemptions > 0


@pytest.mark.parametrize(
    ("style", "drafter"),
    [*itertools.product(seeing.STYLES, ["lookup", "dflash"]), ("gemma4", "assistant"), ("qwen3_5", "eagle3")],
)
def test_speculation_changes_nothing(style, drafter):
    folder = seeing.checkpoint(style)
    speculation = Speculation(method="ngram", prompt_lookup_min=1, tree_nodes=8)
    if drafter != "lookup":
        speculation = Speculation(model=str(getattr(tiny_drafters, drafter)(folder)), tree_nodes=8)
    replies = []
    for each in (speculation, None):
        viewer = Viewer(folder, speculation=each, max_num_batched_tokens=100)
        favoured = {"logit_bias": {7: 60.0, 8: 60.0}, "max_tokens": 24}  # so that drafts are often right
        asked = [viewer.ask(7, SMALL, 5, **favoured), viewer.ask(30, WIDE, TALL, 2, **favoured)]
        viewer.check(viewer.ask(3, TALL, 12))
        replies.append([one.reply for one in asked])
    for fast, plain in zip(*replies, strict=True):
        assert fast.tokens == plain.tokens and fast.rounds < plain.rounds
        assert [each.logprob for each in fast.logprobs] == pytest.approx([e.logprob for e in plain.logprobs], abs=1e-3)


@every_style
def test_a_fault_in_the_tower_fails_only_the_requests_with_that_image(style):
    viewer = Viewer(seeing.checkpoint(style))
    tower, faults = viewer.loaded.encoder._tower, [MemoryError()]

    def flaky(patches, grid):
        if faults:
            raise faults.pop()
        return tower(patches, grid)

    viewer.loaded.encoder._tower = flaky
    failed, sharing = viewer.ask(70, WIDE, 130), viewer.ask(70, WIDE, 130)
    viewer.check(viewer.ask(9, TALL, 5), viewer.ask(12))
    assert failed.reply.finish_reason == sharing.reply.finish_reason == "error"
    assert viewer.check(viewer.ask(70, WIDE, 130)) == [0]


@every_style
def test_random_weights(style):
    viewer = Viewer(seeing.checkpoint(style), load_format="dummy")
    asked = viewer.ask(4, SMALL, 4)
    viewer.drain()
    assert asked.reply.finish_reason == "length"


@pytest.mark.parametrize("style", ["gemma4", "qwen3_5"])
def test_the_towers_tensors_are_accounted_for(style, tmp_path):
    shutil.copytree(seeing.checkpoint(style), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    name = next(name for name in tensors if "norm" in name and "vis" in name)
    for changed in (tensors | {f"{name}_extra": tensors[name].clone()}, {k: tensors[k] for k in tensors if k != name}):
        save_file(changed, tmp_path / "model.safetensors")
        with pytest.raises(StartupError, match=name):
            Harness(tmp_path)
    save_file({name: tensor for name, tensor in tensors.items() if "vis" not in name}, tmp_path / "model.safetensors")
    assert not Harness(tmp_path).ready.takes_images


@pytest.mark.parametrize("name", ["google--gemma-4-31B-it", "google--gemma-4-E2B-it", "Qwen--Qwen3.8-27B"])
def test_real_towers_load_and_never_read_the_device(checkpoints, tmp_path, name):
    """The meta device has no values to read."""
    write_stand_in(checkpoints / name, tmp_path)
    if "E2B" in name:
        shutil.copy(checkpoints / "google--gemma-4-31B-it" / "processor_config.json", tmp_path)
    encoder = load_on_meta(EngineConfig(model=str(tmp_path), speculation=None)).encoder
    assert encoder.longest_whole == (280 if "31B" in name else 0)
    grid, patches = encoder._family.process(WIDE)
    features = encoder._encode(Image(grid=grid, digest=b"", patches=patches))
    assert features.shape == (grid[0] * grid[1], read_config(tmp_path)["text_config"]["hidden_size"])
    assert features.dtype == torch.bfloat16


def test_serving_text_never_imports_transformers():
    cases = [(str(tiny.checkpoint("gemma4", wrapped=True)), False), (str(seeing.checkpoint("gemma4")), True)]
    script = f"""
import sys
from paceline.engine.config import EngineConfig
from paceline.engine.loading import load, select_device
for folder, flag in {cases}:
    config = EngineConfig(model=folder, device="cpu", language_model_only=flag)
    assert load(config, *select_device(config)).encoder is None
assert "transformers" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("style", "overrides", "grid"),
    [
        ("gemma4", {"max_soft_tokens": 280}, (12, 21)),
        ("gemma4", {"images_kwargs": {"max_soft_tokens": 140}, "fps": 2}, (9, 15)),
        ("qwen3_5", {"max_pixels": 16 * 32 * 32}, (3, 5)),
        ("qwen3_5", {"size": {"longest_edge": 16 * 32 * 32}}, (3, 5)),
    ],
)
def test_processor_overrides(style, overrides, grid):
    folder = seeing.checkpoint(style)
    family = find_family(EngineConfig(model="", mm_processor_kwargs=overrides), folder, read_config(folder))
    assert family.process(WIDE)[0] == grid and grid[0] * grid[1] <= family.most_tokens < 1.2 * grid[0] * grid[1]
    assert family.unused_overrides == (["fps"] if "fps" in overrides else [])


@pytest.mark.parametrize(
    ("style", "overrides"), [("gemma4", '{"max_soft_tokens": 100}'), ("qwen3_5", '{"max_pixels": "many"}')]
)
def test_bad_overrides_stop_the_start(style, overrides):
    with pytest.raises(StartupError, match="--mm-processor-kwargs"):
        Harness(seeing.checkpoint(style), mm_processor_kwargs=json.loads(overrides))
