"""A pytest plugin that writes each event as a line of JSON at once, so that a hang or a crash loses none."""

import json
import os
from pathlib import Path
from typing import Any

EVENTS_VARIABLE = "GPU_CHECK_EVENTS"


def pytest_runtest_logstart(nodeid: str) -> None:
    _write("started", nodeid)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        _write(report.outcome, report.nodeid, _cause(report))
    if report.when == "call":
        for name, value in report.user_properties:
            _write("figure", report.nodeid, f"{name}: {value}")


def pytest_collectreport(report: Any) -> None:
    if not report.passed:
        _write(report.outcome, report.nodeid, _cause(report))


def _cause(report: Any) -> str:
    if report.passed:
        return ""
    if isinstance(report.longrepr, tuple):  # a skip's file, line and reason
        return report.longrepr[2].removeprefix("Skipped: ")
    if crash := getattr(report.longrepr, "reprcrash", None):
        return crash.message
    return report.longreprtext.strip().rpartition("\n")[2].removeprefix("E ")


def _write(kind: str, test: str, text: str = "") -> None:
    if "PYTEST_XDIST_WORKER" not in os.environ:  # their controller sees the same reports
        with Path(os.environ[EVENTS_VARIABLE]).open("a", encoding="utf-8") as file:
            print(json.dumps([kind, test.split("::", 1)[-1], text]), file=file)
