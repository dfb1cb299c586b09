"""The expert that every row goes to, weighted by a gate of its own."""

import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, sum_parts


def weigh_shared_torch(parts: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    """The sum of `parts` times `sigmoid(x · gate)`, as a single part."""
    return (parts.float().sum(0) * (x.float() @ gate).sigmoid()[:, None]).to(x.dtype)[None]


@triton.jit
def _weigh_shared(
    Parts: tl.tensor,
    X: tl.tensor,
    Gate: tl.tensor,
    Out: tl.tensor,
    HIDDEN: tl.constexpr,
    PARTS: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    columns = tl.arange(0, triton.next_power_of_2(HIDDEN))
    live, row = columns < HIDDEN, tl.program_id(0).to(tl.int64) * HIDDEN + columns
    gate = tl.load(Gate + columns, live, 0.0)
    await_inputs(EARLY)
    total = sum_parts(Parts + row, live, tl.num_programs(0).to(tl.int64) * HIDDEN, PARTS)
    tl.store(Out + row, total * tl.sigmoid(tl.sum(tl.load(X + row, live, 0.0).to(tl.float32) * gate)), live)


@runtime.defined_by(weigh_shared_torch)
def weigh_shared(parts: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    out = x.new_empty(1, *x.shape)
    runtime.launch(_weigh_shared, (len(x),), parts, x, gate, out, HIDDEN=x.shape[1], PARTS=len(parts), num_warps=8)
    return out
