"""Grammars for tool calls, in each model's own syntax."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from paceline.parsers import calls
from paceline.parsers.values import GEMMA_QUOTE
from paceline.server.prompts.arguments import NeedsJson, ToolSchema
from paceline.server.prompts.lark import Lark
from paceline.server.prompts.options import Json

_PLAIN_KEY = re.compile(r"[\w.$@-]{1,200}")
_Parameter = Callable[[str, list[str], list[Json], list[Json]], str]
"""Writes one parameter's rule from its key, its fixed strings, its schemas of free strings and its other schemas."""


@dataclass(frozen=True)
class Syntax:
    """A run of calls is `opener`, then bodies with `separator` between them, then `closer`."""

    opener: str
    body: Callable[[Lark, str, ToolSchema], str]
    separator: str
    closer: str


def _json_body(lark: Lark, name: str, schema: ToolSchema) -> str:
    head = f'"name": {json.dumps(name, ensure_ascii=False)}, "arguments": '
    return f'{lark.text(head)} {schema.json(schema.root)} "}}"'


def _hermes_body(lark: Lark, name: str, schema: ToolSchema) -> str:
    return lark.text("\n{") + f" {_json_body(lark, name, schema)} " + lark.markup("\n" + calls.CALL_CLOSE)


def _words_and_rest(variants: list[Json]) -> tuple[list[str], list[Json]]:
    words = [variant["const"] for variant in variants if isinstance(variant.get("const"), str)]
    return words, [variant for variant in variants if not isinstance(variant.get("const"), str)]


def _tagged(lark: Lark, schema: ToolSchema, parameter: _Parameter, *, if_none: str = "") -> str:
    with suppress(NeedsJson):
        rules = []
        for key, node, required in schema.parameters():
            if not _PLAIN_KEY.fullmatch(key):
                raise NeedsJson
            words, variants = _words_and_rest(schema.variants(node))
            strings = [variant for variant in variants if variant.get("type") == "string"]
            others = [variant for variant in variants if variant.get("type") != "string"]
            rules.append(lark.rule(parameter(key, words, strings, others)) + ("" if required else "?"))
        return " ".join(rules) or if_none
    return schema.json(schema.root) + " " + lark.text("\n")


def _qwen_body(lark: Lark, name: str, schema: ToolSchema) -> str:
    end = f"\n{calls.PARAMETER_CLOSE}\n"

    def parameter(key: str, words: list[str], strings: list[Json], others: list[Json]) -> str:
        values = [lark.one_of([word + end for word in words])] if words else []
        values += [lark.until(end, *schema.string_patterns(node)) for node in strings]
        values += [f"{schema.json({'anyOf': others})} {lark.text(end)}"] if others else []
        return lark.text(f"{calls.PARAMETER_OPEN}{key}>\n") + " " + lark.either(*values)

    head, tail = f"\n{calls.FUNCTION_OPEN}{name}>\n", f"{calls.FUNCTION_CLOSE}\n{calls.CALL_CLOSE}"
    return f"{lark.text(head)} {_tagged(lark, schema, parameter)} {lark.markup(tail)}"


def _dsml_body(lark: Lark, name: str, schema: ToolSchema) -> str:
    end = calls.DSML_PARAMETER_CLOSE + "\n"

    def parameter(key: str, words: list[str], strings: list[Json], others: list[Json]) -> str:
        values = [f"{lark.one_of(words)} {lark.markup(end)}"] if words else []
        values += [lark.until(end, *schema.string_patterns(node)) for node in strings]
        values = ['"true\\">" ' + lark.either(*values)] if values else []
        values += ['"false\\">" ' + f"{schema.json({'anyOf': others})} {lark.markup(end)}"] if others else []
        return lark.markup(f'{calls.DSML_PARAMETER_OPEN}{key}" string="') + " " + lark.either(*values)

    head, tail = f'{calls.DSML_INVOKE_OPEN}{name}">\n', calls.DSML_INVOKE_CLOSE + "\n"
    parameters = _tagged(lark, schema, parameter, if_none=lark.text("\n"))
    return f"{lark.markup(head)} {parameters} {lark.markup(tail)}"


class _GemmaValues:
    def __init__(self, lark: Lark, schema: ToolSchema) -> None:
        self._lark = lark
        self._schema = schema
        self._quote = lark.markup(GEMMA_QUOTE)
        self._rules: dict[int, str] = {}

    def value(self, node: Any) -> str:
        if id(node) not in self._rules:
            name = self._rules[id(node)] = self._lark.reserve()
            try:
                words, variants = _words_and_rest(self._schema.variants(node))
                body = " | ".join([*([self._quoted(words)] if words else []), *map(self._variant, variants)])
            except NeedsJson:
                body = self._schema.json(node)
            self._lark.rule(body, name)
        return self._rules[id(node)]

    def _variant(self, node: Json) -> str:
        kind = node.get("type")
        if kind == "string":
            return f"{self._quote} {self._lark.until(GEMMA_QUOTE, *self._schema.string_patterns(node))}"
        with suppress(NeedsJson):
            if kind == "object":
                return self.object(self._schema.members(node))
            if kind == "array":
                return self._array(*self._schema.item(node))
        return self._schema.json(node)

    def _quoted(self, words: list[str]) -> str:
        return f"{self._quote} {self._lark.one_of(words)} {self._quote}"

    def _array(self, item: Any, least: int, most: int | None) -> str:
        if most == 0:
            return '"[" "]"'
        value = self.value(item)
        more = "" if most == 1 else f'("," {value}){{{max(least - 1, 0)},{"" if most is None else most - 1}}}'
        return f'"[" ({value} {more}){"" if least else "?"} "]"'

    def object(self, members: list[tuple[str, Any, bool]]) -> str:
        """Keys come sorted, as the model has always seen them."""
        lark = self._lark
        first = later = '"}"'  # the rest of the object, before any member has been written and after one has
        for key, node, required in sorted(members, key=lambda member: member[0].lower(), reverse=True):
            label = lark.text(key + ":") if _PLAIN_KEY.fullmatch(key) else f'{self._quoted([key])} ":"'
            rest = lark.rule(f"{label} {self.value(node)} {later}")
            first = rest if required else lark.either(rest, first)
            later = lark.rule(f'"," {rest}' if required else f'"," {rest} | {later}')
        return f'"{{" {first}'


def _gemma_body(lark: Lark, name: str, schema: ToolSchema) -> str:
    try:
        arguments = _GemmaValues(lark, schema).object(schema.parameters())
    except NeedsJson:
        arguments = schema.json(schema.root)
    return f"{lark.text('call:' + name)} {arguments} {lark.markup(calls.GEMMA_CLOSE)}"


SYNTAXES = {
    "json": Syntax("{", _json_body, "\n{", ""),
    "hermes": Syntax(calls.CALL_OPEN, _hermes_body, "\n" + calls.CALL_OPEN, ""),
    "qwen3_coder": Syntax(calls.CALL_OPEN, _qwen_body, "\n" + calls.CALL_OPEN, ""),
    "gemma4": Syntax(calls.GEMMA_OPEN, _gemma_body, calls.GEMMA_OPEN, ""),
    "deepseek_v32": Syntax(calls.DSML_CALLS_OPEN + "\n", _dsml_body, "", calls.DSML_CALLS_CLOSE),
}
