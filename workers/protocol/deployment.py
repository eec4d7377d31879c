"""Where and how a worker runs its model, as measured after loading. Start-up and /status both show it."""

from typing import Literal

from pydantic import BaseModel

from workers.common.units import format_size

Execution = Literal["eager", "compiled", "captured"]


class Share(BaseModel):
    """What one device, or the disk, holds."""

    device: str
    modules: str
    weight_bytes: int
    used_bytes: int | None = None  # all that the worker held there after loading, before its KV cache
    budget_bytes: int | None = None
    rank: int | None = None  # with --split tensor, each share has a process of its own
    pid: int | None = None
    kv_bytes: int | None = None  # of that rank

    def describe(self) -> str:
        place = self.device if self.rank is None else f"rank {self.rank} on {self.device}"
        line = f"  {place}: {self.modules} ({format_size(self.weight_bytes)})"
        if self.used_bytes is None or self.budget_bytes is None:
            return line
        return f"{line}; {format_size(self.used_bytes)} in use after loading, of {format_size(self.budget_bytes)}"


class Deployment(BaseModel):
    """A loaded model's place, size and way of running: the part of a handshake that is only for people to read."""

    device_map: dict[str, str]
    dtype: str
    quantization: str | None = None
    weight_bytes: int
    placement: list[Share] = []
    stages: int = 1
    split: str = "layers"
    kv_bytes: int = 0
    kv_tokens: int = 0
    kv_dtype: str = "auto"
    kv_dir: str = ""  # the folder and its limit, in words
    runner: str = ""
    runner_reason: str = ""
    execution: Execution = "eager"
    execution_reason: str = ""
    warmup_tokens_per_second: float | None = None
    warnings: list[str] = []

    def describe(self, name: str, label: str, max_context: int) -> list[str]:
        form = (
            f"{self.quantization} weights, computed in {self.dtype}" if self.quantization else f"{self.dtype} weights"
        )
        stages = f", in {self.stages} stages" if self.stages > 1 else ""
        stages += ", split by tensor" if self.split == "tensor" else ""
        lines = [f"{name} is on {label}: {format_size(self.weight_bytes)} of {form}{stages}"]
        lines += [share.describe() for share in self.placement]
        cache = f"; KV cache: {format_size(self.kv_bytes)}, {self.kv_tokens:,} tokens" if self.kv_tokens else ""
        cache += "" if self.kv_dtype == "auto" else f" in {self.kv_dtype}"
        lines.append(f"  context: {max_context:,} tokens{cache}")
        if self.kv_dir:
            lines.append(f"  cached prefixes are kept in {self.kv_dir}")
        lines.append(f"  runner: {self.runner} ({self.runner_reason})")
        if self.execution_reason:
            lines.append(f"  execution: {self.execution} ({self.execution_reason})")
        if self.warmup_tokens_per_second:
            lines.append(f"  warm-up: {self.warmup_tokens_per_second:.1f} tokens/s")
        return lines + [f"  WARNING: {warning}" for warning in self.warnings]
