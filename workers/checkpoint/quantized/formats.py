"""The ready-quantised safetensors checkpoints that Baton reads itself, and the refusal of those that nothing can.

A format is a module with `typical`, which judges a config, and `read`, which takes its weights out of a checkpoint.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

import torch

from workers.checkpoint.quantization import WAY_OUT
from workers.checkpoint.quantized import awq, compressed, fp8, gptq, mxfp4
from workers.checkpoint.quantized.files import Tensors, read_safetensors
from workers.checkpoint.quantized.weight import Entries, Scheme, Stored, Unsupported
from workers.common.errors import StartupError

Config = dict[str, Any]  # a `quantization_config`
LEVELS = (torch.int32, torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)


class Format(Protocol):
    def typical(self, config: Config) -> Scheme:
        """That of most layers. Raises Unsupported if the config shows that it can't be read."""

    def read(self, tensors: Tensors, config: Config) -> Iterator[tuple[str, Stored]]: ...


FORMATS: dict[str, Format] = {
    "awq": awq,
    "gptq": gptq,
    "compressed-tensors": compressed,
    "fp8": fp8,
    "fbgemm_fp8": fp8,
    "mxfp4": mxfp4,
}


def typical(config: Config) -> Scheme:
    return _format(config).typical(config)


def read(paths: list[Path], config: Config) -> Entries:
    """Raises Unsupported unless every tensor is either read or plain."""
    tensors = read_safetensors(paths)
    try:
        found = dict(_format(config).read(tensors, config))
    except KeyError as missing:
        raise Unsupported(f"a layout without {missing.args[0]}") from None
    for name, left in tensors.items():
        if (left.dtype in LEVELS and len(left.shape) > 1 and not name.endswith("bias")) or name.endswith(".scales"):
            raise Unsupported(f"the tensor {name}")
    return {**tensors, **found}


def left_alone(config: Config) -> re.Pattern[str]:
    """Finds the names of the modules that the config says are not quantised."""
    patterns = ["(?!)"]
    for key in ("ignore", "ignored_layers", "modules_to_not_convert"):
        for each in config.get(key) or ():
            words = re.escape(each.removeprefix("model.").removeprefix("language_model.").strip(".")).replace(
                r"\*", ".*"
            )
            patterns.append(f"^(?:{each[3:]})" if each.startswith("re:") else rf"(^|\.){words}(\.|$)")
    patterns += [f"^(?:{each[2:]})" for each in config.get("dynamic") or () if each.startswith("-:")]  # GPTQModel's
    return re.compile("|".join(patterns))


def check(name: str, config: Config) -> None:
    """Refuse what neither Baton nor transformers, with the libraries that are installed, can read."""
    try:
        typical(config)
    except Unsupported as kind:
        leave_to_transformers(name, config, kind)


def leave_to_transformers(name: str, config: Config, kind: Unsupported) -> None:
    from transformers.quantizers import auto

    method = _method(config)
    described = f"{method!r} quantisation" + (f" with {kind}" if method in (*FORMATS, "auto-round") else "")
    if not any(each.startswith(method) for each in auto.AUTO_QUANTIZER_MAPPING):
        raise StartupError(f"Baton can't read {described}, which {name} has. {WAY_OUT}")
    try:
        with suppress(ValueError, TypeError, RuntimeError):  # these depend on the devices, and loading tells
            quantizer = auto.AutoHfQuantizer.from_config(dict(config), pre_quantized=True)
            quantizer.validate_environment(device_map=None, weights_only=True)
    except ImportError as error:
        raise StartupError(
            f"{name} has {described}, which Baton leaves to transformers. "
            f"That says: {' '.join(str(error).split())}\n{WAY_OUT}"
        ) from None


def _method(config: Config) -> str:
    is_old_bitsandbytes = config.get("load_in_4bit") or config.get("load_in_8bit")
    return str(config.get("quant_method") or ("bitsandbytes" if is_old_bitsandbytes else "an unnamed method")).lower()


def _format(config: Config) -> Format:
    method = _method(config)
    if method == "auto-round":  # which packs in either way
        if config.get("data_type", "int") != "int":
            raise Unsupported(f"numbers of the form {config['data_type']}")
        method = "awq" if "awq" in config.get("packing_format", "") else "gptq"
    if method not in FORMATS:
        raise Unsupported(method)
    return FORMATS[method]
