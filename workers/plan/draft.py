"""What a plan works on, until it is written out as launches."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from workers import hub
from workers.protocol.settings import ModelSettings

if TYPE_CHECKING:
    from workers.model.loading.skeleton import Skeleton


@dataclass
class Model:
    settings: ModelSettings
    files: hub.Files
    warnings: list[str] = field(default_factory=list)

    @property
    def file_bytes(self) -> int:
        """The size of its weights' files, or 0 if they are not here."""
        return self.files.model.weight_bytes

    @cached_property
    def skeleton(self) -> "Skeleton":
        from workers.model.loading.skeleton import Skeleton

        return Skeleton(self.settings, self.files.model.folder)


@dataclass
class Worker:
    model: Model
    devices: list[str]
    memory: dict[str, int] = field(default_factory=dict)  # its bytes of each device that it shares
