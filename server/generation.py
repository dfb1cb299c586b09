"""A request in flight: the engine's outputs for each of its choices, turned into text and ended where asked."""

import asyncio
from collections.abc import AsyncIterator
from typing import Literal

from msgspec import Struct

from paceline.engine.protocol import Logprob, Output, Start, Submit
from paceline.server.detokenizer import Detokenizer, Vocabulary
from paceline.server.engine_client import EngineClient
from paceline.server.errors import RequestError
from paceline.server.metrics import Metrics, RequestClock
from paceline.server.sampling import GenerationRequest
from paceline.server.stopping import RepetitionDetector, StopStrings

Finish = Literal["stop", "length", "repetition"]


class Delta(Struct):
    """What one engine output adds to a choice."""

    choice: "Choice"
    first: bool
    tokens: list[int]
    texts: list[str]
    """The text that each token released."""
    logprobs: list[Logprob]
    finish_reason: Finish | None


class Choice:
    def __init__(
        self,
        index: int,
        submit: Submit,
        request: GenerationRequest,
        vocabulary: Vocabulary | None,
        hidden_ids: frozenset[int],
    ) -> None:
        self.index = index
        self.submit = submit
        self.start = Start(cached_tokens=0, queued_seconds=0.0)
        self.generated = 0
        self.stop_reason: str | int | None = None
        """The stop string, or the request's own stop id, that ended the reply."""
        self._request = request
        self._detokenizer = Detokenizer(vocabulary, hidden_ids) if vocabulary else None
        stops, patterns = request.stop_strings, request.repetition_detection
        self._stops = StopStrings(stops, request.include_stop_str_in_output) if stops else None
        sizes = range(max(patterns.min_pattern_size, 1), patterns.max_pattern_size + 1)
        self._repetition = RepetitionDetector(sizes, patterns.min_count) if sizes else None

    def digest(self, output: Output) -> Delta:
        if output.finish_reason == "error":
            raise RequestError(output.error or "The engine failed this request.", status=500)
        self.start = output.start or self.start
        finish: Finish | None = output.finish_reason
        texts: list[str] = []
        for token in output.tokens:
            self.generated += 1
            ends = finish == "stop" and len(texts) + 1 == len(output.tokens) and token in self.submit.sampling.stop_ids
            texts.append(self._stop_token_text(token) if ends else self._text(token))
            if self._stops and self._stops.found:
                finish, self.stop_reason = "stop", self._stops.found
                break
            if self._repetition and self._repetition.feed(token) and self._may_stop and not ends:
                finish = "repetition"
                break
        kept = len(texts)
        if finish and (rest := self._held_text()):
            texts[-1:] = ["".join(texts[-1:]) + rest]
        logprobs = output.logprobs[:kept] if output.logprobs else []
        return Delta(self, output.start is not None, output.tokens[:kept], texts, logprobs, finish)

    @property
    def _may_stop(self) -> bool:
        return self.generated > self.submit.sampling.min_tokens

    def _text(self, token: int) -> str:
        text = self._detokenizer.feed(token) if self._detokenizer else ""
        return self._stops.feed(text, self._may_stop) if self._stops else text

    def _stop_token_text(self, token: int) -> str:
        if token in self._request.stop_token_ids:
            self.stop_reason = token
        return self._text(token) if self._request.include_stop_str_in_output else ""

    def _held_text(self) -> str:
        if self._detokenizer is None or (self._stops and self._stops.found):
            return ""
        return (self._stops.finish() if self._stops else "") + self._detokenizer.finish()


class Generation:
    """Lives no longer than the task that made it, so no way of leaving a route can leave work in the engine."""

    def __init__(self, engine: EngineClient, metrics: Metrics, prompt_tokens: int, n: int) -> None:
        self.choices: list[Choice] = []
        self.prompt_tokens = prompt_tokens
        self._n = n
        self._engine = engine
        self._metrics = metrics
        self._open: dict[int, tuple[Choice, RequestClock]] = {}
        self._inbox: list[Delta] = []
        self._error: Exception | None = None
        self._news = asyncio.Event()
        task = asyncio.current_task()
        assert task is not None
        task.add_done_callback(self._close)

    @property
    def completion_tokens(self) -> int:
        return sum(choice.generated for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return sum(choice.start.cached_tokens for choice in self.choices[:: self._n])

    def add(self, choice: Choice) -> None:
        self.choices.append(choice)
        self._open[choice.submit.id] = choice, RequestClock(self._metrics, len(choice.submit.prompt))
        self._engine.submit(choice.submit, self)

    def receive(self, output: Output, arrived: float) -> None:
        choice, clock = self._open[output.id]
        try:
            delta = choice.digest(output)
        except Exception as error:  # noqa: BLE001 - raised again in the request's own task, harming no other
            self.fail(error)
            return
        clock.tick(arrived, output.start)
        self._inbox.append(delta)
        self._news.set()
        if delta.finish_reason:
            self._end(output.id, delta.finish_reason)

    def fail(self, error: Exception) -> None:
        self._error = error
        self._news.set()
        for request_id in list(self._open):
            self._end(request_id, "error")

    async def __aiter__(self) -> AsyncIterator[list[Delta]]:
        """Everything that came since the last turn, so that a busy server writes to each socket less often."""
        while self._open or self._inbox:
            await self._news.wait()
            self._news.clear()
            deltas, self._inbox = self._inbox, []
            yield deltas
        if self._error:
            raise self._error

    async def collect(self) -> list[Delta]:
        """Waits for the end, and gives each choice as one delta."""
        wholes = [Delta(choice, True, [], [], [], None) for choice in self.choices]
        async for deltas in self:
            for delta in deltas:
                whole = wholes[delta.choice.index]
                whole.tokens += delta.tokens
                whole.texts += delta.texts
                whole.logprobs += delta.logprobs
                whole.finish_reason = delta.finish_reason
        return wholes

    def _end(self, request_id: int, reason: str) -> None:
        choice, clock = self._open.pop(request_id)
        self._engine.abort(request_id)
        clock.finish(reason, choice.generated)

    def _close(self, _: object) -> None:
        for request_id in list(self._open):
            self._end(request_id, "abort")
        if self.completion_tokens:
            self._metrics.longest_choice.observe(max(choice.generated for choice in self.choices))
