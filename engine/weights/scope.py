"""What a model builds itself from: a prefix of a checkpoint, and the choices made for the whole load."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from paceline.engine.cache.storage import CacheStorage
from paceline.engine.errors import StartupError
from paceline.engine.weights.checkpoint import Checkpoint
from paceline.engine.weights.quantize import quantize
from paceline.kernels.gemm.matrix import Matrix, combine
from paceline.kernels.gemm.packing import UnsupportedShape, Weight, pack


@dataclass(frozen=True)
class Scope:
    checkpoint: Checkpoint
    caches: CacheStorage
    dtype: torch.dtype
    quantization: Literal["fp8", "nvfp4"] | None = None
    prefix: str = ""

    def __truediv__(self, name: str | int) -> "Scope":
        return replace(self, prefix=f"{self.prefix}{name}.")

    @property
    def device(self) -> torch.device:
        return self.caches.device

    def has(self, name: str, default: bool) -> bool:
        return self.checkpoint.has(self.prefix + name, default)

    def skip(self, pattern: str) -> None:
        self.checkpoint.skip(re.escape(self.prefix) + pattern)

    def tensor(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.tensor(self.prefix + name, shape).to(self.dtype)

    def scalar(self, name: str) -> float:
        value = self.tensor(name, 1)
        return 1.0 if value.is_meta else float(value)

    def norm(self, module: str, size: int) -> Tensor:
        return self.tensor(f"{module}.weight", size)

    def matrix(self, module: str, outputs: int, inputs: int) -> Matrix:
        return self.checkpoint.matrix(self.prefix + module, outputs, inputs)

    def linear(self, inputs: int, **outputs: int) -> Weight:
        """The named modules as one weight, their outputs side by side."""
        return self.fuse([self.matrix(module, count, inputs) for module, count in outputs.items()])

    def fuse(self, parts: list[Matrix], paired: bool = False) -> Weight:
        """If `paired`, the parts' rows alternate."""
        if self.quantization:
            parts = [quantize(part.codes, self.quantization) if part.kind == "plain" else part for part in parts]
        if len({part.scheme for part in parts}) > 1:
            parts = [Matrix("plain", part.dequantize().to(self.dtype)) for part in parts]
        matrix = parts[0] if len(parts) == 1 else combine(parts, _alternate if paired else torch.cat)
        try:
            return pack(matrix, self.dtype)
        except UnsupportedShape as error:
            raise StartupError(f"A weight under {self.prefix} has no GPU kernel: {error}.") from error

    def unquantized(self) -> "Scope":
        return replace(self, quantization=None)


def _alternate(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors, dim=1).flatten(0, 1)
