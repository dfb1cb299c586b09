"""A request's tools, checked, and which of them the model may or must call."""

import json
import re
from typing import Any, Literal

from msgspec import Struct

from paceline.parsers.schemas import resolve
from paceline.server.errors import RequestError
from paceline.server.prompts.messages import depth_of
from paceline.server.prompts.options import ChatOptions, Json, checked
from paceline.server.settings import Limits

_NAME = re.compile(r"""[^\s<>{}"'\\]{1,256}""")
"""What every call syntax can hold."""
INLINING_FACTOR = 16


class Function(Struct):
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Struct):
    function: Function
    type: Literal["function"] = "function"


class _Allowed(Struct):
    tools: list[_Tool]
    mode: Literal["auto", "required"] = "auto"


class _Choice(Struct):
    type: Literal["function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: _Allowed | None = None


class Toolbox(Struct, frozen=True):
    callable: list[Function]
    required: bool
    single: bool


def read_tools(options: ChatOptions, limits: Limits) -> Toolbox:
    if len(options.tools or []) > limits.max_tools:
        raise RequestError(f"There may be at most {limits.max_tools} tools.", "tools")
    functions = {}
    for index, tool in enumerate(checked(options.tools or [], list[_Tool], "tools")):
        if not _NAME.fullmatch(tool.function.name):
            rule = "1 to 256 characters, without spaces, quotes, backslashes, braces or angle brackets"
            raise RequestError(f"tools[{index}].function.name must be {rule}.", "tools")
        check_size(tool.function.parameters, limits, f"tools[{index}].function.parameters", "tools")
        functions[tool.function.name] = tool.function

    names, required, single = _read_choice(options.tool_choice or "auto", list(functions))
    if unknown := [name for name in names if name not in functions]:
        raise RequestError(f"tool_choice names `{unknown[0][:100]}`, which is not among the tools.", "tool_choice")
    if required and not names:
        raise RequestError("tool_choice requires a call, but there are no tools.", "tool_choice")
    return Toolbox(
        [functions[name] for name in dict.fromkeys(names)], required, single or not options.parallel_tool_calls
    )


def _read_choice(given: str | Json, names: list[str]) -> tuple[list[str], bool, bool]:
    if given in ("none", "auto", "required"):
        return [] if given == "none" else names, given == "required", False
    choice = _Choice() if isinstance(given, str) else checked(given, _Choice, "tool_choice")
    if choice.function:
        return [choice.function.name], True, True
    if allowed := choice.allowed_tools:
        return [tool.function.name for tool in allowed.tools], allowed.mode == "required", False
    forms = '"none", "auto", "required" or {"type": "function", "function": {"name": ...}}'
    raise RequestError(f"tool_choice must be {forms}.", "tool_choice")


def check_size(schema: Any, limits: Limits, what: str, param: str) -> None:
    if depth_of(schema) > limits.max_schema_depth:
        raise RequestError(f"{what} is nested more than {limits.max_schema_depth} levels deep.", param)
    if len(json.dumps(schema, ensure_ascii=False, separators=(",", ":")).encode()) > limits.max_schema_bytes:
        raise RequestError(f"{what} is larger than {limits.max_schema_bytes} bytes.", param)


def flattened(tool: Json) -> Json:
    """A tool in the subset of JSON Schema that Gemma's declarations can show: no references, one type a value."""
    root = tool["function"].get("parameters")
    if not root:
        return tool
    room = INLINING_FACTOR * len(json.dumps(root))  # references can multiply a schema without bound

    def flatten(node: Any, open_references: tuple[str, ...]) -> Json:
        nonlocal room
        if not isinstance(node, dict):
            return {}
        node = {key: value for key, value in node.items() if key not in ("$defs", "definitions")}
        if (reference := node.pop("$ref", None)) and room > 0 and len(open_references) < 8:
            target = resolve(reference, root)
            room -= len(json.dumps(target))
            inlined = {} if reference in open_references else flatten(target, (*open_references, reference))
            return (inlined or {"type": "object"}) | flatten(node, open_references)
        if reference:
            node.setdefault("type", "object")
        if isinstance(node.get("properties"), dict):
            node["properties"] = {key: flatten(child, open_references) for key, child in node["properties"].items()}
        for key in ("items", "additionalProperties"):
            if isinstance(node.get(key), dict):
                node[key] = flatten(node[key], open_references)
        for key in ("allOf", "anyOf", "oneOf"):
            if isinstance(node.get(key), list):
                parts = [flatten(part, open_references) for part in node.pop(key)]
                node = _merged([*parts, node]) if key == "allOf" else _union(parts) | node
        if isinstance(node.get("type"), list):
            node = _union([{"type": name} for name in node.pop("type")]) | node
        if isinstance(node.get("const"), str):
            node["enum"] = [node.pop("const")]
        if (
            "type" not in node
            and isinstance(choices := node.get("enum"), list)
            and all(isinstance(c, str) for c in choices)
        ):
            node["type"] = "string"
        return node

    return tool | {"function": tool["function"] | {"parameters": {"type": "object"} | flatten(root, ())}}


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
