"""Gated DeltaNet's state, and what its kernels hand one another.

For each token, a value head does `S *= exp(decay); delta = beta * (v - S k); S += delta ⊗ k; out = S q`.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.attention.cache import PAGE, StateCache
from paceline.kernels.limits import PAGE_TOKENS

REMEMBERED_INPUTS = 3
"""The convolution sees a token and this many before it."""
REMEMBERED = tl.constexpr(REMEMBERED_INPUTS)


class Layout(NamedTuple):
    """A state is float32 rows of `dim`: each value head's S as [value, key], then the last inputs, newest first."""

    key_heads: int
    value_heads: int
    dim: int

    @property
    def heads(self) -> int:
        """The convolution's channels are the query heads, then the key heads, then the value heads."""
        return 2 * self.key_heads + self.value_heads

    @property
    def state_rows(self) -> int:
        return self.value_heads * self.dim + REMEMBERED_INPUTS * self.heads

    @property
    def constants(self) -> dict[str, int]:
        return {"KEY_HEADS": self.key_heads, "VALUE_HEADS": self.value_heads, "DIM": self.dim}


class Memory(NamedTuple):
    cache: StateCache
    layout: Layout

    @property
    def arguments(self) -> tuple[Tensor, Tensor, int]:
        return self.cache.rows, self.cache.table, self.cache.table.stride(0)

    def after(self, slot: int, tokens: int, layer: int = 0) -> tuple[Tensor, Tensor]:
        """Views of the matrices and last inputs, `layer` layers after this one. An empty or padding state is zeros."""
        layout = self.layout
        if slot and tokens:
            first = int(self.cache.table[slot, (tokens - 1) // PAGE_TOKENS]) + layer * layout.state_rows
            rows = self.cache.rows[first : first + layout.state_rows]
        else:
            rows = self.cache.rows.new_zeros(layout.state_rows, layout.dim)
        split = layout.value_heads * layout.dim
        return rows[:split].view(-1, layout.dim, layout.dim), rows[split:].view(REMEMBERED_INPUTS, -1, layout.dim)


class Tokens(NamedTuple):
    """What the recurrence reads and writes, for each row of a step."""

    heads: Tensor
    """[rows, heads, dim], convolved; queries and keys are normalized."""
    gates: Tensor
    """[rows, 2, value heads] float32: beta, and the logarithm of the decay."""
    out: Tensor
    """[rows, value heads, dim]."""

    @classmethod
    def empty(cls, layout: Layout, like: Tensor) -> "Tokens":
        return cls(
            like.new_empty(len(like), layout.heads, layout.dim),
            like.new_empty(len(like), 2, layout.value_heads, dtype=torch.float32),
            like.new_empty(len(like), layout.value_heads, layout.dim),
        )


class Trail(NamedTuple):
    """What each node of a round would do to the state, kept until the verdict: [layers, rows, ...] or one layer's."""

    inputs: Tensor
    keys: Tensor
    deltas: Tensor
    decays: Tensor

    @classmethod
    def empty(cls, layout: Layout, layers: int, rows: int, like: Tensor) -> "Trail":
        return cls(
            like.new_empty(layers, rows, layout.heads, layout.dim),
            like.new_empty(layers, rows, layout.key_heads, layout.dim),
            like.new_empty(layers, rows, layout.value_heads, layout.dim, dtype=torch.float32),
            like.new_empty(layers, rows, layout.value_heads, dtype=torch.float32),
        )

    def layer(self, index: int) -> "Trail":
        return Trail(*(tensor[index] for tensor in self))


def is_kept(tokens: int, end: int) -> bool:
    """Whether advancing as far as `end` writes the state after `tokens`."""
    return tokens in (end, end // PAGE_TOKENS * PAGE_TOKENS)


def parent_of(node: int, ancestors: int) -> int:
    return (ancestors & (1 << node) - 1).bit_length() - 1


def update_torch(matrices: Tensor, keys: Tensor, deltas: Tensor, decays: Tensor) -> Tensor:
    keys = keys.float().repeat_interleave(len(matrices) // len(keys), 0)
    return torch.addcmul(matrices * decays.exp()[:, None, None], deltas[:, :, None], keys[:, None])


def step_torch(matrices: Tensor, tokens: Tokens, row: int, layout: Layout) -> tuple[Tensor, Tensor]:
    """Writes one row's output, and returns the new matrices and the deltas."""
    queries, keys, values = tokens.heads[row].float().tensor_split([layout.key_heads, 2 * layout.key_heads])
    betas, decays = tokens.gates[row]

    def recall(matrices: Tensor, cues: Tensor) -> Tensor:
        return (matrices.view(len(cues), -1, layout.dim) @ cues[:, :, None]).view_as(values)

    deltas = betas[:, None] * (values - decays.exp()[:, None] * recall(matrices, keys))
    matrices = update_torch(matrices, keys, deltas, decays)
    tokens.out[row] = recall(matrices, queries)
    return matrices, deltas


@triton.jit
def state_after(State: tl.tensor, pages: tl.tensor, tokens: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Where a state starts, given its slot's line of the table. With no tokens there is nothing to read there."""
    return State + tl.load(pages + tl.maximum(tokens - 1, 0) // PAGE).to(tl.int64) * DIM


@triton.jit
def own_slice(DIM: tl.constexpr, VALUES: tl.constexpr) -> tl.tuple:
    """The rows of S evolve independently, so a program takes `VALUES` of them: its head, those, and their places."""
    head, first = tl.program_id(0) // (DIM // VALUES), tl.program_id(0) % (DIM // VALUES) * VALUES
    values = first + tl.arange(0, VALUES)
    return head, values, (head * DIM + values[:, None]) * DIM + tl.arange(0, DIM)[None, :]


@triton.jit
def load_row(pointers: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """One row, repeated. Loaded alone it would be spread over all threads, and drag its tile through shared memory."""
    return tl.load(tl.broadcast_to(pointers, (ROWS, pointers.shape[1]))).to(tl.float32)


@triton.jit
def find_heads(
    Heads: tl.tensor,
    row: tl.tensor,
    below: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> tl.tuple:
    """Where a value head's queries, keys and values start in `Tokens.heads`, `below` rows from `row`."""
    STRIDE: tl.constexpr = (2 * KEY_HEADS + VALUE_HEADS) * DIM
    first = Heads + row.to(tl.int64) * STRIDE + below * STRIDE
    queries = first + head // (VALUE_HEADS // KEY_HEADS) * DIM
    return queries, queries + KEY_HEADS * DIM, first + (2 * KEY_HEADS + head) * DIM
