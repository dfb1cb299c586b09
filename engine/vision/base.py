"""What a model family provides for images: transformers' processor for the API process, its tower for the engine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import deepcopy
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import AutoConfig

from paceline.engine.weights.scope import Scope

Grid = tuple[int, int]
Tower = Callable[[Tensor, Grid], Tensor]
"""From normalized patches to an embedding for each token of the grid. It never waits for the device."""
Module = TypeVar("Module", bound=nn.Module)


class Markers(NamedTuple):
    opener: int
    placeholder: int
    closer: int


class Family(ABC):
    processor_class: ClassVar[Any]
    modules: ClassVar[tuple[str, ...]]
    """Where the checkpoint keeps the tower."""
    first_weight: ClassVar[str]
    grid_positions: ClassVar[bool] = False
    """Whether the language model rotates an image's tokens by their row and column (mRoPE)."""

    def __init__(self, raw: dict[str, Any], settings: dict[str, Any], overrides: dict[str, Any]) -> None:
        known = self.processor_class.valid_kwargs.__annotations__
        self.unused_overrides = sorted(overrides.keys() - known.keys() - {"images_kwargs"})
        self.config: Any = AutoConfig.for_model(**deepcopy(raw))  # it changes what it is given
        self.config.vision_config._attn_implementation = "sdpa"
        self.processor = self.processor_class(
            **self._merge(settings, {k: overrides[k] for k in overrides if k in known})
        )
        side = self.processor.patch_size * self.patches_across
        self.levels = [self._cut(PIL.Image.new("RGB", (side, side), colour))[1][0] for colour in ("black", "white")]
        """A black patch and a white one, as the tower wants them. Normalizing is linear between the two."""

    @property
    @abstractmethod
    def markers(self) -> Markers: ...

    @property
    @abstractmethod
    def patches_across(self) -> int:
        """A token stands for a square of patches."""

    @property
    @abstractmethod
    def most_tokens(self) -> int: ...

    @property
    def whole_images(self) -> bool:
        """Whether an image's tokens attend to each other in both directions."""
        return False

    @abstractmethod
    def load_tower(self, root: Scope) -> Tower: ...

    @abstractmethod
    def _cut(self, picture: PIL.Image.Image, **options: bool) -> tuple[Grid, NDArray[Any]]:
        """The grid of tokens, and a row of values for each patch."""

    def _merge(self, settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        return settings | overrides

    def process(self, picture: PIL.Image.Image) -> tuple[Grid, bytes]:
        """Leaves normalizing to the device, so that a quarter of the bytes are hashed, sent and held."""
        grid, patches = self._cut(picture, do_resize=True, do_rescale=False, do_normalize=False)
        return grid, patches.astype(np.uint8, copy=False).tobytes()


def load_module(scope: Scope, build: Callable[[], Module]) -> Module:
    """One of transformers' modules with the checkpoint's weights, dequantized if need be."""
    with torch.device("meta"):
        module = build()
    weights = {}
    for name, tensor in module.state_dict().items():
        owner, _, part = name.rpartition(".")
        if part == "weight" and isinstance(module.get_submodule(owner), nn.Linear):
            weights[name] = scope.matrix(owner, *tensor.shape).dequantize().to(scope.dtype)
        else:
            weights[name] = scope.tensor(name, *tensor.shape)
    module.load_state_dict(weights, assign=True)
    for name, child in list(module.named_modules()):
        if hasattr(child, "inv_freq"):  # computed, not stored, so it has no values yet
            module.set_submodule(name, type(child)(child.config).to(scope.device))
    return module.requires_grad_(False).eval()
