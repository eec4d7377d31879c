"""What a key may ask for: which models, and at what cost in tokens."""

from collections.abc import Collection
from typing import Any

from gateway.caller import Key
from gateway.errors import ApiError
from gateway.fleet.fleet import Fleet, Model
from gateway.fleet.worker import Worker
from workers.protocol.settings import Task

BYTES_PER_TOKEN = 4
LENGTH_FIELDS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def permitted_names(fleet: Fleet, key: Key) -> list[str]:
    if key.models is None:
        return fleet.names
    names = {name for worker in _workers(fleet, key) for name in worker.names}
    return [name for name in fleet.names if name in names]


def find_model(fleet: Fleet, key: Key, name: str | None, tasks: Collection[Task]) -> Model:
    """As `Fleet.model`, among the key's models."""
    if key.models is None:
        return fleet.model(name, tasks)
    model = fleet.model(_permitted_name(fleet, key, name, tasks), tasks)
    if model.name not in (names := permitted_names(fleet, key)):  # two models' workers can claim one alias
        raise _not_served(name, names)
    return model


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
    if len(served) > 1:
        raise ApiError(f"Set `model` to one of: {', '.join(served)}.", "model")
    return served[0]


def estimate(body: dict[str, Any], size: int, model: Model, per_minute: int) -> int:
    """The tokens that a request may come to, judged before it is tokenised. `body` has only its dialect's fields."""
    prompt_tokens = size // BYTES_PER_TOKEN
    if model.handshake.task != "generate":
        return prompt_tokens
    # Most clients set no length. To reckon each at a long context would let a key run only one at a time.
    unstated = model.max_context if body.get("ignore_eos") else max(1024, per_minute // 8)
    length = next((body[name] for name in LENGTH_FIELDS if _is_count(body.get(name))), unstated)
    prompt = body.get("prompt")
    prompts = len(prompt) if isinstance(prompt, list) and prompt and not isinstance(prompt[0], int) else 1
    choices = body["n"] if _is_count(body.get("n")) else 1
    return prompt_tokens + min(length, model.max_context) * prompts * choices


def _not_served(name: str | None, names: list[str]) -> ApiError:
    advice = f"Choose from: {', '.join(names)}." if names else "This key may use none of the models that are served."
    message = advice if name is None else f"The model {name[:200]!r} is not served here. {advice}"
    return ApiError(message, "model", status=404, code="model_not_found")


def _is_count(value: object) -> bool:
    return type(value) is int and value >= 0


def _workers(fleet: Fleet, key: Key) -> list[Worker]:
    """Any of a model's names allows all of them. Those from before or after a reload allow nothing."""
    return [each for each in fleet.workers if each.listed and key.models and not key.models.isdisjoint(each.names)]
