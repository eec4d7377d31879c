"""A generation's life: each of its answers runs on a worker, and moves to another if that one is lost."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass

from gateway.access.keys import Caller
from gateway.errors import ApiError, first_error
from gateway.fleet.client import Drained, WorkerLost
from gateway.fleet.failover import Failover, addressed
from gateway.fleet.fleet import ServedModel
from gateway.fleet.routing import blocks
from gateway.fleet.worker import Worker
from gateway.requests.services import FailoverRecord, Services
from gateway.text.answer import Answer, Delta
from workers.protocol.messages import Event

log = logging.getLogger("baton")


@dataclass(frozen=True)
class TokenUsage:
    """The tokens of a whole request."""

    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int  # of the completion's


class Generation:
    """One request's answers. Either `collect` them, or call `next` until `done`, inside `running`."""

    def __init__(
        self, services: Services, caller: Caller, model: ServedModel, answers: list[Answer], cache_key: str | None
    ) -> None:
        self.model = model
        self.answers = answers
        self.services = services
        self.caller = caller
        self.cache_key = cache_key
        self._pending: dict[int, Delta] = {}  # for a slow reader, each answer's deltas merge into one
        self._news = asyncio.Event()
        self._scored = {answer.index: asyncio.Event() for answer in answers if answer.request.score_prompt}
        self._unfinished = len(answers)
        self._error: Exception | None = None

    @property
    def done(self) -> bool:
        return not self._unfinished and not self._pending

    @property
    def usage(self) -> TokenUsage:
        """The tokens so far. A prompt counts once, however many choices it has."""
        firsts = [answer for answer in self.answers if answer.request.choice == 0]
        return TokenUsage(
            prompt_tokens=sum(len(answer.request.prompt) for answer in firsts),
            cached_tokens=sum(answer.cached_tokens for answer in firsts),
            completion_tokens=sum(len(answer.ids) for answer in self.answers),
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self.answers),
        )

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the answers while the block does. Leaving it cancels them, which frees their workers at once."""
        self.caller.spend(prompt_tokens=self.usage.prompt_tokens)
        queue = iter(self.answers)
        with first_error():
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._work(queue)) for _ in range(self.caller.places)]
                yield
                for task in tasks:
                    task.cancel()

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
        async with self.running():
            while not self.done:
                for delta in await self.next():
                    whole[delta.index].extend(delta)
        return whole

    async def _work(self, queue: Iterator[Answer]) -> None:
        try:
            for answer in queue:
                # A prompt's first choice scores it for all. The others then find it in the cache.
                if (choice := answer.request.choice) and (scored := self._scored.get(answer.index - choice)):
                    await scored.wait()
                await self._generate(answer)
        except Exception as error:  # kept for `next`, so that the text before it reaches the client
            self._error = self._error or error
            self.wake()

    async def _generate(self, answer: Answer) -> None:
        """One answer from its first token to its last, on as many workers as it takes."""
        services, model, asked = self.services, self.model, answer.request
        context, last_event = len(asked.prompt) + asked.max_tokens, self.caller.arrived
        needs = model.handshake.fingerprint, model.name, context, bool(asked.images), model.adapter
        with Failover(services.fleet, *needs) as failover:
            while not answer.finish:
                ready = await failover.candidates()
                by_cache = len(ready) > 1 and services.config.settings.routing == "prefix"
                prefix = blocks(asked.prompt + answer.ids, asked.cache_scope, asked.images) if by_cache else []
                worker = services.router.choose(ready, prefix, self.cache_key if by_cache else None)
                request = addressed(answer.remainder(), worker)
                if failover.alone:
                    request = request.model_copy(update={"alone": True})
                try:
                    with services.router.sending(worker, prefix) as cached:
                        async with worker.lease() as client, aclosing(client.generate(request)) as events:
                            async for event in events:
                                last_event = self._measure(event, not answer.begun, last_event)
                                if event["ids"] or "finish" in event:
                                    failover.made_progress()
                                    self._publish(self._take(answer, event))
                                if answer.finish or answer.diverged:
                                    break
                                if "moved" in event:
                                    raise Drained("it is draining")
                                if "error" in event:
                                    raise ApiError(event["error"], status=500, code="generation_failed")
                    if prefix:  # a chat's next turn begins with this answer
                        cached.note(blocks(asked.prompt + answer.ids, asked.cache_scope, asked.images))
                except WorkerLost as error:
                    failover.lost(error)
                    self._record_failover(answer, worker, error)

    def _take(self, answer: Answer, event: Event) -> Delta:
        """Add an event to its answer, and charge the caller what the reply's `usage` will say."""
        had, is_first = len(answer.ids), not answer.begun
        delta = answer.take(event)
        self.caller.spend(completion_tokens=len(answer.ids) - had)
        if is_first and answer.request.choice == 0:
            self.caller.cached_tokens += answer.cached_tokens
        return delta

    def _publish(self, delta: Delta) -> None:
        if scored := self._scored.get(delta.index):
            scored.set()
        if delta.finish:
            self._unfinished -= 1
            metrics = self.services.metrics
            metrics.finished.labels(self.model.public_name, delta.finish).inc()
            metrics.end_to_end.labels(self.model.public_name).observe(time.monotonic() - self.caller.arrived)
        if delta:
            if (earlier := self._pending.setdefault(delta.index, delta)) is not delta:
                earlier.extend(delta)
            self.wake()

    def _measure(self, event: Event, is_first: bool, last_event: float) -> float:
        """Record an event's latencies, and return its time."""
        metrics, name, now = self.services.metrics, self.model.public_name, time.monotonic()
        if is_first and "queue_seconds" in event:
            metrics.first_token.labels(name).observe(now - last_event)
            metrics.queued.labels(name).observe(event["queue_seconds"])
            last_event = now
        if (gaps := len(event["ids"]) - is_first) > 0:
            metrics.between_tokens.observe(name, now - last_event, gaps)
        return now

    def _record_failover(self, answer: Answer, worker: Worker, error: WorkerLost) -> None:
        name, tokens = self.model.public_name, len(answer.ids)
        self.caller.failovers += 1
        self.services.metrics.failovers.labels(name).inc()
        self.services.failovers.append(FailoverRecord(time.time(), name, worker.id, tokens, str(error)))
        log.info("Request %s left %s after %d tokens: %s", self.caller.id, worker.id, tokens, error)
