"""The shares of models that sleep, on described machines."""

from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.devices import GIB, describe_machine, save_config
from workers.common.settings import ModelSettings
from workers.devices import host, inventory
from workers.devices.budget import MIB, Claim, share_in_turns
from workers.devices.inventory import Device
from workers.plan import doctor, plan_workers
from workers.protocol.launch import PlanRequest

sizes = st.integers(1, 40).map(lambda size: size * 256 * MIB)


@given(sizes, st.lists(sizes, max_size=2), st.lists(sizes, min_size=1, max_size=6))
def test_no_memory_is_promised_twice_and_what_fits_together_still_does(spare, residents, sleepers):
    memory = sum(residents) + max(sleepers) + spare
    parts, pool = share_in_turns(memory, list(map(Claim, residents)), list(map(Claim, sleepers)))
    own, shares = parts[: len(residents)], parts[len(residents) :]
    assert sum(own) + pool <= memory and max(shares) <= pool
    assert all(part >= need for part, need in zip(parts, residents + sleepers, strict=True))
    for count in range(2, len(sleepers) + 1):
        for some in combinations(range(len(sleepers)), count):
            if sum(residents) + sum(sleepers[at] for at in some) <= memory:
                assert sum(shares[at] for at in some) <= pool


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {size: save_config(tmp_path_factory.mktemp(size), size) for size in ("1b", "8b")}


def test_doctor_finds_that_models_fit_in_turns_which_do_not_together(monkeypatch, folders):
    describe_machine(monkeypatch, 32)
    monkeypatch.setattr(doctor, "_machine", lambda say: None)

    def examine(**settings):
        models = [ModelSettings(model=folders["8b"], name=name, **settings) for name in "abc"]
        lines = []
        return doctor.examine([*models, ModelSettings(model=folders["1b"])], lines.append), "\n".join(lines)

    fits, report = examine()
    assert not fits and "On demand" not in report
    fits, report = examine(idle_timeout=60)
    assert fits and "b sleeps after 60 s idle" in report and "they take turns, 1 of 3 at a time" in report


def test_a_later_plan_keeps_the_first_measure_of_their_device(monkeypatch, folders):
    models = [ModelSettings(model=folders["8b"], name=name, idle_timeout=60) for name in "ab"]
    describe_machine(monkeypatch, 24)
    first = plan_workers(PlanRequest(models=models), weights=False)
    monkeypatch.setattr(inventory, "describe", lambda name: Device(name, GIB, 24 * GIB))  # one has woken unseen
    assert plan_workers(PlanRequest(models=models, free=first.free), weights=False).pools == first.pools


def test_only_a_sleeping_models_own_replicas_split_the_cores(monkeypatch, folders):
    describe_machine(monkeypatch)
    monkeypatch.setattr(host, "cores", lambda: [0, 1, 2, 3])
    models = [
        ModelSettings(model=folders["1b"], name=devices, devices=devices, idle_timeout=60)
        for devices in ("cpu", "cpu,cpu")
    ]
    launches = plan_workers(PlanRequest(models=models), weights=False).launches
    assert [launch.cores for launch in launches] == [[], [0, 1], [2, 3]]
