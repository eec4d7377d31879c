"""A load is judged by the readings that the system has."""

import asyncio
import os
import shutil

import psutil
import pytest

from gateway.supervisor.progress import until_stalled

GVISOR = "char: 1\nwchar: 0\nsyscr: 1\nsyscw: 0\nread_bytes: 0\nwrite_bytes: 0\n"  # Linux has `rchar`


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's /proc")
@pytest.mark.parametrize("counters", [GVISOR, ""], ids=["misspelt", "empty"])
def test_counters_that_psutil_cannot_read_are_no_reason_to_fail(tmp_path, monkeypatch, counters):
    (own := tmp_path / str(os.getpid())).mkdir()
    for name in ("stat", *(f"{own.name}/{each}" for each in ("stat", "statm", "status"))):
        shutil.copyfile(f"/proc/{name}", tmp_path / name)
    (own / "io").write_text(counters)
    monkeypatch.setattr(psutil, "PROCFS_PATH", str(tmp_path))
    assert asyncio.run(until_stalled(os.getpid(), 0.01)) == "did nothing for 0.01 seconds"
