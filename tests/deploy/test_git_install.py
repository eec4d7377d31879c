"""`baton compose` after `pip install git+URL`, from a real repository on loopback, with no clone at hand."""

import json
import shutil
import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest

from tests.deploy.containers import outside, resolve
from tests.support.programs import program
from tests.support.servers import ROOT

pytestmark = pytest.mark.slow


def git(*args):
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    return subprocess.check_output([program("git"), *author, *map(str, args)], text=True).strip()


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("git")
    for name in ("gateway", "workers", "deploy"):
        shutil.copytree(ROOT / name, folder / "work" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder / "work")
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "All"], ["clone", "-q", "--bare", ".", "../b.git"]):
        git("-C", folder / "work", *command)
    git("-C", folder / "b.git", "update-server-info")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", folder / "site"]
        subprocess.run([*command, f"git+http://me:s3cret@{host}/b.git"], check=True)
        server.shutdown()
    (record,) = folder.glob("site/baton-*/direct_url.json")
    commit = git("-C", folder / "work", "rev-parse", "HEAD")
    return SimpleNamespace(
        folder=folder, host=host, commit=commit, record=record, origin=json.loads(record.read_text())
    )


def compose(installed, *args, **changes):
    """With `changes` to what pip recorded."""
    installed.record.write_text(json.dumps(installed.origin | changes))
    env = outside() | {"PYTHONPATH": str(installed.folder / "site")}
    command = [sys.executable, "-m", "gateway", "compose", "--gpus", "1", *args]
    done = subprocess.run(command, cwd=installed.folder, env=env, capture_output=True, text=True)
    assert "s3cret" not in done.stdout + done.stderr
    if done.returncode:
        return done.stderr
    (installed.folder / "compose.yml").write_text(done.stdout)
    return resolve(installed.folder / "compose.yml", "--profile", "monitoring")


def test_every_image_is_built_from_the_installed_commit(installed):
    services, context = compose(installed), f"http://{installed.host}/b.git#{installed.commit}"
    assert {name: each["build"]["context"] for name, each in services.items()} == {
        **dict.fromkeys(["setup", "gateway", "worker-gpu0"], context),
        "prometheus": f"{context}:deploy/prometheus",
        "grafana": f"{context}:deploy/grafana",
    }
    assert {volume["type"] for each in services.values() for volume in each["volumes"]} == {"volume"}
    from_clone = resolve(ROOT / "docker-compose.yml", "--profile", "monitoring")
    for name in ("prometheus", "grafana"):
        image, target = from_clone[name]["image"], from_clone[name]["volumes"][-1]["target"]
        assert services[name]["build"]["dockerfile_inline"] == f"FROM {image}\nCOPY . {target}\n"


@pytest.mark.parametrize(
    ("url", "context"),
    [
        ("https://me:s3cret@example.com/a/b", "https://example.com/a/b.git"),
        ("https://s3cret@example.com:8443/b.git/?token=s3cret", "https://example.com:8443/b.git"),
        ("ssh://git:s3cret@example.com/a/b", "ssh://git@example.com/a/b"),
    ],
)
def test_credentials_that_an_installer_recorded_are_left_out(installed, url, context):
    services = compose(installed, url=url, subdirectory="inner")
    assert services["gateway"]["build"]["context"] == f"{context}#{installed.commit}:inner"
    assert services["grafana"]["build"]["context"] == f"{context}#{installed.commit}:inner/deploy/grafana"
    assert {"ssh" in each["build"] for each in services.values()} == {url.startswith("ssh")}


def test_a_local_repository_serves_only_if_it_has_a_working_tree(installed):
    work = installed.folder / "work"
    assert compose(installed, url=work.as_uri())["gateway"]["build"]["context"] == str(work)
    assert "name it with --source" in compose(installed, url=(installed.folder / "b.git").as_uri())
