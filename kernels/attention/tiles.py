"""Attention's tiles, as a function of the shape and the GPU."""

from functools import cache
from typing import NamedTuple

from paceline.kernels.attention.cache import Heads
from paceline.kernels.runtime import Gpu, power_of_two


class Problem(NamedTuple):
    heads: Heads
    rows: int
    """The (token, query head) pairs of one round that share a key head; 0 for prompt chunks."""
    windowed: bool


class Tiles(NamedTuple):
    rows: int
    keys: int
    halves: bool
    """Two programs share a tile's outputs, because all of them would not fit in registers."""
    warps: int
    stages: int
    programs: int
    """Keys are split until there are about this many programs."""
    copy_engine: bool = False


@cache
def choose(gpu: Gpu, problem: Problem) -> Tiles:
    heads, rows = problem.heads, problem.rows or 128
    roomy = gpu.shared_bytes > 200_000
    widest = 128 if roomy and heads.value_dim <= 256 else 64 if roomy or heads.value_dim <= 256 else 16
    tile = min(max(power_of_two(rows), 16), widest)
    keys, stages = 64, 3
    while 2 * (tile * heads.query_dim + (stages - 1) * keys * heads.width) > gpu.shared_bytes * 0.9:
        keys, stages = (keys // 2, stages) if keys > 16 else (keys, stages - 1)
    if tile <= 32 and roomy:
        keys, stages = 32, 5
    return Tiles(tile, keys, heads.value_dim > 256 and tile > 32, 8 if tile == 128 else 4, stages, gpu.processors)
