"""How kernels see the paged cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.limits import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)


class Heads(NamedTuple):
    """A cached token has, for each head, one row: `value_dim` values and then `key_dim` more."""

    number: int
    value_dim: int
    key_dim: int
    values_are_keys: bool = False
    """If so, a query is scored against the whole row; otherwise against its last `key_dim` alone."""

    @property
    def width(self) -> int:
        return self.value_dim + self.key_dim

    @property
    def query_dim(self) -> int:
        return self.width if self.values_are_keys else self.key_dim


class LayerCache(NamedTuple):
    """Head h of a slot's token i is `rows[table[slot, i // PAGE_TOKENS] + h * PAGE_TOKENS + i % PAGE_TOKENS]`."""

    rows: Tensor
    table: Tensor
    heads: Heads
    key_scale: float = 1.0
    value_scale: float = 1.0


class StateCache(NamedTuple):
    """A slot's recurrent state after n > 0 tokens starts at `rows[table[slot, (n - 1) // PAGE_TOKENS]]`.

    A chunk starts on a page boundary. Whatever advances a state writes it at its end, and also at the last page
    boundary that it crossed, which leaves a snapshot there.
    """

    rows: Tensor
    table: Tensor


def locate_torch(table: Tensor, slots: Tensor, indices: Tensor, heads: int) -> Tensor:
    """The rows of each token, [..., heads]."""
    first = table[slots, indices // PAGE_TOKENS] + indices % PAGE_TOKENS
    return first[..., None].long() + torch.arange(heads, device=table.device) * PAGE_TOKENS


@triton.jit
def locate(pages: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The row of a token's first head, given its slot's line of the table."""
    index = tl.cast(index, tl.int32)
    return tl.load(pages + index // PAGE).to(tl.int64) + index % PAGE
