"""The files of --kv-dir, which any number of workers and models may share. This is a stored format.

    DIR/baton-kv/KEY.kv   MAGIC, the version, the key, the CRC-32 of the rest, and then an item's bytes
    DIR/baton-kv/used     how many bytes those files take, in decimal: never too few
    DIR/baton-kv/lock     held to add or evict files

A key is a hash of the version, the worker's identity and the item. So a worker never looks for a file that another
model or release wrote, and such files only age and go. Those with the oldest modification time go first.
Nothing is synced, since the checksum catches what a power cut leaves.
"""

import hashlib
import logging
import os
import re
import stat
import struct
import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from workers.common.errors import StartupError
from workers.engine.disk.items import Item

log = logging.getLogger("baton")

MAGIC, VERSION = b"BATON-KV", 1
HEADER = struct.Struct("<8sI16sI")
NAME = re.compile(r"[0-9a-f]{32}\.kv")  # no other file is ever deleted
KEPT = 0.9  # of the limit after an eviction, which has to list the folder
LOCK_SECONDS = 10
QUIET_SECONDS = 60  # between warnings of one kind


def claim(directory: str) -> Path:
    """Make Baton's own folder within --kv-dir, for this user alone."""
    try:
        parent = Path(directory).expanduser()
        parent.mkdir(0o700, parents=True, exist_ok=True)
        (path := parent / "baton-kv").mkdir(0o700, exist_ok=True)
        status = path.lstat()
        if not stat.S_ISDIR(status.st_mode) or (os.name == "posix" and status.st_uid != os.geteuid()):
            raise StartupError(f"{path} is a link, or belongs to another user. Remove it, or change --kv-dir.")
        path.chmod(0o700)
    except (OSError, RuntimeError, ValueError) as error:
        raise StartupError(f"--kv-dir {directory} can't be used: {error}. Name a folder that you may write.") from None
    return path


class Folder:
    """One worker's view of the files. No method raises for a fault of the disk's: that is a warning, and a miss."""

    def __init__(self, directory: str, limit: int, identity: bytes) -> None:
        self.path = claim(directory)
        self.limit = limit
        self.used = self.written = self.errors = 0
        self._directory = directory
        self._identity = identity
        self._lock = FileLock(self.path / "lock", LOCK_SECONDS, mode=0o600)
        self._warned: dict[str, float] = {}

    def has(self, item: Item) -> bool:
        return os.path.exists(self._file(item))  # noqa: PTH110  # pathlib's raises for some errors

    def touch(self, item: Item, stamp: int) -> bool:
        """Note that it was used at `stamp`, in nanoseconds. Returns whether it is there."""
        with suppress(OSError):
            if (path := self._file(item)).stat().st_mtime_ns < stamp:
                os.utime(path, ns=(stamp, stamp))
            return True
        return False

    def read(self, item: Item, into: memoryview) -> bool:
        """Fill `into` with an item's bytes, if its file is there and whole."""
        path = self._file(item)
        try:
            with path.open("rb") as file:
                header = file.read(HEADER.size)
                if file.readinto(into) == len(into) and not file.read(1) and header == self._header(item, into):
                    return True
            self.warn("A file in %s is damaged, so its tokens are computed again.", self.path)
            path.unlink()  # or it would never be written again
        except FileNotFoundError:
            pass  # evicted just now
        except OSError as error:
            self.warn("A file in --kv-dir can't be read, so its tokens are computed again: %s", error)
        return False

    def write(self, files: Sequence[tuple[Item, int, memoryview]]) -> None:
        """Add items, each with its stamp and its bytes. With none, this only enforces the limit."""
        headers = [self._header(item, data) for item, _, data in files]
        partial = self.path / "partial"  # one name for all, so that killed workers leave no pile of them
        try:
            with self._ledger() as ledger:
                for (item, stamp, data), header in zip(files, headers, strict=True):
                    if self.has(item):  # another worker was first
                        continue
                    self._reserve(ledger, size := len(header) + len(data))
                    try:
                        with open(partial, "wb", opener=_private) as file:
                            file.writelines((header, data))
                        os.utime(partial, ns=(stamp, stamp))
                        partial.rename(self._file(item))
                    except OSError:
                        partial.unlink(missing_ok=True)
                        self._reserve(ledger, -size)
                        raise
                    self.written += size
        except (OSError, StartupError) as error:
            self.warn("Cached prefixes can't be written to %s, and answers go on without: %s", self.path, error)

    def warn(self, message: str, *details: object) -> None:
        self.errors += 1
        if time.monotonic() >= self._warned.get(message, 0):
            self._warned[message] = time.monotonic() + QUIET_SECONDS
            log.warning(message, *details)

    def _key(self, item: Item) -> bytes:
        return hashlib.blake2b(
            f"{VERSION} {item.kind} ".encode() + self._identity + item.digest, digest_size=16
        ).digest()

    def _file(self, item: Item) -> Path:
        return self.path / f"{self._key(item).hex()}.kv"

    def _header(self, item: Item, data: memoryview) -> bytes:
        return HEADER.pack(MAGIC, VERSION, self._key(item), zlib.crc32(data))

    @contextmanager
    def _ledger(self) -> Iterator[BinaryIO]:
        """Take the lock, and learn what all workers have used."""
        if not self.path.exists():  # somebody cleared the cache
            claim(self._directory)
        with self._lock, open(self.path / "used", "r+b", buffering=0, opener=_private) as ledger:
            text = ledger.read(20)
            self.used = int(text) if text.isdigit() else self._evict(self.limit)
            self._reserve(ledger, 0)
            yield ledger

    def _reserve(self, ledger: BinaryIO, size: int) -> None:
        """Count a file before it is written, so that a kill leaves the count too high. An eviction corrects that."""
        if self.used + size > self.limit:
            self.used = self._evict(int(KEPT * self.limit) - size)
        self.used += size
        ledger.seek(0)
        ledger.write(b"%020d" % self.used)

    def _evict(self, most: int) -> int:
        """Delete the oldest files until the rest take at most so many bytes. Returns what they take."""
        files = []
        with os.scandir(self.path) as entries:
            for entry in entries:
                with suppress(FileNotFoundError):  # a reader has found it damaged
                    if NAME.fullmatch(entry.name) and entry.is_file():
                        files.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.name))
        used = sum(size for _, size, _ in files)
        for _, size, name in sorted(files):
            if used <= most:
                break
            (self.path / name).unlink(missing_ok=True)
            used -= size
        return used


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
