"""Each quantised format against 16 bits: a layer at a real width, and whole files that other tools wrote."""

import pytest
import torch
import torch.nn.functional as F

from tests.gpu.machine import DEVICE, REHEARSAL, assert_tuned, require_cuda, sized
from tests.support.engines import start_service
from tests.support.quantized import FORMATS, random_weight
from tests.support.samples import assert_writers_logprobs, last_step, sample
from workers.model.quantized import QuantizedLinear

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", FORMATS)
def test_a_product_is_as_exact_as_in_bfloat16(name, record_property):
    require_cuda()
    weight, values = random_weight(FORMATS[name], *sized((4096, 4096), (64, 256)), torch.bfloat16)
    layer, values = QuantizedLinear(weight, None, torch.device(DEVICE)), values.to(DEVICE)
    if not REHEARSAL:
        from workers.model.backends.cuda.products import product

        layer.product = product
    for rows in (1, 40, 600):  # each has a tile of its own
        x = torch.randn(rows, weight.shape[1], dtype=torch.bfloat16, device=DEVICE)
        exact = x.double() @ values.T
        ours, usual = ((each - exact).norm() / exact.norm() for each in (layer(x), F.linear(x, values.bfloat16())))
        record_property(f"error at {rows} rows", f"{ours:.4f}, and {usual:.4f} in bfloat16")
        # FP8's own instructions round the activations too, to 4 significant bits.
        assert ours < (0.04 if name == "FP8" and rows > 1 else 2 * usual)


@pytest.mark.parametrize("name", ["act-order-4", "awq", "fp8", "gptq-moe", "qwen3"])
def test_a_file_runs_in_graphs_and_gives_its_writers_logprobs(name, tmp_path):
    require_cuda()
    small = {"max_batch": 2, "step_tokens": 64, "kv_memory": 2**22, "max_context": 64}
    service = start_service(sample(name, tmp_path), devices=DEVICE, **small)
    assert_tuned(service.handshake.deployment.model_dump())
    assert_writers_logprobs(last_step(service), name)
