"""Kernels from the hub run only for a quantised checkpoint or a trusted model, and never in silence."""

import json
import socket
import subprocess
import sys

import pytest
from transformers.integrations import hub_kernels as theirs

from tests.support.devices import load_model
from tests.support.engines import start_service
from tests.support.models import save_tiny
from tests.support.samples import sample
from tests.support.servers import environment
from workers.checkpoint import remote_code
from workers.common.settings import ModelSettings
from workers.model.loading import hub_kernels
from workers.model.loading.skeleton import Skeleton


@pytest.fixture
def downloads(monkeypatch):
    names = []
    monkeypatch.setattr(hub_kernels, "_download", lambda name, **options: names.append(name))
    return names


def test_an_ordinary_model_gets_none(tmp_path, downloads):
    save_tiny(tmp_path)
    load_model(tmp_path)
    with pytest.raises(FileNotFoundError, match="only with --trust-remote-code"):
        theirs.get_kernel("kernels-community/rwkv", version=1)
    assert theirs.lazy_load_kernel("sonic-moe", {}) is None and downloads == []


def test_nor_does_a_quantised_checkpoint_that_baton_reads(tmp_path, downloads):
    load_model(sample("fp8", tmp_path))
    assert theirs.lazy_load_kernel("finegrained-fp8", {}) is None and downloads == []


def test_one_that_transformers_reads_keeps_its_own_with_a_warning(tmp_path, downloads):
    stated = {"quant_method": "fp8", "weight_block_size": [8, 8]}
    config = save_tiny(tmp_path).config.to_dict() | {"quantization_config": stated}
    (tmp_path / "config.json").write_text(json.dumps(config))
    skeleton = Skeleton(ModelSettings(model="tiny"), tmp_path)
    theirs.lazy_load_kernel("finegrained-fp8", {})
    assert downloads == ["kernels-community/finegrained-fp8"]
    assert skeleton.kernel_warnings == [f"tiny needs the kernel {downloads[0]}, which is code downloaded from the hub."]


def test_a_kernel_fetched_at_the_first_forward_pass_shows_in_the_status(tmp_path, downloads, monkeypatch):
    model = save_tiny(tmp_path)
    norm = type(model.model.norm)
    usual = norm.forward
    monkeypatch.setattr(norm, "forward", lambda *arguments: theirs.get_kernel("some/kernel") or usual(*arguments))
    (warning,) = start_service(tmp_path, trust_remote_code=True, eager=True).handshake.deployment.warnings
    assert "some/kernel" in warning


def test_a_kernels_error_is_not_taken_for_the_models_own_code(tmp_path):
    with pytest.raises(ValueError) as caught:
        raise ValueError("Kernel repository could not verify publisher trust status. Set trust_remote_code=True")
    assert remote_code.explain(caught.value, ModelSettings(), tmp_path) is None


@pytest.mark.slow
def test_a_silent_hub_is_not_waited_for_and_the_cache_is_tried(tmp_path):
    code = """
from transformers.integrations import hub_kernels as theirs
from workers.checkpoint import hub_timeout
from workers.model.loading import hub_kernels

hub_timeout.TIMEOUT = hub_timeout.USUAL_WAIT = 0.5
hub_kernels.gate("model", allowed=True)
theirs.get_kernel("kernels-community/finegrained-fp8", version=1)
"""
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        env = environment(hub | {"HF_HUB_OFFLINE": "0", "HF_HUB_CACHE": str(tmp_path), "no_proxy": "127.0.0.1"})
        done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True, timeout=300)
    assert "Looking for a cached copy" in done.stderr and "offline" in done.stderr.splitlines()[-1].lower()
