"""Grows each round's tree best first, from a drafter's candidates and a lookup continuation.

A node's score is the estimated chance that the target follows its whole path. Nodes come out in falling order of
score, so the first n of a tree are the best tree of n nodes.
"""

import heapq
import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.batch import History, Tree
from paceline.kernels.device import await_inputs
from paceline.kernels.draft.lookup import ENDS, SEARCHERS

LOOKUP_DOUBT = tl.constexpr(2.0)
"""After n matching tokens, the next is taken to match too with chance n / (n + LOOKUP_DOUBT)."""
CONTRADICTED = tl.constexpr(0.5)
"""That chance is cut by this where the drafter does not list the token."""


class Lattice(NamedTuple):
    """A drafter's candidates at each depth."""

    tokens: Tensor
    """[rounds, depths, candidates] int32."""
    logprobs: Tensor
    """[rounds, depths, candidates of the depth before, candidates]; the third size may be 1.

    -inf marks a candidate that does not follow that parent. The others of one parent have distinct tokens. After a
    token that only lookup offers, the drafter has candidates only if they do not depend on the parent.
    """


def empty_tree(slots: Tensor, nodes: int) -> Tree:
    tokens, parents, depths = (slots.new_empty(len(slots), nodes) for _ in range(3))
    return Tree(tokens, parents, depths, torch.empty_like(tokens, dtype=torch.int64))


def grow_torch(
    history: History,
    slots: Tensor,
    lattice: Lattice | None,
    trusted: Tensor,
    matches: Tensor | None,
    nodes: int,
    branches: bool,
) -> Tree:
    """The lattice of a round that is not `trusted` is ignored."""
    tree = empty_tree(slots, nodes)
    for round_, slot in enumerate(slots.tolist()):
        matched, end = divmod(0 if matches is None else int(matches[round_].max()), ENDS.value)
        copied = history.tokens[slot, end + 1 : history.anchors[slot] + 1][:nodes].tolist()
        mine = None if lattice is None or not trusted[round_] else [part[round_].tolist() for part in lattice]
        grown: list[tuple[int, int, int, int]] = []
        frontier = [(-1.0, -1, 0, 0, matched > 0)]
        while frontier and len(grown) < nodes:
            score, parent, choice, token, copies = heapq.heappop(frontier)
            depth, above = (0, 0) if parent < 0 else (grown[parent][2] + 1, grown[parent][3])
            grown.append((token, parent, depth, above | 1 << len(grown)))
            options = {}
            if mine is not None and depth < len(mine[0]) and (len(mine[1][0]) == 1 or choice < len(mine[1][0])):
                given = mine[1][depth][choice % len(mine[1][0])]
                listed = zip(mine[0][depth], enumerate(map(math.exp, given)), strict=True)
                options = {token: option for token, option in listed if option[1] > 0}
            next_copied = copied[depth % len(copied)] if copies else -1
            if copies:
                chance = (matched + depth) / (matched + depth + LOOKUP_DOUBT.value)
                chance *= CONTRADICTED.value if options and next_copied not in options else 1
                place, drafted = options.get(next_copied, (len(mine[0][0]) if mine else 0, 0.0))
                options[next_copied] = place, drafted + chance - drafted * chance
            frontier = frontier if branches else []
            for token, (place, chance) in options.items():
                heapq.heappush(frontier, (score * chance, len(grown) - 1, place, token, token == next_copied))
        grown += [(0, -1, 0, 1 << node) for node in range(len(grown), nodes)]
        grown = [(*node[:3], (node[3] + 2**63) % 2**64 - 2**63) for node in grown]
        for part, values in zip(tree, zip(*grown, strict=True), strict=True):
            part[round_] = part.new_tensor(values)
    return tree


@triton.jit
def _pick(values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(chosen, values, 0))


@triton.jit(do_not_specialize=["stride", "Trusted"])
def _grow(
    Tokens: tl.tensor,
    Anchors: tl.tensor,
    Slots: tl.tensor,
    Candidates: tl.tensor,
    Logprobs: tl.tensor,
    Trusted: tl.tensor,
    Matches: tl.tensor,
    Drafts: tl.tensor,
    Parents: tl.tensor,
    Depths: tl.tensor,
    Ancestors: tl.tensor,
    stride: tl.tensor,
    NODES: tl.constexpr,
    DEPTHS: tl.constexpr,
    GIVEN: tl.constexpr,
    CHOICES: tl.constexpr,
    BRANCHES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The frontier has a row for each node and a column for each of its candidates, then one for lookup's."""
    COLUMNS: tl.constexpr = triton.next_power_of_2(CHOICES + 1)
    ROWS: tl.constexpr = triton.next_power_of_2(NODES)
    round_ = tl.program_id(0)
    slot = tl.load(Slots + round_)
    await_inputs(EARLY)
    match = tl.zeros((), tl.int32)
    if Matches is not None:
        match = tl.max(tl.load(Matches + round_ * SEARCHERS + tl.arange(0, SEARCHERS)))
    matched, end = match // ENDS, match % ENDS
    source, period = Tokens + slot.to(tl.int64) * stride + end + 1, tl.maximum(tl.load(Anchors + slot) - end, 1)
    reach = tl.where(tl.load(Trusted + round_) != 0, DEPTHS, 0)

    nodes, columns = tl.arange(0, ROWS), tl.arange(0, COLUMNS)
    cells = nodes[:, None] * COLUMNS + columns[None, :]
    frontier = tl.full((ROWS, COLUMNS), -1.0, tl.float32)
    offers = tl.zeros((ROWS, COLUMNS), tl.int32)  # a child's token << 8 | its depth << 1 | whether it copies
    ancestors = tl.full((ROWS,), 1, tl.int64) << nodes.to(tl.int64)
    made, parents = tl.zeros((ROWS,), tl.int32), tl.full((ROWS,), -1, tl.int32)
    score, choice, offer = 1.0, 0, tl.where(matched > 0, 1, 0)
    for node in range(1, NODES):
        depth, copies = offer >> 1 & 127, offer & 1 != 0
        listed = (columns < CHOICES) & (depth < reach) & ((choice < GIVEN) | (GIVEN == 1))
        tokens, chances = tl.zeros((COLUMNS,), tl.int32), tl.zeros((COLUMNS,), tl.float32)
        if Candidates is not None:
            level = round_ * DEPTHS + depth
            tokens = tl.load(Candidates + level * CHOICES + columns, listed, 0)
            given = level * GIVEN + choice % GIVEN
            chances = tl.exp(tl.load(Logprobs + given * CHOICES + columns, listed, -float("inf")))
        listed &= chances > 0
        copied = tl.load(source + depth % period, copies, 0)
        agrees = listed & copies & (tokens == copied)
        alone = (columns == CHOICES) & copies & (tl.max(agrees.to(tl.int32)) == 0)
        chance = (matched + depth) / (matched + depth + LOOKUP_DOUBT)
        chances = tl.where(agrees, chances + chance - chances * chance, chances)
        chances = tl.where(alone, chance * tl.where(tl.max(chances) > 0, CONTRADICTED, 1.0), chances)
        scores = tl.where(listed | alone, tl.where(score >= 0, score * chances, -1.0), -1.0)
        children = tl.where(alone, copied, tokens) << 8 | (depth + 1) << 1 | (agrees | alone).to(tl.int32)
        newest = nodes[:, None] == node - 1
        frontier = tl.where(newest, scores[None, :], frontier if BRANCHES else -1.0)
        offers = tl.where(newest, children[None, :], offers)

        score = tl.max(frontier)
        cell = tl.min(tl.where(frontier == score, cells, ROWS * COLUMNS))
        offer, choice = tl.where(score >= 0, _pick(offers, cells == cell), 0), cell % COLUMNS
        frontier = tl.where(cells == cell, -1.0, frontier)
        here = nodes == tl.where(score >= 0, node, -1)
        made, parents = tl.where(here, offer, made), tl.where(here, cell // COLUMNS, parents)
        ancestors |= tl.where(here, _pick(ancestors, nodes == cell // COLUMNS), 0)
    out, live = round_ * NODES + nodes, nodes < NODES
    tl.store(Drafts + out, made >> 8, live)
    tl.store(Parents + out, parents, live)
    tl.store(Depths + out, made >> 1 & 127, live)
    tl.store(Ancestors + out, ancestors, live)


@runtime.defined_by(grow_torch)
def grow(
    history: History,
    slots: Tensor,
    lattice: Lattice | None,
    trusted: Tensor,
    matches: Tensor | None,
    nodes: int,
    branches: bool,
) -> Tree:
    tree = empty_tree(slots, nodes)
    depths, given, choices = (0, 1, 0) if lattice is None else lattice.logprobs.shape[1:]
    runtime.launch(
        _grow,
        (len(slots),),
        *(*history, slots, *(lattice or (None, None)), trusted, matches, *tree, history.tokens.stride(0)),
        NODES=nodes,
        DEPTHS=depths,
        GIVEN=given,
        CHOICES=choices,
        BRANCHES=branches,
        num_warps=1,
    )
    return tree
