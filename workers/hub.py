"""Finds a model's files, downloading them if need be. It imports no torch, so a wrong name fails fast."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, errors, snapshot_download

from workers.protocol.errors import StartupError

log = logging.getLogger("baton")

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py"]
OTHER_FORMATS = ["onnx/*", "openvino/*", "original/*", "coreml/*", "metal/*", "runs/*", "consolidated*"]


@dataclass(frozen=True)
class Source:
    folder: Path
    revision: str | None  # the commit, for a model from the hub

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


def fetch(name: str, revision: str | None = None, weights: bool = True) -> Source:
    """A folder as it is, or a hub model's snapshot with one format of its weights."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        if revision:
            raise StartupError(f"{name} is a folder, which has no revisions. Leave out --revision.")
        return Source(folder.resolve(), None)
    try:
        folder = _download(name, revision, weights)
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a model name like owner/model.") from None
    except errors.GatedRepoError:
        raise StartupError(f"{name} is gated. Accept its terms on huggingface.co, then set HF_TOKEN.") from None
    except errors.RevisionNotFoundError:
        raise StartupError(f"{name} has no revision {revision!r}. Give --revision a branch, tag or commit.") from None
    except errors.HfHubHTTPError as error:
        raise StartupError(
            f"The model {name} was not found: it is no folder, and huggingface.co answered "
            f"{error.response.status_code}. Check the spelling; a private model needs HF_TOKEN."
        ) from None
    except Exception as error:
        raise StartupError(
            f"Could not download {name} ({_first_line(error)}). Check the network and the disk, or give a folder."
        ) from None
    return Source(folder, folder.name)


def _download(name: str, revision: str | None, weights: bool) -> Path:
    try:
        files = HfApi().list_repo_files(name, revision=revision)
    except errors.HFValidationError:
        raise
    except Exception as error:
        if (cached := _cached(name, revision, weights)) is None:
            raise
        log.warning("Using the cached copy of %s, since the hub gave no answer (%s)", name, _first_line(error))
        return cached
    return Path(snapshot_download(name, revision=revision, **_patterns(files, weights)))  # type: ignore[call-overload]


def _patterns(files: list[str], weights: bool) -> dict[str, list[str]]:
    has_safetensors = any(file.endswith(".safetensors") and "/" not in file for file in files)
    large = ["*.safetensors"] if has_safetensors else ["pytorch_model*.bin", "adapter_model.bin"]
    return {"allow_patterns": SMALL_FILES + large if weights else SMALL_FILES, "ignore_patterns": OTHER_FORMATS}


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    try:
        folder = Path(snapshot_download(name, revision=revision, local_files_only=True, allow_patterns=["config.json"]))
    except errors.LocalEntryNotFoundError:
        return None
    return folder if not weights or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin")) else None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
