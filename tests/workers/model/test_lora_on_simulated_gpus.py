"""Adapters in Triton's kernels, fused layers and graphs, on simulated GPUs and through the real compiler."""

import os
import subprocess
import sys

import pytest
import torch

from tests.support.engines import request, start_service
from tests.support.loras import answers, error, save_lora
from tests.support.models import random_prompt, save_tiny
from tests.support.servers import ROOT
from tests.support.simulated_gpu import machine
from workers.checkpoint.lora import read_lora
from workers.engine.step import Span
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.lora import LowRank, Target

pytest.importorskip("triton")
pytestmark = pytest.mark.slow

SMALL = {"max_batch": 4, "step_tokens": 8, "kv_memory": 2**20, "max_context": 32, "speculate": False}
ADAPTERS = {
    "first": {"target_modules": ["q_proj", "v_proj"]},
    "alike": {"target_modules": ["v_proj"], "r": 4},
    "wider": {"target_modules": ["k_proj", "o_proj", "gate_proj", "up_proj", "down_proj", "lm_head"], "r": 20},
}


def serve(folder, devices):
    """Start with no adapter, and add each in turn as a reload would. Then ask them all at once."""
    machine.reset(gpus=devices.count("cuda"))
    service, digests, graphs = start_service(folder / "base", devices=devices, **SMALL), [""], []
    for name in ADAPTERS:
        digests.append(service.adapters.add(read_lora(name, folder / name)).digest)
        graphs.append(service.engine.runner.paged.adapted._forward)
    asked = [request(random_prompt(3 + at, at), 3, logprobs=0, adapter=digest) for at, digest in enumerate(digests)]
    machine.clear_counts()
    events = answers(service, *asked)
    assert (machine.faults, list(machine.syncs)) == ([], [])
    assert machine.replayed["triton add_updates"] and not machine.launches["triton add_updates"]
    assert graphs[0] is graphs[1] is not graphs[2], "only new layers or a larger rank need new graphs"
    machine.clear_counts()
    answers(service, asked[0])
    assert machine.replayed and not machine.replayed["triton shrink"], "the base model pays for adapters"
    return asked, events, service.handshake.deployment.execution_reason


@pytest.mark.parametrize("devices", ["cuda:0", "cuda:0+cuda:1"])
def test_adapters_run_in_graphs_and_match_peft(simulate, tmp_path, devices):
    base = save_tiny(tmp_path / "base")
    models = [save_lora(base, tmp_path / name, seed, **ADAPTERS[name]) for seed, name in enumerate(ADAPTERS)]
    asked, events, reason = simulate(serve, tmp_path, devices)
    assert reason == "Triton attention; fused layers; steps are CUDA graphs"
    for model, each, event in zip([base, *models], asked, events, strict=True):
        assert error(model, each, event) < 2e-3
        assert model is base or error(base, each, event) > 0.02


def multiply(device, dtype, inputs, widths):
    """Two adapters' updates to merged layers, and what the definition gives."""
    from workers.model.backends.cuda.lora import TritonLowRankProducts

    torch.manual_seed(0)
    device = torch.device(device)
    targets = [Target(at, inputs, width, device, dtype, False) for at, width in enumerate(widths)]
    products, x = TritonLowRankProducts(device, len(targets)), torch.randn(21, inputs).to(dtype)
    held, expected = [], torch.zeros(21, sum(widths))
    for number, rank, rows in ((1, 40, slice(0, 18)), (2, 3, slice(19, 21))):
        updates = {}
        for target, part in zip(targets, expected.split(widths, 1), strict=True):
            a, b = (torch.randn(rank, inputs) / inputs**0.5).to(dtype), torch.randn(target.outputs, rank).to(dtype)
            updates[target], part[rows] = LowRank(a, b, -0.5), -0.5 * x[rows].float() @ a.float().T @ b.float().T
        held.append(products.place(number, updates))
    spans = [Span(0, 18, [1, 2], adapter=1), Span(0, 1, [3]), Span(0, 2, [4], adapter=2)]
    out = torch.zeros(21, sum(widths), dtype=dtype, device=device)
    products.add(targets, x.to(device), out, BatchLayout.build(spans, 16, device))
    return out.cpu().float(), expected


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.1)])
def test_the_kernels_take_long_rows_and_several_tiles(simulate, dtype, tolerance):
    simulate(reset)
    torch.testing.assert_close(*simulate(multiply, "cuda:0", dtype, 1100, [150, 30]), atol=tolerance, rtol=tolerance)


def reset():
    machine.reset()


def compile_for(arch):
    from tests.support.compiling import compiling

    with compiling(arch) as launches:
        multiply("cpu", torch.bfloat16, 4096, [4096, 1024, 1024])
    assert [launch.resources[1] for launch in launches] == [0, 0], "a kernel spills"
    assert all(launch.kernel.metadata.shared < 48 * 1024 for launch in launches)


def test_the_kernels_compile_without_spills():
    code = "from tests.workers.model.test_lora_on_simulated_gpus import compile_for as c; c(90)"
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", code], env=env, cwd=ROOT, check=True)
