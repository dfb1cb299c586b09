"""Gemma 4's images: each is scaled to a budget of tokens, keeping its shape."""

from typing import Any

import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder, Gemma4VisionModel

from paceline.engine.vision.base import Family, Grid, Markers, Tower, load_module
from paceline.engine.weights.scope import Scope


class Gemma4(Family):
    processor_class = Gemma4ImageProcessorPil
    modules = "model.vision_tower", "model.embed_vision"
    first_weight = "model.vision_tower.patch_embedder.input_proj"

    @property
    def markers(self) -> Markers:
        return Markers(self.config.boi_token_id, self.config.image_token_id, self.config.eoi_token_id)

    @property
    def patches_across(self) -> int:
        return int(self.config.vision_config.pooling_kernel_size)

    @property
    def most_tokens(self) -> int:
        return int(self.processor.max_soft_tokens)

    @property
    def whole_images(self) -> bool:
        return bool(self.config.text_config.use_bidirectional_attention == "vision")

    def _cut(self, picture: PIL.Image.Image, **options: bool) -> tuple[Grid, NDArray[Any]]:
        processed = self.processor(picture, **options)
        width, height = (processed["image_position_ids"][0].max(0) + 1).tolist()
        grid = height // self.patches_across, width // self.patches_across
        return grid, processed["pixel_values"][0][: height * width]  # the rest is padding

    def load_tower(self, root: Scope) -> Tower:
        config, text_config = self.config.vision_config, self.config.text_config
        model = load_module(root / self.modules[0], lambda: Gemma4VisionModel(config))
        embedder = load_module(root / self.modules[1], lambda: Gemma4MultimodalEmbedder(config, text_config))

        def tower(patches: Tensor, grid: Grid) -> Tensor:
            """The model's own `forward` waits for the device twice to find the padding, of which there is none."""
            order, width = torch.arange(len(patches), device=patches.device), grid[1] * self.patches_across
            places = torch.stack([order % width, order // width], dim=-1)[None]
            padding = torch.zeros_like(order, dtype=torch.bool)[None]
            hidden = model.encoder(model.patch_embedder(patches[None], places, padding), None, places).last_hidden_state
            pooled = model.pooler(hidden, places, padding, grid[0] * grid[1])[0][0]
            if config.standardize:
                pooled = (pooled - model.std_bias) * model.std_scale
            features: Tensor = embedder(pooled.to(hidden.dtype))
            return features

        return tower


FAMILY = Gemma4
