"""A drafter's embedding and head: its own where it stores them, else the target's."""

import torch
from torch import Tensor

from paceline.engine.errors import StartupError
from paceline.engine.models.base import Model
from paceline.engine.weights.scope import Scope
from paceline.kernels.gemm.matrix import Matrix
from paceline.kernels.gemm.ops import logits
from paceline.kernels.sampling.ranking import Guess, Ranking, rank
from paceline.kernels.sampling.settings import SamplerState


def load_embedding(scope: Scope, target: Model) -> Tensor:
    if not scope.has("embed_tokens.weight", False):
        return target.embedding
    own = scope.tensor("embed_tokens.weight", *target.embedding.shape)
    return target.embedding if own.is_meta or torch.equal(own, target.embedding) else own


class DraftHead:
    def __init__(self, scope: Scope, target: Model, size: int, multiplier: float = 1.0, cap: float = 0.0) -> None:
        """`size` is the drafter's vocabulary, or 0 for the target's."""
        size = size or target.vocab_size
        self._multiplier, self._cap = multiplier, cap
        self._token_ids = None
        scope.checkpoint.skip("t2d", "d2t")
        if size < target.vocab_size:
            offsets = scope.checkpoint.tensor("d2t", (size,))
            self._token_ids = (torch.arange(size, device=scope.device) + offsets).int()
            if not offsets.is_meta and not 0 <= self._token_ids.min() <= self._token_ids.max() < target.vocab_size:
                raise StartupError("The drafter's d2t names tokens that the model does not have.")
        if size < target.vocab_size or scope.has("lm_head", False):
            self._weight = scope.linear(target.hidden_size, lm_head=size)
        elif scope.quantization and target.head.kind == "plain":
            self._weight = scope.fuse([Matrix("plain", target.head.words)])
        else:
            self._weight = target.head

    def logits(self, final: Tensor) -> Tensor:
        """Before the cap."""
        scores = logits(final, self._weight)
        return scores if self._multiplier == 1 else scores * self._multiplier

    def rank(self, final: Tensor, sampler: SamplerState, slots: Tensor, positions: Tensor, count: int) -> Ranking:
        """Each row's likeliest target tokens for `positions`."""
        return rank(self.logits(final), self._cap, count, sampler, slots, Guess(positions, self._token_ids))
