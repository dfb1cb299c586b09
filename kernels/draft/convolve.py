"""DFlash2's convolution down the rows of a block, whose kernel is a fixed part plus one predicted for each row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs, sum_parts

BLOCK = 512


def convolve_torch(parts: Tensor, predicted: Tensor, fixed: Tensor, side: int, block: int) -> Tensor:
    """`fixed` is [2, taps, hidden], and `predicted` the parts of [rows, 2 * taps * groups]; `side` picks a half."""
    _, taps, hidden = fixed.shape
    x = parts.float().sum(0).view(-1, block, hidden)
    by_group = predicted.float().sum(0).view(len(x), block, 2, taps, -1)[:, :, side]
    kernels = fixed[side] + by_group.repeat_interleave(hidden // by_group.shape[-1], dim=-1)
    out = torch.zeros_like(x)
    for tap in range(min(taps, block)):
        out[:, tap:] += kernels[:, tap:, tap] * x[:, : block - tap]
    return out.flatten(0, 1).to(fixed.dtype)


@triton.jit
def _convolve(
    Parts: tl.tensor,
    Predicted: tl.tensor,
    Fixed: tl.tensor,
    Out: tl.tensor,
    HIDDEN: tl.constexpr,
    GROUPS: tl.constexpr,
    TAPS: tl.constexpr,
    SIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PARTS: tl.constexpr,
    PREDICTED_PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    EARLY: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = 2 * TAPS * GROUPS
    row, rows = tl.program_id(0), tl.num_programs(0)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    await_inputs(EARLY)
    total = tl.zeros((BLOCK,), tl.float32)
    for tap in tl.static_range(TAPS):
        live = (columns < HIDDEN) & (row % ROWS >= tap)
        groups = Predicted + row * WIDTH + (SIDE * TAPS + tap) * GROUPS + columns // (HIDDEN // GROUPS)
        kernel = sum_parts(groups, live, rows * WIDTH, PREDICTED_PARTS)
        kernel += tl.load(Fixed + (SIDE * TAPS + tap) * HIDDEN + columns, live, 0.0).to(tl.float32)
        total += kernel * sum_parts(Parts + (row - tap) * HIDDEN + columns, live, rows * HIDDEN, PARTS)
    tl.store(Out + row * HIDDEN + columns, total, columns < HIDDEN)


@runtime.defined_by(convolve_torch)
def convolve(parts: Tensor, predicted: Tensor, fixed: Tensor, side: int, block: int) -> Tensor:
    _, taps, hidden = fixed.shape
    out = fixed.new_empty(parts.shape[1:])
    runtime.launch(
        _convolve,
        (len(out), runtime.ceil_div(hidden, BLOCK)),
        *(parts, predicted, fixed, out),
        HIDDEN=hidden,
        GROUPS=predicted.shape[2] // (2 * taps),
        TAPS=taps,
        SIDE=side,
        ROWS=block,
        PARTS=len(parts),
        PREDICTED_PARTS=len(predicted),
        BLOCK=BLOCK,
    )
    return out
