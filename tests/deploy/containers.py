"""What Docker would do with the Dockerfile and a Compose file, done with folders and processes."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

from tests.support.programs import program
from tests.support.servers import ROOT, Process, eventually

OURS = ("BATON_", "COMPOSE_", "PYTHONPATH", "HF_TOKEN", "HF_HOME", "OMP_")


def outside():
    """The environment of a shell in which nothing has been set for Baton."""
    return {name: value for name, value in os.environ.items() if not name.startswith(OURS)}


def resolve(path, *options, env=None):
    """The services, as Compose itself reads them."""
    command = [program("docker-compose"), "--env-file", os.devnull, "-f", path, *options, "config", "--format", "json"]
    done = subprocess.run(command, env=outside() | (env or {}), capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout.replace("$$", "$"))["services"]  # it prints them escaped again


def instructions(target):
    """Those of a stage of the Dockerfile, after those of the stages that it is built on."""
    stages = {}
    for line in (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", "").splitlines():
        word, _, rest = line.partition(" ")
        if word == "FROM":
            parent, _, name = rest.split()
            stage = stages[name] = list(stages.get(parent, []))
        elif word.isupper():
            stage.append((word, rest))
    return stages[target]


def build(target, folder):
    """Run a stage's COPY and RUN lines in a new virtual environment, and return its bin folder."""
    venv.create(folder / "venv", symlinks=True)
    pip = shlex.join([sys.executable, "-m", "pip", "--python", str(folder / "venv/bin/python")])
    (folder / "venv/bin/pip").write_text(f'#!/bin/sh\nexec {pip} "$@"\n')  # installing a pip would take seconds
    (folder / "venv/bin/pip").chmod(0o755)
    source = folder / "src"
    env = outside() | {"PATH": f"{folder / 'venv/bin'}{os.pathsep}{os.environ['PATH']}", "PIP_COMPILE": "false"}
    for word, rest in instructions(target):
        if word == "COPY":
            *names, place = rest.split()
            (source / place).mkdir(parents=True, exist_ok=True)
            for name in names:
                if (ROOT / name).is_dir():
                    skip = shutil.ignore_patterns("__pycache__")
                    shutil.copytree(ROOT / name, source / place, ignore=skip, dirs_exist_ok=True)
                else:
                    shutil.copy(ROOT / name, source / place)
        elif word == "RUN" and not rest.startswith(("useradd", "apt-get")):  # those would change this machine
            done = subprocess.run(["sh", "-c", rest], cwd=source, env=env, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
    shutil.rmtree(source)
    return folder / "venv/bin"


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


class Running(Process):
    """Any program, with a log like a Process's."""

    def __init__(self, command, **options):
        descriptor, name = tempfile.mkstemp(suffix=".log")
        self._log = Path(name)
        self.process = subprocess.Popen(command, stdout=descriptor, stderr=descriptor, **options)
        os.close(descriptor)


class Project:
    """Services on this machine: a volume is a folder, every host is loopback, and each port is a free one."""

    def __init__(self, services, folder, volumes, images):
        """`images` has the variables that put each build target's programs first."""
        self.services, self.folder, self.volumes, self.images = services, folder, volumes, images
        self.ports = dict(zip(("8000", "8001"), map(str, free_ports(2)), strict=True))

    def start(self, name, *more):
        service = self.services[name]
        entrypoint = service["entrypoint"] or json.loads(dict(self._image(name))["ENTRYPOINT"])
        return Running([*self._local(name, [*entrypoint, *service["command"]]), *more], **self._options(name))

    def exec(self, name, *command):
        return subprocess.run(self._local(name, command), capture_output=True, text=True, **self._options(name))

    def check_health(self, name):
        kind, *command = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        return self.exec(name, *command)

    def wait_until_healthy(self, name, running):
        def healthy():
            assert running.process.poll() is None, running.log
            return self.check_health(name).returncode == 0

        eventually(healthy, 300)

    def _image(self, name):
        return instructions(self.services[name]["build"]["target"])

    def _options(self, name):
        service = self.services[name]
        pairs = [pair for word, rest in self._image(name) if word == "ENV" for pair in shlex.split(rest)]
        pairs += [f"{key}={value}" for key, value in service["environment"].items() if value is not None]
        own = dict(pair.split("=", 1) for pair in self._local(name, pairs))
        return {"env": outside() | self.images[service["build"]["target"]] | own, "cwd": self.folder}

    def _local(self, name, words):
        """A service sees only the volumes that it mounts, and only hosts that are services."""
        changes = {each["target"]: str(self.volumes[each["source"]]) for each in self.services[name]["volumes"]}
        changes |= {f"{mark}{host}:": f"{mark}127.0.0.1:" for host in self.services for mark in ("//", "@")}
        changes |= {"0.0.0.0": "127.0.0.1"} | self.ports
        pattern = "|".join(map(re.escape, changes))
        return [re.sub(pattern, lambda match: changes[match[0]], word) for word in words]
