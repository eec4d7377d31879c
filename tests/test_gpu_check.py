"""scripts/gpu-check's own workings, on real processes that pass, fail, skip, hang and crash."""

import math
import re
import subprocess
import sys
import time
import tomllib
from dataclasses import replace

import psutil
import pytest

from benchmarks.gpu_check import report, wheels
from benchmarks.gpu_check.__main__ import child_environment
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.parts import GIB, Part, make_parts, pytest_arguments
from benchmarks.gpu_check.runner import run_parts
from tests.support.servers import ROOT, environment, eventually

H100 = Device("cuda:0", "H100", "580", "2.11.0", 1, 78 * GIB, 3e12, 8e14)
FILES = {
    "crashes": """
import os, pathlib, subprocess, sys, time
def test_dies():
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"])
    pathlib.Path(__file__).with_name("orphan").write_text(str(child.pid))
    time.sleep(1)
    os.kill(os.getpid(), 9)
""",
    "fails": "def test_first(): raise ValueError('the cause')\ndef test_second(): assert 0\ndef test_good(): pass",
    "skips": "import pytest\ndef test_good(): pass\ndef test_other(): pytest.skip('no card')",
    "lacks": "import a_module_that_is_missing",
    "empty": "",
    "exits": "import os\ndef test_good(): pass\ndef test_quits(): os._exit(0)",
    "passes": "def test_good(record_property): record_property('error', 0.5)",
}


def run(parts, folder, seconds=math.inf, jobs=1, gpu_bytes=math.inf):
    variables = child_environment(folder, rehearsal=False)
    return {
        each.name: each for each in run_parts(parts, folder, variables, time.monotonic() + seconds, jobs, gpu_bytes)
    }


def script(name, code, **fields):
    return Part(name, ["-c", code], **fields)


def gpu_check(*arguments):
    variables = environment({"PYTHON": sys.executable, "CUDA_VISIBLE_DEVICES": "-1"})
    return subprocess.run([ROOT / "scripts/gpu-check", *arguments], env=variables, capture_output=True, text=True)


@pytest.mark.slow
def test_only_a_part_whose_every_test_passed_is_passed_and_none_stops_the_rest(tmp_path):
    for name, code in FILES.items():
        (tmp_path / f"test_{name}.py").write_text(code)
    results = run([Part(name, pytest_arguments(str(tmp_path / f"test_{name}.py"))) for name in FILES], tmp_path, jobs=2)
    assert {name: result.status for name, result in results.items()} == {
        **dict.fromkeys(["fails", "lacks", "empty", "exits"], "failed"),
        "crashes": "crashed",
        "skips": "skipped",
        "passes": "passed",
    }
    assert results["fails"].causes == ["test_first: ValueError: the cause"]
    assert results["fails"].summary == "1 passed, 2 failed"
    assert results["skips"].causes == ["test_other: no card"]
    assert "a_module_that_is_missing" in results["lacks"].causes[0]
    assert "test_dies" in results["crashes"].causes[0]
    assert results["passes"].figures == ["error: 0.5"]
    assert "1 of 7 parts passed" in report.render([], list(results.values()), [], 0)

    def orphan_is_gone():
        try:
            return psutil.Process(int((tmp_path / "orphan").read_text())).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(orphan_is_gone, 30)


@pytest.mark.slow
def test_a_warning_fails_the_projects_tests_but_no_part(tmp_path):
    (file := tmp_path / "test_warns.py").write_text("import warnings\ndef test_it(): warnings.warn('an old driver')")
    part = Part("warns", pytest_arguments("-c", str(ROOT / "pyproject.toml"), str(file)))
    strict = Part("strict", [each for each in part.arguments if each not in ("-o", "filterwarnings=default")])
    assert [result.status for result in run([part, strict], tmp_path).values()] == ["passed", "failed"]


def test_a_hang_keeps_its_figures_and_leaves_the_benchmark_its_time(tmp_path):
    hangs = script("hangs", "import time; print('5 tokens/s'); time.sleep(120)")
    parts = [hangs, script("late", "pass"), script("benchmark", "pass", reserve=600)]
    results = run(parts, tmp_path, seconds=602)
    assert [result.status for result in results.values()] == ["timed out", "not run", "passed"]
    assert results["hangs"].figures == ["5 tokens/s"]
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("fields", [{"gpu_bytes": 6 * GIB}, {"reserve": 1}], ids=str)
def test_parts_that_cannot_share_the_card_take_turns(tmp_path, fields):
    lock = repr(str(tmp_path / "lock"))
    first = script("first", f"import os, time; os.mkdir({lock}); time.sleep(0.5); os.rmdir({lock})", **fields)
    results = run([first, replace(first, name="second")], tmp_path, jobs=2, gpu_bytes=10 * GIB)
    assert [result.status for result in results.values()] == ["passed", "passed"]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("No file '/home/ada l/models/x.json'", "No file '.../x.json'"),
        ("in /home/ada l", "in .../~"),
        (f"{ROOT}/workers/server/app.py:3 and /srv/team/lib.so", "workers/server/app.py:3 and .../lib.so"),
        ("sent hunter22 to https://ada:pw@hub.example/a/b", "sent <secret> to https://<secret>hub.example/a/b"),
        ("POST /v1/chat/completions at 5 GB/s", "POST /v1/chat/completions at 5 GB/s"),
    ],
)
def test_the_report_has_no_private_path_or_secret(text, expected):
    assert report.redact(text, {"HOME": "/home/ada l", "HF_TOKEN": "hunter22"}) == expected


@pytest.mark.slow
def test_with_no_gpu_it_says_so_and_runs_nothing(tmp_path):
    done = gpu_check("--log", tmp_path / "log")
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "sees no CUDA GPU" in done.stderr and "--rehearse" in done.stderr


def test_an_unknown_part_is_refused_with_the_choices():
    done = gpu_check("bfloat")
    assert done.returncode == 2 and "no part 'bfloat'" in done.stderr and "bfloat16" in done.stderr


def test_the_parts_name_exactly_the_files_that_have_gpu_tests():
    named = {each.partition("::")[0] for part in make_parts(H100, 16) for each in part.arguments if ".py" in each}
    files = [file for file in (ROOT / "tests").rglob("test_*.py") if re.search(r"mark\.gpu\b", file.read_text())]
    assert named == {file.relative_to(ROOT).as_posix() for file in files}


def test_every_wheel_is_pinned_and_every_dependency_is_a_wheel_or_the_hosts():
    def names(lines):
        return {re.match(r"[\w-]*", line)[0] for line in lines}

    assert names((ROOT / "constraints.txt").read_text().splitlines()) >= set(wheels.PACKAGES)
    needed = names(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    page = (ROOT / "docs/gpu-check.md").read_text()
    assert [name for name in needed - set(wheels.PACKAGES) if f"`{name}`" not in page] == []
