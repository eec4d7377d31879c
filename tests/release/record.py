"""Writes recorded/ from the released commit: `python -m tests.release.record`."""

import shutil
import sys
import tempfile
from pathlib import Path

from tests.release import interface
from tests.release.deployment import CPU, TWO_GPUS, Deployment, answer_and_refuse, lose_worker
from tests.release.release import COMMIT, RECORDED, unpack


def write(look, subject):
    (RECORDED / f"{look.__name__}.txt").write_text("".join(f"{line}\n" for line in sorted(set(look(subject)))))


def record(folder):
    if not unpack(root := folder / "release"):
        sys.exit(f"This checkout lacks the commit {COMMIT}. Run `git fetch --unshallow`.")
    for name in (CPU, f"deploy/{TWO_GPUS}", "examples/baton.toml"):
        shutil.copy(root / name, RECORDED)
    for look in interface.OF_THE_CODE:
        write(look, root)
    with Deployment(folder, root) as deployment:
        workers = [deployment.start_worker(root) for _ in range(2)]
        answer_and_refuse(server := deployment.start_gateway(root, CPU, workers[0]))
        for look in interface.OF_A_SERVER:
            write(look, server)
        lose_worker(server := deployment.start_gateway(root, TWO_GPUS, *workers), workers[0])
        write(interface.failovers, server)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        record(Path(name))
