"""Routing decisions in states that real processes pass through too quickly to be caught in."""

import asyncio
import contextlib
import socket
from types import SimpleNamespace

import pytest

from gateway.access.admission import Admission, find_model
from gateway.access.keys import Caller, Key
from gateway.config import ServerSettings
from gateway.errors import ApiError
from gateway.fleet.client import Drained, WorkerClient, WorkerLost
from gateway.fleet.failover import Failover, addressed, call
from gateway.fleet.fingerprints import match_releases
from gateway.fleet.fleet import Fleet
from gateway.fleet.health import HealthMonitor
from gateway.fleet.routing import Router, blocks
from gateway.fleet.worker import Worker
from gateway.requests.generate import Generation
from gateway.requests.services import Services
from gateway.supervisor import discovery
from gateway.supervisor.source import poll_until
from gateway.text.answer import Answer, Detokenizer
from gateway.text.vocabulary import Vocabulary
from workers.protocol.deployment import Deployment
from workers.protocol.messages import (
    VERSION,
    AdapterInfo,
    EncodeRequest,
    GenerateRequest,
    Handshake,
    Health,
    InferRequest,
)


def add(fleet, name, fingerprint="old", client=None, context=9, standby=False):
    worker = Worker(name, ["model"], standby=standby)
    deployment = Deployment(device_map={}, dtype="float32", weight_bytes=0, kv_tokens=4096)
    fields = {"vocab_size": 9, "max_context": context, "stop_ids": [], "sampling": {}, "deployment": deployment}
    worker.client = client or name
    worker.greeted(Handshake(fingerprint=fingerprint, **fields), "first")
    worker.mark_ready()
    fleet.workers.append(worker)
    fleet.tokenizers[fingerprint] = None
    fleet.notify()
    return worker


def test_answers_move_both_ways_between_releases_but_not_between_weights_that_only_the_old_one_confuses():
    fleet = Fleet(1)
    old, new, other = (add(fleet, name, name) for name in ("old", "new", "other"))
    for worker in (new, other):  # as they are greeted
        worker.handshake.legacy_fingerprint = "old"
        match_releases(fleet.workers)
    takers = {name: asyncio.run(fleet.available(name, "model")) for name in ("old", "new", "other")}
    assert takers == {"old": [old, new, other], "new": [old, new], "other": [other]}
    request = GenerateRequest(prompt=[1], max_tokens=1, fingerprint="new")
    assert [addressed(request, worker).fingerprint for worker in (old, new)] == ["old", "new"]


def test_answers_go_on_when_their_only_worker_is_rolled_back():
    class Released:
        async def call(self, path, body):
            return worker.handshake.model_dump(exclude={"legacy_fingerprint"}) | {"fingerprint": "old"}

    worker = add(fleet := Fleet(0), "worker", "new")
    worker.handshake.legacy_fingerprint, fleet.tokenizers["old"] = "old", None
    for instance in ("rolled back", "and restarted"):
        health = Health(instance=instance, pid=1, names=["model"], state="ready")
        asyncio.run(HealthMonitor(fleet, 60)._greet(worker, Released(), health))
        worker.mark_ready()
        assert asyncio.run(fleet.available("new", "model")) == [worker] and worker.own_fingerprint == "old"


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
        suspects = []
        add(fleet, "a")

        async def outcome(*losses):
            alone = []
            with Failover(fleet, "old", None) as failover:
                for loss in [*losses, None]:
                    await failover.candidates()
                    alone.append(failover.alone)
                    suspects.append(failover.alone)
                    assert sum(suspects) <= 1
                    await asyncio.sleep(0)
                    suspects.remove(failover.alone)
                    if loss is None:
                        break
                    if loss == "after a token":
                        failover.made_progress()
                        loss = WorkerLost
                    try:
                        failover.lost(loss())
                    except ApiError:
                        return "failed"
            return alone

        assert await outcome(*[Drained] * 9, *["after a token"] * 9) == [False] * 19
        assert await outcome(WorkerLost, WorkerLost, WorkerLost) == "failed"
        assert await outcome(WorkerLost, WorkerLost, "after a token", WorkerLost) == [False, False, True, False, False]
        together = await asyncio.gather(*(outcome(WorkerLost, WorkerLost) for _ in range(3)))
        assert together == [[False, False, True]] * 3

    asyncio.run(main())


def test_an_answer_that_ends_just_as_its_worker_is_declared_down_is_not_run_again():
    async def generate(request):
        worker.mark_down("frozen")
        yield {"ids": [1], "finish": "length"}
        await asyncio.Event().wait()

    async def main():
        return await Generation(services, Caller(), model, [answer], None).collect()

    services = Services(ServerSettings(failover_timeout=0))
    worker = add(services.fleet, "a", client=SimpleNamespace(generate=generate))
    model = services.fleet.model("model")
    vocabulary = Vocabulary(SimpleNamespace(pieces=["a", "b"], special_ids=[], strips_space=False), 9)
    answer = Answer(0, GenerateRequest(prompt=[0], max_tokens=1), Detokenizer(vocabulary), [])
    assert [(each.text, each.finish) for each in asyncio.run(main())] == [("b", "length")]
    assert not services.failovers


def test_a_replica_with_too_short_a_context_is_passed_over_even_when_it_is_the_only_one_up():
    async def main():
        fleet = Fleet(60)

        def replica(name, context):
            return add(fleet, name, client=SimpleNamespace(call=lambda *_: asyncio.sleep(0, name)), context=context)

        def infer(*lengths):
            return call(fleet, "old", "model", "/infer", InferRequest(inputs=[{"ids": [1] * n} for n in lengths]))

        _, long = replica("short", 4), replica("long", 9)
        assert [await infer(4), await infer(1, 5), await infer(9)] == ["short", "long", "long"]
        long.mark_down("gone")
        waiting = asyncio.create_task(infer(5))
        assert await infer(4) == "short"
        replica("next", 5)
        assert await waiting == "next"

    asyncio.run(main())


@pytest.mark.parametrize(("max_tokens", "chosen"), [(3, "short"), (4, "long")])
def test_an_answer_moves_only_to_a_replica_that_can_hold_all_of_it(max_tokens, chosen):
    def worker(name, context):
        async def generate(request):
            used.append(name)
            if name == "first":
                worker("short", 4), worker("long", 5)
                raise WorkerLost
            yield {"ids": [1], "finish": "length"}

        add(services.fleet, name, client=SimpleNamespace(generate=generate), context=context)

    async def main():
        await Generation(services, Caller(), services.fleet.model("model"), [answer], None).collect()

    services, used = Services(ServerSettings()), []
    services.router.choose = lambda ready, *_: ready[0]
    worker("first", 9)
    vocabulary = Vocabulary(SimpleNamespace(pieces=["a", "b"], special_ids=[], strips_space=False), 9)
    answer = Answer(0, GenerateRequest(prompt=[0], max_tokens=max_tokens), Detokenizer(vocabulary), [])
    asyncio.run(main())
    assert used == ["first", chosen]


def test_each_adapters_prompt_goes_back_to_the_worker_that_has_it_cached_for_that_adapter():
    def worker(name):
        async def generate(request):
            used.append(name)
            yield {"ids": [1], "finish": "length"}

        own = add(services.fleet, name, client=SimpleNamespace(generate=generate), context=99)
        own.serve_adapters({each: AdapterInfo(digest=each, size=1) for each in "ab"})

    async def main():
        for name in "abbaab":
            answer = Answer(0, GenerateRequest(prompt=[0] * 70, max_tokens=1, adapter=name), Detokenizer(words), [])
            await Generation(services, Caller(), services.fleet.model(name), [answer], None).collect()

    services, used = Services(ServerSettings()), []
    worker("first"), worker("second")
    words = Vocabulary(SimpleNamespace(pieces=["a", "b"], special_ids=[], strips_space=False), 9)
    asyncio.run(main())
    a, b = used[:2]
    assert a != b and used == [a, b, b, a, a, b]


def test_a_request_that_waits_for_a_worker_takes_the_weights_that_come_back():
    async def main():
        fleet = Fleet(60)
        add(fleet, "a").mark_down("gone")
        waiting = asyncio.create_task(Admission(fleet, 1).admit(Caller(), "model", ["generate"]))
        await asyncio.sleep(0)
        add(fleet, "b", "new")
        assert (await waiting).handshake.fingerprint == "new"

    asyncio.run(main())


def test_an_alias_that_a_reload_has_yet_to_move_gives_a_key_no_other_model():
    fleet, key = Fleet(1), Key("narrow", models=frozenset({"alias"}))
    own, other, coming = add(fleet, "a"), add(fleet, "b"), add(fleet, "c", standby=True)
    own.names, other.names, coming.names = ["own", "alias"], ["other"], ["other", "alias"]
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

            async def generate():
                async with contextlib.aclosing(client.generate(GenerateRequest(prompt=[1], max_tokens=1))) as events:
                    await anext(events)

            await asyncio.gather(*(generate() for _ in range(4)))
            with pytest.raises(WorkerLost):
                await generate()
            await generate()
            client.close()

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
    asyncio.run(HealthMonitor(fleet, 1).refresh())
    assert worker.stats.running == 3


def test_a_worker_that_the_gateway_fails_on_is_tried_again_and_can_be_removed(monkeypatch):
    tries = []

    async def check(self, worker, client, loaded):
        tries.append(worker)
        raise RuntimeError("its tokenizer can't be built")

    async def main():
        fleet = Fleet(1)
        finder = discovery.Discovery(["http://127.0.0.1:1"], None, HealthMonitor(fleet, 1))
        running = asyncio.create_task(finder.run())
        async with asyncio.timeout(20):
            await poll_until(lambda: len(tries) > 1)
            assert fleet.workers[0].state == "down" and "RuntimeError" in fleet.workers[0].reason
            async with finder.changing([], 1):
                pass
        assert not fleet.workers
        running.cancel()

    monkeypatch.setattr(HealthMonitor, "_check", check)
    monkeypatch.setattr(discovery, "RETRY_INTERVAL", 0.05)
    asyncio.run(main())
