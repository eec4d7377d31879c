"""Makes flags from the settings' fields, so that a setting is declared once."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar, get_args, get_origin

import click
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from workers.common.settings import ModelSettings

F = TypeVar("F", bound=Callable[..., Any])

METAVARS = {"TIMEOUT": "SECONDS", "BODY": "SIZE", "MEMORY": "SIZE", "CONTEXT": "TOKENS", "QUEUE": "N", "BATCH": "N"}
METAVARS |= {"TTL": "SECONDS", "DATABASE": "URL"}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"BATON_{name.upper()}"


def spellings(name: str) -> str:
    """A setting's flag and variable, for errors, since the value may have come from either."""
    return f"{flag(name)} ({variable(name)})"


def settings_options(kind: type[BaseModel], skip: Iterable[str] = ()) -> Callable[[F], F]:
    """A flag for each field. One that is not given arrives as None, so that the config file can fill it in."""

    def decorate(command: F) -> F:
        for name, field in reversed(kind.model_fields.items()):
            if name not in skip:
                command = _option(name, field)(command)
        return command

    return decorate


def _option(name: str, field: FieldInfo) -> Callable[[F], F]:
    about = field.description or ""
    if isinstance(field.default, str | int | float) and field.annotation is not bool and "Default:" not in about:
        about += f" Default: {str(field.default).removesuffix('.0')}."
    common: dict[str, Any] = {"envvar": variable(name), "help": about, "default": None}
    if field.annotation is bool:
        return click.option(f"{flag(name)}/--no-{flag(name)[2:]}", **common)
    if get_origin(field.annotation) is dict:
        return click.option(flag(name), type=Pair(), multiple=True, callback=_join_pairs, **common)
    kinds = (field.annotation, *get_args(field.annotation))
    if any(isinstance(kind, type) and issubclass(kind, BaseModel) for kind in kinds):
        return click.option(flag(name), metavar="JSON", callback=parse_json, **common)
    if any(get_origin(kind) is list for kind in kinds):
        return click.option(flag(name), metavar="A,B", callback=_split, **common)
    noun = name.rpartition("_")[2].upper()
    return click.option(flag(name), metavar=METAVARS.get(noun, noun), type=str, **common)


class Pair(click.types.StringParamType):
    """An entry of a table, or a whole one in JSON. A variable separates its entries with commas."""

    name = "NAME=PATH"

    def split_envvar_value(self, rv: str) -> list[str]:
        return [rv] if rv.lstrip().startswith("{") else [part.strip() for part in rv.split(",") if part.strip()]


def _join_pairs(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Any] | None:
    table: dict[str, Any] = {}
    for value in values:
        name, equals, path = value.partition("=")
        is_json = value.lstrip().startswith("{")
        if not (is_json or equals):
            raise click.BadParameter(f"{value!r} has no name. Write NAME=PATH.")
        entries = parse_json(context, parameter, value) if is_json else {name: path}
        if twice := table.keys() & entries.keys():
            raise click.BadParameter(f"the name {twice.pop()!r} is used twice.")
        table |= entries
    return table if values else None


def _split(context: click.Context, parameter: click.Parameter, value: str | None) -> list[str] | None:
    return None if value is None else [part.strip() for part in value.split(",") if part.strip()]


def parse_json(context: click.Context, parameter: click.Parameter, value: str | None) -> Any:
    try:
        return None if value is None else json.loads(value)
    except ValueError as error:
        raise click.BadParameter(f"this is not JSON: {error}") from None


def model_argument(command: F) -> F:
    def refuse(context: click.Context, parameter: click.Parameter, value: str | None) -> None:
        if value is not None:  # as other servers take it
            raise click.UsageError(f"Name the model with no flag: {context.command_path} {value}")

    command = click.option("--model", "as_flag", hidden=True, expose_value=False, callback=refuse)(command)
    return click.argument("model", required=False, envvar="BATON_MODEL")(command)


model_options = settings_options(ModelSettings, skip=["model"])
config_option = click.option(
    "--config", type=click.Path(path_type=Path), envvar="BATON_CONFIG", help="A TOML file of settings and models."
)
