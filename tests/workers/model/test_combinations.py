"""Features together. `ALL_PAIRS=1` takes every kind of checkpoint, where the usual run takes a few."""

import os

import pytest

from tests.support.combinations import CHECKPOINTS, Combination
from tests.support.ranks import on_ranks
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model import startup
from workers.plan import plan

pytestmark = pytest.mark.slow

UNSPLITTABLE = {name: "recurrent layers" for name in CHECKPOINTS if "hybrid" in name or "mamba" in name}
UNSPLITTABLE |= {"act-order": "act-order", "latent experts": "mla_kv_a_proj"}
BY_LAYERS = ("hybrid experts images", "latent experts", "int8 experts", "gguf hybrid experts")


def kinds(*usual):
    return list(CHECKPOINTS) if os.environ.get("ALL_PAIRS") else usual


@pytest.mark.parametrize(
    ("name", "devices"),
    [(each, "cpu") for each in kinds("hybrid experts images", "latent experts", "gptq experts", "gguf hybrid experts")]
    + [(each, "cpu+cpu") for each in kinds("int8 experts") if each in BY_LAYERS],
)
def test_everything_at_once_is_right_and_goes_on_after_a_sleep(tmp_path, name, devices):
    combination = Combination(name, tmp_path)
    own = {"model": str(combination.path), "dtype": "float32", "devices": devices, "idle_timeout": 1}
    (launch,) = plan([ModelSettings(**own, **combination.settings)], alone=True)
    service = startup.start(launch)
    first = combination.work()(service)
    woken = startup.start(launch.model_copy(update={"checked": service.handshake.checked}))
    combination.check(first, second := combination.work(first)(woken))
    assert first.deployment["warnings"] == second.deployment["warnings"]
    assert [each for each in first.deployment["warnings"] if "such as model.visual.patch_embed" not in each] == []
    assert first.deployment["execution_reason"] == second.deployment["execution_reason"]


@pytest.mark.parametrize("name", [each for each in kinds("gptq experts") if each not in UNSPLITTABLE])
def test_split_by_tensor_it_is_right_and_goes_on_after_a_failover(tmp_path, name):
    combination = Combination(name, tmp_path, split=True)
    first = on_ranks(combination.work(), combination.path, **combination.settings)
    combination.check(first, on_ranks(combination.work(first), combination.path, **combination.settings))
    blind = ["Images will be refused, since it is split by tensor."] * ("images" in name)
    assert first.deployment["warnings"] == blind


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        *((each, UNSPLITTABLE[each]) for each in kinds("act-order", "gguf hybrid experts") if each in UNSPLITTABLE),
        ("dense", "--lora"),
    ],
)
def test_what_cannot_be_split_by_tensor_is_refused_with_the_reason(tmp_path, name, reason):
    combination = Combination(name, tmp_path, split=reason != "--lora")
    with pytest.raises((StartupError, ValueError), match=reason):
        on_ranks(combination.work(), combination.path, **combination.settings)
