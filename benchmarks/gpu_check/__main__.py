"""Runs Baton's GPU tests and then its benchmark, with no network and no weights, and prints a short report.

The exit status is 0 if every part passed, 1 if any did not, and 2 if the check could not start.
"""

import argparse
import importlib.util
import json
import math
import os
import signal
import sys
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from benchmarks.gpu_check import REHEARSAL_VARIABLE, ROOT, CheckError, wheels
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.parts import Part, make_parts

MINUTES = 8
SPARE_SECONDS = 15  # for killing what is late, and removing its files
GPU_SHARE = 0.9
HOST_MODULES = ("torch", "psutil", "pytest", "pytest_timeout", "xdist", "hypothesis")
NAMES = [part.name for part in make_parts(Device("cpu", "", "", "", 0, 0, 0, 0), cores=1)]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help=f"run only these: {', '.join(NAMES)}")
    add("--rehearse", action="store_true", help="run on the CPU, at smaller sizes")
    add("--minutes", type=float, default=MINUTES, help="the time limit; each part's scales with it (default: 8)")
    add("--wheels", type=Path, metavar="FOLDER", help="put these before Python's own packages (default: see the docs)")
    add("--log", type=Path, default=ROOT / "build/gpu-check.log", help="for all output (default: build/gpu-check.log)")
    options = parser.parse_args()
    if unknown := [name for name in options.parts if name not in NAMES]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(NAMES)}.")
    if not 0 < options.minutes < math.inf:
        parser.error("--minutes must be a number above 0.")
    return options


def child_environment(site: Path, rehearsal: bool) -> dict[str, str]:
    """The caller's, less what would change the tests or the servers that they start."""
    ours = ("BATON_", "PYTEST_", "GPU_CHECK_", "TRITON_INTERPRET")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    environment |= {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), str(site), os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "HF_HUB_OFFLINE": "1",
    }
    return environment | ({REHEARSAL_VARIABLE: "1", "CUDA_VISIBLE_DEVICES": "-1"} if rehearsal else {})


def check(options: argparse.Namespace, scratch: Path) -> bool:
    began, scale = time.monotonic(), options.minutes / MINUTES
    if missing := [name for name in HOST_MODULES if importlib.util.find_spec(name) is None]:
        raise CheckError(
            f"This Python lacks {', '.join(missing)}. Run `scripts/install test`, or name another in PYTHON."
        )
    from benchmarks.gpu_check import report, runner  # they need psutil

    site = scratch / "site"
    environment = child_environment(site, options.rehearse)
    probe = Part("device", ["-m", "benchmarks.gpu_check.device", *["--cpu"] * options.rehearse], limit=60)
    (found,) = runner.run_parts([probe], scratch, environment, math.inf, jobs=1, gpu_bytes=0)
    if found.status != "passed":
        cause = runner.last_cause(found.log) if found.status == "failed" else f"Measuring the device {found.status}."
        raise CheckError(report.redact(cause, os.environ))
    device = Device(**json.loads(found.figures[-1]))
    if options.wheels:
        wheels.install(options.wheels, site)
    # Where bytecode is missing and can't be saved, each of some 40 processes would compile torch and transformers.
    environment |= {"PYTHONPYCACHEPREFIX": str(scratch / "bytecode"), "PYTHONDONTWRITEBYTECODE": ""}

    cores = len(os.sched_getaffinity(0))
    parts, results, notes = [], {}, []
    for part in make_parts(device, cores):
        if options.parts and part.name not in options.parts:
            continue
        if options.rehearse or part.gpus <= device.count:
            threads = {} if part.reserve else {"OMP_NUM_THREADS": "1" if cores < 8 else "2"}  # they share the cores
            scaled = {"limit": part.limit * scale, "reserve": part.reserve * scale}
            parts.append(replace(part, **scaled, environment=part.environment | threads))
        elif options.parts:
            results[part.name] = runner.Result(part.name, "skipped", causes=[f"It needs {part.gpus} GPUs."])
        else:
            notes.append(f"Left out: {part.name}, which needs {part.gpus} GPUs.")
    if options.rehearse:
        notes.append("Not rehearsed: CUDA graphs, compiled Triton kernels, and the tests marked no_rehearsal.")

    deadline = began + 60 * options.minutes - SPARE_SECONDS * scale
    jobs, room = (min(2, cores), math.inf) if options.rehearse else (max(1, cores // 2), GPU_SHARE * device.free_bytes)
    print(f"Checking {device.product}. All output goes to {options.log}.", file=sys.stderr)
    options.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        options.log.open("w", encoding="utf-8") as log,
        closing(runner.run_parts(parts, scratch, environment, deadline, jobs, room)) as outcomes,
    ):
        try:
            for result in outcomes:
                results[result.name] = result
                print(f"##### {result.name}: {result.status}\n{result.log}", file=log, flush=True)
                print(f"{time.monotonic() - began:4.0f} s  {result.name}: {result.status}", file=sys.stderr)
        except KeyboardInterrupt:
            notes.append("The check was interrupted.")
    results |= {part.name: runner.Result(part.name, "not run") for part in parts if part.name not in results}

    head = report.header(device, [str(site), *sys.path], wheels=bool(options.wheels))
    ordered = [results[name] for name in NAMES if name in results]
    print(report.render(head, ordered, notes, time.monotonic() - began))
    return all(result.status == "passed" for result in ordered)


def main() -> int:
    options = parse_arguments()
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C: end the parts, and report what is known
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
            return 0 if check(options, Path(scratch)) else 1
    except (CheckError, OSError) as error:
        print(error, file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
