"""Waits for child processes, from the event loop: for a reply, for an error, and for their end."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncIterator, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import orjson

from gateway.errors import first_error
from gateway.supervisor.progress import until_stalled
from workers.common.child import Child, ChildExited
from workers.common.errors import StartupError

log = logging.getLogger("baton")

T = TypeVar("T")

LONGEST_DEATH = 30.0  # after SIGKILL


@contextlib.asynccontextmanager
async def ending(child: Child) -> AsyncIterator[Child]:
    """Kill the child when the block ends. Start it on the loop's thread, since it dies with the one that starts it."""
    try:
        yield child
    finally:
        child.process.kill()
        try:
            async with asyncio.timeout(LONGEST_DEATH):  # its successor needs the memory
                await in_own_thread(child.stop)
        except TimeoutError:
            log.warning("Process %d outlives SIGKILL, so a driver or a disk may hang.", child.process.pid)


async def first(child: Child, *jobs: Coroutine[Any, Any, T]) -> T:
    """The result of the job that ends first. If that is an error, the child is killed before the others are awaited."""
    with first_error():
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(job) for job in jobs]
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            result = next(task for task in tasks if task in done).result()
            if isinstance(result, StartupError):
                child.process.kill()
            for task in tasks:
                task.cancel()
    return result


async def ask(child: Child, message: dict[str, Any], patience: float, subject: str) -> dict[str, Any]:
    """The child's reply, for which it has as long as it makes progress."""

    async def reply() -> dict[str, Any] | StartupError:
        try:
            return await in_own_thread(lambda: child.ask(orjson.dumps(message)))
        except StartupError as error:
            return error
        except ChildExited as exited:
            return _explain(exited)

    return await while_progressing(child, reply(), patience, subject)


async def while_progressing(
    child: Child, job: Coroutine[Any, Any, T | StartupError], patience: float, subject: str
) -> T:
    """The job's result, unless the child stalls first. After an error the child is dead."""

    async def stall() -> T | StartupError:
        how = await until_stalled(child.process.pid, patience)
        return StartupError(f"{subject} {how}, and was ended. If it was only waiting, raise --load-timeout.")

    if isinstance(outcome := await first(child, job, stall()), StartupError):
        raise outcome
    return outcome


async def last_error(child: Child) -> StartupError:
    """How a running worker ends. It is returned, since a TaskGroup with an error can lose a cancellation."""
    try:
        while True:
            await in_own_thread(child.receive)
    except StartupError as error:
        return error
    except ChildExited as exited:
        return _explain(exited)


def _explain(exited: ChildExited) -> StartupError:
    if exited.code == -9:
        return StartupError("The worker was killed. If nobody did that, memory ran out: set a lower --max-memory.")
    return StartupError(f"The worker ended with {exited}. See the server's log for its last words.")


async def in_own_thread(work: Callable[[], T]) -> T:
    """Like `asyncio.to_thread`, for a wait as long as a worker's life, which would use up the shared pool."""
    outcome: Future[T] = Future()
    outcome.set_running_or_notify_cancel()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="child", daemon=True).start()
    return await asyncio.wrap_future(outcome)
