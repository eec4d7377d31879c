"""`baton compose`."""

import ipaddress
import os
import re
from pathlib import Path
from typing import Any

import click

from gateway.cli.compose.file import render
from gateway.cli.compose.services import find_gpus, plan_workers
from gateway.cli.config import load_config
from gateway.cli.options import config_option, model_argument, model_options
from gateway.config import ServerSettings
from workers.protocol.errors import StartupError


@click.command()
@model_argument
@click.option("--gpus", metavar="N", type=click.IntRange(0, 64), help="How many NVIDIA GPUs. Default: this machine's.")
@config_option
@click.option("--source", metavar="FOLDER", help="Baton's clone, as seen from the file. Default: this one's full path.")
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
    ids = (find_gpus() or None) if gpus is None else [str(index) for index in range(gpus)]
    workers, notes = plan_workers(settings.models, ids)
    if ids is None and not any(worker.gpus for worker in workers):
        notes.append("No NVIDIA GPU was found, so this file runs on the CPU. For another machine, give --gpus N.")
    if settings.server.allowed_hosts and not {"*", "gateway"} & set(settings.server.allowed_hosts):
        notes.append('Prometheus calls the gateway "gateway". To use it, add that name to allowed_hosts.')
    text = render(workers, settings.server, _address(settings.server.host), config, source or _clone())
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


def _address(host: str) -> str:
    try:
        return str(ipaddress.ip_address("127.0.0.1" if host == "localhost" else host))
    except ValueError:
        raise StartupError(f"Docker publishes ports on addresses, and the host {host!r} is none. Use an IP.") from None


def _clone() -> str:
    for folder in (Path(__file__).resolve().parents[3], Path.cwd()):
        if (folder / "deploy/Dockerfile").is_file():
            return folder.as_posix()
    raise StartupError("The images are built from a clone of Baton. Run this in one, or name it with --source.")
