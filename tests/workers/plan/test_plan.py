"""Which devices each worker gets and sees, and what is said of those that none can use."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
from pydantic import ValidationError

from tests.support.devices import GIB, describe_machine, save_config
from tests.support.servers import environment
from workers.checkpoint import hub
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.devices import drivers, host, inventory, visibility
from workers.devices.drivers import Card
from workers.plan import plan
from workers.protocol.launch import Launch

CUDA, HIP, MASK, SELECTOR = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK", "ONEAPI_DEVICE_SELECTOR"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("1b")
    (folder / "model.safetensors").write_bytes(bytes(1000))  # planning reads only its size
    return save_config(folder, "1b")


@pytest.fixture(autouse=True)
def clean_environment(monkeypatch):
    for name in (*visibility.VARIABLES, "OMP_NUM_THREADS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(host, "cpu_quota", lambda: None)


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(
    ("backend", "inherited", "first", "others"),
    [
        ("cuda", {}, {CUDA: "0"}, {CUDA: "1,2"}),
        ("cuda", {CUDA: "5, 3,7"}, {CUDA: "5"}, {CUDA: "3,7"}),
        ("cuda", {CUDA: "GPU-aa,GPU-bb,GPU-cc"}, {CUDA: "GPU-aa"}, {CUDA: "GPU-bb,GPU-cc"}),
        ("cuda", {CUDA: "MIG-aa,MIG-GPU-b/1/0,MIG-cc"}, {CUDA: "MIG-aa"}, {CUDA: "MIG-GPU-b/1/0,MIG-cc"}),
        ("rocm", {HIP: "4,2,6", CUDA: "0"}, {HIP: "4", CUDA: "4"}, {HIP: "2,6", CUDA: "2,6"}),
        ("rocm", {"ROCR_VISIBLE_DEVICES": "4,5,6"}, {HIP: "0", CUDA: "0"}, {HIP: "1,2", CUDA: "1,2"}),
        ("xpu", {MASK: "1,2.0,2.1"}, {MASK: "1"}, {MASK: "2.0,2.1"}),
        ("xpu", {SELECTOR: "level_zero:1,3,4"}, {SELECTOR: "level_zero:1"}, {SELECTOR: "level_zero:3,4"}),
    ],
)
def test_workers_see_only_their_own_gpus(monkeypatch, model, backend, inherited, first, others):
    describe_machine(monkeypatch, 24, 24, 24, backend=backend)
    for name, value in inherited.items():
        monkeypatch.setenv(name, value)
    gpu = "xpu" if backend == "xpu" else "cuda"
    one, two, cpu = plan([ModelSettings(model=model, devices=f"{gpu}:0,{gpu}:1+{gpu}:2,cpu")])
    assert (one.environment, two.environment) == (first, others)
    assert two.labels == {f"{gpu}:0": f"{gpu}:1", f"{gpu}:1": f"{gpu}:2"}
    assert cpu.environment[CUDA] == cpu.environment[HIP] == "-1"


def test_maps_and_limits_are_renumbered_for_the_worker(monkeypatch, model):
    describe_machine(monkeypatch, 24, 24, 24, 24)
    limits = "cuda:0=1GiB,cuda:1=100%,cuda:3=8GiB"
    (launch,) = plan([ModelSettings(model=model, device_map='{"model": 3, "lm_head": 1}', max_memory=limits)])
    launch = Launch.model_validate_json(launch.model_dump_json())
    assert (launch.label, launch.environment) == ("cuda:3+cuda:1", {CUDA: "1,3"})
    assert launch.settings.device_map == {"model": "cuda:1", "lm_head": "cuda:0"}
    assert launch.settings.max_memory == {"cuda:0": 1.0, "cuda:1": 8 * GIB}
    assert [warning.split()[0] for warning in launch.warnings] == ["cuda:0", "cuda:2"]


def test_an_apple_gpu_is_used(monkeypatch, model):
    describe_machine(monkeypatch, 16, backend="mps")
    assert [(launch.label, launch.environment) for launch in plan([ModelSettings(model=model)])] == [("mps", {})]


@pytest.mark.parametrize("wrong", [{"devices": "cuda:0+cuda:2"}, {"device_map": "a=cuda:2"}, {"max_memory": "2=1GB"}])
def test_a_missing_device_is_named_before_any_download(monkeypatch, wrong):
    describe_machine(monkeypatch, 24, 24)
    monkeypatch.setattr(hub, "fetch", lambda *args: pytest.fail("a download began"))
    with pytest.raises(StartupError, match=r"no device cuda:2.*Choose from: cuda:0, cuda:1, cpu"):
        plan([ModelSettings(), ModelSettings(**wrong)])


@pytest.mark.parametrize(
    ("card", "backend", "hidden", "fix"),
    [
        (Card("cuda", "570.1"), "cpu", False, "CPU build: install the CUDA one"),
        (Card("xpu", "Linux"), "cuda", False, "CUDA build: install the XPU one"),
        (Card("cuda", None), "cuda", False, "--gpus all"),
        (Card("cuda", "470.1"), "cuda", False, "(470.1) may be too old"),
        (Card("cuda", "570.1"), "cuda", True, "CUDA_VISIBLE_DEVICES is '9'"),
    ],
)
def test_auto_warns_of_a_gpu_that_torch_cannot_use(monkeypatch, model, card, backend, hidden, fix):
    describe_machine(monkeypatch, backend=backend, cards=[card])
    if hidden:
        monkeypatch.setenv(CUDA, "9")
    (launch,) = plan([ModelSettings(model=model)])
    assert launch.label == "cpu"
    assert fix in launch.warnings[0]
    assert plan([ModelSettings(model=model, devices="cpu")])[0].warnings == []


def test_auto_skips_a_gpu_that_has_no_kernels_and_says_so(monkeypatch, model):
    cards = [Card("cuda", "570.1"), Card("xpu", "Linux", integrated=True)]
    describe_machine(monkeypatch, 24, 24, problem="no kernel image is available", cards=cards)
    (launch,) = plan([ModelSettings(model=model)])
    (warning,) = launch.warnings
    assert launch.label == "cuda:0"
    assert "cuda:1 is idle" in warning and "no kernel image" in warning


@pytest.mark.skipif(sys.platform != "linux", reason="PCI addresses hold colons, and a Mac has a GPU of its own")
def test_cards_are_found_on_the_pci_bus(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "pynvml", None)
    slots = {"00:01.0": ("0x8086", "0x060000"), "01:00.0": ("0x10de", "0x030200"), "02:00.0": ("0x1002", "0x120000")}
    slots["00:0b.0"] = ("0x8086", "0x120000")  # a laptop's NPU
    for slot, (vendor, kind) in slots.items():
        write(tmp_path / f"sys/bus/pci/devices/0000:{slot}", {"vendor": f"{vendor}\n", "class": f"{kind}\n"})
    write(tmp_path, {"dev/kfd": ""})
    found = [(card.backend, bool(card.driver)) for card in drivers.find_cards(tmp_path)]
    assert found == [("cuda", False), ("rocm", True)]


CGROUP_V2 = {
    "proc/self/cgroup": "0::/pod/app\n",
    "sys/fs/cgroup/pod/app/memory.max": "max\n",
    "sys/fs/cgroup/pod/app/memory.current": "100\n",
    "sys/fs/cgroup/pod/app/cpu.max": "max 100000\n",
    "sys/fs/cgroup/pod/memory.max": "1000\n",
    "sys/fs/cgroup/pod/memory.current": "700\n",
    "sys/fs/cgroup/pod/memory.stat": "anon 300\ninactive_file 400\n",
    "sys/fs/cgroup/pod/cpu.max": "250000 100000\n",
}
CGROUP_THROTTLED = CGROUP_V2 | {"sys/fs/cgroup/pod/memory.max": "max\n", "sys/fs/cgroup/pod/memory.high": "1000\n"}
CGROUP_V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "700\n",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 400\n",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "300000\n",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.mark.parametrize("files", [CGROUP_V2, CGROUP_THROTTLED, CGROUP_V1])
def test_a_containers_limits_are_read(monkeypatch, tmp_path, files):
    monkeypatch.undo()
    assert host.cpu_quota(tmp_path) is None
    write(tmp_path, files)
    assert (host.memory(tmp_path), host.cpu_quota(tmp_path)) == ((700, 1000), 3)


def test_cpu_workers_share_the_quota_and_the_memory(monkeypatch, model):
    monkeypatch.setattr(host, "cores", lambda: list(range(64)))
    monkeypatch.setattr(host, "cpu_quota", lambda: 8)
    monkeypatch.setattr(host, "memory", lambda: (10 * GIB, 16 * GIB))
    plain, staged = plan([ModelSettings(model=model, devices="cpu,cpu+cpu")])
    assert [launch.environment["OMP_NUM_THREADS"] for launch in (plain, staged)] == ["4", "2"]
    assert plain.memory == staged.memory == {"cpu": 5 * GIB}
    assert not set(plain.cores) & set(staged.cores)


def test_planning_for_cpus_imports_neither_torch_nor_transformers(model):
    code = (
        "import sys; from workers.plan import *; plan([ModelSettings(model=sys.argv[1], devices='cpu,cpu')]);"
        "print({'torch', 'transformers'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, model], env=environment(), text=True) == "set()\n"


@pytest.mark.parametrize(
    ("field", "written", "meant"),
    [
        ("max_memory", "8 GiB", 8 * GIB),
        ("max_memory", "80%", 0.8),
        ("max_memory", 0.5, 0.5),
        ("max_memory", '{"0": "8GB", "cpu": 0.5}', {"cuda:0": 8 * 10**9, "cpu": 0.5}),
        ("device_map", "=cpu, lm_head=DISK", {"": "cpu", "lm_head": "disk"}),
        ("device_map", {"model": {"layers": {"3": "disk"}}}, {"model.layers.3": "disk"}),
        ("device_map", "xpu", {"": "xpu:0"}),
        ("devices", "CUDA + cuda:1, 2", "cuda:0+cuda:1,cuda:2"),
    ],
)
def test_settings_as_people_write_them(field, written, meant):
    assert getattr(ModelSettings(**{field: written}), field) == meant


@pytest.mark.parametrize(
    ("field", "written", "complaint"),
    [
        ("max_memory", "120%", "not a size or a share"),
        ("max_memory", "8", "not a size or a share"),
        ("max_memory", "8B", "not a size or a share"),
        ("kv_memory", "0.5KB", "not a size"),
        ("device_map", "lm_head=ssd", "'ssd' is not a device; use disk, cpu"),
        ("device_map", "{lm_head: cpu}", "not JSON"),
        ("devices", "cuda:0+cpu", "use --device-map"),
        ("devices", "cuda+cuda:0", "twice"),
    ],
)
def test_bad_settings_are_explained(field, written, complaint):
    with pytest.raises(ValidationError, match=complaint):
        ModelSettings(**{field: written})


@pytest.mark.parametrize(("listed", "fix"), [("MIG-aa,MIG-bb", "`baton worker` for each"), ("0,9", "from 9 on")])
def test_a_listed_gpu_that_torch_does_not_see_is_reported(monkeypatch, model, listed, fix):
    describe_machine(monkeypatch, 24)
    monkeypatch.setenv(CUDA, listed)
    (launch,) = plan([ModelSettings(model=model)])
    assert fix in launch.warnings[0]
    with pytest.raises(StartupError, match=fix):
        plan([ModelSettings(model=model, devices="cuda:1")])


@pytest.mark.parametrize(
    ("major", "architecture", "native"),
    [
        (7, "Tesla T4", False),
        (8, "A100", True),
        (9, "gfx906:xnack-", False),
        (9, "gfx90a", True),
        (10, "gfx1030", False),
    ],
)
def test_which_gpus_have_bfloat16(major, architecture, native):
    assert inventory._has_bfloat16(SimpleNamespace(major=major, gcnArchName=architecture)) == native
