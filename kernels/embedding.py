import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels import runtime
from paceline.kernels.device import await_inputs


def embed_torch(table: Tensor, ids: Tensor) -> Tensor:
    return table[ids]


@triton.jit
def _embed(
    Table: tl.tensor, Ids: tl.tensor, Out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EARLY: tl.constexpr
) -> None:
    await_inputs(EARLY)
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(Table + tl.load(Ids + row).to(tl.int64) * WIDTH + columns, columns < WIDTH)
    tl.store(Out + row * WIDTH + columns, values, columns < WIDTH)


@runtime.defined_by(embed_torch)
def embed(table: Tensor, ids: Tensor) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(len(ids), width)
    runtime.launch(_embed, (len(ids), runtime.ceil_div(width, 2048)), table, ids, out, WIDTH=width, BLOCK=2048)
    return out
