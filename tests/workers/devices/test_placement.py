"""Placement on described inventories of 1 to 8 GPUs, with Llama 3's real shapes."""

from itertools import combinations, pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import BertConfig

from tests.support.devices import GIB, describe_machine, save_config
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices.budget import Claim, share
from workers.devices.dtypes import auto_dtypes
from workers.devices.inventory import Device
from workers.devices.placement import ModelPart, ModelShape, place
from workers.model.loading import load, prepare
from workers.plan import plan


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return {size: save_config(tmp_path_factory.mktemp(size), size) for size in ("1b", "8b", "70b")}


def launches(folder, **settings):
    return plan([ModelSettings(model=folder, **settings)], alone=True)


def placed(folder, **settings):
    (launch,) = launches(folder, **settings)
    return prepare(launch)[2]


def layers_on(placement, place):
    return sum(".layers." in name and each == place for name, each in placement.places.items())


@pytest.mark.parametrize(
    ("size", "gpus", "expected"),
    [
        ("8b", [24], "0"),
        ("8b", [24, 24], "0,1"),
        ("8b", [12, 12], "0+1"),
        ("8b", [12, 12, 12], "0+1+2"),
        ("8b", [12, 12, 12, 12], "0+1,2+3"),
        ("8b", [12, 80, 12], "1,0+2"),
        ("8b", [8, 24], "1+0"),
        ("8b", [8, 8, 8, 8, 24], "4,0+1+2+3"),
        ("70b", [80] * 6, "0+1,2+3,4+5"),
        ("70b", [24] * 7, "0+1+2+3+4+5+6"),
        ("70b", [48] * 8, "0+1+2+3,4+5+6+7"),
        ("1b", [16] * 8, "0,1,2,3,4,5,6,7"),
    ],
)
def test_auto_groups_gpus_that_are_too_small_and_leaves_none_idle(monkeypatch, llama, size, gpus, expected):
    describe_machine(monkeypatch, *gpus)
    assert ",".join(launch.label for launch in launches(llama[size])).replace("cuda:", "") == expected


def test_sizes_are_the_published_ones_and_kv_fills_what_is_left(monkeypatch, llama):
    describe_machine(monkeypatch, 24)
    placement = placed(llama["8b"], max_memory="20GiB")
    use = placement.uses["cuda:0"]
    assert use.weights == pytest.approx(8_030_261_248 * 2, abs=1024)
    assert use.token_bytes == 128 * 1024
    assert use.working > GIB
    assert 0 <= 20 * GIB - use.weights - use.working - placement.tokens * use.token_bytes < use.token_bytes


def test_unlike_gpus_and_limits_get_unlike_numbers_of_layers(monkeypatch, llama):
    describe_machine(monkeypatch, 24, 12)
    free = placed(llama["8b"], devices="cuda:0+cuda:1")
    assert layers_on(free, "cuda:0") > 2 * layers_on(free, "cuda:1") > 0
    limited = placed(llama["8b"], devices="cuda:0+cuda:1", max_memory="cuda:0=50%,cuda:1=11GiB")
    assert [use.budget for use in limited.uses.values()] == [12 * GIB, 11 * GIB]
    assert layers_on(limited, "cuda:0") < layers_on(free, "cuda:0")
    assert limited.tokens > 0
    ends = [limited.places[name] for name in ("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head")]
    assert ends == ["cuda:0", "cuda:0", "cuda:1", "cuda:1"]


def test_a_tied_head_is_counted_once_on_one_gpu_and_copied_on_two(monkeypatch, llama):
    describe_machine(monkeypatch, 8, 8)
    one, two = (placed(llama["1b"], devices=devices).uses.values() for devices in ("cuda:0", "cuda:0+cuda:1"))
    assert sum(use.weights for use in one) == pytest.approx(1_235_814_400 * 2, abs=1024)
    assert sum(use.weights for use in two) - sum(use.weights for use in one) == 128256 * 2048 * 2


def test_what_does_not_fit_is_refused_unless_offload_is_asked_for(monkeypatch, llama):
    describe_machine(monkeypatch, 12)
    with pytest.raises(StartupError, match=r"Not enough memory on cuda:0.* 15.0 GiB there for weights.*--quantize"):
        load(*launches(llama["8b"]))
    assert placed(llama["8b"], quantize="int4").tokens > 8192
    spilled = placed(llama["8b"], device_map="auto")
    assert 0 < layers_on(spilled, "cpu") == len(spilled.offloaded) < 32
    assert spilled.tokens >= 8192
    one_fewer = dict.fromkeys(spilled.offloaded[1:], "cpu")
    assert placed(llama["8b"], device_map=one_fewer).tokens < 8192

    describe_machine(monkeypatch, 12, ram=4)
    on_disk = placed(llama["8b"], device_map="auto")
    assert layers_on(on_disk, "disk") > 0
    assert on_disk.tokens >= 8192


def test_a_cpu_without_room_for_float32_gets_bfloat16(monkeypatch, llama):
    for ram, dtype in ((64, "float32"), (24, "bfloat16")):
        describe_machine(monkeypatch, ram=ram)
        assert prepare(*launches(llama["8b"], eager=True))[1] == dtype  # the native kernels always take bfloat16


@given(
    st.lists(st.integers(1, 50), min_size=8, max_size=10),
    st.lists(st.integers(20, 400), min_size=1, max_size=8),
)
def test_no_other_split_holds_more_tokens(sizes, budgets):
    parts = [ModelPart(f"layers.{index}", size, layer=True, token_bytes=2) for index, size in enumerate(sizes)]
    devices = {f"cuda:{index}": budget for index, budget in enumerate(budgets)}
    placement = place(ModelShape(tuple(parts), working=5), list(devices), devices)

    def tokens(cuts):
        runs = zip(pairwise([0, *cuts, len(sizes)]), budgets, strict=True)
        return min((budget - 5 - sum(sizes[start:stop])) // (2 * (stop - start)) for (start, stop), budget in runs)

    assert placement.tokens == max(-1, *map(tokens, combinations(range(1, len(sizes)), len(budgets) - 1)))
    assert list(placement.places.values()) == sorted(placement.places.values())
    assert set(placement.places.values()) == set(devices)


def test_models_on_one_gpu_share_it(monkeypatch, llama):
    describe_machine(monkeypatch, 40)
    models = [ModelSettings(model=llama["8b"]), ModelSettings(model=llama["1b"], devices="cuda:0,cuda:0")]
    placements = [prepare(launch)[2] for launch in plan(models, alone=True)]
    assert sum(placement.uses["cuda:0"].budget for placement in placements) <= 36 * GIB
    assert all(placement.tokens > 8192 for placement in placements)


@pytest.mark.parametrize(("gpu", "device_map"), [(21, None), (12, "auto")])
def test_a_model_that_can_shrink_leaves_room_for_an_encoder(monkeypatch, llama, tmp_path, gpu, device_map):
    describe_machine(monkeypatch, gpu)
    BertConfig(architectures=["BertModel"]).save_pretrained(tmp_path)
    models = [ModelSettings(model=llama["8b"], device_map=device_map), ModelSettings(model=str(tmp_path))]
    chat, encoder = [prepare(launch)[2] for launch in plan(models, alone=True)]
    assert chat.tokens > 0 and encoder.tokens > 0


def test_what_one_worker_cannot_use_goes_to_the_others():
    assert share(100, [Claim(40), Claim(10), Claim(10, most=12)]) == [59, 29, 12]
    assert share(30, [Claim(40), Claim(20)]) == [20, 10]
    assert share(65, [Claim(40, wish=30), Claim(20)]) == [45, 20]


@pytest.mark.parametrize(
    ("name", "native", "saved", "model_type", "expected"),
    [
        ("cuda:0", True, "bfloat16", "llama", "bfloat16"),
        ("cuda:0", True, "float32", "gpt2", "bfloat16"),
        ("xpu:0", True, "float16", "opt", "float16"),
        ("cuda:0", False, "bfloat16", "llama", "float16"),
        ("cuda:0", False, "bfloat16", "gemma3_text", "float32"),
        ("cuda:0", False, "float32", "t5", "float32"),
        ("cpu", False, "bfloat16", "llama", "float32"),
        ("cpu", True, "bfloat16", "llama", "bfloat16"),
        ("cpu", True, "float32", "bert", "float32"),
    ],
)
def test_auto_dtype(name, native, saved, model_type, expected):
    assert auto_dtypes([Device(name, GIB, GIB, native)], saved, model_type, quantized=False)[0] == expected
