"""A container's health check: `python -m workers.protocol.probe PORT PATH` succeeds if that answers 200 on loopback.

It is no wire type, but released Compose files call it by this name, so it must not move.
It runs every few seconds, so it imports next to nothing. It also ignores the proxy variables that Docker may set.
"""

import sys
from http.client import HTTPConnection, HTTPException


def main(port: str, path: str) -> None:
    connection = HTTPConnection("127.0.0.1", int(port), timeout=5)
    try:
        connection.request("GET", path)
        reply = connection.getresponse()
        if reply.status != 200:
            sys.exit(f"{path} answered {reply.status}: {reply.read(500).decode(errors='replace')}")
    except (OSError, HTTPException) as error:
        sys.exit(f"{path} gave no answer: {error}")


if __name__ == "__main__":
    main(*sys.argv[1:])
