"""Runs the tower for the images in a step's chunks, and says what they change in the model's pass."""

import logging
import math
import re
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from paceline.engine.models.base import Overlay
from paceline.engine.protocol import Image
from paceline.engine.scheduler import Chunk, Plan
from paceline.engine.transfer import upload
from paceline.engine.vision.recent import Recent
from paceline.engine.weights.scope import Scope

if TYPE_CHECKING:
    from paceline.engine.vision.base import Family

logger = logging.getLogger(__name__)

SPARE_TOKENS = 4096
"""Embeddings are kept for this many tokens beyond the largest image, which may take many chunks."""
TRIAL_TOKENS = 2048
"""The largest images take seconds, so memory is measured on a smaller one and scaled."""
ATTENTION = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
"""Not cuDNN's, which builds a plan for each new length."""


class Encoder:
    def __init__(self, family: "Family", root: Scope) -> None:
        self._family = family
        self._tower = family.load_tower(root)
        self._device = root.device
        self._black, white = (torch.tensor(level, dtype=torch.float32, device=root.device) for level in family.levels)
        self._gain = (white - self._black) / 255
        self._recent: Recent[Tensor] = Recent(family.most_tokens + SPARE_TOKENS)
        self.grid_positions = family.grid_positions
        self.longest_whole = family.most_tokens if family.whole_images else 0

    def overlay(self, plan: Plan) -> Overlay:
        """For a step without padding."""
        features, row = [], len(plan.rounds) * plan.width
        lookahead = np.zeros(row + sum(end - start for _, start, end in plan.chunks), np.int32)
        for run, start, end in plan.chunks:
            for image in run.request.images.within(start, end):
                first, last = max(start, image.start), min(end, image.end)
                at = row + first - start
                if (encoded := self._features(image, plan)) is not None:
                    features.append((at, encoded[first - image.start : last - image.start]))
                lookahead[at : at + last - first] = np.arange(last - first)[::-1]
            row += end - start
        return Overlay(
            features,
            upload(lookahead, np.int32, self._device) if self.longest_whole else None,
            upload(_rotary_shifts(plan), np.int32, self._device) if self.grid_positions else None,
        )

    def measure(self, step_tokens: int) -> tuple[int, int]:
        """The GPU memory that embeddings may hold at any time, and what the tower needs while it runs."""
        most = self._family.most_tokens
        side = math.isqrt(min(most, TRIAL_TOKENS))
        blank = bytes((side * self._family.patches_across) ** 2 * len(self._black))
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        token_bytes = self._encode(Image(grid=(side, side), digest=b"", patches=blank))[0].nbytes
        scratch = (torch.cuda.max_memory_allocated() - before) * most // side**2
        return (2 * most + SPARE_TOKENS + step_tokens) * token_bytes, scratch

    def _features(self, image: Image, plan: Plan) -> Tensor | None:
        if (features := self._recent.get(image.digest)) is None:
            try:
                features = self._encode(image)
            except Exception as error:
                logger.exception("The vision tower failed on an image of %d tokens.", image.tokens)
                _fail_readers(image, plan, f"The vision tower failed on an image: {type(error).__name__}.")
                return None
            self._recent.add(image.digest, features, len(features))
        return features

    def _encode(self, image: Image) -> Tensor:
        levels = upload(bytearray(image.patches), np.uint8, self._device).view(-1, len(self._black))
        with sdpa_kernel(ATTENTION):
            return self._tower(torch.addcmul(self._black, levels.float(), self._gain), image.grid)


def load_encoder(family: "Family", root: Scope) -> Encoder | None:
    """Accounts for the tower's tensors, and for no others."""
    encoder = None
    if family.unused_overrides:
        logger.warning("--mm-processor-kwargs: images have no setting %s.", ", ".join(family.unused_overrides))
    if root.has(family.first_weight, True):
        root.skip(f"(?!{'|'.join(map(re.escape, family.modules))}).*")
        encoder = Encoder(family, root)
    else:
        logger.warning("The checkpoint has no vision tower, so it serves text only.")
        root.skip(".*")
    root.checkpoint.finish()
    return encoder


def _fail_readers(image: Image, plan: Plan, message: str) -> None:
    """The chunk's pages were offered as soon as it was planned, so requests admitted after it may hold them too."""
    for run in {*plan.admitted, *(chunk.run for chunk in plan.chunks)}:
        if any(other.digest == image.digest for other in run.request.images.within(0, run.filled)):
            run.request.error = message
            run.pages.forget()


def _rotary_shifts(plan: Plan) -> NDArray[np.int64]:
    """[rows, 3]."""
    rounds = [np.full((plan.width, 3), run.request.rotary_shift) for run in plan.rounds]
    return np.concatenate([*rounds, *map(_chunk_shifts, plan.chunks)])


def _chunk_shifts(chunk: Chunk) -> NDArray[np.int64]:
    """An image's tokens all start from the position of its first, and add their row and their column."""
    run, start, end = chunk
    images = run.request.images
    shifts = np.full((end - start, 3), images.rotary_shift(start))
    for image in images.within(start, end):
        order = np.arange(max(start, image.start), min(end, image.end)) - image.start
        axes = np.stack([np.zeros_like(order), *np.divmod(order, image.grid[1])], axis=1)
        shifts[order + image.start - start] += axes - order[:, None]
        shifts[image.end - start :] = images.rotary_shift(image.end)
    return shifts
