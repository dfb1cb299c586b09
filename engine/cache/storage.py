"""The cache's memory and page tables. Layers claim their place first; the memory is sized and bound later."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from paceline.engine.cache.pages import Group, slab_bytes
from paceline.kernels.attention.cache import Heads, LayerCache
from paceline.kernels.attention.compact import compact
from paceline.kernels.limits import PAGE_TOKENS


class CacheSpec(NamedTuple):
    heads: Heads
    window: int | None


@dataclass
class Claim:
    """One layer's part of every page of its group."""

    scales: tuple[float, float]
    cache: LayerCache = field(init=False)


class CacheStorage:
    tables: Tensor
    """[groups, slots, pages] int32."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self.dtype = dtype
        self.device = device
        self._claims: dict[CacheSpec, list[Claim]] = {}

    def claim(self, spec: CacheSpec, scales: tuple[float, float] | None = None) -> Claim:
        claim = Claim(scales if scales and self.dtype.itemsize == 1 else (1.0, 1.0))
        self._claims.setdefault(spec, []).append(claim)
        return claim

    @property
    def groups(self) -> list[Group]:
        return [
            Group(spec.heads.width * self.dtype.itemsize, len(claims) * spec.heads.count * PAGE_TOKENS, spec.window)
            for spec, claims in self._claims.items()
        ]

    def create_tables(self, slots: int, pages: int) -> None:
        aligned = pages + -pages % 4
        self.tables = torch.zeros(len(self._claims), slots, aligned, dtype=torch.int32, device=self.device)

    def allocate(self, slabs: int) -> None:
        size = slab_bytes(self.groups)
        memory = torch.empty(slabs * size, dtype=torch.uint8, device=self.device)
        memory[:size] = 0
        for (spec, claims), table in zip(self._claims.items(), self.tables, strict=True):
            rows = memory.view(self.dtype).view(-1, spec.heads.width)
            for layer, claim in enumerate(claims):
                claim.cache = LayerCache(
                    rows[layer * spec.heads.count * PAGE_TOKENS :], table, spec.heads, *claim.scales
                )

    def compact(self, spans: Tensor, paths: Tensor) -> None:
        for spec, claims in self._claims.items():
            first = claims[0].cache
            compact(first.rows, first.table, len(claims) * spec.heads.count, spans, paths)
