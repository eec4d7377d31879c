"""A model's fingerprint: equal on any machine for the same weights, config, adapter, tokenizer and quantisation.

It covers every byte of the files that are loaded, and no other file. Weights are hashed in threads while torch is
imported and the model loads, and those from the hub need no hashing.
"""

import hashlib
import json
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from workers.checkpoint import spacy_files
from workers.checkpoint.weight_files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, checkpoint_files, first_saved, read_json
from workers.common.errors import StartupError
from workers.protocol.launch import Launch

CONFIGS = ("config.json", "generation_config.json", "preprocessor_config.json", "processor_config.json")
# Where and by what a config was saved.
PROVENANCE = {"_name_or_path", "transformers_version", "peft_version", "base_model_name_or_path"}
HUB_BLOB = re.compile(r".*/blobs/([0-9a-f]{64})")  # the hub's cache names a large file by its SHA-256

_readers = threading.Semaphore(8)  # more would only make a disk seek

Stamp = tuple[int, int, int]


@dataclass(frozen=True)
class Identity:
    """What a model's files and quantisation come to, now and by the rule of earlier releases."""

    current: str
    legacy: str

    def fingerprints(self, served: str, served_before: str | None = None) -> tuple[str, str]:
        """The fingerprint and the legacy one. `served` is all else that decides an answer, such as the tokenizer."""
        texts = f"{self.current} {served}", f"{self.legacy} {served_before or served}"
        current, legacy = (hashlib.sha256(each.encode()) for each in texts)
        return current.hexdigest()[:16], legacy.hexdigest()[:16]


def identify(launch: Launch, ranks: int = 1) -> Identity:
    """Waits until the weights are hashed."""
    facts: list[Any] = [each.result() for each in begin_hashing(launch)]
    facts += [_without_provenance(read_json(path)) for path in _configs(launch)]
    if any(launch.folder.glob("*processor_config.json")):
        facts.append(launch.settings.max_image_tokens)
    facts += sorted(hashlib.sha256(path.read_bytes()).hexdigest() for path in {*_code(launch), *_heads(launch)})
    quantization: str = launch.settings.quantize or ""
    if quantization and ranks > 1:  # each share has scales of its own, so the weights are not the whole model's
        quantization += f" over {ranks} ranks"
    legacy = [launch.settings.revision or _sample(launch.folder)]
    if launch.adapter_folder:
        legacy.append(launch.adapter_revision or _sample(launch.adapter_folder))
    return Identity(json.dumps([*facts, quantization], sort_keys=True), " ".join([*legacy, quantization]).strip())


def begin_hashing(launch: Launch) -> list[Future[str]]:
    """The SHA-256 of each file of weights. A second call finds the first one's work."""
    return [_hashing(path, _stamp(path)) for path in _weights(launch)]


@contextmanager
def files_unchanged(launch: Launch) -> Iterator[None]:
    """Refuse a model whose files change while it loads: it could be part old and part new, under either's name."""

    def stamps() -> set[tuple[str, Stamp | None]]:
        return {(path.name, _stamp(path)) for path in [*_weights(launch), *_configs(launch)]}

    before = stamps()
    yield
    if changed := before ^ stamps():
        name, _ = changed.pop()
        raise StartupError(f"{name} changed while {launch.settings.model} was loading. Finish copying, and try again.")


def _weights(launch: Launch) -> list[Path]:
    if spacy_files.is_pipeline(launch.folder):
        return spacy_files.files(launch.folder)
    files = checkpoint_files(launch.folder)
    return files + (first_saved(launch.adapter_folder, ADAPTER_WEIGHTS) if launch.adapter_folder else [])


def _configs(launch: Launch) -> list[Path]:
    adapter = [launch.adapter_folder / ADAPTER_CONFIG] if launch.adapter_folder else []
    return [*(launch.folder / name for name in CONFIGS), *adapter]


def _code(launch: Launch) -> set[Path]:
    """The model's own Python files, if it runs any: those that its config names, and what they import."""
    if not launch.settings.trust_remote_code:
        return set()
    from transformers.dynamic_module_utils import get_relative_import_files

    classes = read_json(launch.folder / "config.json").get("auto_map", {}).values()
    modules = {launch.folder / f"{each.rpartition('.')[0]}.py" for each in classes if isinstance(each, str)}
    found = set()
    for module in modules:
        with suppress(OSError):  # it is another repository's, or one that was never loaded
            found |= {module, *map(Path, get_relative_import_files(module))}
    return found


def _heads(launch: Launch) -> list[Path]:
    """The small files of weights that a few architectures keep beside their checkpoint."""
    from transformers import CONFIG_MAPPING

    kind = read_json(launch.folder / "config.json").get("model_type", "")
    names = CONFIG_MAPPING[kind].extra_files if kind in CONFIG_MAPPING else ()
    return [launch.folder / name for name in names if (launch.folder / name).is_file()]


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_provenance(each) for key, each in value.items() if key not in PROVENANCE}


def _stamp(path: Path) -> Stamp | None:
    with suppress(OSError):
        status = path.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns
    return None


@cache
def _hashing(path: Path, stamp: Stamp | None) -> Future[str]:
    digest = Future[str]()

    def work() -> None:
        try:
            with _readers, path.open("rb") as file:
                digest.set_result(_sha256(file))
        except OSError as error:
            digest.set_exception(error)

    if blob := path.is_symlink() and HUB_BLOB.fullmatch(path.readlink().as_posix()):
        digest.set_result(blob[1])
    else:  # a daemon, or a worker that fails to load could not exit
        threading.Thread(target=work, name="fingerprint", daemon=True).start()
    return digest


def _sha256(file: Any) -> str:
    """In larger blocks than `hashlib.file_digest`, since after each it waits for Python's lock, which imports hold."""
    digest, block = hashlib.sha256(), memoryview(bytearray(32 << 20))
    while size := file.readinto(block):
        digest.update(block[:size])
    return digest.hexdigest()


def _sample(folder: Path) -> str:
    """How earlier releases named a folder: by 4 KiB at each of 1,024 places in every file. It must never change."""
    digest = hashlib.sha256()
    for path in sorted(folder.iterdir()):
        with suppress(OSError):  # a stray file may be unreadable, or gone by now
            if path.is_file() and not path.name.startswith("."):
                size = path.stat().st_size
                digest.update(f"{path.name}:{size}".encode())
                with path.open("rb") as file:
                    for offset in range(0, size, max(4096, size // 1024)):
                        file.seek(offset)
                        digest.update(file.read(4096))
    return digest.hexdigest()
