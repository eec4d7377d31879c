"""On a CPU, nothing around a seeded answer changes a bit of its logprobs. tests/system has real failovers."""

import pytest

from benchmarks.servers import SMOL
from tests.support.engines import start_service
from tests.support.same_bits import WIDE, differences, save_wide
from workers.model.backends.cpu.build import can_build

pytestmark = pytest.mark.skipif(not can_build(), reason="needs a C compiler with OpenMP")

SMALL = {"kv_memory": "16MiB", "max_context": 256}
TYPES = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"dtype": "bfloat16", "quantize": "int8"},
    "float32": {"dtype": "float32"},  # which hides no difference by rounding it away
    "8-bit cache": {"dtype": "bfloat16", "kv_dtype": "int8"},
}


@pytest.mark.parametrize("kind", TYPES)
@pytest.mark.parametrize("architecture", WIDE)
def test_tiny_models(tmp_path, architecture, kind):
    service = start_service(save_wide(tmp_path, architecture), **SMALL, **TYPES[kind])
    assert service.handshake.deployment.execution == "compiled"
    assert differences(service) == []


@pytest.mark.parametrize("architecture", ["Gemma 3", "Qwen3-MoE"])
def test_a_model_that_is_split_by_layers_and_so_not_fused(tmp_path, architecture):
    service = start_service(save_wide(tmp_path, architecture), **SMALL, dtype="float32", devices="cpu+cpu")
    assert service.handshake.deployment.execution == "eager" and differences(service) == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "int8"])
def test_a_real_model(kind):
    service = start_service(SMOL, **SMALL, **TYPES[kind])
    assert service.engine.scheduler.draft_budget and differences(service) == []
