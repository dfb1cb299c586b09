"""The Qwen3.5 family's images: each keeps its resolution, within bounds."""

from typing import Any

import PIL.Image
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil
from transformers.models.qwen3_5.modeling_qwen3_5 import Qwen3_5VisionModel
from transformers.vision_utils import get_vision_interpolation_indices_and_weights, get_vision_position_ids

from paceline.engine.transfer import upload
from paceline.engine.vision.base import Family, Grid, Markers, Tower, load_module
from paceline.engine.weights.scope import Scope

BOUNDS = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
"""Two spellings of the least and the most pixels: on their own, and inside `size`."""


class Qwen35(Family):
    processor_class = Qwen2VLImageProcessorPil
    modules = ("model.visual",)
    first_weight = "model.visual.patch_embed.proj"
    grid_positions = True

    @property
    def markers(self) -> Markers:
        return Markers(self.config.vision_start_token_id, self.config.image_token_id, self.config.vision_end_token_id)

    @property
    def patches_across(self) -> int:
        return int(self.config.vision_config.spatial_merge_size)

    @property
    def most_tokens(self) -> int:
        pixels = max(self.processor.size[edge] for edge in BOUNDS.values())
        return max(int(pixels // (self.processor.patch_size * self.patches_across) ** 2), 1)

    def _merge(self, settings: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
        size = dict(self.processor_class.size)
        for source in (settings, overrides):
            size |= (source.get("size") or {}) | {BOUNDS[name]: source[name] for name in BOUNDS if source.get(name)}
        return {key: value for key, value in (settings | overrides).items() if key not in BOUNDS} | {"size": size}

    def _cut(self, picture: PIL.Image.Image, **options: bool) -> tuple[Grid, NDArray[Any]]:
        processed = self.processor(picture, **options)
        _, height, width = processed["image_grid_thw"][0].tolist()
        return (height // self.patches_across, width // self.patches_across), processed["pixel_values"]

    def load_tower(self, root: Scope) -> Tower:
        model: Any = load_module(root / self.modules[0], lambda: Qwen3_5VisionModel(self.config.vision_config))
        model.patch_embed = _as_linear(model.patch_embed.proj)
        across = self.patches_across

        def tower(patches: Tensor, grid: Grid) -> Tensor:
            """All that follows from the grid is worked out on the host, or the model would read it back."""
            shape = torch.tensor([[1, grid[0] * across, grid[1] * across]])
            indices, weights = get_vision_interpolation_indices_and_weights(
                shape, model.num_grid_per_side, model.interpolation_mode, model.interpolation_align_corners, across
            )
            places = get_vision_position_ids(shape, across)
            known = {"interp_indices": indices, "interp_weights": weights, "position_ids": places}
            uploaded = {name: upload(values.numpy(), None, patches.device) for name, values in known.items()}
            features: Tensor = model(patches.to(root.dtype), shape, **uploaded).pooler_output
            return features

        return tower


def _as_linear(convolution: nn.Conv3d) -> nn.Linear:
    """Its kernel covers a whole patch, so it is a plain product, which needs no plan for each new shape."""
    assert convolution.bias is not None
    weight = convolution.weight.flatten(1)
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.load_state_dict({"weight": weight, "bias": convolution.bias}, assign=True)
    return linear.requires_grad_(False)


FAMILY = Qwen35
