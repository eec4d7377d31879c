"""How much of a device each worker gets, where several share it or a reload must find room."""

from workers.devices import budget
from workers.devices.inventory import Device
from workers.devices.machine import Machine
from workers.devices.shape import weight_bytes
from workers.plan.draft import Worker
from workers.protocol.launch import Footprint
from workers.protocol.settings import ModelSettings

PROCESS_BYTES = 2**30  # what a worker takes of a device besides its model, roughly


def share_memory(workers: list[Worker], machine: Machine) -> None:
    """Left to itself, the first worker to load would fill a device with KV."""
    for name in {name for worker in workers for name in worker.devices}:
        tenants = [worker for worker in workers if name in worker.devices]
        if len(tenants) > 1:
            device = machine.memory(name)
            claims = [_claim(worker, device, machine) for worker in tenants]
            memory = budget.budget(device, ModelSettings())
            for worker, part in zip(tenants, budget.share(memory, claims), strict=True):
                worker.memory[name] = part


def footprint(worker: Worker, name: str, machine: Machine) -> Footprint:
    """With less room than this, a worker would start with a smaller KV cache, and keep it."""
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


def _claim(worker: Worker, device: Device, machine: Machine) -> budget.Claim:
    settings, size = worker.model.settings, worker.model.file_bytes
    most = budget.stated_limit(settings, device.name, device.total)
    if device.kind == "cpu" and size:  # the files' size will do: a CPU's KV cache is small unless asked for
        widened = 2 * size if settings.dtype in ("auto", "float32") and not settings.quantize else size
        least = 0 if settings.device_map == "auto" else widened if settings.dtype == "float32" else size
        return budget.Claim(least + PROCESS_BYTES + (settings.kv_memory or 0), most, wish=widened - least)
    skeleton = worker.model.skeleton
    dtype, placed = skeleton.arrange([machine.describe(name) for name in worker.devices], machine.describe("cpu"))
    shape, use = skeleton.shape(dtype, device.kind), placed.uses[device.name]
    kv = shape.tokens * use.token_bytes
    full = use.weights + use.working + kv
    wish = 0 if settings.max_context or settings.kv_memory else kv  # without these, the context can shrink
    if settings.device_map == "auto":  # and its layers can leave
        wish += weight_bytes(part for part in shape.parts if part.layer and placed.places[part.name] == device.name)
    if settings.kv_memory or skeleton.task != "generate":  # it has no use for more, beyond some slack
        most = min(most or device.total, full + PROCESS_BYTES + weight_bytes(shape.parts) // 10)
    return budget.Claim(full - wish, most, wish)
