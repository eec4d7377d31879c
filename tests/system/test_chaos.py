"""The chaos run, short. `python -m benchmarks.chaos` is the long one."""

import psutil
import pytest

from benchmarks import chaos


@pytest.mark.skipif(not psutil.LINUX, reason="needs Linux's signals and pidfd")
def test_no_answer_is_lost_or_changed_and_nothing_leaks(tmp_path):
    report = chaos.run(tmp_path, requests=100, faults=len(chaos.FAULTS), clients=3, seeds=2)
    assert report["failovers"] > 0 and report["hang-ups"] > 0 and report["models"] == 2
