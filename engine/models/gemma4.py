"""Gemma 4."""

from typing import Any, Literal

import torch
from msgspec import Struct

from paceline.engine.cache.storage import CacheSpec
from paceline.engine.layers.attention import Attention
from paceline.engine.layers.mlp import Mlp
from paceline.engine.layers.rope import Rope, RopeConfig
from paceline.engine.layers.stack import Block, Stack
from paceline.engine.models.base import Model, load_head, parse, text_scope
from paceline.engine.weights.scope import Scope
from paceline.kernels.attention.cache import Heads

LayerType = Literal["sliding_attention", "full_attention"]


class Gemma4Config(Struct):
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int
    layer_types: list[LayerType]
    sliding_window: int
    rope_parameters: dict[LayerType, RopeConfig]
    max_position_embeddings: int
    global_head_dim: int = 0
    num_global_key_value_heads: int = 0
    per_layer_config: dict[str, dict[str, int]] = {}
    attention_k_eq_v: bool = False
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    rms_norm_eps: float = 1e-6
    final_logit_softcapping: float = 0.0
    tie_word_embeddings: bool = True
    use_bidirectional_attention: Literal["vision"] | None = None
    enable_moe_block: Literal[False] = False
    hidden_size_per_layer_input: Literal[0] = 0
    num_kv_shared_layers: Literal[0] = 0

    def heads(self, layer: int) -> tuple[int, int]:
        """A layer's number of key heads and their size, from either spelling of the config."""
        count, dim = self.num_key_value_heads, self.head_dim
        if self.layer_types[layer] == "full_attention":
            count = self.attention_k_eq_v and self.num_global_key_value_heads or count
            dim = self.global_head_dim or dim
        own = next((values for index, values in self.per_layer_config.items() if int(index) == layer), {})
        return own.get("num_key_value_heads", count), own.get("head_dim", dim)


class _Loader:
    def __init__(self, scope: Scope, config: Gemma4Config) -> None:
        self._scope = scope
        self._config = config
        self._ropes: dict[LayerType, Rope] = {}

    def layer(self, index: int) -> list[Block]:
        scope, hidden = self._scope / "layers" / index, self._config.hidden_size
        mlp = Mlp(scope / "mlp", hidden, self._config.intermediate_size, "gelu")
        return [
            Block(
                scope.norm("input_layernorm", hidden),
                self._attention(scope / "self_attn", index),
                scope.norm("post_attention_layernorm", hidden),
            ),
            Block(
                scope.norm("pre_feedforward_layernorm", hidden),
                mlp,
                scope.norm("post_feedforward_layernorm", hidden),
                scope.scalar("layer_scalar"),
            ),
        ]

    def _attention(self, scope: Scope, index: int) -> Attention:
        config, kind = self._config, self._config.layer_types[index]
        count, dim = config.heads(index)
        if kind not in self._ropes:
            self._ropes[kind] = Rope(config.rope_parameters[kind], dim, scope.device)
        heads = Heads(count, dim, dim)
        if kind == "full_attention" and config.attention_k_eq_v and not scope.has("v_proj", False):
            rotated = int(dim * config.rope_parameters[kind].partial_rotary_factor)
            heads = Heads(count, dim, rotated, values_are_keys=True)
        spec = CacheSpec(heads, config.sliding_window if kind == "sliding_attention" else None)
        return Attention(
            scope,
            config.hidden_size,
            config.num_attention_heads,
            spec,
            self._ropes[kind],
            config.rms_norm_eps,
            scale=1.0,
            norms="qkv",
        )


def load(root: Scope, raw: dict[str, Any]) -> Model:
    config = parse(raw.get("text_config", raw), Gemma4Config)
    root.checkpoint.skip(r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*")
    scope = text_scope(root, "text_config" in raw)
    embedding = scope.tensor("embed_tokens.weight", config.vocab_size, config.hidden_size)
    loader = _Loader(scope, config)
    layers = [loader.layer(index) for index in range(config.num_hidden_layers)]
    return Model(
        embedding,
        Stack(layers, scope.norm("norm", config.hidden_size), config.rms_norm_eps),
        load_head(root, embedding, config.tie_word_embeddings),
        config.max_position_embeddings,
        embedding_scale=float(torch.tensor(config.hidden_size**0.5, dtype=root.dtype)),
        logit_cap=config.final_logit_softcapping,
    )
