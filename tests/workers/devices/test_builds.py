"""Which build of torch a machine needs, as `scripts/install`, `baton doctor` and start-up tell it."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pynvml
import pytest
import torch

from tests.support.devices import describe_machine, save_config
from tests.support.nvml import DRIVER_MISMATCH, nvidia_driver
from tests.support.servers import ROOT, baton, environment
from workers.common.settings import ModelSettings
from workers.devices import drivers, inventory
from workers.devices.drivers import Card, Gpu
from workers.plan import doctor, plan

K80, V100, L4, H100, B200 = ("K80", 37), ("V100", 70), ("L4", 89), ("H100", 90), ("B200", 100)
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="Arm's builds have other architectures")


def card(driver, *gpus):
    return Card("cuda", driver, gpus=tuple(Gpu(*each) for each in gpus))


@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch's table is of its own release")
@pytest.mark.parametrize("processor", ["x86_64", "aarch64"])
@pytest.mark.parametrize("build", drivers.CUDA_BUILDS)
def test_the_architectures_agree_with_torchs_own_table(monkeypatch, build, processor):
    monkeypatch.setattr(platform, "machine", lambda: processor)
    compiled = torch.cuda.PYTORCH_RELEASES_CODE_CC[f"{build[2:-1]}.{build[-1]}"][processor]
    for architecture in {37, *torch.cuda.DEVICE_REQUIREMENT} - {101}:  # that was renamed 110
        runs = any(torch.cuda._code_compatible_with_device(architecture, each) for each in compiled)
        assert (drivers.mismatches(card("999.1", ("GPU", architecture)), build) == []) == runs, architecture


@on_x86
@pytest.mark.parametrize(
    ("cards", "said", "goes_on"),
    [
        ([card("580.65.06", H100, L4)], None, True),
        ([card("575.57", H100)], "needs driver 580 or later, not 575.57. Take the cu126 build", False),
        ([card("580.65", V100)], "no kernels for V100 (sm_70). Take the cu126 build", False),
        ([card("570.1", B200)], "Update the driver to 580 or later, and take the cu130 build", False),
        ([card("470.1", V100)], "Update the driver to 525 or later, and take the cu126 build", False),
        ([card("470.1", K80)], "take the cpu build", False),
        ([card("580.65", V100, H100)], "Take the cu126 build", True),
        ([Card("cuda", None)], "driver can't be reached", True),
        ([Card("rocm", "Linux")], "install the ROCM one", True),
        ([Card("xpu", "Linux", integrated=True)], "take the cpu build", True),
        ([], "several GB of CUDA", True),
    ],
)
def test_the_usual_build_is_judged_before_it_is_downloaded(cards, said, goes_on):
    notices, go_on = drivers.check_install(cards, drivers.USUAL_BUILD, chosen=False)
    assert ([said in notice for notice in notices], go_on) == ([True] if said else [], goes_on), notices
    assert drivers.check_install(cards, drivers.USUAL_BUILD, chosen=True)[1]


def test_start_up_names_the_build_that_an_old_driver_needs(monkeypatch, tmp_path):
    describe_machine(monkeypatch, cards=[card("550.54", H100)])
    monkeypatch.setattr(inventory, "cuda_build", lambda: "cu130")
    (launch,) = plan([ModelSettings(model=save_config(tmp_path, "1b"))])
    assert "needs driver 580 or later, not 550.54. Take the cu126 build" in launch.warnings[0]


def examine():
    lines = []
    doctor.examine([], lines.append)
    return "\n".join(lines)


@on_x86
def test_doctor_names_the_build_for_a_gpu_that_torch_sees_and_has_no_kernels_for(monkeypatch):
    describe_machine(monkeypatch, 32, cards=[card("580.65", V100)], problem="no kernel image is available")
    monkeypatch.setattr(inventory, "cuda_build", lambda: "cu130")
    assert "WARNING: The cu130 build of torch has no kernels for V100 (sm_70). Take the cu126 build" in examine()


def test_doctor_asks_nvml(tmp_path):
    output = baton("doctor", env=nvidia_driver(tmp_path, "550.54", H100, L4)).stdout
    assert "NVIDIA driver: 550.54\n  H100 (sm_90)\n  L4 (sm_89)\n" in output
    assert "Take the cu126 build" in output


def test_a_driver_that_does_not_work_is_told_from_one_that_is_missing(tmp_path):
    (slot := tmp_path / "sys/bus/pci/devices/gpu").mkdir(parents=True)
    (slot / "vendor").write_text("0x10de")
    (slot / "class").write_text("0x030200")
    code = "from workers.devices.drivers import *; print(unusable(find_cards(Path(sys.argv[1])), 'cuda', False))"
    env = environment(nvidia_driver(tmp_path, "580.65", H100, status=DRIVER_MISMATCH))
    said = subprocess.check_output([sys.executable, "-c", code, tmp_path], env=env, text=True)
    assert "version mismatch): reboot" in said


@pytest.mark.parametrize(
    ("variables", "has_headers", "said"),
    [
        ({}, True, "with the Python headers"),
        ({}, False, "has no Python.h. Install"),
        ({"PATH": ""}, True, "none found. Install gcc"),
        ({"CC": "ccache gcc"}, True, "name one program in CC"),
        ({"CC": "false"}, True, "can't build a Python extension"),
    ],
)
def test_doctor_tries_the_compiler_that_triton_would(monkeypatch, tmp_path, variables, has_headers, said):
    pytest.importorskip("triton")
    describe_machine(monkeypatch, 80, cards=[card("580.65", H100)])
    monkeypatch.delenv("CC", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    if not has_headers:
        monkeypatch.setattr(sysconfig, "get_path", lambda *_: str(tmp_path))
    output = examine()
    assert said in output
    assert ("WARNING: Triton can't run" in output) == bool(variables or not has_headers)


def write_wheel(folder, name, version, requires=(), files=None):
    folder.mkdir(parents=True, exist_ok=True)
    stem = f"{name.replace('-', '_')}-{version}"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    files = (files or {}) | {
        f"{stem}.dist-info/METADATA": "\n".join(metadata + [f"Requires-Dist: {each}" for each in requires]),
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
        wheel.writestr(f"{stem}.dist-info/RECORD", "".join(f"{path},,\n" for path in files))
    (folder / "index.html").write_text("".join(f'<a href="{each.name}">.</a>' for each in folder.glob("*.whl")))


BACKEND = """
import shutil
def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    return shutil.copy("baton-1-py3-none-any.whl", wheel_directory).rpartition("/")[2]
"""


@pytest.fixture
def clone(tmp_path):
    """The real scripts and pip, with indexes that are folders of tiny wheels."""
    folder = tmp_path / "clone"
    shutil.copytree(ROOT / "scripts", folder / "scripts")
    shutil.copytree(ROOT / "workers", folder / "workers", ignore=shutil.ignore_patterns("__pycache__"))
    (folder / "constraints.txt").write_text("torch==2.13.0\n")
    (folder / "pyproject.toml").write_text('[build-system]\nrequires=[]\nbuild-backend="own"\nbackend-path=["."]')
    (folder / "own.py").write_text(BACKEND)
    write_wheel(folder, "baton", "1", ["torch"])
    usual = tmp_path / "usual"
    write_wheel(usual / "nvidia-ml-py", "nvidia-ml-py", "13", files={"pynvml.py": Path(pynvml.__file__).read_text()})
    for cuda in ("12", "13"):
        write_wheel(usual / f"nvidia-cudnn-cu{cuda}", f"nvidia-cudnn-cu{cuda}", "9", files={"cudnn.txt": cuda})
    write_wheel(usual / "torch", "torch", "2.13.0", ["nvidia-cudnn-cu13"])
    write_wheel(tmp_path / "cu126/torch", "torch", "2.13.0+cu126", ["nvidia-cudnn-cu12"])
    shutil.copytree(usual / "nvidia-cudnn-cu12", tmp_path / "cu126/nvidia-cudnn-cu12")  # as the real index has it
    return folder


def run(clone, script, **variables):
    """What the script did, and the torch and cuDNN that it left."""
    env = {name: value for name, value in os.environ.items() if not name.startswith(("PIP_", "TORCH_", "PYTHONPATH"))}
    env |= {"PYTHON": sys.executable, "PIP_CONFIG_FILE": os.devnull, "PIP_DISABLE_PIP_VERSION_CHECK": "1"}
    env |= {"PIP_INDEX_URL": (clone.parent / "usual").as_uri()} | variables
    done = subprocess.run([clone / "scripts" / script], env=env, capture_output=True, text=True)
    found = [path.stem for path in clone.glob(".venv/lib/*/site-packages/torch-*")]
    return done, found + [path.read_text() for path in clone.glob(".venv/lib/*/site-packages/cudnn.txt")]


@pytest.mark.slow
def test_an_old_driver_stops_the_install_until_a_build_is_chosen(clone, tmp_path):
    machine, cu126 = nvidia_driver(tmp_path, "550.54", H100), (tmp_path / "cu126").as_uri()
    done, installed = run(clone, "serve", **machine)
    assert (done.returncode, installed) == (1, []) and "Take the cu126 build" in done.stderr

    done, installed = run(clone, "install", TORCH_INDEX=cu126, **machine)
    assert (done.returncode, done.stderr, installed) == (0, "", ["torch-2.13.0+cu126", "12"])
    assert run(clone, "install", **machine)[0].stdout == ""  # it is remembered, and nothing is done

    (clone / "constraints.txt").write_text("torch==2.13.1\n")
    write_wheel(tmp_path / "usual/torch", "torch", "2.13.1", ["nvidia-cudnn-cu13"])
    write_wheel(tmp_path / "cu126/torch", "torch", "2.13.1+cu126", ["nvidia-cudnn-cu12"])
    assert run(clone, "install", **machine)[1] == ["torch-2.13.1+cu126", "12"]

    done, installed = run(clone, "install", TORCH_INDEX="", **machine)
    assert (done.returncode, installed) == (0, ["torch-2.13.1", "13"]) and "needs driver 580" in done.stderr
    assert run(clone, "install", TORCH_INDEX=cu126, **machine)[1] == ["torch-2.13.1+cu126", "12"]

    done, installed = run(clone, "install", TORCH_INDEX=(tmp_path / "missing/cpu").as_uri(), **machine)
    assert (done.returncode, installed) == (1, ["torch-2.13.1+cu126", "12"])
    assert "which is no URL" in run(clone, "install", TORCH_INDEX="cpu")[0].stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or bool(drivers.find_cards()), reason="needs Linux with no GPU")
def test_a_machine_with_no_gpu_is_told_and_goes_on(clone):
    done, installed = run(clone, "install")
    assert (done.returncode, installed) == (0, ["torch-2.13.0", "13"]) and "take the cpu build" in done.stderr
