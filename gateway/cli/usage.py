"""`baton usage`: who used what, from a running server or straight from a database."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from pydantic import ValidationError

from gateway.access.report import UsageQuery, as_csv, report
from gateway.cli.clients import key_option, url_option
from gateway.cli.remote import Json, NoServer, Remote, printable
from gateway.config import NO_DATABASE, SQLITE, tidy_database
from gateway.database.client import usage_file
from gateway.database.rows import Counts


@click.command()
@click.option("--since", metavar="DAY", help="The first day, as YYYY-MM-DD in UTC. Default: 30 days in all.")
@click.option("--until", metavar="DAY", help="The last day. Default: today.")
@click.option("--key", metavar="NAME", help="Only the key of this name.")
@click.option("--model", metavar="NAME", help="Only this model.")
@click.option("--by", metavar="A,B", help="What tells rows apart. Default: key,model,day.")
@click.option("--json", "wants_json", is_flag=True, help="Print JSON instead of a table.")
@click.option("--csv", "wants_csv", is_flag=True, help="Print CSV, for a spreadsheet.")
@url_option
@click.option(
    "--admin-key", metavar="KEY", envvar="BATON_ADMIN_KEY", help="To see every key. Default: BATON_ADMIN_KEY."
)
@key_option
@click.option(
    "--database", metavar="URL", envvar="BATON_DATABASE", help="Read this, with no server. Default: BATON_DATABASE."
)
def usage(
    wants_json: bool,
    wants_csv: bool,
    url: str,
    admin_key: str | None,
    api_key: str | None,
    database: str | None,
    **filters: str | None,
) -> None:
    """Show requests and tokens by key, model and day.

    An API key sees only its own. With no server running, this reads the file that `baton serve` keeps.
    It exits with 1 if rows are missing because the server's database is out.
    """
    if wants_json and wants_csv:
        raise click.UsageError("Give --json or --csv, not both.")
    given = {name: value for name, value in filters.items() if value is not None}
    query = _query(given)
    if _source("url") == _source("database") == ParameterSource.COMMANDLINE:
        raise click.UsageError("Give --url or --database, not both.")
    if database and database != NO_DATABASE and _preferred("database", "url"):
        body = _read(database, query)
    else:
        body = _ask(url, admin_key, api_key, given, query)

    if wants_csv:  # as bytes, or Windows would double its line ends
        text = as_csv(body["rows"], query.groups)
        click.echo(printable(text) if sys.stdout.isatty() else text.encode(), nl=False)
    else:
        click.echo(json.dumps(body, indent=2) if wants_json else _tables(body, query.groups))
    if body["warning"]:
        click.echo(printable(body["warning"]), err=True)
    if body["partial"]:
        sys.exit(1)


def _query(given: dict[str, str]) -> UsageQuery:
    try:
        return UsageQuery.model_validate(given)
    except ValidationError as error:
        first = error.errors()[0]
        flags = "".join(f"--{name}: " for name in first["loc"])
        raise click.UsageError(f"{flags}{first['msg'].removeprefix('Value error, ')}.") from None


def _source(name: str) -> ParameterSource | None:
    return click.get_current_context().get_parameter_source(name)


def _preferred(name: str, other: str) -> bool:
    """Whether an option was given more plainly than another: a flag beats a variable, and that a default."""
    order = [ParameterSource.DEFAULT, ParameterSource.ENVIRONMENT, ParameterSource.COMMANDLINE]
    return order.index(_source(name) or order[0]) > order.index(_source(other) or order[0])


def _ask(url: str, admin_key: str | None, api_key: str | None, given: dict[str, str], query: UsageQuery) -> Json:
    admin = not _preferred("api_key", "admin_key")
    try:
        body = Remote(url, admin_key if admin else api_key, admin).usage(given)
    except NoServer:
        if _source("url") != ParameterSource.DEFAULT or not usage_file().is_file():
            raise
        click.echo(f"No server answers at {url}, so this is from {usage_file()}.", err=True)
        return _read(f"{SQLITE}{usage_file()}", query)
    if not admin:
        click.echo("This is your own key's usage. For every key's, give --admin-key.", err=True)
    return body


def _read(url: str, query: UsageQuery) -> Json:
    from gateway.database.engine import reading  # late, since SQLAlchemy is slow to import

    try:
        url = tidy_database(url)
    except ValueError as error:
        raise click.UsageError(f"--database: {error}.") from None
    if url.startswith(SQLITE) and not (path := Path(url.removeprefix(SQLITE))).is_file():
        raise click.ClickException(f"There is no database {path}. Check --database.")
    wanted = query.selection
    with reading(url) as transaction:
        rows = transaction.usage(wanted)
    return report(rows, wanted, query.groups) | {"budgets": [], "partial": False, "warning": None}


def _tables(body: Json, groups: list[str]) -> str:
    days = f"from {body['since']} to {body['until']} (UTC)"
    parts = [f"Usage {days}" if body["rows"] else f"There is no usage {days}."]
    if body["rows"]:
        total = dict.fromkeys(groups, " ") | {groups[0]: "Total"} | body["total"]
        parts.append(_table([*groups, *Counts._fields], [*body["rows"], total]))
    if body["budgets"]:
        rows = [
            each | {"budget": each["limit"], "renewed": time.strftime("%Y-%m-%d", time.gmtime(each["resets_at"]))}
            for each in body["budgets"]
        ]
        parts.append(_table(["key", "period", "budget", "used", "remaining", "renewed"], rows))
    return "\n\n".join(parts)


def _table(columns: list[str], rows: list[Json]) -> str:
    """Names to the left, and numbers to the right."""
    lines = [
        [name.replace("_", " ").upper() for name in columns],
        *([_cell(row[name]) for name in columns] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    aligns = [">" if isinstance(rows[0][name], int) else "<" for name in columns]
    head, *rest = ("  ".join(map("{:{}{}}".format, line, aligns, widths)).rstrip() for line in lines)
    return "\n".join([click.style(head, bold=True), *rest])


def _cell(value: Any) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return printable(value).replace("\n", r"\n").replace("\t", r"\t") or "-"
