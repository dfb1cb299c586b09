"""The syntaxes that models write, under the names that `--tool-call-parser` and `--reasoning-parser` take."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from paceline.parsers import calls
from paceline.parsers.scanner import Reading
from paceline.parsers.values import GEMMA_QUOTE


@dataclass(frozen=True)
class ToolFormat:
    name: str
    openers: tuple[str, ...]
    """What a call starts with: first the proper marker, then what is left when the model forgets it."""
    read: Callable[[calls.Call], Reading[None]]
    markers: tuple[str, ...] = ()
    """The markup that may be, or hold, special tokens."""

    def strict(self) -> "ToolFormat":
        """Under a grammar, only the proper opener leads to arguments that were checked."""
        return replace(self, openers=self.openers[:1])


@dataclass(frozen=True)
class ReasoningFormat:
    opener: str
    closer: str
    label: str = ""
    """A word that the model writes after the opener."""
    recurs: bool = False
    """Whether a block may open anywhere, rather than only at the start of a reply."""


_QWEN_MARKERS = (calls.CALL_OPEN, calls.CALL_CLOSE)
_QWEN_XML = ToolFormat("qwen3_coder", (calls.CALL_OPEN, calls.FUNCTION_OPEN), calls.read_qwen_xml, _QWEN_MARKERS)
TOOL_FORMATS = {
    "gemma4": ToolFormat(
        "gemma4", (calls.GEMMA_OPEN,), calls.read_gemma, (calls.GEMMA_OPEN, calls.GEMMA_CLOSE, GEMMA_QUOTE)
    ),
    "qwen3_coder": _QWEN_XML,
    "qwen3_xml": _QWEN_XML,
    "hermes": ToolFormat("hermes", (calls.CALL_OPEN,), calls.read_hermes, _QWEN_MARKERS),
    "deepseek_v32": ToolFormat("deepseek_v32", (calls.DSML,), calls.read_dsml, (calls.DSML,)),
}
PLAIN_JSON = ToolFormat("json", ("{",), calls.read_json)
"""What a grammar makes a model write that has no syntax of its own."""

_THINK = ReasoningFormat("<think>", "</think>")
REASONING_FORMATS = {
    "gemma4": ReasoningFormat("<|channel>", "<channel|>", label="thought", recurs=True),
    "qwen3": _THINK,
    "deepseek_v3": _THINK,
}
