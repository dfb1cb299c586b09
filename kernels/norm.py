"""Everything between one block's last GEMM and the next block's first, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, sum_parts


class Term(NamedTuple):
    """`norm(sum of parts) * weight`, or the bare sum."""

    parts: Tensor
    weight: Tensor | None = None


class Branch(NamedTuple):
    """What a block adds to the residual stream: the sum of one or two terms, normed if there is a `weight`."""

    first: Term
    second: Term | None = None
    weight: Tensor | None = None


class Norm(NamedTuple):
    weights: Tensor
    """[hidden], or [n, hidden] for n results."""
    eps: float
    dtype: torch.dtype


def rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_norm_torch(residual: Tensor | None, branch: Branch, norm: Norm, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    """The new residual, `(residual + branch) * scale`, and its norm."""

    def normed(x: Tensor, weight: Tensor | None) -> Tensor:
        return x if weight is None else rms(x, norm.eps) * weight

    x = normed(branch.first.parts.float().sum(0), branch.first.weight)
    if branch.second:
        x = x + normed(branch.second.parts.float().sum(0), branch.second.weight)
    x = normed(x, branch.weight)
    x = ((x if residual is None else x + residual) * scale).to(norm.dtype)
    return x, normed(x, norm.weights.unsqueeze(-2)).to(norm.dtype)


@triton.jit
def _load_if_given(Values: tl.tensor, places: tl.tensor, live: tl.tensor) -> tl.tensor:
    if Values is None:
        return 0.0
    else:
        return tl.load(Values + places, live, 0.0)


@triton.jit
def _normalize(x: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + EPS)


@triton.jit
def _add_norm(
    Residual: tl.tensor,
    First: tl.tensor,
    FirstWeight: tl.tensor,
    Second: tl.tensor,
    SecondWeight: tl.tensor,
    BranchWeight: tl.tensor,
    Weights: tl.tensor,
    NewResidual: tl.tensor,
    Out: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    FIRST_PARTS: tl.constexpr,
    SECOND_PARTS: tl.constexpr,
    OUTS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    live = columns < HIDDEN
    row = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    plane = tl.num_programs(0).to(tl.int64) * HIDDEN
    first_weight, second_weight = (
        _load_if_given(FirstWeight, columns, live),
        _load_if_given(SecondWeight, columns, live),
    )
    branch_weight = _load_if_given(BranchWeight, columns, live)
    weights: tl.tuple = ()
    for out in tl.static_range(OUTS):
        weights += (tl.load(Weights + out * HIDDEN + columns, live),)
    await_inputs(EARLY)

    residual = _load_if_given(Residual, row, live)
    x = sum_parts(First + row, live, plane, FIRST_PARTS)
    if Second is not None:
        y = sum_parts(Second + row, live, plane, SECOND_PARTS)
    if FirstWeight is not None:
        x = _normalize(x, HIDDEN, EPS) * first_weight
    if Second is not None:
        x += y if SecondWeight is None else _normalize(y, HIDDEN, EPS) * second_weight
    if BranchWeight is not None:
        x = _normalize(x, HIDDEN, EPS) * branch_weight
    if Residual is not None:
        x += residual
    x = (x * scale).to(NewResidual.dtype.element_ty)
    tl.store(NewResidual + row, x, live)
    x = _normalize(x.to(tl.float32), HIDDEN, EPS)
    for out in tl.static_range(OUTS):
        tl.store(Out + out * plane + row, x * weights[out], live)


@runtime.defined_by(add_norm_torch)
def add_norm(residual: Tensor | None, branch: Branch, norm: Norm, scale: float = 1.0) -> tuple[Tensor, Tensor]:
    parts, rows, hidden = branch.first.parts.shape
    new_residual = norm.weights.new_empty(rows, hidden, dtype=norm.dtype)
    out = new_residual.new_empty(*norm.weights.shape[:-1], rows, hidden)
    block = runtime.power_of_two(hidden)
    runtime.launch(
        _add_norm,
        (rows,),
        *(residual, *branch.first, *(branch.second or (None, None)), branch.weight, norm.weights),
        *(new_residual, out, scale),
        HIDDEN=hidden,
        FIRST_PARTS=parts,
        SECOND_PARTS=len(branch.second.parts) if branch.second else 0,
        OUTS=norm.weights.numel() // hidden,
        EPS=norm.eps,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16 if rows <= 256 else max(block // 1024, 4)),
    )
    return new_residual, out
