"""From an image's URL to its bytes. What cannot or may not be read raises `BadImage`."""

import asyncio
import base64
import os
import re
import socket
import ssl
from contextlib import aclosing, suppress
from functools import cached_property
from ipaddress import ip_network
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes

import httpx

from paceline import __version__
from paceline.engine.errors import StartupError
from paceline.server.errors import BadImage
from paceline.server.images.addresses import is_allowed
from paceline.server.settings import ServerSettings

MAX_REDIRECTS = 10
CONNECT_SECONDS = 5
"""For each of a host's addresses, so that a dead one leaves time for the next."""
HEADERS = {"User-Agent": f"paceline/{__version__}", "Accept": "image/*, */*;q=0.5", "Accept-Encoding": "identity"}
_PIECE = re.compile(r"(?:%?[^%]*){1,4096}")
"""Unquoting takes tens of bytes for each escape, so it is given a few thousand at a time."""


class Sources:
    def __init__(self, settings: ServerSettings) -> None:
        self._limits = settings.limits
        self._domains = {domain.lower().rstrip(".") for domain in settings.allowed_media_domains}
        self._networks = [ip_network(network, strict=False) for network in settings.allowed_media_networks]
        given = settings.allowed_local_media_path
        self._folder = Path(given).expanduser().resolve() if given else None
        if self._folder and not self._folder.is_dir():
            raise StartupError(f"--allowed-local-media-path: there is no folder {given}.")

    async def read(self, url: str) -> bytes:
        scheme, _, rest = url.strip().partition(":")
        match scheme.lower():
            case "data":
                return await asyncio.to_thread(self._decode, rest)
            case "file":
                return await asyncio.to_thread(self._read_file, rest)
            case "http" | "https":
                return await self._fetch(url.strip())
        raise BadImage("its URL must start with https://, http:// or data:image/...;base64,")

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_image_bytes:
            raise BadImage(f"it is larger than {self._limits.max_image_bytes} bytes")

    def _decode(self, rest: str) -> bytes:
        header, comma, payload = rest.partition(",")
        if not comma:
            raise BadImage("its data URL has no comma before the data")
        data = b"".join(unquote_to_bytes(piece[0]) for piece in _PIECE.finditer(payload))
        if header.strip().lower().endswith("base64"):
            try:
                data = base64.urlsafe_b64decode(data + b"==")  # takes either alphabet, and skips line breaks
            except ValueError:
                raise BadImage("its data URL is not valid base64") from None
        self._check_size(len(data))
        return data

    def _read_file(self, rest: str) -> bytes:
        if self._folder is None:
            raise BadImage("file: URLs need the server to run with --allowed-local-media-path")
        try:
            path = Path(os.path.realpath("/" + unquote(rest.removeprefix("//localhost/")).lstrip("/")))
            if not path.is_relative_to(self._folder) or not path.is_file():
                raise BadImage("it is not a file under --allowed-local-media-path")
            self._check_size(path.stat().st_size)
            return path.read_bytes()
        except (OSError, ValueError) as error:
            raise BadImage(f"its file cannot be read ({type(error).__name__})") from None

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        return httpx.create_ssl_context()

    async def _fetch(self, address: str) -> bytes:
        try:
            async with asyncio.timeout(self._limits.image_fetch_timeout):
                return await self._follow(httpx.URL(address))
        except TimeoutError:
            raise BadImage(f"fetching it took more than {self._limits.image_fetch_timeout:g} seconds") from None
        except (httpx.InvalidURL, ValueError, OverflowError):
            raise BadImage("its URL is not valid") from None
        except httpx.HTTPError as error:
            raise BadImage(f"fetching it failed: {str(error)[:200] or type(error).__name__}") from None

    async def _follow(self, url: httpx.URL) -> bytes:
        for _ in range(MAX_REDIRECTS + 1):
            # A transport alone uses no proxy and follows nothing. A new one never reuses another host's connection.
            async with (
                httpx.AsyncHTTPTransport(verify=self._tls) as transport,
                aclosing(await self._get(transport, url)) as response,
            ):
                if not response.has_redirect_location:
                    return await self._body(response)
                url = url.join(response.headers["Location"])
        raise BadImage(f"its URL redirects more than {MAX_REDIRECTS} times")

    async def _get(self, transport: httpx.AsyncHTTPTransport, url: httpx.URL) -> httpx.Response:
        """Connects to the very address that was judged, so neither a second look-up nor a second parser has a say."""
        headers = HEADERS | {"Host": url.netloc.decode()}
        if url.userinfo:
            headers["Authorization"] = "Basic " + base64.b64encode(f"{url.username}:{url.password}".encode()).decode()
        extensions = {"sni_hostname": url.raw_host.decode(), "timeout": {"connect": CONNECT_SECONDS}}
        *others, last = (
            httpx.Request("GET", url.copy_with(host=address), headers=headers, extensions=extensions)
            for address in await self._resolve(url)
        )
        for request in others:
            with suppress(httpx.ConnectError, httpx.ConnectTimeout):
                return await transport.handle_async_request(request)
        return await transport.handle_async_request(last)

    async def _resolve(self, url: httpx.URL) -> list[str]:
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 1 << 16:
            raise BadImage("its URL, or one that it redirects to, is not a valid http or https URL")
        if self._domains and self._domains.isdisjoint(name.rstrip(".") for name in (url.host, url.raw_host.decode())):
            raise BadImage(f"{url.host[:100]} is not among the server's --allowed-media-domains")
        found = []
        with suppress(OSError):
            found = await asyncio.get_running_loop().getaddrinfo(url.raw_host, None, type=socket.SOCK_STREAM)
        addresses = [str(entry[4][0]) for entry in found]
        if allowed := [address for address in addresses if is_allowed(address, self._networks)]:
            return allowed
        # One message for both, or it would tell which inner names exist.
        raise BadImage(f"{url.host[:100]} has no public address. Send the image as a data URL")

    async def _body(self, response: httpx.Response) -> bytes:
        if not response.is_success:
            raise BadImage(f"its host answered with status {response.status_code}")
        self._check_size(int(response.headers.get("Content-Length", 0)))
        body = bytearray()
        async for piece in response.aiter_raw():
            body += piece
            self._check_size(len(body))
        return bytes(body)
