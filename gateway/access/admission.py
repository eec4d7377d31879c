"""Lets a request in to a model: one that its key may use, with room in its queue, within the key's rate.

The queue is bounded, and keeps room for every key. This decides only who may wait. The order in which they are served
is the workers' to decide, by the same weights.
"""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from gateway.access.keys import Caller, Demand, Key, Keys
from gateway.access.ledger import Ledger
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet, ServedModel, shutting_down
from gateway.fleet.worker import Worker
from workers.common.settings import Task

RETRY_SECONDS = 1
BYTES_PER_TOKEN = 4
MAX_PARALLEL = 128  # answers of one request that run at once; each holds a connection


class Admission:
    """The answers under way for each model, and the gate to them."""

    def __init__(self, fleet: Fleet, max_queue: int, ledger: Ledger | None = None) -> None:
        self.max_queue = max_queue
        self.ledger = ledger or Ledger(Keys())
        self._fleet = fleet
        self._held: defaultdict[str, Counter[Key]] = defaultdict(Counter)  # answers under way, by model

    async def admit(self, caller: Caller, name: str | None, tasks: Collection[Task], answers: int = 1) -> ServedModel:
        """The model that is asked for, once a worker is ready or asleep. `caller.held` gets all that this takes."""
        fleet, key = self._fleet, caller.key
        model = find_model(fleet, key, name, tasks)
        # All at once, and before any waiting or tokenising: or a burst would be in before any of it was counted.
        caller.places = self._find_room(model.name, key, min(answers, MAX_PARALLEL))
        caller.held.enter_context(self._hold(model.name, key, caller.places))

        if fleet.refusing:
            raise shutting_down()
        began = time.monotonic()
        while not fleet.takes_requests(model):
            began = await fleet.wait_for_worker(model.name, began)
            model = find_model(fleet, key, name, tasks)  # a worker that comes back may bring other weights or names
        caller.held.enter_context(fleet.holding(model))
        caller.model = model.public_name

        per_minute = key.quota.tokens.per_minute if key.quota and key.quota.tokens else 0
        await self.ledger.reserve(caller, _estimate(caller.demand, model, per_minute))
        return model

    @contextmanager
    def _hold(self, model: str, key: Key, answers: int) -> Iterator[None]:
        held = self._held[model]
        held[key] += answers
        try:
            yield
        finally:
            held[key] -= answers
            if not held[key]:
                del held[key]

    def _find_room(self, model: str, key: Key, answers: int) -> int:
        """The places that a request gets: one for each answer, unless that is more than its key could ever have."""
        held = self._held[model]
        workers = (each for each in self._fleet.workers if each.state == "ready" or each.dormant)
        seats = sum(each.seats for each in workers if model in each.names)
        room = max(1, seats) + self.max_queue
        if (total := held.total()) + answers <= room:
            return answers
        # A full queue still takes a key up to its share, and so can grow to twice its size.
        rivals = held.keys() - {key}
        share = math.ceil(room * key.weight / (key.weight + sum(each.weight for each in rivals)))
        places = min(answers, share)
        if held[key] + places <= share and total + places <= 2 * room:
            return places
        more = f", and no room for {answers} more" if answers > 1 else ""
        if key.name and held[key] + places > share:
            message = f"{model} is busy, and this key has {held[key]} answers under way{more}. Send fewer at once."
            raise ApiError(message, status=429, code="queue_full", retry_after=RETRY_SECONDS)
        message = f"{model} has {total} answers under way{more}: its workers and --max-queue are full. Try again soon."
        raise ApiError(message, status=503, code="overloaded", retry_after=RETRY_SECONDS)


def permitted_names(fleet: Fleet, key: Key) -> list[str]:
    if key.models is None:
        return fleet.names
    names = {name for worker in _workers(fleet, key) for name in worker.names} | key.models
    return [name for name in fleet.names if name in names]


def find_model(fleet: Fleet, key: Key, name: str | None, tasks: Collection[Task]) -> ServedModel:
    """The model that `Fleet.model` finds, among the key's models."""
    if key.models is None:
        return fleet.model(name, tasks)
    model = fleet.model(_permitted_name(fleet, key, name, tasks), tasks)
    if model.public_name not in (names := permitted_names(fleet, key)):  # two models' workers can claim one alias
        raise _not_served(name, names)
    return model


def may_generate(fleet: Fleet, key: Key) -> bool:
    names = set(permitted_names(fleet, key))
    workers = (worker for worker in fleet.workers if not names.isdisjoint(worker.all_names))
    return any(worker.handshake and worker.handshake.task == "generate" for worker in workers)


def _permitted_name(fleet: Fleet, key: Key, name: str | None, tasks: Collection[Task]) -> str:
    """The name to ask the fleet for. To this key, other models look as if they were not served."""
    if not fleet.names:
        raise ApiError("No worker has reported yet. See /status.", status=503, code="no_worker")
    names = permitted_names(fleet, key)
    if not names or (name is not None and name not in names):
        raise _not_served(name, names)
    if name is not None:
        return name
    workers = [worker for worker in _workers(fleet, key) if worker.names[0] in names] or _workers(fleet, key)
    fitting = [each for each in workers if each.handshake is None or each.handshake.task in tasks]
    served = list(dict.fromkeys(each.names[0] for each in fitting or workers[:1]))  # the fleet explains a wrong route
    if "generate" in tasks or not served:  # a key with a base model need not name it, however many adapters it has
        adapters = [name for name in names if any(name in worker.adapters for worker in fleet.workers)]
        served = served if fitting or not adapters else adapters
    if len(served) > 1:
        raise ApiError(f"Set `model` to one of: {', '.join(served)}.", "model")
    return served[0]


def _estimate(demand: Demand, model: ServedModel, per_minute: int) -> int:
    """The tokens that a request may come to."""
    prompt_tokens = demand.body_bytes // BYTES_PER_TOKEN
    if model.handshake.task != "generate":
        return prompt_tokens
    # Most clients set no length. To reckon each at a long context would let a key run only one at a time.
    unstated = model.max_context if demand.ignore_eos else max(1024, per_minute // 8)
    length = unstated if demand.max_tokens is None else demand.max_tokens
    return prompt_tokens + min(length, model.max_context) * demand.answers


def _not_served(name: str | None, names: list[str]) -> ApiError:
    advice = f"Choose from: {', '.join(names)}." if names else "This key may use none of the models that are served."
    message = advice if name is None else f"The model {name[:200]!r} is not served here. {advice}"
    return ApiError(message, "model", status=404, code="model_not_found")


def _workers(fleet: Fleet, key: Key) -> list[Worker]:
    """The listed workers of a key's models. Any of a model's names allows all of them, but none of its adapters."""
    return [each for each in fleet.workers if each.listed and key.models and not key.models.isdisjoint(each.names)]
