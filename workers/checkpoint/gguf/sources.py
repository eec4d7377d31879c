"""Finds a GGUF model on this machine or on the hub, and gives the folder that stands in for it."""

from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from pathlib import Path

from huggingface_hub import get_session, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

from workers.checkpoint.gguf import names
from workers.checkpoint.hub_commit import Commit
from workers.common.errors import StartupError

HEADER_TIMEOUT = 60  # seconds, for each read


def is_meant(files: list[str], tag: str | None) -> bool:
    """Whether a folder or repository stands for its GGUF files. Many of those have a config.json too."""
    others = any(each.endswith((".safetensors", ".bin")) and "/" not in each for each in files)
    return tag is not None or (bool(names.models(files)) and not others)


def files_in(folder: Path) -> list[str]:
    """A repository may keep each split model in a folder of its own."""
    return [
        each.relative_to(folder).as_posix() for each in (*folder.glob("*"), *folder.glob("*/*.gguf")) if each.is_file()
    ]


def local(name: str, path: Path, tag: str | None) -> Path | None:
    """None if the path is no GGUF file, and no folder that stands for some."""
    if path.is_dir():
        files = files_in(path)
        if not is_meant(files, tag):
            return None
        return _describe(name, [path.resolve() / each for each in names.choose(name, files, tag)])
    if not (names.is_gguf(path) or path.suffix == ".gguf"):
        return None
    if tag:
        raise StartupError(f"{name} is one file, so there is nothing for :{tag} to choose. Leave that out.")
    parts = [path.parent.resolve() / each for each in names.parts(path.name)]
    if missing := [each.name for each in parts if not each.is_file()]:
        raise StartupError(f"{name} is a part of a split model. Put {missing[0]} in the same folder.")
    return _describe(name, parts)


def cached(name: str, snapshot: Path, tag: str | None) -> Path | None:
    """From what the hub's cache holds of a repository, if that has all of the model."""
    with suppress(StartupError):
        return local(name, snapshot, tag) if names.models(files_in(snapshot)) else None
    return None


def download(commit: Commit, tag: str | None, weights: bool) -> Path:
    """Headers are read first, so that what Baton can't run is not downloaded."""
    chosen = names.choose(commit.name, commit.files, tag)
    paths, label = [commit.folder / each for each in chosen], f"{commit.name}:{Path(chosen[0]).name}"
    if not all(each.is_file() for each in paths):
        with closing(_streams(commit.name, commit.sha, chosen)) as streams:  # type: ignore[type-var]
            folder = _describe(label, paths, streams)
        if not weights:
            return folder
        commit.download(chosen)
    commit.remember()
    return _describe(label, paths)


def _streams(name: str, commit: str, files: list[str]) -> Iterator[Callable[[int], bytes]]:
    for file in files:
        url = hf_hub_url(name, file, revision=commit)
        with get_session().stream("GET", url, headers=build_hf_headers(), timeout=HEADER_TIMEOUT) as response:
            hf_raise_for_status(response)
            chunks = response.iter_bytes()
            yield lambda size: next(chunks, b"")  # noqa: B023


def _describe(name: str, files: list[Path], streams: Iterator[Callable[[int], bytes]] | None = None) -> Path:
    from workers.checkpoint.gguf.folder import describe  # it imports numpy, which other models needn't wait for

    return describe(name, files, streams)
