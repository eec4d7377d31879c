"""Compose and Kubernetes can ask for --split tensor, with the shared memory that NCCL needs."""

import shutil

import kubernetes_validate

from tests.deploy.containers import resolve
from tests.deploy.test_compose import baton, gpus, settings_of
from tests.deploy.test_kubernetes import FOLDER, container, kustomize, parsed, pod


def test_compose_gives_one_worker_all_the_gpus_and_shared_memory(tmp_path):
    (tmp_path / "baton.toml").write_text('[[models]]\nmodel = "some/model"\nsplit = "tensor"\n')
    result = baton("compose", "--gpus", 2, "--config", tmp_path / "baton.toml")
    assert result.exit_code == 0, result.output
    (tmp_path / "compose.yml").write_bytes(result.stdout_bytes)
    services = resolve(tmp_path / "compose.yml")
    assert gpus(services) == {"worker-gpu0-gpu1": ["0", "1"]}
    worker = services["worker-gpu0-gpu1"]
    assert int(worker["shm_size"]) == 2 * 2**30
    assert (settings_of(worker).split, settings_of(worker).devices) == ("tensor", "cuda:0+cuda:1")


def test_the_kubernetes_component_does_the_same(tmp_path):
    path = shutil.copytree(FOLDER.parent, tmp_path / "deploy") / "kubernetes/kustomization.yaml"
    path.write_text(path.read_text().replace("# - tensor-split", "- tensor-split"))
    objects = kustomize(path.parent)
    kubernetes_validate.validate(objects["Deployment", "worker"], "1.30", strict=True)
    worker, flags = container(objects, "worker"), parsed(objects, "worker")
    assert (flags["split"], flags["devices"]) == ("tensor", "cuda:0+cuda:1")
    assert worker["resources"]["limits"] == {"nvidia.com/gpu": 2}
    volumes = {each["name"]: each["emptyDir"] for each in pod(objects, "worker")["spec"]["volumes"]}
    mounted = {each["mountPath"]: volumes[each["name"]] for each in worker["volumeMounts"]}
    assert mounted["/dev/shm"]["medium"] == "Memory" and "/cache" in mounted
