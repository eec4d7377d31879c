"""The text to paste into a bug report."""

import importlib.metadata
import os
import platform
import re
import subprocess
from collections.abc import Mapping

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.device import Device
from benchmarks.gpu_check.runner import Result

LONGEST_LINE = 320
SECRET_NAME = re.compile("TOKEN|KEY|SECRET|PASSWORD|CREDENTIAL", re.IGNORECASE)
# The folders of an absolute path that is not one of Baton's routes.
FOLDERS = re.compile(r"(?<![\w.:/<>-])/(?!v1/)(?:[^\s/'\"]+/)+(?=[^\s/'\"]*)")


def header(device: Device, search_path: list[str], wheels: bool) -> list[str]:
    def version(name: str) -> str:
        found = next(iter(importlib.metadata.distributions(name=name, path=search_path)), None)
        return f"{name} {found.version if found else 'absent'}"

    what = "a REHEARSAL on the CPU, which proves nothing about a GPU" if device.name == "cpu" else f"on {device.name}"
    packages = ", ".join([f"torch {device.torch}", *map(version, ("triton", "transformers"))])
    return [
        f"Baton {_commit()}: gpu-check, {what}",
        f"Python {platform.python_version()}, {packages}{', with the wheel folder' if wheels else ''}",
        f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, GPUs: {device.count}",
        f"{device.product}; {device.free_bytes / 2**30:.0f} GiB free; driver: {device.driver}",
        f"Copies {device.copy_bytes_per_second / 1e9:,.0f} GB/s (read and written), "
        f"multiplies at {device.bfloat16_flops / 1e12:,.2f} TFLOP/s in bfloat16",
    ]


def render(head: list[str], results: list[Result], notes: list[str], seconds: float) -> str:
    lines = [*head, ""]
    for result in results:
        status = result.status if result.status == "passed" else result.status.upper()
        lines.append(f"{result.name:<14}{status:<10}{result.seconds:4.0f} s  {result.summary}".rstrip())
        lines += [f"    {line}" for line in (*result.causes, *result.figures)]
    passed = sum(result.status == "passed" for result in results)
    lines += ["", *notes, f"{passed} of {len(results)} parts passed, in {seconds:.0f} s."]
    return "\n".join(redact(line, os.environ)[:LONGEST_LINE] for line in lines)


def redact(text: str, environment: Mapping[str, str]) -> str:
    """Without secrets from the environment, passwords in URLs, or the folders of this machine."""
    for name, value in environment.items():
        if SECRET_NAME.search(name) and len(value) >= 6:
            text = text.replace(value, "<secret>")
    text = re.sub(r"(?<=://)[^\s/@]+@|\b(?:hf_|sk-)[\w-]{16,}", "<secret>", text).replace(f"{ROOT}/", "")
    if len(home := environment.get("HOME", "").rstrip("/")) > 1:  # its last name is the user's, and it may have spaces
        text = re.sub(rf"{re.escape(home)}\b", "/home/~", text)
    return FOLDERS.sub(".../", text)


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=5, check=True).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return "(commit unknown)"
