"""Gumbel noise as a pure function of (seed, position, token), so that no draw depends on how it was batched."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline.kernels.sampling.settings import SEED_HIGH, SEED_LOW, Settings, whole

WORD = 0xFFFFFFFF


def _mix_torch(x: Tensor) -> Tensor:
    """MurmurHash3's finalizer, on 32-bit words held in int64."""
    x = (x ^ x >> 16) * 0x85EBCA6B & WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & WORD
    return x ^ x >> 16


def gumbel_torch(settings: Settings, position: Tensor, tokens: Tensor) -> Tensor:
    """A hash of zero is the largest noise there is, so the two keys must not cancel for any plain seed and token."""
    first = _mix_torch(_mix_torch(position.long() ^ 0x3C6EF372) ^ settings.seed_low)
    second = _mix_torch(_mix_torch(first ^ 0x510E527F) ^ settings.seed_high)
    bits = _mix_torch(_mix_torch(tokens.long() ^ first) ^ second)
    tail = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-tail))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x85EBCA6B
    x = (x ^ x >> 13) * 0xC2B2AE35
    return x ^ x >> 16


@triton.jit
def gumbel(line: tl.tensor, position: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    first = _mix(_mix(position.to(tl.uint32) ^ 0x3C6EF372) ^ whole(line, SEED_LOW).to(tl.uint32))
    second = _mix(_mix(first ^ 0x510E527F) ^ whole(line, SEED_HIGH).to(tl.uint32))
    bits = _mix(_mix(tokens.to(tl.uint32) ^ first) ^ second)
    # Large noise comes from a small `tail`, where floats are dense: rare tokens get their true chance.
    tail = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = tail * (1 + tail * (0.5 + tail * (1 / 3 + tail * 0.25)))
    return -tl.log(tl.where(tail < 0.03, series, -tl.log(1 - tail)))
