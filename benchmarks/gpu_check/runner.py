"""Runs each part in a process of its own, under a time limit, and judges what it left behind."""

import contextlib
import json
import re
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import psutil

from benchmarks.gpu_check import ROOT
from benchmarks.gpu_check.parts import Part
from benchmarks.gpu_check.plugin import EVENTS_VARIABLE

Status = Literal["passed", "failed", "crashed", "timed out", "skipped", "not run"]


@dataclass(frozen=True)
class Result:
    name: str
    status: Status
    seconds: float = 0
    summary: str = ""
    causes: list[str] = field(default_factory=list)
    figures: list[str] = field(default_factory=list)
    log: str = ""


class Job:
    """A part that is running. Its temporary files go in `folder`, so they are removed even if it is killed."""

    def __init__(self, part: Part, folder: Path, environment: dict[str, str], deadline: float) -> None:
        self.part, self._folder, self._began = part, folder, time.monotonic()
        self._deadline = min(deadline, self._began + part.limit)
        folder.mkdir()
        own = {"TMPDIR": str(folder), EVENTS_VARIABLE: str(folder / "events")}
        with (folder / "out").open("wb") as out, (folder / "err").open("wb") as err:
            self._process = subprocess.Popen(
                [sys.executable, *part.arguments],
                cwd=ROOT,
                env=environment | part.environment | own,
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=err,
            )
        self._family = {psutil.Process(self._process.pid)}

    def is_over(self) -> bool:
        self._note_children()
        return self._process.poll() is not None or time.monotonic() > self._deadline

    def finish(self) -> Result:
        code, seconds = self._process.poll(), time.monotonic() - self._began
        self._note_children()
        for process in self._family:
            with contextlib.suppress(psutil.NoSuchProcess):  # psutil also raises it for an id that has been reused
                process.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # one that is stuck in the driver can outlast SIGKILL
            self._process.wait(2)
        out, err, events = map(self._read, ("out", "err", "events"))
        shutil.rmtree(self._folder, ignore_errors=True)
        return _judge(self.part, code, seconds, out, err, events)

    def _note_children(self) -> None:
        """A crash orphans its servers, which would keep their share of the GPU, so they are noted while it lives."""
        found: set[psutil.Process] = set()
        for process in sorted(self._family, key=lambda each: each.pid):
            if process not in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    found.update(process.children(recursive=True))
        self._family |= found

    def _read(self, name: str) -> str:
        path = self._folder / name
        return path.read_text(encoding="utf-8", errors="replace") if path.exists() else ""


def run_parts(
    parts: list[Part], scratch: Path, environment: dict[str, str], deadline: float, jobs: int, gpu_bytes: float
) -> Iterator[Result]:
    """Each part's result as it ends. At most `jobs` run at once, within `gpu_bytes`."""
    waiting, running = list(parts), list[Job]()

    def fits(part: Part) -> bool:
        together = [part, *(job.part for job in running)]
        if any(each.reserve for each in together):
            return not running and part is waiting[0]
        return not running or (len(together) <= jobs and sum(each.gpu_bytes for each in together) <= gpu_bytes)

    try:
        while waiting or running:
            for part in filter(fits, waiting.copy()):
                waiting.remove(part)
                latest = deadline - sum(later.reserve for later in waiting)
                if time.monotonic() < latest:
                    running.append(Job(part, scratch / part.name, environment, latest))
                else:
                    yield Result(part.name, "not run", causes=["No time was left. Run it alone, or raise --minutes."])
            time.sleep(0.2)
            for job in [job for job in running if job.is_over()]:
                running.remove(job)
                yield job.finish()
    finally:
        for job in running:
            job.finish()


def _judge(part: Part, code: int | None, seconds: float, out: str, err: str, lines: str) -> Result:
    """`code` is None if the part was still running at its limit."""
    events = [json.loads(line) for line in lines.split("\n")[:-1]]  # a kill may have cut the last one short

    def of(kind: str) -> dict[str, str]:
        return {test: text for each, test, text in events if each == kind}

    passed, failed, skipped = of("passed"), of("failed"), of("skipped")
    unfinished = [test for test in of("started") if test not in passed | failed | skipped]
    where = f" in {unfinished[0]}" if unfinished else ""
    causes = [f"{test}: {first_cause(text)}" for test, text in [*(failed or skipped).items()][:1]]
    status: Status
    if code is None:
        status, causes = "timed out", [*causes, f"Still running{where}. Run it alone, or raise --minutes."]
    elif code < 0:
        status, causes = "crashed", [*causes, f"{signal.strsignal(-code)}{where}"]
    elif failed:
        status = "failed"
    elif skipped and code in (0, 5):  # pytest ends with 5 when a whole file is skipped
        status = "skipped"
    elif code or unfinished or (part.is_tests and not passed):
        status, causes = "failed", [f"Exit status {code}{where}: {last_cause(err or out)}"]
    else:
        status = "passed"

    counts = {"passed": len(passed.keys() - failed.keys()), "failed": len(failed), "skipped": len(skipped)}
    summary = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
    figures = [text for kind, _, text in events if kind == "figure"] if part.is_tests else out.splitlines()
    return Result(part.name, status, seconds, summary, causes, figures, out + err)


def first_cause(message: str) -> str:
    """An exception's first line, and if it quotes a server's log, the first error there."""
    first, _, rest = message.strip().partition("\n")
    return " ... ".join([first, *_errors(rest)[:1]])


def last_cause(output: str) -> str:
    """Why a process ended: the last error that it printed, or else its last line."""
    return (_errors(output) or output.strip().splitlines() or ["no output"])[-1]


def _errors(text: str) -> list[str]:
    return re.findall(r"(?m)^\W*(?:E +)?([\w.]*(?:Error|Exception): .*)", text)
