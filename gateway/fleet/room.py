"""Whether a new worker can load beside the running ones."""

from collections import Counter
from collections.abc import Iterable

from gateway.fleet.local import LocalWorker, Order


def held(crew: Iterable[LocalWorker]) -> dict[str, int]:
    """The bytes of each device that these workers hold, as they measured after loading."""
    total: Counter[str] = Counter()
    for local in crew:
        if handshake := local.worker.handshake:
            deployment = handshake.deployment
            shares = [share for share in deployment.placement if share.device != "disk"]
            weights = sum(share.weight_bytes for share in shares) or 1
            for share in shares:  # KV lies with the layers
                total[share.device] += share.used_bytes or share.weight_bytes
                total[share.device] += deployment.kv_bytes * share.weight_bytes // weights
    return dict(total)


class Room:
    def __init__(self, capacity: dict[str, int], crew: list[LocalWorker]) -> None:
        """`crew` is the live list, so the room follows the workers that start and stop."""
        self._crew = crew
        self._capacity = capacity

    def lacking(self, order: Order, outgoing: list[LocalWorker], pending: list[Order]) -> set[str]:
        """The devices that have too little room for `order`, which is among `pending`."""
        in_use = held(self._crew)
        lacking = set()
        for device, footprint in order.footprint.items():
            if device in self._capacity and in_use.get(device, 0) + footprint.size > self._capacity[device]:
                lacking.add(device)
            if footprint.limit is not None:
                # --max-memory is for each worker. One that comes and one that goes share what it allows the first.
                going = [each for each in outgoing if device in each.order.devices]
                seats = sum(device in each.devices for each in pending)
                if held(going).get(device, 0) + footprint.size > seats * footprint.limit:
                    lacking.add(device)
        return lacking
