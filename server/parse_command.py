"""`paceline parse`: runs recorded model output through the server's parser."""

import argparse
import json
import re
import sys
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from paceline.parsers import REASONING_FORMATS, TOOL_FORMATS, Parser, fold

Format = TypeVar("Format")


class _Function(msgspec.Struct):
    name: str
    parameters: Any = None


class _Tool(msgspec.Struct):
    function: _Function


class Case(msgspec.Struct):
    output: str
    id: Any = None
    tool_parser: str | None = None
    reasoning_parser: str | None = None
    tools: list[_Tool] | None = None
    starts_in_reasoning: bool = False
    finish_reason: str | None = None
    kind: str | None = None

    @property
    def cut(self) -> bool:
        """Output that says nothing of how it ended may have been cut off."""
        if self.finish_reason:
            return self.finish_reason == "length"
        return self.kind is None or self.kind.startswith("output cut off")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Reads JSON lines with `output`, `tool_parser`, `reasoning_parser`, `tools` and `starts_in_reasoning` from "
        "standard input, and prints each one's `reasoning`, `content` and `tool_calls`."
    )
    parser.add_argument("--chunk", type=_size, default=0, metavar="N", help="feed N characters at a time (0: all)")


def run(args: argparse.Namespace) -> int:
    status = 0
    for number, line in enumerate(sys.stdin.buffer, 1):
        try:
            if not (text := line.decode("utf-8-sig").strip()):
                continue
            result = parse(msgspec.json.decode(text, type=Case), args.chunk)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            print(f"Line {number}: {error}", file=sys.stderr)
            result, status = {"error": str(error)}, 1
        sys.stdout.buffer.write(json.dumps(result, ensure_ascii=False).encode() + b"\n")
        sys.stdout.buffer.flush()
    return status


def parse(case: Case, chunk: int = 0) -> dict[str, Any]:
    parser = Parser(
        _named(TOOL_FORMATS, case.tool_parser, "tool_parser"),
        _named(REASONING_FORMATS, case.reasoning_parser, "reasoning_parser"),
        {tool.function.name: tool.function.parameters for tool in case.tools or []},
        in_reasoning=case.starts_in_reasoning,
    )
    size = chunk or len(case.output) or 1
    events = [event for at in range(0, len(case.output), size) for event in parser.feed(case.output[at : at + size])]
    reply = fold(events + parser.finish(cut=case.cut))
    return ({} if case.id is None else {"id": case.id}) | {
        "reasoning": reply.reasoning or None,
        "content": reply.content or None,
        "tool_calls": [{"name": call.name, "arguments": json.loads(call.arguments)} for call in reply.tool_calls],
    }


def _named(formats: Mapping[str, Format], name: str | None, field: str) -> Format | None:
    if name and name not in formats:
        raise ValueError(f"`{field}` must be one of {', '.join(formats)}")
    return formats[name] if name else None


def _size(text: str) -> int:
    if not re.fullmatch("[0-9]+", text):
        raise argparse.ArgumentTypeError("must be a whole number, 0 or more")
    return int(text)
