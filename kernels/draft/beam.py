"""One depth of a beam search: the likeliest continuations become candidates, and the best of those are drafted on."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.batch import Tree
from paceline.kernels.device import await_inputs
from paceline.kernels.draft.tree import Lattice, empty_tree
from paceline.kernels.sampling.ranking import Ranking


class Tips(NamedTuple):
    """The deepest nodes of every round's tree, which are its last; each [rounds * tips]."""

    ids: Tensor
    slots: Tensor
    predicted: Tensor
    """The position of the token that follows."""
    parents: Tensor
    """An index into the tips before."""
    scores: Tensor
    """The log-probability of the whole path."""


def _allocate(tree: Tree, width: int) -> tuple[Tree, Tips]:
    rounds, nodes = tree.tokens.shape
    ids, slots, predicted, parents = (tree.tokens.new_empty(rounds * width) for _ in range(4))
    scores = torch.empty_like(ids, dtype=torch.float32)
    return empty_tree(tree.tokens, nodes + width), Tips(ids, slots, predicted, parents, scores)


def advance_torch(
    tree: Tree, tips: Tips, ranking: Ranking, lattice: Lattice, depth: int, width: int
) -> tuple[Tree, Tips]:
    """Fills that `depth` of the lattice from each tip's ranking, and adds its first `width` candidates to the tree."""
    (rounds, nodes), count = tree.tokens.shape, lattice.tokens.shape[2]
    before, choices = len(tips.ids) // rounds, ranking.ids.shape[1]
    totals = (tips.scores[:, None] + ranking.logprobs).view(rounds, -1)
    scores, cells = (part[:, :count] for part in totals.sort(descending=True, stable=True))
    tokens, logprobs = (part.view(rounds, -1).gather(1, cells) for part in ranking)
    parents, found = cells // choices, cells.shape[1]
    lattice.tokens[:, depth].zero_()[:, :found] = tokens
    lattice.logprobs[:, depth].fill_(-torch.inf)[..., :found].scatter_(1, parents[:, None], logprobs[:, None])

    tokens, parents, scores = tokens[:, :width], parents[:, :width], scores[:, :width]
    above = parents + nodes - before
    bits = 1 << torch.arange(nodes, nodes + width, device=above.device)
    added = tokens, above.int(), torch.full_like(tokens, depth + 1), tree.ancestors.gather(1, above) | bits
    rows = (parents + torch.arange(rounds, device=above.device)[:, None] * before).flatten()
    return (
        Tree(*(torch.cat(pair, dim=1) for pair in zip(tree, added, strict=True))),
        Tips(tokens.flatten(), tips.slots[rows], tips.predicted[rows] + 1, rows.int(), scores.flatten()),
    )


@triton.jit(do_not_specialize=["nodes", "before", "width", "depth", "depths", "count"])
def _advance(
    Old: tl.tuple,
    OldTips: tl.tuple,
    Ranked: tl.tuple,
    Out: tl.tuple,
    New: tl.tuple,
    NewTips: tl.tuple,
    nodes: tl.tensor,
    before: tl.tensor,
    width: tl.tensor,
    depth: tl.tensor,
    depths: tl.tensor,
    count: tl.tensor,
    CHOICES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """There are at most CHOICES tips, and no more candidates than 16 or CHOICES squared."""
    CELLS: tl.constexpr = triton.next_power_of_2(CHOICES * CHOICES)
    round_ = tl.program_id(0)
    await_inputs(EARLY)
    old = tl.arange(0, 64)
    for part in tl.static_range(4):
        kept = tl.load(Old[part] + round_ * nodes + old, old < nodes)
        tl.store(New[part] + round_ * (nodes + width) + old, kept, old < nodes)

    cells = tl.arange(0, CELLS)
    live, rows = cells < before * CHOICES, round_ * before + cells // CHOICES
    tokens = tl.load(Ranked.ids + round_ * before * CHOICES + cells, live, 0)
    logprobs = tl.load(Ranked.logprobs + round_ * before * CHOICES + cells, live, -float("inf"))
    totals = tl.load(OldTips.scores + rows, live, 0.0) + logprobs
    totals = tl.where(totals < float("inf"), totals, -float("inf"))  # every place must be filled, even from NaN
    tied = (totals[None, :] == totals[:, None]) & (cells[None, :] < cells[:, None])
    place = tl.sum(((totals[None, :] > totals[:, None]) | tied).to(tl.int32), 1)

    level, parents = round_ * depths + depth, tl.arange(0, 16)[:, None]
    tl.store(Out.tokens + level * count + place, tokens, place < count)
    given = Out.logprobs + (level * count + parents) * count
    follows = tl.where(parents == (cells // CHOICES)[None, :], logprobs[None, :], -float("inf"))
    tl.store(given + place[None, :], follows, (parents < count) & (place < count)[None, :])

    chosen, above = place < width, nodes - before + cells // CHOICES
    node, tip = round_ * (nodes + width) + nodes + place, round_ * width + place
    bits = tl.full((CELLS,), 1, tl.int64) << (nodes + place).to(tl.int64)
    tl.store(New.tokens + node, tokens, chosen)
    tl.store(New.parents + node, above, chosen)
    tl.store(New.depths + node, depth + 1, chosen)
    tl.store(New.ancestors + node, tl.load(Old.ancestors + round_ * nodes + above, chosen) | bits, chosen)
    tl.store(NewTips.ids + tip, tokens, chosen)
    tl.store(NewTips.slots + tip, tl.load(OldTips.slots + rows, chosen), chosen)
    tl.store(NewTips.predicted + tip, tl.load(OldTips.predicted + rows, chosen) + 1, chosen)
    tl.store(NewTips.parents + tip, rows, chosen)
    tl.store(NewTips.scores + tip, totals, chosen)


@runtime.defined_by(advance_torch)
def advance(tree: Tree, tips: Tips, ranking: Ranking, lattice: Lattice, depth: int, width: int) -> tuple[Tree, Tips]:
    rounds, nodes = tree.tokens.shape
    grown = _allocate(tree, width)
    runtime.launch(
        _advance,
        (rounds,),
        *(tree, tips, ranking, lattice, *grown),
        *(nodes, len(tips.ids) // rounds, width, depth, *lattice.tokens.shape[1:]),
        CHOICES=ranking.ids.shape[1],
    )
    return grown
