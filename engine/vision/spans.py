"""Where a prompt's images lie, and what follows from that for chunks, prefixes and positions."""

import bisect
from collections.abc import Sequence

from paceline.engine.protocol import Image


class ImageSpans:
    def __init__(self, images: Sequence[Image] = ()) -> None:
        self._images = images
        self.end = images[-1].end if images else 0
        self.longest_whole = max((image.tokens for image in images if image.whole), default=0)

    def within(self, start: int, end: int) -> Sequence[Image]:
        """Those with a token from `start` up to `end`."""
        if start >= self.end:
            return ()
        first = bisect.bisect_right(self._images, start, key=lambda image: image.end)
        return self._images[first : bisect.bisect_left(self._images, end, key=lambda image: image.start)]

    def splits(self, position: int) -> Image | None:
        """The image that must stay whole, and that a cut before `position` would not leave so."""
        return next((image for image in self.within(position, position) if image.whole), None)

    def chunk_end(self, start: int, end: int, may_grow: bool = False) -> int:
        """Stops short of an image that would be split or, if nothing would be left, goes on to its end."""
        if (image := self.splits(end)) is None:
            return end
        return image.end if may_grow and image.start == start else image.start

    def identity(self, start: int, end: int) -> bytes:
        """What the placeholders among these tokens stand for."""
        return b"".join(image.start.to_bytes(4) + image.digest for image in self.within(start, end))

    def rotary_shift(self, position: int) -> int:
        """For text under mRoPE, where an image advances the position by its longer side and not by its tokens."""
        return sum(max(image.grid) - image.tokens for image in self.within(0, position) if image.end <= position)
