"""What a model's identity covers, and what it leaves out."""

import hashlib
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support.models import save_tiny
from tests.support.tokenizers import SMOL
from workers.checkpoint.fingerprint import begin_hashing, files_unchanged, identify
from workers.checkpoint.hub import fetch
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.protocol.launch import Launch


def launch(folder, **settings):
    return Launch(settings=ModelSettings(model="tiny", **settings), folder=folder, label="cpu")


def identity(folder, **settings):
    return identify(launch(folder, **settings)).current


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields, sort_keys=True))


@pytest.fixture(params=["whole", "shards", "pickle"])
def folder(request, tmp_path):
    model = save_tiny(folder := tmp_path / "model")
    if request.param != "whole":
        (folder / "model.safetensors").unlink()
    if request.param == "shards":
        model.save_pretrained(folder, max_shard_size="100KB")
    if request.param == "pickle":
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def test_stray_files_and_a_configs_provenance_change_nothing(folder, tmp_path):
    shutil.copytree(folder, copy := tmp_path / "copy")
    for name in ("README.md", "train.py", "training_args.bin", "eval.json", "model-old.safetensors", "LICENSE.txt"):
        (copy / name).write_text("stray")
    edit_json(copy / "config.json", transformers_version="1.0", _name_or_path="/elsewhere")
    assert identity(copy, trust_remote_code=True) == identity(folder)


def test_every_file_of_weights_and_both_configs_count(folder):
    seen = [identity(folder)]
    for path in [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
        path.write_bytes(path.read_bytes() + b" ")
        seen.append(identity(folder))
    for name, fields in (("config.json", {"rms_norm_eps": 0.1}), ("generation_config.json", {"top_k": 3})):
        edit_json(folder / name, **fields)
        seen.append(identity(folder))
    assert len(set(seen)) == len(seen) >= 4


@pytest.mark.parametrize("name", ["preprocessor_config.json", "processor_config.json"])
def test_how_images_become_tokens_counts(tmp_path, name):
    seen = set()
    for edge in (512, 1024):
        (tmp_path / name).write_text(json.dumps({"size": {"longest_edge": edge}}))
        seen |= {identity(tmp_path), identity(tmp_path, max_image_tokens=9)}
    assert len(seen) == 4


def test_one_number_counts_where_earlier_releases_did_not_look(tmp_path):
    save_tiny(tmp_path, vocab_size=40_000)
    path, before = tmp_path / "model.safetensors", identify(launch(tmp_path))
    weights = {name: each.clone() for name, each in load_file(path).items()}
    weights["lm_head.weight"][20, 0] += 1  # between the first two samples
    save_file(weights, path, {"format": "pt"})
    after = identify(launch(tmp_path))
    assert after.legacy == before.legacy and after.current != before.current


def test_a_models_own_code_counts_with_what_it_imports(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"auto_map": {"AutoModel": "modeling.Toy", "B": "a/b--c.D"}}))
    (tmp_path / "modeling.py").write_text("from .layers import Layer")
    seen = set()
    for text in ("Layer = 1", "Layer = 2"):
        (tmp_path / "layers.py").write_text(text)
        seen.add(identity(tmp_path, trust_remote_code=True))
    assert len(seen) == 2


@pytest.mark.slow
def test_the_hubs_name_for_a_file_is_its_hash():
    folder = fetch(SMOL).folder
    (digest,) = begin_hashing(launch(folder))
    assert digest.done()
    with (folder / "model.safetensors").open("rb") as file:
        assert digest.result() == hashlib.file_digest(file, "sha256").hexdigest()


def test_weights_that_change_while_they_load_are_refused(tmp_path):
    save_tiny(tmp_path)
    with files_unchanged(launch(tmp_path)):
        (tmp_path / "README.md").write_text("stray")
    with pytest.raises(StartupError, match="changed while tiny was loading"), files_unchanged(launch(tmp_path)):
        save_tiny(tmp_path, seed=1)
