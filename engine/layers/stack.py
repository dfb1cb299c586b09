"""The one layer loop: blocks that each read the residual stream through a norm and add a branch to it."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from paceline.engine.layers.rope import Rope
from paceline.kernels.attention.rotary import Rotation
from paceline.kernels.batch import Rows
from paceline.kernels.norm import Branch, add_norm


@dataclass
class Batch:
    """A pass's rows, and what its layers derive from them once."""

    rows: Rows
    _rotations: dict[Rope, Rotation] = field(default_factory=dict)

    def rotation(self, rope: Rope) -> Rotation:
        if rope not in self._rotations:
            self._rotations[rope] = rope.at(self.rows.positions)
        return self._rotations[rope]


class Block(NamedTuple):
    norm: Tensor
    run: Callable[[Tensor, Batch], Tensor]
    """From the normed stream to a product's parts."""
    output_norm: Tensor | None = None
    scale: float = 1.0
    """Multiplies the whole stream once the branch is added."""


class States(NamedTuple):
    final: Tensor
    """After the last norm."""
    taps: dict[int, Tensor]
    """The stream entering each layer asked for."""


@dataclass
class Stack:
    layers: list[list[Block]]
    final_norm: Tensor
    eps: float

    def __call__(self, embedded: Tensor, scale: float, batch: Batch, taps: Collection[int] = ()) -> States:
        residual, branch, tapped = None, Branch(embedded[None]), {}
        for index, layer in enumerate(self.layers):
            for block in layer:
                residual, normed = add_norm(residual, branch, block.norm[None], self.eps, scale)
                if index in taps and block is layer[0]:
                    tapped[index] = residual
                branch, scale = Branch(block.run(normed[0], batch), block.output_norm), block.scale
        residual, normed = add_norm(residual, branch, self.final_norm[None], self.eps, scale)
        return States(normed[0], tapped | {len(self.layers): residual})
