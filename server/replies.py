"""What goes on the wire: JSON, errors in each dialect's shape, and server-sent events."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable
from http import HTTPStatus
from typing import Any

import msgspec
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from paceline.server.errors import ContextOverflow, RequestError

log = logging.getLogger(__name__)

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
COMMENT = b": keep-alive\n\n"
MAY_STREAM: dict[int | str, Json] = {200: {"content": {"text/event-stream": {}}}}
"""For the OpenAPI document."""
INTERNAL_ERROR = "The server failed while handling this request. Its log has the details."
ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "api_error",
}


class JsonReply(JSONResponse):
    def render(self, content: Any) -> bytes:
        return msgspec.json.encode(content)


def openai_error(error: RequestError) -> Json:
    kind = HTTPStatus(error.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
    code = "context_length_exceeded" if isinstance(error, ContextOverflow) else error.status
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": code}}


def anthropic_error(error: RequestError) -> Json:
    message = error.message
    if isinstance(error, ContextOverflow):  # Claude Code compacts on these words, and reads both numbers
        message = f"prompt is too long: {error.prompt_tokens} tokens > {error.max_model_len - 1} maximum"
    kind = ANTHROPIC_ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def error_reply(error: RequestError, path: str) -> JsonReply:
    shape = anthropic_error if path.startswith("/v1/messages") else openai_error
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(error.status)
    return JsonReply(shape(error), error.status, headers)


def new_id() -> str:
    return secrets.token_hex(12)


def data_frame(payload: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(payload)


def named_frame(payload: Json) -> bytes:
    return b"event: %b\n%b" % (payload["type"].encode(), data_frame(payload))


def openai_error_frames(error: RequestError) -> bytes:
    return data_frame(openai_error(error)) + DONE


class EventStream(Response):
    """Sends `frames`, with `keep_alive` in long silences. A failure ends the stream with `error_frames`."""

    def __init__(
        self,
        frames: AsyncIterator[bytes],
        keep_alive_interval: float,
        error_frames: Callable[[RequestError], bytes] = openai_error_frames,
        keep_alive: bytes = COMMENT,
    ) -> None:
        self.status_code = 200
        self.media_type = "text/event-stream"
        self.background = None
        self.init_headers({"Cache-Control": "no-cache", "X-Accel-Buffering": "no"})
        self._frames = frames
        self._interval = keep_alive_interval
        self._error_frames = error_frames
        self._keep_alive = keep_alive
        self._last_sent = time.monotonic()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": self.status_code, "headers": self.raw_headers})
        heartbeat = asyncio.create_task(self._fill_silences(send))
        ending = b""
        try:
            async for frames in self._frames:
                if frames:
                    await self._send(frames, send)
        except RequestError as error:
            ending = self._error_frames(error)
        except Exception:
            log.exception("A stream failed")
            ending = self._error_frames(RequestError(INTERNAL_ERROR, status=500))
        finally:
            heartbeat.cancel()
        await send({"type": "http.response.body", "body": ending})

    async def _send(self, frames: bytes, send: Send) -> None:
        self._last_sent = time.monotonic()
        await send({"type": "http.response.body", "body": frames, "more_body": True})

    async def _fill_silences(self, send: Send) -> None:
        while self._interval:
            remaining = self._last_sent + self._interval - time.monotonic()
            await (asyncio.sleep(remaining) if remaining > 0 else self._send(self._keep_alive, send))
