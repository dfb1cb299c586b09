"""From the input products to what the recurrence reads: the short convolution, unit queries and keys, and gates."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE
from paceline.kernels.batch import Spans, load_span
from paceline.kernels.deltanet.blocks import count_blocks, find_block
from paceline.kernels.deltanet.state import (
    REMEMBERED,
    REMEMBERED_INPUTS,
    Memory,
    Tokens,
    Trail,
    is_kept,
    load_row,
    parent_of,
    state_after,
)
from paceline.kernels.device import await_inputs, sum_parts

EPS = tl.constexpr(1e-6)
BLOCK_ROWS = 16


class Convolution(NamedTuple):
    taps: Tensor
    """[4, heads, dim]; tap t weighs the token t places back."""
    rates: Tensor
    biases: Tensor
    """[value heads] float32. The logarithm of a decay is `-rate * softplus(a + bias)`."""


def convolve_torch(
    parts: Tensor,
    gate_parts: Tensor,
    weights: Convolution,
    memory: Memory,
    spans: Spans,
    tokens: Tokens,
    trail: Trail | None,
) -> None:
    """Fills in the heads and gates of the spans' rows. The first columns of `gate_parts` are b, then a.

    With a `trail` the spans are trees, whose inputs go there. Without, they advance the remembered inputs.
    """
    layout = memory.layout
    for span, (slot, first, count, base) in enumerate(spans.table.tolist()):
        mine = slice(first, first + count)
        inputs = parts[:, mine, : layout.heads * layout.dim].float().sum(0).to(tokens.heads.dtype)
        inputs = inputs.unflatten(1, (layout.heads, layout.dim))
        line = torch.cat([memory.after(slot, base)[1].flip(0), inputs])
        before = torch.arange(-1, len(line) - 1, device=line.device)
        if trail:
            assert spans.ancestors is not None
            parents = [parent_of(*node) for node in enumerate(spans.ancestors[span].tolist())]
            before[REMEMBERED_INPUTS:] = before.new_tensor(parents) + REMEMBERED_INPUTS
            trail.inputs[mine] = inputs
        sources = [torch.arange(REMEMBERED_INPUTS, len(line), device=line.device)]
        for _ in range(REMEMBERED_INPUTS):
            sources.append(before[sources[-1]])
        windows = line[torch.stack(sources, dim=1)]
        for offset in range(count):
            if not trail and is_kept(base + offset + 1, base + count):
                memory.after(slot, base + offset + 1)[1].copy_(windows[offset, :-1])

        heads = F.silu((windows * weights.taps).sum(1))
        cues = heads[:, : 2 * layout.key_heads]
        cues *= torch.rsqrt(cues.square().sum(2, keepdim=True) + EPS.value)
        cues[:, : layout.key_heads] *= layout.dim**-0.5
        tokens.heads[mine] = heads
        b, a = gate_parts[:, mine, : 2 * layout.value_heads].float().sum(0).chunk(2, dim=1)
        tokens.gates[mine] = torch.stack([b.sigmoid(), -weights.rates * F.softplus(a + weights.biases)], dim=1)


@triton.jit
def _highest_bit(bits: tl.tensor) -> tl.tensor:
    """A float's exponent. With no two neighbouring bits set, rounding cannot carry into it."""
    return ((bits & ~(bits >> 1)).to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _walk_up(nodes: tl.tensor, ancestors: tl.tensor) -> tl.tuple:
    """Each node, its parent, and so on; -1 comes above the anchor, then -2."""
    line: tl.tuple = (nodes,)
    for _ in tl.static_range(REMEMBERED):
        ancestors &= (tl.full(nodes.shape, 1, tl.int64) << (line[-1] & 63).to(tl.int64)) - 1
        line += (tl.where(ancestors != 0, _highest_bit(ancestors), tl.minimum(line[-1], 0) - 1),)
    return line


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    """Heads that remember longest have tiny results, which 1 + exp(x) would round away."""
    small = tl.exp(-tl.abs(x))
    return tl.maximum(x, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


# Whether the spans are chunks, single tokens or trees is not compiled in, since each meets every form of product.
@triton.jit(do_not_specialize=["table_stride", "Ancestors", "spans", "first_row", "all_rows", "width"])
def _convolve(
    Parts: tl.tensor,
    GateParts: tl.tensor,
    Taps: tl.tensor,
    Rates: tl.tensor,
    Biases: tl.tensor,
    State: tl.tensor,
    Table: tl.tensor,
    table_stride: tl.tensor,
    SpanTable: tl.tensor,
    Ancestors: tl.tensor,
    Heads: tl.tensor,
    Gates: tl.tensor,
    Inputs: tl.tensor,
    spans: tl.tensor,
    first_row: tl.tensor,
    all_rows: tl.tensor,
    width: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    GATE_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    """A program takes one head of `BLOCK` rows, or else their gates. `width` is that of rounds, or 0 for chunks."""
    HEADS: tl.constexpr = 2 * KEY_HEADS + VALUE_HEADS
    head, block = tl.program_id(0), tl.program_id(1)
    if width > 0:
        span, offset = block // tl.cdiv(width, BLOCK), block % tl.cdiv(width, BLOCK) * BLOCK
    else:
        span, offset = find_block(SpanTable, spans, first_row, block, BLOCK)
    slot, first, count, base = load_span(SpanTable, span)
    offsets = offset + tl.arange(0, BLOCK)[:, None]
    live, rows = offsets < count, (first + offsets).to(tl.int64)

    if head == HEADS:
        columns = tl.arange(0, triton.next_power_of_2(VALUE_HEADS))[None, :]
        inside = columns < VALUE_HEADS
        rates, biases = tl.load(Rates + columns, inside), tl.load(Biases + columns, inside)
        products, plane = GateParts + rows * GATE_STRIDE + columns, all_rows.to(tl.int64) * GATE_STRIDE
        await_inputs(EARLY)
        b = sum_parts(products, live & inside, plane, GATE_PARTS)
        a = sum_parts(products + VALUE_HEADS, live & inside, plane, GATE_PARTS)
        gates = Gates + rows * (2 * VALUE_HEADS) + columns
        tl.store(gates, tl.sigmoid(b), live & inside)
        tl.store(gates + VALUE_HEADS, -rates * _softplus(a + biases), live & inside)
    else:
        channels, pages = head * DIM + tl.arange(0, DIM)[None, :], Table + slot * table_stride
        last_inputs = VALUE_HEADS * DIM * DIM + channels
        earlier = state_after(State, pages, base, DIM) + last_inputs
        sources = (offsets, offsets - 1, offsets - 2, offsets - 3)  # a negative one counts back from the span's start
        if width > 1:
            sources = _walk_up(offsets, tl.load(Ancestors + rows, live, 0))
        nothing = tl.zeros((BLOCK, DIM), Heads.dtype.element_ty)
        remembered: tl.tuple = (nothing, nothing, nothing, nothing)
        if (base > 0) & ((offset == 0) | (width > 1)):
            remembered = (nothing,)
            for tap in tl.static_range(1, REMEMBERED + 1):
                x = tl.load(earlier + (-1 - sources[tap]) * (HEADS * DIM), live & (sources[tap] < 0), 0.0)
                remembered += (x.to(nothing.dtype),)
        await_inputs(EARLY)

        window: tl.tuple = ()
        total, inputs = tl.zeros((BLOCK, DIM), tl.float32), Parts + (first + offset).to(tl.int64) * STRIDE + channels
        for tap in tl.static_range(REMEMBERED + 1):
            at, is_new = inputs + (sources[tap] - offset) * STRIDE, live & (sources[tap] >= 0)
            window += (
                sum_parts(at, is_new, all_rows.to(tl.int64) * STRIDE, PARTS).to(nothing.dtype) + remembered[tap],
            )
            total += window[tap].to(tl.float32) * load_row(Taps + tap * (HEADS * DIM) + channels, BLOCK)
        total *= tl.sigmoid(total)
        if head < 2 * KEY_HEADS:
            total *= tl.rsqrt(tl.sum(total * total, 1) + EPS)[:, None] * tl.where(head < KEY_HEADS, DIM**-0.5, 1.0)
        tl.store(Heads + rows * (HEADS * DIM) + channels, total, live)

        end = tl.minimum(offset + BLOCK, count)
        if width > 1:
            tl.store(Inputs + rows * (HEADS * DIM) + channels, window[0], live)
        elif (slot > 0) & (offset < count) & ((end == count) | (end == count // PAGE * PAGE)):
            later = state_after(State, pages, base + end, DIM) + tl.broadcast_to(last_inputs, (BLOCK, DIM))
            tl.debug_barrier()  # a single token overwrites what this program read
            for tap in tl.static_range(REMEMBERED):
                tl.store(later + tap * (HEADS * DIM), window[tap], offsets == end - 1)


@runtime.defined_by(convolve_torch)
def convolve(
    parts: Tensor,
    gate_parts: Tensor,
    weights: Convolution,
    memory: Memory,
    spans: Spans,
    tokens: Tokens,
    trail: Trail | None,
) -> None:
    count = len(spans.table)
    if spans.ancestors is None:
        ancestors, width, blocks = spans.table.view(torch.int64), 0, count_blocks(count, spans.rows, BLOCK_ROWS)
    else:
        ancestors, width, blocks = spans.ancestors, spans.longest, count * runtime.ceil_div(spans.longest, BLOCK_ROWS)
    runtime.launch(
        _convolve,
        (memory.layout.heads + 1, blocks),
        *(parts, gate_parts, *weights, *memory.arguments, spans.table, ancestors),
        *(tokens.heads, tokens.gates, trail.inputs if trail else tokens.heads),
        *(count, spans.first, parts.shape[1], width),
        **memory.layout.constants,
        STRIDE=parts.stride(1),
        PARTS=len(parts),
        GATE_STRIDE=gate_parts.stride(1),
        GATE_PARTS=len(gate_parts),
        BLOCK=BLOCK_ROWS,
    )
