"""What every request passes before a route sees it: the key, the server's state and the body's size."""

import asyncio
from hmac import compare_digest

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.server.errors import RequestError
from paceline.server.replies import error_reply
from paceline.server.settings import ServerSettings

KEYLESS_PATHS = {"/health", "/metrics"}


class Gate:
    """Runs each request in a task of its own, and cancels that task when the client goes away."""

    def __init__(self, settings: ServerSettings) -> None:
        self._keys = [key.encode() for key in settings.api_keys]
        self._max_body_bytes = settings.limits.max_body_bytes
        self.open_requests = 0
        self.refusal: str | None = None
        """Why the server takes no more requests."""

    async def __call__(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        request, path = Request(scope, receive), scope["path"]
        self.open_requests += 1
        try:
            if path not in KEYLESS_PATHS:
                self._check_key(request.headers)
            if self.refusal and path != "/metrics":
                raise RequestError(self.refusal, status=503)
            body = await self._read_body(request)
            MutableHeaders(scope=scope)["content-type"] = "application/json"  # `curl -d` calls it a form
            await _run_while_connected(app, scope, body, receive, send)
        except RequestError as error:
            await error_reply(error, path)(scope, receive, send)
        except ClientDisconnect:
            pass
        finally:
            self.open_requests -= 1

    def _check_key(self, headers: Headers) -> None:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = [token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        matches = [
            compare_digest(text.strip().encode("latin-1"), key) for text in offered if text for key in self._keys
        ]
        if self._keys and not any(matches):
            raise RequestError("Missing or wrong API key. Send it as 'Authorization: Bearer KEY'.", status=401)

    async def _read_body(self, request: Request) -> bytes:
        self._check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            self._check_size(len(body))
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > self._max_body_bytes:
            raise RequestError(f"The body is larger than the limit of {self._max_body_bytes} bytes.", status=413)


async def _run_while_connected(app: ASGIApp, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
    gone = asyncio.ensure_future(receive())  # after the body, the only message left is the disconnect
    unread = [body]

    async def replay() -> Message:
        return {"type": "http.request", "body": unread.pop()} if unread else await asyncio.shield(gone)

    work = asyncio.ensure_future(app(scope, replay, send))
    try:
        await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        if work.done():
            work.result()
    finally:
        work.cancel()
        gone.cancel()
