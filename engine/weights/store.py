"""A checkpoint's tensors by name: checks each against what is expected, and remembers which are still unread."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from paceline.engine.errors import StartupError
from paceline.engine.weights.files import Entry, Reader, list_tensors
from paceline.engine.weights.progress import LoadProgress

FLOATS = ("BF16", "F16", "F32")


class Store:
    def __init__(self, folder: Path, device: torch.device) -> None:
        self.entries = list_tensors(folder)
        self.unread = set(self.entries)
        self.modules: dict[str, dict[str, str]] = defaultdict(dict)
        """The full name of each tensor, by its module and the last part of its name."""
        for name in self.entries:
            module, _, part = name.rpartition(".")
            self.modules[module][part] = name
        self._reader = Reader({entry.path for entry in self.entries.values()}, device)
        self._progress = LoadProgress(sum(entry.size for entry in self.entries.values()))

    def entry(self, name: str) -> Entry:
        if name not in self.entries:
            raise StartupError(f"The checkpoint lacks the tensor {name}, which its config calls for.")
        return self.entries[name]

    def read(self, names: Sequence[str], shape: tuple[int, ...], dtypes: Collection[str]) -> Tensor:
        """[len(names), *shape]."""
        entries = [self.entry(name) for name in names]
        for name, entry in zip(names, entries, strict=True):
            scalars = math.prod(entry.shape) == math.prod(shape) == 1
            if entry.shape != shape and not scalars:
                raise StartupError(
                    f"Tensor {name} in {entry.path.name} has shape {list(entry.shape)}, "
                    f"but the config calls for {list(shape)}."
                )
            if entry.dtype not in dtypes:
                raise StartupError(f"Tensor {name} in {entry.path.name} is {entry.dtype}, not {' or '.join(dtypes)}.")
            dtypes = (entry.dtype,)
        stacked = self._reader.read(entries)
        self.discard(names)
        return stacked.view(len(names), *shape)

    def discard(self, names: Iterable[str]) -> None:
        fresh = self.unread.intersection(names)
        self.unread -= fresh
        self._progress.advance(sum(self.entries[name].size for name in fresh))

    def close(self) -> None:
        self._progress.close()
        self._reader.close()


@dataclass(frozen=True)
class Linears:
    """`count` matrices of one shape and format: a dense layer, or one projection of every expert."""

    store: Store
    modules: dict[str, dict[str, str]]
    """As `Store.modules`: one module for each matrix or, if `stacked`, one whose tensors hold them all."""
    count: int
    outputs: int
    inputs: int
    stacked: bool = False

    @property
    def name(self) -> str:
        return next(iter(self.modules))

    def has(self, part: str) -> bool:
        return any(part in parts for parts in self.modules.values())

    def names(self, part: str) -> list[str]:
        return [parts.get(part, f"{module}.{part}") for module, parts in self.modules.items()]

    def dtype(self, part: str) -> str:
        return self.store.entry(self.names(part)[0]).dtype

    def shape(self, part: str) -> tuple[int, ...]:
        """As stored, for one matrix."""
        return self.store.entry(self.names(part)[0]).shape[self.stacked :]

    def read(self, part: str, shape: tuple[int, ...], dtypes: Collection[str] = FLOATS) -> Tensor:
        """[count, *shape]."""
        if self.stacked:
            return self.store.read(self.names(part), (self.count, *shape), dtypes)[0]
        return self.store.read(self.names(part), shape, dtypes)

    def refuse(self, part: str, cause: str) -> StartupError:
        return StartupError(f"Cannot load {self.names(part)[0]}: {cause}.")
