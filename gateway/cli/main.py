"""The commands."""

import os
import sys
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from gateway import server
from gateway.cli import compose, terminal
from gateway.cli.bench import bench
from gateway.cli.config import load_config
from gateway.cli.options import settings_options
from gateway.config import ServerSettings
from gateway.fleet.supervisor import supervise
from workers.protocol.errors import StartupError
from workers.protocol.logs import configure_logging
from workers.protocol.settings import ModelSettings
from workers.protocol.transport import clean_secret

model_argument = click.argument("model", required=False, envvar="BATON_MODEL")
model_options = settings_options(ModelSettings, skip=["model"])
config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="BATON_CONFIG", help="A TOML file of settings and models."
)


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            configure_logging()
            return super().invoke(ctx)
        except StartupError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            sys.exit(130)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="baton")
def main() -> None:
    """Baton, an OpenAI-compatible inference server. Start with `baton serve`.

    Every flag is also a variable (--max-context is BATON_MAX_CONTEXT) and a key in the config file.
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
    settings = load_config(config, flags)
    if settings.workers:
        raise StartupError(f"{config} lists `workers`, but `baton serve` starts its own. Use `baton gateway`.")
    server.run(settings.server, partial(supervise, settings.models))


@main.command()
@click.option("--worker", "urls", multiple=True, metavar="URL", envvar="BATON_WORKERS", help="One for each worker.")
@config_option
@settings_options(ServerSettings)
def gateway(urls: tuple[str, ...], config: Path | None, **flags: Any) -> None:
    """Run only the gateway, in front of workers started with `baton worker`.

    It sends them the secret in BATON_WORKER_SECRET.
    """
    settings = load_config(config, flags)
    workers = [_worker_url(url) for each in urls or settings.workers for url in each.split(",") if url]
    if not workers:
        raise StartupError("Name at least one worker, like --worker http://127.0.0.1:8001.")
    server.run(settings.server, partial(server.attach, workers, _worker_secret()))


@main.command()
@model_argument
@config_option
@click.option("--host", default="127.0.0.1", envvar="BATON_HOST", help="The address to listen on. Default: 127.0.0.1.")
@click.option("--port", default=8001, envvar="BATON_PORT", type=click.IntRange(0, 65535), help="Default: 8001.")
@model_options
def worker(config: Path | None, host: str, port: int, **flags: Any) -> None:
    """Run only one worker, for a gateway started with `baton gateway`.

    Beyond loopback it needs a secret in BATON_WORKER_SECRET. A config file's host and port are the gateway's.
    """
    settings, *others = load_config(config, flags).models
    if others:
        raise StartupError(f"{config} has several models, and a worker runs one. Name it: baton worker MODEL.")
    from workers.main import run_alone

    run_alone(settings, host, port, _worker_secret())


@main.command()
@model_argument
@config_option
@model_options
def doctor(config: Path | None, **flags: Any) -> None:
    """Show this machine's devices, and whether and where MODEL fits.

    It takes the model flags of `baton serve`, downloads only the config, and exits with 1 if the model doesn't fit.
    """
    asked = config is not None or any(value is not None for value in flags.values())
    models = load_config(config, flags).models if asked else []
    from workers.doctor import examine

    if not examine(models, click.echo):
        sys.exit(1)


for command in (bench, *compose.COMMANDS, *terminal.COMMANDS):
    main.add_command(command)


def _worker_secret() -> str | None:
    return clean_secret(os.environ.get("BATON_WORKER_SECRET"), "BATON_WORKER_SECRET")


def _worker_url(text: str) -> str:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0 and not url.path.strip("/"):
            return f"{url.scheme}://{url.netloc}"
    except ValueError:
        pass
    raise StartupError(f"{text!r} is not a worker's URL. Write one like http://127.0.0.1:8001.")
