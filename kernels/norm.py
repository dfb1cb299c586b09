"""Everything between one block's last GEMM and the next block's first, in one kernel."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, sum_parts


class Branch(NamedTuple):
    """What a block adds to the residual stream: `norm(sum of parts) * weight`, or the bare sum."""

    parts: Tensor
    weight: Tensor | None = None


def rms(x: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def add_norm_torch(
    residual: Tensor | None, branch: Branch, weights: Tensor, eps: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    """The new residual, `(residual + branch) * scale`, and its norm times each of `weights` [n, hidden]."""
    x = branch.parts.float().sum(0)
    if branch.weight is not None:
        x = rms(x, eps) * branch.weight
    if residual is not None:
        x = x + residual
    x = (x * scale).to(weights.dtype)
    return x, (rms(x, eps) * weights[:, None]).to(weights.dtype)


@triton.jit
def normalize(x: tl.tensor, SIZE: tl.constexpr, EPS: tl.constexpr) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + EPS)


@triton.jit
def _add_norm(
    Residual: tl.tensor,
    Parts: tl.tensor,
    BranchWeight: tl.tensor,
    Weights: tl.tensor,
    NewResidual: tl.tensor,
    Out: tl.tensor,
    scale: tl.tensor,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    OUTS: tl.constexpr,
    EPS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, BLOCK)
    live = columns < HIDDEN
    row = tl.program_id(0).to(tl.int64) * HIDDEN + columns
    plane = tl.num_programs(0).to(tl.int64) * HIDDEN
    weight = tl.load(Weights + columns, live)
    if BranchWeight is not None:
        branch_weight = tl.load(BranchWeight + columns, live, 0.0)
    await_inputs(EARLY)

    if Residual is not None:
        residual = tl.load(Residual + row, live, 0.0)
    x = sum_parts(Parts + row, live, plane, PARTS)
    if BranchWeight is not None:
        x = normalize(x, HIDDEN, EPS) * branch_weight.to(tl.float32)
    if Residual is not None:
        x += residual.to(tl.float32)
    x = (x * scale).to(NewResidual.dtype.element_ty)
    tl.store(NewResidual + row, x, live)
    x = normalize(x.to(tl.float32), HIDDEN, EPS)
    tl.store(Out + row, x * weight.to(tl.float32), live)
    for out in tl.static_range(1, OUTS):
        tl.store(Out + out * plane + row, x * tl.load(Weights + out * HIDDEN + columns, live).to(tl.float32), live)


@runtime.defined_by(add_norm_torch)
def add_norm(
    residual: Tensor | None, branch: Branch, weights: Tensor, eps: float, scale: float = 1.0
) -> tuple[Tensor, Tensor]:
    parts, rows, hidden = branch.parts.shape
    new_residual = weights.new_empty(rows, hidden)
    out = weights.new_empty(len(weights), rows, hidden)
    block = runtime.power_of_two(hidden)
    runtime.launch(
        _add_norm,
        (rows,),
        *(residual, branch.parts, branch.weight, weights, new_residual, out, scale),
        HIDDEN=hidden,
        PARTS=parts,
        OUTS=len(weights),
        EPS=eps,
        BLOCK=block,
        num_warps=min(max(block // 512, 1), 16),
    )
    return new_residual, out
