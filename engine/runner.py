"""Launches a plan on the device, and hands its results back once they are there."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from paceline.engine.budget import NodeBudget
from paceline.engine.cache.storage import CacheStorage
from paceline.engine.graphs import Graphs
from paceline.engine.padding import Padding, exact_shape
from paceline.engine.request import Run
from paceline.engine.scheduler import MAX_CHUNKS, Plan
from paceline.engine.step import Outcome, Shape, Step
from paceline.engine.transfer import Download, Moment, upload, upload_into
from paceline.kernels import runtime

MaskFiller = Callable[[NDArray[Any], NDArray[Any], NDArray[np.int32]], None]
"""Given every round's draft tokens and parents, clears the bits of tokens that may not follow each node."""


@dataclass
class Launched:
    plan: Plan
    began: Moment
    results: Download | None = None
    """The outcome's verdicts, then its ranking if a request wants logprobs."""
    prompt_rankings: list[tuple[Run, Download]] = field(default_factory=list)


class Runner:
    def __init__(self, step: Step, caches: CacheStorage, budget: NodeBudget) -> None:
        self.step = step
        self._caches = caches
        self.padding = Padding(budget)
        self._device = caches.device
        self.graphs: Graphs[Shape, Sequence[Tensor] | Outcome] | None = None
        if self._device.type == "cuda" and runtime.uses_triton():
            self.graphs = Graphs(step, lambda value: isinstance(value, Outcome))

    def launch(self, plan: Plan, fill_masks: MaskFiller | None) -> Launched:
        """Returns without waiting for the device, unless there are masks to fill: those wait for the drafts."""
        for run in plan.admitted:
            self.step.slots.admit(run)
        self._update_tables([*plan.rounds, *(chunk.run for chunk in plan.chunks)])
        shape = exact_shape(plan, masked=fill_masks is not None)
        if not shape.rounds and not shape.chunks:
            return Launched(plan, Moment(self._device))
        padded = self.padding.pad(shape) if self.graphs and not plan.has_images else None
        graphs = self.graphs if self.graphs and padded and self.graphs.capture(padded) else None
        shape = padded if graphs and padded else shape
        launched = Launched(plan, Moment(self._device))
        overlay = self.step.encoder.overlay(plan) if self.step.encoder and plan.has_images else None
        upload_into(self.step.inputs, step_inputs(plan, shape), np.int32)
        phases = graphs.replay(shape) if graphs else self.step(shape, overlay)
        if fill_masks:
            self._mask(phases, fill_masks)
        outcome = next(phases)
        assert isinstance(outcome, Outcome)
        self._download(launched, outcome)
        return launched

    def _update_tables(self, runs: list[Run]) -> None:
        _, slots, pages = self._caches.tables.shape
        updates = []
        for run in runs:
            if entries := run.pages.new_entries:
                for group, place, row, partial in entries:
                    updates.append(((group * slots + run.slot) * pages + place, row))
                    if partial:
                        self._caches.zero_page(group, row)
                entries.clear()
        if updates:
            places, rows = upload(updates, np.int32, self._device).unbind(1)
            self._caches.tables.view(-1).index_copy_(0, places.long(), rows)

    def _mask(self, phases: Iterator[Sequence[Tensor] | Outcome], fill_masks: MaskFiller) -> None:
        drafts = next(phases)
        assert not isinstance(drafts, Outcome)
        download = Download(drafts, self._device)
        next(phases)  # the target runs while the host builds masks
        tokens, parents = download.wait()
        masks = np.full((*tokens.shape, self.step.masks.shape[1]), -1, np.int32)
        fill_masks(tokens, parents, masks)
        upload_into(self.step.masks, masks.reshape(tokens.size, -1), np.int32)

    def _download(self, launched: Launched, outcome: Outcome) -> None:
        first = 0
        for run, start, end in launched.plan.chunks:
            if run.request.wants_prompt_logprobs:
                assert outcome.chunk_states is not None
                for ranking in self.step.rank_prompt(outcome.chunk_states[first:][: end - start], run.slot, start):
                    launched.prompt_rankings.append((run, Download(ranking, self._device)))
            first += end - start
        tensors = [] if outcome.verdicts is None else [outcome.verdicts]
        if outcome.ranking and any(run.request.sampling.logprobs is not None for run in launched.plan.rounds):
            tensors += outcome.ranking
        launched.results = Download(tensors, self._device)


def step_inputs(plan: Plan, shape: Shape) -> list[int]:
    spans, row = [], shape.rounds * shape.width
    end_row = row + shape.chunk_rows
    for run, start, end in plan.chunks:
        spans += [run.slot, row, end - start, start]
        row += end - start
    spans += [0, row, end_row - row, 0] if row < end_row else []
    slots = [run.slot for run in plan.rounds]
    return _padded(spans, 4 * MAX_CHUNKS) + _padded(slots, shape.rounds) + _padded([1] * plan.started, shape.rounds)


def _padded(values: list[int], length: int) -> list[int]:
    return values + [0] * (length - len(values))
