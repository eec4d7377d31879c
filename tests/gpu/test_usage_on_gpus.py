import pytest
import torch

from tests.support.servers import eventually
from workers.devices.usage import Usage
from workers.protocol.launch import Launch
from workers.protocol.settings import ModelSettings

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


def test_a_gpu_fills_and_gets_busy():
    read = Usage(Launch(settings=ModelSettings(devices="cuda:0"), folder=".", label="cuda:0"))
    torch.cuda.empty_cache()
    before = eventually(lambda: read()[0].used_bytes)
    square = torch.ones(16384, 16384, device="cuda:0")

    def busy():
        (square @ square).sum().item()
        return (read()[0].utilization or 0) > 0.2

    eventually(busy)
    eventually(lambda: before + square.nbytes <= read()[0].used_bytes <= read()[0].total_bytes)
