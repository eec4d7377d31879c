"""The commands."""

import difflib
import logging
import os
import sys
from pathlib import Path
from typing import Any

import click

from gateway.cli.bench import bench
from gateway.cli.clients import chat, reload, status
from gateway.cli.compose import compose
from gateway.cli.compose.secrets import setup, with_secrets
from gateway.cli.config import load_config
from gateway.cli.options import config_option, model_argument, model_options, settings_options
from gateway.cli.usage import usage
from gateway.config import ServerSettings
from gateway.database.client import usage_file
from gateway.requests.services import Services
from gateway.server import process
from gateway.supervisor.discovery import Discovery, parse_source
from gateway.supervisor.supervisor import Supervisor
from workers.common.errors import StartupError
from workers.common.logs import configure_logging, set_log_format
from workers.common.settings import ModelSettings
from workers.common.transport import clean_secret

log = logging.getLogger("baton")

VARIABLES_ONLY = ("BATON_LOG_LEVEL", "BATON_WORKER_SECRET")  # these have no flag
WORKER_HELP = "One for each worker, or dns+http://NAME:PORT for one at each address of a name."


class Commands(click.Group):
    """The group of commands, which sets up the log and shows a StartupError as one line."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            configure_logging()
            self._warn_of_misspelt_variables()
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            sys.exit(130)

    def _warn_of_misspelt_variables(self) -> None:
        """Warn only of near misses, since a `key_env` or a Kubernetes Service may begin with BATON_ too."""
        known = {str(each.envvar) for command in self.commands.values() for each in command.params if each.envvar}
        names = {each.removeprefix("BATON_") for each in (*known, *VARIABLES_ONLY)}
        given = {each.removeprefix("BATON_") for each in os.environ if each.startswith("BATON_")}
        for name in sorted(given - names):
            for guess in difflib.get_close_matches(name, names, 1, cutoff=0.8):
                log.warning("BATON_%s is not a setting. Did you mean BATON_%s?", name, guess)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="baton")
def main() -> None:
    """Baton, an OpenAI-compatible inference server. Start with `baton serve`.

    Each of a server's settings is a flag, a variable and a key in the config file: --max-context, BATON_MAX_CONTEXT
    and max_context. BATON_LOG_LEVEL=debug shows more of what went wrong.
    """


@main.command()
@model_argument
@config_option
@settings_options(ServerSettings)
@model_options
def serve(config: Path | None, **flags: Any) -> None:
    """Run a gateway and its workers on this machine.

    MODEL is a name on huggingface.co or a folder. Without one, Baton serves a small chat model.
    """

    def read() -> tuple[ServerSettings, list[ModelSettings]]:
        settings = load_config(config, flags)
        if settings.workers:
            raise StartupError(f"{config} lists `workers`, but `baton serve` starts its own. Use `baton gateway`.")
        return settings.server, settings.models

    def supervise(models: list[ModelSettings], services: Services) -> Supervisor:
        return Supervisor(models, services.monitor, lambda: services.config.settings)

    sys.exit(process.run(read, supervise, usage_file()))


@main.command()
@click.option("--worker", "urls", multiple=True, metavar="URL", envvar="BATON_WORKERS", help=WORKER_HELP)
@config_option
@settings_options(ServerSettings)
def gateway(urls: tuple[str, ...], config: Path | None, **flags: Any) -> None:
    """Run only the gateway.

    Its workers are started with `baton worker`. It sends them the secret in BATON_WORKER_SECRET.
    """

    def read() -> tuple[ServerSettings, list[str]]:
        settings = load_config(config, flags)
        sources = [parse_source(url) for each in urls or settings.workers for url in each.split(",") if url]
        if not sources:
            raise StartupError("Name at least one worker, like --worker http://127.0.0.1:8001.")
        return settings.server, sources

    sys.exit(process.run(read, lambda sources, services: Discovery(sources, _worker_secret(), services.monitor)))


@main.command()
@model_argument
@config_option
@click.option(
    "--port",
    metavar="PORT",
    default=8001,
    envvar="BATON_PORT",
    type=click.IntRange(0, 65535),
    help="The port to listen on; 0 takes any free one. Default: 8001.",
)
@settings_options(ServerSettings, skip=ServerSettings.model_fields.keys() - {"host", "shutdown_timeout", "log_format"})
@model_options
def worker(config: Path | None, host: str | None, port: int, **flags: Any) -> None:
    """Run only one worker, for `baton gateway`.

    Beyond loopback it needs a secret in BATON_WORKER_SECRET. A config file's host and port are the gateway's.
    """
    loaded = load_config(config, flags)
    set_log_format(loaded.server.log_format)
    settings, *others = loaded.models
    if others:
        raise StartupError(f"{config} has several models, and a worker runs one. Name it: baton worker MODEL.")
    from workers.server.main import run_alone

    run_alone(settings, host or "127.0.0.1", port, _worker_secret(), loaded.server.shutdown_timeout)


@main.command()
@model_argument
@config_option
@model_options
def doctor(config: Path | None, **flags: Any) -> None:
    """Show the devices, and whether and where MODEL fits.

    It takes the model flags of `baton serve`, downloads only the config, and exits with 1 if the model doesn't fit.
    """
    asked = config is not None or any(value is not None for value in flags.values())
    models = load_config(config, flags).models if asked else []
    from workers.plan.doctor import examine

    if not examine(models, click.echo):
        sys.exit(1)


for command in (bench, chat, status, usage, reload, compose, setup, with_secrets):
    main.add_command(command)


def _worker_secret() -> str | None:
    return clean_secret(os.environ.get("BATON_WORKER_SECRET"), "BATON_WORKER_SECRET")
