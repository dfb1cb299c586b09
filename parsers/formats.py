"""The syntaxes that models write, under the names that `--tool-call-parser` and `--reasoning-parser` take."""

from collections.abc import Callable
from dataclasses import dataclass

from paceline.parsers import calls
from paceline.parsers.scanner import Reading


@dataclass(frozen=True)
class ToolFormat:
    name: str
    openers: tuple[str, ...]
    """What a call starts with: first the proper marker, then what is left when the model forgets it."""
    read: Callable[[calls.Call], Reading[None]]


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""
    """A word that the model writes after the opener."""
    recurs: bool = False
    """Whether a block may open anywhere, rather than only at the start of a reply."""


_QWEN_XML = ToolFormat("qwen3_coder", (calls.CALL_OPEN, calls.FUNCTION_OPEN), calls.read_qwen_xml)
TOOL_FORMATS = {
    "gemma4": ToolFormat("gemma4", (calls.GEMMA_OPEN,), calls.read_gemma),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "hermes": ToolFormat("hermes", (calls.CALL_OPEN,), calls.read_hermes),
    "deepseek_v32": ToolFormat("deepseek_v32", (calls.DSML,), calls.read_dsml),
}
PLAIN_JSON = ToolFormat("json", ("{",), calls.read_json)
"""What a grammar makes a model write that has no syntax of its own."""

_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought", recurs=True),
    "qwen3": _THINK,
    "deepseek_v3": _THINK,
}
