"""A cursor over text that is still arriving.

Readers are generators that descend recursively and yield when they need more text. No decision is made on less than
settles it, so how the text was chunked cannot show in the result.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

MAX_WORD = 256
"""The longest name, key or run of blanks in markup. It bounds how far a failed guess reads."""
_BLANKS = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the reader expected."""


class Ended(Malformed):
    """The reply ended before the reader did."""


class Scanner:
    def __init__(self, text: str = "", *, ended: bool = False) -> None:
        self.ended = ended
        self.cut = False
        """Whether it ended at a limit on length, rather than by the model's choice."""
        self.barriers: tuple[str, ...] = ()
        """Markers that `until` refuses to read across."""
        self._text = text
        self._cursor = 0
        self._past: list[str] = []
        self._past_length = 0

    @property
    def position(self) -> int:
        return self._past_length + self._cursor

    def append(self, text: str) -> None:
        if self._cursor:
            self._past.append(self._text[: self._cursor])
            self._past_length += self._cursor
        self._text = self._text[self._cursor :] + text
        self._cursor = 0

    def rewind(self, position: int) -> None:
        pieces = [self._text]
        while position < self._past_length:
            pieces.append(self._past.pop())
            self._past_length -= len(pieces[-1])
        self._text = "".join(reversed(pieces))
        self._cursor = position - self._past_length

    def reread(self, position: int) -> str:
        """The text from `position` to the cursor."""
        length = self.position - position
        self.rewind(position)
        return self.take(length)

    def take(self, length: int) -> str:
        """Consumes text that is known to have arrived."""
        self._cursor += length
        return self._text[self._cursor - length : self._cursor]

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end of the reply."""
        while self._cursor == len(self._text) and not self.ended:
            yield
        return self._text[self._cursor : self._cursor + 1]

    def sees(self, *literals: str) -> Reading[str]:
        """The first of `literals` that comes next, or nothing."""
        for literal in literals:
            while not self._text.startswith(literal, self._cursor):
                if self.ended or not literal.startswith(self._text[self._cursor : self._cursor + len(literal)]):
                    break
                yield
            else:
                return literal
        return ""

    def accept(self, *literals: str) -> Reading[str]:
        return self.take(len((yield from self.sees(*literals))))

    def expect(self, *literals: str) -> Reading[str]:
        if found := (yield from self.accept(*literals)):
            return found
        rest = self._text[self._cursor : self._cursor + MAX_WORD]
        raise Ended if self.ended and any(literal.startswith(rest) for literal in literals) else Malformed

    def span(self, run: re.Pattern[str]) -> Reading[str]:
        """Consumes what `run`, a repeated class of characters, matches, up to `MAX_WORD` of them."""
        while True:
            match = run.match(self._text, self._cursor, self._cursor + MAX_WORD)
            assert match
            if match.end() < len(self._text) or self.ended:
                return self.take(len(match[0]))
            yield

    def blanks(self) -> Reading[str]:
        return self.span(_BLANKS)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Passes text to `sink` as it comes, and stops before the marker it returns. No marker may begin another."""
        while True:
            match = _finder(markers + self.barriers, self.ended).search(self._text, self._cursor)
            if length := (match.start() if match else len(self._text)) - self._cursor:
                sink(self.take(length))
            if match and match[0] in markers:
                return match[0]
            if match and match[0] in self.barriers:
                raise Malformed
            if self.ended:
                raise Ended
            yield


@lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Matches a marker or, while more may come, the beginning of one at the end of the text."""
    beginnings = set() if ended else {marker[:size] for marker in markers for size in range(1, len(marker))}
    choices = [*map(re.escape, markers), *(re.escape(beginning) + r"\Z" for beginning in sorted(beginnings))]
    return re.compile("|".join(choices) or "(?!)")
