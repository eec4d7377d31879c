"""Device figures: a real CPU, and a GPU's driver played by stand-ins. tests/gpu has the real one."""

import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch
from prometheus_client import generate_latest

from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from gateway.requests.metrics import Metrics
from tests.support.servers import eventually
from workers.common.settings import ModelSettings
from workers.devices import usage
from workers.protocol.launch import Launch
from workers.protocol.messages import DeviceUse, Handshake


@pytest.fixture
def watch(monkeypatch):
    """Makes a DeviceMonitor that reads often, until the test ends."""
    over = threading.Event()

    def sleep(seconds):
        if over.wait(0.05):
            threading.Event().wait()

    def make(devices, label):
        return usage.DeviceMonitor(Launch(settings=ModelSettings(devices=devices), folder=".", label=label))

    monkeypatch.setattr(usage, "time", SimpleNamespace(**vars(usage.time) | {"sleep": sleep}))
    usage._nvml.cache_clear()
    yield make
    over.set()
    usage._nvml.cache_clear()


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, as torch describes them."""
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: (30 + device.index, 80))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid=f"id{device.index}"))


def compute_and_rest():
    read = usage.DeviceMonitor(Launch(settings=ModelSettings(devices="cpu+cpu"), folder=".", label="cpu+cpu"))

    def busy():
        sum(range(3_000_000))
        return (read()[0].utilization or 0) > 0.1 / psutil.cpu_count()

    eventually(busy)
    eventually(lambda: read()[0].utilization < 0.1 / psutil.cpu_count())
    (use,) = read()
    assert psutil.Process().memory_info().rss / 4 < use.used_bytes < use.total_bytes <= psutil.virtual_memory().total


def test_a_cpu_is_busy_while_the_worker_computes():
    """In a process of its own: the reading is the whole process's, and this one has other tests' threads."""
    code = f"from {__name__} import compute_and_rest; compute_and_rest()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(usage.__file__).parents[2], check=True)


def test_each_gpu_is_read_by_its_uuid_and_named_as_the_user_knows_it(watch, gpus, monkeypatch):
    import pynvml

    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", {"GPU-id0": 25, "GPU-id1": 75}.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda handle: pynvml.c_nvmlUtilization_t(gpu=handle))
    read = watch("cuda:0+cuda:1", "cuda:2+cuda:5")
    eventually(lambda: read()[0].used_bytes)
    assert read() == [
        DeviceUse(device="cuda:2", used_bytes=50, total_bytes=80, utilization=0.25),
        DeviceUse(device="cuda:5", used_bytes=49, total_bytes=80, utilization=0.75),
    ]


def test_what_cannot_be_read_is_none_and_says_why(watch, gpus, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    monkeypatch.setattr(usage.log, "handlers", [caplog.handler])
    read = watch("cuda:0", "cuda:0")
    eventually(lambda: read()[0].used_bytes)
    assert read()[0].utilization is None
    assert "pip install nvidia-ml-py" in caplog.text


def test_a_driver_that_hangs_holds_up_no_health_check_and_its_figures_expire(watch, gpus, monkeypatch):
    read = watch("cuda:0", "cuda:0")
    eventually(lambda: read()[0].used_bytes)
    monkeypatch.setattr(torch.accelerator, "get_memory_info", lambda device: threading.Event().wait())
    monkeypatch.setattr(usage, "STALE_SECONDS", 0.5)
    eventually(lambda: read() == [DeviceUse(device="cuda:0")])


def test_only_known_figures_of_working_workers_are_exported():
    fleet = Fleet(0)
    fleet.workers = [Worker("a", ["m"]), Worker("b", ["m"])]
    for worker in fleet.workers:
        worker.devices = [DeviceUse(device="mps", used_bytes=0, total_bytes=8)]
        worker.greeted(Handshake.model_construct(fingerprint="f"), "first")
    fleet.workers[0].mark_ready()
    fleet.workers[1].mark_down("gone")
    lines = generate_latest(Metrics(fleet).registry).decode().splitlines()
    assert [line for line in lines if line.startswith("baton_device")] == [
        'baton_device_memory_used_bytes{device="mps",model_name="m",worker="a"} 0.0',
        'baton_device_memory_total_bytes{device="mps",model_name="m",worker="a"} 8.0',
    ]
    assert 'baton_failovers_total{model_name="m"} 0.0' in lines
    assert 'baton_request_errors_total{status="503"} 0.0' in lines
