"""Beam search, which gives a tree from a drafter that predicts one token at a time."""

import torch
from torch import Tensor

from paceline.engine.draft.base import Rounds
from paceline.engine.draft.vocabulary import DraftHead
from paceline.kernels.batch import Rows, Tree, gather
from paceline.kernels.draft.beam import Tips, advance
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.embedding import embed

MOST_CANDIDATES = 15
"""At each depth. With lookup's they fill a power of two."""


class Beam:
    """`advance` it `steps` times, and its `lattice` is complete.

    Its tree never has more nodes than the round. So a drafter may simply run all of them again at each step: that
    needs no cache rows of its own, and is as memory-bound as the target's pass.
    """

    def __init__(self, rounds: Rounds, anchors: Tree, head: DraftHead, depth: int, choices: int) -> None:
        """`anchors` are trees of one node, for at least that many rounds."""
        self._rounds, self._head, self._choices = rounds, head, choices
        self.steps = min(depth, rounds.nodes - 1)
        self._width = min(choices, (rounds.nodes - 1) // max(self.steps - 1, 1))
        self._depth = 0
        slots, count = rounds.slots, min(choices**2, MOST_CANDIDATES)
        tokens = slots.new_empty(len(slots), self.steps, count)
        self.lattice = Lattice(tokens, slots.new_empty(*tokens.shape, count, dtype=torch.float32))

        self._tree = anchors.first(len(slots))
        self._start = start = gather(rounds.history, slots, self._tree, None)
        zeros = torch.zeros_like(slots)
        self.tips = Tips(start.ids, start.slots, start.positions + 1, zeros, zeros.view(torch.float32))

    def rows(self) -> Rows:
        """The whole tree so far."""
        return gather(self._rounds.history, self._rounds.slots, self._tree, None) if self._depth else self._start

    def by_round(self, states: Tensor) -> Tensor:
        return states.view(len(self._rounds.slots), -1, states.shape[1])

    def at_tips(self, states: Tensor) -> Tensor:
        """From a state for each of `rows`."""
        tips = len(self.tips.ids) // len(self._rounds.slots)
        return self.by_round(states)[:, -tips:].flatten(0, 1).contiguous()

    def advance(self, logits: Tensor) -> None:
        """Given each tip's logits."""
        tips = self.tips
        ranking = self._head.rank(logits, self._rounds.sampler, tips.slots, tips.predicted, self._choices)
        self._tree, self.tips = advance(self._tree, tips, ranking, self.lattice, self._depth, self._width)
        self._depth += 1

    def inherit(self, states: Tensor) -> Tensor:
        """From a state for each tip before the last `advance`, that of each tip's parent."""
        return embed(states, self.tips.parents)
