"""Gemma 4, whose heads differ by layer, and whose last layers read earlier ones' keys and values."""

import pytest

from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from workers.common.settings import ModelSettings
from workers.plan import plan
from workers.plan.estimate import estimate

PROMPT = random_prompt(50)
TOKEN_BYTES = 2 * (2 * 16 + 1 * 32) * 4  # a key and a value for the heads of two of the four layers, in float32


@pytest.fixture(scope="module")
def gemma(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    return folder, save(folder, "Gemma 4")


def test_shared_keys_are_stored_once_as_doctor_expects(gemma):
    service = start_service(gemma[0], kv_memory=2**20)
    assert service.handshake.deployment.kv_tokens == 2**20 // TOKEN_BYTES
    pools = {pool.data_ptr(): pool[:, :, 1:].nbytes for pool in service.engine.runner.paged.caches}
    assert sum(pools.values()) == 2**20
    (launch,) = plan([ModelSettings(model=str(gemma[0]), devices="cpu", dtype="float32")], alone=True)
    assert estimate(launch).placement.uses["cpu"].token_bytes == TOKEN_BYTES


@pytest.mark.parametrize("settings", [{}, {"devices": "cpu+cpu"}, {"runner": "per-sequence"}], ids=str)
def test_a_second_turn_matches_generate(gemma, settings):
    folder, model = gemma
    engine = start_service(folder, step_tokens=20, **settings).engine
    (first,) = run(engine, request(PROMPT, 8))
    longer = PROMPT + first["ids"] + PROMPT[:5]
    (second,) = run(engine, request(longer, 8))
    assert [first["ids"], second["ids"]] == [greedy(model, PROMPT, 8), greedy(model, longer, 8)]
    assert second["cached_tokens"] == (0 if "runner" in settings else 48)
