"""The step loop of an encoder, whose inputs each need one forward pass and leave no cache."""

import base64
import time
from bisect import bisect_right
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from workers.engine.fair_share import FairShare
from workers.engine.loop import StepLoop
from workers.protocol.messages import InferReply, InferRequest, Input, Stats


@dataclass(frozen=True)
class Failure:
    message: str


@dataclass(frozen=True)
class JobInput:
    """One input of a job."""

    job: "Job"
    index: int
    input: Input

    @property
    def length(self) -> int:
        return self.input.length


class Job:
    """One request. Cancelling its `reply` drops the inputs that have not run."""

    def __init__(self, request: InferRequest) -> None:
        self.request = request
        self.reply: Future[InferReply] = Future()
        self.waiting = sorted(
            (JobInput(self, *each) for each in enumerate(request.inputs)), key=lambda item: item.length
        )
        self._outputs: dict[int, str] = {}
        self._arrived = time.monotonic()
        self._queue_seconds: float | None = None

    def complete(self, item: JobInput, output: bytes | Failure, began: float) -> None:
        if self._queue_seconds is None:
            self._queue_seconds = max(0, began - self._arrived)
        if isinstance(output, Failure):
            self._answer(InferReply(error=output.message, failed=item.index))
            return
        self._outputs[item.index] = base64.b64encode(output).decode()
        if len(self._outputs) == len(self.request.inputs):
            outputs = [self._outputs[index] for index in range(len(self._outputs))]
            self._answer(InferReply(outputs=outputs, queue_seconds=self._queue_seconds))

    def _answer(self, reply: InferReply) -> None:
        if not self.reply.done() and self.reply.set_running_or_notify_cancel():
            self.reply.set_result(reply)


class Batcher:
    """Fills each step with inputs. Jobs take turns to lead, so a small one waits only a step for each job ahead."""

    def __init__(self, max_batch: int, step_tokens: int, max_padding: int) -> None:
        self.max_batch = max_batch
        self.step_tokens = step_tokens  # padding counts; an input that is longer than this runs alone
        self.max_padding = max_padding  # tokens in one step
        self.jobs: deque[Job] = deque()
        self._shares = FairShare()

    def add(self, job: Job) -> None:
        self._shares.join(job.request.tenant, {each.request.tenant for each in self.jobs})
        self.jobs.append(job)

    def schedule(self) -> list[JobInput]:
        """The leader's longest input sets the width. The longest inputs that fit it, from any job, fill the rows."""
        for job in self.jobs:
            if job.reply.done():  # it failed, or its client left
                job.waiting.clear()
            if not job.waiting:
                self._shares.leave(job.request.tenant)
        waiting = (job for job in self.jobs if job.waiting)
        self.jobs = deque(sorted(waiting, key=lambda job: self._shares.served[job.request.tenant]))
        if not self.jobs:
            return []
        width = self.jobs[0].waiting[-1].length
        rows = min(self.max_batch, max(1, self.step_tokens // width))
        spare = self.max_padding
        batch: list[JobInput] = []
        for job in self.jobs:
            at = bisect_right(job.waiting, width, key=lambda item: item.length) - 1
            while at >= 0 and len(batch) < rows and (padding := width - job.waiting[at].length) <= spare:
                batch.append(job.waiting.pop(at))
                self._shares.charge(job.request.tenant, job.request.weight, width)
                spare -= padding
                at -= 1
        self.jobs.rotate(-1)
        return batch


class BatchRunner(Protocol):
    def run(self, batch: list[JobInput]) -> list[bytes | Failure]:
        """Each item's output, as `InferReply` describes it."""


class EncoderEngine(StepLoop):
    """The step loop of an encoder. Any thread may submit a job, or read `stats` and `step_seconds`."""

    def __init__(self, batcher: Batcher, runner: BatchRunner) -> None:
        super().__init__()
        self.batcher = batcher
        self.runner = runner
        self.stats = Stats(seats=batcher.max_batch)  # replaced whole

    def submit(self, request: InferRequest) -> Future[InferReply]:
        job = Job(request)
        self._inbox.put(partial(self.batcher.add, job))
        return job.reply

    def _step(self) -> bool:
        batch = self.batcher.schedule()
        self._update(running=len(batch), waiting=sum(len(job.waiting) for job in self.batcher.jobs))
        if not batch:
            return False
        began = time.monotonic()
        outputs = self.runner.run(batch)
        tokens = sum(item.length for item in batch)
        self._update(running=0, steps=self.stats.steps + 1, prompt_tokens=self.stats.prompt_tokens + tokens)
        for item, output in zip(batch, outputs, strict=True):
            item.job.complete(item, output, began)
        return True

    def _update(self, **figures: int) -> None:
        self.stats = self.stats.model_copy(update=figures)
