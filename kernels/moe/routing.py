"""Picks each row's experts, and lists each expert's rows, without the host."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, sum_parts
from paceline.kernels.gemm.streaming import Routes


def _allocate(parts: Tensor, counts: Tensor, choices: int) -> Routes:
    _, rows, experts = parts.shape
    return Routes(counts, counts.new_empty(experts, rows), parts.new_empty(choices, rows, dtype=torch.float32))


def route_torch(parts: Tensor, counts: Tensor, choices: int, renormalize: bool, scales: Tensor | None) -> Routes:
    """Softmax, then the best `choices`, each times its expert's scale. `counts` must be zeros."""
    routes = _allocate(parts, counts, choices)
    weights, experts = parts.float().sum(0).softmax(1).topk(choices)
    weights = weights / weights.sum(1, keepdim=True) if renormalize else weights
    routes.weights.copy_((weights if scales is None else weights * scales[experts]).T)
    by_pair = experts.T.flatten()
    for expert in by_pair.unique().tolist():
        pairs = torch.nonzero(by_pair == expert)[:, 0]
        routes.counts[expert], routes.pairs[expert, : len(pairs)] = len(pairs), pairs
    return routes


@triton.jit
def _route(
    Parts: tl.tensor,
    Scales: tl.tensor,
    Counts: tl.tensor,
    Pairs: tl.tensor,
    Weights: tl.tensor,
    EXPERTS: tl.constexpr,
    PARTS: tl.constexpr,
    CHOICES: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, rows = tl.program_id(0), tl.num_programs(0)
    experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
    live = experts < EXPERTS
    scales = 1.0 if Scales is None else tl.load(Scales + experts, live, 0.0).to(tl.float32)
    await_inputs(EARLY)
    x = sum_parts(Parts + row * EXPERTS + experts, live, rows * EXPERTS, PARTS)
    x = tl.where(live, x, -float("inf"))
    chances = tl.exp(x - tl.max(x))
    # Floats that are not negative order as their bits do, so a choice is one integer maximum. NaN still gets experts.
    keys = tl.where(live, chances.to(tl.int32, bitcast=True) & 0x7FFFFFFF, -1)
    choices = tl.full(experts.shape, -1, tl.int32)
    for choice in tl.static_range(CHOICES):
        best = experts == tl.min(tl.where(keys == tl.max(keys), experts, EXPERTS))
        choices, keys = tl.where(best, choice, choices), tl.where(best, -1, keys)
    chosen = choices >= 0
    pairs = choices * rows + row
    places = tl.atomic_add(Counts + experts, 1, chosen, sem="relaxed")
    tl.store(
        Weights + pairs, chances / tl.sum(tl.where(chosen, chances, 0.0) if RENORMALIZE else chances) * scales, chosen
    )
    tl.store(Pairs + experts * rows + places, pairs, chosen)


@runtime.defined_by(route_torch)
def route(parts: Tensor, counts: Tensor, choices: int, renormalize: bool, scales: Tensor | None) -> Routes:
    routes = _allocate(parts, counts, choices)
    runtime.launch(
        _route,
        (parts.shape[1],),
        *(parts, scales, *routes),
        EXPERTS=len(counts),
        PARTS=len(parts),
        CHOICES=choices,
        RENORMALIZE=renormalize,
        num_warps=1,
    )
    return routes
