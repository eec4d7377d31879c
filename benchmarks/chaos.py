"""Mixed requests against three gateways, while they, their workers and their files are abused. Linux only.

One gateway is `baton serve --devices cpu,cpu,cpu`, and two more share a pair of `baton worker`s. Every answer must
equal, to the last bit of its logprobs, what the model named by its fingerprint gives when left in peace.
`--features` chooses what they serve.
"""

import contextlib
import ctypes
import hashlib
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import click
import psutil
import torch

from tests.support.architectures import QWEN_EXPERTS
from tests.support.drafts import blurred
from tests.support.loras import save_lora
from tests.support.mixed import KINDS, body, essence
from tests.support.models import save_tiny
from tests.support.servers import ROOT, Process, Server, eventually, gone
from tests.support.vision import encoded, picture, save_seeing

# Each names a method of `Faults`. Those that start no process come while a worker is loading.
ROUND = (
    *("change_folder", "burst", "freeze", "drop", "retire", "pause_worker", "drop", "pause_gateway", "retire", "drop"),
    *("burst", "retire", "drop", "pause_worker", "retire", "pause_gateway", "drop", "burst", "retire", "drop"),
    *("kill", "drop", "freeze_load", "burst", "retire", "pause_gateway", "drop", "pause_worker", "retire", "drop"),
    *("burst", "retire", "pause_gateway", "drop", "pause_worker", "retire", "drop", "burst", "retire", "drop"),
)
RELOAD_EVERY = 80  # faults, since each reload starts every worker again, one after another
OF_SHARED_WORKERS = {"retire", "pause_worker"}
TIMEOUT = 5  # seconds: --worker-timeout and --load-timeout
STALL = 60  # seconds without a token, which a plain reply must take less than in all
SETTINGS = f"""
admin_key = "admin"
keys = [{{name = "steady", key = "steady"}}, {{name = "greedy", key = "greedy"}}]
worker_timeout = {TIMEOUT}
load_timeout = {TIMEOUT}
name = "chaos"
kv_memory = "2MiB"
"""  # so little KV that bursts preempt
SYS_PIDFD_GETFD = 438
CHAT = "/v1/chat/completions"
ADAPTER = "team"
TOGETHER = "kv_dtype = 'int8'\ndraft = '{model}/draft'\nkv_dir = '{site}/kv'\nkv_dir_size = '64MiB'\n"


class Features(NamedTuple):
    """The kind of model, and the lines of its config."""

    model_type: str
    lines: str = ""
    worker: str = "cpu"  # its devices
    sees: bool = False  # and has an adapter


FEATURES = {
    "none": Features("llama"),
    "all": Features("qwen3_5_moe", TOGETHER + f"lora.{ADAPTER} = '{{model}}/lora'\nlora_memory = '4MiB'", sees=True),
    "split": Features("qwen3_moe", TOGETHER + "quantize = 'int8'\nsplit = 'tensor'", "cpu+cpu"),
}


class Case(NamedTuple):
    """One seeded request."""

    kind: str
    seed: int
    model: str = "chaos"
    image: bool = False


BURST = Case("burst", 0)


def request(case: Case) -> dict:
    asked = body("sampling", 0) | {"n": 128, "max_tokens": 4} if case == BURST else body(case.kind, case.seed)
    shorter = {"max_tokens": min(asked["max_tokens"], 24)} if asked.get("ignore_eos") else {}
    if case.image:
        shown = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded(picture(case.seed))}"}}
        asked["messages"][0]["content"] = [shown, {"type": "text", "text": asked["messages"][0]["content"]}]
    return asked | shorter | {"logprobs": True, "model": case.model}


def save_model(folder: Path, features: Features, seed: int) -> None:
    """In bfloat16, as real checkpoints are, so that the default dtype is theirs."""
    if features.sees:
        model = save_seeing(folder, features.model_type, seed, max_position_embeddings=2048)[0]
    else:
        experts = QWEN_EXPERTS if "moe" in features.model_type else {}
        model = save_tiny(folder, features.model_type, seed, max_position_embeddings=2048, **experts)
    model.to(torch.bfloat16).save_pretrained(folder)
    if features.lines:
        blurred(folder, folder / "draft")
    if features.sees:
        save_lora(model, folder / "lora", seed, target_modules=["q_proj", "o_proj", "out_proj"])


def bearer(key: str) -> dict[str, str]:
    return {"authorization": f"Bearer {key}"}


class Answers:
    """The clients, and all that they have been told."""

    def __init__(self, seeds: int, features: Features) -> None:
        self.cases = [Case(kind, seed) for kind in KINDS for seed in range(seeds)]
        if features.sees:  # half have the adapter, and a third an image
            self.cases = [Case(*each[:2], ("chaos", ADAPTER)[at % 2], not at % 3) for at, each in enumerate(self.cases)]
        self.expected: dict[tuple[str, Case], bytes] = {}  # by fingerprint
        self.given: list[tuple[tuple[str, Case], bytes]] = []
        self.failures: list[str] = []
        self.hang_ups = 0
        self.longest_pause = 0.0

    @property
    def wrong(self) -> Counter:
        """Of the answers whose models have been learnt."""
        return Counter(key for key, digest in self.given if self.expected.get(key, digest) != digest)

    def learn(self, server: Server) -> None:
        """The answers of the model that is served now, one at a time."""
        self.expected.update(_digest(case, server.post(CHAT, **request(case))) for case in [*self.cases, BURST])

    def client(self, servers: list[Server], seed: int, stop: threading.Event, may_ask: Callable[[], bool]) -> None:
        rng = random.Random(seed)
        while not stop.wait(0.05 if may_ask() else 2):
            server, case = rng.choice(servers), rng.choice(self.cases)
            asked = request(case) | ({"cache_salt": str(rng.random())} if rng.random() < 0.2 else {})
            stream = self._timed(server.stream(CHAT, **asked, stream_options={"include_usage": True}))
            try:
                if (manner := rng.random()) < 0.05:
                    with contextlib.closing(stream):
                        next(stream), next(stream)
                    self.hang_ups += 1
                elif manner < 0.65:
                    self.given.append(_digest(case, _assemble(stream)))
                else:
                    began = time.monotonic()
                    self.given.append(_digest(case, server.post(CHAT, **asked)))
                    self._waited(began)
            except Exception as error:
                self.failures.append(f"{case} at {server.url}: {error!r}"[:500])

    def _timed(self, chunks: Iterator[dict]) -> Iterator[dict]:
        last = time.monotonic()
        with contextlib.closing(chunks):
            for chunk in chunks:
                last = self._waited(last)
                yield chunk

    def _waited(self, since: float) -> float:
        self.longest_pause = max(self.longest_pause, (now := time.monotonic()) - since)
        return now


def _assemble(chunks: Iterable[dict]) -> dict:
    """A stream as a plain reply. The SDK's way would take more CPU than the servers do."""
    deltas, reply = defaultdict(list), {"choices": []}
    for chunk in chunks:
        assert "error" not in chunk, chunk
        reply |= {name: chunk.get(name) for name in ("system_fingerprint", "usage")}
        for choice in chunk["choices"]:
            deltas[choice["index"]].append(choice)
    for _, parts in sorted(deltas.items()):
        calls = defaultdict(lambda: {"name": "", "arguments": ""})
        for call in (call for part in parts for call in part["delta"].get("tool_calls") or ()):
            for name, text in call["function"].items():
                calls[call["index"]][name] += text
        content = "".join(part["delta"].get("content") or "" for part in parts)
        scored = [each for part in parts for each in (part.get("logprobs") or {}).get("content") or ()]
        message = {"content": content, "tool_calls": [{"function": each} for each in calls.values()]}
        finish = parts[-1]["finish_reason"]
        reply["choices"].append({"message": message, "logprobs": {"content": scored}, "finish_reason": finish})
    return reply


def _digest(case: Case, reply: dict) -> tuple[tuple[str, Case], bytes]:
    """A float's repr has all its bits."""
    return (reply["system_fingerprint"], case), hashlib.sha256(repr(essence(reply)).encode()).digest()


class Site:
    """The servers and their files."""

    def __init__(
        self, stack: contextlib.ExitStack, folder: Path, features: Features, supervised: int, shared: bool
    ) -> None:
        self.features, self.devices = features, ",".join([features.worker] * supervised)
        self.folder, self.models = folder, [folder / "a", folder / "b"]
        for seed, model in enumerate(self.models):
            save_model(model, features, seed)
        (folder / "tmp").mkdir()
        lean = os.pathsep.join([str(ROOT), str(ROOT / "tests/support/lean")])
        env = {"PYTHONPATH": lean, "TMPDIR": str(folder / "tmp"), "OMP_NUM_THREADS": "1"}
        env |= {"WITH_EXTRAS": "1"} if "quantize" in features.lines else {}
        flags = "--config", self.write_model(), "--devices", features.worker, "--port", 0
        self.workers = [stack.enter_context(Process("gateway", "worker", *flags, env=env)) for _ in range(2 * shared)]
        self.supervisor = stack.enter_context(Server("serve", "--config", self.write_model(), env=env))
        self.urls = ["127.0.0.1:" + each.wait_for(r"ready on port (\d+)\n")[1] for each in self.workers]
        self.sharers = [
            stack.enter_context(Server("gateway", "--config", self.write_workers(index, self.urls), env=env))
            for index in range(2 * shared)
        ]
        self.gateways = [self.supervisor, *self.sharers]
        for server in self.gateways:
            server.http.headers.update(bearer("steady"))

    def write_model(self) -> Path:
        own = self.features.lines.format(model=self.models[0], site=self.folder)
        new = self.folder / "serve.new"
        new.write_text(f"model = '{self.models[0]}'\ndevices = '{self.devices}'{SETTINGS}{own}")
        return new.replace(self.folder / "serve.toml")  # whole, since workers may be reading it

    def write_workers(self, index: int, urls: list[str]) -> Path:
        (path := self.folder / f"gateway-{index}.toml").write_text(f"workers = {urls}{SETTINGS}")
        return path

    def processes(self) -> list[psutil.Process]:
        roots = [psutil.Process(each.process.pid) for each in (*self.gateways, *self.workers)]
        return [each for root in roots for each in (root, *root.children(recursive=True))]

    def footprint(self) -> dict[str, int]:
        """Of the gateways, once nothing runs. Idle connections to workers are kept on purpose, so they don't count."""
        for server in self.gateways:
            _wait_for_workers(server)
        eventually(
            lambda: not any(w["running"] or w["waiting"] or w["kv_usage"] for g in self.gateways for w in g.workers)
        )
        processes = self.processes()
        checkers = [each for each in processes if "checker" in " ".join(each.cmdline())]  # started when first needed
        assert len(checkers) <= 3 * len(self.gateways)
        ports = {each.laddr.port for one in processes for each in one.net_connections() if each.status == "LISTEN"}
        gateways = [psutil.Process(server.process.pid) for server in self.gateways]
        live = [each for one in gateways for each in one.net_connections() if each.status == "ESTABLISHED"]
        kept = [each for each in live if {each.raddr.port, each.laddr.port} & ports]
        return {
            "processes": len(processes) - len(checkers),
            "files": sum(each.num_fds() for each in gateways) - len(kept) - 2 * len(checkers),
            "connections": len(kept),
            "MB": self.megabytes(),
        }

    def megabytes(self) -> int:
        return max(psutil.Process(server.process.pid).memory_info().rss for server in self.gateways) // 10**6


class Faults:
    """What can go wrong. One that ends a worker first waits until it has a replica."""

    def __init__(self, site: Site, answers: Answers) -> None:
        self.site, self.answers, self.rng = site, answers, random.Random(0)
        self.victims: list[psutil.Process] = []
        self.bursts: Counter[int] = Counter()  # their requests, by status

    def kill(self) -> str:
        return self._signal(signal.SIGKILL)

    def freeze(self) -> None:
        self._signal(signal.SIGSTOP)

    def freeze_load(self) -> None:
        """Kill a worker, and freeze its successor as it loads."""
        killed = self.kill()
        pid = eventually(lambda: next(each["pid"] for each in self.site.supervisor.workers if each["id"] == killed))
        time.sleep(self.rng.random())
        self._end(pid, signal.SIGSTOP)

    def change_folder(self) -> None:
        """Copy other weights over the served ones for a while, add a file, and restart a worker with SIGTERM."""
        _wait_for_workers(self.site.supervisor)
        served, other = (model / "model.safetensors" for model in self.site.models)
        weights, due = served.read_bytes(), len(self.answers.given) + 10
        served.write_bytes(other.read_bytes())
        eventually(lambda: len(self.answers.given) >= due or self.answers.failures)
        served.write_bytes(weights)
        (served.parent / f"README-{due}.md").write_text("Notes on this model.")
        self._signal(signal.SIGTERM)

    def reload(self) -> None:
        """Swap the two models."""
        _wait_for_workers(self.site.supervisor)
        self.site.models.reverse()
        self.site.write_model()
        _reload(self.site.supervisor)

    def drop(self) -> None:
        """Shut down every HTTP connection of a worker, through a copy of its descriptor."""
        handle = os.pidfd_open(pid := self._busy(self.rng.choice(self.site.gateways))["pid"])
        ranks = {each.laddr for child in psutil.Process(pid).children() for each in child.net_connections()}
        for connection in psutil.Process(pid).net_connections():
            if connection.raddr in ranks:  # that would end the worker, and nothing here restarts a shared one
                continue
            if connection.raddr and (copy := ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, handle, connection.fd, 0)) >= 0:
                with contextlib.suppress(OSError), socket.socket(fileno=copy) as end:
                    end.shutdown(socket.SHUT_RDWR)
        os.close(handle)

    def burst(self) -> None:
        """Another key asks for 1,280 answers at once. It alone may be refused."""
        post = self.rng.choice(self.site.gateways).http.post
        with ThreadPoolExecutor(10) as pool:
            replies = list(pool.map(lambda _: post(CHAT, json=request(BURST), headers=bearer("greedy")), range(10)))
        statuses = [reply.status_code for reply in replies]
        assert 200 in statuses and set(statuses) <= {200, 429}, statuses
        self.bursts.update(statuses)
        self.answers.given += [_digest(BURST, reply.json()) for reply in replies if reply.status_code == 200]

    def retire(self) -> None:
        """One gateway lets a worker go and takes it back, which the other must not notice."""
        index, urls = self.rng.randrange(2), self.site.urls
        server, other = self.site.sharers[index], self.site.sharers[1 - index]
        _wait_for_workers(server)
        leaving, moved = self._busy(server)["id"], other.log.count("it is draining")
        for wanted in ([url for url in urls if url != leaving], urls):
            self.site.write_workers(index, wanted)
            _reload(server)
        assert other.log.count("it is draining") == moved

    def pause_gateway(self) -> None:
        """Hold a gateway up for longer than it lets a worker be silent."""
        server = self.rng.choice(self.site.gateways)
        blamed = server.log.count("has not answered")
        _pause(server.process)
        self._busy(server)
        assert server.log.count("has not answered") == blamed

    def pause_worker(self) -> None:
        """Freeze a shared worker until both gateways have given up on it."""
        _pause(self.rng.choice(self.site.workers).process)
        for server in self.site.sharers:
            _wait_for_workers(server)

    def _busy(self, server: Server) -> dict:
        return self.rng.choice(
            eventually(lambda: [w for w in server.workers if w["running"] and w["state"] == "ready"])
        )

    def _signal(self, number: int) -> str:
        _wait_for_workers(self.site.supervisor, 2)
        worker = self._busy(self.site.supervisor)
        self._end(worker["pid"], number)
        return worker["id"]

    def _end(self, pid: int, number: int) -> None:
        self.victims.append(victim := psutil.Process(pid))
        victim.send_signal(number)
        eventually(lambda: all(each["pid"] != pid for each in self.site.supervisor.workers), STALL, every=0.25)


def _wait_for_workers(server: Server, count: int | None = None) -> None:
    """Until `count` are ready, or all. It seldom asks, since /status takes CPU from the workers that load."""

    def enough() -> bool:
        states = [worker["state"] for worker in server.workers]
        return states.count("ready") >= (count or len(states))

    eventually(enough, 600, every=0.5)


def _reload(server: Server) -> None:
    reply = server.http.post("/admin/reload", headers=bearer("admin"), timeout=1800)
    assert reply.status_code == 200, reply.text


def _pause(process: subprocess.Popen) -> None:
    process.send_signal(signal.SIGSTOP)
    time.sleep(TIMEOUT + 1)
    process.send_signal(signal.SIGCONT)


def run(
    folder: Path,
    requests: int,
    faults: Sequence[str],
    features: Features,
    clients: int = 48,
    seeds: int = 4,
    supervised: int = 3,
    say: Callable[[str], None] = lambda line: None,
) -> dict:
    """Returns a report, or raises AssertionError."""
    with contextlib.ExitStack() as stack:
        site = Site(stack, folder, features, supervised, shared=bool(OF_SHARED_WORKERS & set(faults)))
        answers = Answers(seeds, features)
        striker, stop, struck, memory = Faults(site, answers), threading.Event(), 0, []
        _wait_for_workers(site.supervisor)
        answers.learn(site.supervisor)
        before, first_model = site.footprint(), site.models[0]

        def behind(ahead: int) -> bool:
            """Whether there are fewer answers than are due so many faults from now."""
            return len(answers.given) < requests * min(1, (struck + ahead) / len(faults)) and not answers.failures

        def wait_for_answers(ahead: int, more: int = clients // 3) -> None:
            due = len(answers.given) + more
            eventually(lambda: answers.failures or (not behind(ahead) and len(answers.given) >= due), 1800, every=0.2)

        with ThreadPoolExecutor(clients) as pool:
            try:
                for seed in range(clients):  # they slow down when far ahead, which leaves CPU to workers that load
                    pool.submit(answers.client, site.gateways, seed, stop, lambda: behind(20))
                for fault in faults:
                    wait_for_answers(-20)
                    getattr(striker, fault)()
                    struck += 1
                    memory.append(site.megabytes())
                    pause = f"longest pause {answers.longest_pause:.1f} s"
                    say(f"{struck} {fault}: {len(answers.given)} answers, {pause}, {memory[-1]} MB")
                    assert not answers.failures and not answers.wrong, (answers.failures, answers.wrong)
                wait_for_answers(0, clients + 1)  # so that one began after the last fault
            finally:
                stop.set()
        assert not answers.failures, answers.failures
        after = site.footprint()
        counts = {
            name: int(sum(server.metric(metric) for server in servers))
            for name, metric, servers in [
                ("failovers", "failovers_total", site.gateways),
                ("preemptions in shared workers", "num_preemptions_total", site.sharers[:1]),
            ]
        }
        if site.models[0] == first_model:
            striker.reload()
        answers.learn(site.supervisor)
        assert {key for key, _ in answers.given} <= answers.expected.keys(), "a fingerprint changed"
        assert not answers.wrong, answers.wrong
        assert (after["processes"], after["files"]) == (before["processes"], before["files"]), (before, after)
        assert not any(each.is_running() for each in striker.victims)
        assert not any("Traceback" in each.log for each in (*site.gateways, *site.workers))
        dtypes, processes = {each["dtype"] for each in site.supervisor.workers}, site.processes()
    eventually(lambda: all(map(gone, processes)))
    assert not [path for path in (folder / "tmp").rglob("*") if path.is_file()]
    shortest = min(len(fingerprint) for fingerprint, _ in answers.expected)  # an adapter's adds to its base's
    return {
        "answers": len(answers.given),
        "dtypes": dtypes,
        "models": len({fingerprint[:shortest] for (fingerprint, _), _ in answers.given}),
        "faults": dict(Counter(faults)),
        "hang-ups": answers.hang_ups,
        "requests of bursts, by status": dict(striker.bursts),
        **counts,
        "longest pause": round(answers.longest_pause, 1),
        "before": before,
        "after": after,
        "largest gateway's MB at each fault": memory,
    }


@contextlib.contextmanager
def hog() -> Iterator[None]:
    """A process that takes all the CPU that it can get, and ends by itself if this one is killed."""
    with subprocess.Popen([sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


@click.command(help=__doc__)
@click.option("--requests", default=20_000)
@click.option("--faults", default=200)
@click.option("--features", type=click.Choice(list(FEATURES)), default="all", show_default=True)
def main(requests: int, faults: int, features: str) -> None:
    began = time.monotonic()

    def say(line: str) -> None:
        print(f"{time.monotonic() - began:5.0f} s  {line}", flush=True)

    planned = ["reload" if n % RELOAD_EVERY == len(ROUND) - 1 else ROUND[n % len(ROUND)] for n in range(faults)]
    with tempfile.TemporaryDirectory() as folder, hog():
        report = run(Path(folder), requests, planned, FEATURES[features], say=say)
    for name, value in report.items():
        print(f"{name}: {value}")
    memory = report["largest gateway's MB at each fault"]
    assert report["longest pause"] < STALL, "an answer stalled"
    assert max(memory) <= 1.1 * max(memory[: len(memory) // 3 + 1]), "a gateway's memory grew"
    say("No answer failed, differed or stalled, and nothing was left behind.")


if __name__ == "__main__":
    main()
