"""Mixed requests against `baton serve --devices cpu,cpu`, while its workers are killed, frozen, cut off and swapped.

Every answer must equal, to the token, what the model named by its fingerprint gives when left in peace. Linux only.
"""

import contextlib
import ctypes
import os
import random
import signal
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import click
import psutil

from tests.support.mixed import KINDS, body, essence, from_chunks
from tests.support.models import save_tiny
from tests.support.servers import Server, baton, eventually

ADMIN = {"BATON_ADMIN_KEY": "chaos"}
FAULTS = ("SIGKILL", "drop", "SIGSTOP", "SIGTERM", "drop", "reload")
SYS_PIDFD_GETFD = 438
CHAT = "/v1/chat/completions"


class Chaos:
    def __init__(self, server: Server, config: Path, models: list[str], seeds: int) -> None:
        self.server, self.config, self.models = server, config, models
        self.cases = [(kind, seed) for kind in KINDS for seed in range(seeds)]
        self.gateway = psutil.Process(server.process.pid)
        self.expected: dict[tuple[str, str, int], object] = {}
        self.answers: list[tuple[tuple[str, str, int], object]] = []
        self.failures: list[str] = []
        self.counts: Counter[str] = Counter()
        self.pids: set[int] = set()

    def learn(self) -> None:
        """The answers of the model that is served now."""
        for kind, seed in self.cases:
            reply = self.server.post(CHAT, **body(kind, seed))
            self.expected[reply["system_fingerprint"], kind, seed] = essence(reply)[0]

    def client(self, seed: int, stop: threading.Event) -> None:
        rng = random.Random(seed)
        while not stop.wait(0.05):  # which leaves a little CPU for workers that are loading
            case, manner = rng.choice(self.cases), rng.choices(["stream", "plain", "hang up"], [6, 3, 1])[0]
            stream = self.server.stream(CHAT, **body(*case), stream_options={"include_usage": True})
            try:
                if manner == "hang up":
                    with contextlib.closing(stream):
                        next(stream), next(stream)
                    self.counts["hang-ups"] += 1
                    continue
                reply = from_chunks(stream) if manner == "stream" else self.server.post(CHAT, **body(*case))
                self.answers.append(((reply["system_fingerprint"], *case), essence(reply)[0]))
            except Exception as error:
                self.failures.append(f"{case}: {error!r}"[:500])

    def strike(self, fault: str, rng: random.Random) -> None:
        if fault == "reload":
            self.models.reverse()
            write_config(self.config, self.models[0])
            result = baton("reload", "--url", self.server.url, env=ADMIN)
            assert result.returncode == 0, result.stderr
        else:
            busy = eventually(lambda: [each for each in self.server.workers if each["running"] and each["pid"]])
            pid = rng.choice(busy)["pid"]
            self.pids.add(pid)
            if fault == "drop":
                drop_connections(pid)
            else:
                os.kill(pid, getattr(signal, fault))
                try:
                    eventually(lambda: all(each["pid"] != pid for each in self.server.workers))
                except AssertionError:
                    state = psutil.Process(pid).status() if psutil.pid_exists(pid) else "gone"
                    raise AssertionError(f"{pid} is {state} after {fault}, and listed: {self.server.workers}") from None
        self.counts[fault] += 1

    def footprint(self) -> dict[str, int]:
        """Once nothing runs. Idle connections to workers are kept on purpose, so they don't count."""
        self.server.wait_for_workers()
        eventually(lambda: not any(w["running"] or w["waiting"] or w["kv_usage"] for w in self.server.workers))
        children = self.gateway.children(recursive=True)
        checkers = [each for each in children if "checker" in " ".join(each.cmdline())]  # started when first needed
        assert len(checkers) <= 2
        ports = {each.laddr.port for child in children for each in child.net_connections() if each.status == "LISTEN"}
        port = int(self.server.url.rpartition(":")[2])
        live = [each for each in self.gateway.net_connections() if each.status == "ESTABLISHED"]
        kept = [each for each in live if each.raddr.port in ports or each.laddr.port == port]
        return {
            "processes": len(children) - len(checkers),
            "files": self.gateway.num_fds() - len(kept) - 2 * len(checkers),
            "connections": len(kept),
            "MB": self.gateway.memory_info().rss // 10**6,
        }


def drop_connections(pid: int) -> None:
    """Shut down every connection of one of our workers, through a copy of its descriptor."""
    handle = os.pidfd_open(pid)
    for connection in psutil.Process(pid).net_connections():
        if connection.raddr and (copy := ctypes.CDLL(None).syscall(SYS_PIDFD_GETFD, handle, connection.fd, 0)) >= 0:
            with contextlib.suppress(OSError), socket.socket(fileno=copy) as end:
                end.shutdown(socket.SHUT_RDWR)
    os.close(handle)


def write_config(path: Path, model: str) -> None:
    settings = "name = 'chaos'\ndevices = 'cpu,cpu'\ndtype = 'float32'\nkv_memory = '256MiB'\nworker_timeout = 3"
    path.write_text(f"model = '{model}'\n{settings}\n")


def run(folder: Path, requests: int, faults: int, clients: int = 12, seeds: int = 4, models: tuple[str, ...] = ()):
    """Returns a report, or raises AssertionError."""
    if not models:
        models = (str(folder / "a"), str(folder / "b"))
        for seed, model in enumerate(models):
            save_tiny(model, seed=seed, max_position_embeddings=2048)
    write_config(config := folder / "baton.toml", models[0])
    with Server("serve", "--config", config, env=ADMIN) as server:
        chaos, rng, stop = Chaos(server, config, list(models), seeds), random.Random(0), threading.Event()
        server.wait_for_workers()
        chaos.learn()
        before, memory = chaos.footprint(), []
        with ThreadPoolExecutor(clients) as pool:
            try:
                for seed in range(clients):
                    pool.submit(chaos.client, seed, stop)
                for number in range(faults):
                    # An answer's pause is what is under test, so the next fault waits only for some progress.
                    due = max(len(chaos.answers) + clients, requests * (number + 1) // (faults + 1))
                    eventually(lambda due=due: len(chaos.answers) >= due or chaos.failures, 1800)
                    chaos.strike(FAULTS[number % len(FAULTS)], rng)
                    memory.append(chaos.gateway.memory_info().rss // 10**6)
                eventually(lambda: len(chaos.answers) >= requests or chaos.failures, 1800)
            finally:
                stop.set()
        assert not chaos.failures, chaos.failures
        after, failovers = chaos.footprint(), server.metric("failovers_total")
        if chaos.models[0] == models[0]:
            chaos.strike("reload", rng)
        chaos.learn()
        wrong = [key for key, answer in chaos.answers if answer != chaos.expected[key]]
        assert not wrong, f"{len(wrong)} answers differ: {set(wrong)}"
        assert (after["processes"], after["files"]) == (before["processes"], before["files"]), (before, after)
        assert not any(map(psutil.pid_exists, chaos.pids - {each["pid"] for each in server.workers}))
        assert "Traceback" not in server.log
    models_seen = len({key[0] for key, _ in chaos.answers})
    counts = {"answers": len(chaos.answers), "models": models_seen, "failovers": int(failovers), **chaos.counts}
    return counts | {"before": before, "after": after, "gateway MB at each fault": memory}


@click.command(help=__doc__)
@click.option("--requests", default=2000)
@click.option("--faults", default=54)
@click.option("--model", "models", multiple=True, help="Two models to swap between. Default: two tiny random ones.")
def main(requests: int, faults: int, models: tuple[str, ...]) -> None:
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report = run(Path(folder), requests, faults, models=models)
    for name, value in report.items():
        print(f"{name}: {value}")
    memory = report["gateway MB at each fault"]
    assert max(memory) <= 1.1 * max(memory[: len(memory) // 3 + 1]), "the gateway's memory grew"
    assert report["after"]["connections"] <= 100, "connections piled up"  # 12 clients, with up to 3 choices each
    print(f"No request failed, and every answer was right, in {time.monotonic() - began:.0f} s.")


if __name__ == "__main__":
    main()
