"""The machine's devices, as a plan sees them."""

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, cached_property

from workers.devices import drivers, host, inventory, visibility
from workers.devices.inventory import Device


class Machine:
    """Asks about each device once, and only if it must. The bytes that our own workers hold count as free."""

    def __init__(self, held: Mapping[str, int] | None = None) -> None:
        self.held = held or {}
        self.describe = cache(lambda name: self._vacated(inventory.describe(name)))

    def memory(self, name: str) -> Device:
        """As `describe`, but a CPU is measured without torch."""
        return self._vacated(Device(name, *host.memory())) if name == "cpu" else self.describe(name)

    @cached_property
    def gpus(self) -> list[str]:
        """Those that torch sees."""
        return inventory.gpu_names()

    @cached_property
    def cards(self) -> list[drivers.Card]:
        return drivers.find_cards()

    @cached_property
    def warnings(self) -> list[str]:
        """A cause and a fix for each GPU that torch doesn't see."""
        idle = drivers.unusable(self.cards, inventory.backend(), bool(self.gpus))
        return idle + visibility.unseen(self.gpus, inventory.backend(), os.environ)

    def _vacated(self, device: Device) -> Device:
        return replace(device, free=min(device.total, device.free + self.held.get(device.name, 0)))
