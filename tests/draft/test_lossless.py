"""In float32, speculation changes no token and no log-probability."""

import functools

import pytest

from paceline.engine.config import Speculation
from tests import tiny
from tests.draft import tiny_drafters
from tests.engine.harness import Harness, prompts

VOCABULARY = 24
REQUESTS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "frequency_penalty": 0.2},
    {"temperature": 2.0, "seed": 1 << 40},
    {"temperature": 1.5, "seed": 2 << 40, "top_k": 10, "top_p": 0.9, "presence_penalty": 0.5, "logit_bias": {5: 1.0}},
    {"temperature": 2.0, "seed": 3 << 40, "min_tokens": 20, "stop_ids": list(range(12))},
]
DRAFTERS = {
    "dflash": ("gemma4", tiny_drafters.dflash),
    "dflash2": ("qwen3_5", tiny_drafters.dflash2),
    "dspark": ("qwen3", tiny_drafters.dspark),
    "eagle3": ("qwen3", tiny_drafters.eagle3),
    "assistant": ("gemma4", tiny_drafters.assistant),
    "built-in head": ("qwen3_5", None),
    "small model": ("qwen3", lambda _: tiny.checkpoint("gemma4", vocab_size=VOCABULARY, num_hidden_layers=2)),
}
SHAPES = {
    "chain": {"tree_nodes": 0, "num_speculative_tokens": 3, "lookup": False},
    "tree": {"tree_nodes": 16, "lookup": False},
    "tree with lookup": {"tree_nodes": 16},
    "by load": {},
}


@functools.cache
def model(family):
    folder = tiny.checkpoint(family, vocab_size=VOCABULARY)
    return tiny_drafters.with_mtp_head(folder) if family == "qwen3_5" else folder


@functools.cache
def generate(family, speculation):
    harness = Harness(model(family), speculation=speculation)
    asked = prompts(110, 1, 60, 30, 125, vocabulary=VOCABULARY)
    replies = [harness.submit(prompt, 32, **sampling) for prompt, sampling in zip(asked, REQUESTS, strict=True)]
    harness.drain()
    return replies


def assert_unchanged(family, speculation):
    """Returns how many drafts were accepted."""
    replies = generate(family, speculation)
    for found, expected in zip(replies, generate(family, None), strict=True):
        assert (found.tokens, found.finish_reason) == (expected.tokens, expected.finish_reason)
        for ours, plain in zip(found.logprobs, expected.logprobs, strict=True):
            assert ours.top_ids == plain.top_ids
            assert [ours.logprob, *ours.top_logprobs] == pytest.approx([plain.logprob, *plain.top_logprobs], abs=1e-3)
    assert replies[-1].finish_reason == "stop" and len(replies[-1].tokens) > 20
    return sum(len(reply.tokens) - reply.rounds for reply in replies)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafters(drafter):
    family, build = DRAFTERS[drafter]
    folder = build and str(build(model(family)))
    accepted = {name: assert_unchanged(family, Speculation(model=folder, **shape)) for name, shape in SHAPES.items()}
    assert 10 < accepted["chain"] < min(accepted["tree"], accepted["tree with lookup"])


def test_lookup_alone():
    assert assert_unchanged("gemma4", Speculation(method="ngram", prompt_lookup_min=1, tree_nodes=8)) > 5
