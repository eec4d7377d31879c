"""Where the GPU tests run: on the first GPU, or on the CPU and at smaller sizes when scripts/gpu-check rehearses."""

import os

import pytest
import torch

from benchmarks.gpu_check import REHEARSAL_VARIABLE
from workers.devices import inventory

REHEARSAL = REHEARSAL_VARIABLE in os.environ
DEVICE = "cpu" if REHEARSAL else next(iter(inventory.gpu_names()), "cpu")  # with no GPU, the tests are skipped


def sized(real, rehearsed):
    return rehearsed if REHEARSAL else real


def require_cuda():
    if not REHEARSAL and (not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0)):
        pytest.skip("needs a CUDA device from sm_80 on")


def assert_tuned(deployment, fused=True):
    """A fall-back gives right answers too, and would leave the fast path untested. `deployment` is as in /status."""
    assert deployment["warnings"] == [], " ".join(deployment["warnings"])
    assert deployment["runner"] == "paged", deployment["runner_reason"]
    if not REHEARSAL:
        assert deployment["execution"] == "captured", deployment["execution_reason"]
        assert "fused layers" in deployment["execution_reason"] or not fused
