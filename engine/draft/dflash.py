"""DFlash: a small stack fills a block of mask tokens at once, attending to keys made from the target's states."""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec import Struct

from paceline.engine.draft.base import Drafter, Rounds
from paceline.engine.draft.vocabulary import DraftHead, load_embedding
from paceline.engine.errors import StartupError
from paceline.engine.layers.attention import Attention
from paceline.engine.layers.stack import Batch, States
from paceline.engine.models.base import Model, parse
from paceline.engine.models.llama import LlamaConfig, load_stack
from paceline.engine.weights.scope import Scope
from paceline.kernels.attention.rotary import rotate_and_store
from paceline.kernels.batch import Rows, Tree, gather
from paceline.kernels.draft.tree import Lattice
from paceline.kernels.embedding import embed
from paceline.kernels.gemm.ops import matmul
from paceline.kernels.norm import Branch, Norm, Term, add_norm
from paceline.kernels.sampling.accept import Verdict

UNSUPPORTED_KEYS = ("use_swa", "attention_sink_bias", "attention_value_scale", "use_gemma_norm")


class _Keys(Struct):
    block_size: int
    mask_token_id: int
    target_layer_ids: list[int] = []
    aux_hidden_state_layer_ids: list[int] = []
    draft_vocab_size: int = 0
    is_causal: bool | None = None
    causal: bool | None = None
    sliding_window_non_causal: bool = False
    sample_from_anchor: bool = False
    input_embedding_scale: float = 1.0
    output_multiplier: float = 1.0
    final_logit_softcapping: float = 0.0


@dataclass(frozen=True)
class DFlashConfig:
    """Reads both checkpoint formats: z-lab's and that of the speculators library."""

    keys: _Keys
    layers: LlamaConfig
    from_speculators: bool

    @classmethod
    def read(cls, raw: dict[str, Any]) -> "DFlashConfig":
        flat = raw | raw.get("dflash_config", {})
        unsupported = [key for key in UNSUPPORTED_KEYS if flat.get(key)]
        if unsupported or flat.get("is_neox_style") is False:
            raise StartupError(f"The drafter sets {(unsupported or ['is_neox_style'])[0]}, which is not supported.")
        layers = parse(raw.get("transformer_layer_config", raw), LlamaConfig)
        return cls(parse(flat, _Keys), layers, "speculators_model_type" in raw)

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(self.keys.aux_hidden_state_layer_ids or [index + 1 for index in self.keys.target_layer_ids])

    def is_causal(self, layer: int) -> bool:
        sliding = self.layers.window(layer) is not None
        if self.from_speculators:
            return sliding and not self.keys.sliding_window_non_causal
        return next(flag for flag in (self.keys.is_causal, self.keys.causal, sliding) if flag is not None)


class DFlash(Drafter):
    def __init__(self, scope: Scope, raw: dict[str, Any], target: Model, max_rounds: int) -> None:
        config = DFlashConfig.read(raw)
        keys, hidden = config.keys, config.layers.hidden_size
        scope.checkpoint.skip(r"verifier_.*")
        self.taps, self.cache_rows = config.taps, keys.block_size
        self._first_row = 0 if keys.sample_from_anchor else 1
        self.depth = keys.block_size - self._first_row
        self._block = Tree.chain(max_rounds, keys.block_size, keys.mask_token_id, scope.device)

        self._embedding = load_embedding(scope, target)
        # z-lab trains on the embedding module's output, which Gemma scales; speculators on the bare table.
        self._embedding_scale = keys.input_embedding_scale * (1 if config.from_speculators else target.embedding_scale)
        self._stack = load_stack(scope, config.layers, norms="qk")
        self._head = DraftHead(
            scope, target, keys.draft_vocab_size, keys.output_multiplier, keys.final_logit_softcapping
        )
        self._attentions = [layer[0].run for layer in self._stack.layers if isinstance(layer[0].run, Attention)]
        for index, attention in enumerate(self._attentions):
            attention.sight = attention.sight._replace(
                whole_round=not config.is_causal(index), fixed_window=config.from_speculators
            )

        self._mix = scope.linear(len(self.taps) * target.hidden_size, fc=hidden)
        self._context_norm = Norm(scope.norm("hidden_norm", hidden), self._stack.eps, scope.dtype)
        size = config.layers.heads.number * config.layers.heads.value_dim
        self._context = scope.fuse(
            [
                scope.matrix(f"layers.{index}.self_attn.{name}", size, hidden)
                for index in range(len(self._attentions))
                for name in ("k_proj", "v_proj")
            ]
        )

    def observe(self, states: States, rows: Rows, verdict: Verdict | None) -> None:
        mixed = matmul(torch.cat([states.taps[tap] for tap in self.taps], dim=1), self._mix)
        context = add_norm(None, Branch(Term(mixed)), self._context_norm)[1]
        products = matmul(context, self._context).chunk(len(self._attentions), dim=2)
        batch = Batch(rows)
        for attention, product in zip(self._attentions, products, strict=True):
            keys_only, rotation = attention.projection._replace(query_heads=0), batch.rotation(attention.rope)
            rotate_and_store(product, keys_only, rotation, attention.claim.cache, rows, context.dtype)

    def propose(self, rounds: Rounds, choices: int) -> Lattice:
        rows = gather(rounds.history, rounds.slots, self._block.first(len(rounds.slots)), None)
        final = self._stack(embed(self._embedding, rows.ids), self._embedding_scale, Batch(rows)).final
        predicted = rows.positions if self._first_row else rows.positions + 1
        ranking = self._head.rank(final, rounds.sampler, rows.slots, predicted, choices)
        drafts = slice(self._first_row, self._first_row + self.depth)
        tokens, logprobs = (part.view(len(rounds.slots), -1, choices)[:, drafts].contiguous() for part in ranking)
        return Lattice(tokens, logprobs[:, :, None])
