"""The released Compose files' commands, run as processes on loopback with a tiny model."""

import re
from contextlib import ExitStack

import yaml

from tests.release.release import RECORDED, code_in, python
from tests.support.fleets import Recital
from tests.support.models import save_tiny
from tests.support.servers import ROOT, Process, Server, eventually

CPU, TWO_GPUS = "docker-compose.yml", "compose.2gpu.yml"
CONTEXT = 32768  # an answer this long is still running when a test kills its worker


def services(file):
    return yaml.safe_load((RECORDED / file).read_text())["services"]


class Deployment(ExitStack):
    """The processes that share one volume of secrets. Each runs the Baton in the `root` that it is given."""

    def __init__(self, folder, root=ROOT):
        super().__init__()
        self.model, self.secrets = folder / "model", folder / "secrets"
        save_tiny(self.model, max_position_embeddings=CONTEXT)
        self.secrets.mkdir()
        done = python(root, "-m", "gateway", *self.arguments(CPU, "setup"))
        assert done.returncode == 0, done.stderr

    def arguments(self, file, name):
        """What follows `baton` in a service's container, with this machine's folder and a free port."""
        service = services(file)[name]
        program, *words = service.get("entrypoint", ["baton"]) + service["command"]
        assert program == "baton"
        local = {"/secrets": str(self.secrets), "--host=0.0.0.0": "--host=127.0.0.1"}
        return [local.get(word, re.sub(r"^--port=\d+", "--port=0", word)) for word in words]

    def start_worker(self, root):
        """It returns at once, so that several can load together."""
        env = code_in(root) | {"BATON_MODEL": str(self.model), "BATON_DTYPE": "float32", "BATON_NAME": "tiny"}
        return self.enter_context(Process("gateway", *self.arguments(CPU, "worker-cpu"), env=env))

    def start_gateway(self, root, file, *workers):
        """`workers` take the places of those that the file names."""
        urls = [f"--worker=http://127.0.0.1:{port_of(worker)}" for worker in workers]
        words = [urls.pop(0) if word.startswith("--worker=") else word for word in self.arguments(file, "gateway")]
        server = self.enter_context(Server(*words, env=code_in(root)))
        server.http.headers["authorization"] = f"Bearer {(self.secrets / 'api-key').read_text().strip()}"
        return server


def port_of(worker):
    return worker.wait_for(r"ready on port (\d+)")[1]


def answer_and_refuse(server):
    """One request of each kind, after which every series has a sample."""
    server.post("/v1/completions", prompt="the", max_tokens=40, ignore_eos=True)
    assert server.http.post("/v1/completions", json={}).status_code == 400
    eventually(lambda: server.metric("device_utilization_ratio"))  # it takes two readings


def lose_worker(server, victim):
    """Begin the same answer on both of a gateway's workers, kill one, and return the texts once both have gone on."""

    def running():
        return sorted(worker["running"] for worker in server.workers if worker["state"] == "ready")

    server.wait_for_workers()
    request = {"prompt": "the weather", "temperature": 1, "seed": 7, "ignore_eos": True}
    answers = [Recital(server, CONTEXT - 16, **request) for _ in range(2)]
    eventually(lambda: running() == [1, 1])
    victim.process.kill()
    eventually(lambda: running() == [2])
    length = max(len(answer.read(100)) for answer in answers)
    for answer in answers:
        answer.read(length - len(answer.text))
        answer.close()
    return [answer.text[:length] for answer in answers]
