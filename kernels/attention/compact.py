"""After a verify round, moves the accepted path's cache rows to the places that their positions name."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE, locate, locate_torch
from paceline.kernels.batch import load_span
from paceline.kernels.device import await_inputs


def compact_torch(cache: Tensor, table: Tensor, planes: int, spans: Tensor, paths: Tensor) -> None:
    """`paths[r, d]` is round r's accepted node at depth d, or -1. A page has `planes` heads over all its layers."""
    depths = torch.arange(paths.shape[1], device=paths.device)
    moved_round, depth = torch.nonzero(paths > depths, as_tuple=True)
    slots, bases = spans[moved_round, 0], spans[moved_round, 3]
    sources = locate_torch(table, slots, bases + paths[moved_round, depth], planes)
    cache[locate_torch(table, slots, bases + depth, planes)] = cache[sources]


@triton.jit(do_not_specialize=["table_stride"])
def _compact(
    Cache: tl.tensor,
    Table: tl.tensor,
    SpanTable: tl.tensor,
    Paths: tl.tensor,
    table_stride: tl.tensor,
    PLANES: tl.constexpr,
    WIDTH: tl.constexpr,
    TOGETHER: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    await_inputs(EARLY)
    slot, first, count, base = load_span(SpanTable, tl.program_id(1))
    pages = Table + slot * table_stride
    planes = (tl.program_id(0) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    columns = tl.arange(0, triton.next_power_of_2(WIDTH))[None, :]
    inside, live = Cache + planes * (PAGE * WIDTH) + columns, (planes < PLANES) & (columns < WIDTH)
    depths = tl.arange(0, 64)
    accepted = tl.sum((tl.load(Paths + first + depths, depths < count, -1) >= 0).to(tl.int32))
    for depth in range(1, accepted):
        node = tl.load(Paths + first + depth)
        if node != depth:
            moved = tl.load(inside + locate(pages, base + node) * WIDTH, live)
            tl.store(inside + locate(pages, base + depth) * WIDTH, moved, live)


@runtime.defined_by(compact_torch)
def compact(cache: Tensor, table: Tensor, planes: int, spans: Tensor, paths: Tensor) -> None:
    runtime.launch(
        _compact,
        (runtime.ceil_div(planes, 8), len(paths)),
        *(cache, table, spans, paths, table.stride(0)),
        PLANES=planes,
        WIDTH=cache.shape[1],
        TOGETHER=8,
    )
