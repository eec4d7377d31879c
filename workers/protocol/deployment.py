"""Where and how a worker runs its model, as measured after loading. Start-up and /status both show it."""

from typing import Literal

from pydantic import BaseModel

from workers.protocol.units import format_size

Execution = Literal["eager", "compiled", "captured"]


class Share(BaseModel):
    """What one device, or the disk, holds."""

    device: str
    modules: str
    weight_bytes: int
    used_bytes: int | None = None  # all that the worker held there after loading, before its KV cache
    budget_bytes: int | None = None

    def describe(self) -> str:
        line = f"  {self.device}: {self.modules} ({format_size(self.weight_bytes)})"
        if self.used_bytes is None or self.budget_bytes is None:
            return line
        return f"{line}; {format_size(self.used_bytes)} in use after loading, of {format_size(self.budget_bytes)}"


class Deployment(BaseModel):
    device_map: dict[str, str]
    dtype: str
    quantization: str | None = None
    weight_bytes: int
    placement: list[Share] = []
    stages: int = 1
    kv_bytes: int = 0
    kv_tokens: int = 0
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
        lines = [f"{name} is on {label}: {format_size(self.weight_bytes)} of {form}{stages}"]
        lines += [share.describe() for share in self.placement]
        cache = f"; KV cache: {format_size(self.kv_bytes)}, {self.kv_tokens:,} tokens" if self.kv_tokens else ""
        lines.append(f"  context: {max_context:,} tokens{cache}")
        lines.append(f"  runner: {self.runner} ({self.runner_reason})")
        if self.execution_reason:
            lines.append(f"  execution: {self.execution} ({self.execution_reason})")
        if self.warmup_tokens_per_second:
            lines.append(f"  warm-up: {self.warmup_tokens_per_second:.1f} tokens/s")
        return lines + [f"  WARNING: {warning}" for warning in self.warnings]
