"""How full and how busy a worker's devices are."""

from workers.protocol.messages import DeviceUse
from workers.protocol.settings import Launch


class Usage:
    def __init__(self, launch: Launch) -> None:
        self._labels = launch.labels

    def __call__(self) -> list[DeviceUse]:
        """Called on the HTTP thread at every health check, so it must never wait for a step."""
        return [DeviceUse(device=label) for label in self._labels.values()]
