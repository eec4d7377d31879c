"""Whether a new worker can load beside the running ones."""

from collections import Counter
from collections.abc import Iterable

from gateway.fleet.worker import Rest
from gateway.supervisor.local import LocalWorker, WorkerSpec


def bytes_held(workers: Iterable[LocalWorker]) -> dict[str, int]:
    """The bytes of each device that these workers hold, as they measured after loading."""
    total: Counter[str] = Counter()
    for local in workers:
        if (handshake := local.worker.handshake) and local.worker.rest is not Rest.ASLEEP:
            deployment = handshake.deployment
            shares = [share for share in deployment.placement if share.device != "disk"]
            weights = sum(share.weight_bytes for share in shares) or 1
            adapters = sum(info.size for info in local.worker.held.values())
            for share in shares:  # KV and adapters lie with the layers
                total[share.device] += share.used_bytes or share.weight_bytes
                total[share.device] += (deployment.kv_bytes + adapters) * share.weight_bytes // weights
    return dict(total)


class MemoryBudget:
    """What each device has for our workers, against what the running ones hold."""

    def __init__(self, capacity: dict[str, int], workers: list[LocalWorker]) -> None:
        """`workers` is the live list, so the budget follows those that start and stop."""
        self._workers = workers
        self._capacity = capacity

    def lacking(self, spec: WorkerSpec, outgoing: list[LocalWorker], pending: list[WorkerSpec]) -> set[str]:
        """The devices that have too little room for `spec`, which is among `pending`."""
        in_use = bytes_held(self._workers)
        lacking = set()
        for device, footprint in spec.footprint.items():
            if device in self._capacity and in_use.get(device, 0) + footprint.size > self._capacity[device]:
                lacking.add(device)
            if footprint.limit is not None:
                # --max-memory is for each worker. One that comes and one that goes share what it allows the first.
                going = [each for each in outgoing if device in each.spec.devices]
                sharers = sum(device in each.devices for each in pending)
                if bytes_held(going).get(device, 0) + footprint.size > sharers * footprint.limit:
                    lacking.add(device)
        return lacking
