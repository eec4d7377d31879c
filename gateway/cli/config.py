"""Merges flags, `BATON_*` variables and the config file, in that order of precedence."""

import codecs
import difflib
import logging
import os
import tomllib
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from gateway.cli.options import flag
from gateway.config import SECRETS, KeySettings, ServerSettings
from workers.protocol.errors import StartupError
from workers.protocol.settings import ModelSettings, SamplingDefaults
from workers.protocol.transport import clean_secret

log = logging.getLogger("baton")

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)


@dataclass(frozen=True)
class Config:
    server: ServerSettings
    models: list[ModelSettings]
    workers: list[str]  # URLs, for `baton gateway`


def load_config(path: Path | None, flags: Table) -> Config:
    """Model keys at the top of the file, and model flags, apply to every `[[models]]` entry."""
    flags = {name: value for name, value in flags.items() if value is not None}
    table = _read(path) if path else {}
    table = _checked(table, [*ServerSettings.model_fields, *ModelSettings.model_fields, "models", "workers"], str(path))
    entries, workers = table.get("models", [{}]), table.get("workers", [])
    if not entries or not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StartupError(f"{path}: write each model as its own [[models]] table, with double brackets.")
    if not isinstance(workers, list) or not all(isinstance(url, str) for url in workers):
        raise StartupError(f'{path}: `workers` must be a list of URLs, like ["http://host:8001"].')

    if "models" in table and "model" in flags:  # MODEL picks among the file's models
        wanted = flags.pop("model")
        known = [str(entry.get("name", entry.get("model"))) for entry in entries]
        entries = [entry for entry in entries if wanted in (entry.get("name"), entry.get("model"))]
        if not entries:
            raise StartupError(f"{path} has no model {wanted!r}. Choose from: {', '.join(known)}.")
    models = []
    for number, entry in enumerate(entries, 1):
        where = f"{path}, model {number}" if "models" in table else str(path)
        values = table | _checked(entry, ModelSettings.model_fields, where)
        if "models" in table and "model" not in values:
            raise StartupError(f'{where}: say which model it is, with model = "owner/name".')
        if isinstance(values.get("sampling"), dict):
            shared = table["sampling"] if isinstance(table.get("sampling"), dict) else {}
            values["sampling"] = _sampling(shared, where) | _sampling(values["sampling"], where)
        own_flags = flags
        if isinstance(flags.get("sampling"), dict):  # it replaces only the values that it names
            stated = values["sampling"] if isinstance(values.get("sampling"), dict) else {}
            own_flags = flags | {"sampling": stated | _sampling(flags["sampling"], flag("sampling"))}
        models.append(_build(ModelSettings, values, own_flags, where))

    names = Counter(name for model in models for name in (model.served_name, *model.aliases))
    if twice := [name for name, count in names.items() if count > 1]:
        raise StartupError(f"The name {twice[0]!r} is used twice. Give each model its own `name` and `aliases`.")
    server = _server(table, flags, str(path))
    if "models" in table and len(models) == len(table["models"]):
        for key in server.keys:
            for name in sorted(set(key.models or ()) - set(names)):  # a worker elsewhere may serve it
                log.warning("The key %r lists the model %r, which %s does not have.", key.name, name, path)
    return Config(server, models, workers)


def _server(table: Table, flags: Table, where: str) -> ServerSettings:
    """What only a gateway needs, such as a key beyond loopback, is checked in `Keys.update`."""
    entries, source = (flags["keys"], flag("keys")) if "keys" in flags else (table.get("keys", []), where)
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise StartupError(f"{source}: write each key as its own [[keys]] table, or in JSON as an object in a list.")
    keys = []
    for number, entry in enumerate(entries, 1):
        place = f"{source}, key {number}"
        keys.append(_build(KeySettings, _checked(entry, KeySettings.model_fields, place), {}, place))
    server = _build(ServerSettings, table, flags | {"keys": keys}, where)
    # click takes an empty variable for an unset one, which here would quietly open the server to all.
    unset = None if keys or server.allow_keyless else os.environ.get("BATON_API_KEY")
    secrets = {
        "api_key": clean_secret(server.api_key or unset, "The API key (--api-key, BATON_API_KEY)"),
        "admin_key": clean_secret(server.admin_key, "The admin key (--admin-key, BATON_ADMIN_KEY)"),
    }
    return server.model_copy(update=secrets)


def _read(path: Path) -> Table:
    try:
        raw = path.read_bytes()
        # Windows editors add a BOM, and PowerShell's `>` writes UTF-16.
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise StartupError(f"Cannot read the config file {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and a Windows path needs single ones."
        if "\xa0" in text:
            hint = "It has no-break spaces, as text copied from a web page may. Replace them with plain ones."
        raise StartupError(f"{path} is not valid TOML: {error}. {hint}") from None


def _checked(table: Table, valid: Collection[str], where: str) -> Table:
    """Keys may be spelt like their flags, with dashes."""
    result = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in valid:
            guess = "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name.lower(), valid, 1))
            raise StartupError(f"{where}: unknown key {key!r}.{guess} Valid keys: {', '.join(sorted(valid))}.")
        if name in result:
            raise StartupError(f"{where}: {name!r} is set twice. Keep one.")
        result[name] = value
    return result


def _sampling(table: Table, where: str) -> Table:
    values = _checked(table, SamplingDefaults.model_fields, where)
    for name, value in values.items():
        if isinstance(value, bool):  # or it would be read as 0 or 1
            raise StartupError(f"{where}: {name} is not a switch. Give it a number.")
    return values


def _build(kind: type[S], from_file: Table, flags: Table, where: str) -> S:
    values = {name: value for name, value in (from_file | flags).items() if name in kind.model_fields}
    for name, value in values.items():
        if isinstance(value, bool) and kind.model_fields[name].annotation is not bool:  # or true would be read as 1
            raise StartupError(f"{where}: {name} is not a switch. `baton serve --help` says what it takes.")
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        name, *inner = [str(part) for part in first["loc"]] or [""]
        place = " ".join([flag(name) if name in flags else f"{where}: {name}", *inner])
        problem = first["msg"].removeprefix("Value error, ")
        if first["type"] not in ("value_error", "missing") and name not in SECRETS:
            problem += f", not {first['input']!r}"
        if not name:
            place = "" if kind is not KeySettings else where
        raise StartupError(f"{place}: {problem}." if place else f"{problem}.") from None
