"""The commands that talk to a running server: `baton chat`, `baton status` and `baton reload`."""

import json
import math
import sys
from typing import Any

import click

from gateway.cli.conversation import Conversation
from gateway.cli.overview import overview
from gateway.cli.remote import DEFAULT_URL, Json, Remote, RemoteError, printable
from gateway.supervisor.reload import summary

url_option = click.option(
    "--url",
    metavar="URL",
    default=DEFAULT_URL,
    envvar="BATON_URL",
    help=f"The server. Default: BATON_URL, or else {DEFAULT_URL}.",
)
key_option = click.option(
    "--api-key", metavar="KEY", envvar="BATON_API_KEY", help="The server's key. Default: BATON_API_KEY."
)


@click.command()
@click.argument("prompt", nargs=-1)
@url_option
@key_option
@click.option("--model", metavar="NAME", help="The model to ask. Default: the first that generates text.")
@click.option("--system", help="A system prompt.")
@click.option("--temperature", metavar="X", type=click.FloatRange(0, 2), help="0 is greedy.")
@click.option("--top-p", metavar="X", type=click.FloatRange(0, 1), help="Keep this much of the probability.")
@click.option("--top-k", metavar="N", type=click.IntRange(min=0), help="Keep this many tokens; 0 keeps all.")
@click.option("--repetition-penalty", metavar="X", type=click.FloatRange(0.01, 100), help="Above 1 curbs repeats.")
@click.option("--max-tokens", metavar="N", type=click.IntRange(min=1), help="The most tokens in an answer.")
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
    """Show a running server's workers, load and last failovers.

    It exits with 1 unless the server is ready.
    """
    remote = Remote(url, api_key)
    body = remote.status()
    click.echo(json.dumps(body, indent=2) if as_json else overview(remote.url, body))
    if not body["ready"]:
        sys.exit(1)


@click.command()
@url_option
@click.option(
    "--admin-key",
    metavar="KEY",
    envvar="BATON_ADMIN_KEY",
    help="The one that the server has now. Default: BATON_ADMIN_KEY.",
)
def reload(url: str, admin_key: str | None) -> None:
    """Make a running server apply its changed config file.

    No request fails. If the config or a model fails to load, the old one goes on serving, and this exits with 1.
    """
    for event in Remote(url, admin_key, admin=True).reload():
        if "progress" in event:
            click.echo(printable(event["progress"]), err=True)
        else:
            click.echo(printable(summary(event)))


def _first_generator(body: Json) -> str:
    allowed = body.get("allowed_models")  # an older server says neither this nor its adapters
    tasks = [
        (worker.get("task"), name)
        for worker in body["workers"]
        for name in (worker["model"], *(each["name"] for each in worker.get("adapters", ())))
        if allowed is None or name in allowed
    ]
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
