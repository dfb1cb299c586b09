"""The streaming GEMM's tiles, as a function of the shape and the GPU."""

from functools import cache
from typing import NamedTuple

from paceline.kernels.gemm.matrix import Kind
from paceline.kernels.gemm.packing import PLANES
from paceline.kernels.runtime import Gpu, ceil_div, power_of_two


class Tiles(NamedTuple):
    rows: int
    outputs: int
    parts: int
    """Programs that share one tile's inputs, each leaving a partial sum."""
    warps: int
    stages: int
    prefetch: int
    """Steps of weights requested before the kernel's inputs are ready."""


def row_tile(gpu: Gpu, rows: int) -> int:
    return min(max(power_of_two(rows), 8 if gpu.capability == 90 else 16), 128 if gpu.shared_bytes > 200_000 else 64)


@cache
def choose(gpu: Gpu, kind: Kind, outputs: int, steps: int, width: int, rows: int, may_split: bool) -> Tiles:
    """`rows` is the row tile; `outputs` counts those of every expert at work."""
    tile = 128 if rows >= 32 and outputs >= 4096 else 64
    programs = ceil_div(outputs, tile)
    wanted = gpu.processors * (3 if tile == 64 else 2 if rows <= 64 else 1)
    parts = max(1, min(wanted // programs, steps // 2, 8)) if may_split else 1
    stage_bytes = 2 * width * (tile + rows * PLANES[kind])
    stages = max(2, min(4 if kind != "fp8" else 6, gpu.shared_bytes // stage_bytes // (1 if rows > 32 else 2)))
    ahead = min(steps // parts, (8 << 20) // (programs * parts * tile * width * 2))
    return Tiles(rows, tile, parts, tile // 16, stages, ahead)
