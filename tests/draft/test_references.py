"""Every drafter proposes what its reference implementation does, round after round."""

import pytest
import torch

from paceline.engine import step
from paceline.engine.config import Speculation
from paceline.kernels.sampling.noise import gumbel_torch
from paceline.kernels.sampling.settings import Settings
from tests import tiny
from tests.draft import references, tiny_drafters
from tests.engine.harness import Harness, prompts

VOCABULARY = 32
"""So small that a random drafter is often right."""
TEMPERATURE, SEED = 2.0, 1000 << 32 | 7
GEMMA, QWEN = ("gemma4", {}), ("qwen3", {"num_hidden_layers": 4})
CASES = {
    "dflash": (GEMMA, tiny_drafters.dflash, references.z_lab, {"final_logit_softcapping": 3, "output_multiplier": 2}),
    "dflash, not causal": (QWEN, tiny_drafters.dflash, references.z_lab, {"is_causal": False}),
    "dflash of speculators": (
        GEMMA,
        tiny_drafters.dflash,
        references.speculators_block,
        {"style": "speculators", "draft_vocab_size": 24},
    ),
    "dflash of speculators, from the anchor": (
        QWEN,
        tiny_drafters.dflash,
        references.speculators_block,
        {"style": "speculators", "sample_from_anchor": True, "sliding_window_non_causal": True},
    ),
}


@pytest.fixture
def proposals(monkeypatch):
    """Gathers the text, candidates and log-probabilities of every round that is drafted for."""
    seen, grow = [], step.grow

    def spy(history, slots, lattice, trusted, *rest):
        for round_, slot in enumerate(slots.tolist()):
            if trusted[round_]:
                text = history.tokens[slot, : history.anchors[slot] + 1].tolist()
                seen.append((text, lattice.tokens[round_].clone(), lattice.logprobs[round_].clone()))
        return grow(history, slots, lattice, trusted, *rest)

    monkeypatch.setattr(step, "grow", spy)
    return seen


def as_sampled(follow, text):
    """A drafter adds the sampler's own noise."""

    def noisy(drafts):
        noise = gumbel_torch(
            Settings(seed_low=7, seed_high=1000), torch.tensor(len(text) + len(drafts)), torch.arange(VOCABULARY)
        )
        return (follow(drafts) / TEMPERATURE + noise).log_softmax(0)

    return noisy


def assert_follows(follow, tokens, logprobs, rank):
    """Descends through each depth's candidate of that `rank`, or the last there is."""
    drafts, parent = [], 0
    for candidates, given in zip(tokens, logprobs, strict=True):
        found, expected = given[parent if len(given) > 1 else 0], follow(drafts)
        listed = found.isfinite()
        if not listed.any():
            break
        torch.testing.assert_close(found[listed], expected[candidates[listed]], atol=2e-3, rtol=0)
        assert abs(found.max() - expected.max()) < 2e-3
        parent = found.argsort(descending=True)[min(rank, int(listed.sum()) - 1)]
        drafts.append(int(candidates[parent]))
    assert rank or len(drafts) == len(tokens)


@pytest.mark.parametrize("case", CASES)
@torch.no_grad()
def test_proposals_equal_the_reference(case, proposals):
    (family, overrides), build, reference, options = CASES[case]
    target = tiny.checkpoint(family, vocab_size=VOCABULARY, **overrides)
    folder = build(target, **options)
    speculation = Speculation(model=str(folder), tree_nodes=24, lookup=False)
    harness = Harness(target, speculation=speculation, max_num_batched_tokens=100)
    proposals.clear()  # those of the warm-up
    opening, short = prompts(186, 2, vocabulary=VOCABULARY)
    harness.submit(short, max_tokens=5)
    (first,) = harness.generate(opening, max_tokens=24, temperature=TEMPERATURE, seed=SEED)
    (second,) = harness.generate((opening + first.tokens)[:193], max_tokens=4, temperature=TEMPERATURE, seed=SEED)
    assert second.start.cached_tokens == 192
    assert 4 < first.rounds < 20, "some drafts are accepted and some are not"

    start = reference(target, folder)
    for text, tokens, logprobs in proposals:
        follow = start(text) if text[:2] == short else as_sampled(start(text), text)
        for rank in (0, 1):
            assert_follows(follow, tokens, logprobs, rank)
    assert len(proposals) > 10
