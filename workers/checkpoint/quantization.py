"""What a checkpoint's small files say of its quantisation. Unlike `quantized`, this imports no torch."""

from pathlib import Path
from typing import Any

from workers.checkpoint.weight_files import read_json
from workers.common.errors import StartupError

FILES = ["config.json", "hf_quant_config.json"]
WAY_OUT = "Use an AWQ, GPTQ, FP8, compressed-tensors or GGUF copy, or the original model with --quantize."


def stated(name: str, folder: Path) -> dict[str, Any] | None:
    """Its `quantization_config`. Where transformers finds none, it takes levels for weights and answers nonsense."""
    config = read_json(folder / "config.json")
    found = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    if not found and (early := config.get("compression_config") or {}).get("config_groups"):  # its first name
        found = early | {"quant_method": "compressed-tensors"}
    if not found and (kind := (read_json(folder / FILES[1]).get("quantization") or {}).get("quant_algo")):
        raise StartupError(f"Baton can't read ModelOpt's {kind} quantisation, which {name} has. {WAY_OUT}")
    return found if isinstance(found, dict) else None
