"""Where and how a worker runs its model, as measured after loading. Start-up and /status both show it."""

from pydantic import BaseModel

from workers.protocol.units import format_size


class Deployment(BaseModel):
    device_map: dict[str, str]
    dtype: str
    weight_bytes: int
    kv_bytes: int = 0
    kv_tokens: int = 0
    runner: str = ""
    runner_reason: str = ""
    warmup_tokens_per_second: float | None = None
    warnings: list[str] = []

    def describe(self, name: str, label: str, max_context: int) -> list[str]:
        lines = [f"{name} is on {label}: {format_size(self.weight_bytes)} of {self.dtype} weights"]
        cache = f"; KV cache: {format_size(self.kv_bytes)}, {self.kv_tokens:,} tokens" if self.kv_tokens else ""
        lines.append(f"  context: {max_context:,} tokens{cache}")
        lines.append(f"  runner: {self.runner} ({self.runner_reason})")
        if self.warmup_tokens_per_second:
            lines.append(f"  warm-up: {self.warmup_tokens_per_second:.1f} tokens/s")
        return lines + [f"  WARNING: {warning}" for warning in self.warnings]
