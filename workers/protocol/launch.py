"""What `baton serve` asks of the process that plans its workers, and what it then starts each worker with."""

from pathlib import Path

from pydantic import BaseModel

from workers.common.settings import ModelSettings


class Launch(BaseModel):
    """All that the supervisor needs to start one worker, and to start it again the same."""

    settings: ModelSettings  # for this worker alone, with the revision resolved
    folder: Path  # the model's files, so that a restart needs no network
    tokenizer_folder: Path | None = None
    adapter_folder: Path | None = None
    adapter_revision: str | None = None
    draft: "Launch | None" = None  # the --draft model's, on the same devices
    lora_folders: dict[str, Path] = {}
    label: str  # its devices as the user knows them; the worker itself counts from 0
    environment: dict[str, str] = {}
    cores: list[int] = []  # the CPU cores that it keeps to; empty means all
    memory: dict[str, int] = {}  # its bytes of each device that it has to share with other workers
    warnings: list[str] = []
    checked: str | None = None  # from its handshake before it slept

    @property
    def labels(self) -> dict[str, str]:
        """The user's name for each of the worker's devices."""
        return dict(zip(self.settings.devices.split("+"), self.label.split("+"), strict=True))

    @property
    def shares(self) -> dict[str, int]:
        """`memory`, under the user's names."""
        return {self.labels.get(name, name): size for name, size in self.memory.items()}


class PlanRequest(BaseModel):
    """The models to serve and, in a reload, what runs now. Devices go by the user's names."""

    models: list[ModelSettings]
    unchanged: list[Launch] = []  # workers whose models keep their files and devices
    held: dict[str, int] = {}  # the bytes of each device that running workers hold
    free: dict[str, int] = {}  # from the last plan


class Footprint(BaseModel):
    """What a worker is expected to take of one device."""

    size: int  # 0 where no worker runs now, since it decides nothing there
    limit: int | None  # from --max-memory


class Plan(BaseModel):
    """The planner's reply: the workers to run, and the figures that say which can load beside those that run now."""

    launches: list[Launch]
    footprints: list[dict[str, Footprint]] = []  # one for each launch
    capacity: dict[str, int] = {}  # for each device that running workers hold, what would be free without them
    pools: dict[str, int] = {}  # the bytes of each shared device in which the models that sleep take turns
    free: dict[str, int] = {}  # of their devices, for later plans: no measure holds while workers come and go
