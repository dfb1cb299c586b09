"""Any smaller model with the target's vocabulary, as a drafter."""

from typing import Any

from paceline.engine.draft.base import Drafter, Rounds
from paceline.engine.draft.beam import Beam
from paceline.engine.draft.vocabulary import DraftHead
from paceline.engine.layers.stack import States
from paceline.engine.models import load_model
from paceline.engine.models.base import Model
from paceline.engine.weights.scope import Scope
from paceline.kernels.batch import Rows, Tree, gather
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.sampling.accept import Verdict


class SmallModel(Drafter):
    depth = 5

    def __init__(self, scope: Scope, raw: dict[str, Any], target: Model, max_rounds: int) -> None:
        self._model = load_model(scope, raw)
        self._head = DraftHead.borrow(scope, self._model, self._model.logit_cap)
        self._anchors = Tree.chain(max_rounds, 1, 0, scope.device)
        self._pairs = Tree.chain(max_rounds, 2, 0, scope.device)

    def observe(self, states: States, rows: Rows, verdict: Verdict | None) -> None:
        commits = self._model.forward(rows).commits
        if verdict:
            for commit in commits:
                commit(verdict)

    def propose(self, rounds: Rounds, choices: int) -> Lattice:
        beam = Beam(rounds, self._anchors, self._head, self.depth, choices)
        # A recurrent layer takes a round of one row as accepted, so the anchor runs with a row to spare.
        pairs = gather(rounds.history, rounds.slots, self._pairs.first(len(rounds.slots)), None)
        beam.advance(self._head.logits(self._model.forward(pairs).final[::2].contiguous()))
        for _ in range(1, beam.steps):
            beam.advance(self._head.logits(beam.at_tips(self._model.forward(beam.rows()).final)))
        return beam.lattice
