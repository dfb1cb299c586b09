"""What the engine needs of a drafter."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from torch import Tensor

from paceline.engine.layers.stack import States
from paceline.kernels.batch import History, Rows
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.sampling.accept import Verdict
from paceline.kernels.sampling.settings import SamplerState


class Rounds(NamedTuple):
    """The rounds to draft for."""

    slots: Tensor
    history: History
    sampler: SamplerState


class Drafter(ABC):
    """Both methods run inside the step's CUDA graph, so neither may read device memory on the host."""

    taps: tuple[int, ...] = ()
    """Target layers whose input it observes."""
    depth: int
    """How many tokens ahead it drafts."""
    cache_rows: int = 0
    """How many rows of its caches `propose` overwrites, from the anchor on."""

    @abstractmethod
    def observe(self, states: States, rows: Rows, verdict: Verdict | None) -> None:
        """Sees every row that the target ran. What it caches for them is compacted along with the target's cache."""

    @abstractmethod
    def propose(self, rounds: Rounds, choices: int) -> Lattice:
        """Up to `choices` candidates at each depth. Token ids must be valid even where the cache holds junk."""
