"""`from gateway import serve`"""

import asyncio
import os
import signal
import socket
import subprocess
import sys

import openai
import psutil
import pytest

from gateway import StartupError, serve
from tests.support.console import KEY
from tests.support.models import greedy, save_tiny
from tests.support.servers import environment, eventually
from tests.support.tokenizers import EOS, sentencepiece_tokenizer


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    return folder, save_tiny(folder)


def alive(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def family():
    return set(psutil.Process().children(recursive=True))


@pytest.mark.slow
def test_it_serves_from_a_thread_that_has_ended_and_stops_within_an_event_loop(tiny, monkeypatch, tmp_path):
    (folder, model), tokenizer, others = tiny, sentencepiece_tokenizer(), family()
    messages = [{"role": "user", "content": "Hello"}]
    prompt = tokenizer.apply_chat_template(messages, return_dict=False)
    pieces = tokenizer.convert_ids_to_tokens(greedy(model, prompt, 6, eos_token_id=EOS))
    # By bytes: for one invalid byte, transformers replaces its valid neighbours too.
    spelt = [bytes.fromhex(piece[3:5]) if piece.startswith("<0x") else piece.encode() for piece in filter(None, pieces)]
    expected = b"".join(spelt).decode(errors="replace")
    monkeypatch.setenv("BATON_NAME", "overridden")
    monkeypatch.setenv("BATON_LOG_LEVEL", "warning")
    config = tmp_path / "baton.toml"
    config.write_text('max_context = 64\nlog_format = "json"')
    settings = {"name": "tiny", "api_key": KEY, "devices": "cpu", "dtype": "float32", "eager": True, "config": config}
    server = asyncio.run(asyncio.to_thread(serve, folder, sampling={"temperature": 0}, **settings))

    async def cell():
        with server, openai.OpenAI(base_url=server.base_url, api_key=KEY, max_retries=0) as client:
            started = family() - others
            assert len(started) >= 2
            for process in started:
                assert KEY not in str([process.cmdline(), process.environ()])
                process.send_signal(signal.SIGINT)  # as when a notebook's cell is interrupted
            await asyncio.sleep(0.5)
            assert [(each.id, each.max_model_len) for each in client.models.list()] == [("tiny", 64)]
            reply = client.chat.completions.create(model="tiny", messages=messages, max_tokens=6)
            assert reply.choices[0].message.content == expected != ""
            with pytest.raises(openai.AuthenticationError):
                client.with_options(api_key="wrong").models.list()
        return started

    assert not alive(asyncio.run(cell()))
    server.stop()
    assert "stopped" in repr(server) and "Traceback" not in server.log


def test_a_failed_start_is_one_clear_exception(tiny):
    others = family()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for settings, words in [
            ({"max_contxt": 9}, "Did you mean `max_context`?"),
            ({"max_context": "many"}, "max-context"),
            ({"dtype": object()}, "`dtype` takes"),
            ({"port": taken.getsockname()[1]}, "already in use"),
        ]:
            with pytest.raises(StartupError) as caught:
                serve(tiny[0], **settings)
            assert words in str(caught.value) and "\n" not in str(caught.value)
    assert not alive(family() - others)


CALLER = """
import os, sys, threading, time
import gateway
assert not {"torch", "transformers", "pydantic", "httpx", "click", "starlette"} & sys.modules.keys()
threading.Thread(target=gateway.serve, args=[sys.argv[1]], kwargs={"devices": "cpu"}).start()
input()
if (fork := os.fork()):
    print(fork, flush=True)
time.sleep(300)
"""


@pytest.mark.slow
def test_nothing_outlives_a_caller_that_is_killed_even_if_a_fork_of_it_lives_on(tiny):
    command, pipe = [sys.executable, "-c", CALLER, tiny[0]], subprocess.PIPE
    with subprocess.Popen(command, env=environment(), stdin=pipe, stdout=pipe) as caller:
        try:
            eventually(lambda: caller.poll() is not None or len(psutil.Process(caller.pid).children(True)) >= 2)
            started = psutil.Process(caller.pid).children(recursive=True)
            os.write(caller.stdin.fileno(), b"\n")
            fork = psutil.Process(int(caller.stdout.readline()))
        finally:
            caller.kill()
    try:
        eventually(lambda: not alive(started), 60)
        assert alive([fork])
    finally:
        fork.kill()
