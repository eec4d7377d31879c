"""Which of a folder's or repository's GGUF files a MODEL means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from workers.common.errors import StartupError
from workers.common.model_paths import SPLIT

MAGIC = b"GGUF"
# A vision tower, statistics, a head that guesses, or hidden.
NOT_A_MODEL = re.compile(r"mmproj|imatrix(_\w+)?\.gguf$|^(mtp|eagle3|dflash)-|^\.", re.IGNORECASE)
KIND = re.compile(r"(?:^|[-._])((?:UD-)?(?:I?Q\d|B?FP?16|FP?32|TQ\d|MXFP4)\w*)\.gguf$", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """By its content, since a mounted file or one of Ollama's has no suffix."""
    with path.open("rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def parts(file: str) -> list[str]:
    """All the files of a split model, from the name of any."""
    if not (match := SPLIT.search(file)):
        return [file]
    return [SPLIT.sub(f"-{number + 1:05}-of-{match[1]}", file) for number in range(int(match[1]))]


def models(files: Iterable[str]) -> dict[str, list[str]]:
    """Each model's files, by the name that it would have as one."""
    own = (
        each for each in files if each.lower().endswith(".gguf") and not NOT_A_MODEL.search(PurePosixPath(each).name)
    )
    return {SPLIT.sub("", each): parts(each) for each in sorted(own)}


def choose(source: str, files: list[str], tag: str | None) -> list[str]:
    """The files of the one model that `tag` names: by its kind, such as Q4_K_M, or by its file."""
    if not (found := models(files)):
        raise StartupError(f"{source} has no GGUF files for :{tag} to choose from. Leave that out, or check the name.")
    if len(chosen := _matching(found, tag)) != 1:
        problem = (
            f"no GGUF model for :{tag}" if not chosen else f"{len(chosen)} GGUF models" + f" for :{tag}" * bool(tag)
        )
        tags = [
            kind if (kind := _kind(each)) and _matching(found, kind) == [each] else each for each in chosen or found
        ]
        raise StartupError(f"{source} has {problem}. Name one, as in {source}:{tags[0]}. It has {', '.join(tags)}.")
    if missing := [each for each in found[chosen[0]] if each not in files]:
        raise StartupError(f"{source} lacks {missing[0]}, a part of a split model. Put all its parts in one folder.")
    return found[chosen[0]]


def _kind(name: str) -> str | None:
    return match[1] if (match := KIND.search(PurePosixPath(name).name)) else None


def _matching(found: Iterable[str], tag: str | None) -> list[str]:
    if tag is None:
        return list(found)
    wanted = SPLIT.sub("", tag).lower()
    by_name = [each for each in found if wanted in (each.lower(), PurePosixPath(each).name.lower())]
    by_kind = [each for each in found if wanted == (_kind(each) or "").lower()]
    return by_name or by_kind or [each for each in found if f"ud-{wanted}" == (_kind(each) or "").lower()]
