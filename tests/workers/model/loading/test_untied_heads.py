"""transformers builds T5's kin with a tied head, whatever their checkpoints hold."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import save
from tests.support.devices import describe_machine, load_model
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices.placement import weight_bytes
from workers.model import loading
from workers.model.loading.skeleton import Skeleton
from workers.plan import plan


@pytest.mark.parametrize("stated", [{}, {"tie_word_embeddings": False}, {"scale_decoder_outputs": False}])
def test_the_planned_weights_are_the_checkpoints(tmp_path, stated):
    model = save(tmp_path, "T5", tie_word_embeddings=True)
    if stated:
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
        model.save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | stated))
    planned = Skeleton(ModelSettings(), tmp_path).shape("float32", "cpu").parts
    assert weight_bytes(planned) == sum(each.nbytes for each in load_file(tmp_path / "model.safetensors").values())
    assert load_model(tmp_path, device_map="lm_head=disk").deployment.device_map == {"": "cpu"}


@pytest.mark.parametrize("architecture", ["T5", "Llama"])
def test_a_head_is_read_onto_the_gpu_of_the_embeddings_that_it_is_compared_with(tmp_path, monkeypatch, architecture):
    save(tmp_path, architecture, tie_word_embeddings=True)
    if architecture == "T5":
        config = tmp_path / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | {"tie_word_embeddings": False}))
    describe_machine(monkeypatch, 24, 24)
    monkeypatch.setattr(torch.accelerator, "set_device_index", lambda index: None)
    (launch,) = plan([ModelSettings(model=str(tmp_path), devices="cuda:0+cuda:1")], alone=True)
    skeleton, _, placement = loading.prepare(launch)

    def read(folder, device_map, **options):
        asked.update(device_map)
        raise OSError("there is no GPU")

    asked = {}
    monkeypatch.setattr(skeleton.auto_class, "from_pretrained", read)
    with pytest.raises(StartupError, match="there is no GPU"):
        loading.load(launch)
    embeddings = "shared" if architecture == "T5" else "model.embed_tokens"
    assert (placement.places[embeddings], placement.places["lm_head"]) == ("cuda:0", "cuda:1")
    assert asked["lm_head"] == asked[embeddings] == "cuda:0"
    layers = {name: place for name, place in placement.places.items() if name[-1].isdigit()}
    assert layers.items() <= asked.items() and set(layers.values()) == {"cuda:0", "cuda:1"}
