"""Downloads the wheels that scripts/gpu-check needs on an air-gapped x86-64 Linux host."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check import ROOT, CheckError

# What a PyTorch image with transformers and pytest lacks, or has in too old a version. constraints.txt has the pins.
PACKAGES = (
    *("transformers", "tokenizers", "kernels", "tomlkit", "accelerate", "peft", "torchao"),
    *("huggingface-hub", "hf-xet", "httpx2", "httpcore2", "truststore", "click"),
    *("pydantic", "pydantic-core", "annotated-types", "typing-inspection", "typing-extensions"),
    *("starlette", "uvicorn", "httptools", "httpx", "anyio", "idna", "llguidance", "msgspec", "orjson"),
    *("gguf", "sqlalchemy", "alembic", "mako"),
    # Only the tests import these.
    *("openai", "jiter", "sniffio", "jsonschema", "jsonschema-specifications", "referencing", "rpds-py", "attrs"),
)
PLATFORMS = ("manylinux2014_x86_64", *(f"manylinux_2_{glibc}_x86_64" for glibc in range(17, 32)))  # pip matches exactly
MOST_BYTES = 64 * 2**20  # of the repository and the wheels together


def download(folder: Path, python_version: str) -> None:
    """Replaces the folder's wheels, once all the new ones have arrived."""
    with tempfile.TemporaryDirectory() as fresh:
        options = ["--only-binary=:all:", "--implementation=cp", f"--python-version={python_version}"]
        options += [f"--platform={platform}" for platform in PLATFORMS]
        _pip("download", *options, f"--constraint={ROOT / 'constraints.txt'}", f"--dest={fresh}", *PACKAGES)
        folder.mkdir(parents=True, exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        shutil.copytree(fresh, folder, dirs_exist_ok=True)


def install(folder: Path, site: Path) -> None:
    """Unpacks the wheels into `site`, and leaves the host's own packages as they are."""
    if not (files := sorted(folder.glob("*.whl"))):
        raise CheckError(f"{folder} has no wheels. Fill it with scripts/gpu-wheels, on a machine with a network.")
    _pip("install", "--no-index", "--no-compile", f"--target={site}", *map(str, files))


def _pip(command: str, *arguments: str) -> None:
    line = [sys.executable, "-m", "pip", command, "--quiet", "--disable-pip-version-check", "--no-deps", *arguments]
    done = subprocess.run(line, capture_output=True, text=True)
    if done.returncode:
        cause = "\n".join(done.stderr.strip().splitlines()[-3:])
        fix = "scripts/gpu-wheels needs a network, and a --python-version that is the GPU host's."
        raise CheckError(f"`pip {command}` failed:\n{cause}\n{fix}")


def repository_bytes() -> int:
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    try:
        names = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout.split("\0")
    except (OSError, subprocess.CalledProcessError):
        raise CheckError("The wheels are ready, but measuring the repository needs git and a clone.") from None
    return sum(path.stat().st_size for name in names if (path := ROOT / name).is_file())


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/gpu-wheels", description=__doc__)
    parser.add_argument("--python-version", default="3.12", help="the GPU host's (default: %(default)s)")
    folder = ROOT / ".whl"
    try:
        download(folder, parser.parse_args().python_version)
        sizes = [wheel.stat().st_size for wheel in folder.glob("*.whl")]
        total = sum(sizes) + repository_bytes()
    except CheckError as error:
        sys.exit(str(error))
    print(f".whl has {len(sizes)} wheels: {sum(sizes) / 2**20:.1f} MiB, or {total / 2**20:.1f} MiB with the repository")
    if total >= MOST_BYTES:
        sys.exit(f"That is over {MOST_BYTES // 2**20} MiB. Look for large files with `git status`.")


if __name__ == "__main__":
    main()
