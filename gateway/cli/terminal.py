"""`baton chat` and `baton status`"""

import json
import math
import sys
from typing import Any

import click

from gateway.cli.conversation import Conversation
from gateway.cli.overview import overview
from gateway.cli.remote import Json, Remote, RemoteError

url_option = click.option(
    "--url", default="http://127.0.0.1:8000", envvar="BATON_URL", show_default=True, help="The server, or BATON_URL."
)
key_option = click.option("--api-key", envvar="BATON_API_KEY", help="The server's key, or BATON_API_KEY.")


@click.command()
@click.argument("prompt", nargs=-1)
@url_option
@key_option
@click.option("--model", help="Default: the first that generates text.")
@click.option("--system", help="A system prompt.")
@click.option("--temperature", type=click.FloatRange(0, 2), help="0 is greedy.")
@click.option("--top-p", type=click.FloatRange(0, 1))
@click.option("--top-k", type=click.IntRange(min=0))
@click.option("--repetition-penalty", type=click.FloatRange(0.01, 100))
@click.option("--max-tokens", type=click.IntRange(min=1))
def chat(
    prompt: tuple[str, ...], url: str, api_key: str | None, model: str | None, system: str | None, **sampling: Any
) -> None:
    """Talk to a running server. Settings that are left out are the server's.

    Given a PROMPT, piped input or both, it prints one answer and ends.
    """
    given = {name: value for name, value in sampling.items() if value is not None}
    if any(isinstance(value, float) and math.isnan(value) for value in given.values()):  # click's ranges let it pass
        raise click.UsageError("A sampling setting is nan. Give it a number.")
    remote = Remote(url, api_key)
    known = remote.status()  # so that a wrong URL or key shows before anything is typed
    conversation = Conversation(remote, {"model": model or _first_generator(known), **given}, system)
    if not prompt and sys.stdin.isatty():
        conversation.interact()
    elif message := "\n\n".join(filter(None, [" ".join(prompt), _piped()])):
        conversation.ask(message)
    else:
        raise click.UsageError('There is nothing to send. Give a prompt, like: baton chat "Hello!"')


@click.command()
@url_option
@key_option
@click.option("--json", "as_json", is_flag=True, help="Print all of /status instead of a table.")
def status(url: str, api_key: str | None, as_json: bool) -> None:
    """Show a running server's workers, their load and its last failovers. It exits with 1 unless it is ready."""
    remote = Remote(url, api_key)
    body = remote.status()
    click.echo(json.dumps(body, indent=2) if as_json else overview(remote.url, body))
    if not body["ready"]:
        sys.exit(1)


def _first_generator(body: Json) -> str:
    tasks = [(worker.get("task"), worker["model"]) for worker in body["workers"]]
    if names := [name for task, name in tasks if task == "generate"]:
        return str(names[0])
    if tasks and all(task for task, _ in tasks):
        raise RemoteError("No model at this server generates text. `baton status` shows what it has.")
    raise RemoteError("No model has loaded yet. Try again when `baton status` shows one as ready.")


def _piped() -> str:
    try:
        return "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode("utf-8-sig").rstrip()
    except UnicodeDecodeError:
        raise click.ClickException("The piped input is not UTF-8 text. Convert it, with iconv for example.") from None


COMMANDS: list[click.Command] = [chat, status]
