"""/openapi.json is a true description, and requests made from it cause no server error."""

import json
import os
import subprocess
import sys

import pytest
from jsonschema import Draft202012Validator

from gateway.server.routes import ROUTES
from tests.support.servers import environment

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "8")  # for each route


@pytest.fixture(scope="module")
def description(quick):
    return quick.http.get("/openapi.json").json()


def test_every_route_is_described(description):
    described = [(method.upper(), path) for path, methods in description["paths"].items() for method in methods]
    assert sorted(described) == sorted((route.method, route.path.replace(":path", "")) for route in ROUTES)


@pytest.mark.parametrize(
    ("path", "good", "bad"),
    [
        (
            "/v1/chat/completions",
            {"messages": [{"role": "user", "content": [{"type": "text", "text": "a"}]}]},
            {"n": 0},
        ),
        ("/v1/completions", {"prompt": "a", "stop": "b"}, {"prompt": 5}),
        ("/v1/responses", {"input": "a", "tool_choice": "auto"}, {"temperature": 3}),
        (
            "/v1/messages",
            {"messages": [{"role": "user", "content": "a"}], "system": "b", "max_tokens": 1},
            {"system": 1},
        ),
        ("/v1/embeddings", {"input": "a"}, {"input": [None]}),
    ],
)
def test_the_short_forms_are_described_too(description, path, good, bad):
    schema = description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
    validator = Draft202012Validator(description | schema)
    validator.validate(good)
    assert not validator.is_valid(good | bad)


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(quick, description, tmp_path):
    # Left to chance, nearly every request would name a model that isn't served, or ask for thousands of tokens.
    narrowed = json.loads(json.dumps(description))
    for schema in narrowed["components"]["schemas"].values():
        fields = schema.get("properties", {})
        for name in {"model", "previous_response_id"} & fields.keys():
            del fields[name]
        for name in {"n", "max_tokens", "max_completion_tokens", "max_output_tokens"} & fields.keys():
            fields[name] = {"type": "integer", "minimum": 1, "maximum": 4}
    (tmp_path / "openapi.json").write_text(json.dumps(narrowed))
    before = quick.metric("generation_tokens_total")
    command = [
        *(sys.executable, "-c", "from schemathesis.cli import schemathesis; schemathesis()", "run", "openapi.json"),
        *("--url", quick.url, "--header", "Authorization: Bearer ann-secret", "--checks", "not_a_server_error"),
        *("--phases", "fuzzing", "--max-examples", EXAMPLES, "--seed", "1", "--suppress-health-check", "all"),
        *("--include-path-regex", "^/(v1|chat|instruct|classify|(de)?tokenize)", "--request-timeout", "300"),
    ]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert quick.metric("generation_tokens_total") > before
