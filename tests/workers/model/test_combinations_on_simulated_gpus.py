"""Features together in Triton's kernels and graphs. Its interpreter is slow, so this runs only with `ALL_PAIRS=1`."""

import os

import pytest

from tests.support.combinations import Combination
from tests.support.engines import start_service
from tests.support.simulated_gpu import machine

pytest.importorskip("triton")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not os.environ.get("ALL_PAIRS"), reason="needs ALL_PAIRS=1")]


def serve(work, path, settings):
    machine.reset()
    outcome = work(start_service(path, devices="cuda:0", **settings))
    assert machine.faults == []
    return outcome


@pytest.mark.parametrize("name", ["images", "gptq experts", "hybrid experts images"])
def test_everything_at_once(simulate, tmp_path, name):
    combination = Combination(name, tmp_path)
    first = simulate(serve, combination.work(), combination.path, combination.settings)
    combination.check(first, simulate(serve, combination.work(first), combination.path, combination.settings))
    assert (first.deployment["execution"], first.deployment["warnings"]) == ("captured", [])
