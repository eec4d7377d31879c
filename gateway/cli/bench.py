"""`baton bench`."""

import asyncio
import dataclasses
import json
import os
import secrets
import sys
from typing import Any

import click

from gateway.bench import load
from gateway.bench.workloads import WORKLOADS
from gateway.cli.clients import key_option
from gateway.cli.options import parse_json, spellings
from gateway.cli.remote import DEFAULT_URL, parse_url, root_url
from workers.common.transport import clean_secret

COUNT = click.IntRange(min=1)
ROWS = {
    "first_token_ms": "to first token",
    "between_tokens_ms": "between tokens",
    "between_chunks_ms": "between chunks",
}


@click.command()
@click.argument("url", required=False)
@click.option("--url", "flagged_url", metavar="URL", help="The same as URL.")
@click.option("--workload", type=click.Choice(list(WORKLOADS)), default="batch", help="Default: batch.")
@click.option("--model", metavar="NAME", help="The model to ask. Default: the first that the server lists.")
@key_option
@click.option("--clients", metavar="N", type=COUNT, help="How many requests run at once. Default: the workload's.")
@click.option("--requests", metavar="N", type=COUNT, help="How many are sent in all. Default: the workload's.")
@click.option("--max-tokens", metavar="N", type=COUNT, help="The length of each answer. Default: the workload's.")
@click.option("--seed", metavar="N", type=int, help="For the prompts. Default: new ones, so that caches start cold.")
@click.option("--fields", metavar="JSON", callback=parse_json, help='Added to requests. Default: {"ignore_eos": true}.')
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def bench(
    url: str | None,
    flagged_url: str | None,
    workload: str,
    model: str | None,
    api_key: str | None,
    seed: int | None,
    fields: Any,
    as_json: bool,
    **sizes: int | None,
) -> None:
    """Measure any OpenAI-compatible server. URL is its base URL, by default that of BATON_URL or a local Baton.

    \b
    single  1 client, short prompts, 128 tokens out
    batch   16 clients, 200-word prompts, 128 tokens out
    agent   8 clients that share a 1,500-word system prompt, 32 tokens out
    relay   128 clients, to measure a gateway rather than a model
    """
    if not isinstance(fields, dict | None):
        raise click.BadParameter("it must be a JSON object.", param_hint="--fields")
    if url and flagged_url:
        raise click.UsageError("Give the URL once: alone, or after --url.")
    shape = dataclasses.replace(WORKLOADS[workload], **{name: size for name, size in sizes.items() if size})
    target = load.Target(_base_url(url or flagged_url), model, clean_secret(api_key, spellings("api_key")))
    try:
        model = model or asyncio.run(load.first_model(target))
        target = dataclasses.replace(target, model=model, fields=target.fields if fields is None else fields)
        chats = shape.chats(secrets.randbits(32) if seed is None else seed)
        with click.progressbar(length=len(chats), label=workload, show_pos=True, file=sys.stderr) as bar:
            result = asyncio.run(load.run(target, chats, shape.clients, shape.max_tokens, lambda: bar.update(1)))
    except load.BenchError as error:
        raise click.ClickException(str(error)) from None
    result = {"workload": workload, "model": model, "clients": shape.clients, **result}
    click.echo(json.dumps(result) if as_json else _table(result))


def _base_url(text: str | None) -> str:
    """A path is kept as it is, since not every server's ends in /v1."""
    if text is None:
        return f"{root_url(os.environ.get('BATON_URL') or DEFAULT_URL)}/v1"
    url = parse_url(text)
    return str(url).rstrip("/") + ("" if url.path.strip("/") else "/v1")


def _table(result: dict[str, Any]) -> str:
    lines = [
        "{model}: {requests} requests from {clients} clients in {seconds:.1f} s".format(**result),
        "{tokens_per_s} tokens/s; {tokens} generated; {prompt_tokens} in prompts, {cached_tokens} cached".format(
            **result
        ),
        "",
        f"{'milliseconds':<16}" + "".join(f"{f'p{rank}':>10}" for rank in load.PERCENTILES),
    ]
    for key, title in ROWS.items():
        cells = ("-" if value is None else f"{value:.1f}" for value in result[key].values())
        lines.append(f"{title:<16}" + "".join(f"{cell:>10}" for cell in cells))
    return "\n".join(lines)
