"""Baton's public interface as a set of lines, one for each thing that a user can rely on.

It looks only from outside, so it reads the released code and today's alike.
"""

import json
import re
import tempfile
import tomllib
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.release.release import RECORDED, python

DESCRIBE_COMMANDS = """
import json, pkgutil, sys, click
main = pkgutil.resolve_name(sys.argv[1])
print(json.dumps(click.Context(main).to_info_dict()["command"], default=lambda value: None))
"""
DESCRIBE_PACKAGE = """
import inspect, gateway

def describe(name, value):
    print(name)
    if inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            by_place = f" at {place}" if each.kind <= each.POSITIONAL_OR_KEYWORD else ""
            print(f"{name}({each.replace(annotation=each.empty)}){by_place}")

for name in gateway.__all__:
    describe(name, value := getattr(gateway, name))
    for member in dir(value) if inspect.isclass(value) and not issubclass(value, Exception) else ():
        if not member.startswith("_") or member in ("__enter__", "__exit__"):
            describe(f"{name}.{member}", getattr(value, member))
"""
CONFIG_TABLES = {"": "", "models.": "[[models]]", "keys.": "[[keys]]", "sampling.": "[sampling]"}
# Each with a value that Baton refuses by the variable's name, which shows that it is read.
FLAGLESS_VARIABLES = {"BATON_LOG_LEVEL": "loud", "BATON_WORKER_SECRET": " "}
KEYED_BY_DATA = ("device_map", "max_memory")  # in /status


def commands(root):
    """Commands, their arguments and flags, and the variables and defaults of those."""
    entry_point = tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]["baton"]
    main = json.loads(_output(python(root, "-c", DESCRIBE_COMMANDS, entry_point)))
    for name, command in [("baton", main), *((f"baton {name}", each) for name, each in main["commands"].items())]:
        yield name
        arguments = [each for each in command["params"] if each["param_type_name"] == "argument"]
        for each in command["params"]:
            spellings = [f"<{arguments.index(each)}>"] if each in arguments else each["opts"] + each["secondary_opts"]
            for spelling in spellings:
                yield f"{name} {spelling}"
                yield from (f"{name} {spelling} {fact}" for fact in _facts(each))


def _facts(parameter):
    if not parameter["required"]:
        yield "is optional"
    if parameter.get("is_flag"):
        yield "takes no value"
    if parameter["multiple"]:
        yield "repeats"
    if parameter["envvar"]:
        yield f"reads {parameter['envvar']}"
    yield from (f"takes {choice}" for choice in parameter["type"].get("choices", ()))
    # A setting's flag has no default of its own, so that a config file can fill it in, and its help states one.
    stated = (parameter.get("help") or "").partition("Default: ")[2].removesuffix(".")
    if parameter["default"] is not None:
        yield f"defaults to {parameter['default']}"
    elif values := re.findall(r"^\S+$|\d+", stated):  # of a phrase only the numbers, so that it can be reworded
        yield f"defaults to {', '.join(values)}"


def variables(root):
    for name, wrong in FLAGLESS_VARIABLES.items():
        refusal = python(root, "-m", "gateway", "worker", "--port=0", "--devices=cuda:999", env={name: wrong})
        if name in refusal.stderr:
            yield name


def config_keys(root):
    with tempfile.TemporaryDirectory() as folder:
        for prefix, header in CONFIG_TABLES.items():
            (path := Path(folder, "baton.toml")).write_text(f"{header}\nnot_a_key = 1")
            refusal = python(root, "-m", "gateway", "compose", "--config", path).stderr
            yield from (prefix + key for key in re.search(r"Valid keys: (.*)\.", refusal)[1].split(", "))


def package(root):
    """What `from gateway import ...` offers, with each function's parameters."""
    return _output(python(root, "-c", DESCRIBE_PACKAGE)).splitlines()


def routes(server):
    """Each route, its status for an empty request, and the fields of its body."""
    spec = server.http.get("/openapi.json").json()
    pages = {path: {"get": {}} for path in ("/", "/console/main.js", "/gradio_chat", "/openapi.json")}
    for path, methods in (pages | spec["paths"]).items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            reply = server.http.request(method, re.sub(r"{\w+}", "tiny", path), json={} if method == "post" else None)
            yield f"{route} answers {reply.status_code}"
            body = operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema", {})
            if "$ref" in body:
                body = spec["components"]["schemas"][body["$ref"].rpartition("/")[2]]
            yield from (f"{route} takes {field}" for field in body.get("properties", ()))


def status(server):
    """The fields of /status with their types. The server's settings there show their real defaults."""
    body = server.http.get("/status").json()
    yield from _fields(body, "")
    for name, value in body["server_config"].items():
        if name not in ("port", "api_key"):  # which the caller chose
            yield f".server_config.{name} defaults to {json.dumps(value)}"


def failovers(server):
    """The fields of /status that only a failover fills in."""
    return _fields(server.http.get("/status").json()["failovers"], ".failovers")


def _fields(value, path):
    if isinstance(value, dict) and not path.endswith(KEYED_BY_DATA):
        for name, each in value.items():
            yield f"{path}.{name}"
            yield from _fields(each, f"{path}.{name}")
    elif isinstance(value, list):
        for each in value:
            yield from _fields(each, f"{path}[]")
    elif value is not None:
        yield f"{path} is {'number' if type(value) in (int, float) else type(value).__name__}"


def metrics(server):
    for family in text_string_to_metric_families(server.http.get("/metrics").text):
        if family.name.startswith("baton_"):  # the rest are prometheus_client's, and depend on the system
            yield f"{family.name} is a {family.type}"
            yield from (f"{sample.name} has {label}" for sample in family.samples for label in sample.labels)


def _output(done):
    assert done.returncode == 0, done.stderr
    return done.stdout


OF_THE_CODE = (commands, variables, config_keys, package)
OF_A_SERVER = (routes, status, metrics)


def missing(look, subject):
    """The recorded lines that `look` no longer finds. New lines don't count."""
    recorded = (RECORDED / f"{look.__name__}.txt").read_text().splitlines()
    assert recorded
    return sorted(set(recorded) - set(look(subject)))
