"""The cache that a config promises, against transformers' own and against what the model really does."""

import pytest
import torch
from transformers import DynamicCache

from tests.support.architectures import ARCHITECTURES, PAGED, save
from workers.model.runners.survey import survey
from workers.model.traits import stated_caches


@pytest.mark.parametrize("name", [name for name, each in ARCHITECTURES.items() if each.runner == PAGED])
def test_a_paged_models_layers_are_as_its_config_states(tmp_path, name):
    ungrouped = name in ("OPT", "GPT-2", "GPT-NeoX")  # their real configs have no such key
    model = save(tmp_path, name, **{"num_key_value_heads": None} if ungrouped else {})
    stated, seen = stated_caches(model.config), survey(model, torch.device("cpu"))
    with_kv = [[layer for layer in each if not layer.has_state] for each in (stated, seen)]
    assert [(layer.token_bytes, layer.source) for layer in with_kv[0]] == [
        (layer.token_bytes, layer.source) for layer in with_kv[1]
    ]
    theirs = DynamicCache(config=model.config).layers
    own = [layer.window if layer.source is None else None for layer in stated]
    assert own == [getattr(layer, "sliding_window", None) for layer in theirs]


@pytest.mark.parametrize(("name", "kinds"), [("DeepSeek-V3", {"latent"}), ("Jamba", {"kv", "recurrent"})])
def test_other_kinds_of_layer_are_told_apart(tmp_path, name, kinds):
    assert {layer.kind for layer in stated_caches(save(tmp_path, name).config)} == kinds
