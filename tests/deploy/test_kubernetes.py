"""The manifests, built by kubectl and held to Kubernetes' API types and to Baton's own commands."""

import copy
import shutil
import subprocess

import kubernetes_validate
import pytest
import yaml

from gateway.cli.main import main
from gateway.config import ServerSettings
from gateway.supervisor.discovery import parse_source
from tests.support.programs import program
from tests.support.servers import ROOT
from workers.common.units import parse_size

FOLDER = ROOT / "deploy/kubernetes"


@pytest.fixture(scope="module")
def objects():
    return kustomize(FOLDER)


def kustomize(folder):
    built = subprocess.run([program("kubectl"), "kustomize", folder], capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(built.stdout)}


def pod(objects, name):
    return objects["Deployment", name]["spec"]["template"]


def container(objects, name):
    return pod(objects, name)["spec"]["containers"][0]


def selected(objects, labels):
    names = [name for kind, name in objects if kind == "Deployment"]
    return [name for name in names if labels.items() <= pod(objects, name)["metadata"]["labels"].items()]


def parsed(objects, name):
    """The container's settings, as Baton's own command reads them."""
    command, *args = container(objects, name)["args"]
    variables = objects["ConfigMap", container(objects, name)["envFrom"][0]["configMapRef"]["name"]]["data"]
    assert variables.keys() <= {each.envvar for each in main.commands["serve"].params}
    with pytest.MonkeyPatch.context() as patch:
        for variable, value in variables.items():
            patch.setenv(variable, value)
        return main.commands[command].make_context(command, args).params


@pytest.mark.parametrize("version", ["1.30", "1.37"])
def test_every_object_fits_the_api_and_an_unknown_field_would_not(objects, version):
    for each in objects.values():
        assert kubernetes_validate.validate(each, version, strict=True) == version
    broken = copy.deepcopy(objects)
    container(broken, "worker")["livenessProbe"]["timeoutSecond"] = 5
    with pytest.raises(kubernetes_validate.ValidationError, match="timeoutSecond"):
        kubernetes_validate.validate(broken["Deployment", "worker"], version, strict=True)


def test_selectors_pick_the_right_pods(objects):
    for service, name in {"baton": "gateway", "gateways": "gateway", "workers": "worker"}.items():
        assert selected(objects, objects["Service", service]["spec"]["selector"]) == [name]
    for name in ("gateway", "worker"):
        for kind, field in {
            "Deployment": "selector",
            "PodDisruptionBudget": "selector",
            "NetworkPolicy": "podSelector",
        }.items():
            assert selected(objects, objects[kind, name]["spec"][field]["matchLabels"]) == [name]
    (rule,) = objects["NetworkPolicy", "worker"]["spec"]["ingress"]
    assert [selected(objects, peer["podSelector"]["matchLabels"]) for peer in rule["from"]] == [["gateway"]]


@pytest.mark.parametrize("name", ["gateway", "worker"])
def test_ports_and_grace_agree_with_the_command(objects, name):
    settings, own = parsed(objects, name), container(objects, name)
    port = int(settings["port"])
    assert own["ports"] == [{"name": "http", "containerPort": port}]
    assert objects["NetworkPolicy", name]["spec"]["ingress"][0]["ports"] == [{"port": port}]
    wait = own["lifecycle"]["preStop"]["sleep"]["seconds"] if "lifecycle" in own else 0
    timeout = float(settings.get("shutdown_timeout") or ServerSettings().shutdown_timeout)
    assert pod(objects, name)["spec"]["terminationGracePeriodSeconds"] > wait + timeout


def test_a_rollout_waits_as_long_as_a_worker_may_load(objects):
    probe = container(objects, "worker")["startupProbe"]
    for name in ("gateway", "worker"):
        deadline = objects["Deployment", name]["spec"].get("progressDeadlineSeconds", 600)
        assert deadline > probe["periodSeconds"] * probe["failureThreshold"]


def old_workers_kept(objects, replicas):
    """Kubernetes stops a ready old pod only while more than this many pods are ready."""
    limit = objects["Deployment", "worker"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"]
    return replicas - (limit if isinstance(limit, int) else replicas * int(limit.removesuffix("%")) // 100)


def test_a_rollout_frees_the_only_gpu_however_many_workers_are_pending(objects):
    scale = objects["HorizontalPodAutoscaler", "worker"]["spec"]
    for replicas in range(scale["minReplicas"], scale["maxReplicas"] + 1):
        assert old_workers_kept(objects, replicas) == 0


def test_without_the_patch_a_rollout_replaces_one_worker_at_a_time(tmp_path):
    path = shutil.copytree(ROOT / "deploy", tmp_path / "deploy") / "kubernetes/kustomization.yaml"
    path.write_text(path.read_text().replace("patches:", "# patches:"))
    patched = kustomize(path.parent)
    assert old_workers_kept(patched, 4) == 3
    assert patched["Deployment", "worker"]["spec"]["strategy"]["rollingUpdate"]["maxSurge"] == 0  # needs no spare GPU


def test_a_worker_asks_for_the_disk_that_its_model_takes(objects):
    request = container(objects, "worker")["resources"]["requests"]["ephemeral-storage"]
    assert parse_size(f"{request}B") > 2 * 8e9


def test_gateways_find_workers_and_prometheus_finds_gateways(objects):
    (source,) = parsed(objects, "gateway")["urls"]
    assert parse_source(source) == f"dns+http://workers:{parsed(objects, 'worker')['port']}"
    files = objects["ConfigMap", pod(objects, "prometheus")["spec"]["volumes"][0]["configMap"]["name"]]["data"]
    config = yaml.safe_load(files["prometheus.yml"])
    assert [files[name] for name in config["rule_files"]] == [(ROOT / "deploy/prometheus/alerts.yml").read_text()]
    for service in ("workers", *config["scrape_configs"][0]["dns_sd_configs"][0]["names"]):
        assert objects["Service", service]["spec"]["clusterIP"] == "None"
    assert objects["Service", "baton"]["spec"]["sessionAffinity"] == "ClientIP"
    assert container(objects, "worker")["resources"]["limits"] == {"nvidia.com/gpu": 1}
