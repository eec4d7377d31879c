"""A hub on loopback that stops answering, met by the real huggingface_hub in real processes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import save_tiny
from tests.support.servers import Server, environment

pytestmark = pytest.mark.slow

NEW = "b" * 40
FETCH = """
import json, sys
from workers.checkpoint import hub, hub_timeout
from workers.common.settings import ModelSettings

hub_timeout.TIMEOUT = 3
models = [ModelSettings(model=name, trust_remote_code=True) for name in sys.argv[1:]]
print(json.dumps([[str(hub.fetch_all(each).model.folder) for each in models], hub.environment()]))
"""


def fetch(hub, *names, code=FETCH, **env):
    command = [sys.executable, "-c", code, *map(str, names)]
    done = subprocess.run(command, env=environment(hub.env | env), capture_output=True, text=True, timeout=200)
    if done.returncode == 0:
        folders, done.environment = json.loads(done.stdout)
        done.weights = [(Path(folder) / "model.safetensors").read_bytes() for folder in folders]
    return done


@pytest.mark.parametrize("fault", ["silent", "endless", "busy"])
def test_all_cached_models_together_wait_for_one_request(hub, fault):
    names = ["owner/one", "owner/two", "owner/three"]
    assert fetch(hub, *names).environment == {}
    hub.faults, hub.requests = {"all": fault}, []
    done = fetch(hub, *names)
    assert (done.weights, done.environment) == ([b"old"] * 3, {"HF_HUB_OFFLINE": "1"})
    assert done.stderr.count("Using the cached copy") == 3
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    "faults", [{"info": "silent"}, {"model.safetensors": "silent"}, {"model.safetensors": "stalls"}]
)
def test_an_update_that_stops_leaves_the_cached_copy_in_use(hub, faults):
    fetch(hub, "owner/model")
    hub.commit, hub.files["model.safetensors"], hub.faults = NEW, b"new", dict(faults)
    done = fetch(hub, "owner/model")
    assert done.weights == [b"old"] and "Using the cached copy" in done.stderr
    assert hub.requests.count(f"/owner/model/resolve/{NEW}/model.safetensors") <= 2  # HEAD and GET, with no retry
    assert fetch(hub, "owner/model", HF_HUB_OFFLINE="1").weights == [b"old"]
    hub.faults = {}
    assert fetch(hub, "owner/model").weights == [b"new"]


@pytest.mark.parametrize("silent", ["all", "info"])
def test_a_model_that_is_not_cached_fails_with_the_cause(hub, silent):
    hub.faults = {silent: "silent"}
    said = fetch(hub, "owner/model", HF_HUB_DOWNLOAD_TIMEOUT="5").stderr
    assert "Could not download owner/model (127.0.0.1: no answer in 5 s). Check the network" in said


@pytest.mark.parametrize("is_update", [False, True])
def test_a_download_that_outlasts_every_limit_is_not_cut_while_it_moves(hub, is_update):
    if is_update:
        fetch(hub, "owner/model")
    hub.commit, hub.files["model.safetensors"], hub.faults = NEW, b"new" * 20, {"model.safetensors": "slow"}
    assert fetch(hub, "owner/model", HF_HUB_DOWNLOAD_TIMEOUT="3").weights == [b"new" * 20]


def test_a_folders_code_from_another_repository_comes_from_the_cache(hub, tmp_path):
    hub.files["settings.py"] = b"import transformers\nclass Config(transformers.PretrainedConfig): model_type = 'own'"
    (folder := tmp_path / "model").mkdir()
    (folder / "model.safetensors").write_bytes(b"local")
    (folder / "config.json").write_text(json.dumps({"auto_map": {"AutoConfig": "owner/code--settings.Config"}}))
    code = f"{FETCH}import transformers\ntransformers.AutoConfig.from_pretrained(sys.argv[1], trust_remote_code=True)"
    fetch(hub, "owner/code")
    hub.faults, hub.requests = {"all": "silent"}, []
    done = fetch(hub, folder, code=code)
    assert done.returncode == 0, done.stderr
    assert (done.environment, len(hub.requests)) == ({"HF_HUB_OFFLINE": "1"}, 1)


def test_two_workers_and_their_tokenizer_start_after_one_unanswered_request(hub, tmp_path):
    save_tiny(tmp_path / "tiny")
    hub.files = {path.name: path.read_bytes() for path in (tmp_path / "tiny").iterdir()}
    fetch(hub, "owner/model", "owner/tokenizer")
    hub.faults, hub.requests = {"all": "silent"}, []
    with Server(
        "serve", "owner/model", "--tokenizer", "owner/tokenizer", "--devices", "cpu,cpu", env=hub.env
    ) as server:
        reply = server.post("/v1/completions", prompt=[5, 6], max_tokens=3, ignore_eos=True)
        assert "Using the cached copy of owner/model" in server.log
    assert (reply["usage"]["completion_tokens"], len(hub.requests)) == (3, 1)
