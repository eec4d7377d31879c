"""An encoder request's life: its inputs go to the model's workers in slices, and move if a worker is lost."""

import asyncio
import base64
import struct
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gateway.caller import Caller
from gateway.errors import ApiError
from gateway.fleet.attempts import call
from gateway.fleet.fleet import Model
from gateway.services import Services
from workers.protocol.messages import Frame, InferReply, InferRequest

SLICE_TOKENS = 16384
SLICE_INPUTS = 256
SLICES_PER_WORKER = 2  # one runs while the other travels


@dataclass(frozen=True, slots=True)
class Row:
    """One input of the model. It is framed only when its slice leaves, so documents share their query's tokens."""

    name: str  # where the request has it, like "input[3]"
    frame: Frame
    first: Sequence[int]
    second: Sequence[int] = ()

    def __len__(self) -> int:
        return self.frame.size + len(self.first) + len(self.second)


async def infer(
    services: Services, caller: Caller, model: Model, rows: list[Row], dimensions: int | None = None
) -> list[bytes]:
    """Each row's output, as `InferReply` describes it."""
    fleet, metrics, fingerprint = services.fleet, services.metrics, model.handshake.fingerprint
    caller.spend(prompt_tokens=sum(map(len, rows)))
    outputs = [b""] * len(rows)
    slices = _slices(rows)
    waits: list[float] = []

    async def work() -> None:
        for indexes in slices:
            inputs = [rows[index].frame.fill(rows[index].first, rows[index].second) for index in indexes]
            key = caller.key
            request = InferRequest(
                inputs=inputs, dimensions=dimensions, tenant=key.name, weight=key.weight, fingerprint=fingerprint
            )
            reply = InferReply.model_validate(await call(fleet, fingerprint, model.name, "/infer", request))
            if reply.error is not None:
                name = rows[indexes[reply.failed]].name
                raise ApiError(f"`{name}` failed. {reply.error}", name, status=500, code="inference_failed")
            waits.append(reply.queue_seconds)
            for index, output in zip(indexes, reply.outputs, strict=True):
                outputs[index] = base64.b64decode(output)

    workers = await fleet.available(fingerprint, model.name)
    tasks = [asyncio.create_task(work()) for _ in range(SLICES_PER_WORKER * len(workers))]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    metrics.queued.labels(model.name).observe(min(waits, default=0))
    metrics.end_to_end.labels(model.name).observe(time.monotonic() - caller.arrived)
    metrics.finished.labels(model.name, "stop").inc()
    return outputs


def floats(output: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(output) // 4}f", output)


def _slices(rows: list[Row]) -> Iterator[list[int]]:
    """Rows of like length travel together, so that they need little padding."""
    indexes: list[int] = []
    tokens = 0
    for index in sorted(range(len(rows)), key=lambda index: len(rows[index])):
        if indexes and (tokens + len(rows[index]) > SLICE_TOKENS or len(indexes) == SLICE_INPUTS):
            yield indexes
            indexes, tokens = [], 0
        indexes.append(index)
        tokens += len(rows[index])
    if indexes:
        yield indexes
