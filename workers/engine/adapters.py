"""The LoRA adapters that a worker holds, by digest. The runner has their tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workers.common.errors import StartupError
from workers.protocol.messages import AdapterInfo


@dataclass(eq=False)
class Adapter:
    """A loaded adapter. Each of its sequences refers to it, and its memory is freed with the last reference."""

    number: int  # what a step calls it; 0 is the base model
    info: AdapterInfo
    weights: Any = None


@dataclass
class Adapters:
    """Those that new sequences may use. Letting go of one leaves it to the sequences that have begun."""

    load: Callable[[Any], Adapter]  # of `LoraFiles`, on the engine's thread with no step in flight
    held: dict[str, Adapter] = field(default_factory=dict)

    @classmethod
    def refusing(cls, reason: str) -> "Adapters":
        def refuse(files: Any) -> Adapter:
            raise StartupError(f"The adapter {files.name} can't be served with --lora, since {reason}.")

        return cls(refuse)

    def add(self, files: Any) -> AdapterInfo:
        """Raises StartupError. Two names for the same files share one copy."""
        if (adapter := self.held.get(files.digest)) is None:
            adapter = self.held[files.digest] = self.load(files)
        return adapter.info.model_copy(update={"folder": str(files.folder)})
