"""--kv-dtype int8 on each kind of cache, in plans, and where it is refused."""

from functools import partial

import pytest

from tests.support.architectures import save
from tests.support.encoders import save_encoder
from tests.support.engines import start_service
from tests.support.int8_cache import INT8, assert_rounded, own_scores, scores
from tests.support.ranks import on_ranks
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.backends.cpu.build import can_build
from workers.model.backends.plain import int8_cache
from workers.plan import plan
from workers.plan.doctor import examine
from workers.plan.estimate import estimate


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Llama", {}), ("Llama", {"eager": True}), ("Mistral", {}), ("Gemma 3", {}), ("Gemma 4", {}), ("Qwen3-Next", {})],
    ids=str,
)
def test_answers_are_those_of_rounded_keys_and_values(tmp_path, name, settings):
    model = save(tmp_path, name)
    service = start_service(tmp_path, **INT8, **settings)
    deployment = service.handshake.deployment
    assert deployment.kv_dtype == "int8"
    assert deployment.warnings == [] or not can_build()
    assert_rounded(model, scores(service))


@pytest.mark.slow
def test_split_by_tensor(tmp_path):
    assert_rounded(save(tmp_path, "Llama"), on_ranks(scores, tmp_path, **INT8))


@pytest.mark.parametrize("eager", [False, True])
def test_latents(tmp_path, eager):
    model = save(tmp_path, "GLM-4.7-Flash")
    service = start_service(tmp_path, **INT8, eager=eager)
    assert service.handshake.deployment.kv_tokens == 2**20 // (2 * (32 + 16 + 2 * 4)) // 16 * 16
    assert 0.001 < (scores(service) - own_scores(model, "eager")).abs().median() < 0.02


def test_the_plan_and_doctor_count_what_the_pools_hold(tmp_path):
    save(tmp_path, "Llama")
    token_bytes = 2 * 2 * 2 * (16 + 4)  # layers, keys and values, heads; and a byte a number, with a scale
    service = start_service(tmp_path, **INT8)
    deployment = service.handshake.deployment
    assert deployment.kv_tokens == 2**20 // token_bytes // 16 * 16
    assert sum(pool[:, :, 1:].nbytes for pool in service.engine.runner.paged.caches) == deployment.kv_bytes
    settings = ModelSettings(model=str(tmp_path), devices="cpu", kv_dtype="int8")
    assert estimate(*plan([settings], alone=True)).placement.uses["cpu"].token_bytes == token_bytes
    assert examine([settings], (lines := []).append)
    assert any("KV cache in int8: room for" in line for line in lines)
    # As with --dtype, another worker can go on with the answer.
    assert start_service(tmp_path).handshake.fingerprint == service.handshake.fingerprint


@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (partial(save, name="Llama"), {"runner": "per-sequence"}, "--runner asks"),
        (partial(save, name="T5"), {}, "encoder-decoder"),
        (partial(save, name="BLOOM"), {}, "AttentionInterface"),  # which only the loaded model shows
        (save_encoder, {}, "generates no text"),
    ],
)
def test_a_model_without_pages_is_refused(tmp_path, make, settings, reason):
    make(tmp_path)
    with pytest.raises(StartupError, match=f"--kv-dtype needs the paged runner.*{reason}"):
        start_service(tmp_path, kv_dtype="int8", **settings)


def test_a_model_that_8_bits_would_spoil_is_refused(tmp_path, monkeypatch):
    save(tmp_path, "Llama")
    monkeypatch.setattr(int8_cache, "LEAST", 1e4)  # as if every vector had one huge number
    with pytest.raises(StartupError, match=r"logits are off by .* Leave out --kv-dtype"):
        start_service(tmp_path, **INT8)
