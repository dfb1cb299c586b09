"""The recurrence over prompt chunks: all blocks of 64 tokens are solved at once, then the state walks through them."""

import torch
import triton
import triton.language as tl

from paceline.kernels import runtime
from paceline.kernels.attention.cache import PAGE
from paceline.kernels.batch import Spans, load_span
from paceline.kernels.deltanet.blocks import count_blocks, couple, find_block, first_block, reads_shared_memory, respond
from paceline.kernels.deltanet.state import Memory, Tokens, find_heads, is_kept, own_slice, state_after, step_torch
from paceline.kernels.device import await_inputs
from paceline.kernels.limits import PAGE_TOKENS


def scan_torch(tokens: Tokens, memory: Memory, spans: Spans) -> None:
    """Writes the outputs of the spans' rows, and advances their matrices."""
    for slot, first, count, base in spans.table.tolist():
        matrices = memory.after(slot, base)[0]
        for offset in range(count):
            matrices, _ = step_torch(matrices, tokens, first + offset, memory.layout)
            if is_kept(base + offset + 1, base + count):
                memory.after(slot, base + offset + 1)[0].copy_(matrices)


@triton.jit(do_not_specialize=["spans", "first_row"])
def _solve_blocks(
    Heads: tl.tensor,
    Gates: tl.tensor,
    SpanTable: tl.tensor,
    Couplings: tl.tensor,
    Shares: tl.tensor,
    spans: tl.tensor,
    first_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, block = tl.program_id(0), tl.program_id(1)
    span, offset = find_block(SpanTable, spans, first_row, block, PAGE)
    _, first, count, _ = load_span(SpanTable, span)
    await_inputs(EARLY)
    if offset >= count:
        return
    places, dims = tl.arange(0, PAGE), tl.arange(0, DIM)[None, :]
    live, rows = offset + places < count, first + offset + places
    at_queries, at_keys, _ = find_heads(Heads, first + offset, places[:, None], head, KEY_HEADS, VALUE_HEADS, DIM)
    queries, keys = tl.load(at_queries + dims, live[:, None], 0.0), tl.load(at_keys + dims, live[:, None], 0.0)
    gates = Gates + rows * (2 * VALUE_HEADS) + head
    betas, sums = tl.load(gates, live, 0.0), tl.cumsum(tl.load(gates + VALUE_HEADS, live, 0.0), 0)
    solving, reading = couple(queries, keys, betas, sums, places[:, None] >= places[None, :])
    mine = (block * VALUE_HEADS + head).to(tl.int64)
    couplings = Couplings + mine * (2 * PAGE * PAGE) + (places[:, None] * PAGE + places[None, :])
    tl.store(couplings, solving)
    tl.store(couplings + PAGE * PAGE, reading)
    # What is left of the state at each token, and of each token at the block's end.
    tl.store(Shares + mine * (2 * PAGE) + places, tl.exp(sums))
    tl.store(Shares + mine * (2 * PAGE) + PAGE + places, tl.exp(tl.min(sums) - sums))


@triton.jit(do_not_specialize=["table_stride", "first_row"])
def _scan_blocks(
    Heads: tl.tensor,
    Out: tl.tensor,
    State: tl.tensor,
    Table: tl.tensor,
    table_stride: tl.tensor,
    SpanTable: tl.tensor,
    Couplings: tl.tensor,
    Shares: tl.tensor,
    first_row: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, own, cells = own_slice(DIM, VALUES)
    slot, first, count, base = load_span(SpanTable, tl.program_id(1))
    pages, places, dims = Table + slot * table_stride, tl.arange(0, PAGE), tl.arange(0, DIM)[None, :]
    block_zero = first_block(tl.program_id(1), first - first_row, PAGE)
    state = tl.load(state_after(State, pages, base, DIM) + cells, base > 0, 0.0)
    await_inputs(EARLY)

    start = 0
    for leg in range(2):  # as far as the last page boundary, then the rest
        end = tl.where(leg == 0, count // PAGE * PAGE, count)
        for block in range(start // PAGE, tl.cdiv(end, PAGE)):
            live, row = places[:, None] < count - block * PAGE, first + block * PAGE
            at_queries, at_keys, at_values = find_heads(Heads, row, places[:, None], head, KEY_HEADS, VALUE_HEADS, DIM)
            queries, keys = tl.load(at_queries + dims, live, 0.0), tl.load(at_keys + dims, live, 0.0)
            values = tl.load(at_values + own[None, :], live, 0.0)
            mine = ((block_zero + block) * VALUE_HEADS + head).to(tl.int64)
            couplings = Couplings + mine * (2 * PAGE * PAGE) + (places[:, None] * PAGE + places[None, :])
            solving, reading = tl.load(couplings), tl.load(couplings + PAGE * PAGE)
            shares = Shares + mine * (2 * PAGE)
            deltas, out = respond(state, queries, keys, values, tl.load(shares + places), solving, reading)
            lasting = (deltas * tl.load(shares + PAGE + places)[None, :]).to(keys.dtype)
            outputs = Out + (row.to(tl.int64) * VALUE_HEADS + head) * DIM + own[None, :]
            tl.store(outputs + places[:, None] * (VALUE_HEADS * DIM), tl.trans(out.to(keys.dtype)), live)
            state = tl.dot(lasting, keys, state * tl.load(shares + PAGE - 1))
        if (slot > 0) & (end > start):
            tl.store(state_after(State, pages, base + end, DIM) + cells, state)
        start = end


@runtime.defined_by(scan_torch)
def scan(tokens: Tokens, memory: Memory, spans: Spans) -> None:
    layout, count = memory.layout, len(spans.table)
    blocks = count_blocks(count, spans.rows, PAGE_TOKENS)
    couplings = tokens.heads.new_empty(blocks, layout.value_heads, 2, PAGE_TOKENS, PAGE_TOKENS)
    shares = tokens.heads.new_empty(blocks, layout.value_heads, 2, PAGE_TOKENS, dtype=torch.float32)
    runtime.launch(
        _solve_blocks,
        (layout.value_heads, blocks),
        *(tokens.heads, tokens.gates, spans.table, couplings, shares, count, spans.first),
        **layout.constants,
    )
    values, gpu = min(layout.dim, 64), runtime.gpu()
    runtime.launch(
        _scan_blocks,
        (layout.value_heads * layout.dim // values, count),
        *(tokens.heads, tokens.out, *memory.arguments, spans.table, couplings, shares, spans.first),
        **layout.constants,
        VALUES=values,
        num_warps=4 if reads_shared_memory(gpu) else 8,
        num_stages=3 if gpu.shared_bytes > 150_000 else 2 if gpu.shared_bytes > 90_000 else 1,
    )
