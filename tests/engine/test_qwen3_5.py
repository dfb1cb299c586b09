"""Qwen3.5 equals transformers in float32, wherever its recurrent state comes from."""

import functools
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from paceline.engine.cache.pages import PagePool, slab_bytes
from paceline.engine.config import Speculation
from paceline.engine.draft.base import Drafter
from paceline.engine.errors import StartupError
from paceline.kernels import runtime
from paceline.kernels.draft.tree import Lattice
from tests import tiny
from tests.engine import harness as harness_module
from tests.engine.harness import Harness, assert_greedy_as, prompts

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@functools.cache
def served(name):
    folder = tiny.checkpoint(name)
    return folder, tiny.reference_model(folder)


@pytest.fixture(params=["qwen3_5", "qwen3_5_moe"])
def model(request):
    return served(request.param)


class Oracle(Drafter):
    """Knows the replies, but often ranks the right token second: accepted paths then wind through a tree."""

    depth = 5

    def __init__(self, texts):
        self._texts = texts

    def install(self, loaded):
        loaded.drafter = self

    def observe(self, states, rows, verdict):
        pass

    def propose(self, rounds, choices):
        lines = []
        for slot in rounds.slots.tolist():
            known = rounds.history.tokens[slot, : rounds.history.anchors[slot] + 1].tolist()
            text = next((text for text in self._texts if text[: len(known)] == known), known)
            ahead = (text[len(known) :] + [5] * self.depth)[: self.depth]
            lines.append([[right ^ 1, right] if right % 3 == 0 else [right, right ^ 1] for right in ahead])
        chances = torch.tensor([0.6, 0.4][:choices]).expand(len(lines), self.depth, 1, -1)
        return Lattice(torch.tensor(lines, dtype=torch.int32)[..., :choices].contiguous(), chances.log().contiguous())


def with_trees(folder, asked, max_tokens, **settings):
    replies = Harness(folder).generate(*asked, max_tokens=max_tokens)
    oracle = Oracle([prompt + reply.tokens for prompt, reply in zip(asked, replies, strict=True)])
    return functools.partial(Harness, folder, oracle.install, speculation=Speculation(tree_nodes=12), **settings)


def assert_all_greedy(reference, asked, replies):
    for prompt, reply in zip(asked, replies, strict=True):
        assert_greedy_as(reference, prompt, reply)


@pytest.mark.parametrize(
    "name, options",
    [
        ("qwen3_5", {"wrapped": True}),
        ("qwen3_5_moe", {"wrapped": True}),
        ("qwen3_5", {"tie_word_embeddings": True, "linear_num_value_heads": 2, "full_attention_interval": 2}),
        ("qwen3_5", {"rope_parameters": tiny.QWEN3_5["rope_parameters"] | YARN}),
    ],
)
def test_config_variants(name, options):
    folder = tiny.checkpoint(name, **options)
    asked = prompts(200)
    assert_all_greedy(tiny.reference_model(folder), asked, Harness(folder).generate(*asked))


def test_fp8_weights_beside_unquantized_gate_inputs(tmp_path):
    base = tiny.checkpoint("qwen3_5", linear_num_value_heads=4)
    stored, plain = (load_file(base / "model.safetensors") for _ in "ab")
    for name in filter(re.compile(r".*(in_proj_(qkv|z)|[qkv]_proj)\.weight").match, plain):
        scales = 2.0 ** -(7 + torch.arange(len(plain[name]) // 128)[:, None] % 3)
        by_row = scales.repeat_interleave(128, 0)
        stored[name], stored[name + "_scale_inv"] = (plain[name] / by_row).to(torch.float8_e4m3fn), scales
        plain[name] = (stored[name].float() * by_row).bfloat16()
    for folder, tensors in (("stored", stored), ("plain", plain)):
        save_file(tensors, shutil.copytree(base, tmp_path / folder) / "model.safetensors")
    declared = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((base / "config.json").read_text()) | {"quantization_config": declared}
    (tmp_path / "stored" / "config.json").write_text(json.dumps(config))
    asked = prompts(70)
    assert_all_greedy(tiny.reference_model(tmp_path / "plain"), asked, Harness(tmp_path / "stored").generate(*asked))


def test_heads_of_unequal_size_are_refused():
    with pytest.raises(StartupError, match="key and value heads differ"):
        Harness(tiny.checkpoint("qwen3_5"), hf_overrides={"linear_key_head_dim": 64})


def test_alone_and_in_a_chunked_batch(model):
    folder, reference = model
    harness = Harness(folder, max_num_batched_tokens=140, enable_prefix_caching=False)
    asked = prompts(1, 2, 64, 65, 67, 330)
    replies = harness.generate(*asked)
    assert_all_greedy(reference, asked, replies)
    assert harness.generate(asked[2])[0].tokens == replies[2].tokens


@pytest.mark.parametrize("drafts", ["none", "lookup", "trees"])
def test_the_next_turn_prefills_only_what_is_new(model, drafts):
    folder, reference = model
    opening, more = prompts(240, 10)
    if drafts == "trees":
        harness = with_trees(folder, [opening], 30)()
    else:
        harness = Harness(folder, speculation=Speculation(tree_nodes=4) if drafts == "lookup" else None)
    (first,) = harness.generate(opening, max_tokens=30)
    asked = [opening, opening + first.tokens + more]
    replies = harness.generate(*asked)
    assert [reply.start.cached_tokens for reply in (first, *replies)] == [0, 192, 256]
    assert_all_greedy(reference, asked, replies)


def test_a_shared_opening_gets_a_snapshot_once_two_prompts_have_had_it():
    folder, reference = served("qwen3_5")
    harness, (opening, *questions) = Harness(folder), prompts(140, 150, 150, 150)
    asked = [opening + question for question in questions]
    replies = [harness.generate(prompt, max_tokens=3)[0] for prompt in asked]
    assert [reply.start.cached_tokens for reply in replies] == [0, 0, 128]
    assert_all_greedy(reference, asked, replies)


def test_lookup_chains(model):
    """A bias makes the model repeat a few tokens, so some of lookup's drafts hold and others do not."""
    folder, _ = model
    asked, sampling = prompts(50, 120), {"max_tokens": 40, "logit_bias": {7: 30.0, 8: 30.0}}
    plain = Harness(folder).generate(*asked, **sampling)
    harness = Harness(folder, speculation=Speculation(tree_nodes=0, num_speculative_tokens=4))
    for found, expected in zip(harness.generate(*asked, **sampling), plain, strict=True):
        assert found.tokens == expected.tokens and 10 < found.rounds < 40
        logprobs = [[entry.logprob for entry in reply.logprobs] for reply in (found, expected)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)


def test_trees(model):
    folder, reference = model
    asked = prompts(1, 50, 64, 125)
    replies = with_trees(folder, asked, 40)().generate(*asked, max_tokens=40)
    assert_all_greedy(reference, asked, replies)
    assert all(reply.rounds < 18 for reply in replies)


@pytest.mark.parametrize("drafts", [False, True])
def test_preempted_requests_finish_the_same(model, drafts):
    folder, reference = model
    asked, groups = prompts(*[60] * 8), Harness(folder).loaded.caches.groups
    memory = (PagePool(groups, 1).slabs_for([11, 11]) + 1) * slab_bytes(groups)
    start = with_trees(folder, asked, 16) if drafts else functools.partial(Harness, folder)
    harness = start(kv_cache_memory_bytes=memory)
    replies = harness.generate(*asked, max_tokens=16)
    assert harness.totals.preemptions > 0
    assert_all_greedy(reference, asked, replies)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter")
@pytest.mark.parametrize("name, drafts", [("qwen3_5", True), ("qwen3_5_moe", False)])
def test_through_the_triton_kernels(name, drafts, monkeypatch):
    folder = tiny.checkpoint(name, num_hidden_layers=3, full_attention_interval=2, linear_num_value_heads=2)
    asked = prompts(62, 70)
    start = with_trees(folder, asked, 6) if drafts else functools.partial(Harness, folder)
    monkeypatch.setattr(harness_module, "select_device", lambda config: (torch.device("cpu"), torch.float32))
    monkeypatch.setattr("paceline.engine.startup.compile_kernels", lambda *arguments: [])
    monkeypatch.setattr(runtime, "_gpu", runtime.Gpu("interpreter", 0, 2, 227 << 10))
    assert_all_greedy(tiny.reference_model(folder), asked, start().generate(*asked, max_tokens=6))
