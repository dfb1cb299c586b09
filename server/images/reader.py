"""Fetches and processes a prompt's images, and puts their tokens into it."""

import asyncio
import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

from msgspec.structs import replace

from paceline.engine.protocol import Image
from paceline.engine.vision.recent import Recent
from paceline.server.errors import BadImage, ContextOverflow, RequestError
from paceline.server.images.decoding import decode
from paceline.server.images.sources import Sources
from paceline.server.prompts.images import ImageLink
from paceline.server.settings import MIB, ServerSettings

if TYPE_CHECKING:
    from paceline.engine.vision.base import Family

DECODERS = 4
"""For the whole server: a small file can hold a picture that takes gigabytes to scale."""
READS_PER_REQUEST = 4
RECENT_BYTES = 512 * MIB
"""A conversation sends all its images again with each turn."""


class ImageReader:
    def __init__(self, family: "Family", settings: ServerSettings) -> None:
        self._family = family
        self._max_pixels = settings.limits.max_image_pixels
        self._sources = Sources(settings)
        self._decoders = ThreadPoolExecutor(DECODERS, thread_name_prefix="images")
        self._recent: Recent[Image] = Recent(RECENT_BYTES)

    async def expand(
        self, text: list[int], links: Sequence[ImageLink], salt: str, max_tokens: int
    ) -> tuple[list[int], list[Image]]:
        """The whole prompt, and its images. Past `max_tokens` in images alone, the rest are not even read."""
        opener, placeholder, closer = self._family.markers
        prompt: list[int] = []
        placed, taken = [], 0
        for link, image in zip(links, await self._read_all(links, salt, max_tokens), strict=True):
            prompt += [*text[taken : link.position], opener]
            placed.append(replace(image, start=len(prompt)))
            prompt += [placeholder] * image.tokens + [closer]
            taken = link.position
        return prompt + text[taken:], placed

    async def _read_all(self, links: Sequence[ImageLink], salt: str, max_tokens: int) -> list[Image]:
        images: dict[int, Image] = {}
        pending, tokens = enumerate(links), 0

        async def work() -> None:
            nonlocal tokens
            for index, link in pending:
                try:
                    images[index] = await self._read(link.url, salt)
                except BadImage as error:
                    raise RequestError(f"Image {link.number} cannot be used: {error}.", "messages") from None
                tokens += images[index].tokens
                if tokens >= max_tokens:
                    raise ContextOverflow(tokens, max_tokens, "messages")

        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(READS_PER_REQUEST):
                    group.create_task(work())
        except* RequestError as errors:
            raise errors.exceptions[0] from None
        return [images[index] for index in range(len(links))]

    async def _read(self, url: str, salt: str) -> Image:
        data = await self._sources.read(url)
        key = await asyncio.to_thread(_digest, salt, data)
        if (image := self._recent.get(key)) is None:
            image = await asyncio.get_running_loop().run_in_executor(self._decoders, self._process, data, salt)
            self._recent.add(key, image, len(image.patches))
        return image

    def _process(self, data: bytes, salt: str) -> Image:
        picture = decode(data, self._max_pixels)
        try:
            grid, patches = self._family.process(picture)
        except ValueError as error:
            raise BadImage(f"the model cannot take {picture.width} x {picture.height} pixels: {error}") from None
        digest = _digest(f"{grid}{salt}", patches)
        return Image(grid=grid, digest=digest, patches=patches, whole=self._family.whole_images)


def truncated(prompt: list[int], images: Sequence[Image], keep: int) -> tuple[list[int], list[Image]]:
    """At most the last `keep` tokens: an image that would lose some goes altogether, with its markers."""
    cut = max(len(prompt) - keep, 0)
    cut = next((image.end + 1 for image in images if image.start <= cut <= image.end), cut)
    return prompt[cut:], [replace(image, start=image.start - cut) for image in images if image.start > cut]


def _digest(salt: str, data: bytes) -> bytes:
    """Salted, so that how soon an answer comes tells nobody what images another tenant sent."""
    digest = hashlib.sha256(hashlib.sha256(salt.encode()).digest())
    digest.update(data)
    return digest.digest()
