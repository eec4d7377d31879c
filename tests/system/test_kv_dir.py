"""`baton serve --kv-dir`: a prompt outlives a killed worker, and the server."""

import os
import signal

import pytest

from tests.support.models import random_prompt
from tests.support.servers import Server, eventually

pytestmark = pytest.mark.slow

ASKED = {"prompt": random_prompt(330), "max_tokens": 8, "seed": 1, "logprobs": 2, "ignore_eos": True}


def ask(server, **changes):
    reply = server.post("/v1/completions", **ASKED | changes)
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"], reply["choices"]


def test_prefixes_outlive_a_kill_and_a_stop(tiny, tmp_path):
    flags = ("serve", tiny, "--kv-dir", tmp_path, "--kv-dir-size", "64MiB")
    endless = {"prompt": random_prompt(330, 1), "max_tokens": 3000, "ignore_eos": True}
    with Server(*flags, "--devices", "cpu,cpu", "--shutdown-timeout", 1) as server:
        assert f"{tmp_path}, up to 64 MiB" in server.log
        cached, expected = ask(server)
        eventually(lambda: len(list(tmp_path.rglob("*.kv"))) >= 20 and server.metric("kv_dir_written_bytes_total"))
        used = eventually(lambda: [each for each in server.workers if each["prompt_tokens"]])
        os.kill(used[0]["pid"], signal.SIGKILL)
        assert cached == 0 and ask(server) == (320, expected)
        eventually(lambda: server.metric("kv_dir_loaded_tokens_total") == 320)
        assert ask(server, cache_salt="apart") == (0, expected)

        stream = server.stream("/v1/completions", **endless)
        next(stream)
        server.process.terminate()
        assert server.process.wait(120) == 0
        stream.close()
    with Server(*flags, "--devices", "cpu") as server:
        assert ask(server) == (320, expected) and ask(server, prompt=endless["prompt"])[0] == 320
        assert server.metric("kv_dir_errors_total") == 0
