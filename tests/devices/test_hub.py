"""What is downloaded, from a hub that is a folder."""

import fnmatch
import json
import shutil
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils import filter_repo_objects

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers import hub
from workers.plan import plan
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings

COMMITS = {None: "a" * 40, "old": "b" * 40}


@pytest.fixture
def models(monkeypatch, tmp_path):
    def files(name, revision):
        return [path.name for path in (tmp_path / COMMITS[revision]).iterdir()]

    def download(name, revision, allow_patterns, ignore_patterns):
        snapshot = tmp_path / "snapshots" / COMMITS[revision]
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for file in fnmatch.filter(files(name, revision), pattern):
                shutil.copy(tmp_path / COMMITS[revision] / file, snapshot)
        return snapshot

    monkeypatch.setattr(hub, "HfApi", lambda: SimpleNamespace(list_repo_files=files))
    monkeypatch.setattr(hub, "snapshot_download", download)
    return {name: save_tiny(tmp_path / commit, seed=seed) for seed, (name, commit) in enumerate(COMMITS.items())}


def test_a_revision_chooses_the_weights_and_the_fingerprint(models):
    services = {revision: start_service("owner/tiny", revision=revision) for revision in models}
    for revision, service in services.items():
        (event,) = run(service.engine, request(random_prompt(9), 8))
        assert event["ids"] == greedy(models[revision], random_prompt(9), 8)
    assert services[None].handshake.fingerprint != services["old"].handshake.fingerprint


def test_the_doctors_plan_downloads_only_the_config(models):
    (launch,) = plan([ModelSettings(model="owner/tiny", revision="old", devices="cpu")], weights=False)
    assert [path.name for path in launch.folder.iterdir()] == ["config.json"]
    assert launch.settings.revision == COMMITS["old"]


@pytest.mark.parametrize(
    ("needed", "others"),
    [
        (["model.safetensors", "source.spm", "target.spm"], ["pytorch_model.bin", "tf_model.h5"]),  # Marian
        (["pytorch_model.bin", "bpe.codes", "prophetnet.tokenizer"], ["consolidated.safetensors"]),
        (["pytorch_model.bin", "2_Dense/model.safetensors", "3_LayerNorm/pytorch_model.bin"], []),
        (["adapter_model.safetensors"], ["adapter_model.bin"]),
        (["adapter_model.bin"], ["training_args.bin"]),
    ],
)
def test_all_that_a_model_needs_is_downloaded_and_no_more(monkeypatch, tmp_path, needed, others):
    def download(name, revision, **patterns):
        assert list(filter_repo_objects(needed + others, **patterns)) == needed
        return tmp_path

    monkeypatch.setattr(hub, "HfApi", lambda: SimpleNamespace(list_repo_files=lambda *_, **__: needed + others))
    monkeypatch.setattr(hub, "snapshot_download", download)
    assert hub.fetch("owner/model").folder == tmp_path


@pytest.fixture
def failing_hub(monkeypatch, tmp_path):
    """Makes the hub answer with a status. The cache is the real library's, in an empty folder."""

    def fail_with(status):
        def refuse(name, revision):
            response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1"))
            raise errors.HfHubHTTPError(f"status {status}", response=response)

        monkeypatch.setattr(hub, "HfApi", lambda: SimpleNamespace(list_repo_files=refuse))

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    return fail_with


@pytest.mark.parametrize(("status", "said"), [(401, "spelling"), (404, "spelling"), (429, "again"), (503, "again")])
def test_a_hub_that_is_down_is_not_taken_for_a_wrong_name(failing_hub, status, said):
    failing_hub(status)
    with pytest.raises(StartupError, match=f"{status}.*{said}"):
        hub.fetch("owner/model")


@pytest.mark.parametrize(
    ("index", "files"),
    [
        ("model.safetensors.index.json", ["model-1-of-2.safetensors", "model-2-of-2.safetensors"]),
        ("model.safetensors.index.json", ["pytorch_model-1.safetensors", "pytorch_model-2.safetensors"]),
        ("pytorch_model.bin.index.json", ["pytorch_model-1-of-2.bin", "pytorch_model-2-of-2.bin"]),
        (None, ["model.safetensors"]),
        (None, ["model.safetensors", "2_Dense/config.json", "2_Dense/pytorch_model.bin"]),
    ],
)
@pytest.mark.parametrize("has_listing", [False, True])
def test_the_cache_stands_in_for_the_hub_only_with_all_weights(failing_hub, tmp_path, index, files, has_listing):
    failing_hub(503)
    *arrived, last = names = ["config.json", *files]
    cache, commit = tmp_path / "models--owner--model", COMMITS[None]
    snapshot = cache / "snapshots" / commit
    for name in arrived:
        (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
        (snapshot / name).touch()
    if index:
        (snapshot / index).write_text(json.dumps({"weight_map": {f"layer of {name}": name for name in files}}))
    if has_listing:
        listed = {name: {"size": 0, "blob_id": commit} for name in [*names, "model.fp16.safetensors"]}
        (cache / "trees").mkdir()
        (cache / "trees" / f"{commit}.json").write_text(json.dumps({"format_version": 1, "files": listed}))
    with pytest.raises(StartupError, match="Could not download"):
        hub.fetch("owner/model", commit)
    (snapshot / last).touch()
    assert hub.fetch("owner/model", commit).folder == snapshot


@pytest.mark.parametrize(("name", "advice"), [("baton.toml", "--config"), ("model.safetensors", "model's folder")])
def test_a_file_is_not_looked_for_on_the_hub(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(StartupError, match=f"is a file.*{advice}"):
        hub.fetch(str(tmp_path / name))
