"""All that the release offers still works, and a running release can be upgraded one process at a time."""

import re

import pytest

from tests.release import interface
from tests.release.deployment import CPU, TWO_GPUS, Deployment, answer_and_refuse, lose_worker, port_of, services
from tests.release.release import COMMIT, RECORDED, python, unpack
from tests.support.programs import missing
from tests.support.servers import ROOT, baton

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def deployment(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("deployment")) as deployment:
        yield deployment


@pytest.fixture(scope="module")
def worker(deployment):
    return deployment.start_worker(ROOT)


@pytest.fixture(scope="module")
def gateway(deployment, worker):
    server = deployment.start_gateway(ROOT, CPU, worker)
    answer_and_refuse(server)
    return server


@pytest.fixture(scope="module")
def released_worker(deployment, tmp_path_factory):
    if not unpack(root := tmp_path_factory.mktemp("release")):
        missing(f"needs git and the commit {COMMIT}; in a shallow clone, run `git fetch --unshallow`")
    assert python(root, "-c", "import workers; print(workers.__file__)").stdout.startswith(str(root))
    return deployment.start_worker(root)


@pytest.mark.usefixtures("worker")  # which loads meanwhile
@pytest.mark.parametrize("look", interface.OF_THE_CODE)
def test_the_code_offers_what_the_release_did(look):
    assert interface.missing(look, ROOT) == []


@pytest.mark.parametrize("look", interface.OF_A_SERVER)
def test_a_server_offers_what_the_release_did(gateway, look):
    assert interface.missing(look, gateway) == []


def test_the_released_example_config_is_read_as_it_was():
    done = baton("compose", "--gpus=0", "--config", RECORDED / "baton.toml")
    chat, embed = done.stdout.split("  worker-cpu-2:\n")
    assert all(word in chat for word in ("SmolLM2-1.7B-Instruct", "--name=chat", "--max-context=4096"))
    assert all(word in embed for word in ("all-MiniLM-L6-v2", "--name=embed"))


@pytest.mark.parametrize("file", [CPU, TWO_GPUS])
def test_a_released_compose_file_finds_its_files_and_passes_its_health_checks(gateway, worker, file):
    ports = {"8000": gateway.url.rpartition(":")[2], "8001": port_of(worker)}
    folder = ROOT if file == CPU else ROOT / "deploy"
    for service in services(file).values():
        if build := service.get("build"):
            dockerfile = (folder / build["context"] / build["dockerfile"]).read_text()
            assert re.search(rf"(?m)^FROM .* AS {build['target']}$", dockerfile)
            assert all(f"ARG {name}" in dockerfile for name in build.get("args", ()))
        assert all((folder / each["source"]).exists() for each in service["volumes"] if isinstance(each, dict))
        if "healthcheck" in service:
            _, _, *words = service["healthcheck"]["test"]  # after CMD and python
            done = python(ROOT, *(ports.get(word, word) for word in words))
            assert (done.returncode, done.stderr) == (0, "")


def test_the_released_gpu_commands_get_as_far_as_looking_for_a_gpu(deployment):
    assert baton(*deployment.arguments(TWO_GPUS, "setup")).returncode == 0
    first, second = (deployment.arguments(TWO_GPUS, f"worker-gpu{index}") for index in range(2))
    assert first == second
    assert "There is no device cuda:0" in baton(*first, env={"CUDA_VISIBLE_DEVICES": "-1"}).stderr


def test_a_new_gateway_serves_the_same_text_through_a_released_worker(deployment, released_worker, gateway):
    mixed = deployment.start_gateway(ROOT, CPU, released_worker)
    chat = {"messages": [{"role": "user", "content": "the weather"}], "max_tokens": 24, "seed": 3}
    schema = {"type": "json_schema", "json_schema": {"name": "city", "schema": {"enum": ["Paris", "Rome"]}}}
    for extra in ({"temperature": 0}, {"top_p": 0.9, "frequency_penalty": 1}, {"response_format": schema}):
        chunks = mixed.stream("/v1/chat/completions", **chat | extra)
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
        assert text == gateway.post("/v1/chat/completions", **chat | extra)["choices"][0]["message"]["content"] != ""
    answer_and_refuse(mixed)
    assert interface.missing(interface.metrics, mixed) + interface.missing(interface.status, mixed) == []


def test_an_answer_moves_from_a_killed_released_worker_to_a_new_one(deployment, released_worker, worker):
    server = deployment.start_gateway(ROOT, TWO_GPUS, released_worker, worker)
    server.wait_for_workers()
    old, new = server.workers
    assert old["fingerprint"] == new["fingerprint"]
    # A released gateway would take them for replicas too.
    secret = {"authorization": f"Bearer {(deployment.secrets / 'worker-secret').read_text().strip()}"}
    urls = [f"http://127.0.0.1:{port_of(each)}/handshake" for each in (released_worker, worker)]
    assert len({server.http.get(url, headers=secret).json()["fingerprint"] for url in urls}) == 1
    first, second = lose_worker(server, released_worker)
    assert first == second and server.metric("failovers_total") == 1
    assert interface.missing(interface.failovers, server) == []
