"""The chaos run, short and with one gateway. `python -m benchmarks.chaos` is the long one."""

import psutil
import pytest

from benchmarks import chaos

pytestmark = pytest.mark.slow


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's signals and pidfd")
def test_no_answer_is_lost_or_changed_and_nothing_leaks(tmp_path):
    faults = ["freeze_load", "drop", "freeze", "burst", "change_folder", "reload"]
    report = chaos.run(tmp_path, 100, faults, chaos.FEATURES["all"], clients=3, seeds=2, supervised=2)
    assert report["failovers"] > 0 and report["hang-ups"] > 0
    assert (report["models"], report["dtypes"]) == (2, {"bfloat16"})
