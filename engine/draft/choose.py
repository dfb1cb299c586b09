"""Finds out what drafter the settings name, checks that it fits the model, and loads it."""

import logging
from collections.abc import Callable
from typing import Any

from paceline.engine.config import Speculation
from paceline.engine.draft.base import Drafter
from paceline.engine.draft.dflash import DFlash
from paceline.engine.errors import StartupError
from paceline.engine.models.base import Model
from paceline.engine.weights.scope import Scope

logger = logging.getLogger(__name__)

METHODS: dict[str, Callable[[Scope, dict[str, Any], Model, int], Drafter]] = {"dflash": DFlash}


def check_method(speculation: Speculation) -> None:
    method = speculation.method
    if method not in (None, "ngram", *METHODS):
        raise StartupError(f"The speculative method {method} is not supported; use {', '.join(METHODS)} or ngram.")
    if method in METHODS and not speculation.model:
        raise StartupError(f'The speculative method {method} needs a drafter: add "model" to --speculative-config.')


def identify(speculation: Speculation, drafter: dict[str, Any], target: dict[str, Any]) -> str:
    """The drafter's method, from its config alone: a misfit is refused before any weights are fetched."""
    architecture = (drafter.get("architectures") or [drafter.get("model_type")])[0]
    method = "dflash" if architecture == "DFlashDraftModel" else None
    if method is None or speculation.method not in (None, method):
        raise StartupError(
            f"{speculation.model} is a {architecture}, which is not a {speculation.method or 'supported'} drafter. "
            + (
                f'Use "method": "{method}".'
                if method
                else "Use a DFlash drafter, or none: lookup drafts need no model."
            )
        )
    layers, text = drafter.get("transformer_layer_config", drafter), target.get("text_config", target)
    for key in ("hidden_size", "vocab_size"):
        if layers.get(key) != text.get(key):
            raise StartupError(
                f"{speculation.model} was trained for another model: its {key} is {layers.get(key)}, and this "
                f"model's is {text.get(key)}. Use a drafter made for this model, or none."
            )
    return method


def load_drafter(
    scope: Scope, method: str, config: dict[str, Any], speculation: Speculation, target: Model, max_rounds: int
) -> Drafter:
    drafter = METHODS[method](scope, config, target, max_rounds)
    scope.checkpoint.finish()
    if max(drafter.taps, default=0) > len(target.stack.layers):
        raise StartupError(
            f"{speculation.model} was trained for another model: it reads layer {max(drafter.taps)}, and this "
            f"model has {len(target.stack.layers)}."
        )
    wanted = speculation.num_speculative_tokens or drafter.depth
    if wanted > drafter.depth:
        logger.info("The drafter was trained for %d tokens a round, so it drafts that many.", drafter.depth)
    drafter.depth = min(wanted, drafter.depth)
    return drafter
