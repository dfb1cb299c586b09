"""One streaming machine for reasoning and tool calls.

    parser = Parser(TOOL_FORMATS["hermes"], REASONING_FORMATS["qwen3"], {"get_time": {"type": "object"}})
    events = parser.feed(text)            # any number of times, with any chunking
    events += parser.finish(cut=False)    # cut: the reply ended at a limit on length
    reply = fold(events)

The server gets its parsers from `paceline.server.prompts.Chat.parser`.
"""

from paceline.parsers.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning, Reply, ToolCall, fold
from paceline.parsers.formats import PLAIN_JSON, REASONING_FORMATS, TOOL_FORMATS, ReasoningFormat, ToolFormat
from paceline.parsers.machine import Parser

__all__ = [
    "PLAIN_JSON",
    "REASONING_FORMATS",
    "TOOL_FORMATS",
    "Arguments",
    "CallEnd",
    "CallStart",
    "Content",
    "Event",
    "Parser",
    "Reasoning",
    "ReasoningFormat",
    "Reply",
    "ToolCall",
    "ToolFormat",
    "fold",
]
