"""Where on this machine a MODEL is, if it names more than a path does."""

import os
import re

SPLIT = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)  # in the name of a part of a GGUF model


def split_tag(model: str) -> tuple[str, str | None]:
    """`owner/model:Q4_K_M` has both."""
    name, _, tag = model.rpartition(":")
    return (name, tag) if name and tag and not _exists(model) else (model, None)


def on_disk(model: str) -> tuple[str, str] | None:
    """The file or folder that holds all of it, and the rest of its name. None for a name on the hub."""
    name, tag = split_tag(model)
    if not _exists(name):
        return None
    folder, file = os.path.split(path := os.path.expanduser(name))  # noqa: PTH111
    return (folder or ".", f"/{file}") if SPLIT.search(file) else (path, f":{tag}" if tag else "")


def _exists(name: str) -> bool:
    """os.path, since pathlib raises on a template's text, which is too long for a path."""
    return os.path.exists(os.path.expanduser(name))  # noqa: PTH110, PTH111
