"""Turns argument values into JSON as they arrive.

One reader covers JSON, Gemma's notation (bare keys, delimited strings) and Python's literals, because models mix them.
"""

import json
import re
from contextlib import suppress

from paceline.parsers.scanner import Malformed, Reading, Scanner, Sink
from paceline.parsers.schemas import ANY_TYPE, Schema

GEMMA_QUOTE = '<|"|>'
QUOTES = ('"', GEMMA_QUOTE, "'")
MAX_DEPTH = 100
MAX_SCALAR = 64
"""Longer text is not taken for a number."""

_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_WORDS = {"true": "true", "false": "false", "null": "null", "True": "true", "False": "false", "None": "null"}
_CONTAINERS = {"{": "object", "[": "array"}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", '"': '"', "'": "'", "/": "/", "\\": "\\"}
_HEX = re.compile(r"[0-9a-fA-F]{0,4}")
_BARE_KEY = re.compile(r"""[^,{}\[\]"'<\n]*""")

quoted = json.JSONEncoder(ensure_ascii=False).encode


class Text:
    """A value given as text. It streams as a string once it can be none of the `other` types."""

    def __init__(self, write: Sink, schema: Schema, other: frozenset[str]) -> None:
        self._write = write
        self._schema = schema
        self._other = other - {"string"}
        self._head = ""
        self._held: list[str] = []
        self._streaming = not self._other
        if self._streaming:
            write('"')

    @classmethod
    def bare(cls, write: Sink, schema: Schema) -> "Text":
        """Nothing marks it as a string, so it is one only if it fits no other type."""
        return cls(write, schema, schema.types if "string" in schema.types else ANY_TYPE)

    @classmethod
    def marked(cls, write: Sink, schema: Schema) -> "Text":
        """Written as a string, it is something else only if the schema admits no string."""
        return cls(write, schema, frozenset() if "string" in schema.types else schema.types)

    def add(self, text: str) -> None:
        if self._streaming:
            self._write(quoted(text)[1:-1])
            return
        self._held.append(text)
        self._head += text[: MAX_SCALAR + 1 - len(self._head)]
        if len(self._head) > MAX_SCALAR and not self._may_be_container():
            self._streaming = True
            self._write(quoted("".join(self._held))[:-1])

    def close(self) -> None:
        text = "".join(self._held)
        self._write('"' if self._streaming else self._converted(text) or quoted(text))

    def _may_be_container(self) -> bool:
        return _CONTAINERS.get(self._head.lstrip()[:1]) in self._other

    def _converted(self, text: str) -> str | None:
        if text in self._schema.choices:
            return None
        if self._may_be_container():
            return _container(text)
        literal, kind = _scalar(text)
        return literal if kind in self._other else None


def _scalar(text: str) -> tuple[str, str]:
    """The JSON for a bare word, and its type."""
    word = text.strip()
    if literal := _WORDS.get(word):
        return literal, "null" if literal == "null" else "boolean"
    return word, "number" if _NUMBER.fullmatch(word) else "string"


def _container(text: str) -> str | None:
    """Text that might as well be a string is a list or an object only if it is exactly JSON."""
    with suppress(ValueError, RecursionError):
        return json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False).encode(errors="replace").decode()
    return None


class ValueReader:
    def __init__(self, scanner: Scanner, write: Sink, enders: tuple[str, ...]) -> None:
        """`enders` are the tags that follow a value: brackets still open before one were forgotten."""
        self._scanner = scanner
        self._write = write
        self._enders = enders

    def value(self, schema: Schema, depth: int = 0) -> Reading[None]:
        scanner = self._scanner
        if depth > MAX_DEPTH:
            raise Malformed
        yield from scanner.blanks()
        opener = yield from scanner.accept(*QUOTES, "{", "[")
        if opener == "{":
            self._write("{")
            yield from self.members(schema, depth)
            self._write("}")
        elif opener == "[":
            yield from self._items(schema, depth)
        elif opener:
            text = Text.marked(self._write, schema)
            yield from self.string(opener, text.add)
            text.close()
        else:
            yield from self._word(schema)

    def members(self, schema: Schema, depth: int = 0) -> Reading[None]:
        """Reads an object from after its opening brace, and writes neither brace."""
        separator = ""
        while (yield from self.has_more("}", first=not separator)):
            key = yield from self.key(schema)
            self._write(f"{separator}{quoted(key)}: ")
            yield from self.value(schema.member(key), depth + 1)
            separator = ", "

    def has_more(self, closer: str, *, first: bool) -> Reading[bool]:
        """Steps to a container's next entry, or past its end."""
        scanner = self._scanner
        yield from scanner.blanks()
        comma = yield from scanner.accept(",")
        yield from scanner.blanks()
        if (yield from scanner.accept(closer)) or (not comma and (yield from scanner.sees(*self._enders))):
            return False
        if not (first or comma):
            raise Malformed
        return True

    def key(self, schema: Schema) -> Reading[str]:
        """Reads a key and its colon."""
        scanner = self._scanner
        if quote := (yield from scanner.accept(*QUOTES)):
            key = yield from self.whole_string(quote)
            yield from scanner.blanks()
        else:
            start = scanner.position
            run = yield from scanner.span(_BARE_KEY)
            key = run.partition(":")[0]
            longest, _, rest = run.rpartition(":")
            if longest and not schema.declares(key) and (not rest.strip() or _scalar(rest)[1] != "string"):
                key = longest  # the key has colons of its own
            scanner.rewind(start + len(key))
            key = key.strip()
        yield from scanner.expect(":")
        return key

    def whole_string(self, quote: str) -> Reading[str]:
        pieces: list[str] = []
        yield from self.string(quote, pieces.append)
        return "".join(pieces)

    def string(self, quote: str, sink: Sink) -> Reading[None]:
        """Reads a string from after its opening quote."""
        scanner = self._scanner
        markers = (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
        while scanner.take(len((yield from scanner.until(markers, sink)))) != quote:
            sink((yield from self._escape()))

    def _escape(self) -> Reading[str]:
        scanner = self._scanner
        if (yield from scanner.peek()) in _ESCAPES:
            return _ESCAPES[scanner.take(1)]
        units = yield from self._code_unit("u")
        if not units:
            return "\\"  # as in a regex or a Windows path, where the model meant the backslash
        if 0xD8 <= units[0] <= 0xDB:
            units += yield from self._code_unit("\\u")
        return units.decode("utf-16-be", errors="replace")

    def _code_unit(self, prefix: str) -> Reading[bytes]:
        scanner = self._scanner
        start = scanner.position
        if (yield from scanner.accept(prefix)) and len(digits := (yield from scanner.span(_HEX))) == 4:
            return bytes.fromhex(digits)
        scanner.rewind(start)
        return b""

    def _items(self, schema: Schema, depth: int) -> Reading[None]:
        self._write("[")
        first = True
        while (yield from self.has_more("]", first=first)):
            self._write("" if first else ", ")
            yield from self.value(schema.item, depth + 1)
            first = False
        self._write("]")

    def _word(self, schema: Schema) -> Reading[None]:
        pieces: list[str] = []
        yield from self._scanner.until((",", "}", "]", "\n", "<", '"'), pieces.append)
        word = "".join(pieces).strip()
        if not word:
            raise Malformed
        # Where strings have quotes, a bare null is not the word.
        text = Text(self._write, schema, ANY_TYPE) if word == "null" else Text.bare(self._write, schema)
        text.add(word)
        text.close()
