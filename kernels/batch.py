"""A step's rows, gathered on the device from the requests' slots.

Verify rounds come first, each with the same number of rows; prompt chunks follow.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs


class History(NamedTuple):
    tokens: Tensor
    """[slots, longest] int32."""
    anchors: Tensor
    """[slots] int32: the index of the newest token, which is chosen but not yet in the cache."""


class Tree(NamedTuple):
    """Each round's drafts, [rounds, nodes]. Node 0 is the anchor, and a node comes after its parent."""

    tokens: Tensor
    parents: Tensor
    """-1 for the anchor and for unused nodes."""
    depths: Tensor
    ancestors: Tensor
    """int64; bit j is set if node j is this node or above it."""

    @classmethod
    def chain(cls, rounds: int, nodes: int, token: int, device: torch.device) -> "Tree":
        depths = torch.arange(nodes, dtype=torch.int32, device=device).repeat(rounds, 1)
        return cls(torch.full_like(depths, token), depths - 1, depths, (2 << depths.long()) - 1)

    def first(self, rounds: int) -> "Tree":
        return Tree(*(tensor[:rounds] for tensor in self))


class Spans(NamedTuple):
    """Runs of rows, one for each sequence."""

    table: Tensor
    """[spans, 4] int32: slot, first row, number of rows, and the cache index of the first."""
    first: int
    rows: int
    longest: int
    ancestors: Tensor | None = None
    """For rounds; a chunk is plainly causal."""
    context: int = 0
    """No chunk ends past this; 0 if that is not known."""


class Rows(NamedTuple):
    ids: Tensor
    slots: Tensor
    indices: Tensor
    """Where in its sequence's cache each row goes."""
    positions: Tensor
    """The same, except in a tree, where siblings share a position."""
    spans: list[Spans]
    reach: Tensor | None = None
    """If chunks hold images: the last key that each row may see, in layers where an image sees all of itself."""


def _allocate(round_slots: Tensor, tree: Tree | None, chunks: Spans | None) -> Rows:
    spans = [] if chunks is None else [chunks]
    if tree is not None:
        table = round_slots.new_empty(len(round_slots), 4)
        spans.insert(0, Spans(table, 0, tree.tokens.numel(), tree.tokens.shape[1], tree.ancestors))
    ids, slots, indices, positions = (round_slots.new_empty(sum(span.rows for span in spans)) for _ in range(4))
    return Rows(ids, slots, indices, positions, spans)


def gather_torch(history: History, round_slots: Tensor, tree: Tree | None, chunks: Spans | None) -> Rows:
    rows = _allocate(round_slots, tree, chunks)
    if tree is not None:
        width = tree.tokens.shape[1]
        firsts = torch.arange(len(round_slots), device=round_slots.device) * width
        columns = [round_slots, firsts, torch.full_like(firsts, width), history.anchors[round_slots]]
        rows.spans[0].table.copy_(torch.stack(columns, dim=1))
    for spans in rows.spans:
        for span, (slot, first, count, base) in enumerate(spans.table.tolist()):
            mine = slice(first, first + count)
            rows.slots[mine] = slot
            rows.ids[mine] = history.tokens[slot, base : base + count]
            rows.indices[mine] = rows.positions[mine] = torch.arange(base, base + count)
            if tree is not None and spans.ancestors is not None:
                rows.ids[mine][1:] = tree.tokens[span, 1:]
                rows.positions[mine] = base + tree.depths[span]
    return rows


@triton.jit
def load_span(SpanTable: tl.tensor, span: tl.tensor) -> tl.tuple:
    entry = SpanTable + span * 4
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3)


@triton.jit(do_not_specialize=["longest", "width"])
def _gather(
    Tokens: tl.tensor,
    Anchors: tl.tensor,
    RoundSlots: tl.tensor,
    Drafts: tl.tensor,
    Depths: tl.tensor,
    SpanTable: tl.tensor,
    Ids: tl.tensor,
    Slots: tl.tensor,
    Indices: tl.tensor,
    Positions: tl.tensor,
    longest: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    span = tl.program_id(0)
    if Drafts is None:
        slot, first, count, base = load_span(SpanTable, span)
    else:
        slot, first, count = tl.load(RoundSlots + span), span * width, width
        base = tl.load(Anchors + slot)
        tl.store(SpanTable + span * 4, slot)
        tl.store(SpanTable + span * 4 + 1, first)
        tl.store(SpanTable + span * 4 + 2, count)
        tl.store(SpanTable + span * 4 + 3, base)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, rows = offsets < count, first + offsets
    ids = tl.load(Tokens + slot.to(tl.int64) * longest + base + offsets, live)
    depths = offsets
    if Drafts is not None:
        ids = tl.where(offsets == 0, ids, tl.load(Drafts + rows, live))
        depths = tl.load(Depths + rows, live)
    tl.store(Ids + rows, ids, live)
    tl.store(Slots + rows, slot, live)
    tl.store(Indices + rows, base + offsets, live)
    tl.store(Positions + rows, base + depths, live)


@runtime.defined_by(gather_torch)
def gather(history: History, round_slots: Tensor, tree: Tree | None, chunks: Spans | None) -> Rows:
    rows = _allocate(round_slots, tree, chunks)
    for spans in rows.spans:
        drafts = (None, None) if tree is None or spans.ancestors is None else (tree.tokens, tree.depths)
        runtime.launch(
            _gather,
            (len(spans.table), runtime.ceil_div(spans.longest, 128)),
            *(*history, round_slots, *drafts, spans.table, *rows[:4], history.tokens.stride(0), spans.longest),
            BLOCK=128,
        )
    return rows
