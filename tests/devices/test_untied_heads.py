"""transformers builds T5's kin with a tied head, whatever their checkpoints hold."""

import json

import pytest
import torch
from safetensors.torch import load_file

from tests.support.architectures import save
from tests.support.devices import load_model
from workers.devices.shape import weight_bytes
from workers.model.loading.skeleton import Skeleton
from workers.protocol.settings import ModelSettings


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
