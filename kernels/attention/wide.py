"""Long chunks at head size 512, as two GEMMs with the probabilities passing through memory.

A 512-wide accumulator leaves flash attention no registers, and at this width the trip costs little beside the
arithmetic. A *unit* is ROWS (token, query head) pairs of one key head; units are taken in slabs that bound the scratch.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE, LayerCache, load_cached, locate
from paceline.kernels.batch import Spans, load_span
from paceline.kernels.device import await_inputs

ROWS = tl.constexpr(128)
KEYS = tl.constexpr(128)
VALUES = tl.constexpr(256)
SCRATCH_BYTES = 576 << 20


@triton.jit
def _unit(
    SpanTable: tl.tensor, unit: tl.tensor, tiles: tl.tensor, HEADS: tl.constexpr, GROUP: tl.constexpr
) -> tl.tuple:
    """Its slot and head; its pairs' rows of queries, their positions, and whether they exist; the end of its keys."""
    tile, head = tiles - 1 - unit // HEADS % tiles, unit % HEADS  # neighbours have about as many keys
    slot, first, count, base = load_span(SpanTable, unit // (tiles * HEADS))
    pairs = tile * ROWS + tl.arange(0, ROWS)
    token = tl.minimum(pairs // GROUP, count - 1)
    rows = (first + token).to(tl.int64) * (HEADS * GROUP) + head * GROUP + pairs % GROUP
    end = tl.where(tile * ROWS < count * GROUP, base + tl.minimum(tl.cdiv((tile + 1) * ROWS, GROUP), count), 0)
    return slot, head, rows, base + token, pairs < count * GROUP, end


@triton.jit(do_not_specialize=["table_stride", "first_unit", "tiles", "key_tiles"])
def _score(
    Queries: tl.tensor,
    Cache: tl.tensor,
    Table: tl.tensor,
    SpanTable: tl.tensor,
    Weights: tl.tensor,
    Tops: tl.tensor,
    Masses: tl.tensor,
    table_stride: tl.tensor,
    first_unit: tl.tensor,
    tiles: tl.tensor,
    key_tiles: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    DIM: tl.constexpr,
    IDLE: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    unit, key_tile = tl.program_id(0), tl.program_id(1)
    slot, head, rows, positions, _, end = _unit(SpanTable, first_unit + unit, tiles, HEADS, GROUP)
    await_inputs(EARLY)
    if key_tile * KEYS < end:
        keys, dims = key_tile * KEYS + tl.arange(0, KEYS), tl.arange(0, 64)
        stored = locate(Table + slot * table_stride, tl.minimum(keys, end - 1)) + head * PAGE
        left, right = Queries + rows[:, None] * DIM + dims[None, :], Cache + stored[None, :] * WIDTH + dims[:, None]
        scores = tl.zeros((ROWS, KEYS), tl.float32)
        for taken in range(0, DIM - 2 * IDLE, 64):
            at = tl.multiple_of(tl.where(taken < VALUES - IDLE, IDLE, 2 * IDLE) + taken, 64)
            scores = tl.dot(tl.load(left + at), load_cached(right + (WIDTH - DIM) + at, left.dtype.element_ty), scores)
        scores = tl.where(keys[None, :] <= positions[:, None], scores * scale, -float("inf"))
        top = tl.ceil(tl.maximum(tl.max(scores, 1), -1e30))  # whole, so that rescaling a tile is exact
        weights = tl.exp2(scores - top[:, None])
        entries = (unit * key_tiles + key_tile).to(tl.int64) * ROWS + tl.arange(0, ROWS)
        tile, columns = (
            Weights + (unit * key_tiles + key_tile).to(tl.int64) * (ROWS * KEYS),
            tl.arange(0, KEYS)[None, :],
        )
        tl.store(tile + columns // PAGE * (ROWS * PAGE) + tl.arange(0, ROWS)[:, None] * PAGE + columns % PAGE, weights)
        tl.store(Tops + entries, top)
        tl.store(Masses + entries, tl.sum(weights, 1))


@triton.jit(do_not_specialize=["table_stride", "first_unit", "tiles", "key_tiles", "first_row"])
def _mix(
    Cache: tl.tensor,
    Table: tl.tensor,
    SpanTable: tl.tensor,
    Weights: tl.tensor,
    Tops: tl.tensor,
    Masses: tl.tensor,
    Out: tl.tensor,
    LogSums: tl.tensor,
    table_stride: tl.tensor,
    first_unit: tl.tensor,
    tiles: tl.tensor,
    key_tiles: tl.tensor,
    first_row: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    unit, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    slot, head, rows, _, live, end = _unit(SpanTable, first_unit + unit, tiles, HEADS, GROUP)
    length = tl.cdiv(tl.cdiv(end, KEYS), splits) * KEYS
    start, end = split * length, tl.minimum(end, (split + 1) * length)
    entries = (unit * key_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    await_inputs(EARLY)

    top, mass = tl.full((ROWS,), -1e30, tl.float32), tl.zeros((ROWS,), tl.float32)
    for at in tl.range(start, end, KEYS, num_stages=8):
        entry = entries + at // KEYS * ROWS
        tile_top = tl.load(Tops + entry)
        new_top = tl.maximum(top, tile_top)
        mass = mass * tl.exp2(top - new_top) + tl.load(Masses + entry) * tl.exp2(tile_top - new_top)
        top = new_top

    keys, dims = tl.arange(0, PAGE), tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    total = tl.zeros((ROWS, VALUES), tl.float32)
    Weights += (unit * key_tiles).to(tl.int64) * (ROWS * KEYS) + tl.arange(0, ROWS)[:, None] * PAGE + keys[None, :]
    for key in range(start, end, PAGE):
        weights = tl.load(Weights + key * ROWS)
        weights *= tl.exp2(tl.load(Tops + entries + key // KEYS * ROWS) - top).to(weights.dtype)[:, None]
        stored = locate(Table + slot * table_stride, key) + head * PAGE
        values = load_cached(Cache + stored * WIDTH + keys[:, None] * WIDTH + dims[None, :], weights.dtype)
        total = tl.dot(weights, values, total)

    total *= (value_scale / tl.where(mass == 0, 1.0, mass))[:, None]
    if LogSums is not None:
        rows = (rows - first_row * (HEADS * GROUP)) * splits + split
        tl.store(LogSums + rows, tl.where(mass == 0, -float("inf"), top + tl.log2(mass)), live)
    tl.store(Out + rows[:, None] * VALUE_DIM + dims[None, :], total, live[:, None])


def _units_in_slab(spans: Spans) -> int:
    fitting = max(SCRATCH_BYTES // (2 * ROWS.value * (spans.context + KEYS.value)), 1)
    wave = runtime.gpu().processors // 2
    return fitting // wave * wave or fitting


def key_splits(spans: Spans) -> int:
    """When keys are so many that a slab has few units, they are split to fill the GPU."""
    return max(runtime.gpu().processors // 2 // _units_in_slab(spans), 1)


def attend_wide(
    queries: Tensor, cache: LayerCache, spans: Spans, scale: float, out: Tensor, log_sums: Tensor | None
) -> None:
    heads, group = cache.heads, queries.shape[1] // cache.heads.number
    tiles, key_tiles = runtime.ceil_div(spans.longest * group, ROWS.value), runtime.ceil_div(spans.context, KEYS.value)
    units = len(spans.table) * heads.number * tiles
    slab = min(_units_in_slab(spans), units)
    weights = queries.new_empty(slab, key_tiles, ROWS.value, KEYS.value)
    tops, masses = (spans.table.new_empty(weights.shape[:3], dtype=torch.float32) for _ in range(2))
    shared = cache.rows, cache.table, spans.table, weights, tops, masses
    options = {"HEADS": heads.number, "GROUP": group, "WIDTH": heads.width, "num_warps": 8}
    # Where values are keys, a query is zero in the rotated dimensions that start each half of them.
    idle = heads.key_dim // 2 // 64 * 64 if heads.values_are_keys else 0
    for first in range(0, units, slab):
        count, sizes = min(slab, units - first), (cache.table.stride(0), first, tiles, key_tiles)
        runtime.launch(
            _score,
            (count, key_tiles),
            *(queries, *shared, *sizes, scale),
            DIM=heads.query_dim,
            IDLE=idle,
            num_stages=3,
            **options,
        )
        runtime.launch(
            _mix,
            (heads.value_dim // VALUES.value, count, 1 if log_sums is None else log_sums.shape[1]),
            *(*shared, out, log_sums, *sizes, spans.first, cache.value_scale),
            VALUE_DIM=heads.value_dim,
            num_stages=7,
            **options,
        )
