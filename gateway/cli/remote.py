"""A running server, as the terminal commands reach it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import click
import httpx
import orjson

from workers.protocol.transport import clean_secret, is_loopback

Json = dict[str, Any]

# What a terminal acts on, and the marks that reorder a line. Tab and newline stay.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters. Each is judged alone, so it makes no difference where a stream is cut."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


class RemoteError(click.ClickException):
    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class Remote:
    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        try:
            base = httpx.URL(self.url)
        except httpx.InvalidURL:
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host or not 0 < (base.port or 80) < 2**16:
            raise RemoteError(f"{url!r} is not a server's URL. Write one like http://127.0.0.1:8000.")
        key = clean_secret(api_key, "The API key (--api-key, BATON_API_KEY)")
        self._http = httpx.Client(
            base_url=base,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=15,
            trust_env=not is_loopback(base.host),  # a proxy can't reach this machine's loopback
        )

    def status(self) -> Json:
        with self._call("GET", "status") as response, contextlib.suppress(ValueError):
            if isinstance(body := orjson.loads(response.read()), dict) and {"workers", "failovers"} <= body.keys():
                return body
        raise RemoteError(f"What answers at {self.url} is not this version of a Baton gateway. Check --url.")

    def chat(self, request: Json) -> Iterator[Json]:
        """The chunks of an answer. Closing the iterator stops it."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = request | {"stream": True, "stream_options": usage}
        patient = httpx.Timeout(15, read=None)  # the server has its own limits on waiting for a model
        with self._call("POST", "v1/chat/completions", json=body, timeout=patient) as response:
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    chunk = orjson.loads(line.removeprefix("data: "))
                    if "error" in chunk:
                        raise RemoteError(chunk["error"]["message"])
                    yield chunk
        raise RemoteError(f"The connection to {self.url} was lost before the answer ended.")

    @contextlib.contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.status_code != 200:
                    raise RemoteError(self._explain(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            fix = "Start one with `baton serve`, or name yours with --url or BATON_URL."
            raise RemoteError(f"No server answers at {self.url} ({error}). {fix}") from None
        except httpx.HTTPError as error:
            raise RemoteError(f"The connection to {self.url} was lost ({str(error) or 'reset'}).") from None

    def _explain(self, response: httpx.Response) -> str:
        if response.status_code == 401:
            problem = "refused the API key" if "authorization" in self._http.headers else "needs an API key"
            return f"{self.url} {problem}. Set BATON_API_KEY, or pass --api-key."
        try:
            return str(orjson.loads(response.read())["error"]["message"])
        except (ValueError, TypeError, KeyError):
            return f"{self.url} answered with status {response.status_code}. Check that --url is a Baton gateway."
