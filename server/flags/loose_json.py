"""Reads JSON that a web page or a shell has damaged: its quotes curled, escaped, single or eaten."""

import json
import re
from typing import Any

MAX_DEPTH = 32
_STRAIGHT = str.maketrans("“”„″‘’‚′\u00a0", "\"\"\"\"'''' ")
_PYTHON = {"True": True, "False": False, "None": None}
_DOUBLE_QUOTED = re.compile(r'"(?:\\.|[^"\\])*"')
_SINGLE_QUOTED = re.compile(r"'([^']*)'")
_BARE_KEY = re.compile(r"""[^\s{}\[\],:"']+""")
_BARE_VALUE = re.compile(r"""[^{}\[\],"']+""")
_SPACE = re.compile(r"\s*")


def loads(text: str) -> Any:
    """Valid JSON is never repaired, so curly quotes inside its strings stay."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    mended = text.translate(_STRAIGHT).strip()
    if len(mended) > 1 and mended[0] == mended[-1] and mended[0] in "'\"":
        mended = mended[1:-1]
    if re.match(r'[{\[\s]*\\"', mended):
        mended = mended.replace('\\"', '"')
    scanner = _Scanner(mended)
    value = scanner.value(MAX_DEPTH)
    scanner.take(_SPACE)
    if scanner.at < len(mended):
        raise scanner.expected("the end")
    return value


def load_object(text: str) -> dict[str, Any]:
    match loads(text):
        case dict(members):
            return members
    raise ValueError(f"""expected a JSON object such as '{{"key": 1}}', not {text!r}""")


def scalar(word: str) -> Any:
    """A number, boolean or null if the word spells one, and else the word."""
    try:
        return json.loads(word)
    except ValueError:
        return _PYTHON.get(word, word)


class _Scanner:
    def __init__(self, text: str) -> None:
        self.text = text
        self.at = 0

    def value(self, depth: int) -> Any:
        if depth == 0:
            raise ValueError(f"the JSON nests more than {MAX_DEPTH} deep")
        if self.skip("{"):
            members = {}
            while not self.skip("}"):
                key = self.key()
                members[key] = self.value(depth - 1)
                self.separator("}")
            return members
        if self.skip("["):
            items = []
            while not self.skip("]"):
                items.append(self.value(depth - 1))
                self.separator("]")
            return items
        if (string := self.quoted()) is not None:
            return string
        bare = self.take(_BARE_VALUE)
        # A further "key:" inside a bare value means that a comma is missing.
        if not bare or re.search(r"\s\w+:", bare[0]):
            raise self.expected("',' between members" if bare else "a value")
        return scalar(bare[0].strip())

    def key(self) -> str:
        key = self.quoted()
        if key is None:
            if not (bare := self.take(_BARE_KEY)):
                raise self.expected("a key")
            key = bare[0]
        if not self.skip(":"):
            raise self.expected("':'")
        return key

    def quoted(self) -> str | None:
        if match := self.take(_DOUBLE_QUOTED):
            return str(json.loads(match[0]))
        match = self.take(_SINGLE_QUOTED)
        return match[1] if match else None

    def separator(self, closer: str) -> None:
        if not self.skip(",") and not self.text.startswith(closer, self.at):
            raise self.expected(f"',' or '{closer}'")

    def skip(self, mark: str) -> bool:
        self.take(_SPACE)
        found = self.text.startswith(mark, self.at)
        self.at += found
        return found

    def take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        match = pattern.match(self.text, self.at)
        if match:
            self.at = match.end()
        return match

    def expected(self, what: str) -> ValueError:
        seen = self.text[max(0, self.at - 40) : self.at]
        return ValueError(f"cannot read the JSON: expected {what} after {seen!r}. Put it in single quotes")
