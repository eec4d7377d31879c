"""The client to a worker, against a server that sends the bytes it is given."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from gateway.errors import ApiError
from gateway.fleet.client import Unreachable, WorkerClient, WorkerLost
from workers.protocol.messages import GenerateRequest

REQUEST = GenerateRequest(prompt=[1], max_tokens=1)
STREAM = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"


def reply(body, status=200, headers=b""):
    return b"HTTP/1.1 %d X\r\n%scontent-length: %d\r\n\r\n%s" % (status, headers, len(body), body)


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


@contextlib.asynccontextmanager
async def serving(*replies, hangs_up=False):
    replies, seen = list(replies), SimpleNamespace(writers=[], closed=asyncio.Event())

    async def answer(reader, writer):
        seen.writers.append(writer)
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            while await reader.readuntil(b"\r\n\r\n"):  # a body counts as the start of the next head
                writer.write(replies.pop(0))
                if hangs_up:
                    break
        seen.closed.set()

    async with asyncio.timeout(60), await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        with contextlib.closing(WorkerClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)) as client:
            yield client, seen
        await asyncio.gather(*(writer.wait_closed() for writer in seen.writers), return_exceptions=True)


async def first_event(client):
    async with contextlib.aclosing(client.generate(REQUEST)) as events:
        return await anext(events)


def test_calls_and_streams_share_a_connection_until_the_worker_says_to_close_it():
    whole = STREAM + chunk(b'data: {"ids": [1], "finish": "stop"}\n\n') + chunk(b"")

    async def main():
        async with serving(reply(b"1\n"), whole, reply(b"2", headers=b"connection: close\r\n"), reply(b"3")) as (
            client,
            seen,
        ):
            assert await client.call("/health") == 1
            assert await first_event(client) == {"ids": [1], "finish": "stop"}
            assert await client.call("/health") == 2 and len(seen.writers) == 1
            assert await client.call("/health") == 3 and len(seen.writers) == 2

    asyncio.run(main())


def test_events_that_come_together_are_merged_and_a_torn_one_waits_for_its_end():
    async def main():
        start = STREAM + chunk(b'data: {"ids": [1]}\n\ndata: {"ids": [2]}\n\ndata: {"ids": [3]}\n')
        async with serving(start) as (client, seen), contextlib.aclosing(client.generate(REQUEST)) as events:
            assert await anext(events) == {"ids": [1, 2]}
            seen.writers[0].write(chunk(b"\n"))
            seen.writers[0].close()
            assert await anext(events) == {"ids": [3]}
            with pytest.raises(WorkerLost, match="ended early"):
                await anext(events)

    asyncio.run(main())


@pytest.mark.parametrize("job", [first_event, lambda client: client.call("/infer", REQUEST)])
def test_a_cancelled_job_closes_its_socket(job):
    async def main():
        async with serving(STREAM) as (client, seen):
            waiting = asyncio.create_task(job(client))
            while not seen.writers:  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            waiting.cancel()
            await seen.closed.wait()

    asyncio.run(main())


@pytest.mark.parametrize("job", [first_event, lambda client: client.call("/health")])
@pytest.mark.parametrize(
    ("sent", "kind", "words"),
    [
        (reply(b'{"error": "Too long."}', 400), ApiError, "Too long"),
        (reply(b'{"error": "Draining."}\n\n', 503), Unreachable, "it answered 503: Draining"),
        (reply(b"Internal Server Error", 500), ApiError, "failed on this request"),
        (reply(b"<html>", 404), WorkerLost, "like a Baton worker"),
        (b"SSH-2.0\r\n", WorkerLost, "like a Baton worker"),
        (reply(b"{}")[:-1], WorkerLost, "ended early"),
    ],
)
def test_each_bad_reply_has_its_error(job, sent, kind, words):
    async def main():
        async with serving(sent, hangs_up=True) as (client, _):
            with pytest.raises(kind, match=words) as caught:
                await job(client)
            assert caught.type is kind

    asyncio.run(main())
