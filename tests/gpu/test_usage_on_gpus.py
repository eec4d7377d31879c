import pytest
import torch

from tests.gpu.machine import DEVICE, REHEARSAL, sized
from tests.support.servers import eventually
from workers.common.settings import ModelSettings
from workers.devices.usage import DeviceMonitor
from workers.protocol.launch import Launch

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not (REHEARSAL or torch.cuda.is_available()), reason="needs a CUDA GPU"),
]

WIDTH = sized(16384, 2048)


def test_a_gpu_fills_and_gets_busy():
    read = DeviceMonitor(Launch(settings=ModelSettings(devices=DEVICE), folder=".", label=DEVICE))
    torch.cuda.empty_cache()
    before = sized(eventually(lambda: read()[0].used_bytes), 0)  # RAM in use moves with every other program
    square = torch.ones(WIDTH, WIDTH, device=DEVICE)

    def busy():
        (square @ square).sum().item()
        return (read()[0].utilization or 0) > 0.2

    eventually(busy)
    eventually(lambda: before + square.nbytes <= read()[0].used_bytes <= read()[0].total_bytes)
