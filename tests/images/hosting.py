"""A web server on a loopback address, with images and the ways that hosts misbehave."""

import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append(self.headers)
        route, _, argument = self.path.partition("?")
        with suppress(ConnectionError):
            if route in ("/redirect", "/loop"):
                self._begin(302, Location=unquote(argument) or "/loop")
            elif route in ("/endless", "/slow"):
                self._begin(200)
                while True:
                    self.wfile.write(b"x" * (1 << 16 if route == "/endless" else 1))
                    time.sleep(0.01)
            elif (body := self.server.files.get(route)) is None:
                self._begin(404)
            else:
                self._begin(200, **{"Content-Length": argument or len(body)})
                self.wfile.write(body)

    def _begin(self, status, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def hosting(files, address="127.0.0.1"):
    with ThreadingHTTPServer((address, 0), _Handler) as server:
        server.files, server.seen, server.url = files, [], f"http://{address}:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
