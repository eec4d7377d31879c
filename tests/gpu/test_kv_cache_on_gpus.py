"""The KV cache's settings, on the fused layers and in CUDA graphs."""

import pytest

from tests.gpu.machine import DEVICE, assert_tuned, require_cuda
from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.int8_cache import INT8, assert_rounded, scores
from tests.support.models import greedy, random_prompt

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3"])
def test_8_bits(tmp_path, name):
    require_cuda()
    model = save(tmp_path, name)
    service = start_service(tmp_path, devices=DEVICE, **INT8)
    assert_tuned(service.handshake.deployment.model_dump())
    assert_rounded(model, scores(service))


@pytest.mark.parametrize("name", ["Qwen3", "Gemma 3", "Qwen3-Next"])
def test_prefixes_come_back_from_disk(tmp_path, name):
    require_cuda()
    model, prompt = save(tmp_path, name), random_prompt(101)
    for cached in (0, 96):
        service = start_service(tmp_path, devices=DEVICE, kv_dir=str(tmp_path / "kv"), kv_memory=2**22, max_batch=2)
        (event,) = run(service.engine, request(prompt, 8))
        assert (event["cached_tokens"], event["ids"]) == (cached, greedy(model, prompt, 8))
