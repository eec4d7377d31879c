"""A limit on the waits for the hub. huggingface_hub sets none on its API, and retries files for minutes."""

import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

from huggingface_hub import constants, errors, get_session, set_client_factory
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # the version that it uses

TIMEOUT = 20.0  # seconds that a start waits for the hub, in all, while the cache could stand in
USUAL_WAIT = 2.0  # of each answer; it is not counted, or many models would use up TIMEOUT on a sound hub


class HubDeadline:
    """The time that this process has left to wait for the hub, and the reason if it has given up."""

    def __init__(self) -> None:
        self.failure: str | None = None  # why we gave up on the hub
        self._left = TIMEOUT
        self._has_fallback = False

    @contextmanager
    def applied(self, has_fallback: bool) -> Iterator[None]:
        """Limit a block's requests: with a fallback, to what is left of TIMEOUT and one try. Without, start afresh."""
        self._has_fallback = has_fallback
        if not has_fallback:
            self.failure = None
        try:
            yield
        except Exception:
            if not self.failure:
                raise
        finally:
            self._has_fallback = False
        if self.failure:  # the library hides it behind an error of its own, or behind whatever files it has
            raise ConnectionError(self.failure)

    def send(self, request: httpx.Request, send: Callable[[], httpx.Response]) -> httpx.Response:
        if self.failure is None:
            try:
                return self._send_once(request, send) if self._has_fallback else self._send_patiently(request, send)
            except (TimeoutError, ConnectionError) as error:
                self._give_up(request, error)
        raise errors.OfflineModeIsEnabled(self.failure)  # at which the library stops retrying, and turns to its cache

    def _send_patiently(self, request: httpx.Request, send: Callable[[], httpx.Response]) -> httpx.Response:
        return send() if _is_file(request) else _within(max(TIMEOUT, constants.HF_HUB_DOWNLOAD_TIMEOUT), send)

    def _send_once(self, request: httpx.Request, send: Callable[[], httpx.Response]) -> httpx.Response:
        began, seconds = time.monotonic(), self._left + USUAL_WAIT
        is_file = _is_file(request)
        if is_file:  # this limits each read, so a body that keeps coming is never cut
            request.extensions["timeout"] = httpx.Timeout(seconds).as_dict()
        try:
            response = _within(seconds, send)
        except httpx.TransportError as error:
            raise ConnectionError(first_line(error)) from error
        if response.is_server_error or response.status_code in (408, 429):
            response.close()
            raise ConnectionError(f"status {response.status_code}")
        if is_file:
            response.stream = _Body(response.stream, partial(self._give_up, request))
        else:
            self._left = max(0.0, self._left - max(0.0, time.monotonic() - began - USUAL_WAIT))
        return response

    def _give_up(self, request: httpx.Request, error: Exception) -> None:
        self.failure = f"{request.url.host}: {first_line(error)}"


class _Body(httpx.SyncByteStream):
    """A file's bytes, with a report if they stop coming."""

    def __init__(self, stream: Any, on_stall: Callable[[Exception], None]) -> None:
        self._stream, self._on_stall = stream, on_stall

    def __iter__(self) -> Iterator[bytes]:
        try:
            yield from self._stream
        except httpx.TimeoutException as error:
            self._on_stall(error)
            raise

    def close(self) -> None:
        self._stream.close()


def _is_file(request: httpx.Request) -> bool:
    """Whether it asks for a file. Only those have a timeout: HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT."""
    return request.extensions["timeout"]["read"] is not None


@cache
def hub_deadline() -> HubDeadline:
    """The process's one deadline, which from now on governs all of huggingface_hub's requests."""
    deadline, hooks = HubDeadline(), get_session().event_hooks

    class Client(httpx.Client):
        def send(self, request: httpx.Request, **options: Any) -> httpx.Response:
            return deadline.send(request, partial(super().send, request, **options))

    set_client_factory(partial(Client, event_hooks=hooks, follow_redirects=True, timeout=None))
    return deadline


def _within(seconds: float, send: Callable[[], httpx.Response]) -> httpx.Response:
    """Send on a thread that can be left behind. A socket's timeout misses DNS, and restarts at each byte."""
    reply: Future[httpx.Response] = Future()

    def run() -> None:
        try:
            reply.set_result(send())
        except Exception as error:
            reply.set_exception(error)

    threading.Thread(target=run, name="hub", daemon=True).start()
    try:
        return reply.result(seconds)
    except TimeoutError:
        raise TimeoutError(f"no answer in {seconds:.0f} s") from None


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
