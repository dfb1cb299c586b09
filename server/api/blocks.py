"""A reply as a row of blocks (reasoning, text, calls), which is how Anthropic's and the Responses dialect tell it."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Literal

from fastapi import Response

from paceline.parsers import Arguments, CallEnd, CallStart, Content, Event, Reasoning
from paceline.server.chat import ChatRun
from paceline.server.errors import RequestError
from paceline.server.replies import COMMENT, EventStream, Json, JsonReply, named_frame, new_id


@dataclass
class Block:
    index: int
    kind: Literal["reasoning", "text", "call"]
    name: str = ""
    id: str = field(default_factory=new_id)
    parts: list[str] = field(default_factory=list)
    call_ended: bool = False

    @property
    def text(self) -> str:
        return "".join(self.parts)

    @property
    def broken(self) -> bool:
        """A call that was cut off or malformed."""
        return self.kind == "call" and not self.call_ended


class BlockReply(ABC):
    """A dialect says which events begin, extend and end a block; the whole reply is read from the same blocks."""

    keep_alive = COMMENT

    def __init__(self, run: ChatRun) -> None:
        self._run = run
        self._reader = run.readers[0]
        self._blocks: list[Block] = []
        self._open: Block | None = None

    @abstractmethod
    def _started(self) -> Iterator[Json]: ...

    @abstractmethod
    def _opened(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _finished(self) -> Iterator[Json]: ...

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _failed(self, error: RequestError) -> Json: ...

    async def respond(self, keep_alive_interval: float) -> Response:
        if self._run.request.stream:
            frames = (b"".join(map(self._frame, events)) async for events in self._events())
            return EventStream(frames, keep_alive_interval, lambda e: self._frame(self._failed(e)), self.keep_alive)
        async for _ in self._events():
            pass
        return JsonReply(self._whole())

    def _frame(self, event: Json) -> bytes:
        return named_frame(event)

    async def _events(self) -> AsyncIterator[list[Json]]:
        async for deltas in self._run.generation:
            events: list[Json] = []
            for delta in deltas:
                if delta.first:
                    events += self._started()
                for parsed in self._reader.read(delta):
                    events += self._follow(parsed)
            yield events
        yield [*self._close(), *self._finished()]

    def _follow(self, event: Event) -> Iterator[Json]:
        match event:
            case CallStart(_, name):
                yield from self._begin(Block(len(self._blocks), "call", name))
            case CallEnd():
                self._blocks[-1].call_ended = True
                yield from self._close()
            case Reasoning() | Content() | Arguments():
                block = self._open
                kind: Literal["reasoning", "text"] = "reasoning" if isinstance(event, Reasoning) else "text"
                if block is None or (block.kind != kind and not isinstance(event, Arguments)):
                    yield from self._begin(block := Block(len(self._blocks), kind))
                block.parts.append(event.text)
                yield from self._extended(block, event.text)

    def _begin(self, block: Block) -> Iterator[Json]:
        yield from self._close()
        self._blocks.append(block)
        self._open = block
        yield from self._opened(block)

    def _close(self) -> Iterator[Json]:
        block, self._open = self._open, None
        if block:
            yield from self._closed(block)
