"""Token masks for the rules that depend on a reply's text: a grammar, banned words and a thinking budget."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from threading import Lock
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline.engine.protocol import Rules, Submit

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

Mask = NDArray[np.uint32]
COMPILE_THREADS = 4


class ConstraintError(Exception):
    """Ends the one request whose rules cannot be followed."""


class Lexicon:
    """A checkpoint's tokenizer as llguidance sees it. Loading holds the GIL, for seconds if the vocabulary is large."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / "tokenizer.json"
        self._tokenizer: LLTokenizer | None = None
        self._lock = Lock()

    @property
    def tokenizer(self) -> "LLTokenizer":
        from llguidance import LLTokenizer

        with self._lock:
            if self._tokenizer is None:
                try:
                    loaded = LLTokenizer(str(self._path))
                except ValueError as error:
                    raise ConstraintError(f"llguidance cannot read this tokenizer: {error}") from error
                # Its end token is a guess, and must not be one that text needs.
                special = filter(loaded.is_special_token, range(loaded.vocab_size))
                if not loaded.is_special_token(loaded.eos_token):
                    loaded = LLTokenizer(str(self._path), eos_token=next(special, None))
                self._tokenizer = loaded
            return self._tokenizer

    def warm(self) -> None:
        """Loads before any stream can be held up. A failure is left for the requests that need a grammar."""
        with suppress(ConstraintError):
            _ = self.tokenizer

    def compile(self, grammar: str) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(self.tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        first_mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        first_token = int(np.unpackbits(first_mask, bitorder="little").argmax())
        if first_token != self.tokenizer.eos_token and matcher.consume_token(first_token):
            matcher.rollback(1)  # drafts need this, and some grammars cannot do it
        _check(matcher)
        return matcher


class RuleBook:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self._lexicon = Lexicon(folder)
        self._vocab_size = vocab_size
        self._threads = ThreadPoolExecutor(COMPILE_THREADS, "grammar")

    def warm(self) -> None:
        """Call during start-up. Otherwise the first request with a grammar pauses the whole process."""
        self._lexicon.warm()

    def start(self, request: Submit) -> "Future[Constraint]":
        rules, stop_ids = request.rules or Rules(), request.sampling.stop_ids
        return self._threads.submit(Constraint, rules, stop_ids, self._lexicon, self._vocab_size)


class _Thought(NamedTuple):
    inside: bool
    spent: int = 0
    closed: int = 0
    """Tokens of the closing marker forced so far."""
    tail: bytes = b""


class _Budget:
    """Follows the text rather than token ids, since a marker need not be one token. None means reasoning is over."""

    def __init__(self, tokens: int, markers: tuple[str, str], tokenizer: "LLTokenizer") -> None:
        self.tokens = tokens
        self._opener, self._closer = (marker.encode() for marker in markers)
        self._closer_ids = tokenizer.tokenize_str(markers[1], parse_special=True)
        self._tokenizer = tokenizer

    def after(self, thought: _Thought, token: int) -> _Thought | None:
        text = thought.tail + (self._tokenizer.decode_bytes([token]) if token < self._tokenizer.vocab_size else b"")
        if not thought.inside:
            text = text.lstrip()
            if text.startswith(self._opener):
                return _Thought(inside=True)
            return thought._replace(tail=text) if self._opener.startswith(text) else None
        if self._closer in text:
            return None
        closed = thought.closed + 1 if token == self.forced(thought) else 0
        return _Thought(True, thought.spent + 1, closed % len(self._closer_ids), text[-len(self._closer) :])

    def forced(self, thought: _Thought) -> int | None:
        return self._closer_ids[thought.closed] if thought.inside and thought.spent >= self.tokens else None


class _State(NamedTuple):
    """All that follows from the tokens so far, apart from the matcher's own state."""

    thought: _Thought | None
    recent: tuple[int, ...] = ()
    ended: bool = False


class Constraint:
    """One request's rules. Where they leave no token between them, the grammar wins."""

    def __init__(self, rules: Rules, stop_ids: list[int], lexicon: Lexicon, vocab_size: int) -> None:
        self._everything = np.packbits(np.arange(-(-vocab_size // 32) * 32) < vocab_size, bitorder="little").view("u4")
        self._matcher = None if rules.grammar is None else lexicon.compile(rules.grammar)
        self._end_ids = set(stop_ids or ([] if rules.end_id is None else [rules.end_id]))
        if self._matcher and not self._end_ids:
            raise ConstraintError("A grammar needs a stop token to end on.")
        self._ends = self._only(*self._end_ids)
        # llguidance has one end token for all requests, and it need not be among this one's.
        self._text_tokens = self._everything & ~self._only(*([lexicon.tokenizer.eos_token] if self._matcher else []))

        self._unbanned = self._everything & ~self._only(*(word[0] for word in rules.bad_words if len(word) == 1))
        self._banned_after: dict[tuple[int, ...], list[int]] = {}
        for *prefix, last in rules.bad_words:
            self._banned_after.setdefault(tuple(prefix), []).append(last)
        self._prefix_lengths = sorted({len(prefix) for prefix in self._banned_after if prefix})

        tokens = rules.thinking_budget
        self._budget = None if tokens is None else _Budget(tokens, rules.thinking_markers, lexicon.tokenizer)
        self._state = _State(_Thought(rules.starts_thinking) if self._budget else None)

    def advance(self, tokens: list[int]) -> None:
        """Takes confirmed output tokens."""
        for token in tokens:
            self._state = self._step(self._state, token)

    def binds(self, horizon: int) -> bool:
        """False only if none of the next `horizon` tokens can be restricted."""
        if self._matcher or self._banned_after:
            return True
        thought = self._state.thought
        return bool(self._budget and thought and thought.spent + horizon > self._budget.tokens)

    def fill(self, tokens: Sequence[int], parents: Sequence[int], masks: NDArray[np.int32]) -> None:
        """Sets row i of `masks` to the tokens that may follow node i of a draft tree, and leaves the state as it was.

        Node 0 is the last confirmed token. Rows of unused nodes (parent -1) and below illegal drafts are untouched.
        """
        rows = masks.view(np.uint32)
        children: list[list[int]] = [[] for _ in tokens]
        for node in range(1, len(tokens)):
            if parents[node] >= 0:
                children[parents[node]].append(node)

        def visit(node: int, state: _State) -> None:
            self._write(rows[node], state)
            for child in children[node]:
                if _allows(rows[node], token := int(tokens[child])):
                    after = self._step(state, token)
                    visit(child, after)
                    if self._matcher and not after.ended:
                        self._matcher.rollback(1)

        visit(0, self._state)
        if self._matcher:
            _check(self._matcher)

    def _step(self, state: _State, token: int) -> _State:
        if state.ended or (self._matcher and token in self._end_ids):
            return state._replace(ended=True)
        if self._matcher and not self._matcher.consume_token(token):
            _check(self._matcher)
        thought = self._budget.after(state.thought, token) if self._budget and state.thought else None
        return _State(thought, (*state.recent, token)[-self._prefix_lengths[-1] :] if self._prefix_lengths else ())

    def _write(self, row: Mask, state: _State) -> None:
        if state.ended:
            row[:] = self._ends
            return
        row[:] = self._text_tokens
        if self._matcher:
            legal = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: len(row)]
            row[: len(legal)] &= legal
            row[len(legal) :] = 0  # a model's vocabulary is padded past its tokenizer's
            _check(self._matcher)
            if self._matcher.is_accepting():
                row |= self._ends
        forced = self._budget.forced(state.thought) if self._budget and state.thought else None
        if forced is not None and _allows(row, forced):
            row[:] = self._only(forced)
        elif self._banned_after:
            endings = [
                last for size in self._prefix_lengths for last in self._banned_after.get(state.recent[-size:], ())
            ]
            if (narrowed := row & self._unbanned & ~self._only(*endings)).any():
                row[:] = narrowed

    def _only(self, *tokens: int) -> Mask:
        mask: Mask = np.zeros_like(self._everything)
        for token in tokens:
            if token >> 5 < len(mask):
                mask[token >> 5] |= np.uint32(1 << (token & 31))
        mask &= self._everything
        return mask


def _allows(row: Mask, token: int) -> bool:
    return 0 <= token >> 5 < len(row) and bool(int(row[token >> 5]) >> (token & 31) & 1)


def _check(matcher: "LLMatcher") -> None:
    if matcher.is_error():
        raise ConstraintError(matcher.get_error().strip().splitlines()[0][:300])
