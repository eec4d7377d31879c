"""Reads a PEFT LoRA adapter's files, and refuses the variants that are more than low-rank products. No torch."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field, ValidationError

from workers.checkpoint.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from workers.common.errors import StartupError

MERGE = "Serve it as a model of its own, with --adapter."
# The keys of adapter_config.json that change what is computed, and what each brings.
VARIANTS = {
    "use_dora": "DoRA",
    "modules_to_save": "whole modules of its own",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases",
    "target_parameters": "adapted experts or other bare weights",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
}
# Those that --adapter can't serve either: one shares a weight between layers, the other starts in mid-prompt.
NOT_MERGEABLE = {"layer_replication": "repeated layers", "alora_invocation_tokens": "activated LoRA"}
# These take the adapter's first values out of the base's weights, and PEFT does so again when it loads one.
CHANGING_STARTS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")

Number = Annotated[float, Field(allow_inf_nan=False)]


class LoraConfig(BaseModel):
    """What matters of adapter_config.json, with PEFT's defaults."""

    r: int = 8
    lora_alpha: Number = 8
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], int] = {}
    alpha_pattern: dict[re.Pattern[str], Number] = {}
    target_modules: list[str] | str | None = None
    exclude_modules: Any = None
    layers_to_transform: Any = None
    base_model_name_or_path: str | None = None

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / float(rank**0.5 if self.use_rslora else rank)

    def surely_adapts(self, module: str) -> bool:
        """False too where the config chooses its modules by more than a list of their names."""
        if not isinstance(self.target_modules, list) or self.exclude_modules or self.layers_to_transform is not None:
            return False
        return any(f".{module}".endswith(f".{ending}") for ending in self.target_modules)


@dataclass(frozen=True)
class LoraFiles:
    """An adapter's files, read whole, so that what is loaded is what the digest names."""

    name: str
    folder: Path
    config: LoraConfig
    weights: bytes
    pickled: bool  # or else in safetensors
    digest: str  # of all that decides its answers


def read_lora(name: str, folder: Path) -> LoraFiles:
    config = read_config(name, folder)
    if (path := _weights_file(folder)) is None:
        raise StartupError(f"The adapter {name} has no {ADAPTER_WEIGHTS[0]} in {folder}. Save or download it again.")
    try:
        weights = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}, of the adapter {name}: {error.strerror}.") from None
    digest = hashlib.sha256(weights)
    digest.update(
        config.model_dump_json(include={"r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern"}).encode()
    )
    return LoraFiles(name, folder, config, weights, path.suffix == ".bin", digest.hexdigest()[:32])


def read_config(name: str, folder: Path) -> LoraConfig:
    try:
        stated = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except OSError as error:
        raise StartupError(
            f"--lora {name} is not a PEFT adapter: {folder / ADAPTER_CONFIG} can't be read ({error.strerror}). "
            "Name the folder that holds that file."
        ) from None
    except (ValueError, TypeError):
        raise StartupError(f"The {ADAPTER_CONFIG} of {name} is not a JSON object. Save it again.") from None
    if (kind := stated.get("peft_type")) != "LORA":
        raise StartupError(f"The adapter {name} is of the kind {kind}, and --lora takes only LoRA. {MERGE}")
    refuse_unmergeable(name, stated)
    for key, words in (VARIANTS | ({} if stated.get("bias", "none") == "none" else {"bias": "biases"})).items():
        if stated.get(key):
            raise StartupError(f"The adapter {name} has {words} (`{key}`), which --lora can't serve. {MERGE}")
    if (start := str(stated.get("init_lora_weights")).lower()).startswith(CHANGING_STARTS):
        raise StartupError(
            f"The adapter {name} needs a base that {start} has changed (`init_lora_weights`). "
            "Convert it to plain LoRA with peft."
        )
    try:
        return LoraConfig(**{key: value for key, value in stated.items() if value is not None})
    except ValidationError as error:
        first = error.errors()[0]
        raise StartupError(f"The {ADAPTER_CONFIG} of {name} has a bad `{first['loc'][0]}`: {first['msg']}.") from None


def refuse_unmergeable(name: str, stated: dict[str, Any]) -> None:
    for key, words in NOT_MERGEABLE.items():
        if stated.get(key):
            raise StartupError(f"The adapter {name} has {words} (`{key}`), which Baton can't serve. Train it without.")


def reserved_bytes(stated: int | None, folders: dict[str, Path]) -> int:
    """What a worker keeps from its KV cache: --lora-memory, or room to replace all of these adapters at once."""
    if stated is not None:
        return stated
    return 2 * sum(path.stat().st_size for path in map(_weights_file, set(folders.values())) if path)


def _weights_file(folder: Path) -> Path | None:
    return next((folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()), None)


def _by_pattern(patterns: dict[re.Pattern[str], Any], module: str, default: float) -> float:
    """As in PEFT, the first pattern wins that matches the name's end from a dot on."""
    found = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", module))
    return next(found, default)
