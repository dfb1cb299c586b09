"""Rewrites a tool into the subset of JSON Schema that Gemma's declarations can show."""

import json
from typing import Any

from paceline.parsers.schemas import resolve
from paceline.server.prompts.options import Json

INLINING_FACTOR = 16
"""References can multiply a schema without bound. Past this growth they are shown as plain objects."""
MAX_DEPTH = 32


def flattened(tool: Json) -> Json:
    if not (root := tool["function"].get("parameters")):
        return tool
    parameters = {"type": "object"} | _Flattener(root).flatten(root, 0)
    return {**tool, "function": {**tool["function"], "parameters": parameters}}


class _Flattener:
    def __init__(self, root: Json) -> None:
        self._root = root
        self._room = INLINING_FACTOR * len(json.dumps(root))
        self._open_references: list[Any] = []

    def flatten(self, schema: Any, depth: int) -> Json:
        if not isinstance(schema, dict):
            return {}
        node: Json = {key: value for key, value in schema.items() if key not in ("$defs", "definitions")}
        if isinstance(node.get("properties"), dict):
            node["properties"] = {key: self.flatten(child, depth + 1) for key, child in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = self.flatten(node[key], depth + 1)
        for key in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(key), list):
                parts = [self.flatten(part, depth + 1) for part in node.pop(key)]
                node = _merged([*parts, node]) if key == "allOf" else _union(parts) | node
        if isinstance(node.get("type"), list):
            node = _union([{"type": name} for name in node.pop("type")]) | node
        if isinstance(node.get("const"), str):
            node["enum"] = [node.pop("const")]
        if isinstance(choices := node.get("enum"), list) and all(isinstance(choice, str) for choice in choices):
            node.setdefault("type", "string")
        return _merged([self._inlined(node.pop("$ref"), depth), node]) if "$ref" in node else node

    def _inlined(self, reference: Any, depth: int) -> Json:
        if reference in self._open_references or self._room < 0 or depth > MAX_DEPTH:
            return {"type": "object"}
        target = resolve(reference, self._root)
        self._room -= len(json.dumps(target))
        self._open_references.append(reference)
        inlined = self.flatten(target, depth + 1)
        self._open_references.pop()
        return inlined


def _merged(parts: list[Json]) -> Json:
    merged = {key: value for part in parts for key, value in part.items()}
    if groups := [part["properties"] for part in parts if isinstance(part.get("properties"), dict)]:
        merged["properties"] = {key: value for group in groups for key, value in group.items()}
    if lists := [part["required"] for part in parts if isinstance(part.get("required"), list)]:
        merged["required"] = [key for keys in lists for key in keys]
    return merged


def _union(parts: list[Json]) -> Json:
    values = [part for part in parts if part.get("type") != "null"]
    nullable = {"nullable": True} if len(values) < len(parts) else {}
    return (values[0] if len(values) == 1 else {"anyOf": values}) | nullable
