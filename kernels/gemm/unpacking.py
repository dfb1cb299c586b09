"""Undoes `packing.py` in torch, so that products can be checked without trusting the kernels' decoding."""

import torch
from torch import Tensor

from paceline.kernels.gemm.matrix import E2M1
from paceline.kernels.gemm.packing import LEAST_SCALE, NVFP4_DECODED, PLANES, TILE_ROWS, Weight
from paceline.kernels.runtime import ceil_div

SLICE = 1 << 24
"""About this many weights are decoded at once, to bound the memory that takes."""


def unpack_torch(weight: Weight, dtype: torch.dtype) -> Weight:
    if weight.kind == "plain":
        return weight
    plain = weight.words.new_empty(weight.outputs, weight.inputs, dtype=dtype)
    together = ceil_div(SLICE, weight.inputs * TILE_ROWS) * TILE_ROWS
    for first in range(0, weight.outputs, together):
        rows = slice(first, min(first + together, weight.outputs))
        values = _values(weight, rows).flatten(1)
        plain[rows] = values if weight.row_scales is None else values * weight.row_scales[rows, None]
    return Weight("plain", weight.outputs, weight.inputs, weight.width, plain)


def _values(weight: Weight, rows: slice) -> Tensor:
    """[rows, steps, planes, width], without the row scales."""
    planes, count = PLANES[weight.kind], rows.stop - rows.start

    def untiled(tiles: Tensor) -> Tensor:
        return tiles[rows.start // TILE_ROWS : ceil_div(rows.stop, TILE_ROWS)].transpose(1, 2).flatten(0, 1)[:count]

    def spread(tiles: Tensor) -> Tensor:
        groups = torch.unflatten(untiled(tiles).float(), 2, (-1, planes)).transpose(2, 3)
        return groups.repeat_interleave(weight.width // weight.groups, dim=3)

    if weight.kind == "fp8":
        values = weight.words[rows].view(torch.float8_e4m3fn).float().view(count, -1, weight.width, 2).transpose(2, 3)
    elif weight.kind == "nvfp4":
        assert weight.group_scales is not None
        scales = ((spread(weight.group_scales).int() << 20) + (127 << 23)).view(torch.float32)
        return _nvfp4_values(untiled(weight.words).int()) * scales * (LEAST_SCALE * NVFP4_DECODED)
    else:
        bits, words = 16 // planes, untiled(weight.words)
        values = torch.stack([words >> plane * bits & 2**bits - 1 for plane in range(planes)], dim=2).float()
        values -= 2 ** (bits - 1) if weight.zeros is None else spread(weight.zeros)
    return values if weight.group_scales is None else values * spread(weight.group_scales)


def _nvfp4_values(words: Tensor) -> Tensor:
    """Looks each word up in a table of all 65,536."""
    every = torch.arange(1 << 16, device=words.device)
    places = (15, 8, 7, 6), (12, 5, 4, 3), (9, 2, 1, 0), (14, 11, 10, 13)  # each plane's code, from its sign down
    codes = [sum((every >> bit & 1) * worth for bit, worth in zip(bits, (8, 4, 2, 1), strict=True)) for bits in places]
    table = torch.tensor(E2M1 + tuple(-value for value in E2M1), device=words.device)
    return torch.stack([table[plane][words & 0xFFFF] for plane in codes], dim=2)
