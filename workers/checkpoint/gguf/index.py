"""The one file by which a folder is known to stand in for GGUF files."""

from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

NAME = "gguf-index.json"


class TensorInfo(NamedTuple):
    """Where a tensor is, and what."""

    kind: str  # such as Q4_K or F32
    shape: tuple[int, ...]  # in torch's order
    offset: int
    nbytes: int
    part: int = 0  # its file's number


class Index(BaseModel):
    architecture: str
    files: list[Path]  # which `baton doctor` leaves on the hub
    tensors: dict[str, TensorInfo]
    tokenizer_problem: str | None = None


def read(folder: Path) -> Index | None:
    """None for any other model's folder."""
    return Index.model_validate_json(path.read_bytes()) if (path := folder / NAME).is_file() else None
