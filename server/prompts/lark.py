"""Writes grammars in llguidance's dialect of Lark."""

import json
import re
from typing import Any

from paceline.server.prompts.options import Json

ANY_TEXT = "/(?s:.*)/"
_OPTIONS = '%llguidance {"no_forcing": true}'
"""Forcing would spell fixed text such as `<td>` with its added token, which the same grammar then refuses."""


class GrammarTooLarge(Exception):
    pass


class Lark:
    """Methods return expressions, for use in later rules."""

    def __init__(self, special_ids: dict[str, int], max_size: int) -> None:
        """Text in a grammar never matches a special token, so those in `special_ids` are written as ids."""
        self._special_ids = special_ids
        self._specials = re.compile(f"({'|'.join(map(re.escape, special_ids)) or '(?!)'})")
        self._room = max_size
        self._lines: list[str] = []
        self._names = 0
        self._subgrammars: list[Json] = []

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._names += 1
        return f"r{self._names}"

    def rule(self, body: str, name: str = "", *, lazy: bool = False) -> str:
        name = name or self.reserve()
        self._room -= len(body)
        if self._room < 0:
            raise GrammarTooLarge
        self._lines.append(f"{name}{'[lazy]' if lazy else ''}: {body or self.text('')}")
        return name

    def terminal(self, body: str) -> str:
        return self.rule(body, self.reserve().upper())

    def either(self, *choices: str) -> str:
        return self.rule(" | ".join(choices))

    @staticmethod
    def text(text: str) -> str:
        return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")

    def one_of(self, texts: list[str]) -> str:
        """One lexeme, since llguidance limits how many may compete."""
        return self.terminal(" | ".join(map(self.text, texts)))

    def markup(self, text: str) -> str:
        pieces = filter(None, self._specials.split(text))
        return " ".join(f"<[{self._special_ids[p]}]>" if p in self._special_ids else self.text(p) for p in pieces)

    def until(self, end: str, *patterns: str) -> str:
        """Free text that matches all of `patterns`, then the markup `end`."""
        before, *special = self._specials.split(end, maxsplit=1)
        if patterns and not special:
            patterns += (f"~({ANY_TEXT} {self.text(end.rstrip())} {ANY_TEXT})",)
        if not patterns and not special and end.startswith("\n") and end.endswith("\n"):
            # Within a line this needs no search for `end`, which would make llguidance walk the whole vocabulary.
            line = r"/[^\n]*/"
            return self.terminal(f'{line} ("\\n" ({line} & ~{self.text(end.strip())}))* {self.text(end)}')
        body = self.terminal(" & ".join(patterns) or ANY_TEXT)
        lexeme = self.terminal(f"{body} {self.text(before)}") if before else body
        return f"{lexeme} {self.markup(''.join(special))}" if special else self.rule(lexeme, lazy=True)

    def json(self, schema: Any) -> str:
        return self.rule(f"%json {json.dumps(schema, ensure_ascii=False)}")

    def include(self, source: str) -> str:
        name = f"g{len(self._subgrammars)}"
        self._subgrammars.append({"name": name, "lark_grammar": source})
        return self.rule(f"@{name}")

    def finish(self, start: str) -> str:
        main = {"name": "main", "lark_grammar": "\n".join([_OPTIONS, f"start: {start}", *self._lines])}
        return json.dumps({"grammars": [main, *self._subgrammars]})
