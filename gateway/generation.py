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
        self.services = services
        self.caller = caller
        self.cache_key = cache_key
        self._pending: dict[int, Delta] = {}  # for a slow reader, each answer's deltas merge into one
        self._news = asyncio.Event()
        self._unfinished = len(answers)
        self._error: Exception | None = None
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> Self:
        self.caller.spend(prompt_tokens=self.usage.prompt_tokens)
        queue = iter(self.answers)
        self._tasks = [asyncio.create_task(self._work(queue)) for _ in range(min(len(self.answers), MAX_PARALLEL))]
        if further := len(self._tasks) - 1:
            self.caller.held.enter_context(self.services.admission.hold(self.model.name, self.caller.key, further))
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

    def add(self, delta: Delta) -> None:
        if delta.finish:
            self._unfinished -= 1
            metrics = self.services.metrics
            metrics.finished.labels(self.model.name, delta.finish).inc()
            metrics.end_to_end.labels(self.model.name).observe(time.monotonic() - self.caller.arrived)
        if delta:
            if (earlier := self._pending.setdefault(delta.index, delta)) is not delta:
                earlier.extend(delta)
            self.wake()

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
                await _Run(self, answer).to_the_end()
        except Exception as error:
            self._error = self._error or error
            self.wake()


class _Run:
    """One answer, on as many workers as it takes."""

    def __init__(self, generation: Generation, answer: Answer) -> None:
        self._generation = generation
        self._answer = answer
        self._services, self._caller, self._name = generation.services, generation.caller, generation.model.name
        tokens = len(answer.request.prompt) + answer.request.max_tokens
        self._attempts = Attempts(self._services.fleet, generation.model.handshake.fingerprint, self._name, tokens)
        self._last_event = self._caller.arrived
        self._prefix: list[int] = []  # the router's names for what it has so far

    async def to_the_end(self) -> None:
        with contextlib.suppress(WorkerLost):  # see `_on_loss`
            await self._attempts.run(self._generate, self._choose, self._on_loss)

    def _choose(self, ready: list[Worker]) -> Worker:
        by_cache = len(ready) > 1 and self._services.settings.routing == "prefix"
        self._prefix = self._blocks() if by_cache else []
        return self._services.router.choose(ready, self._prefix, self._generation.cache_key if by_cache else None)

    def _blocks(self) -> list[int]:
        return blocks(self._answer.request.prompt + self._answer.ids, self._answer.request.cache_salt)

    async def _generate(self, worker: Worker, client: WorkerClient) -> None:
        request = self._answer.remainder()
        if self._attempts.alone:
            request = request.model_copy(update={"alone": True})
        with self._services.router.sending(worker, self._prefix) as memory:
            await client.generate(request, self._take)
        if self._prefix:  # a chat's next turn begins with this answer
            memory.note(self._blocks())

    def _take(self, event: Event) -> bool:
        """Returns whether the answer is whole."""
        answer = self._answer
        self._measure(event)
        if event["ids"] or "finish" in event:
            self._attempts.made_progress()
            self._caller.spend(completion_tokens=len(event["ids"]))
            self._generation.add(answer.take(event))
        if answer.finish:
            return True
        if "moved" in event:
            raise Drained("it is draining")
        if "error" in event:
            raise ApiError(event["error"], status=500, code="generation_failed")
        return False

    def _measure(self, event: Event) -> None:
        metrics, now, is_first = self._services.metrics, time.monotonic(), not self._answer.begun
        if is_first and "queue_seconds" in event:
            metrics.first_token.labels(self._name).observe(now - self._last_event)
            metrics.queued.labels(self._name).observe(event["queue_seconds"])
            self._last_event = now
        if (gaps := len(event["ids"]) - is_first) > 0:
            metrics.between_tokens.observe(self._name, now - self._last_event, gaps)
        self._last_event = now

    def _on_loss(self, worker: Worker, error: WorkerLost) -> None:
        if self._answer.finish:  # its last event came just as the worker was declared down, so don't try another
            raise error
        tokens = len(self._answer.ids)
        self._caller.failovers += 1
        self._services.metrics.failovers.labels(self._name).inc()
        self._services.handovers.append(Handover(time.time(), self._name, worker.id, tokens, str(error)))
        log.info("Request %s left %s after %d tokens: %s", self._caller.id, worker.id, tokens, error)
