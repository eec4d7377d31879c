"""One line a request, and nothing in it that a client wrote."""

import json
import subprocess
import sys

import pytest

from tests.support.servers import environment, eventually

ANN = {"authorization": "Bearer sk-ann"}


def line_of(server, reply):
    (line,) = eventually(lambda: [each for each in server.log.splitlines() if reply.headers["x-request-id"] in each])
    return line


def test_a_request_is_one_line_of_json(keyed):
    reply = keyed.http.post("/v1/completions", json={"model": "gpt-4o", "prompt": "«ok»"}, headers=ANN)
    entry, usage = json.loads(line_of(keyed, reply)), reply.json()["usage"]
    expected = {"key": "ann", "model": "fast", "status": 200, "route": "/v1/completions", "failovers": 0}
    assert expected.items() <= entry.items() and entry["seconds"] > 0
    assert (entry["prompt_tokens"], entry["completion_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])


def test_a_request_is_one_line_of_text(keyless):
    line = line_of(keyless, keyless.http.post("/v1/completions", json={"prompt": [5, 6], "max_tokens": 3}))
    assert "route=/v1/completions status=200 model=fast prompt_tokens=2 completion_tokens=3" in line


def test_a_hang_up_is_logged(keyed):
    body = {"model": "scripted", "prompt": "count", "max_tokens": 4000, "stream": True}
    with keyed.http.stream("POST", "/v1/completions", json=body, headers=ANN) as reply:
        next(reply.iter_lines())
    assert json.loads(line_of(keyed, reply))["status"] == 499


def test_polling_is_logged_only_when_it_is_refused(keyed):
    polls = [keyed.http.get(path, headers=ANN) for path in ("/health", "/ready", "/status", "/metrics")]
    assert json.loads(line_of(keyed, keyed.http.get("/metrics")))["error"] == "invalid_api_key"
    assert not any(poll.headers["x-request-id"] in keyed.log for poll in polls)


def test_no_text_or_key_is_logged(keyed):
    text = "private words"
    chat = {"model": "fast", "messages": [{"role": "user", "content": f"«{text}»"}], "user": text}
    replies = [
        keyed.http.post("/v1/chat/completions", json=chat | {f"{text}\n": 1}, headers=ANN | {"x-request-id": text}),
        keyed.http.post("/v1/chat/completions", json=chat | {"model": text}, headers=ANN),
        keyed.http.post("/v1/chat/completions", json=chat | {"temperature": text}, headers=ANN),
        keyed.http.post("/v1/completions", json={"model": "fast", "prompt": f"FAIL! «{text}»"}, headers=ANN),
        keyed.http.get(f"/v1/models/{text}%0A?key=sk-ann", headers=ANN),
        keyed.http.get(f"/{text}", headers=ANN),
        keyed.http.get("/status", headers={"authorization": "Bearer sk-private"}),
    ]
    assert [json.loads(line_of(keyed, each))["status"] for each in replies] == [200, 404, 400, 500, 404, 404, 401]
    assert "private" not in keyed.log and "sk-" not in keyed.log


BUG = """
import logging, sys
from workers.common.logs import configure_logging
configure_logging()
logging.getLogger("baton").warning("a\\n12:00:00 INFO    forged\\r\\x1b[2K\\u2028b \\ud83e")
try:
    try:
        {}[sys.argv[1]]
    except KeyError as error:
        raise ExceptionGroup(sys.argv[1], [error])
except Exception:
    logging.getLogger("uvicorn.error").exception("It failed")
"""


@pytest.mark.parametrize("form", ["text", "json"])
def test_no_message_forges_a_line_and_no_traceback_quotes_a_value(form):
    command = [sys.executable, "-c", BUG, "private"]
    log = subprocess.run(command, env=environment({"BATON_LOG_FORMAT": form}), capture_output=True, text=True).stderr
    records = [line for line in log.splitlines() if not line.startswith("    ")]
    assert len(records) == 2 and "\x1b" not in log
    assert "KeyError" in log and "line 8" in log and "private" not in log
    if form == "json":
        assert [json.loads(record)["level"] for record in records] == ["warning", "error"]
