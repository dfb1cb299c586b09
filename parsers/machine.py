"""Splits a reply into reasoning, content and tool calls as it streams."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import groupby
from typing import Any

from paceline.parsers.calls import Call
from paceline.parsers.events import Arguments, CallEnd, CallStart, Content, Event, Reasoning
from paceline.parsers.formats import ReasoningFormat, ToolFormat
from paceline.parsers.prose import Prose
from paceline.parsers.scanner import Ended, Malformed, Reading, Scanner
from paceline.parsers.schemas import Schema


class Parser:
    """Parses one reply, which must be decoded with its special tokens but without its final stop token.

    `tools` maps names to parameter schemas; with none, nothing is a call. `single_call` drops all calls but the first.
    `structured` says that a grammar shapes the answer, so markers within it are data.
    """

    def __init__(
        self,
        tool_format: ToolFormat | None = None,
        reasoning_format: ReasoningFormat | None = None,
        tools: Mapping[str, Any] | None = None,
        *,
        in_reasoning: bool = False,
        single_call: bool = False,
        structured: bool = False,
    ) -> None:
        self.in_reasoning = in_reasoning and reasoning_format is not None
        """Whether the text fed so far ends inside reasoning."""
        self._tool_format = tool_format
        self._reasoning_format = reasoning_format
        self._tools = tools or {}
        self._single_call = single_call
        self._structured = structured
        self._openers = tool_format.openers if tool_format and tools else ()
        self._scanner = Scanner()
        self._events: list[Event] = []
        self._held: list[Event] | None = None
        """The events of calls that may yet turn out to be text."""
        self._calls_started = 0
        self._has_call = False
        self._quoted_until = 0
        self._reasoning = Prose(lambda text: self._events.append(Reasoning(text)))
        self._content = Prose(lambda text: self._events.append(Content(text)))
        self._reading = self._read() if self._openers or reasoning_format else None

    def feed(self, text: str) -> list[Event]:
        if self._reading is None:
            return [Content(text)] if text else []
        self._scanner.append(text)
        next(self._reading, None)
        events, self._events = self._events, []
        return _coalesced(events) if len(events) > 1 else events

    def finish(self, *, cut: bool = False) -> list[Event]:
        """Gives up what was held back. `cut` says that a limit ended the reply, rather than the model."""
        self._scanner.ended, self._scanner.cut = True, cut
        return self.feed("")

    def _read(self) -> Reading[None]:
        with suppress(Ended):
            if self._reasoning_format:
                yield from self._read_start(self._reasoning_format)
            while True:
                yield from self._read_prose()
        self._reasoning.finish()
        self._content.finish()

    def _read_start(self, reasoning: ReasoningFormat) -> Reading[None]:
        """The model may open reasoning, or close it, whatever the prompt did."""
        blanks = yield from self._scanner.blanks()
        if marker := (yield from self._scanner.sees(reasoning.opener, reasoning.closer)):
            yield from self._switch(reasoning, marker)
        elif blanks:
            self._prose.add(blanks)

    @property
    def _prose(self) -> Prose:
        return self._reasoning if self.in_reasoning else self._content

    def _read_prose(self) -> Reading[None]:
        """Reads up to the next marker, and acts on it."""
        scanner, prose, reasoning = self._scanner, self._prose, self._reasoning_format
        markers = self._openers
        if reasoning and self.in_reasoning:
            markers += (reasoning.closer,)
        elif reasoning and reasoning.recurs:
            markers += (reasoning.opener, reasoning.closer)
        marker = yield from scanner.until(markers, prose.add)
        if self._structured and not self.in_reasoning and not prose.is_empty:
            yield from scanner.until((), prose.add)
        elif marker in self._openers and scanner.position < self._quoted_until:
            prose.add(scanner.take(len(marker)))
        elif marker in self._openers and self._tool_format:
            yield from self._read_calls(self._tool_format, marker)
        elif prose.in_code and (not self.in_reasoning or (yield from scanner.sees(marker + "`"))):
            prose.add(scanner.take(len(marker)))
        elif reasoning:
            yield from self._switch(reasoning, marker)

    def _switch(self, reasoning: ReasoningFormat, marker: str) -> Reading[None]:
        self._scanner.take(len(marker))
        self.in_reasoning = marker == reasoning.opener
        self._reasoning.meet_markup()
        self._content.meet_markup()
        if self.in_reasoning and reasoning.label:
            start = self._scanner.position
            if (yield from self._scanner.accept(reasoning.label)) and (yield from self._scanner.peek()).isalpha():
                self._scanner.rewind(start)

    def _read_calls(self, tool_format: ToolFormat, opener: str) -> Reading[None]:
        """Reads a call, or goes back to its start and marks it as text.

        A call in reasoning, in code, in mid-sentence or to an unknown tool may be a quotation. It is held back, with
        the calls right after it, and they count only if the reply ends with them.
        """
        scanner, prose = self._scanner, self._prose
        quoting = prose.in_code or prose.in_passing
        doubtful = self.in_reasoning or quoting or (opener != tool_format.openers[0] and not prose.at_line_start)
        closers = (self._reasoning_format.closer,) if self._reasoning_format and self.in_reasoning else ()
        start = scanner.position
        calls_before = self._calls_started
        self._held = []
        scanner.barriers = self._openers + closers  # so a false start cannot swallow the real call after it
        try:
            while True:
                yield from self._read_call(tool_format, doubtful)
                end = scanner.position
                yield from scanner.blanks()
                another = yield from scanner.sees(*self._openers)
                if self._held is None:
                    prose.meet_markup()
                    scanner.rewind(scanner.position if another else end)
                    return
                if not another:
                    break
                doubtful = True
            yield from scanner.accept(*closers)
            yield from scanner.blanks()
            real = not (yield from scanner.peek()) and not (scanner.cut and prose.in_code)
        except Malformed:
            mention = prose.in_code or (quoting and scanner.position <= start + len(opener))
            real = scanner.cut and not mention  # only a failure that waited for the end sees `cut` set
        scanner.barriers = ()
        if real:
            self._release()
            prose.meet_markup()
            raise Ended
        if self._held is None:  # its beginning has gone out, and will never parse
            prose.add(scanner.reread(start))
        else:
            self._held, self._calls_started = None, calls_before
            self._quoted_until = max(scanner.position, start + 1)
            scanner.rewind(start)

    def _read_call(self, tool_format: ToolFormat, doubtful: bool) -> Reading[None]:
        index = self._calls_started

        def on_name(name: str) -> Schema:
            self._calls_started += 1
            self._emit(CallStart(index, name))
            if name in self._tools and not doubtful:
                self._scanner.barriers = ()
                self._release()
            return Schema([self._tools.get(name)], self._tools.get(name))

        call = Call(self._scanner, on_name, lambda text: self._emit(Arguments(index, text)))
        yield from tool_format.read(call)
        call.write("}")
        self._emit(CallEnd(index))

    def _emit(self, event: Event) -> None:
        if self._held is not None:
            self._held.append(event)
        elif not (self._single_call and self._has_call):
            self._events.append(event)
            self._has_call |= isinstance(event, CallEnd)

    def _release(self) -> None:
        held, self._held = self._held or [], None
        for event in held:
            self._emit(event)


def _coalesced(events: list[Event]) -> list[Event]:
    merged: list[Event] = []
    for _, group in groupby(events, type):
        run = list(group)
        text = "".join(event.text for event in run if isinstance(event, Reasoning | Content | Arguments))
        match run[0]:
            case Arguments(index):
                merged.append(Arguments(index, text))
            case Reasoning() | Content():
                merged.append(type(run[0])(text))
            case _:
                merged += run
    return merged
