"""Compile the kernels for this very CPU, once, and load them."""

import ctypes
import functools
import hashlib
import logging
import os
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch  # Loads torch's OpenMP runtime first, so that the kernels bind to it and share its threads.

from workers.checkpoint.quantized import INT4

log = logging.getLogger("baton")

SOURCES = Path(__file__).parent / "kernels"
FLAGS = ("-O3", "-std=gnu11", "-fPIC", "-shared", "-fopenmp", "-ffp-contract=fast", "-fno-math-errno")
TIMEOUT_S = 600  # a busy machine must not leave one worker slow, and with other bits than its replicas


class BuildError(RuntimeError):
    """The kernels cannot be used here. The message is one line that says why."""


def library() -> ctypes.CDLL:
    """The kernels, or BuildError. `CC` names the compiler, and `BATON_NATIVE_FLAGS` replaces `-march=native`."""
    return _load(os.environ.get("CC", ""), os.environ.get("BATON_NATIVE_FLAGS", "-march=native"))


def can_build() -> bool:
    """A compiler on the PATH is not enough: it may lack OpenMP."""
    try:
        return library() is not None
    except BuildError:
        return False


def kernels_name() -> str | None:
    """It differs with the sources, the compiler, its flags and the CPU's features."""
    return Path(library()._name).name if can_build() else None


@functools.cache
def _load(compiler: str, target: str) -> ctypes.CDLL:
    if os.name != "posix":
        raise BuildError("the native kernels need a POSIX system")
    command = [*_find_compiler(compiler), *FLAGS, f"-DGROUP={INT4.group}", *shlex.split(target)]
    if torch.cpu._init_amx():  # Linux ends a process that uses those registers without asking
        command.append("-DAMX_ALLOWED")
    name = f"kernels-{_key(command)}.so"
    try:
        try:
            return _load_from(_cache_folder(), name, command)
        except OSError:  # a container may have no home to write to
            with tempfile.TemporaryDirectory() as folder:
                return _load_from(Path(folder), name, command)
    except OSError as error:
        raise BuildError(f"the native kernels could not be loaded: {error}") from error


def _find_compiler(named: str) -> list[str]:
    for candidate in [shlex.split(named)] if named.strip() else [["cc"], ["gcc"], ["clang"]]:
        if shutil.which(candidate[0]):
            return candidate
    raise BuildError(f"no C compiler was found (looked for {named.strip() or 'cc, gcc and clang'})")


def _cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "baton"  # noqa: PTH111


def _key(command: list[str]) -> str:
    """The compiler's predefined macros spell out its version and every CPU feature that it will use."""
    digest = hashlib.sha256(shlex.join(command).encode())
    digest.update("".join(sorted(_run([*command, "-dM", "-E", "-x", "c", os.devnull]).splitlines())).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _load_from(folder: Path, name: str, command: list[str]) -> ctypes.CDLL:
    path = folder / name
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        log.info("Compiling the kernels for this CPU, which only a first start has to do")
        with tempfile.TemporaryDirectory(dir=folder) as private:  # another worker may be building too
            built = Path(private) / name
            objects = {each: f"{private}/{each.stem}.o" for each in sorted(SOURCES.glob("*.c"))}
            with ThreadPoolExecutor(len(objects)) as pool:
                list(pool.map(_run, ([*command, "-c", str(each), "-o", to] for each, to in objects.items())))
            _run([*command, *objects.values(), "-o", str(built), "-lm"])
            built.replace(path)
    return ctypes.CDLL(str(path))


def _run(command: list[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=TIMEOUT_S)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BuildError(f"{command[0]} did not run: {error}") from error
    if done.returncode:
        lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
        raise BuildError(f"{command[0]} failed: {next((line for line in lines if 'error' in line), lines[-1])}")
    return done.stdout
