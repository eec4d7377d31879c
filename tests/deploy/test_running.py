"""`docker compose up` as processes, with the gateway's image built afresh, and a real Prometheus watching."""

import ast
import json
import math
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import openai
import pytest
import yaml

from tests.deploy.containers import Project, Running, build, free_ports, resolve
from tests.support.programs import program
from tests.support.scripted import ScriptedWorker
from tests.support.servers import ROOT, eventually
from workers.common.settings import DEFAULT_MODEL

pytestmark = pytest.mark.slow

DASHBOARD = json.loads((ROOT / "deploy/grafana/dashboards/baton.json").read_text())
QUERIES = [(panel["title"], target["expr"]) for panel in DASHBOARD["panels"] for target in panel.get("targets", [])]
ADAPTER = yaml.safe_load((ROOT / "deploy/kubernetes/monitoring/adapter-values.yaml").read_text())
HELD = 3  # streams that each gateway keeps open


def programs(folder):
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    services = resolve(ROOT / "docker-compose.yml")
    folder = tmp_path_factory.mktemp("compose")
    volumes = {"secrets": tmp_path_factory.mktemp("secrets"), "models": Path.home() / ".cache"}  # saves a download
    volumes["data"] = tmp_path_factory.mktemp("data")
    (home := folder / "home").mkdir()
    images = {
        "gateway": programs(build("gateway", folder)) | {"HOME": str(home), "XDG_CACHE_HOME": str(home / ".cache")},
        "worker": programs(Path(sys.executable).parent) | {"PYTHONPATH": str(ROOT)},
    }
    project = Project(services, folder, volumes, images)
    with project.start("setup") as setup:
        assert setup.process.wait() == 0
        project.banner = setup.log.replace(str(volumes["secrets"]), "/secrets")  # as a container would say it
    command = re.search(r"docker compose exec (.*)", project.banner)[1]
    project.key = project.exec(*command.split()).stdout.strip()
    project.url = f"http://127.0.0.1:{project.ports[str(services['gateway']['ports'][0]['target'])]}"
    with project.start("gateway") as gateway:
        gateway.wait_for("Listening on")
        project.early_checks = [project.check_health(name) for name in ("gateway", "worker-cpu")]
        with project.start("worker-cpu") as worker:
            worker.wait_for("Worker ready")
            project.wait_until_healthy("worker-cpu", worker)
            project.wait_until_healthy("gateway", gateway)
            yield project
            for service in (gateway, worker):  # as `docker compose down` does
                service.process.terminate()
                assert service.process.wait(int(services["gateway"]["stop_grace_period"].removesuffix("s"))) == 0


def connect(url, key):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, max_retries=0)


@pytest.fixture
def client(project):
    with connect(project.url, project.key) as client:
        yield client


def chat(client, model=DEFAULT_MODEL, text="What is the capital of France?", **options):
    return client.chat.completions.create(model=model, messages=[{"role": "user", "content": text}], **options)


def test_the_first_start_makes_a_key_and_streams_an_answer(project, client):
    assert "ON THE CPU" in project.banner and "baton compose" in project.banner and project.key not in project.banner
    chunks = list(chat(client, stream=True, temperature=0, max_tokens=12))
    assert len(chunks) > 2 and "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="a-guess"))
    assert httpx.get(f"http://127.0.0.1:{project.ports['8001']}/handshake", trust_env=False).status_code == 401
    assert list((project.folder / "home").iterdir()) == []  # in a pod, a gateway can write only to /tmp
    assert list(project.volumes["data"].iterdir()) == []  # no database is named


def test_without_torch_the_gateway_checks_a_schema_and_calls_a_tool(project, client):
    schema = {"type": "object", "properties": {"city": {"enum": ["Paris"]}}, "required": ["city"]}
    tools = [
        {"type": "function", "function": {"name": "visit", "parameters": schema | {"additionalProperties": False}}}
    ]
    choice = {"type": "function", "function": {"name": "visit"}}
    reply = chat(client, tools=tools, tool_choice=choice, temperature=0, max_tokens=60)
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments) == {"city": "Paris"}


def test_the_image_serves_the_console_and_runs_baton_status(project):
    assert httpx.get(project.url, trust_env=False).headers["content-type"].startswith("text/html")
    done = project.exec("gateway", "baton", "with-secrets", "/secrets", "status", "--url=http://gateway:8000")
    assert done.returncode == 0 and "ready" in done.stdout, done.stderr


def test_health_checks_fail_until_there_is_a_worker(project):
    gateway, worker = project.early_checks
    assert (gateway.returncode, worker.returncode) == (1, 1)
    assert "answered 503" in gateway.stderr and "gave no answer" in worker.stderr


def test_the_gateway_image_has_no_torch_and_all_that_the_gateway_imports(project):
    """Imports inside functions too, which no start-up would show."""
    wanted = set()
    for path in [*ROOT.glob("gateway/**/*.py"), *ROOT.glob("workers/protocol/*.py"), *ROOT.glob("workers/common/*.py")]:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                wanted |= {node.module} if isinstance(node, ast.ImportFrom) else {each.name for each in node.names}
    wanted = {name for name in wanted if name.partition(".")[0] not in {"workers", *sys.stdlib_module_names}}
    done = project.exec("gateway", "python", "-c", f"import {', '.join(wanted)}; print(gateway.__file__)")
    assert done.stdout.startswith(str(project.folder)), done.stderr
    assert "No module named 'torch'" in project.exec("gateway", "python", "-c", "import torch").stderr


def test_the_installed_package_has_its_data_files(project):
    (installed,) = project.folder.glob("venv/lib/*/site-packages")
    files = [path for name in ("gateway", "workers") for path in (ROOT / name).rglob("*") if path.is_file()]
    names = [path.relative_to(ROOT) for path in files if "__pycache__" not in path.parts]
    assert [name for name in names if not (installed / name).exists()] == []


class Prometheus(Running):
    def __init__(self, folder, secrets, targets):
        config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text().replace("/secrets", secrets))
        config["global"] = {"scrape_interval": "2s", "evaluation_interval": "2s"}
        config["scrape_configs"][0]["static_configs"] = [{"targets": targets}]
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        (folder / "alerts.yml").symlink_to(ROOT / "deploy/prometheus/alerts.yml")
        address = f"127.0.0.1:{free_ports(1)[0]}"
        self.http = httpx.Client(base_url=f"http://{address}/api/v1", trust_env=False, timeout=60)
        super().__init__([program("prometheus"), *self._flags(folder, address)])

    def __exit__(self, *exception):
        self.http.close()
        super().__exit__(*exception)

    @staticmethod
    def _flags(folder, address):
        return [
            f"--config.file={folder}/prometheus.yml",
            f"--storage.tsdb.path={folder}/data",
            f"--web.listen-address={address}",
        ]

    def values(self, query):
        query = query.replace("$model", ".*").replace("$__rate_interval", "5m")
        reply = self.http.get("/query", params={"query": query}).json()
        assert reply["status"] == "success", reply
        return [float(each["value"][1]) for each in reply["data"]["result"]]


@pytest.fixture(scope="module")
def prometheus(project, tmp_path_factory):
    """It scrapes two gateways, which share the real worker and a scripted one, and both have answers running."""
    secrets = project.volumes["secrets"]
    with ExitStack() as stack:
        env = {"BATON_WORKER_SECRET": (secrets / "worker-secret").read_text().strip()}
        scripted = stack.enter_context(ScriptedWorker(0.1, env=env))
        arguments = ("--port=0", f"--worker={scripted.url}")
        gateways = [stack.enter_context(project.start("gateway", *arguments)) for _ in range(2)]
        urls = [gateway.wait_for(r"Listening on (\S+)\n")[1] for gateway in gateways]
        targets = [url.removeprefix("http://") for url in urls]
        prometheus = stack.enter_context(Prometheus(tmp_path_factory.mktemp("prometheus"), str(secrets), targets))
        prometheus.wait_for("Server is ready")
        eventually(lambda: prometheus.values("baton_worker_up") == [1] * 4)
        for url in urls:
            client = stack.enter_context(connect(url, project.key))
            for _ in range(HELD):
                stack.enter_context(chat(client, "scripted", "Count.", stream=True))
            chat(client, max_tokens=4)
        eventually(lambda: prometheus.values("sum by (instance) (baton_request_success_total)") == [1, 1])
        eventually(lambda: prometheus.values("sum by (instance) (baton_num_requests_running)") == [2 * HELD] * 2)
        prometheus.page = httpx.get(f"{urls[0]}/metrics", headers={"x-api-key": project.key}, trust_env=False).text
        yield prometheus


def test_promtool_passes_the_metrics(prometheus):
    done = subprocess.run(
        [program("promtool"), "check", "metrics"], input=prometheus.page, text=True, capture_output=True
    )
    assert (done.returncode, done.stderr) == (0, "")


def test_every_dashboard_query_returns_data(prometheus):
    assert len(QUERIES) > 30
    for _, query in QUERIES:
        eventually(lambda query=query: (values := prometheus.values(query)) and all(map(math.isfinite, values)), 30)


def test_the_rules_run_and_they_and_the_docs_name_real_series(prometheus):
    (group,) = prometheus.http.get("/rules").json()["data"]["groups"]
    assert {(rule["health"], rule["state"] == "firing") for rule in group["rules"]} == {("ok", False)}
    for name in set(re.findall(r"baton_\w+", " ".join(rule["query"] for rule in group["rules"]))):
        assert prometheus.values(name), name
    documented = re.findall(r"`(\w+)`", (ROOT / "docs/monitoring.md").read_text())
    assert set(re.findall(r"# TYPE baton_(\w+)", prometheus.page)) - set(documented) == set()


def test_two_gateways_count_each_worker_once(prometheus):
    first = dict(reversed(QUERIES))
    assert prometheus.values("sum(baton_num_requests_running)") == [4 * HELD]  # the mistake to avoid
    assert prometheus.values(first["Running"]) == [2 * HELD]
    assert prometheus.values(first["Ready workers"]) == [2]
    (tokens,) = prometheus.values(first["Tokens generated a second"])
    each = prometheus.values("sum by (instance) (rate(baton_generation_tokens_total[5m]))")
    assert min(each) / 1.5 < tokens < max(each) * 1.5

    of_workers = set(re.findall(r"^(baton_\w+)\{.*worker=", prometheus.page, re.MULTILINE))
    for _, query in QUERIES:
        bare = re.sub(r"max by \(worker(, device)?\) \((rate\()?baton_", "", query)
        assert not of_workers & set(re.findall(r"baton_\w+", bare)), query


def test_the_autoscaler_gets_the_fleets_totals(prometheus):
    (rule,) = ADAPTER["rules"]["external"]
    scaler = yaml.safe_load((ROOT / "deploy/kubernetes/autoscaler.yaml").read_text())
    names = [metric["external"]["metric"]["name"] for metric in scaler["spec"]["metrics"]]
    offered = prometheus.http.get("/series", params={"match[]": rule["seriesQuery"]}).json()["data"]
    assert {each["__name__"] for each in offered} == set(names)
    totals = [prometheus.values(rule["metricsQuery"].replace("<<.Series>>", name)) for name in names]
    assert totals == [[0], [2 * HELD]]
