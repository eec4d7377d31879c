"""How long a context a model gets on GPUs, and what is advised when it is cut."""

import pytest
import torch
from transformers import AutoConfig

from tests.support.devices import GIB, LLAMA, LLAMAS, describe_machine
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.capacity import size_cache
from workers.plan import plan


@pytest.mark.parametrize(
    ("sizes", "settings", "expected"),
    [
        ([24, 24], {}, ["cuda:0+cuda:1"]),
        ([24, 24, 24, 24], {}, ["cuda:0+cuda:1", "cuda:2+cuda:3"]),
        ([24, 24], {"max_context": 16384}, ["cuda:0", "cuda:1"]),
        ([40, 40], {}, ["cuda:0", "cuda:1"]),
        ([80, 24], {}, ["cuda:0", "cuda:1"]),
        ([80, 24, 24], {}, ["cuda:0", "cuda:1+cuda:2"]),
    ],
)
def test_auto_joins_gpus_rather_than_cut_a_context_short(tmp_path, monkeypatch, sizes, settings, expected):
    qwen3 = {
        "vocab_size": 151936,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "max_position_embeddings": 40960,
    }
    AutoConfig.for_model("qwen3", **LLAMA | LLAMAS["8b"] | qwen3).save_pretrained(tmp_path)
    with (tmp_path / "model.safetensors").open("wb") as weights:
        weights.truncate(16 * 10**9)  # planning reads only its size
    describe_machine(monkeypatch, *sizes)
    assert [launch.label for launch in plan([ModelSettings(model=str(tmp_path), **settings)])] == expected


@pytest.mark.parametrize(
    ("device", "room", "settings", "helps"),
    [
        ("cuda:0", 3, {}, False),
        ("cuda:0", 3, {"kv_memory": "3GiB"}, False),
        ("cuda:0", 3, {"kv_memory": "1GiB"}, True),
        ("cpu", 3, {}, False),
        ("cpu", 4.5, {}, True),
    ],
)
def test_kv_memory_is_advised_only_where_it_helps(device, room, settings, helps):
    sizes = {torch.device(device): int(room * GIB)}, {torch.device(device): 2**17}
    (warning,) = size_cache(ModelSettings(**settings), 40960, *sizes, None).warnings
    with pytest.raises(StartupError) as refusal:
        size_cache(ModelSettings(**settings, max_context=40960), 40960, *sizes, None)
    for message in (warning, str(refusal.value)):
        assert ("--kv-memory" in message) == helps
        assert ("join GPUs" in message) == (device != "cpu" and not helps)
