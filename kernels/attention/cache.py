"""How kernels see the paged cache."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.gemm.decode import from_e4m3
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


@triton.jit
def load_cached(pointers: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """A GPU without the FP8 type sees an FP8 cache as bytes."""
    x = tl.load(pointers)
    if x.dtype == tl.uint8:
        x = tl.where(x & 0x7F == 0x7F, float("nan"), from_e4m3(x))
    return x.to(DTYPE)


@triton.jit
def store_cached(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        size = tl.minimum(tl.abs(x), 448.0)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)  # ties go to the even code
        subnormal = (size + 16384.0).to(tl.int32, bitcast=True) & 15  # the sum's last bit is worth 2**-9
        whole = x.to(tl.int32, bitcast=True)
        code = tl.where(whole & 0x7FFFFFFF > 0x7F800000, 0x7F, tl.where(size < 0.015625, subnormal, normal))
        x = code | whole >> 24 & 0x80
    tl.store(pointers, x, mask)
