"""DFlash2: DFlash with convolutions around each branch, and a selector that scores a token given the one before."""

from collections.abc import Callable
from typing import Any

from msgspec import Struct
from torch import Tensor

from paceline.engine.draft.base import Rounds
from paceline.engine.draft.dflash import DFlash, flatten
from paceline.engine.layers.stack import Batch
from paceline.engine.models.base import Model, parse
from paceline.engine.weights.scope import Scope
from paceline.kernels.draft.convolve import convolve
from paceline.kernels.draft.selector import Codebooks, select
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.gemm.ops import matmul


class _Keys(Struct):
    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16


def _convolved(scope: Scope, keys: _Keys, hidden: int, inner: Callable[..., Any]) -> Callable[[Tensor, Batch], Tensor]:
    taps = keys.conv_kernel_size
    fixed = scope.tensor("base_kernel", 2, taps, hidden)
    projection = scope.linear(hidden, kernel_projection=2 * taps * hidden // keys.conv_group_size)

    def run(x: Tensor, batch: Batch) -> Tensor:
        predicted, block = matmul(x, projection), batch.rows.spans[0].longest
        branch = inner(convolve(x[None], predicted, fixed, 0, block), batch)
        return convolve(branch, predicted, fixed, 1, block)[None]

    return run


class DFlash2(DFlash):
    def __init__(self, scope: Scope, raw: dict[str, Any], target: Model, max_rounds: int) -> None:
        super().__init__(scope, {"sliding_window_non_causal": True} | raw, target, max_rounds)
        keys, hidden = parse(flatten(raw), _Keys), target.hidden_size
        for index, layer in enumerate(self._stack.layers):
            layer[:] = [
                block._replace(run=_convolved(scope / "layers" / index / name, keys, hidden, block.run))
                for block, name in zip(layer, ("attention_conv", "mlp_conv"), strict=True)
            ]
        selector, shape = scope / "candidate_selector", (target.vocab_size, keys.selector_rank)
        self._books = Codebooks(*(selector.tensor(f"{side}_codebook", *shape) for side in ("predecessor", "successor")))
        self._gates = selector.unquantized().linear(hidden, hidden_projection=keys.selector_rank)
        self._candidates = keys.selector_top_k

    def propose(self, rounds: Rounds, choices: int) -> Lattice:
        """Even a chain is chosen among all the candidates."""
        rows, final = self._fill_block(rounds)
        ranking = self._rank(rounds, rows, final, self._candidates)
        return select(ranking, matmul(final, self._gates), self._books, rounds.sampler, rows, self._drafts)
