"""A running server, as the terminal commands reach it."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import click
import httpx
import orjson

from gateway.cli.options import spellings
from workers.common.transport import clean_secret, is_loopback

Json = dict[str, Any]

DEFAULT_URL = "http://127.0.0.1:8000"
TIMEOUT = 15

# What a terminal acts on, and the marks that reorder a line. Tab and newline stay.
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters. Each is judged alone, so it makes no difference where a stream is cut."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


class RemoteError(click.ClickException):
    """A failed call to a server, in words for the terminal."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class NoServer(RemoteError):
    """Nothing listens at the address."""


def parse_url(text: str) -> httpx.URL:
    """A server's address as people type it: the scheme may be left out."""
    with contextlib.suppress(httpx.InvalidURL):
        url = httpx.URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host and (url.port is None or 0 < url.port < 2**16):
            return url
    raise RemoteError(f"{text!r} is not a server's URL. Write one like {DEFAULT_URL}.")


def root_url(text: str) -> str:
    """A gateway's address, from that or from an OpenAI client's base URL."""
    return str(parse_url(text)).rstrip("/").removesuffix("/v1")


class Remote:
    """The client of a running gateway."""

    def __init__(self, url: str, key: str | None, admin: bool = False) -> None:
        self.url = root_url(url)
        self._admin = admin
        key = clean_secret(key, spellings("admin_key" if admin else "api_key"))
        self._http = httpx.Client(
            base_url=self.url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            timeout=TIMEOUT,
            trust_env=not is_loopback(httpx.URL(self.url).host),  # a proxy can't reach this machine's loopback
        )
        click.get_current_context().call_on_close(self._http.close)

    def status(self) -> Json:
        return self._get("status", {"workers", "failovers"})

    def usage(self, query: dict[str, str]) -> Json:
        """Every key's for the administrator, and otherwise the key's own."""
        return self._get("admin/usage" if self._admin else "v1/usage", {"rows", "budgets"}, params=query)

    def chat(self, request: Json) -> Iterator[Json]:
        """The chunks of an answer. Closing the iterator stops it."""
        usage = {"include_usage": True, "continuous_usage_stats": True}
        body = request | {"stream_options": usage}
        return self._events("v1/chat/completions", body, silence=None)  # the server limits the wait for a model

    def reload(self) -> Iterator[Json]:
        """Lines of `progress`, and then the outcome."""
        return self._events("admin/reload", {}, silence=60)  # the server sends a comment every few seconds

    def _get(self, path: str, fields: set[str], **options: Any) -> Json:
        with self._call("GET", path, **options) as response, contextlib.suppress(ValueError):
            if isinstance(body := orjson.loads(response.read()), dict) and fields <= body.keys():
                return body
        raise self._stranger()

    def _events(self, path: str, body: Json, silence: float | None) -> Iterator[Json]:
        timeout = httpx.Timeout(TIMEOUT, read=silence)
        with self._call("POST", path, json=body | {"stream": True}, timeout=timeout) as response:
            if not response.headers.get("content-type", "").startswith("text/event-stream"):
                raise self._stranger()
            for line in response.iter_lines():
                if line == "data: [DONE]":
                    return
                if line.startswith("data: "):
                    event = orjson.loads(line.removeprefix("data: "))
                    if "error" in event:
                        raise RemoteError(event["error"]["message"])
                    yield event
        raise self._lost(path, "the reply ended early")

    @contextlib.contextmanager
    def _call(self, method: str, path: str, **options: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **options) as response:
                if response.status_code != 200:
                    raise RemoteError(self._explain(response))
                yield response
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            fix = "Start one with `baton serve`, or name yours with --url or BATON_URL."
            raise NoServer(f"No server answers at {self.url} ({error}). {fix}") from None
        except httpx.HTTPError as error:
            raise self._lost(path, str(error) or "reset") from None

    def _lost(self, path: str, how: str) -> RemoteError:
        advice = "The reload may go on: see the server's log." if path == "admin/reload" else "See the server's log."
        return RemoteError(f"The connection to {self.url} was lost ({how}). {advice}")

    def _stranger(self) -> RemoteError:
        return RemoteError(f"What answers at {self.url} is not this version of a Baton gateway. Check --url.")

    def _explain(self, response: httpx.Response) -> str:
        try:
            error = orjson.loads(response.read())["error"]
        except (ValueError, TypeError, KeyError):
            error = None
        if isinstance(error, str) and "worker" in error:  # a gateway's errors are objects
            return f"{self.url} is a worker. Give --url the address of its gateway."
        if response.status_code == 401 and not self._admin:  # the server's own message names the admin key's flag
            problem = "refused the API key" if "authorization" in self._http.headers else "needs an API key"
            return f"{self.url} {problem}. Set BATON_API_KEY, or pass --api-key."
        if isinstance(error, dict) and "message" in error:
            return str(error["message"])
        return f"{self.url} answered with status {response.status_code}. Check that --url is a Baton gateway."
