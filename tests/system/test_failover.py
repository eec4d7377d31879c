"""A seeded answer that loses its worker at a random token equals the one that doesn't, to the last bit."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import orjson
import pytest

from tests.support.mixed import KINDS, body, essence, from_chunks
from tests.support.servers import Process, Server, eventually

pytestmark = pytest.mark.slow


class Tap(BaseHTTPRequestHandler):
    """Stands between the gateway and a worker, and lets a chosen number of an answer's tokens through.

    A signal alone can't be aimed: a tiny model is many tokens further on by the time that it lands.
    """

    def do_GET(self):
        with contextlib.suppress(httpx.HTTPError, OSError):
            reply = self.server.http.get(self.server.upstream + self.path)
            self.begin(reply.status_code, {"content-length": len(reply.content)})
            self.wfile.write(reply.content)

    def do_POST(self):
        request = self.rfile.read(int(self.headers["content-length"]))
        allowed = self.server.allow(orjson.loads(request))
        with (
            contextlib.suppress(httpx.HTTPError, OSError),
            self.server.http.stream("POST", self.server.upstream + self.path, content=request) as reply,
        ):
            self.begin(reply.status_code, {})
            for line in filter(None, reply.iter_lines()):
                event = orjson.loads(line.removeprefix("data: "))
                if cut := len(event["ids"]) > allowed:
                    event.pop("finish", None)
                    event |= {key: event[key][:allowed] for key in ("ids", "logprobs") if key in event}
                allowed -= len(event["ids"])
                self.wfile.write(b"data: " + orjson.dumps(event) + b"\n\n")
                if cut:
                    self.server.on_cut()
                    return

    def begin(self, status, headers):
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()


class TapServer(ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture(scope="module")
def rig(tiny):
    def worker():
        return Process("gateway", "worker", tiny, "--devices", "cpu", "--dtype", "bfloat16", "--port", 0)

    with worker() as first, worker() as second, TapServer(("127.0.0.1", 0), Tap) as tap:
        tap.workers = [
            (each, "http://127.0.0.1:" + each.wait_for(r"ready on port (\d+)")[1]) for each in (first, second)
        ]
        tap.upstream, tap.http = tap.workers[0][1], httpx.Client(trust_env=False, timeout=300)
        threading.Thread(target=tap.serve_forever, daemon=True).start()
        with tap.http, Server("gateway", "--worker", f"http://127.0.0.1:{tap.server_port}") as server:
            yield server, tap
        tap.shutdown()


def streamed(server, request):
    return essence(
        from_chunks(server.stream("/v1/chat/completions", **request, stream_options={"include_usage": True}))
    )


def plain(server, request):
    return essence(server.post("/v1/chat/completions", **request))


def uninterrupted(server, tap, request):
    tap.allow = lambda request: 10**6
    return plain(server, request)


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_that_is_cut_off_again_and_again_is_the_same_answer(rig, kind):
    server, tap = rig
    request, rng, before = body(kind, 1), random.Random(kind), server.metric("failovers_total")
    expected = uninterrupted(server, tap, request)
    tap.allow, tap.on_cut = lambda request: rng.randint(1, 14), lambda: None
    assert streamed(server, request) == expected
    assert plain(server, request) == expected
    assert server.metric("failovers_total") - before >= 2 * (expected[0][2] // 20) > 0


def test_the_kinds_exercise_what_they_are_named_for(rig):
    def first(kind):
        return uninterrupted(*rig, body(kind, 1))[0][0][0]

    assert set(first("stop")[0]) == {"1", "2"} and first("stop")[3] == "stop"
    assert len(first("characters")[0]) == 16 and "\ufffd" not in first("characters")[0]
    assert first("tools")[3] == "tool_calls" and first("logprobs")[2]
    assert list(orjson.loads(first("schema")[0])) == ["city", "days"]


def test_answers_whose_worker_is_killed_go_on_at_another(rig):
    server, tap = rig
    requests = [body(kind, 2) for kind in KINDS]
    expected = [uninterrupted(server, tap, request) for request in requests]
    rng, held, dead = random.Random(0), [], threading.Event()
    tap.allow = lambda request: 10**6 if dead.is_set() else rng.randint(0, 20)
    tap.on_cut = lambda: (held.append(1), dead.wait())
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = [pool.submit(streamed, server, request) for request in requests]
        try:
            eventually(lambda: len(held) == sum(request.get("n", 1) for request in requests))
            (victim, _), (_, tap.upstream) = tap.workers
            victim.process.kill()
            victim.process.wait()
        finally:
            dead.set()
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer.result() == wanted
