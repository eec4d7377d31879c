"""`baton chat`, `status` and `reload`. Every call names its server, so that none goes to the default address."""

import json
import os
import pty
import select
import signal
import socket
import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from gateway.cli.clients import _first_generator
from gateway.cli.main import main
from tests.support.console import KEY, proxy
from tests.support.scripted import ScriptedWorker
from tests.support.servers import environment, eventually


@pytest.fixture
def run(pair):
    def invoke(*args, input=None, **env):
        env = {"BATON_URL": pair.url, "BATON_API_KEY": KEY} | env
        return CliRunner().invoke(main, args, input, env, catch_exceptions=False, color=True)

    return invoke


@pytest.mark.slow
def test_a_prompt_and_piped_input_give_one_plain_answer(run):
    for args, piped, answer in [
        (["«a", "b»"], None, "a b"),
        ([], "«one\ntwo 🦀»\n", "one\ntwo 🦀"),
        (["«question"], "\ufefffile»", "question\n\nfile"),
        (["--system", "«from the system»", "hi"], None, "from the system"),
    ]:
        result = run("chat", *args, input=piped)
        assert (result.exit_code, result.stdout, result.stderr) == (0, f"{answer}\n", "")
    got = json.loads(run("chat", "SAMPLING?", "--temperature", "0", "--top-k", "3", "--top-p", "0.5").stdout)
    assert (got["temperature"], got["top_k"], got["top_p"]) == (0, 3, 0.5)
    thought = run("chat", "«<think>Hm</think>Four»")
    assert (thought.stdout, click.unstyle(thought.stderr)) == ("Four\n", "Hm\n")
    assert "token limit" in run("chat", "count", "--max-tokens", "3").stderr


@pytest.mark.slow
def test_a_model_cannot_send_the_terminal_commands(run):
    result = run("chat", "«a\x1b]0;title\x07\x1b[2J\x9b1m\x08\u202e\r\n\tb»")
    assert result.stdout == "a\\x1b]0;title\\x07\\x1b[2J\\x9b1m\\x08\\u202e\n\tb\n"


@pytest.mark.slow
def test_each_failure_names_its_fix(run, pair):
    with socket.socket() as unused, proxy(pair.url, "/elsewhere") as (other, _), ScriptedWorker() as worker:
        unused.bind(("127.0.0.1", 0))  # ours, and not listening
        for args, options, words in [
            (["status", "--url", f"127.0.0.1:{unused.getsockname()[1]}"], {}, "Start one with `baton serve`"),
            (["chat", "hi", "--url", f"127.0.0.1:{unused.getsockname()[1]}"], {}, "No server answers at"),
            (["status", "--url", other], {}, "Check that --url is a Baton gateway"),
            (["status", "--url", "http://"], {}, "is not a server's URL"),
            (["status", "--url", "127.0.0.1:port"], {}, "is not a server's URL"),
            (["status"], {"BATON_API_KEY": None}, "needs an API key. Set BATON_API_KEY"),
            (["reload", "--url", other], {}, "Check that --url is a Baton gateway"),
            (["reload", "--url", "127.0.0.1:0"], {}, "is not a server's URL"),
            (["reload", "--admin-key", "wrong"], {}, "Restart the server with --admin-key"),
            (["chat", "hi", "--api-key", "wrong"], {}, "refused the API key"),
            (["chat", "hi", "--model", "absent"], {}, "Choose from: scripted"),
            (["chat", "«half» FAIL!"], {}, "The script ran out."),
            (["chat", "hi", "--top-p", "nan"], {}, "Give it a number"),
            (["chat"], {"input": b"\xff"}, "not UTF-8"),
            (["chat"], {}, "nothing to send"),
            (["status", "--url", worker.url], {}, "is a worker"),
            (["serve", "--model", "owner/name"], {}, "serve owner/name"),
        ]:
            result = run(*args, **options)
            assert result.exit_code and words in result.stderr, (args, result.stderr)


@pytest.mark.slow
def test_status_as_a_table_and_as_json(run, pair):
    workers = pair.workers
    with proxy(pair.url, "/llm") as (url, _):
        table = run("status", "--url", f"{url}/llm/v1/")
    assert table.exit_code == 0 and f"{url}/llm is ready" in table.stdout
    for worker in workers:
        row = next(line for line in table.stdout.splitlines() if line.startswith(worker["id"]))
        assert worker["state"] in row and "scripted" in row and "float32" in row
    shown = json.loads(run("status", "--json").stdout)["workers"]
    assert [worker["id"] for worker in shown] == [worker["id"] for worker in workers]


@pytest.mark.slow
def test_at_a_terminal_ctrl_c_stops_the_answer_and_the_chat_goes_on(pair):
    ours, theirs = pty.openpty()
    # Tests that a script started with `&` ignore SIGINT, and so would their children.
    program = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); import gateway.cli.main as cli"
    command = [sys.executable, "-c", f"{program}; cli.main()", "chat", "--url", pair.url]
    env = environment({"BATON_API_KEY": KEY, "TERM": "dumb"})
    process = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs, env=env)

    def until(words, typed=""):
        os.write(ours, typed.encode())
        screen = b""
        while words.encode() not in screen:
            assert select.select([ours], [], [], 120)[0], screen
            screen += os.read(ours, 65536)
        return screen.decode(errors="replace")

    try:
        until("\n> ")
        until("10 11 12", "count\n")
        process.send_signal(signal.SIGINT)
        assert "Stopped" in until("\n> ")
        eventually(lambda: not any(worker["running"] for worker in pair.workers))
        assert "Error: The script ran out." in until("\n> ", "«half» FAIL!\n")
        until("\n> ", "/new\n")
        # The model repeats what lies between the marks, so the second answer needs the history.
        assert "first\r\n" in until("\n> ", "«first»\n")
        assert "first»\r\n" in until("\n> ", "second»\n")
        assert "first»\r\n" in until("\n> ", "/retry\n")
        os.write(ours, b"\x04")
        assert process.wait(60) == 0
    finally:
        process.kill()
        process.wait()
        os.close(ours)
        os.close(theirs)


def test_help_cuts_no_summary_short():
    assert "..." not in CliRunner().invoke(main, ["--help"], terminal_width=78).stdout.partition("Commands:")[2]


def test_chat_chooses_an_adapter_for_a_key_that_lacks_the_base_model():
    workers = [{"task": "generate", "model": "base", "adapters": [{"name": "legal"}]}]
    chosen = [_first_generator({"workers": workers, "allowed_models": each}) for each in (None, ["legal"])]
    assert chosen == ["base", "legal"]
