"""One commit of a repository on the hub, and its place in the hub's cache.

`snapshot_download` would ask again for what this knows, and moves the cache's branch before it has any files. When one
of its questions fails, it returns whatever part of the snapshot is there.
"""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.file_download import repo_folder_name

DOWNLOADS = 8  # at once


@dataclass(frozen=True)
class Commit:
    """What a revision named when the hub was asked."""

    name: str
    revision: str
    sha: str
    files: list[str]

    @classmethod
    def resolve(cls, name: str, revision: str | None) -> "Commit":
        """One question gives the commit and its files, so a push can't come between them."""
        info = HfApi().model_info(name, revision=revision)
        return cls(name, revision or "main", str(info.sha), [each.rfilename for each in info.siblings or ()])

    @property
    def folder(self) -> Path:
        cache = Path(constants.HF_HUB_CACHE).expanduser().resolve()
        return cache / repo_folder_name(repo_id=self.name, repo_type="model") / "snapshots" / self.sha

    def download(self, files: Iterable[str]) -> Path:
        with ThreadPoolExecutor(DOWNLOADS) as pool:
            list(pool.map(partial(hf_hub_download, self.name, revision=self.sha), files))
        return self.folder

    def remember(self) -> None:
        """Make it the copy that the cache gives for its revision when the hub is silent."""
        branch = self.folder.parents[1] / "refs" / self.revision
        if self.revision != self.sha:
            with suppress(OSError):  # the cache may be read-only
                branch.parent.mkdir(parents=True, exist_ok=True)
                (new := branch.with_name(f".{os.urandom(8).hex()}")).write_text(self.sha)
                new.replace(branch)  # whole, since other workers may be reading it
