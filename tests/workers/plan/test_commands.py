"""`baton doctor`, and what `baton serve` and `baton worker` show of a placement."""

import re

import pytest
import torch
from click.testing import CliRunner
from transformers import AutoConfig

from gateway.cli import main as cli
from tests.support.devices import describe_machine, load_model, save_config
from tests.support.engines import start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.servers import Server
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices.drivers import Card
from workers.server import main as worker
from workers.server.drain import Drain


@pytest.fixture
def doctor(monkeypatch):
    monkeypatch.setattr(cli, "configure_logging", lambda: None)  # it would bind the log to the runner's stream
    return lambda *args: CliRunner().invoke(cli.main, ["doctor", *map(str, args)], catch_exceptions=False)


def test_doctor_describes_this_machine(doctor):
    result = doctor()
    assert result.exit_code == 0
    assert re.search(r"torch: \d.* build\n.*driver.*cpu: .* free of .* cores", result.output, re.DOTALL)
    assert "fits" not in result.output


def test_doctor_spots_a_gpu_that_torch_cannot_use(doctor, monkeypatch):
    describe_machine(monkeypatch, backend="cpu", cards=[Card("cuda", "570.1")])
    output = doctor().output
    assert "NVIDIA driver: 570.1" in output
    assert "an NVIDIA GPU that torch can't use. This torch is a CPU build: install the CUDA one" in output


def test_doctor_says_from_the_config_alone_what_fits_and_where(doctor, monkeypatch, tmp_path):
    describe_machine(monkeypatch, 12, 12)
    model = save_config(tmp_path, "8b")
    result = doctor(model)
    assert result.exit_code == 0
    assert "fits on cuda:0+cuda:1, in bfloat16" in result.output
    assert re.search(r"cuda:1: .* GiB of weights: model.layers.\d+-31, model.norm, lm_head", result.output)
    assert re.search(r"room for [\d,]+ tokens", result.output)

    config = tmp_path / "baton.toml"
    config.write_text(f"[[models]]\nmodel = '{model}'\ndevices = 'cuda:1'\n")
    result = doctor("--config", config)
    assert result.exit_code == 1
    assert "does not fit on cuda:1" in result.output
    assert "OFFLOADED TO CPU" in doctor("--config", config, "--device-map", "auto").output


@pytest.mark.parametrize(
    ("model_type", "flags", "code", "said"),
    [
        ("llama", ["--max-context", 4096], 1, "allows at most 2048"),
        ("llama", ["--max-context", 2048, "--kv-memory", "512MiB"], 1, "holds 1024 tokens"),
        ("llama", ["--kv-memory", "512MiB"], 0, "limited to 1024 tokens"),
        ("mistral", ["--max-context", 131072], 0, "fits on"),  # it keeps only a window
        ("bert", ["--max-context", 513], 1, "allows at most 512"),
    ],
)
def test_doctor_judges_a_context_as_start_up_does(doctor, monkeypatch, tmp_path, model_type, flags, code, said):
    describe_machine(monkeypatch, 24)
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    result = doctor(tmp_path, *flags)
    assert (result.exit_code, said in result.output) == (code, True), result.output


@pytest.mark.parametrize("runner", ["paged", "per-sequence"])
def test_doctor_counts_the_cache_of_the_runner_that_will_start(doctor, tmp_path, runner):
    save_tiny(tmp_path)
    started = start_service(tmp_path, runner=runner, kv_memory="64KiB", eager=True).handshake
    result = doctor(tmp_path, "--devices", "cpu", "--dtype", "float32", "--runner", runner, "--kv-memory", "64KiB")
    assert f"limited to {started.max_context} tokens" in result.output


def test_a_lone_worker_hides_the_gpus_before_it_loads(monkeypatch, tmp_path):
    def start(launch, listener, app):
        listener.close()
        raise StartupError(f"{launch.label} sees {worker.os.environ['CUDA_VISIBLE_DEVICES']}")

    monkeypatch.setattr(worker, "start", start)
    monkeypatch.setattr(worker.os, "environ", dict(worker.os.environ))
    monkeypatch.setattr(Drain, "on_signals", lambda *_: None)  # they are pytest's
    with pytest.raises(StartupError, match="cpu sees -1"):
        worker.run_alone(ModelSettings(model=save_config(tmp_path, "1b"), devices="cpu"), "127.0.0.1", 0, None, 0)


@pytest.mark.parametrize("setting", [{"quantize": "int4"}, {"device_map": "model.layers=disk"}])
def test_a_model_that_reads_a_weight_directly_is_explained(tmp_path, setting):
    save_tiny(tmp_path)
    weight = load_model(tmp_path, **setting).model.model.layers[0].mlp.up_proj.weight
    with pytest.raises(RuntimeError) as failure:
        torch.ones(96) / weight.norm(dim=1)
    assert "weight directly" in worker._unreadable_weight(failure.value, ModelSettings(**setting))


def test_start_up_and_status_show_an_offload(tmp_path):
    model, prompt = save_tiny(tmp_path), random_prompt(12)
    with Server("serve", tmp_path, "--devices", "cpu", "--device-map", '{"model.layers.1": "disk"}') as server:
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=8, temperature=0, ignore_eos=True)
        (status,) = server.workers
        assert "WARNING: OFFLOADED TO DISK: model.layers.1." in server.log
        assert re.search(r"cpu: .*in use after loading.*\n.*disk: model.layers.1", server.log)
        assert "torchao" not in server.log and "Enum" not in server.log
        expected = server.post("/v1/completions", prompt=greedy(model, prompt, 8), max_tokens=0, echo=True)
    assert reply["choices"][0]["text"].strip() == expected["choices"][0]["text"].strip() != ""
    assert status["device_map"]["model.layers.1"] == "disk"
    assert [share["device"] for share in status["placement"]] == ["cpu", "disk"]
