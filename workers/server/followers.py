"""The processes of ranks 1 and up, which rank 0 starts and watches. If one ends, they all do."""

import atexit
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from typing import NoReturn

from pydantic import BaseModel

from workers.common.child import Child, ChildExited, Parent
from workers.common.errors import StartupError
from workers.common.ranks import Ranks
from workers.devices.usage import INTERVAL, STALE_SECONDS
from workers.protocol.launch import Launch
from workers.protocol.messages import DeviceUse

log = logging.getLogger("baton")

SHORTEST_WAIT, LONGEST_WAIT = 600, 86400  # seconds for another rank, which at start-up may be loading or compiling
LAST_WORDS_SECONDS = 2


class RankLaunch(BaseModel):
    """What rank 0 tells a follower. `link` and `store` are file descriptors that it has inherited."""

    launch: Launch
    rank: int
    link: int
    store: int


class Followers:
    """Rank 0's children. Make this on the main thread, since Linux kills them when their parent's thread ends."""

    def __init__(self, launch: Launch) -> None:
        if sys.platform != "linux":
            raise StartupError("--split tensor runs only on Linux. Use --split layers.")
        self.serving = False
        self._ending = False
        self._labels = launch.label.split("+")
        self._children: list[Child] = []
        self._uses: dict[int, tuple[float, DeviceUse]] = {}
        # It has no name, so no other user can open it, and no way of ending leaves it behind.
        store, path = tempfile.mkstemp()
        os.unlink(path)  # noqa: PTH108
        links = []
        for rank in range(1, len(self._labels)):
            ours, theirs = Pipe()
            with theirs:
                child = Child("workers", "rank", pass_fds=(theirs.fileno(), store))
                child.send(
                    RankLaunch(launch=launch, rank=rank, link=theirs.fileno(), store=store).model_dump_json().encode()
                )
            links.append(ours)
            self._children.append(child)
            threading.Thread(target=self._watch, args=[rank, child], name=f"rank {rank}", daemon=True).start()
        self.ranks = _ranks(launch, 0, links, store)
        atexit.register(self._exit)

    def usage(self, own: Callable[[], list[DeviceUse]]) -> list[DeviceUse]:
        """One reading for each device. Each rank reads its own, since a look at another GPU costs memory there."""
        uses = {use.device: use for use in own()}
        for rank, label in enumerate(self._labels):
            taken, use = self._uses.get(rank, (0, None))
            uses.setdefault(label, use if use and time.monotonic() - taken < STALE_SECONDS else DeviceUse(device=label))
        return list(uses.values())

    def _watch(self, rank: int, child: Child) -> None:
        try:
            while True:
                use = DeviceUse.model_validate(child.receive())
                self._uses[rank] = time.monotonic(), use
        except StartupError as error:
            how = f"failed: {error}"
        except ChildExited as exited:
            how = f"ended with {exited}."
        if self._ending:
            return
        log.error("The worker is exiting, since rank %d on %s %s", rank, self._labels[rank], how)
        if not self.serving:  # the main thread may be about to give the user a better reason
            time.sleep(LAST_WORDS_SECONDS)
        self._exit()

    def _exit(self) -> NoReturn:
        """End every rank at once: a collective can't be interrupted, and NCCL may hang as Python shuts down."""
        self._ending = True
        for child in self._children:
            child.process.kill()
        os._exit(1)


def join(order: RankLaunch) -> Ranks:
    """A follower's side of the links."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd sends it to every process, and rank 0 needs us to drain
    return _ranks(order.launch, order.rank, [Connection(order.link)], order.store)


def report_usage(parent: Parent, usage: Callable[[], list[DeviceUse]]) -> None:
    """Keep telling rank 0 how this follower's device is used."""

    def report() -> NoReturn:
        while True:
            parent.report(**usage()[0].model_dump())
            time.sleep(INTERVAL)

    threading.Thread(target=report, name="report", daemon=True).start()


def _ranks(launch: Launch, rank: int, links: list[Connection], store: int) -> Ranks:
    # A step that hangs is caught by --step-timeout, as in any worker. This limit is for start-up.
    timeout = min(max(SHORTEST_WAIT, 2 * launch.settings.step_timeout), LONGEST_WAIT)
    return Ranks(rank, len(launch.label.split("+")), links, f"/proc/self/fd/{store}", timeout)
