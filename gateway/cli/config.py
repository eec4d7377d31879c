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

from gateway.cli.options import spellings
from gateway.config import SECRETS, KeySettings, ServerSettings
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings, SamplingDefaults
from workers.common.transport import clean_secret

log = logging.getLogger("baton")

Table = dict[str, Any]
S = TypeVar("S", bound=BaseModel)


@dataclass(frozen=True)
class Config:
    """All that flags, variables and the config file say."""

    server: ServerSettings
    models: list[ModelSettings]
    workers: list[str]  # URLs, for `baton gateway`


def load_config(path: Path | None, flags: Table) -> Config:
    flags = {name: value for name, value in flags.items() if value is not None}
    valid = [*ServerSettings.model_fields, *ModelSettings.model_fields, "models", "workers"]
    where = str(path)
    table = _checked(_read(path), valid, where) if path else {}
    workers = table.get("workers", [])
    if not isinstance(workers, list) or not all(isinstance(url, str) for url in workers):
        raise StartupError(f'{where}: `workers` must be a list of URLs, like ["http://host:8001"].')
    models = _listed_models(table, flags, where) if "models" in table else [_model(table, {}, flags, where)]
    names = Counter(name for model in models for name in (model.served_name, *model.aliases, *model.lora))
    if twice := [name for name, count in names.items() if count > 1]:
        raise StartupError(
            f"The name {twice[0]!r} is used twice. Give each model its own `name`, `aliases` and `lora`."
        )
    server = _server(table, flags, where)
    if "models" in table and len(models) == len(table["models"]):
        for key in server.keys:
            for name in sorted(set(key.models or ()) - set(names)):  # no error, since a worker elsewhere may serve it
                log.warning("The key %r lists the model %r, which %s does not have.", key.name, name, where)
    return Config(server, models, workers)


def _listed_models(table: Table, flags: Table, where: str) -> list[ModelSettings]:
    """The file's `[[models]]`, or those that MODEL picks among them."""
    entries, wanted = table["models"], flags.get("model")
    if not entries or not _is_tables(entries):
        raise StartupError(f"{where}: write each model as its own [[models]] table, with double brackets.")
    flags = {name: value for name, value in flags.items() if name != "model"}
    models = []
    for number, entry in enumerate(entries, 1):
        if wanted is None or wanted in (entry.get("name"), entry.get("model")):
            place = f"{where}, model {number}"
            own = _checked(entry, ModelSettings.model_fields, place)
            if "model" not in table | own:
                raise StartupError(f'{place}: say which model it is, with model = "owner/name".')
            models.append(_model(table, own, flags, place))
    if not models:
        known = ", ".join(str(entry.get("name", entry.get("model"))) for entry in entries)
        raise StartupError(f"{where} has no model {wanted!r}. Choose from: {known}.")
    return models


def _model(shared: Table, own: Table, flags: Table, where: str) -> ModelSettings:
    """One model's settings: flags, then its own keys, then the file's. `sampling` merges value by value."""
    sampling: Table = {}
    layers = []
    for layer, place in ((shared, where), (own, where), (flags, spellings("sampling"))):
        if isinstance(layer.get("sampling"), dict):
            sampling = sampling | _sampling(layer["sampling"], place)
            layer = layer | {"sampling": sampling}
        layers.append(layer)
    shared, own, flags = layers
    return _build(ModelSettings, shared | own, flags, where)


def _server(table: Table, flags: Table, where: str) -> ServerSettings:
    """The server's settings. What only a gateway needs, such as a key beyond loopback, `Keys.update` checks."""
    entries, source = (flags["keys"], spellings("keys")) if "keys" in flags else (table.get("keys", []), where)
    if not _is_tables(entries):
        raise StartupError(f"{source}: write each key as its own [[keys]] table, or in JSON as an object in a list.")
    keys = []
    for number, entry in enumerate(entries, 1):
        place = f"{source}, key {number}"
        keys.append(_build(KeySettings, _checked(entry, KeySettings.model_fields, place), {}, place))
    server = _build(ServerSettings, table, flags | {"keys": keys}, where)
    # click takes an empty variable for an unset one, which here would quietly open the server to all.
    unset = None if keys or server.allow_keyless else os.environ.get("BATON_API_KEY")
    secrets = {
        "api_key": clean_secret(server.api_key or unset, spellings("api_key")),
        "admin_key": clean_secret(server.admin_key, spellings("admin_key")),
    }
    return server.model_copy(update=secrets)


def _is_tables(value: object) -> bool:
    return isinstance(value, list) and all(isinstance(entry, dict) for entry in value)


def _read(path: Path) -> Table:
    try:
        raw = path.read_bytes()
        # Windows editors add a BOM, and PowerShell's `>` writes UTF-16.
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
        if not text.strip():  # as a failed save leaves it; a reload would drop every key and model
            raise StartupError(f"{path} is empty. Write settings in it, or leave out --config.")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise StartupError(f"Cannot read the config file {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError:
        raise StartupError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = "Text needs straight quotes, and a Windows path needs single ones."
        if "\xa0" in text:
            hint = "It has no-break spaces, as text copied from a web page may. Replace them with plain ones."
        elif text.lstrip().startswith("```"):
            hint = "Remove the ``` lines around it."
        raise StartupError(f"{path} is not valid TOML: {error}. {hint}") from None


def _checked(table: Table, valid: Collection[str], where: str) -> Table:
    """The table with its keys checked. They may be spelt like their flags, with dashes."""
    result = {}
    for key, value in table.items():
        name = key.replace("-", "_")
        if name not in valid:
            if name == "api_key" and "key" in valid:  # moved up, it would lose this table's limits
                raise StartupError(f"{where}: write the secret as `key`. The server's {key!r} goes above all tables.")
            if name in (*ServerSettings.model_fields, "workers"):  # TOML puts it in the table that it follows
                raise StartupError(f"{where}: {key!r} is the server's setting. Move it above the file's first table.")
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

    def source(name: str) -> str:
        return spellings(name) if name in flags else f"{where}: {name}"

    for name, value in values.items():
        if isinstance(value, bool) and kind.model_fields[name].annotation is not bool:  # or true would be read as 1
            raise StartupError(f"{source(name)} is not a switch. `baton serve --help` says what it takes.")
    try:
        return kind(**values)
    except ValidationError as error:
        first = error.errors()[0]
        problem = first["msg"].removeprefix("Value error, ")
        if not first["loc"]:  # a rule about several fields
            raise StartupError(f"{where}: {problem}." if kind is KeySettings else f"{problem}.") from None
        name, *inner = map(str, first["loc"])
        if first["type"] not in ("value_error", "missing") and name not in SECRETS:
            problem += f", not {first['input']!r}"
        raise StartupError(f"{' '.join([source(name), *inner])}: {problem}.") from None
