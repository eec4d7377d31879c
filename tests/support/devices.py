"""Described GPUs and models, for testing plans on a machine that has neither."""

from transformers import AutoConfig

from workers.common.settings import ModelSettings
from workers.devices import drivers, inventory
from workers.devices.inventory import Device
from workers.model.loading import load
from workers.plan import plan

GIB = 2**30
LLAMA = {"vocab_size": 128256, "num_key_value_heads": 8, "max_position_embeddings": 8192, "dtype": "bfloat16"}
LLAMAS = {
    "1b": {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8b": {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "70b": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64},
}


def save_config(folder, size):
    """Llama 3's config, with no weights."""
    AutoConfig.for_model("llama", **LLAMA | LLAMAS[size]).save_pretrained(folder)
    return str(folder)


def describe_machine(monkeypatch, *sizes, backend="cuda", ram=64, cards=(), **facts):
    """GPUs of these sizes in GiB. `facts` are about the last."""
    kind = "cuda" if backend == "rocm" else backend
    devices = {"cpu": Device("cpu", ram * GIB, ram * GIB, bfloat16=False)}
    for index, size in enumerate(sizes):
        name = "mps" if kind == "mps" else f"{kind}:{index}"
        devices[name] = Device(name, size * GIB, size * GIB, **(facts if index == len(sizes) - 1 else {}))
    monkeypatch.setattr(inventory, "gpu_names", lambda: list(devices)[1:])
    monkeypatch.setattr(inventory, "describe", devices.__getitem__)
    monkeypatch.setattr(inventory, "backend", lambda: backend)
    monkeypatch.setattr(drivers, "find_cards", lambda: list(cards))


def load_model(folder, **settings):
    defaults = {"devices": "cpu", "dtype": "float32"}
    (launch,) = plan([ModelSettings(model=str(folder), **defaults | settings)], alone=True)
    return load(launch)
