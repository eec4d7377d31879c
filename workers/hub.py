"""Finds a model's files, downloading them if need be. It imports no torch, so a wrong name fails fast."""

import fnmatch
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download

from workers.protocol.errors import StartupError
from workers.protocol.launch import Launch
from workers.protocol.settings import ModelSettings

log = logging.getLogger("baton")

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tokenizer", "*.tiktoken", "*.jinja", "*.py"]
CONFIG_FILES = ["config*.json", "*/config.json", "adapter_config.json", "modules.json", "sentence_*.json", "*.py"]
WEIGHT_FILES = ["model.safetensors", "pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"]
LAST_LAYERS = ["*_Dense", "*_LayerNorm"]  # an embedder's folders, whose weights may be in either format
OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*", "consolidated*"]
NOT_FOUND = (401, 403, 404)  # to a stranger, the hub answers alike for a private model and for none


@dataclass(frozen=True)
class Source:
    folder: Path
    revision: str | None  # the commit, for a model from the hub

    @property
    def weight_bytes(self) -> int:
        """The size of the weights' files, or 0 if they are not here."""
        files = list(self.folder.glob("*.safetensors")) or self.folder.glob("pytorch_model*.bin")
        return sum(path.stat().st_size for path in files)

    @property
    def identity(self) -> str:
        """Equal for equal files on any machine. A folder's large files are sampled, since reading them is slow."""
        if self.revision:
            return self.revision
        digest = hashlib.sha256()
        for path in sorted(self.folder.iterdir()):
            if path.is_file() and not path.name.startswith("."):
                size = path.stat().st_size
                digest.update(f"{path.name}:{size}".encode())
                with path.open("rb") as file:
                    for offset in range(0, size, max(4096, size // 1024)):
                        file.seek(offset)
                        digest.update(file.read(4096))
        return digest.hexdigest()


@dataclass(frozen=True)
class Files:
    model: Source
    adapter: Source | None
    tokenizer: Source | None  # if it is not the model's own


def fetch_all(settings: ModelSettings, weights: bool = True) -> Files:
    """MODEL may itself be an adapter, which names its base. Without `weights`, only configs are downloaded."""
    small = SMALL_FILES if weights else CONFIG_FILES
    adapter = fetch(settings.adapter, None, weights, small) if settings.adapter else None
    if adapter and not (adapter.folder / "adapter_config.json").is_file():
        raise StartupError(
            f"--adapter {settings.adapter} is not a PEFT adapter: it has no adapter_config.json. "
            "Name the folder that holds that file, or serve a whole model as MODEL."
        )
    model = fetch(settings.model, settings.revision, weights, small)
    if _is_adapter(model.folder):
        if adapter:
            raise StartupError(f"{settings.model} is itself an adapter. Leave out --adapter, or serve its base.")
        adapter, model = model, fetch(*_base(settings.model, model.folder), weights, small)
    if not (model.folder / "config.json").is_file():
        raise StartupError(
            f"{settings.model} has no config.json, so it is not a model that transformers can load. "
            "Name the folder that holds that file or, in place of a GGUF or ONNX copy, the original model."
        )
    tokenizer = adapter if adapter and (adapter.folder / "tokenizer.json").is_file() else None
    if settings.tokenizer:
        tokenizer = fetch(settings.tokenizer, None, False, small)
    return Files(model, adapter, tokenizer)


def files_of(launch: Launch) -> Files:
    """Those that were fetched for a worker."""
    return Files(
        Source(launch.folder, launch.settings.revision),
        Source(launch.adapter_folder, launch.adapter_revision) if launch.adapter_folder else None,
        Source(launch.tokenizer_folder, None) if launch.tokenizer_folder else None,
    )


def _is_adapter(folder: Path) -> bool:
    """Many are saved with a copy of their base's config.json, so it is the lack of its weights that tells."""
    has_model = any(folder.glob("model*.safetensors*")) or any(folder.glob("pytorch_model*.bin"))
    return (folder / "adapter_config.json").is_file() and not has_model


def _base(name: str, folder: Path) -> tuple[str, str | None]:
    try:
        config = json.loads((folder / "adapter_config.json").read_bytes())
    except ValueError as error:
        raise StartupError(f"The adapter_config.json of {name} is not JSON ({error}). Save it again.") from None
    if not config.get("base_model_name_or_path"):
        raise StartupError(f"{name} is an adapter that names no base model. Serve the base, with --adapter {name}.")
    return config["base_model_name_or_path"], config.get("revision")


def fetch(name: str, revision: str | None = None, weights: bool = True, small: list[str] = SMALL_FILES) -> Source:
    """A folder as it is, or a hub model's snapshot with its `small` files and one format of its weights."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        return Source(folder.resolve(), None)
    if folder.is_file():
        fix = "Give a config file with --config." if folder.suffix == ".toml" else "Name the model's folder."
        raise StartupError(f"{name} is a file, and a model is a folder or a name like owner/model. {fix}")
    try:
        folder = _download(name, revision, weights, small)
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is not a folder. Check the path, or give a name like owner/model.") from None
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}. Give --revision a branch, tag or commit.") from None
    except Exception as error:
        if isinstance(error, errors.HfHubHTTPError) and error.response.status_code in NOT_FOUND:
            raise StartupError(
                f"The model {name} was not found: it is no folder, and huggingface.co answered "
                f"{error.response.status_code}. Check the spelling; a private model needs HF_TOKEN."
            ) from None
        raise StartupError(
            f"Could not download {name} ({_first_line(error)}). "
            "Check the network and the disk and try again, or give a folder."
        ) from None
    return Source(folder, folder.name)


def _download(name: str, revision: str | None, weights: bool, small: list[str]) -> Path:
    try:
        files = HfApi().list_repo_files(name, revision=revision)
    except errors.HFValidationError:
        raise
    except Exception as error:
        if (cached := _cached(name, revision, weights)) is None:
            raise
        log.warning("Using the cached copy of %s, since the hub gave no answer (%s)", name, _first_line(error))
        return cached
    wanted = small + _weight_patterns(files) if weights else small
    return Path(snapshot_download(name, revision=revision, allow_patterns=wanted, ignore_patterns=OTHER_FORMATS))


def _weight_patterns(files: list[str]) -> list[str]:
    legacy = fnmatch.filter(files, "pytorch_model*.bin") and not fnmatch.filter(files, "model*.safetensors*")
    adapter = "adapter_model.safetensors" if "adapter_model.safetensors" in files else "adapter_model.bin"
    return ["pytorch_model*.bin" if legacy else "*.safetensors", adapter, *(f"{each}/*" for each in LAST_LAYERS)]


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    """A download that was cut short doesn't count."""
    try:
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=["config.json"]))
    except errors.LocalEntryNotFoundError:
        return None
    holders = [folder, *(each for pattern in LAST_LAYERS for each in folder.glob(pattern))]
    return folder if not weights or all(map(_has_weights, holders)) else None


def _has_weights(folder: Path) -> bool:
    """In one file, or in all the shards that its index names."""
    for name in WEIGHT_FILES:
        index = folder / f"{name}.index.json"
        files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.is_file() else {name}
        if all((folder / each).is_file() for each in files):
            return True
    return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
