"""The databases that the Compose and Kubernetes files offer, reached with those files' own settings."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import kubernetes_validate
import psycopg
import pytest

from tests.deploy.containers import Project, resolve
from tests.deploy.test_kubernetes import FOLDER, container, kustomize, parsed, pod
from tests.support.postgres import PASSWORD, Postgres
from tests.support.scripted import ScriptedWorker
from tests.support.servers import ROOT, Server, eventually

OVERLAY = ROOT / "deploy/compose.postgres.yml"


def project_of(services, folder):
    """The services, once `setup` has run."""
    volumes = {name: folder / name for name in ("secrets", "data", "postgres")}
    for path in volumes.values():
        path.mkdir()
    image = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT)}
    project = Project(services, folder, volumes, {"gateway": image})
    with project.start("setup") as setup:
        assert setup.process.wait() == 0
    return project


def answer_and_stop(project):
    """One request, in a gateway that is then gone. Returns what `baton usage` says in a new container."""
    secrets = {path.name: path.read_text().strip() for path in project.volumes["secrets"].iterdir()}
    with (
        ScriptedWorker(env={"BATON_WORKER_SECRET": secrets["worker-secret"]}) as worker,
        project.start("gateway", f"--worker={worker.url}") as gateway,
    ):
        gateway.wait_for("Listening on")
        url, key = f"http://127.0.0.1:{project.ports['8000']}/v1/completions", {"x-api-key": secrets["api-key"]}
        body = {"prompt": "Count.", "max_tokens": 7}
        eventually(lambda: httpx.post(url, json=body, headers=key, trust_env=False, timeout=60).is_success)
        gateway.process.terminate()
        assert gateway.process.wait() == 0
    done = project.exec("gateway", "baton", "usage", "--by=key", "--csv")
    assert done.returncode == 0, done.stderr
    key, requests, *_, tokens = done.stdout.splitlines()[1].split(",")
    return key, requests, tokens


@pytest.mark.slow
def test_compose_keeps_a_sqlite_file_in_a_volume(tmp_path):
    services = resolve(ROOT / "docker-compose.yml", env={"BATON_DATABASE": "sqlite:////data/baton.db"})
    assert answer_and_stop(project_of(services, tmp_path)) == ("default", "1", "7")
    assert (tmp_path / "data/baton.db").exists()


@pytest.mark.slow
def test_compose_reaches_postgresql_with_the_password_that_setup_made(tmp_path):
    services = resolve(ROOT / "docker-compose.yml", "-f", OVERLAY)
    project, given = project_of(services, tmp_path), services["postgres"]["environment"]
    with Postgres((tmp_path / given["POSTGRES_PASSWORD_FILE"].lstrip("/")).read_text().strip()) as server:
        server.new_database(given["POSTGRES_DB"])
        project.ports["5432"] = str(server.port)
        _, program, *flags = services["postgres"]["healthcheck"]["test"]
        subprocess.run(
            [server.programs / program, *(each.replace("5432", str(server.port)) for each in flags)], check=True
        )
        assert answer_and_stop(project) == ("default", "1", "7")


@pytest.mark.parametrize("file", ["docker-compose.yml", "deploy/compose.2gpu.yml"])
def test_under_compose_only_the_gateway_can_reach_postgresql(file):
    services = resolve(ROOT / file, "-f", OVERLAY, "--profile", "monitoring")
    (network,) = services["postgres"]["networks"]
    assert {name for name, each in services.items() if network in each.get("networks", ())} == {"gateway", "postgres"}
    assert "default" in services["gateway"]["networks"] and "ports" not in services["postgres"]
    assert services["gateway"]["depends_on"].keys() > {"setup", "postgres"}


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    path = shutil.copytree(FOLDER.parent, tmp_path_factory.mktemp("k") / "deploy") / "kubernetes/kustomization.yaml"
    path.write_text(path.read_text().replace("# - postgres", "- postgres"))
    return kustomize(path.parent)


def test_the_kubernetes_component_fits_the_api_and_opens_one_path(objects):
    added = [each for (_, name), each in objects.items() if "postgres" in name]
    for each in (*added, objects["Deployment", "gateway"]):
        assert kubernetes_validate.validate(each, "1.30", strict=True) == "1.30"
    template = objects["StatefulSet", "postgres"]["spec"]["template"]
    database, gateway = ({"matchLabels": each["metadata"]["labels"]} for each in (template, pod(objects, "gateway")))
    ports = [{"port": template["spec"]["containers"][0]["ports"][0]["containerPort"]}]
    inward, outward = (objects["NetworkPolicy", name]["spec"] for name in ("postgres", "gateway-to-postgres"))
    assert objects["Service", "postgres"]["spec"]["selector"] == database["matchLabels"]
    assert (inward["podSelector"], inward["ingress"]) == (
        database,
        [{"from": [{"podSelector": gateway}], "ports": ports}],
    )
    assert (outward["podSelector"], outward["egress"]) == (
        gateway,
        [{"to": [{"podSelector": database}], "ports": ports}],
    )


def test_a_gateway_logs_in_with_the_kubernetes_components_settings(objects):
    (own,) = objects["StatefulSet", "postgres"]["spec"]["template"]["spec"]["containers"]
    given = {each["name"]: each.get("value") or each["valueFrom"] for each in own["env"]}
    env = {
        each["name"]: PASSWORD
        for each in container(objects, "gateway")["env"]
        if each["valueFrom"] == given["POSTGRES_PASSWORD"]
    }
    address = f"@postgres:{objects['Service', 'postgres']['spec']['ports'][0]['port']}/"
    url = parsed(objects, "gateway")["database"]
    assert address in url
    with Postgres() as server, ScriptedWorker() as worker:
        direct = server.new_database(given["POSTGRES_DB"])
        url = url.replace(address, f"@127.0.0.1:{server.port}/")
        with (
            Server("gateway", "--worker", worker.url, "--database", url, env=env),
            psycopg.connect(direct) as connection,
        ):
            owners = connection.execute("SELECT tableowner FROM pg_tables WHERE tablename = 'baton_usage'").fetchall()
    assert owners == [(given["POSTGRES_USER"],)]
