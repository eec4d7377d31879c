"""A --kv-dir of format 1. A later format must take its files for misses, and still count and evict them."""

import shutil

import pytest

from tests.release.release import RECORDED
from workers.engine.disk.folder import VERSION, Folder
from workers.engine.disk.items import Item

CONTENTS = {Item(kind, bytes(range(16))): kind.encode().ljust(32, b".") for kind in ("pages", "window", "states")}


@pytest.fixture
def copy(tmp_path):
    return str(shutil.copytree(RECORDED / "kv-dir-1", tmp_path / "kv"))


def test_its_files_are_read_rightly_or_not_at_all(copy):
    for identity, hits in ((b"another model", False), (b"the sample", VERSION == 1)):
        folder = Folder(copy, 2**20, identity)
        for item, content in CONTENTS.items():
            assert folder.read(item, memoryview(data := bytearray(32))) == hits
            assert data == content or not hits
        assert not folder.errors


def test_its_files_count_towards_the_limit(copy):
    (folder := Folder(copy, 2**20, b"another model")).write([])
    assert folder.used == 3 * 64
    Folder(copy, 100, b"another model").write([])
    assert len(list(folder.path.glob("*.kv"))) == 1
