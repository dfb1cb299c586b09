"""Each head's output, normed and then gated."""

import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, gate, sum_parts
from paceline.kernels.norm import rms


def norm_and_gate_torch(heads: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    """From [rows, heads, dim] to [rows, heads * dim]. `gates` is some columns of a product's parts."""
    return ((rms(heads, eps) * weight).flatten(1) * F.silu(gates.float().sum(0))).to(heads.dtype)


@triton.jit
def _norm_and_gate(
    Heads: tl.tensor,
    Gates: tl.tensor,
    Weight: tl.tensor,
    Out: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    EPS: tl.constexpr,
    TOGETHER: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER))[:, None]
    dims = tl.arange(0, DIM)[None, :]
    live, columns = heads < HEADS, heads * DIM + dims
    weight = tl.load(Weight + dims).to(tl.float32)
    # The gates are older than the kernel before this one.
    gates = sum_parts(Gates + row * GATE_STRIDE + columns, live, tl.num_programs(0).to(tl.int64) * GATE_STRIDE, PARTS)
    await_inputs(EARLY)
    x = tl.load(Heads + row * (HEADS * DIM) + columns, live, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + EPS)[:, None] * weight
    tl.store(Out + row * (HEADS * DIM) + columns, gate(gates, x, "silu"), live)


@runtime.defined_by(norm_and_gate_torch)
def norm_and_gate(heads: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
    rows, count, dim = heads.shape
    out, together = heads.new_empty(rows, count * dim), 2048 // dim
    runtime.launch(
        _norm_and_gate,
        (rows, runtime.ceil_div(count, together)),
        *(heads, gates, weight, out),
        HEADS=count,
        DIM=dim,
        GATE_STRIDE=gates.stride(1),
        PARTS=len(gates),
        EPS=eps,
        TOGETHER=together,
    )
    return out
