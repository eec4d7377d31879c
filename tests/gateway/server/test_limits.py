"""Requests that are too large or too slow, and clients that stop reading. `keyless` waits 2 seconds for a client."""

import asyncio
import contextlib
import json
import socket
import tracemalloc

import psutil
import pytest
from pydantic import ValidationError

from gateway.api.body import parse
from gateway.api.openai.chat import ChatRequest
from gateway.errors import ApiError
from tests.support.servers import eventually

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "«ok»"}
HEALTH = b"GET /health HTTP/1.1\r\nhost: localhost\r\n"


def connect(server, data=b""):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(60)
    client.connect(("127.0.0.1", server.http.base_url.port))
    client.sendall(data)
    return client


def head(length):
    return f"POST {COMPLETIONS} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n\r\n".encode()


def until_closed(client):
    data = bytearray()
    with client, contextlib.suppress(ConnectionResetError):
        while part := client.recv(2**16):
            data += part
    return bytes(data)


def is_held(server, client):
    held = psutil.Process(server.process.pid).net_connections()
    return any(each.raddr and each.raddr.port == client.getsockname()[1] for each in held)


def nested(depth):
    return b'{"messages": %s, "metadata": %s}' % (json.dumps([HELLO]).encode(), b"[" * depth + b"]" * depth)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": [HELLO] * 16385}, "16384"),
        ({"n": 129}, "128"),
        ({"tools": [{"type": "function", "function": {"name": f"f{index}"}} for index in range(257)]}, "256"),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": {"title": "a" * 2**20}},
                }
            },
            "1 MiB",
        ),
        ({"stop": ["a"] * 65}, "64"),
        ({"stop": "a" * 1025}, "1024"),
        ({"metadata": [[]] * 2**18}, "262144 JSON values"),
        ({"metadata": [0.5] * 2**18}, "262144 JSON values"),
    ],
)
def test_a_limit_is_named(keyless, fields, words):
    reply = keyless.http.post(CHAT, json={"messages": [HELLO]} | fields)
    assert reply.status_code == 400 and words in reply.json()["error"]["message"], reply.text


def test_validation_stops_at_the_first_bad_item():
    with pytest.raises(ValidationError) as caught:
        ChatRequest.model_validate({"messages": [HELLO | {"tool_calls": [1] * 1000}] * 10})
    assert caught.value.error_count() == 1


def test_nesting(keyless):
    assert keyless.http.post(CHAT, content=nested(127)).status_code == 200
    for depth in (128, 2000, 100_000):
        assert "128 levels" in keyless.http.post(CHAT, content=nested(depth)).json()["error"]["message"]


def test_a_large_body_gets_the_same_answer(keyless):
    body = {"messages": [HELLO], "metadata": {"text": '\\"[{' * 2**19, "ids": [1] * 2**19}}
    assert keyless.post(CHAT, **body)["choices"][0]["message"]["content"] == "ok"


@pytest.mark.parametrize(("start", "end"), [(b"\xef\xbb\xbf", b"}"), (b"", b"")], ids=["BOM", "cut short"])
def test_mending_a_body_keeps_nothing_for_each_escape(start, end):
    content = start + b'{"messages": [{"role": "user", "content": "%s"}]' % (rb"\\\ud83e\\" * 2**15) + end
    tracemalloc.start()
    try:
        with contextlib.nullcontext() if end else pytest.raises(ApiError, match="not valid JSON"):
            body = asyncio.run(parse(ChatRequest, content))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 16 * len(content)  # orjson asks for 12 times, of which it touches one
    assert not end or body.messages[0].for_template()["content"] == "\\\ufffd\\" * 2**15


def test_a_body_that_is_too_large_is_refused_before_it_is_sent(keyless):
    with connect(keyless, head(2**30)) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 413")


def test_headers_have_a_limit_for_each_request(keyless):
    def request(size):
        return (HEALTH + b"cookie: ").ljust(size - 4, b"a") + b"\r\n\r\n"

    for _ in range(3):
        assert keyless.http.get("/health", headers={"cookie": "a" * 60000}).status_code == 200
    with connect(keyless, request(2**16)) as client:
        assert client.recv(4096).startswith(b"HTTP/1.1 200")
    reply = until_closed(connect(keyless, request(2**16 + 1)))
    assert reply.startswith(b"HTTP/1.1 431") and b"64 KiB" in reply


def test_endless_pipelining_is_cut_off(keyless):
    assert (
        until_closed(connect(keyless, (HEALTH + b"\r\n") * 9 + HEALTH + b"connection: close\r\n\r\n")).count(b" 200 ")
        == 10
    )
    assert until_closed(connect(keyless, (HEALTH + b"\r\n") * 200)).count(b" 200 ") < 200
    assert keyless.http.get("/health").is_success and "Traceback" not in keyless.log


def test_a_request_that_never_arrives_is_given_up(keyless):
    silent = connect(keyless)
    half_a_head = connect(keyless, HEALTH)
    half_a_body = connect(keyless, head(100) + b"{")
    second_request = connect(keyless, HEALTH + b"\r\n")
    assert second_request.recv(4096).startswith(b"HTTP/1.1 200")
    second_request.sendall(b"G")
    with connect(keyless, HEALTH + b"x: ") as dripping, pytest.raises(ConnectionError):
        eventually(lambda: dripping.sendall(b"a"), 60)  # a byte every 50 ms
    assert b"body did not arrive within 2 seconds" in until_closed(half_a_body)
    for client in (silent, half_a_head, second_request):
        reply = until_closed(client)
        assert b"HTTP/1.1 408" in reply and b"headers did not arrive within 2 seconds" in reply


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_stops_reading_is_dropped_and_delays_nobody(keyless, stream):
    """The reply, of 9 MB, is more than the kernel will buffer."""
    body = json.dumps(
        {"prompt": ["\x01" * 4000] * 3, "n": 128, "echo": True, "max_tokens": 0, "stream": stream}
    ).encode()
    with connect(keyless, head(len(body)) + body) as client:
        assert client.recv(12) == b"HTTP/1.1 200"
        assert is_held(keyless, client)
        assert keyless.post(COMPLETIONS, prompt="«ok»")["choices"][0]["text"].strip() == "ok"
        eventually(lambda: not is_held(keyless, client), 60)
        assert b"usage" not in (received := until_closed(client)) and b"[DONE]" not in received
    eventually(lambda: keyless.workers[0]["running"] == 0)
