"""How much of a device each worker gets, where several share it or a reload must find room."""

from workers.common.settings import ModelSettings
from workers.devices import budget
from workers.devices.inventory import Device, Machine
from workers.devices.placement import weight_bytes
from workers.plan.groups import PROCESS_BYTES, PlannedWorker
from workers.protocol.launch import Footprint


def share_memory(workers: list[PlannedWorker], machine: Machine) -> dict[str, int]:
    """Give each worker its part of the devices that it shares, or the first to load would fill them with KV.

    Returns the bytes of each such device that are for the workers that sleep.
    """
    pools = {}
    for name in {name for worker in workers for name in worker.devices}:
        tenants = [worker for worker in workers if name in worker.devices]
        if len(tenants) > 1:
            device = machine.memory(name)
            sleepers = [worker for worker in tenants if worker.model.settings.idle_timeout]
            residents = [worker for worker in tenants if not worker.model.settings.idle_timeout]
            claims = ([_claim(worker, device, machine) for worker in kind] for kind in (residents, sleepers))
            parts, pool = budget.share_in_turns(budget.budget(device, ModelSettings()), *claims)
            for worker, part in zip(residents + sleepers, parts, strict=True):
                worker.memory[name] = part
            if sleepers:
                pools[name] = pool
    return pools


def footprint(worker: PlannedWorker, name: str, machine: Machine) -> Footprint:
    """The room that a worker needs on a device. With less it would start with a smaller KV cache, and keep it."""
    settings = worker.model.settings
    limit = budget.stated_limit(settings, name, machine.memory(name).total) if settings.max_memory else None
    if name not in machine.held:
        return Footprint(size=0, limit=limit)
    device = machine.memory(name)
    size = budget.budget(device, settings, worker.memory.get(name))
    claim = _claim(worker, device, machine)
    if device.kind == "cpu":  # its KV cache doesn't fill the memory, and a full context is seldom as large as weights
        size = min(size, claim.need + claim.wish + (0 if settings.kv_memory else worker.model.file_bytes))
    return Footprint(size=claim.capped(size), limit=limit)


def _claim(worker: PlannedWorker, device: Device, machine: Machine) -> budget.Claim:
    settings, size = worker.model.settings, worker.model.file_bytes
    most = budget.stated_limit(settings, device.name, device.total)
    if worker.model.is_spacy:  # it has no KV cache, and so no use for more
        return budget.Claim(size + PROCESS_BYTES, min(most or device.total, size + 2 * PROCESS_BYTES))
    if device.kind == "cpu" and size:  # the files' size will do: a CPU's KV cache is small unless asked for
        widened = 2 * size if settings.dtype in ("auto", "float32") and not settings.quantize else size
        least = 0 if settings.device_map == "auto" else widened if settings.dtype == "float32" else size
        processes = len(worker.devices) if settings.split == "tensor" else 1
        others = processes * PROCESS_BYTES + (settings.kv_memory or 0) + worker.model.lora_bytes
        return budget.Claim(least + others, most, wish=widened - least)
    skeleton = worker.model.skeleton
    dtype, placed = skeleton.arrange([machine.describe(name) for name in worker.devices], machine.describe("cpu"))
    shape, use = skeleton.shape(dtype, device.kind), placed.uses[device.name]
    kv = shape.tokens * use.token_bytes
    full = use.weights + use.working + kv + worker.model.lora_bytes // len(worker.devices)
    wish = 0 if settings.max_context or settings.kv_memory else kv  # without these, the context can shrink
    if settings.device_map == "auto":  # and its layers can leave
        wish += weight_bytes(part for part in shape.parts if part.layer and placed.places[part.name] == device.name)
    if settings.kv_memory or skeleton.task != "generate":  # it has no use for more, beyond some slack
        most = min(most or device.total, full + PROCESS_BYTES + weight_bytes(shape.parts) // 10)
    return budget.Claim(full - wish, most, wish)
