"""Planning a reload on described GPUs, which the running workers have filled."""

from dataclasses import replace

import pytest

from tests.support.devices import GIB, describe_machine, save_config
from workers.checkpoint import hub
from workers.common.settings import ModelSettings
from workers.devices import inventory
from workers.plan import plan_workers
from workers.protocol.launch import PlanRequest

HELD = {"cuda:0": 35 * GIB, "cuda:1": 35 * GIB}


@pytest.fixture
def model(tmp_path):
    return save_config(tmp_path, "8b")


def occupy(monkeypatch, held):
    empty = inventory.describe
    monkeypatch.setattr(
        inventory, "describe", lambda name: replace(empty(name), free=empty(name).free - held.get(name, 0))
    )


def test_full_gpus_are_planned_as_if_empty_and_have_no_room_for_a_second_worker(monkeypatch, model):
    describe_machine(monkeypatch, 40, 40)
    models = [ModelSettings(model=model)]
    first = plan_workers(PlanRequest(models=models))
    occupy(monkeypatch, HELD)
    second = plan_workers(PlanRequest(models=models, held=HELD))
    assert second.launches == first.launches and [each.label for each in second.launches] == list(HELD)
    assert second.capacity == dict.fromkeys(HELD, 40 * GIB)
    assert second.footprints[0]["cuda:0"].size == 36 * GIB


def test_a_worker_with_a_fixed_kv_cache_fits_beside_its_predecessor(monkeypatch, model):
    describe_machine(monkeypatch, 80)
    occupy(monkeypatch, held := {"cuda:0": 21 * GIB})
    plan = plan_workers(PlanRequest(models=[ModelSettings(model=model, kv_memory="4GiB")], held=held))
    assert 19 * GIB < plan.footprints[0]["cuda:0"].size < 25 * GIB  # 15 GiB of weights, the cache, and some slack


def test_an_unchanged_model_is_not_fetched_again_and_shares_its_gpu_with_a_new_one(monkeypatch, model, tmp_path):
    describe_machine(monkeypatch, 40)
    old, new = ModelSettings(model=model), ModelSettings(model=save_config(tmp_path / "small", "1b"))
    running = plan_workers(PlanRequest(models=[old])).launches
    occupy(monkeypatch, held := {"cuda:0": 35 * GIB})
    fetched, fetch_all = [], hub.fetch_all
    monkeypatch.setattr(hub, "fetch_all", lambda *args: fetched.append(args[0]) or fetch_all(*args))
    plan = plan_workers(PlanRequest(models=[old, new], unchanged=running, held=held))
    shares = [launch.memory["cuda:0"] for launch in plan.launches]
    assert fetched == [new] and 16 * GIB < shares[0] < held["cuda:0"] and sum(shares) <= 36 * GIB
