"""The streaming GEMM's tiles, as a function of the shape and the GPU."""

from functools import cache
from typing import NamedTuple

from paceline.kernels.gemm.matrix import Kind
from paceline.kernels.gemm.packing import PLANES
from paceline.kernels.runtime import Gpu, ceil_div, power_of_two


class Problem(NamedTuple):
    kind: Kind
    outputs: int
    steps: int
    width: int
    rows: int
    """The row tile."""
    may_split: bool
    routed: bool


class Tiles(NamedTuple):
    outputs: int
    parts: int
    """Programs that share one tile's inputs, each leaving a partial sum."""
    warps: int
    stages: int
    prefetch: int
    """Steps of weights requested before the kernel's inputs are ready."""
    hasty: bool = False
    """Whether the next kernel may be launched at this one's start, not near its end."""
    stagger: bool = False


def row_tile(gpu: Gpu, rows: int) -> int:
    return min(max(power_of_two(rows), 8 if gpu.capability == 90 else 16), 128 if gpu.shared_bytes > 200_000 else 64)


@cache
def choose(gpu: Gpu, problem: Problem) -> Tiles:
    kind, outputs, steps, width, rows, may_split, routed = problem
    tile = 128 if (rows >= 64 and (outputs >= 4096 or routed)) or outputs > 64 * 4 * gpu.processors else 64
    programs = ceil_div(outputs, tile)
    wanted = gpu.processors * (4 if tile == 64 else 2 if rows <= 64 else 1)
    most = min(wanted // programs, steps // 2, 12) if may_split else 1
    parts = max(count for count in range(1, max(most, 1) + 1) if steps % count == 0)
    stage_bytes = 2 * width * (tile + rows * PLANES[kind])
    stages = max(2, min(4 if kind != "fp8" else 6, gpu.shared_bytes // stage_bytes // (1 if rows > 32 else 2)))
    ahead = 0 if routed else min(steps // parts, (8 << 20) // (programs * parts * tile * width * 2))
    stages = 3 if tile == 128 and rows <= 16 else stages
    return Tiles(tile, parts, 4 if rows <= 32 else tile // 16, stages, 0 * ahead, may_split)
