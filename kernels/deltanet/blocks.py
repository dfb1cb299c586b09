"""The recurrence over a block of tokens at once, as products. A block is part of a chunk, or a round's tree.

With G the sum of decays down to a token, and j ranging over the tokens above i,

    delta_i = beta_i (v_i - exp(G_i) S k_i - Σ exp(G_i - G_j) (k_i · k_j) delta_j)
    out_i = exp(G_i) S q_i + Σ exp(G_i - G_j) (q_i · k_j) delta_j, here with j = i too.

Every product accumulates in float32. Operands have the activations' type, except inside the inverse.
"""

import triton
import triton.language as tl

from paceline.kernels.batch import load_span
from paceline.kernels.runtime import Gpu


def reads_shared_memory(gpu: Gpu) -> bool:
    """Whether the tensor cores take operands from there. If not, a warp has registers for less work."""
    return gpu.at_least(90) and not gpu.at_least(120)


@triton.jit
def first_block(span: tl.tensor, row: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Numbers the blocks of all chunks without a running sum, by leaving at most one unused after each chunk."""
    return row // BLOCK + span


def count_blocks(spans: int, rows: int, block: int) -> int:
    return -(-rows // block) + spans - 1


@triton.jit
def find_block(
    SpanTable: tl.tensor, spans: tl.tensor, first_row: tl.tensor, block: tl.tensor, BLOCK: tl.constexpr
) -> tl.tuple:
    """A block's chunk, and its offset there, which is past the end for an unused block."""
    found, offset = 0, block * BLOCK
    for span in range(1, spans):
        _, first, count, _ = load_span(SpanTable, span)
        since = block - first_block(span, first - first_row, BLOCK)
        inside = (count > 0) & (since >= 0)
        found, offset = tl.where(inside, span, found), tl.where(inside, since * BLOCK, offset)
    return found, offset


@triton.jit
def _invert(lower: tl.tensor, OPERAND: tl.constexpr) -> tl.tensor:
    """The inverse of I + `lower`, doubling the size of the inverted diagonal blocks each time.

    Unlike a power series, this never holds large entries, even when all keys are alike.
    """
    places = tl.arange(0, lower.shape[0])
    apart = places[:, None] ^ places[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    negated = (-lower).to(OPERAND)
    for level in tl.static_range(1, 6):
        if 1 << level < lower.shape[0]:
            known = inverse.to(OPERAND)
            inverse = tl.dot(tl.dot(known, tl.where(apart >> level == 1, negated, 0.0)).to(OPERAND), known, inverse)
    return inverse


@triton.jit
def couple(queries: tl.tensor, keys: tl.tensor, betas: tl.tensor, sums: tl.tensor, sees: tl.tensor) -> tl.tuple:
    """The two matrices that do not depend on the state: from errors to deltas, and from deltas to outputs."""
    places = tl.arange(0, keys.shape[0])
    fading = tl.exp(tl.where(sees, sums[:, None] - sums[None, :], -float("inf")))
    reading = (tl.dot(queries, tl.trans(keys)) * fading).to(keys.dtype)
    overlaps = tl.where(places[:, None] > places[None, :], tl.dot(keys, tl.trans(keys)) * fading * betas[:, None], 0.0)
    # Entries are at most about 1, so float16's three more bits come free.
    inverse = _invert(overlaps, tl.float32 if keys.dtype == tl.float32 else tl.float16)
    return (inverse * betas[None, :]).to(keys.dtype), reading


@triton.jit
def respond(
    state: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    kept: tl.tensor,
    solving: tl.tensor,
    reading: tl.tensor,
) -> tl.tuple:
    """Deltas and outputs, [values, tokens]: that way round, each product's result is the next one's left operand.

    `kept` is exp(G), the share of the state that is left at each token.
    """
    rounded = state.to(keys.dtype)
    recalled = (tl.dot(rounded, tl.trans(keys)) * -kept[None, :]).to(keys.dtype)
    deltas = tl.dot(recalled, tl.trans(solving), tl.dot(tl.trans(values), tl.trans(solving)))
    out = tl.dot(rounded, tl.trans(queries)) * kept[None, :]
    return deltas, tl.dot(deltas.to(keys.dtype), tl.trans(reading), out)
