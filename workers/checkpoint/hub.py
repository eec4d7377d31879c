"""Finds a model's files, downloading them if need be. A wrong name fails before torch is imported."""

import fnmatch
import json
import logging
import re
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from huggingface_hub import errors, snapshot_download
from huggingface_hub.utils import filter_repo_objects  # type: ignore[attr-defined]

from workers.checkpoint import lora, quantization, spacy_files
from workers.checkpoint.gguf import sources as gguf
from workers.checkpoint.hub_commit import Commit
from workers.checkpoint.hub_timeout import first_line, hub_deadline
from workers.checkpoint.weight_files import ADAPTER_WEIGHTS, WEIGHTS, checkpoint_files, first_saved
from workers.common.errors import StartupError
from workers.common.model_paths import split_tag
from workers.common.settings import ModelSettings
from workers.protocol.launch import Launch

log = logging.getLogger("baton")

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.codes", "*.tokenizer", "*.tiktoken", "*.jinja", "*.py"]
CONFIG_FILES = ["config*.json", "*/config.json", "adapter_config.json", "modules.json", "sentence_*.json", "*.py"]
CONFIG_FILES += ["*processor_config.json", "meta.json", *quantization.FILES]
LAST_LAYERS = ["*_Dense", "*_LayerNorm"]  # an embedder's folders, whose weights may be in either format
OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*", "consolidated*"]
NOT_FOUND = (401, 403, 404)  # to a stranger, the hub answers alike for a private model and for none
OTHER_REPOSITORY = re.compile(r'"([\w.-]+/[\w.-]+)--\w+\.\w+"')  # in an auto_map: "owner/name--module.Class"


@dataclass(frozen=True)
class Snapshot:
    """A repository's files on this machine."""

    folder: Path
    revision: str | None  # the commit, for a model from the hub

    @property
    def weight_bytes(self) -> int:
        """The size of the weights' files, or 0 if they are not here."""
        files = (spacy_files.files if spacy_files.is_pipeline(self.folder) else checkpoint_files)(self.folder)
        return sum(path.stat().st_size for path in files if path.is_file())


@dataclass(frozen=True)
class ModelFiles:
    """All the folders that one model is served from."""

    model: Snapshot
    adapter: Snapshot | None
    tokenizer: Snapshot | None  # if it is not the model's own
    loras: dict[str, Path] = field(default_factory=dict)  # by the names that they are served under


def fetch_all(settings: ModelSettings, weights: bool = True) -> ModelFiles:
    """A model's files, or without `weights` only its configs. MODEL may itself be an adapter, which names its base."""
    if pipeline := spacy_files.find(settings.model):
        spacy_files.check_settings(settings)
        return ModelFiles(Snapshot(pipeline, None), None, None)
    small = SMALL_FILES if weights else CONFIG_FILES
    loras = fetch_loras(settings.lora, weights)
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
        if model.revision and spacy_files.read_meta(model.folder):  # its config.cfg can call any registered function
            raise StartupError(
                f"{settings.model} is a spaCy pipeline, which Baton doesn't take from the hub. "
                "If you trust it, install its package or download its folder, and name that."
            )
        raise StartupError(
            f"{settings.model} has no config.json, so it is not a model that transformers can load. "
            "Name the folder that holds that file or, in place of an ONNX copy, the original model."
        )
    tokenizer = adapter if adapter and (adapter.folder / "tokenizer.json").is_file() else None
    if settings.tokenizer:
        tokenizer = fetch(settings.tokenizer, None, False, small, is_model=False)
    if settings.trust_remote_code:
        _probe_for_code({model.folder, (tokenizer or model).folder})
    return ModelFiles(model, adapter, tokenizer, loras)


def fetch_loras(sources: dict[str, str], weights: bool = True) -> dict[str, Path]:
    """Each --lora's folder. One of a kind that can't be served is refused before the model is fetched."""
    folders = {}
    for name, source in sources.items():
        try:
            folders[name] = fetch(source, None, weights, SMALL_FILES if weights else CONFIG_FILES).folder
        except StartupError as error:
            raise StartupError(f"--lora {name}: {error}") from None
        lora.read_config(name, folders[name])
    return folders


def environment() -> dict[str, str]:
    """The variables that keep a worker from waiting for a hub that this process has given up on."""
    return {"HF_HUB_OFFLINE": "1"} if hub_deadline().failure else {}


def files_of(launch: Launch) -> ModelFiles:
    """The files that were fetched for a worker."""
    return ModelFiles(
        Snapshot(launch.folder, launch.settings.revision),
        Snapshot(launch.adapter_folder, launch.adapter_revision) if launch.adapter_folder else None,
        Snapshot(launch.tokenizer_folder, None) if launch.tokenizer_folder else None,
    )


def _is_adapter(folder: Path) -> bool:
    """Whether a folder holds only an adapter. Many have their base's config.json, so the lack of weights tells."""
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


def fetch(
    name: str, revision: str | None = None, weights: bool = True, small: list[str] = SMALL_FILES, is_model: bool = True
) -> Snapshot:
    """A folder as it is, or a hub model's snapshot with its `small` files and one format of its weights.

    For a GGUF model, it is the folder that stands in for its files.
    """
    name, tag = split_tag(name) if is_model else (name, None)
    if (path := Path(name).expanduser()).exists():
        return Snapshot(_local(name, path, revision, tag, is_model), None)
    if path.suffix == ".gguf" and not tag:
        raise StartupError(f"There is no file {name}. Check the path, or name one on the hub as owner/model:Q4_K_M.")
    try:
        return _download(name, revision, weights, small, tag, is_model)
    except StartupError:
        raise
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
            f"Could not download {name} ({first_line(error)}). "
            "Check the network and the disk and try again, or give a folder. "
            "For a slow hub, raise HF_HUB_DOWNLOAD_TIMEOUT."
        ) from None


def _local(name: str, path: Path, revision: str | None, tag: str | None, is_model: bool) -> Path:
    if revision:
        kind = "folder" if path.is_dir() else "file"
        raise StartupError(f"{name} is a {kind}, which has no revisions. Leave out --revision.")
    try:
        folder = gguf.local(name, path, tag) if is_model or path.is_file() else None
    except OSError as error:
        raise StartupError(f"Could not read {name}: {error.strerror}. Check its permissions.") from None
    if not folder and not path.is_dir():
        fix = "Give a config file with --config." if path.suffix == ".toml" else "Name the model's folder."
        raise StartupError(f"{name} is a file, and a model is a folder, a GGUF file or a name like owner/model. {fix}")
    return folder or path.resolve()


def _download(
    name: str, revision: str | None, weights: bool, small: list[str], tag: str | None, is_model: bool
) -> Snapshot:
    on_disk = _snapshot(name, revision, [])
    cached = gguf.cached(name, on_disk, tag) if on_disk and is_model else None
    cached = cached or (None if tag else _cached(name, revision, weights))
    try:
        with hub_deadline().applied(has_fallback=cached is not None):
            commit = Commit.resolve(name, revision)
            if is_model and gguf.is_meant(commit.files, tag):
                return Snapshot(gguf.download(commit, tag, weights), commit.sha)
            wanted = partial(filter_repo_objects, commit.files, ignore_patterns=OTHER_FORMATS)
            if weights and not cached and "config.json" in commit.files:
                _check_quantization(name, commit.download(wanted(allow_patterns=quantization.FILES)))
            commit.download(wanted(allow_patterns=small + _weight_patterns(commit.files) if weights else small))
    except Exception as error:
        if cached is None or on_disk is None or isinstance(error, StartupError):
            raise
        log.warning("Using the cached copy of %s, since the hub gave no answer (%s)", name, first_line(error))
        return Snapshot(cached, on_disk.name)
    if weights or not _cached(name, revision, weights=True):  # new configs alone must not hide a whole copy
        commit.remember()
    return Snapshot(commit.folder, commit.sha)


def _check_quantization(name: str, folder: Path) -> None:
    """Refuse a kind that nothing here can read before its weights are downloaded."""
    if stated := quantization.stated(name, folder):
        from workers.checkpoint.quantized import formats

        formats.check(name, stated)


def _probe_for_code(folders: set[Path]) -> None:
    """Finds out once if the hub is down, where transformers would wait for each file of another repository's code."""
    configs = "".join(path.read_text(errors="replace") for folder in folders for path in folder.glob("*config.json"))
    if match := OTHER_REPOSITORY.search(configs):
        try:
            with hub_deadline().applied(has_fallback=True):
                Commit.resolve(match[1], None)
        except Exception as error:
            log.warning("The code in %s must be cached, since the hub gave no answer (%s)", match[1], first_line(error))


def _weight_patterns(files: list[str]) -> list[str]:
    legacy = fnmatch.filter(files, "pytorch_model*.bin") and not fnmatch.filter(files, "model*.safetensors*")
    adapter = "adapter_model.safetensors" if "adapter_model.safetensors" in files else "adapter_model.bin"
    return ["pytorch_model*.bin" if legacy else "*.safetensors", adapter, *(f"{each}/*" for each in LAST_LAYERS)]


def _snapshot(name: str, revision: str | None, needed: list[str]) -> Path | None:
    try:
        return Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=needed))
    except errors.LocalEntryNotFoundError:
        return None


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    """The cache's copy, unless its download was cut short."""
    if not (folder := _snapshot(name, revision, ["config.json"])):
        return None
    holders = [folder, *(each for pattern in LAST_LAYERS for each in folder.glob(pattern))]
    return folder if not weights or all(map(_has_weights, holders)) else None


def _has_weights(folder: Path) -> bool:
    """Whether the weights are all here, in one file or in the shards that an index names."""
    saved = (first_saved(folder, (name,)) for name in (*WEIGHTS, *ADAPTER_WEIGHTS))
    return any(files and all(map(Path.is_file, files)) for files in saved)
