"""The node budget on simulated rounds, whose cost grows with their width."""

import random

import pytest

from paceline.engine.budget import NodeBudget
from paceline.engine.protocol import Sampling, Submit
from paceline.engine.request import Request

WIDTHS = [1, 4, 8, 16, 32]
DENSE = {1: 8.6, 4: 9.9, 8: 10.0, 16: 10.8, 32: 11.8}
EXPERTS = {1: 2.4, 4: 3.6, 8: 4.8, 16: 6.2, 32: 7.5}


def simulate(costs, has_drafter, run_length, matched=lambda step: 0, steps=1000):
    """Tokens a millisecond over requests of 250 rounds each, where `run_length` drafts in a row are right."""
    budget, tokens, spent = NodeBudget(WIDTHS, 1, has_drafter), 0, 0.0
    for width, cost in costs.items():
        budget.record_time(1, width, cost)
    for step in range(steps):
        if step % 250 == 0:
            request = Request(Submit(id=step, prompt=[0], sampling=Sampling(max_tokens=1)))
        width = budget.choose([request], 1)
        path = range(min(1 + run_length(step), width))
        budget.record_time(1, width, costs[width])
        budget.record_round(request, width, path, matched(step))
        tokens, spent = tokens + len(path), spent + costs[width]
    return tokens / spent


@pytest.mark.parametrize("costs", [DENSE, EXPERTS])
@pytest.mark.parametrize("has_drafter", [False, True])
def test_useless_drafts_cost_under_two_percent(costs, has_drafter):
    assert simulate(costs, has_drafter, lambda step: 0, matched=lambda step: 2) > 0.98 / costs[1]


@pytest.mark.parametrize("costs", [DENSE, EXPERTS])
@pytest.mark.parametrize("chance", [0.3, 0.7, 0.9])
def test_it_comes_near_the_best_fixed_width(costs, chance):
    generator = random.Random(0)
    runs = [next(n for n in range(999) if generator.random() > chance) for _ in range(1000)]
    best = max(sum(min(1 + run, width) for run in runs) / 1000 / cost for width, cost in costs.items())
    assert simulate(costs, True, runs.__getitem__) > 0.9 * best


@pytest.mark.parametrize("costs", [DENSE, EXPERTS])
def test_lookup_widens_within_a_few_rounds_of_a_long_match(costs):
    rate = simulate(costs, False, lambda step: 99, matched=lambda step: 16, steps=20)
    assert rate > 0.75 * 32 / costs[32]


def test_without_matches_lookup_never_tries_an_untimed_width():
    budget, request = (
        NodeBudget(WIDTHS, 1, has_drafter=False),
        Request(Submit(id=0, prompt=[0], sampling=Sampling(max_tokens=1))),
    )
    budget.record_time(1, 1, 1.0)
    assert budget.choose([request], 1) == 1
    budget.record_round(request, 1, [0], matched=16)
    assert budget.choose([request], 1) == 4


def test_a_drafter_that_starts_to_work_is_noticed():
    assert simulate(DENSE, True, lambda step: 3 * (step >= 500)) > 2 / DENSE[4]
