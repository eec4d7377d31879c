"""Workers that recite the alphabet, and clients that keep a gateway busy while its fleet changes."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

from tests.support.alphabet import LETTERS, recital
from tests.support.servers import Process, Server, environment, eventually


class Wrapped(Process):
    """A module run under another command, such as `unshare`."""

    def __init__(self, under, module, *args, env=None):
        if not under:
            super().__init__(module, *args, env=env)
            return
        descriptor, name = tempfile.mkstemp(suffix=".log")
        self._log = Path(name)
        command = [*under, sys.executable, "-m", module, *map(str, args)]
        self.process = subprocess.Popen(command, stdout=descriptor, stderr=descriptor, env=environment(env))
        os.close(descriptor)


class AlphabetWorker(Wrapped):
    """The options are those of `tests.support.alphabet.main`."""

    def __init__(self, model="lower", under=(), env=None, **options):
        super().__init__(under, "tests.support.alphabet", json.dumps({"model": model, **options}), env=env)
        self._secret = (env or {}).get("BATON_WORKER_SECRET", "none")

    @property
    def url(self):
        return self.wait_for(r"(http://\S+)\n")[1]

    @property
    def id(self):
        return self.url.removeprefix("http://")

    @property
    def health(self):
        return self.call("GET", "/health").json()

    def call(self, method, path, **options):
        options.setdefault("headers", {"authorization": f"Bearer {self._secret}"})
        return httpx.request(method, self.url + path, timeout=60, trust_env=False, verify=False, **options)


class Site:
    """A config file for `baton serve`, and a folder for each model that recites."""

    def __init__(self, folder):
        self.folder, self.config = folder, folder / "baton.toml"
        for model in LETTERS:
            (folder / model).mkdir()
            (folder / model / "config.json").write_text("{}")
            (folder / model / "model.safetensors").write_bytes(bytes(1000))

    def write(self, *lines, devices="cpu", **models):
        tables = [f"[[models]]\nname = '{name}'\nmodel = '{self.folder / model}'" for name, model in models.items()]
        self.config.write_text("\n".join([f"devices = '{devices}'", *lines, *tables]))

    def serve(self, wait=True):
        env = {"RECITING": "1", "BATON_LOG_LEVEL": "debug"}
        return Server("serve", "--config", self.config, env=env, wait=wait)

    def mark(self, model, word):
        (path := self.folder / model / word).touch()
        return path


class Recital:
    """A streamed answer that has begun. It is read as it comes, so `read` can't be served from a buffer."""

    def __init__(self, server, count, **body):
        self.text = ""
        self._closed = False
        pool = ThreadPoolExecutor(1)
        stream = server.stream("/v1/completions", **{"prompt": [1], "max_tokens": count} | body)
        self._reading = pool.submit(self._follow, stream)
        pool.shutdown(wait=False)
        eventually(lambda: self.text or self._reading.done())

    def read(self, count=20):
        """The text, once it has this many more characters."""
        goal = len(self.text) + count
        eventually(lambda: len(self.text) >= goal or self._reading.done())
        assert len(self.text) >= goal, self._reading.result()
        return self.text

    def is_reciting(self, model="lower"):
        text = self.read()
        return text == recital(len(text), model)

    def finish(self):
        self._reading.result(300)
        return self.text

    def close(self):
        self._closed = True
        self.finish()

    def _follow(self, stream):
        with contextlib.closing(stream):
            for chunk in stream:
                assert "error" not in chunk, chunk
                self.text += chunk["choices"][0]["text"]
                if self._closed:
                    return


class Traffic:
    """Requests without a pause, and probes of /ready. Leaving the block fails the test if any of them failed."""

    def __init__(self, server, clients=2, **body):
        self.texts = []
        self._server, self._body, self._clients = server, {"prompt": [1], "max_tokens": 30} | body, clients
        self._over = threading.Event()

    def __enter__(self):
        self._pool = ThreadPoolExecutor(self._clients + 1)
        self._jobs = [self._pool.submit(job) for job in [self._probe] + [self._ask] * self._clients]
        self._more()
        return self

    def __exit__(self, kind, *rest):
        try:
            if not kind:
                self._more()
        finally:
            self._over.set()
            self._pool.shutdown(wait=not kind)
        for job in [] if kind else self._jobs:
            job.result()

    def _more(self):
        """Wait for a request that began after this moment."""
        goal = len(self.texts) + self._clients + 1
        eventually(lambda: len(self.texts) >= goal or any(job.done() for job in self._jobs), 300)

    def _ask(self):
        while not self._over.wait(0.05):
            self.texts.append(self._server.post("/v1/completions", **self._body)["choices"][0]["text"])

    def _probe(self):
        while not self._over.wait(0.05):
            assert self._server.http.get("/ready").status_code == 200


def unshare(*kinds):
    """A command that runs another in namespaces of its own, as their root."""
    command = ["unshare", "--map-root-user", *kinds]
    try:
        trial = subprocess.run([*command, "true"], capture_output=True, text=True)
    except FileNotFoundError:
        pytest.skip("needs Linux's unshare")
    if trial.returncode:
        pytest.skip(f"needs the right to make namespaces: {trial.stderr.strip()}")
    return command
