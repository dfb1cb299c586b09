"""The recurrence over verify rounds. A lone token advances its state; a tree only reads it, and leaves a trail."""

import triton
import triton.language as tl

from paceline.kernels import runtime
from paceline.kernels.batch import Spans, load_span
from paceline.kernels.deltanet.blocks import couple, reads_shared_memory, respond
from paceline.kernels.deltanet.chunks import scan_torch
from paceline.kernels.deltanet.state import (
    Memory,
    Tokens,
    Trail,
    find_heads,
    load_row,
    own_slice,
    parent_of,
    state_after,
    step_torch,
)
from paceline.kernels.device import await_inputs


@triton.jit(do_not_specialize=["table_stride"])
def _advance(
    Heads: tl.tensor,
    Gates: tl.tensor,
    Out: tl.tensor,
    State: tl.tensor,
    Table: tl.tensor,
    table_stride: tl.tensor,
    SpanTable: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    head, own, cells = own_slice(DIM, VALUES)
    slot, row, _, base = load_span(SpanTable, tl.program_id(1))
    pages, dims = Table + slot * table_stride, tl.arange(0, DIM)[None, :]
    state = tl.load(state_after(State, pages, base, DIM) + cells, base > 0, 0.0)
    later = state_after(State, pages, base + 1, DIM) + cells
    await_inputs(EARLY)

    at_query, at_key, at_values = find_heads(Heads, row, 0, head, KEY_HEADS, VALUE_HEADS, DIM)
    query, key = load_row(at_query + dims, VALUES), load_row(at_key + dims, VALUES)
    gates = Gates + row * (2 * VALUE_HEADS) + head
    state *= tl.exp(tl.load(gates + VALUE_HEADS))
    deltas = tl.load(gates) * (tl.load(at_values + own).to(tl.float32) - tl.sum(state * key, 1))
    state += deltas[:, None] * key
    tl.store(Out + (row * VALUE_HEADS + head) * DIM + own, tl.sum(state * query, 1))
    tl.debug_barrier()  # the state is overwritten in place
    tl.store(later, state, slot > 0)


@runtime.defined_by(scan_torch)
def advance(tokens: Tokens, memory: Memory, spans: Spans) -> None:
    """For rounds of one token, all in float32. The state is read early, so the kernel before must not write it."""
    layout, values = memory.layout, min(memory.layout.dim, 32)
    runtime.launch(
        _advance,
        (layout.value_heads * layout.dim // values, len(spans.table)),
        *(*tokens, *memory.arguments, spans.table),
        **layout.constants,
        VALUES=values,
    )


def verify_torch(tokens: Tokens, memory: Memory, spans: Spans, trail: Trail) -> None:
    """Writes each node's output, as if the tokens above it had been decoded in turn."""
    assert spans.ancestors is not None
    layout = memory.layout
    for (slot, first, _, base), ancestors in zip(spans.table.tolist(), spans.ancestors.tolist(), strict=True):
        after = {-1: memory.after(slot, base)[0]}
        for node, bits in enumerate(ancestors):
            after[node], trail.deltas[first + node] = step_torch(
                after[parent_of(node, bits)], tokens, first + node, layout
            )
    trail.keys.copy_(tokens.heads[: spans.rows, layout.key_heads : 2 * layout.key_heads])
    trail.decays.copy_(tokens.gates[: spans.rows, 1])


@triton.jit(do_not_specialize=["table_stride", "Ancestors", "Decays"])
def _verify(
    Heads: tl.tensor,
    Gates: tl.tensor,
    Out: tl.tensor,
    State: tl.tensor,
    Table: tl.tensor,
    table_stride: tl.tensor,
    SpanTable: tl.tensor,
    Ancestors: tl.tensor,
    Keys: tl.tensor,
    Deltas: tl.tensor,
    Decays: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    VALUES: tl.constexpr,
    NODES: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    GROUP: tl.constexpr = VALUE_HEADS // KEY_HEADS
    head, own, cells = own_slice(DIM, VALUES)
    slot, first, count, base = load_span(SpanTable, tl.program_id(1))
    nodes, dims = tl.arange(0, NODES), tl.arange(0, DIM)[None, :]
    live, rows = nodes < count, first + nodes
    sees = tl.load(Ancestors + rows, live, 0)[:, None] >> nodes.to(tl.int64)[None, :] & 1 != 0
    state = tl.load(state_after(State, Table + slot * table_stride, base, DIM) + cells, base > 0, 0.0)
    state = state.to(Heads.dtype.element_ty)
    await_inputs(EARLY)

    at_queries, at_keys, at_values = find_heads(Heads, first, nodes[:, None], head, KEY_HEADS, VALUE_HEADS, DIM)
    queries, keys = tl.load(at_queries + dims, live[:, None], 0.0), tl.load(at_keys + dims, live[:, None], 0.0)
    values = tl.load(at_values + own[None, :], live[:, None], 0.0)
    gates = Gates + rows * (2 * VALUE_HEADS) + head
    betas, decays = tl.load(gates, live, 0.0), tl.load(gates + VALUE_HEADS, live, 0.0)
    sums = tl.sum(tl.where(sees, decays[None, :], 0.0), 1)
    solving, reading = couple(queries, keys, betas, sums, sees)
    deltas, out = respond(state, queries, keys, values, tl.exp(sums), solving, reading)
    places = (rows[None, :] * VALUE_HEADS + head) * DIM + own[:, None]
    tl.store(Out + places, out, live[None, :])
    tl.store(Deltas + places, deltas, live[None, :])
    if tl.program_id(0) % (DIM // VALUES) == 0:
        tl.store(Decays + rows * VALUE_HEADS + head, decays, live)
        tl.store(
            Keys + (rows[:, None] * KEY_HEADS + head // GROUP) * DIM + dims, keys, live[:, None] & (head % GROUP == 0)
        )


@runtime.defined_by(verify_torch)
def verify(tokens: Tokens, memory: Memory, spans: Spans, trail: Trail) -> None:
    """The state is read early, so the kernel before must not write it."""
    layout, nodes = memory.layout, max(runtime.power_of_two(spans.longest), 16)
    values = min(layout.dim, 64) if nodes == 16 or reads_shared_memory(runtime.gpu()) else 16
    runtime.launch(
        _verify,
        (layout.value_heads * layout.dim // values, len(spans.table)),
        *(*tokens, *memory.arguments, spans.table, spans.ancestors, trail.keys, trail.deltas, trail.decays),
        **layout.constants,
        VALUES=values,
        NODES=nodes,
    )
