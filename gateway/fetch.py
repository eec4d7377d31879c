"""Downloads an image that a request names, from the hosts that the operator lists and no others."""

import asyncio
from collections.abc import Collection

import httpx

MAX_BYTES = 20 * 2**20
SECONDS = 20
MAX_REDIRECTS = 5


class FetchError(Exception):
    """The message is for the client."""


async def fetch(url: str, hosts: Collection[str]) -> bytes:
    try:
        target = _checked(httpx.URL(url), hosts)
        # A compressed reply could unpack to any size, so none is asked for or unpacked.
        async with asyncio.timeout(SECONDS), httpx.AsyncClient(headers={"accept-encoding": "identity"}) as client:
            for _ in range(MAX_REDIRECTS + 1):
                async with client.stream("GET", target, timeout=None) as reply:
                    if reply.next_request is None:
                        return await _read(reply)
                    target = _checked(reply.next_request.url, hosts)
    except TimeoutError:
        raise FetchError(f"It did not arrive in {SECONDS} seconds. Send it as a data URL.") from None
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise FetchError(f"It could not be fetched ({type(error).__name__}). Send it as a data URL.") from None
    raise FetchError(f"Its URL redirects more than {MAX_REDIRECTS} times. Send it as a data URL.")


def _checked(url: httpx.URL, hosts: Collection[str]) -> httpx.URL:
    if url.scheme not in ("http", "https"):
        raise FetchError("Its URL must begin with data:image/png;base64, or the like, or with https://.")
    host = url.netloc.decode()  # with its port, unless that is the scheme's own
    if host not in hosts:
        raise FetchError(f"This server fetches nothing from {host[:100]!r}. Send a data URL, or see --image-hosts.")
    return url


async def _read(reply: httpx.Response) -> bytes:
    if reply.status_code != 200:
        raise FetchError(f"Its host answered {reply.status_code}. Check the URL.")
    body = bytearray()
    async for piece in reply.aiter_raw():
        body += piece
        if len(body) > MAX_BYTES:
            raise FetchError(f"It has over {MAX_BYTES >> 20} MiB. Make it smaller.")
    return bytes(body)
