"""What is downloaded, from a hub that is a folder."""

import json
import shutil
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import ModelInfo, constants, errors

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.checkpoint import hub, hub_commit
from workers.checkpoint.hub_commit import Commit
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.plan import plan

COMMITS = {None: "a" * 40, "old": "b" * 40}


@pytest.fixture(autouse=True)
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))


@pytest.fixture
def models(monkeypatch, tmp_path):
    def info(name, revision):
        files = [{"rfilename": path.name} for path in (tmp_path / COMMITS[revision]).iterdir()]
        return ModelInfo(id=name, sha=COMMITS[revision], siblings=files)

    def download(name, file, revision):
        (snapshot := tmp_path / "models--owner--tiny/snapshots" / revision).mkdir(parents=True, exist_ok=True)
        shutil.copy(tmp_path / revision / file, snapshot)

    monkeypatch.setattr(hub_commit, "HfApi", lambda: SimpleNamespace(model_info=info))
    monkeypatch.setattr(hub_commit, "hf_hub_download", download)
    return {name: save_tiny(tmp_path / commit, seed=seed) for seed, (name, commit) in enumerate(COMMITS.items())}


def test_a_revision_chooses_the_weights_and_the_fingerprint(models):
    services = {revision: start_service("owner/tiny", revision=revision) for revision in models}
    for revision, service in services.items():
        (event,) = run(service.engine, request(random_prompt(9), 8))
        assert event["ids"] == greedy(models[revision], random_prompt(9), 8)
    assert services[None].handshake.fingerprint != services["old"].handshake.fingerprint


def test_a_second_copy_of_the_weights_does_not_count_towards_their_size(tmp_path):
    """Mistral's folders have their own format beside transformers' shards."""
    shards = {"a": "model-1.safetensors", "b": "model-2.safetensors", "c": "model-2.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    for name, size in {"model-1": 300, "model-2": 400, "consolidated": 700}.items():
        (tmp_path / f"{name}.safetensors").write_bytes(bytes(size))
    assert hub.Snapshot(tmp_path, None).weight_bytes == 700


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
def test_all_that_a_model_needs_is_downloaded_and_no_more(monkeypatch, needed, others):
    commit, asked = Commit("owner/model", "main", COMMITS[None], needed + others), []
    monkeypatch.setattr(Commit, "resolve", lambda *_: commit)
    monkeypatch.setattr(hub_commit, "hf_hub_download", lambda name, file, revision: asked.append(file))
    assert hub.fetch("owner/model").folder == commit.folder and sorted(asked) == sorted(needed)


def test_a_look_at_a_newer_commit_leaves_the_whole_copy_to_stand_in(models, failing_hub, monkeypatch):
    whole = hub.fetch("owner/tiny")
    monkeypatch.setitem(COMMITS, None, COMMITS["old"])
    assert hub.fetch("owner/tiny", weights=False).revision != whole.revision
    failing_hub(503)
    assert hub.fetch("owner/tiny") == whole


@pytest.fixture
def failing_hub(monkeypatch):
    """Makes the hub answer with a status. The cache is the real library's, in an empty folder."""

    def fail_with(status):
        def refuse(name, revision):
            response = httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1"))
            raise errors.HfHubHTTPError(f"status {status}", response=response)

        monkeypatch.setattr(hub_commit, "HfApi", lambda: SimpleNamespace(model_info=refuse))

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
