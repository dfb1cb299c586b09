"""The container's health check. It reads the server's own arguments, so it follows --port, --config and HTTPS."""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection

import psutil

from paceline.server.flags import read_launch

TIMEOUT = 5


def is_healthy(pid: int) -> bool:
    """`pid` is `paceline serve`, or an init that was given that command."""
    words = psutil.Process(pid).cmdline()
    settings = read_launch(words[words.index("serve") + 1 :], {}).settings
    if settings.ssl_certfile:
        # The certificate bears the public name, which is not the address asked here.
        trusting = ssl.create_default_context()
        trusting.check_hostname = False
        trusting.verify_mode = ssl.CERT_NONE
        connection: HTTPConnection = HTTPSConnection(settings.host, settings.port, timeout=TIMEOUT, context=trusting)
    else:
        connection = HTTPConnection(settings.host, settings.port, timeout=TIMEOUT)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False
    finally:
        connection.close()


if __name__ == "__main__":
    sys.exit(0 if is_healthy(int(sys.argv[1])) else 1)
