"""The order in which tenants get threads and locks. Jobs end only when a test says so."""

import asyncio
import threading
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from tests.support import alphabet
from tests.support.servers import ROOT
from workers.common.encoding import EncodeError, EncodeRequest
from workers.common.fair_pool import FairLock, FairPool, current_tenant
from workers.common.settings import ModelSettings
from workers.server.app import WorkerApp


async def as_tenant(tenant, function, *args):
    current_tenant.set(tenant)
    return await function(*args)


async def until(check):
    async with asyncio.timeout(60):
        while not check():  # noqa: ASYNC110 (threads make it true)
            await asyncio.sleep(0.002)


class Jobs:
    """Each is named by its tenant's letter and a number."""

    def __init__(self, pool):
        self.pool, self.begun, self.ends, self.tasks = pool, [], {}, {}

    async def send(self, *names):
        for name in names:
            self.ends[name] = threading.Event()
            self.tasks[name] = asyncio.create_task(as_tenant(name[0], self.pool.run, self._run, name))
        await asyncio.sleep(0)

    async def end(self, name):
        """End a job, and return the one that gets its thread."""
        count = len(self.begun)
        self.ends[name].set()
        await until(lambda: len(self.begun) > count)
        return self.begun[count]

    async def finish(self):
        for end in self.ends.values():
            end.set()
        await asyncio.wait(self.tasks.values())

    def _run(self, name):
        self.begun.append(name)
        assert self.ends[name].wait(60)


def test_one_flood_leaves_a_thread_free_and_behind_two_a_newcomer_waits_for_one_job():
    async def scenario():
        jobs = Jobs(FairPool(1, "test"))
        await jobs.send("a1", "a2", "a3", "b1", "b2", "b3")
        await until(lambda: len(jobs.begun) == 2)
        assert sorted(jobs.begun) == ["a1", "b1"]
        await jobs.send("c1", "c2")
        assert [await jobs.end(name) for name in ("b1", "c1", "a1", "b2")] == ["c1", "b2", "a2", "c2"]
        await jobs.finish()

    asyncio.run(scenario())


def test_a_cancelled_job_keeps_its_thread_if_it_has_begun_and_otherwise_never_runs():
    async def scenario():
        jobs = Jobs(FairPool(1, "test"))
        await jobs.send("a1", "a2", "a3")
        await until(lambda: jobs.begun)
        for name in ("a1", "a2"):
            jobs.tasks[name].cancel()
        await asyncio.wait([jobs.tasks["a1"], jobs.tasks["a2"]])
        await as_tenant("b", jobs.pool.run, int)
        assert jobs.begun == ["a1"] and await jobs.end("a1") == "a3"
        await jobs.finish()

    asyncio.run(scenario())


def test_a_lock_goes_round_the_tenants():
    async def hold(name):
        await lock.acquire()
        order.append(name)
        await asyncio.sleep(0)
        lock.release()

    async def scenario():
        names = ["a1", "a2", "a3", "b1", "b2", "c1", "c2"]
        tasks = {name: asyncio.create_task(as_tenant(name[0], hold, name)) for name in names}
        await asyncio.sleep(0)
        tasks["c1"].cancel()
        await asyncio.wait(tasks.values(), timeout=60)

    lock, order = FairLock(), []
    asyncio.run(scenario())
    assert [sorted(order[:2]), sorted(order[2:4]), order[4:]] == [["a1", "b1"], ["a2", "c2"], ["b2", "a3"]]


@pytest.mark.parametrize("path", ["/encode", "/generate"])
def test_a_workers_tokenizer_and_grammar_compiler_serve_one_tenant_while_anothers_jobs_hang(path):
    def work(tenant):
        begun.append(tenant)
        assert tenant == "b" or over.wait(60)
        raise EncodeError("Done.", "prompt")

    async def send(client):
        tenant = current_tenant.get()
        body = EncodeRequest(text=tenant).model_dump()  # which names the tenant by itself
        return await client.post(path, json=body | {"prompt": [1], "max_tokens": 1, "grammar": tenant})

    async def scenario():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://worker") as client:
            flood = [asyncio.create_task(as_tenant("a", send, client)) for _ in range(40)]
            await until(lambda: len(begun) >= 2)
            assert (await as_tenant("b", send, client)).json()["error"] == "Done."
            assert begun == ["a", "a", "b"]
            over.set()
            await asyncio.gather(*flood)

    begun, over, app = [], threading.Event(), WorkerApp(ModelSettings(model="abc"), None)
    tokenizer = SimpleNamespace(is_fast=False, encode=lambda text, **options: work(text))
    app.service = replace(alphabet.service("lower"), tokenizer=tokenizer, constrain=lambda asked: work(asked.grammar))
    try:
        asyncio.run(scenario())
    finally:
        over.set()


def test_no_request_waits_in_a_pool_that_serves_in_order_of_arrival():
    folders = ["gateway/api", "gateway/requests", "gateway/text", "gateway/access"]
    files = [ROOT / "workers/server/app.py", *(file for each in folders for file in Path(ROOT, each).rglob("*.py"))]
    unfair = ("to_thread(", "run_in_executor(", "ThreadPoolExecutor(", "Semaphore(")
    assert [file.name for file in files if any(map(file.read_text().__contains__, unfair))] == []
