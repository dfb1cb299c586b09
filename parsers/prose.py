"""Reasoning or content on its way out, and whether its Markdown is quoting at the moment."""

import re

from paceline.parsers.scanner import Sink

_PIECES = re.compile(r"`+|~+|\n|[^`~\n]+")


class Prose:
    """Passes text on, less the blank lines that only set it apart from markup."""

    def __init__(self, emit: Sink) -> None:
        self._emit = emit
        self._blanks: list[str] = []
        self._started = False
        self._beside_markup = False
        self._tail = ""
        self._line_is_blank = True
        self._run: list[str] = []
        self._run_starts_line = False
        self._code = ""
        """The delimiter of the code span or block that is open."""
        self._fenced = False

    def add(self, text: str) -> None:
        self._follow(text)
        if not (body := text.rstrip()):
            self._blanks.append(text)
            return
        ready = "".join(self._blanks) + body
        self._emit(ready.lstrip("\n") if self._beside_markup and not self._started else ready)
        self._blanks = [text[len(body) :]]
        self._started, self._beside_markup = True, False

    def meet_markup(self) -> None:
        self._beside_markup = self._line_is_blank = True
        self._run, self._code, self._tail = [], "", ""

    def finish(self) -> None:
        if not self._beside_markup and (blanks := "".join(self._blanks)):
            self._emit(blanks)

    @property
    def is_empty(self) -> bool:
        return not self._started

    @property
    def at_line_start(self) -> bool:
        return self._line_is_blank

    @property
    def in_code(self) -> bool:
        self._end_run()
        return bool(self._code)

    @property
    def in_passing(self) -> bool:
        """Whether the text stops in mid-sentence or after an indent, where no template puts a call."""
        if self._line_is_blank:
            return self._tail == "  "
        return self._tail[-1] in " \"'(“‘" and self._tail not in (". ", "! ")

    def _follow(self, text: str) -> None:
        self._tail = (self._tail + text[-2:])[-2:]
        for piece in _PIECES.findall(text):
            if self._run and self._run[0][0] != piece[0]:
                self._end_run()
            if piece[0] in "`~":
                if not self._run:
                    self._run_starts_line = self._line_is_blank
                self._run.append(piece)
            elif piece == "\n" and not self._fenced:
                self._code = ""
            self._line_is_blank = piece == "\n" or (self._line_is_blank and piece.isspace())

    def _end_run(self) -> None:
        run, self._run = "".join(self._run), []
        is_fence = len(run) >= 3 and self._run_starts_line
        if not self._code and (is_fence or run.startswith("`")):
            self._code, self._fenced = run, is_fence
        elif run == self._code or (self._fenced and is_fence and run.startswith(self._code)):
            self._code, self._fenced = "", False
