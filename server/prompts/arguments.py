"""Takes a tool's schema apart, for call syntaxes that are not JSON."""

import json
import re
from collections.abc import Callable
from typing import Any

import msgspec
from llguidance import LLMatcher, regex_to_lark

from paceline.engine.grammar import ConstraintError
from paceline.parsers.schemas import MAX_INDIRECTIONS, resolve
from paceline.server.prompts.lark import Lark
from paceline.server.prompts.options import Json
from paceline.server.prompts.tools import Function

_COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
_KEYWORDS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {"items", "minItems", "maxItems", "prefixItems", "uniqueItems", "contains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "unevaluatedProperties"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
_GENERAL = {"not", "if"}
_CONSTRAINTS = _COMBINERS.union(_GENERAL, {"type", "enum", "const"}, *_KEYWORDS.values())
_ANCHOR = re.compile(r"(?<![\\\[])\^|(?<!\\)\$")
MAX_VARIANTS = 256


class NeedsJson(Exception):
    """Only llguidance's JSON compiler can enforce this part of a schema. The parsers read JSON in every syntax."""


class _WellTyped(msgspec.Struct, rename="camel"):
    """The keywords read here. llguidance lets a wrong type pass where it has no use for the keyword."""

    type: str | list[str] = ""
    enum: list[Any] = []
    any_of: list[Any] = []
    one_of: list[Any] = []
    all_of: list[Any] = []
    properties: Json = {}
    pattern: str = ""
    min_length: int = 0
    max_length: int = 0
    min_items: int = 0
    max_items: int = 0


class ToolSchema:
    """For a tool that is not strict, keywords that cannot be enforced are ignored."""

    def __init__(self, function: Function, lark: Lark) -> None:
        self._lark = lark
        self._strict = bool(function.strict)
        self.root: Json = {"type": "object"} | (function.parameters or {"properties": {}})
        declared = self.root.get("properties")
        if isinstance(declared, dict) and not _COMBINERS & self.root.keys() and _all_within(self.root, declared):
            self.root.setdefault("additionalProperties", False)
        problem = self._problem()
        if problem and not self._strict:  # patterns often use lookahead, which llguidance lacks
            self.root = _rewritten(self.root, "pattern", lambda _: None)
            problem = self._problem()
        if problem:
            raise ConstraintError(f"in the schema of `{function.name}`, {problem}")

    def _problem(self) -> str:
        """The other methods rely on there being none."""
        if self.root["type"] != "object":
            return "its type is not `object`"
        whole = LLMatcher.grammar_from_json_schema(self._standalone(self.root))
        failed, problems = LLMatcher.validate_grammar_with_warnings(whole)
        return problems[0].splitlines()[0] if failed else ""

    def _standalone(self, node: Any) -> Json:
        """`node` as a schema of its own, spaced as the templates write JSON."""
        schema = dict(node) if isinstance(node, dict) else {"allOf": [node]}
        if node is not self.root and '"$ref"' in json.dumps(schema):
            schema = _rebased(schema) | {"$defs": {"root": _rebased(self.root)}}
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
        return schema | {"x-guidance": spacing | {"lenient": not self._strict, "coerce_one_of": not self._strict}}

    def json(self, node: Any) -> str:
        return self._lark.json(self._standalone(node))

    def variants(self, node: Any) -> list[Json]:
        """`node` as a union of schemas that each have one `type`, or a `const`."""
        found: list[Json] = []
        self._gather(node, found, 0)
        return found

    def _gather(self, node: Any, found: list[Json], depth: int) -> None:
        node = {} if node is True else node
        try:
            msgspec.convert(node, _WellTyped)
        except msgspec.ValidationError:
            raise NeedsJson from None
        if depth > MAX_INDIRECTIONS:
            raise NeedsJson
        constraints = _CONSTRAINTS & node.keys()
        if constraints & _COMBINERS:
            if len(constraints) > 1 or ("oneOf" in node and self._strict) or len(node.get("allOf", ())) > 1:
                raise NeedsJson
            (keyword,) = constraints
            for part in [resolve(node[keyword], self.root)] if keyword == "$ref" else node[keyword]:
                self._gather(part, found, depth + 1)
        elif constraints & {"enum", "const"}:
            self._require_only(node, constraints - {"enum", "const", "type"})
            found += [{"const": value} for value in ([node["const"]] if "const" in node else node["enum"])]
        else:
            self._require_only(node, _GENERAL)
            types = node.get("type") or ["string", "number", "boolean", "null", "array", "object"]
            found += [node | {"type": name} for name in (types if isinstance(types, list) else [types])]
        if not found or (depth and len(found) > MAX_VARIANTS):
            raise NeedsJson

    def _require_only(self, node: Json, unenforced: set[str]) -> None:
        if self._strict and unenforced & node.keys():
            raise NeedsJson

    def string_patterns(self, node: Json) -> list[str]:
        self._require_only(node, {"format"})
        patterns = []
        if "minLength" in node or "maxLength" in node:
            most = node.get("maxLength", "")
            patterns.append(f"/(?s:.){{{node.get('minLength', 0)},{most}}}/")
        if pattern := node.get("pattern"):
            inner = pattern.removeprefix("^")
            inner = inner if inner.endswith("\\$") else inner.removesuffix("$")
            if _ANCHOR.search(inner):
                self._require_only(node, {"pattern"})
            else:
                before, after = (
                    ("" if pattern.startswith("^") else "(?s:.*)"),
                    ("(?s:.*)" if pattern.endswith(inner) else ""),
                )
                patterns.append(f"/{before}(?:{regex_to_lark(inner, 'dw')}){after}/")
        return patterns

    def members(self, node: Json) -> list[tuple[str, Any, bool]]:
        """An object's keys, each with its schema and whether it is required."""
        self._require_only(node, _KEYWORDS["object"] - {"properties", "required", "additionalProperties"})
        properties = node.get("properties") or {}
        is_free_form = not properties and node.get("additionalProperties") is not False
        if node.get("type") != "object" or is_free_form or not _all_within(node, properties):
            raise NeedsJson
        required = set(node.get("required", ()))
        return [(key, child, key in required) for key, child in properties.items()]

    def parameters(self) -> list[tuple[str, Any, bool]]:
        variants = self.variants(
            {key: value for key, value in self.root.items() if key != "type" or "$ref" not in self.root}
        )
        if len(variants) > 1:
            raise NeedsJson
        return self.members(variants[0])

    def item(self, node: Json) -> tuple[Any, int, int | None]:
        """An array's item schema, and its least and greatest length."""
        self._require_only(node, _KEYWORDS["array"] - {"items", "minItems", "maxItems"})
        if not isinstance(node.get("items"), dict) or "prefixItems" in node:
            raise NeedsJson
        return node["items"], node.get("minItems", 0), node.get("maxItems")


def _all_within(node: Json, properties: Json) -> bool:
    required = node.get("required", [])
    return isinstance(required, list) and all(isinstance(key, str) and key in properties for key in required)


def _rebased(node: Json) -> Any:
    return _rewritten(node, "$ref", lambda path: "#/$defs/root" + path[1:] if path.startswith("#") else path)


def _rewritten(node: Any, keyword: str, change: Callable[[str], str | None]) -> Any:
    """A copy in which the text of every `keyword` is changed, or removed if `change` gives None."""
    if isinstance(node, list):
        return [_rewritten(child, keyword, change) for child in node]
    if not isinstance(node, dict):
        return node
    copy = {key: _rewritten(child, keyword, change) for key, child in node.items()}
    if isinstance(copy.get(keyword), str) and (changed := change(copy.pop(keyword))) is not None:
        copy[keyword] = changed
    return copy
