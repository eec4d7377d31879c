"""Threads and a lock that take turns by tenant, so that one API key's backlog holds up no other key.

Whatever a request makes wait outside the engine goes through one of these. `asyncio.to_thread` serves in order of
arrival, and is left to the server's own work, such as a reload.
"""

import asyncio
import itertools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Job = tuple[Future[Any], Callable[[], Any]]

current_tenant = ContextVar("tenant", default="")  # the name of the key whose request this task serves


class FairPool:
    """A thread pool with a line for each tenant.

    It has one thread more than a tenant may use, so one tenant's flood makes nobody wait. When all are busy, the next
    goes to the tenant that has the fewest, and of those to the one whose last turn was longest ago.
    """

    def __init__(self, threads_each: int, name: str) -> None:
        self._threads_each = threads_each
        self._threads = ThreadPoolExecutor(threads_each + 1, name)
        self._lock = threading.Lock()
        self._lines: dict[str, deque[Job]] = {}
        self._running = Counter[str]()
        self._last_turn = Counter[str]()
        self._turns = itertools.count(1)

    async def run(self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call it in the current tenant's turn. A call that is cancelled while it waits is never made."""
        future = Future[T]()
        with self._lock:
            self._lines.setdefault(current_tenant.get(), deque()).append((future, partial(function, *args, **kwargs)))
        self._threads.submit(self._work)
        try:
            return await asyncio.wrap_future(future)
        finally:
            del future  # or it would form a cycle with its error, and keep the arguments until a full collection

    def _work(self) -> None:
        while self._run_next():
            pass

    def _run_next(self) -> bool:
        with self._lock:
            allowed = [tenant for tenant in self._lines if self._running[tenant] < self._threads_each]
            if not allowed:
                return False
            tenant = min(allowed, key=lambda each: (self._running[each], self._last_turn[each]))
            future, call = self._lines[tenant].popleft()
            if not self._lines[tenant]:
                del self._lines[tenant]
            self._running[tenant] += 1
            self._last_turn[tenant] = next(self._turns)
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(call())
        except BaseException as error:  # a panic in Rust is no Exception
            future.set_exception(error)
        del future, call  # likewise
        with self._lock:
            self._running[tenant] -= 1
        return True


class FairLock:
    """An asyncio lock for which only one task of each tenant stands in line, with the tenant's others behind it."""

    def __init__(self) -> None:
        self._shared = asyncio.Lock()
        self._own: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._holder = ""

    def locked(self) -> bool:
        return self._shared.locked()

    async def acquire(self) -> None:
        tenant = current_tenant.get()
        await self._own[tenant].acquire()
        try:
            await self._shared.acquire()
        except BaseException:
            self._own[tenant].release()
            raise
        self._holder = tenant

    def release(self) -> None:
        self._shared.release()
        self._own[self._holder].release()


in_thread = FairPool(2, "request").run  # for a request's work that has no pool of its own
