"""`baton compose`: the command that prints a Docker Compose file."""

import importlib.metadata
import ipaddress
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import url2pathname

import click

from gateway.cli.compose.file import render
from gateway.cli.compose.services import find_gpus, plan_containers
from gateway.cli.config import load_config
from gateway.cli.options import config_option, model_argument, model_options
from gateway.config import SQLITE, ServerSettings
from workers.common.errors import StartupError
from workers.common.settings import check_stays_awake


@click.command()
@model_argument
@click.option("--gpus", metavar="N", type=click.IntRange(0, 64), help="How many NVIDIA GPUs. Default: this machine's.")
@config_option
@click.option(
    "--source",
    metavar="FOLDER",
    help="Baton's clone, as seen from the file. Default: this one's full path, or the git URL it was installed from.",
)
@model_options
def compose(gpus: int | None, config: Path | None, source: str | None, **flags: Any) -> None:
    """Print a Docker Compose file.

    It has a gateway, and a worker for each GPU or group.

    \b
    baton compose HuggingFaceTB/SmolLM2-1.7B-Instruct > gpus.yml
    docker compose -f gpus.yml up
    """
    settings = load_config(config, flags)
    if settings.workers:
        raise StartupError(f"{config} lists `workers`, but a Compose file has its own. Remove that key.")
    _check_keys(settings.server, config)
    _check_database(settings.server)
    for model in settings.models:
        check_stays_awake(model, "A Compose file's workers")
    ids = (find_gpus() or None) if gpus is None else [str(index) for index in range(gpus)]
    workers, notes = plan_containers(settings.models, ids)
    if ids is None and not any(worker.gpus for worker in workers):
        notes.append("No NVIDIA GPU was found, so this file runs on the CPU. For another machine, give --gpus N.")
    if not all(worker.gpus for worker in workers) and not os.environ.get("TORCH_CPU_INDEX"):
        notes.append(
            "A CPU worker's image downloads several GB of CUDA, unless TORCH_CPU_INDEX is set when it is built: "
            "the cpu build's --index-url, from https://pytorch.org/get-started/locally/"
        )
    if settings.server.allowed_hosts and not {"*", "gateway"} & set(settings.server.allowed_hosts):
        notes.append('Prometheus calls the gateway "gateway". To use it, add that name to allowed_hosts.')
    text = render(workers, settings.server, _address(settings.server.host), config, source or _source(notes))
    click.echo(text.encode(), nl=False)
    for note in notes:
        click.echo(note, err=True)


def _check_keys(server: ServerSettings, config: Path | None) -> None:
    if server.api_key not in (None, os.environ.get("BATON_API_KEY", "").strip()):
        raise StartupError(f"Move api_key from {config} to BATON_API_KEY, where Prometheus can get it too.")
    if server.allow_keyless:
        raise StartupError(f"Under Compose there is always an API key. Remove allow_keyless from {config}.")
    for key in server.keys:
        if key.key_env and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key.key_env):  # it may be the key itself
            raise StartupError(f"The `key_env` of the key {key.name!r} must be a variable's name, like TEAM_KEY.")


def _check_database(server: ServerSettings) -> None:
    if (url := server.database or "").startswith(SQLITE) and not url.startswith(f"{SQLITE}/data/"):
        raise StartupError(f"A container keeps only the files in its volume. Set `database` to {SQLITE}/data/baton.db.")


def _address(host: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise StartupError(f"Docker publishes ports on addresses, and the host {host!r} is none. Use an IP.") from None


def _source(notes: list[str]) -> str:
    """The build context: a clone, or else where pip recorded that it got Baton."""
    for folder in (Path(__file__).resolve().parents[3], Path.cwd()):
        if (folder / "deploy/Dockerfile").is_file():
            return folder.as_posix()
    origin: dict[str, Any] = {}
    with suppress(importlib.metadata.PackageNotFoundError, ValueError):
        origin = json.loads(importlib.metadata.distribution("baton").read_text("direct_url.json") or "{}")
    url, inside = urlsplit(origin.get("url", "")), origin.get("subdirectory", "")
    if url.scheme == "file" and ((folder := Path(url2pathname(url.path), inside)) / "deploy/Dockerfile").is_file():
        notes.append(f"The images are built from {folder} as it is now, which may not be what was installed from it.")
        return folder.as_posix()
    if origin.get("vcs_info", {}).get("vcs") != "git" or url.scheme not in ("https", "http", "git", "ssh"):
        raise StartupError("The images are built from a clone of Baton. Run this in one, or name it with --source.")
    host, path = url.netloc.rpartition("@")[2], url.path.rstrip("/")  # a user's name can be a token too
    if url.scheme == "ssh":
        host = f"{url.username}@{host}" if url.username else host  # but there it is only an account
    elif url.scheme != "git":
        path = path.removesuffix(".git") + ".git"  # or Docker takes it for an archive
    notes.append(
        f"The images are built from {url.scheme}://{host}{path}. "
        "The file has no credentials, so if Docker can't fetch that, clone it and give --source."
    )
    return f"{url.scheme}://{host}{path}#{origin['vcs_info']['commit_id']}{f':{inside}' if inside else ''}"
