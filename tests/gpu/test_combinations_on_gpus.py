"""Features together, in CUDA graphs: formats, hybrids, experts, images, adapters, 8-bit KV, drafts, grammars, disk."""

import pytest

from tests.gpu.machine import DEVICE, assert_tuned, require_cuda, sized
from tests.support.combinations import Combination
from tests.support.engines import start_service
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["images", "gptq experts", "hybrid experts images"])
def test_on_one_card(tmp_path, name):
    require_cuda()
    combination, outcomes = Combination(name, tmp_path), [None]
    for _ in range(2):
        outcomes.append(
            combination.work(outcomes[-1])(start_service(combination.path, devices=DEVICE, **combination.settings))
        )
    combination.check(*outcomes[1:])
    assert_tuned(outcomes[1].deployment, fused="hybrid" not in name)


@pytest.mark.two_gpus
def test_split_by_tensor(tmp_path):
    combination = Combination("gptq experts", tmp_path, split=True)
    options = {"devices": sized("cuda:0+cuda:1", "cpu+cpu"), "method": "spawn"} | combination.settings
    first = on_ranks(combination.work(), combination.path, **options)
    combination.check(first, on_ranks(combination.work(first), combination.path, **options))
    assert_tuned(first.deployment)
