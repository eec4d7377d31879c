"""Routing decisions in states that real processes pass through too quickly to be caught in."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from gateway.api.access import find_model
from gateway.caller import Caller, Key
from gateway.config import ServerSettings
from gateway.errors import ApiError
from gateway.fleet import discovery
from gateway.fleet.attempts import Attempts, call
from gateway.fleet.client import Drained, WorkerClient, WorkerLost
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import Monitor
from gateway.fleet.routing import Router, blocks
from gateway.fleet.worker import Worker
from gateway.generation import Generation
from gateway.services import Services
from gateway.tasks import cancel, until
from gateway.text.answer import Answer
from gateway.text.decoding import Decoder, Vocabulary
from workers.protocol.deployment import Deployment
from workers.protocol.messages import VERSION, EncodeRequest, GenerateRequest, Handshake, InferRequest


def add(fleet, name, fingerprint="old", client=None, context=9):
    worker = Worker(name, ["model"])
    deployment = Deployment(device_map={}, dtype="float32", weight_bytes=0, kv_tokens=4096)
    fields = {"vocab_size": 9, "max_context": context, "stop_ids": [], "sampling": {}, "deployment": deployment}
    worker.handshake, worker.state, worker.client = (
        Handshake(fingerprint=fingerprint, **fields),
        "ready",
        client or name,
    )
    fleet.workers.append(worker)
    fleet.tokenizers[fingerprint] = None
    fleet.notify()
    return worker


def test_a_cache_key_keeps_its_worker_when_another_goes_down():
    fleet = Fleet(1)
    a, b, c = (add(fleet, name) for name in "abc")
    before, after = ([Router().choose(ready, [], str(key)) for key in range(90)] for ready in ([a, b, c], [a, c]))
    assert min(map(before.count, (a, b, c))) > 15
    assert all(old in (new, b) for old, new in zip(before, after, strict=True))


class Traffic:
    """Two workers, and answers that stay under way until the block ends."""

    def __init__(self, stack):
        self.stack, self.router, fleet = stack, Router(), Fleet(1)
        self.workers = [add(fleet, name) for name in "ab"]

    async def send(self, tokens, salt="", stays=False):
        worker = self.router.choose(self.workers, prefix := blocks(tokens, salt))
        async with contextlib.AsyncExitStack() as brief:
            stack = self.stack if stays else brief
            await stack.enter_async_context(worker.lease())
            stack.enter_context(self.router.sending(worker, prefix))
        return worker


def with_traffic(test):
    async def main():
        async with contextlib.AsyncExitStack() as stack:
            await test(Traffic(stack))

    return lambda: asyncio.run(main())


@with_traffic
async def test_a_chat_returns_to_its_cache_until_the_load_outweighs_it(traffic):
    chat = list(range(640))
    home = await traffic.send(chat)
    for others in range(7):
        if (await traffic.send([*chat, others])) is not home:
            break
        await traffic.stack.enter_async_context(home.lease())
    assert others in (5, 6)


@with_traffic
async def test_a_prompt_that_everyone_shares_leaves_no_worker_idle(traffic):
    for client in range(8):
        await traffic.send([0] * 1500 + [client] * 40, stays=True)
    assert [worker.load for worker in traffic.workers] == [4, 4]


@with_traffic
async def test_what_a_worker_has_evicted_or_lost_or_holds_for_another_key_draws_nothing(traffic):
    chat = list(range(640))

    async def draws(salt=""):
        async with home.lease():
            return traffic.router.choose(traffic.workers, blocks(chat, salt)) is home

    home = await traffic.send(chat)
    assert await draws() and not await draws("another")
    with traffic.router.sending(home, blocks([7] * 4096, "")):
        assert not await draws()
    with traffic.router.sending(home, blocks(chat, "")):
        home.instance = "restarted"
    assert not await draws()


def test_workers_that_were_already_dead_are_not_blamed_on_the_request():
    async def main(port):
        fleet = Fleet(0.1)
        for name in "abcd":
            add(fleet, name, client=WorkerClient(f"http://127.0.0.1:{port}", None))
        with pytest.raises(ApiError, match="came back"):
            await call(fleet, "old", None, "/encode", EncodeRequest())

    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        asyncio.run(main(deaf.getsockname()[1]))


def test_only_attempts_without_progress_count_and_suspects_take_turns():
    async def main():
        fleet = Fleet(60)
        worker, suspects = add(fleet, "a"), []

        async def outcome(*losses):
            attempts, losses, alone = Attempts(fleet, "old", None), list(losses), []

            async def job(worker, client):
                alone.append(attempts.alone)
                suspects.append(attempts.alone)
                assert sum(suspects) <= 1
                await asyncio.sleep(0)
                suspects.remove(attempts.alone)
                if losses and (loss := losses.pop(0)) == "after a token":
                    attempts.made_progress()
                    raise WorkerLost
                if len(alone) <= count:
                    raise loss

            def revive(*_):
                worker.state = "ready"

            count = len(losses)
            with contextlib.suppress(ApiError):
                await attempts.run(job, on_loss=revive)
                return alone
            worker.state = "ready"
            return "failed"

        assert await outcome(*[Drained] * 9, *["after a token"] * 9) == [False] * 19
        assert await outcome(WorkerLost, WorkerLost, WorkerLost) == "failed"
        assert await outcome(WorkerLost, WorkerLost, "after a token", WorkerLost) == [False, False, True, False, False]
        together = await asyncio.gather(*(outcome(WorkerLost, WorkerLost) for _ in range(3)))
        assert together == [[False, False, True]] * 3

    asyncio.run(main())


def test_an_answer_that_ends_just_as_its_worker_is_declared_down_is_not_run_again():
    async def generate(request, take):
        take({"ids": [1], "finish": "length"})
        worker.mark_down("frozen")
        await asyncio.Event().wait()

    async def main():
        async with Generation(services, Caller(), model, [answer], None) as generation:
            await asyncio.gather(*generation._tasks)
            return await generation.collect()

    services = Services(ServerSettings(failover_timeout=0))
    worker = add(services.fleet, "a", client=SimpleNamespace(generate=generate))
    model = services.fleet.model("model")
    vocabulary = Vocabulary(SimpleNamespace(pieces=["a", "b"], special_ids=[], strips_space=False), 9)
    answer = Answer(0, GenerateRequest(prompt=[0], max_tokens=1), Decoder(vocabulary), [])
    assert [(each.text, each.finish) for each in asyncio.run(main())] == [("b", "length")]
    assert not services.handovers


def test_a_twin_with_too_short_a_context_is_passed_over_even_when_it_is_the_only_one_up():
    async def main():
        fleet = Fleet(60)

        def twin(name, context):
            return add(fleet, name, client=SimpleNamespace(call=lambda *_: asyncio.sleep(0, name)), context=context)

        def infer(*lengths):
            return call(fleet, "old", "model", "/infer", InferRequest(inputs=[{"ids": [1] * n} for n in lengths]))

        _, long = twin("short", 4), twin("long", 9)
        assert [await infer(4), await infer(1, 5), await infer(9)] == ["short", "long", "long"]
        long.mark_down("gone")
        waiting = asyncio.create_task(infer(5))
        assert await infer(4) == "short"
        twin("next", 5)
        assert await waiting == "next"

    asyncio.run(main())


@pytest.mark.parametrize(("max_tokens", "chosen"), [(3, "short"), (4, "long")])
def test_an_answer_moves_only_to_a_twin_that_can_hold_all_of_it(max_tokens, chosen):
    def worker(name, context):
        async def generate(request, take):
            used.append(name)
            if name == "first":
                worker("short", 4), worker("long", 5)
                raise WorkerLost
            take({"ids": [1], "finish": "length"})

        add(services.fleet, name, client=SimpleNamespace(generate=generate), context=context)

    async def main():
        async with Generation(services, Caller(), services.fleet.model("model"), [answer], None) as generation:
            await generation.collect()

    services, used = Services(ServerSettings()), []
    services.router.choose = lambda ready, *_: ready[0]
    worker("first", 9)
    vocabulary = Vocabulary(SimpleNamespace(pieces=["a", "b"], special_ids=[], strips_space=False), 9)
    answer = Answer(0, GenerateRequest(prompt=[0], max_tokens=max_tokens), Decoder(vocabulary), [])
    asyncio.run(main())
    assert used == ["first", chosen]


def test_a_request_that_waits_for_a_worker_takes_the_weights_that_come_back():
    async def main():
        fleet = Fleet(60)
        add(fleet, "a").mark_down("gone")
        waiting = asyncio.create_task(fleet.when_ready(fleet.model("model"), lambda: fleet.model("model")))
        await asyncio.sleep(0)
        add(fleet, "b", "new")
        assert (await waiting).handshake.fingerprint == "new"

    asyncio.run(main())


def test_an_alias_that_a_reload_has_yet_to_move_gives_a_key_no_other_model():
    fleet, key = Fleet(1), Key("narrow", models=frozenset({"alias"}))
    own, other, coming = (add(fleet, name) for name in "abc")
    own.names, other.names, coming.names, coming.listed = ["own", "alias"], ["other"], ["other", "alias"], False
    assert find_model(fleet, key, "alias", ["generate"]).name == "own"
    with pytest.raises(ApiError, match="not served"):
        find_model(fleet, key, "other", ["generate"])


def test_idle_connections_that_died_unnoticed_cost_one_attempt_in_all():
    event = b'data: {"ids": [1], "finish": "length"}\n\n'

    async def answer_once(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            await reader.readuntil(b"}")
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(event), event))
            await reader.read(1)  # as after a reboot, only the next request shows that the connection is gone

    async def main():
        async with await asyncio.start_server(answer_once, "127.0.0.1", 0) as server:
            client = WorkerClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", None)

            def generate():
                return client.generate(GenerateRequest(prompt=[1], max_tokens=1), lambda event: True)

            await asyncio.gather(*(generate() for _ in range(4)))
            with pytest.raises(WorkerLost):
                await generate()
            await generate()
            await client.close()

    asyncio.run(main())


@pytest.mark.parametrize("reply", [ApiError("Bad request."), {"protocol": VERSION}])
def test_a_stranger_at_a_workers_address_does_not_fail_the_status_page(reply):
    async def answer(path, accept):
        if isinstance(reply, Exception):
            raise reply
        return reply

    fleet = Fleet(1)
    worker = add(fleet, "a", client=SimpleNamespace(call=answer))
    worker.stats.running = 3
    asyncio.run(Monitor(fleet, 1).refresh())
    assert worker.stats.running == 3


def test_a_worker_that_the_gateway_fails_on_is_tried_again_and_can_be_removed(monkeypatch):
    tries = []

    async def check(self, worker, client):
        tries.append(worker)
        raise RuntimeError("its tokenizer can't be built")

    async def main():
        fleet = Fleet(1)
        finder = discovery.Discovery(["http://127.0.0.1:1"], None, Monitor(fleet, 1))
        running = asyncio.create_task(finder.run())
        async with asyncio.timeout(20):
            await until(lambda: len(tries) > 1)
            assert fleet.workers[0].state == "down" and "RuntimeError" in fleet.workers[0].reason
            await finder.change([], 1, lambda: None)
        assert not fleet.workers
        await cancel(running)

    monkeypatch.setattr(Monitor, "_check", check)
    monkeypatch.setattr(discovery, "RETRY_INTERVAL", 0.05)
    asyncio.run(main())
