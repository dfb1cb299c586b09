"""One product times an activation of another."""

from typing import Literal

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, gate, sum_parts

Gate = Literal["gelu", "silu", "sigmoid"]


def activate_torch(x: Tensor, kind: Gate) -> Tensor:
    return F.gelu(x, approximate="tanh") if kind == "gelu" else F.silu(x) if kind == "silu" else torch.sigmoid(x)


def gated_torch(values: Tensor, gates: Tensor, kind: Gate) -> Tensor:
    """`gates` is a product's parts, or some of their columns."""
    return (activate_torch(gates.float().sum(0), kind) * values).to(values.dtype)


@triton.jit
def _gated(
    Values: tl.tensor,
    Gates: tl.tensor,
    Out: tl.tensor,
    COLUMNS: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    KIND: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = columns < COLUMNS
    await_inputs(EARLY)
    gates = sum_parts(Gates + row * GATE_STRIDE + columns, live, tl.num_programs(0).to(tl.int64) * GATE_STRIDE, PARTS)
    values = tl.load(Values + row * COLUMNS + columns, live).to(tl.float32)
    tl.store(Out + row * COLUMNS + columns, gate(gates, values, KIND), live)


@runtime.defined_by(gated_torch)
def gated(values: Tensor, gates: Tensor, kind: Gate) -> Tensor:
    rows, columns = values.shape
    out = torch.empty_like(values)
    runtime.launch(
        _gated,
        (rows, runtime.ceil_div(columns, 1024)),
        *(values, gates, out),
        COLUMNS=columns,
        GATE_STRIDE=gates.stride(1),
        PARTS=len(gates),
        KIND=kind,
        BLOCK=1024,
    )
    return out
