"""After the verdict, replays each round's accepted path into its state: every layer in one launch, in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE
from paceline.kernels.batch import Spans, load_span
from paceline.kernels.deltanet.state import (
    REMEMBERED,
    Memory,
    Trail,
    is_kept,
    load_row,
    own_slice,
    state_after,
    update_torch,
)
from paceline.kernels.device import await_inputs
from paceline.kernels.limits import MAX_NODES

CHANNELS_TOGETHER = 1024


def commit_torch(memory: Memory, spans: Spans, trail: Trail, paths: Tensor) -> None:
    """`memory` is the first layer's, and the others' follow it. `paths` has the accepted node by depth, or -1."""
    for (slot, first, _, base), path in zip(spans.table.tolist(), paths.tolist(), strict=True):
        rows = [first + node for node in path if node >= 0]
        for layer, (inputs, keys, deltas, decays) in enumerate(zip(*trail, strict=True)):
            matrices, last_inputs = memory.after(slot, base, layer)
            for tokens, row in enumerate(rows, base + 1):
                matrices = update_torch(matrices, keys[row], deltas[row], decays[row])
                last_inputs = torch.cat([inputs[row, None], last_inputs[:-1]])
                if is_kept(tokens, base + len(rows)):
                    for kept, new in zip(memory.after(slot, tokens, layer), (matrices, last_inputs), strict=True):
                        kept.copy_(new)


@triton.jit(do_not_specialize=["table_stride", "Paths", "all_rows"])
def _commit(
    State: tl.tensor,
    Table: tl.tensor,
    table_stride: tl.tensor,
    SpanTable: tl.tensor,
    Paths: tl.tensor,
    Inputs: tl.tensor,
    Keys: tl.tensor,
    Deltas: tl.tensor,
    Decays: tl.tensor,
    all_rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STATE_ROWS: tl.constexpr,
    VALUES: tl.constexpr,
    TOGETHER: tl.constexpr,
    NODES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """The first programs take slices of the matrices, and the rest take the convolution's channels."""
    SLICES: tl.constexpr = VALUE_HEADS * DIM // VALUES
    CHANNELS: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * DIM
    layer = tl.program_id(1).to(tl.int64)
    slot, first, count, base = load_span(SpanTable, tl.program_id(2))
    pages, mine, trail_row = Table + slot * table_stride, State + layer * (STATE_ROWS * DIM), layer * all_rows + first
    earlier = state_after(mine, pages, base, DIM)
    await_inputs(EARLY)
    if slot == 0:
        return
    depths = tl.arange(0, NODES)
    path = tl.load(Paths + first + depths, depths < count, -1)

    if tl.program_id(0) < SLICES:
        head, own, cells = own_slice(DIM, VALUES)
        state = tl.load(earlier + cells, base > 0, 0.0)
        accepted = tl.sum((path >= 0).to(tl.int32))
        tl.debug_barrier()  # the state is overwritten in place
        for depth in range(accepted):
            row = trail_row + tl.load(Paths + first + depth)
            at_key = Keys + (row * KEY_HEADS + head // (VALUE_HEADS // KEY_HEADS)) * DIM
            key = load_row(at_key + tl.arange(0, DIM)[None, :], VALUES)
            deltas = tl.load(Deltas + (row * VALUE_HEADS + head) * DIM + own[:, None])
            state = state * tl.exp(tl.load(Decays + row * VALUE_HEADS + head)) + deltas * key
            if (depth + 1 == accepted) | ((base + depth + 1) % PAGE == 0):
                tl.store(state_after(mine, pages, base + depth + 1, DIM) + cells, state)
    else:
        channels = (tl.program_id(0) - SLICES) * TOGETHER + tl.arange(0, TOGETHER)
        live, last_inputs = channels < CHANNELS, VALUE_HEADS * DIM * DIM + channels
        window: tl.tuple = ()
        for back in tl.static_range(REMEMBERED):
            window += (tl.load(earlier + last_inputs + back * CHANNELS, live & (base > 0), 0.0),)
        accepted = tl.sum((path >= 0).to(tl.int32))
        tl.debug_barrier()
        for depth in range(accepted):
            row = trail_row + tl.load(Paths + first + depth)
            window = (tl.load(Inputs + row * CHANNELS + channels, live).to(tl.float32), window[0], window[1])
            if (depth + 1 == accepted) | ((base + depth + 1) % PAGE == 0):
                later = state_after(mine, pages, base + depth + 1, DIM) + last_inputs
                for back in tl.static_range(REMEMBERED):
                    tl.store(later + back * CHANNELS, window[back], live)


@runtime.defined_by(commit_torch)
def commit(memory: Memory, spans: Spans, trail: Trail, paths: Tensor) -> None:
    layout, values = memory.layout, min(memory.layout.dim, 32)
    programs = layout.value_heads * layout.dim // values
    programs += runtime.ceil_div(layout.heads * layout.dim, CHANNELS_TOGETHER)
    runtime.launch(
        _commit,
        (programs, len(trail.inputs), len(paths)),
        *(*memory.arguments, spans.table, paths, *trail, spans.rows),
        **layout.constants,
        STATE_ROWS=layout.state_rows,
        VALUES=values,
        TOGETHER=CHANNELS_TOGETHER,
        NODES=MAX_NODES,
    )
