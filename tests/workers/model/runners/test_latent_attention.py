"""Latent attention on the paged runner, against transformers, which expands every latent at every step."""

import pytest
import torch

from tests.support.architectures import save
from tests.support.devices import load_model
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from workers.model.backends.cpu.build import can_build
from workers.model.backends.plain import attention as plain

PROMPT = random_prompt(70)
TOKEN_BYTES = 2 * (32 + 16) * 4  # two layers' latents and rotated parts, in float32


@pytest.fixture(scope="module")
def glm(tmp_path_factory):
    folder = tmp_path_factory.mktemp("glm")
    return folder, save(folder, "GLM-4.7-Flash")


@pytest.mark.parametrize("eager", [False, True])
def test_only_the_latent_is_cached_and_a_prefix_is_reused(glm, eager):
    folder, model = glm
    service = start_service(folder, eager=eager, kv_memory=64 * 16 * TOKEN_BYTES)
    deployment = service.handshake.deployment
    assert (deployment.runner, deployment.kv_tokens) == ("paged", 64 * 16)
    assert ("native attention" in deployment.execution_reason) == (not eager and can_build())
    assert sum(pool[:, :, 1:].nbytes for pool in service.engine.runner.paged.caches) == deployment.kv_bytes
    run(service.engine, request(PROMPT[:50], 1))
    (event,) = run(service.engine, request(PROMPT, 8, logprobs=0))
    assert (event["cached_tokens"], event["ids"]) == (48, greedy(model, PROMPT, 8))
    with torch.inference_mode():
        expected = model(torch.tensor([PROMPT + event["ids"][:-1]])).logits[0, -8:].log_softmax(-1).max(-1).values
    assert [each[0] for each in event["logprobs"]] == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"device_map": "model.layers.1=disk"}], ids=str)
def test_weights_that_are_no_plain_matrix(glm, settings):
    service = start_service(glm[0], **settings)
    assert service.handshake.deployment.runner == "paged"
    model = load_model(glm[0], **settings).model
    assert run(service.engine, request(PROMPT, 8))[0]["ids"] == greedy(model, PROMPT, 8)


def test_a_model_that_fails_the_probe_gets_its_own_attention_back(glm, monkeypatch):
    monkeypatch.setattr(plain, "attend", lambda query, *rest: query[..., :32])
    service = start_service(glm[0])
    assert service.handshake.deployment.runner == "per-sequence"
    assert run(service.engine, request(PROMPT, 8))[0]["ids"] == greedy(glm[1], PROMPT, 8)
