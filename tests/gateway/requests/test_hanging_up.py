"""Work that nobody waits for any more is dropped."""

import json
import socket

import httpx
import pytest

from tests.support.servers import eventually

LONG = 4000  # tokens; at the scripted pace they would take most of a minute


def connect(server, **body):
    payload = json.dumps({"prompt": "count", "max_tokens": LONG} | body).encode()
    connection = socket.create_connection(("127.0.0.1", httpx.URL(server.url).port))
    connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(payload))
    connection.sendall(payload)
    return connection


def assert_freed(server, tokens_before, streams):
    eventually(lambda: (server.workers[0]["running"], server.workers[0]["waiting"]) == (0, 0))
    assert server.workers[0]["kv_usage"] == 0
    assert server.metric("generation_tokens_total") - tokens_before < streams * LONG / 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_frees_every_choice(scripted, stream):
    before = scripted.metric("generation_tokens_total")
    with connect(scripted, stream=stream, n=3):
        eventually(lambda: scripted.workers[0]["running"] == 3)
        assert scripted.workers[0]["kv_usage"] > 0
    assert_freed(scripted, before, 3)
    assert "Traceback" not in scripted.log


def test_queued_work_is_dropped_too_and_a_waiting_stream_gets_comments(scripted):
    before = scripted.metric("generation_tokens_total")
    with connect(scripted, n=128), connect(scripted, n=128):
        eventually(lambda: scripted.workers[0]["running"] == 256)
        with connect(scripted, stream=True) as queued:
            eventually(lambda: b"\n: waiting\n" in queued.recv(4096))
            assert scripted.workers[0]["waiting"] == 1
        eventually(lambda: scripted.workers[0]["waiting"] == 0)
        assert scripted.workers[0]["running"] == 256
    assert_freed(scripted, before, 256)


def test_a_stop_string_frees_the_sequence(scripted):
    before = scripted.metric("generation_tokens_total")
    assert (
        scripted.post("/v1/completions", prompt="count", max_tokens=LONG, stop=" 3")["choices"][0]["text"] == " 0 1 2"
    )
    assert_freed(scripted, before, 1)
