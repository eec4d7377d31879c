"""Finds a spaCy pipeline's files, and refuses the settings that it can't follow. It imports no spaCy."""

import importlib.util
from pathlib import Path

from workers.checkpoint.weight_files import read_json
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings

# The values that a pipeline can follow, of the settings that say how to load a transformers model.
ALLOWED: dict[str, tuple[str | None, ...]] = {
    **dict.fromkeys(("revision", "adapter", "tokenizer", "bos_id", "pad_id", "device_map", "quantize"), (None,)),
    "task": (None, "tag"),
    "dtype": ("auto", "float32"),
    "split": ("layers",),
}
FOR_GENERATORS = ("chat_template", "stop_ids", "runner", "kv_memory", "kv_dtype", "kv_dir", "sampling")


def is_pipeline(folder: Path) -> bool:
    return (folder / "config.cfg").is_file() and not (folder / "config.json").is_file() and bool(read_meta(folder))


def read_meta(folder: Path) -> dict[str, str]:
    """spaCy's meta.json, or nothing if the folder has none."""
    meta = read_json(folder / "meta.json")
    return meta if {"lang", "name", "version"} <= meta.keys() else {}


def find(name: str) -> Path | None:
    """The data of the pipeline that this folder or installed package holds, if it holds one."""
    folder = package(name) or Path(name).expanduser()
    if not (meta := read_meta(folder)):
        return None
    packaged = folder / "{lang}_{name}-{version}".format_map(meta)
    return next((each.resolve() for each in (packaged, folder) if is_pipeline(each)), None)


def package(name: str) -> Path | None:
    """An installed package's folder, found without running it. A folder of that name goes first."""
    spec = importlib.util.find_spec(name) if name.isidentifier() and not Path(name).is_dir() else None
    return Path(spec.origin).parent if spec and spec.origin and spec.submodule_search_locations else None


def files(folder: Path) -> list[Path]:
    """Each component reads what it likes, so all count but hidden ones."""
    found = (path for path in folder.rglob("*") if path.is_file())
    return sorted(path for path in found if not any(part.startswith(".") for part in path.relative_to(folder).parts))


def check_settings(settings: ModelSettings) -> None:
    subject = f"{settings.model} is a spaCy pipeline"
    if importlib.util.find_spec("spacy") is None:
        raise StartupError(f"{subject}, and spaCy is not installed. Run `scripts/install spacy`, or pip install spacy.")
    for name, allowed in ALLOWED.items():
        if (value := getattr(settings, name)) not in allowed:
            raise StartupError(f"{subject}, to which --{name.replace('_', '-')} {value} can't apply. Leave it out.")
    if settings.lora:
        raise StartupError(f"{subject}, to which --lora can't apply. Leave it out.")
    if "+" in settings.devices:
        raise StartupError(f"{subject}, which can't be split. For replicas, put commas between --devices.")


def unused_settings(settings: ModelSettings) -> list[str]:
    """Warnings, and not errors, since a config file may state these for all its models."""
    given = [name for name in FOR_GENERATORS if getattr(settings, name) != getattr(ModelSettings(), name)]
    return [f"--{name.replace('_', '-')} has no effect on a spaCy pipeline." for name in given]


def check_gpus(settings: ModelSettings, devices: list[str]) -> None:
    """Left to itself, spaCy stays on the CPU when it can't use a GPU."""
    device = next((name for name in devices if name != "cpu"), "cpu")
    if device.startswith("xpu"):
        raise StartupError(f"spaCy can't run {settings.model} on an Intel GPU ({device}). Add --devices cpu.")
    if device.startswith("cuda") and importlib.util.find_spec("cupy") is None:
        raise StartupError(
            f"spaCy needs CuPy to run {settings.model} on {device}. Install the build for torch's CUDA, which "
            "`baton doctor` shows (pip install cupy-cuda12x or cupy-cuda13x), or add --devices cpu."
        )
