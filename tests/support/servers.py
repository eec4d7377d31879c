"""Baton as real processes, reached over real sockets."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import orjson
import psutil
from prometheus_client.parser import text_string_to_metric_families

from tests.support.forks import WORKERS_VARIABLE, Fork

ROOT = Path(__file__).parents[2]
FRESH = ("worker", "doctor", "--quantize", "--adapter")  # commands with these words import more than a template has

templates = None  # tests/conftest.py sets it; benchmarks start every process afresh


def eventually(check, seconds=120, every=0.05):
    """The first truthy result of `check`. The limit only stops a hang; it measures nothing."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still false after {seconds} s: {check}"
        time.sleep(every)
    return result


def gone(process):
    """Whether a psutil.Process has ended. An orphan may stay a zombie, where process 1 reaps nothing."""
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BATON_")}
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # it may hold Baton's packages
    return inherited | {"PYTHONPATH": path} | (extra or {})


def start(module, *args, env=None, fork_workers=False, **options):
    """`python -m module` as a Popen, forked from a template where one suits it."""
    command, env = [sys.executable, "-m", module, *map(str, args)], environment(env)
    if not (templates and templates.suit(module, env)) or any(word.split("=")[0] in FRESH for word in command):
        return subprocess.Popen(command, env=env, **options)
    if fork_workers:
        env[WORKERS_VARIABLE] = templates.address("workers")
    return Fork(templates.address(module), command, env=env, **options)


def baton(*args, env=None):
    """Run a command that ends by itself."""
    with start("gateway", *args, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            streams = process.communicate(timeout=300)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, *streams)


class Process:
    def __init__(self, module, *args, **options):
        descriptor, name = tempfile.mkstemp(suffix=".log")
        self._log = Path(name)
        self.process = start(module, *args, stdout=descriptor, stderr=descriptor, **options)
        os.close(descriptor)

    def __enter__(self):
        return self

    def __exit__(self, kind, *rest):
        self.process.kill()
        self.process.wait()
        if kind:
            print(*[line for line in self.log.splitlines() if not re.search("status=(200|499)", line)][-200:], sep="\n")
        self._log.unlink()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern):
        def found():
            alive = self.process.poll() is None
            match = re.search(pattern, self.log)
            assert match or alive, self.log
            return match

        return eventually(found, 300)


class Server(Process):
    """`with Server("serve", model) as server` gives a ready gateway on a free port.

    `fork_workers` saves seconds for each CPU worker. They are then not its children, so it is not for tests of how
    workers start or end.
    """

    def __init__(self, *args, env=None, wait=True, fork_workers=False):
        super().__init__("gateway", *args, "--port", 0, env=env, fork_workers=fork_workers)
        self._wait = wait

    def __enter__(self):
        import openai  # late, since scripted workers import this module, and it takes a second

        try:
            self.url = self.wait_for(r"Listening on ([^\s\"]+)[\"\n]")[1]
            self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)
            self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="none", max_retries=0)
            if self._wait:
                self.wait_for("Baton is ready")
        except BaseException:
            super().__exit__(None)
            raise
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.client.close()
        super().__exit__(*exception)

    @property
    def workers(self):
        return self.http.get("/status").json()["workers"]

    def wait_for_workers(self):
        eventually(lambda: all(worker["state"] == "ready" for worker in self.workers), 300)

    def metric(self, name, **labels):
        """The sum of the matching samples of `baton_<name>`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name == f"baton_{name}"]
        return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())

    def post(self, path, **body):
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, path, **body):
        """The chunks of a streamed reply, as they arrive."""
        with self.http.stream("POST", path, json=body | {"stream": True}) as response:
            assert response.status_code == 200, response.read()
            for line in response.iter_lines():  # splits at every Unicode line break, as some clients do
                if line == "data: [DONE]":
                    return
                if line and not line.startswith(":"):
                    yield orjson.loads(line.removeprefix("data: "))
        raise AssertionError("the stream ended without [DONE]")
