"""Carries images through a chat template, as text that no client can type.

So each is found again wherever the template put it, whatever was reordered or dropped on the way.
"""

import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from paceline.server.errors import RequestError

_SECRET = f"{secrets.randbits(96):029}"
_STAND_IN = re.compile(rf"{_SECRET}(\d+?){_SECRET}")
_GEMMA_RESULT = "<|tool_response>", "<tool_response|>"


class ImageLink(NamedTuple):
    position: int
    """How many tokens of text come before it."""
    url: str
    number: int
    """Its place in the request, from 1."""


class Attachments:
    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._urls: list[str] = []

    def add(self, url: str) -> str:
        """Returns the image's stand-in."""
        if len(self._urls) == self.limit:
            raise RequestError(f"A prompt may have at most {self.limit} images (--limit-mm-per-prompt).", "messages")
        self._urls.append(url)
        return f"{_SECRET}{len(self._urls)}{_SECRET}"

    def tokenize(self, text: str, encode: Callable[[str], list[int]]) -> tuple[list[int], list[ImageLink]]:
        """An image's markers are special tokens, so the text between two is tokenized on its own in any case."""
        first, *rest = _STAND_IN.split(_after_results(text)) if self._urls else [text]
        ids, links = encode(first), []
        for number, following in zip(map(int, rest[::2]), rest[1::2], strict=True):
            links.append(ImageLink(len(ids), self._urls[number - 1], number))
            ids += encode(following)
        return ids, links


def _after_results(text: str) -> str:
    """Gemma's tool results are quoted strings, and it was trained to see their images just after them."""
    opener, closer = _GEMMA_RESULT
    *closed, tail = text.split(closer)
    pieces = []
    for piece in closed:
        before, opened, result = piece.rpartition(opener)
        moved = [match[0] for match in _STAND_IN.finditer(result)]
        pieces += [before, opened, _STAND_IN.sub("", result), closer, *moved] if opened else [piece, closer]
    return "".join([*pieces, tail])
