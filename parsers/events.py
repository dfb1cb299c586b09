"""What a parser reports, and the whole reply as the fold of those reports."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Content(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    index: int
    """Counts the reply's calls from 0. Calls never overlap."""
    name: str


class Arguments(Struct, frozen=True):
    """A fragment of a call's JSON object. Joined, the fragments parse only once `CallEnd` has come."""

    index: int
    text: str


class CallEnd(Struct, frozen=True):
    """Never comes for a call that was cut off or malformed, and such a call must not be run."""

    index: int


Event = Reasoning | Content | CallStart | Arguments | CallEnd


class ToolCall(Struct, frozen=True):
    name: str
    arguments: str


class Reply(Struct, frozen=True):
    reasoning: str
    content: str
    tool_calls: list[ToolCall]
    """Finished calls only."""


def fold(events: Iterable[Event]) -> Reply:
    reasoning, content, calls = [], [], []
    names: dict[int, str] = {}
    fragments: defaultdict[int, list[str]] = defaultdict(list)
    for event in events:
        match event:
            case Reasoning(text):
                reasoning.append(text)
            case Content(text):
                content.append(text)
            case CallStart(index, name):
                names[index] = name
            case Arguments(index, text):
                fragments[index].append(text)
            case CallEnd(index):
                calls.append(ToolCall(names[index], "".join(fragments[index])))
    return Reply("".join(reasoning), "".join(content), calls)
