"""The secrets that containers share, as files in a volume, and the two commands that handle them there."""

import os
import secrets
from pathlib import Path

import click

from workers.common.errors import StartupError
from workers.common.transport import clean_secret

VARIABLES = {"api-key": "BATON_API_KEY", "worker-secret": "BATON_WORKER_SECRET"}
ON_CPU = """\
BATON IS RUNNING ON THE CPU, AND USES NO GPU. For NVIDIA GPUs:

  docker compose -f deploy/compose.2gpu.yml up --remove-orphans                # two GPUs
  baton compose > gpus.yml && docker compose -f gpus.yml up --remove-orphans   # all of them
"""

folder_argument = click.argument("folder", type=click.Path(path_type=Path))


@click.command(hidden=True)
@folder_argument
@click.option("--on-cpu", is_flag=True, help="Also say that no worker has a GPU.")
def setup(folder: Path, on_cpu: bool) -> None:
    """Put each secret in FOLDER: the one in the environment, or else the one that is there, or else a new one."""
    for name in (*VARIABLES, "grafana-password", "postgres-password"):
        path = folder / name
        given = clean_secret(os.environ.get(VARIABLES[name]), VARIABLES[name]) if name in VARIABLES else None
        if given or not path.exists():
            _write(path, given or secrets.token_urlsafe(32))
    password = (folder / "postgres-password").read_text().strip()
    _write(folder / "pgpass", f"*:*:baton:baton:{password}", 0o600)  # libpq ignores one that others can read
    rule = "=" * 96
    key = f"Clients need the API key. Read it with:\n\n  docker compose exec gateway cat {folder / 'api-key'}"
    click.echo("\n".join([rule, *([ON_CPU] if on_cpu else []), key, rule]))


@click.command(context_settings={"allow_interspersed_args": False})
@folder_argument
@click.argument("command", nargs=-1, required=True)
@click.pass_context
def with_secrets(context: click.Context, folder: Path, command: tuple[str, ...]) -> None:
    """Run `baton COMMAND` with a container's secrets.

    They are read from FOLDER, unless the environment has its own.
    """
    for name, variable in VARIABLES.items():
        try:
            if variable not in os.environ:
                os.environ[variable] = (folder / name).read_text().strip()
        except OSError as error:
            raise StartupError(f"Cannot read {folder / name}: {error.strerror}. Run `baton setup {folder}`.") from None
    context.find_root().command.main(command, prog_name="baton")


def _write(path: Path, secret: str, mode: int = 0o644) -> None:
    draft = path.with_suffix(".new")  # Prometheus may be reading the old one
    try:
        draft.write_text(secret + "\n")
        draft.chmod(mode)  # Prometheus, Grafana and PostgreSQL run as other users; the volume is the boundary
        draft.replace(path)
    except OSError as error:
        raise StartupError(f"Cannot write {path}: {error.strerror}. Give a folder that this user owns.") from None
