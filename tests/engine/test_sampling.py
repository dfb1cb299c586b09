"""What the sampler draws, against distributions and logits processors that are not ours."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from paceline.engine.config import Speculation
from paceline.kernels.batch import Rows, Tree
from paceline.kernels.sampling.draw import draw_torch
from paceline.kernels.sampling.noise import gumbel_torch
from paceline.kernels.sampling.settings import SamplerState, Settings
from tests import tiny
from tests.engine.harness import Harness, prompts

DRAWS = 6400
WARPERS = {
    "temperature": ({}, []),
    "top-k": ({"top_k": 6}, [TopKLogitsWarper(6)]),
    "top-p": ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
    "all": (
        {"top_k": 12, "top_p": 0.9, "min_p": 0.1},
        [TopKLogitsWarper(12), TopPLogitsWarper(0.9), MinPLogitsWarper(0.1)],
    ),
}


def assert_drawn_from(tokens, chances):
    """A chi-squared test, five standard deviations wide."""
    counts, possible = torch.bincount(tokens.flatten(), minlength=len(chances)), chances > 0
    assert counts[~possible].sum() == 0
    expected, freedom = chances[possible] * tokens.numel(), int(possible.sum()) - 1
    assert ((counts[possible] - expected) ** 2 / expected).sum() < freedom + 5 * (2 * freedom) ** 0.5


@pytest.mark.parametrize("name", WARPERS)
@pytest.mark.parametrize("seed_low, seed_high", [(0, 0), (1, 0), (7, 3), (0xFFFFFFFF, 0xFFFFFFFF)])
def test_draws_over_positions_follow_the_distribution(name, seed_low, seed_high):
    cuts, warpers = WARPERS[name]
    logits = torch.randn(1, 24, generator=torch.Generator().manual_seed(1))
    settings = torch.tensor([Settings(0.9, seed_low=seed_low, seed_high=seed_high, **cuts)], dtype=torch.float64)
    positions, zeros = torch.arange(DRAWS), torch.zeros(DRAWS, dtype=torch.int32)
    rows, tree = Rows(zeros, zeros, positions, positions, []), Tree.chain(DRAWS // 64, 64, 0, zeros.device)
    drawn = draw_torch(logits.repeat(DRAWS, 1), 0.0, SamplerState(settings, None, None), rows, tree, None)
    for warper in [TemperatureLogitsWarper(0.9), *warpers]:
        logits = warper(None, logits)
    assert_drawn_from(drawn, logits.softmax(1)[0])


@pytest.mark.parametrize("half", ["seed_low", "seed_high"])
def test_neighbouring_seeds_and_positions_are_independent(half):
    tokens, positions = torch.arange(5), torch.tensor([[1], [2]])
    noise = torch.stack([gumbel_torch(Settings(**{half: seed}), positions, tokens) for seed in range(3000)])
    winners, uniform = noise.argmax(2), torch.full((25,), 1 / 25)
    assert_drawn_from(winners[:, 0] * 5 + winners[:, 1], uniform)
    assert_drawn_from(winners[0::2, 0] * 5 + winners[1::2, 0], uniform)


@torch.no_grad()
def test_penalties_bias_and_minimum_length():
    folder = tiny.checkpoint("qwen3")
    reference, (prompt,), stop = tiny.reference_model(folder), prompts(20), 9
    bias = {5: 9.0, 6: 9.0, stop: 50.0}
    (reply,) = Harness(folder, speculation=Speculation(tree_nodes=4, prompt_lookup_min=1)).generate(
        prompt,
        max_tokens=60,
        min_tokens=30,
        stop_ids=[stop],
        logit_bias=bias,
        repetition_penalty=1.2,
        frequency_penalty=0.3,
        presence_penalty=0.7,
    )
    tokens = []
    while stop not in tokens:
        ids = torch.tensor([prompt + tokens])
        logits = reference(ids).logits[:, -1]
        logits[0, list(bias)] += torch.tensor(list(bias.values()))
        counts = torch.bincount(ids[0, len(prompt) :], minlength=logits.shape[1])
        logits = RepetitionPenaltyLogitsProcessor(1.2)(ids, logits)[0] - 0.3 * counts - 0.7 * (counts > 0)
        logits[stop] -= 1e9 * (len(tokens) < 30)
        tokens.append(int(logits.argmax()))
    assert (reply.tokens, reply.finish_reason, len(tokens)) == (tokens, "stop", 31)
    assert reply.rounds < 31
