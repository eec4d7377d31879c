"""The files of --kv-dir: damage, the shared limit, privacy and a full disk."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from workers.common.errors import StartupError
from workers.engine.disk.folder import HEADER, Folder
from workers.engine.disk.items import Item

SIZE = 1000 - HEADER.size


def item(number):
    return Item("pages", number.to_bytes(16))


def content(number):
    return bytes([number % 256]) * SIZE


def write(folder, *numbers):
    folder.write([(item(number), 10**18 + number, memoryview(content(number))) for number in numbers])


def found(folder, number):
    return folder.read(item(number), memoryview(data := bytearray(SIZE))) and data == content(number)


@pytest.fixture
def folder(tmp_path):
    return Folder(str(tmp_path / "kv"), 20_000, b"a model")


@pytest.mark.parametrize(
    "damage",
    [
        lambda own, other: b"",
        lambda own, other: own[:-1],
        lambda own, other: own + b"\0",
        lambda own, other: own[:500] + bytes(500),
        lambda own, other: own[:8] + b"\2" + own[9:],
        lambda own, other: other,
    ],
    ids=["empty", "cut", "longer", "torn", "another version", "another page"],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(folder, damage, caplog):
    write(folder, 1, 2)
    own, other = sorted(folder.path.glob("*.kv"), key=lambda file: file.stat().st_mtime_ns)
    own.write_bytes(damage(own.read_bytes(), other.read_bytes()))
    assert not found(folder, 1) and found(folder, 2) and "damaged" in caplog.text
    write(folder, 1)
    assert found(folder, 1)


def test_workers_keep_to_one_limit_and_leave_other_files_alone(folder, tmp_path):
    others = [tmp_path / "kv" / f"{'0' * 32}.kv", folder.path / "notes.kv"]
    for each in others:
        each.write_text("mine")
        os.utime(each, (0, 0))

    def work(worker):
        own, sizes = Folder(str(tmp_path / "kv"), 20_000, bytes([worker % 2])), []
        for number in range(60):
            write(own, 60 * worker + number)
            with own._lock:
                sizes.append(sum(len(file.name) > 30 for file in own.path.glob("*.kv")))
        assert not own.errors
        return max(sizes)

    with ThreadPoolExecutor(4) as pool:
        assert 18 <= max(pool.map(work, range(4))) <= 20
    assert [each.read_text() for each in others] == ["mine"] * 2


@pytest.mark.parametrize("count", [b"", b"nonsense", b"9" * 20])
def test_a_wrong_count_is_made_again(folder, count):
    write(folder, *range(10))
    (folder.path / "used").write_bytes(count)
    write(folder, 10)
    assert folder.used == 11_000 and all(found(folder, number) for number in range(11))


def test_a_lower_limit_keeps_the_youngest(folder, tmp_path):
    write(folder, *range(10))
    assert folder.touch(item(0), 2 * 10**18)
    write(Folder(str(tmp_path / "kv"), 5000, b"another model"))
    assert [number for number in range(10) if found(folder, number)] == [0, 7, 8, 9]


def test_files_are_private_even_after_the_folder_is_cleared(folder, tmp_path):
    shutil.rmtree(tmp_path / "kv")
    usual = os.umask(0)
    try:
        write(folder, 1)
    finally:
        os.umask(usual)
    assert found(folder, 1) and not any(each.stat().st_mode & 0o077 for each in tmp_path.rglob("*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_is_one_warning(folder, caplog):
    write(folder, 1)
    for number in (2, 3):
        (folder.path / "partial").symlink_to("/dev/full")
        write(folder, number)
    assert caplog.text.count("No space left") == 1 and (folder.errors, folder.used) == (2, 1000)
    write(folder, 4)
    assert [number for number in range(5) if found(folder, number)] == [1, 4]


def test_a_folder_that_cannot_be_private_is_refused(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--kv-dir .* can't be used"):
        Folder(str(tmp_path / "file"), 5000, b"")
    (tmp_path / "baton-kv").symlink_to(tmp_path)
    with pytest.raises(StartupError, match="is a link"):
        Folder(str(tmp_path), 5000, b"")
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    with pytest.raises(StartupError, match="another user"):
        Folder(str(tmp_path / "theirs"), 5000, b"")
