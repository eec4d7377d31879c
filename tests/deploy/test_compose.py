"""`baton compose`, judged by what Compose makes of its files and what `baton worker` makes of their arguments."""

import os
import subprocess
import sys
import tomllib

import pytest
from click.testing import CliRunner

from gateway.cli.config import load_config
from gateway.cli.main import main
from gateway.config import ServerSettings
from tests.deploy.containers import instructions, resolve
from tests.support import servers
from tests.support.nvml import DRIVER_MISMATCH, nvidia_driver
from tests.support.servers import ROOT


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("BATON_", "CUDA_VISIBLE"))]:
        monkeypatch.delenv(name)


def baton(*args, **env):
    return CliRunner().invoke(main, list(map(str, args)), env=env)


@pytest.fixture
def services(tmp_path):
    def generate(*args, shell=None, **env):
        result = baton("compose", *args, **env)
        assert result.exit_code == 0, result.output
        (tmp_path / "compose.yml").write_bytes(result.stdout_bytes)
        generate.notes = result.stderr
        return resolve(tmp_path / "compose.yml", env=shell)

    return generate


def gpus(services):
    reserved = {
        name: each["deploy"]["resources"]["reservations"] for name, each in services.items() if "deploy" in each
    }
    return {name: each["devices"][0]["device_ids"] for name, each in reserved.items()}


def settings_of(service):
    """What the worker in this container would run."""
    flags = main.commands["worker"].make_context("worker", list(service["command"])).params
    (settings,) = load_config(None, {name: flags[name] for name in flags.keys() - {"config", "host", "port"}}).models
    return settings


@pytest.mark.parametrize(
    ("path", "count", "source"), [("docker-compose.yml", 0, "."), ("deploy/compose.2gpu.yml", 2, "..")]
)
def test_the_committed_files_are_current_and_name_what_exists(path, count, source):
    printed = baton("compose", "--gpus", count, "--source", source).stdout
    assert (ROOT / path).read_text() == printed, f"run: baton compose --gpus {count} --source {source} > {path}"
    plain, monitored = resolve(ROOT / path), resolve(ROOT / path, "--profile", "monitoring")
    assert monitored.keys() - plain.keys() == {"prometheus", "grafana"}
    assert len(gpus(plain)) == count
    assert ("--on-cpu" in plain["setup"]["command"]) == (count == 0)
    assert {each["build"]["context"] for each in plain.values()} == {str(ROOT)}
    assert {port["host_ip"] for each in monitored.values() for port in each.get("ports", [])} == {"127.0.0.1"}
    for name in ("prometheus", "grafana"):
        assert [each["source"] for each in monitored[name]["volumes"] if each["type"] == "bind"] == [
            str(ROOT / "deploy" / name)
        ]


@pytest.mark.parametrize("count", [1, 2, 8])
def test_each_gpu_gets_a_worker(services, count):
    shell = {"BATON_API_KEY": "key", "BATON_WORKER_SECRET": "secret", "HF_TOKEN": "token"}
    found = services("owner/model", "--gpus", count, shell=shell)
    assert gpus(found) == {f"worker-gpu{index}": [str(index)] for index in range(count)}
    assert found["gateway"]["command"] == [f"--worker=http://{name}:8001" for name in gpus(found)]
    assert [name for name, each in found.items() if "ports" in each] == ["gateway"]
    assert found["gateway"]["environment"]["BATON_API_KEY"] == found["setup"]["environment"]["BATON_API_KEY"] == "key"
    for worker in map(found.get, gpus(found)):
        assert (settings_of(worker).model, settings_of(worker).devices) == ("owner/model", "cuda:0")
        given = {name: value for name, value in worker["environment"].items() if value}
        assert given == {"BATON_WORKER_SECRET": "secret", "HF_TOKEN": "token", "BATON_SHUTDOWN_TIMEOUT": "30"}
        assert "models" in [volume["source"] for volume in worker["volumes"]]
        assert worker["restart"] == "unless-stopped"
        assert int(worker["stop_grace_period"].removesuffix("s")) > ServerSettings().shutdown_timeout


def test_workers_share_a_volume_for_kv_dir(services):
    found = services("owner/model", "--gpus", 2, "--kv-dir", "/var/kv", "--kv-dir-size", "3GB")
    for worker in map(found.get, gpus(found)):
        assert (settings_of(worker).kv_dir, settings_of(worker).kv_dir_size) == ("/kv/var/kv", 3 * 10**9)
        assert ("kv", "/kv") in [(volume["source"], volume["target"]) for volume in worker["volumes"]]
    assert len(gpus(found)) == 2 and " /kv" in (ROOT / "deploy/Dockerfile").read_text()


def test_this_machines_gpus_are_found(tmp_path):
    def generate(**env):
        done = servers.baton("compose", env=driver | env)  # a process, since the loader's path is read at its start
        (tmp_path / "compose.yml").write_text(done.stdout)
        generate.notes = done.stderr
        return list(gpus(resolve(tmp_path / "compose.yml")).values())

    driver = nvidia_driver(tmp_path, "580.65", *[("H100", 90)] * 3)
    assert generate() == [["0"], ["1"], ["2"]]
    assert generate(CUDA_VISIBLE_DEVICES="2,GPU-ab12,-1,0") == [["2"], ["GPU-ab12"]]
    assert generate.notes == ""
    assert generate(CUDA_VISIBLE_DEVICES="", TORCH_CPU_INDEX="") == []
    assert "No NVIDIA GPU was found" in generate.notes and "several GB of CUDA" in generate.notes
    driver = nvidia_driver(tmp_path, "580.65", ("H100", 90), status=DRIVER_MISMATCH)
    assert (
        "can't count the GPUs (RM has detected an NVML/RM version mismatch"
        in servers.baton("compose", env=driver).stderr
    )


def test_a_config_becomes_groups_whose_gpus_count_from_zero(services, tmp_path):
    (folder := tmp_path / "my $model").mkdir()
    (config := tmp_path / "baton.toml").write_text(f"""
        port = 9000
        shutdown_timeout = 100
        log_format = "json"
        keys = [{{name = "team", key_env = "TEAM_KEY"}}]
        [[models]]
        model = "owner/large"
        devices = "cuda:3+cuda:1"
        device_map = {{"model.layers" = "cuda:3", lm_head = "cuda:1", "model.embed_tokens" = "cpu"}}
        max_memory = {{"cuda:1" = "20GiB", "cuda:3" = "80%"}}
        [[models]]
        model = "{folder}"
        devices = "cpu,cpu"
    """)
    found = services("--config", config, "--gpus", 4, shell={"TEAM_KEY": "ours"})
    assert gpus(found) == {"worker-gpu3-gpu1": ["1", "3"]}
    large = settings_of(found["worker-gpu3-gpu1"])
    assert large.devices == "cuda:1+cuda:0"
    assert large.device_map == {"model.layers": "cuda:1", "lm_head": "cuda:0", "model.embed_tokens": "cpu"}
    assert large.max_memory == {"cuda:0": 20 * 2**30, "cuda:1": 0.8}
    for worker in (found["worker-cpu"], found["worker-cpu-2"]):
        mounts = {each["target"]: each["source"] for each in worker["volumes"]}
        assert mounts[settings_of(worker).model] == settings_of(worker).served_name == str(folder)
        assert int(worker["environment"]["OMP_NUM_THREADS"]) == max(1, os.cpu_count() // 2)
        assert worker["environment"]["BATON_LOG_FORMAT"] == "json"
        assert worker["environment"]["BATON_SHUTDOWN_TIMEOUT"] == "100"
    gateway = found["gateway"]
    assert (gateway["ports"][0]["published"], gateway["stop_grace_period"]) == ("9000", "1m55s")
    assert gateway["environment"]["TEAM_KEY"] == "ours"
    assert gateway["command"][0] == f"--config={gateway['volumes'][1]['target']}"
    assert gateway["volumes"][1]["source"] == str(config)


@pytest.mark.parametrize("limit", ["20GiB", "100%", "0.333"])
def test_settings_reach_the_worker_unchanged(services, limit):
    template = "{{ messages }} ${HOME} $$ \"'\\\n\t# é🙂\u2028\x85\x7f: " + "long " * 99
    flags = ["owner/model", "--chat-template", template, "--aliases", "a,b", "--no-speculate", "--trust-remote-code"]
    flags += ["--sampling", '{"temperature": 0}', "--kv-memory", "1GiB", "--stop-ids", "0,2", "--name", "-x: y"]
    flags += ["--max-memory", limit, "--devices", "cuda:0", "--bos-id", "0"]
    assert settings_of(services(*flags, "--gpus", 1)["worker-gpu0"]) == settings_of({"command": flags})


def test_workers_on_one_gpu_share_its_memory(services):
    found = services("--devices", "cuda:0,cuda:0,cuda:1", "--gpus", 2)
    assert [settings_of(found[name]).max_memory for name in gpus(found)] == [{"cuda:0": 0.45}, {"cuda:0": 0.45}, None]
    assert "2 workers get 45% of cuda:0 each" in services.notes


@pytest.mark.parametrize(
    ("config", "complaint"),
    [
        ('devices = "cuda:2"', "There is no device cuda:2"),
        ('devices = "mps"', "for CPUs and NVIDIA GPUs"),
        ('devices = "cuda:0"\ndevice_map = "cuda:1"', "--device-map uses cuda:1"),
        ('models = [{model = "a", max_memory = "80%"}, {model = "b"}]', "give b a max_memory"),
        ('aliases = ["a,b"]', "commas"),
        ('workers = ["http://a:1"]', "has its own"),
        ('host = "example"', "Use an IP"),
        ('api_key = "s3cret"', "Move api_key"),
        ('database = "sqlite:///baton.db"', "sqlite:////data/baton.db"),
        ("allow_keyless = true", "always an API key"),
        ('keys = [{name = "a", key_env = "sk-s3cret"}]', "a variable's name"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, config, complaint):
    (tmp_path / "baton.toml").write_text(config)
    result = baton("compose", "--gpus", 2, "--config", tmp_path / "baton.toml")
    assert (result.exit_code, result.stdout) == (1, "")
    assert complaint in result.stderr and "s3cret" not in result.stderr


def test_no_secret_is_written_into_the_file():
    secrets = dict.fromkeys(["BATON_API_KEY", "BATON_ADMIN_KEY", "BATON_WORKER_SECRET", "HF_TOKEN"], "s3cret")
    secrets["BATON_DATABASE"] = "postgresql://baton:s3cret@postgres/baton"
    assert baton("compose", "--gpus", 2, **secrets).stdout == baton("compose", "--gpus", 2).stdout != ""


def test_secrets_are_made_once_and_the_environment_overrules_them(tmp_path):
    def setup(**env):
        result = baton("setup", tmp_path, **env)
        assert result.exit_code == 0
        secrets = {path.name: path.read_text().strip() for path in tmp_path.iterdir()}
        assert not any(secret in result.output for secret in secrets.values())
        return secrets

    first = setup()
    assert len(set(first.values())) == 5 and min(map(len, first.values())) >= 32
    assert setup() == first
    assert setup(BATON_API_KEY="chosen-by-me") == first | {"api-key": "chosen-by-me"}
    assert "not empty" in baton("setup", tmp_path, BATON_API_KEY="").stderr
    assert "Cannot write" in baton("setup", tmp_path / "missing").stderr
    assert "Run `baton setup" in baton("with-secrets", tmp_path / "missing", "gateway").stderr


@pytest.mark.parametrize("target", ["gateway", "worker"])
def test_an_image_is_not_root_and_copies_only_what_the_builder_is_sent(target):
    assert int(dict(instructions(target))["USER"].partition(":")[0]) > 0  # a number, for Kubernetes' runAsNonRoot
    sent = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert {name for word, rest in instructions(target) if word == "COPY" for name in rest.split()[:-1]} == sent


def test_the_worker_image_installs_every_dependency():
    command = [sys.executable, ROOT / "deploy/requirements.py", "worker"]
    listed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert set(listed) > set(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])


def test_the_worker_image_names_the_smaller_build_before_it_installs_anything():
    first = next(rest for word, rest in instructions("worker") if word == "RUN" and "pip install" in rest)
    said = subprocess.run(["/bin/sh", "-c", first], env={"PATH": ""}, capture_output=True, text=True, check=True).stdout
    assert "several GB of CUDA" in said and "TORCH_CPU_INDEX" in said


@pytest.mark.parametrize(
    ("model", "source", "inside"),
    [
        ("/m-Q8_0.gguf", "/m-Q8_0.gguf", ""),
        (":Q8_0", "", ":Q8_0"),
        ("/m-00001-of-00002.gguf", "", "/m-00001-of-00002.gguf"),
    ],
)
def test_all_of_a_gguf_model_is_mounted(services, tmp_path, model, source, inside):
    for name in ("m-Q8_0.gguf", "m-00001-of-00002.gguf"):
        (tmp_path / name).touch()
    worker = services(f"{tmp_path}{model}", "--gpus", 0)["worker-cpu"]
    assert {each["target"]: each["source"] for each in worker["volumes"]}["/files/model"] == f"{tmp_path}{source}"
    assert settings_of(worker).model == f"/files/model{inside}"
