"""A traceback in the log has an error's message where the model failed, and never where a user's text may be in it."""

import io
import logging
import subprocess
import sys

import pytest

from tests.support.architectures import save
from tests.support.encoders import save_encoder
from tests.support.engines import request, run, start_service
from tests.support.models import save_tiny
from tests.support.servers import ROOT, environment
from workers.common.logs import FORMATS, NO_USER_TEXT, log
from workers.model.sampling import grammar
from workers.protocol.messages import InferRequest, Input

LEFT_OUT = "(its message is left out"
WORDS = "the user's words"
WORKER_WITH_A_BUG = """
from gateway.cli.main import main
from workers.model import startup
startup.start = lambda launch, ranks: {}["no such weight"]
main()
"""


@pytest.fixture(params=FORMATS)
def logged(request, monkeypatch):
    """A function that returns the log so far."""
    handler = logging.StreamHandler(stream := io.StringIO())
    handler.setFormatter(FORMATS[request.param])
    monkeypatch.setattr(log, "handlers", [handler])
    return stream.getvalue


def fail(*_, **__):
    raise ValueError(WORDS)


@pytest.mark.parametrize("path", ["gateway/new.py", "workers/engine/new.py", "workers/model/new.py"])
def test_a_message_is_private_wherever_its_code_lives(logged, path):
    try:
        exec(compile("fail()", str(ROOT / path), "exec"))
    except ValueError:
        log.exception("It failed")
    assert "new.py" in logged() and f"ValueError {LEFT_OUT}" in logged() and WORDS not in logged()


def test_code_that_sees_no_text_gets_the_messages_of_an_error_and_its_cause(logged):
    try:
        raise RuntimeError("the effect") from KeyError("the cause")
    except RuntimeError:
        log.exception("It failed", extra=NO_USER_TEXT)
    assert "RuntimeError: the effect" in logged() and "KeyError: 'the cause'" in logged()


def test_an_error_in_compiling_a_grammar_is_private(logged, tmp_path, monkeypatch):
    save_tiny(tmp_path)
    service = start_service(tmp_path, eager=True)
    monkeypatch.setattr(grammar, "LLMatcher", fail)
    try:
        service.constrain(request([1], 1, grammar=f'start: "{WORDS}"'))
    except ValueError:
        log.exception("Exception in ASGI application")  # as uvicorn does
    assert "grammar.py" in logged() and WORDS not in logged()


def test_a_models_failure_in_a_step_can_be_read(logged, tmp_path):
    save(tmp_path, "Remote code", breaks_on=383)
    run(start_service(tmp_path, trust_remote_code=True).engine, request([5, 383], 1))
    assert "IndexError: a token that I can't read" in logged() and LEFT_OUT not in logged()


def test_an_encoders_failure_can_be_read(logged, tmp_path):
    save_encoder(tmp_path)
    engine = start_service(tmp_path).engine
    engine.submit(InferRequest(inputs=[Input(ids=[10**6])]))
    engine.step()
    assert "IndexError: index out of range" in logged() and LEFT_OUT not in logged()


@pytest.mark.slow
def test_a_failure_at_start_up_can_be_read(tmp_path):
    save_tiny(tmp_path)
    command = [sys.executable, "-c", WORKER_WITH_A_BUG, "worker", tmp_path, "--devices=cpu", "--port=0"]
    done = subprocess.run(command, env=environment({"BATON_LOG_LEVEL": "debug"}), capture_output=True, text=True)
    assert "\n    KeyError: 'no such weight'" in done.stderr  # indented, so in the log's traceback
