"""Keeps a state for each token in a cache, and hands each row that of the token before it.

A state is cut into the cache's heads, so that it is paged and compacted as keys and values are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE, LayerCache, locate, locate_torch
from paceline.kernels.batch import Rows
from paceline.kernels.device import await_inputs

BLOCK = 1024


def remember_torch(states: Tensor, cache: LayerCache, rows: Rows) -> None:
    places = locate_torch(cache.table, rows.slots, rows.indices, cache.heads.number)
    cache.rows[places] = states.view(*places.shape, -1)


def recall_torch(cache: LayerCache, rows: Rows) -> Tensor:
    """In a tree that is the parent's state. The first token gets zeros."""
    indices, spans = rows.indices - 1, rows.spans[0]
    if spans.ancestors is not None:
        nodes = torch.arange(spans.longest, device=indices.device)
        above = (spans.ancestors[..., None] >> nodes & 1 == 1) & (nodes < nodes[:, None])
        indices[: spans.rows] += (torch.where(above, nodes + 1, 0).amax(2) - nodes).flatten()
    places = locate_torch(cache.table, rows.slots, indices.clamp(min=0), cache.heads.number)
    return cache.rows[places].flatten(1).masked_fill(indices[:, None] < 0, 0)


@triton.jit(do_not_specialize=["table_stride", "tree_rows", "nodes"])
def _move_states(
    States: tl.tensor,
    Cache: tl.tensor,
    Table: tl.tensor,
    Slots: tl.tensor,
    Indices: tl.tensor,
    Ancestors: tl.tensor,
    table_stride: tl.tensor,
    tree_rows: tl.tensor,
    nodes: tl.tensor,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    RECALL: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    pages, index = Table + tl.load(Slots + row) * table_stride, tl.load(Indices + row)
    state, inside = (
        States + row.to(tl.int64) * SIZE + columns,
        Cache + columns // WIDTH * PAGE * WIDTH + columns % WIDTH,
    )
    if RECALL:
        if Ancestors is not None:
            node, others = tl.where(row < tree_rows, row % nodes, 0), tl.arange(0, 64)
            above = (tl.load(Ancestors + row, row < tree_rows, 0) >> others.to(tl.int64) & 1 != 0) & (others < node)
            index += tl.max(tl.where(above, others + 1, 0)) - node
        values = tl.load(inside + locate(pages, tl.maximum(index - 1, 0)) * WIDTH, (columns < SIZE) & (index > 0), 0.0)
        tl.store(state, values, columns < SIZE)
    else:
        tl.store(inside + locate(pages, index) * WIDTH, tl.load(state, columns < SIZE), columns < SIZE)


def _move(states: Tensor, cache: LayerCache, rows: Rows, recalls: bool) -> None:
    spans = rows.spans[0]
    runtime.launch(
        _move_states,
        (len(states), runtime.ceil_div(states.shape[1], BLOCK)),
        *(states, cache.rows, cache.table, rows.slots, rows.indices, spans.ancestors if recalls else None),
        *(cache.table.stride(0), spans.rows, spans.longest),
        SIZE=states.shape[1],
        WIDTH=cache.heads.width,
        RECALL=recalls,
        BLOCK=BLOCK,
    )


@runtime.defined_by(remember_torch)
def remember(states: Tensor, cache: LayerCache, rows: Rows) -> None:
    _move(states, cache, rows, recalls=False)


@runtime.defined_by(recall_torch)
def recall(cache: LayerCache, rows: Rows) -> Tensor:
    states = cache.rows.new_empty(len(rows.ids), cache.heads.number * cache.heads.width)
    _move(states, cache, rows, recalls=True)
    return states
