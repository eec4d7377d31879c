"""One request's life: each of its answers runs on a worker, and moves to another if that one is lost."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from gateway.caller import Caller
from gateway.errors import ApiError
from gateway.fleet.attempts import Attempts
from gateway.fleet.client import Drained, WorkerClient, WorkerLost
from gateway.fleet.fleet import Model
from gateway.fleet.routing import blocks
from gateway.fleet.worker import Worker
from gateway.services import Handover, Services
from gateway.text.answer import Answer, Delta
from workers.protocol.messages import Event

log = logging.getLogger("baton")

MAX_PARALLEL = 128  # answers of one request that run at once; each holds a connection


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of the completion's


class Generation:
    """Answers run inside `async with`, and leaving the block cancels them. Call `next` until `done`."""

    def __init__(
        self, services: Services, caller: Caller, model: Model, answers: list[Answer], cache_key: str | None
    ) -> None:
        self.model = model
        self.answers = answers
        self._services = services
        self._caller = caller
        self._metrics = services.metrics
        self._cache_key = cache_key
        self._arrived = caller.arrived
        self._pending: dict[int, Delta] = {}  # for a slow reader, each answer's deltas merge into one
        self._news = asyncio.Event()
        self._unfinished = len(answers)
        self._error: Exception | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self._caller.spend(prompt_tokens=self.usage.prompt_tokens)
        queue = iter(self.answers)
        self._tasks = [asyncio.create_task(self._work(queue)) for _ in range(min(len(self.answers), MAX_PARALLEL))]
        if further := len(self._tasks) - 1:
            self._caller.held.enter_context(self._services.admission.hold(self.model.name, self._caller.key, further))
        return self

    async def __aexit__(self, *exception: object) -> None:
        for task in self._tasks:
            task.cancel()

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._pending

    @property
    def usage(self) -> Usage:
        """So far. A prompt counts once, however many choices it has."""
        firsts = [answer for answer in self.answers if answer.request.choice == 0]
        return Usage(
            prompt_tokens=sum(len(answer.request.prompt) for answer in firsts),
            cached_tokens=sum(answer.cached_tokens for answer in firsts),
            completion_tokens=sum(len(answer.ids) for answer in self.answers),
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self.answers),
        )

    def wake(self) -> None:
        """Make `next` return, with or without news."""
        self._news.set()

    async def next(self) -> list[Delta]:
        """What is new since the last call. An error is raised once all that came before it has been returned."""
        if self._error is None:
            await self._news.wait()
            self._news.clear()
        deltas, self._pending = list(self._pending.values()), {}
        if self._error is not None and not deltas:
            raise self._error
        return deltas

    async def collect(self) -> list[Delta]:
        """Each whole answer: the plain view of the same stream."""
        whole = [Delta(answer.index) for answer in self.answers]
        while not self.done:
            for delta in await self.next():
                whole[delta.index].extend(delta)
        return whole

    async def _work(self, queue: Iterator[Answer]) -> None:
        try:
            for answer in queue:
                await self._run(answer)
        except Exception as error:
            self._error = self._error or error
            self.wake()

    async def _run(self, answer: Answer) -> None:
        name, fingerprint = self.model.name, self.model.handshake.fingerprint
        router, key, last = self._services.router, self._caller.key, self._arrived
        prefix: list[int] = []

        def take(event: Event) -> bool:
            nonlocal last
            now, begun = time.monotonic(), answer.begun
            if not begun and "queue_seconds" in event:
                self._metrics.first_token.labels(name).observe(now - last)
                self._metrics.queued.labels(name).observe(event["queue_seconds"])
                last = now
            if (gaps := len(event["ids"]) - (not begun)) > 0:
                self._metrics.between_tokens.observe(name, now - last, gaps)
            last = now
            if event["ids"] or "finish" in event:
                attempts.made_progress()
                self._caller.spend(completion_tokens=len(event["ids"]))
                self._add(answer.take(event))
            if "moved" in event and not answer.finish:
                raise Drained("it is draining")
            if "error" in event and not answer.finish:
                raise ApiError(event["error"], status=500, code="generation_failed")
            return answer.finish is not None

        def choose(ready: list[Worker]) -> Worker:
            nonlocal prefix
            weighs = len(ready) > 1 and self._services.settings.routing == "prefix"
            prefix = blocks(answer.request.prompt + answer.ids, key.cache_salt) if weighs else []
            return router.choose(ready, prefix, self._cache_key if weighs else None)

        async def generate(worker: Worker, client: WorkerClient) -> None:
            terms = {"tenant": key.name, "weight": key.weight, "cache_salt": key.cache_salt, "alone": attempts.alone}
            with router.sending(worker, prefix) as memory:
                await client.generate(answer.remainder().model_copy(update=terms), take)
            if prefix:  # a chat's next turn begins with this answer
                memory.note(blocks(answer.request.prompt + answer.ids, key.cache_salt))

        def lost(worker: Worker, error: WorkerLost) -> None:
            if answer.finish:  # its last event came just as the worker was declared down
                raise error
            self._caller.failovers += 1
            self._metrics.failovers.labels(name).inc()
            self._services.handovers.append(Handover(time.time(), name, worker.id, len(answer.ids), str(error)))
            log.info("Request %s left %s after %d tokens: %s", self._caller.id, worker.id, len(answer.ids), error)

        attempts = Attempts(self._services.fleet, fingerprint, name)
        with contextlib.suppress(WorkerLost):
            await attempts.run(generate, choose, lost)

    def _add(self, delta: Delta) -> None:
        if delta.finish:
            self._unfinished -= 1
            self._metrics.finished.labels(self.model.name, delta.finish).inc()
            self._metrics.end_to_end.labels(self.model.name).observe(time.monotonic() - self._arrived)
        if delta:
            self._pending.setdefault(delta.index, Delta(delta.index)).extend(delta)
            self.wake()
