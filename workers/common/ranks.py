"""How the processes of a worker with `--split tensor` talk and agree. Tensors go through `model.collectives`.

Rank 0 has a socket pair to each of the others, which are its children. Nothing else can write to these, so what
comes through them is safe to unpickle.
"""

import pickle
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from workers.common.errors import StartupError

T = TypeVar("T")


class RankFailed(RuntimeError):
    """Another rank raised. All know of it and are still in step, so they can fall back or retry together."""


class RankLost(StartupError):
    """A rank has ended, hangs or is out of step. The worker must end."""


class Ranks:
    """A worker's processes, as one of them sees them. By default there is only one, which agrees with itself.

    Every rank must make the same calls in the same order, but for `send`, `receive` and `collect`.
    """

    def __init__(
        self, rank: int = 0, size: int = 1, links: Sequence[Connection] = (), store: str = "", timeout: float = 600
    ) -> None:
        self.rank = rank
        self.size = size
        self.store = store  # the file in which torch.distributed's processes find each other
        self.timeout = timeout  # the longest that one waits for the others
        self.failures = 0  # how often `together` has raised
        self.is_apart = False
        self._links = links  # from rank 0 to each other rank, or from another to rank 0
        self._lost: str | None = None

    def send(self, message: object) -> None:
        """From rank 0 to all the others, or from another to rank 0."""
        if self._lost:
            raise RankLost(self._lost)
        pickled = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        for index, link in enumerate(self._links):
            try:
                link.send_bytes(pickled)
            except OSError:
                self.give_up(f"rank {self._peer(index)} has ended")

    def receive(self) -> Any:
        """Rank 0's next message, however long that takes."""
        return self._read(0, None)

    def gather(self, topic: str, value: T) -> list[T]:
        """Every rank's value, on every rank. `topic` shows up ranks that have taken different paths."""
        if self.size == 1:
            return [value]
        if self.rank:
            self.send((topic, value))
            values: list[T] = self._read(0, self.timeout)
            return values
        answers = [(topic, value), *(self._read(index, self.timeout) for index in range(self.size - 1))]
        for rank, (other, _) in enumerate(answers):
            if other != topic:
                self.give_up(f"rank {rank} is at {other} while rank 0 is at {topic}")
        self.send(values := [each for _, each in answers])
        return values

    def collect(self) -> list[Any]:
        """On rank 0, what each other rank has sent."""
        return [self._read(index, self.timeout) for index in range(self.size - 1)]

    def first_fault(self, topic: str, fault: str | None) -> str | None:
        """The same verdict on every rank: a fault on one is a fault on all."""
        faults = self.gather(topic, fault)
        if len(set(faults)) == 1:
            return fault
        return next(f"on rank {rank}, {each}" for rank, each in enumerate(faults) if each)

    @contextmanager
    def together(self, topic: str) -> Iterator[None]:
        """If the block raises on any rank, it raises on all."""
        try:
            yield
        except RankLost:
            raise
        except Exception as error:
            self.gather(topic, _words(error))
            self.failures += 1
            raise
        for rank, words in enumerate(self.gather(topic, None)):
            if words:
                self.failures += 1
                raise RankFailed(f"rank {rank}: {words}")

    @contextmanager
    def apart(self) -> Iterator[None]:
        """In this block the model computes only this rank's part of each sum, so each rank may call it as it likes."""
        self.is_apart = True
        try:
            yield
        finally:
            self.is_apart = False

    def give_up(self, reason: str) -> NoReturn:
        """Raise now, and in every later call, so that no fall-back can go on without the others."""
        self._lost = self._lost or f"The worker's ranks can't go on, since {reason}."
        raise RankLost(self._lost)

    def _read(self, index: int, timeout: float | None) -> Any:
        if self._lost:
            raise RankLost(self._lost)
        try:
            if timeout is not None and not self._links[index].poll(timeout):
                self.give_up(f"rank {self._peer(index)} has been silent for {timeout:g} seconds")
            return self._links[index].recv()
        except (EOFError, OSError):
            self.give_up(f"rank {self._peer(index)} has ended")

    def _peer(self, index: int) -> int:
        return 0 if self.rank else index + 1


def _words(error: Exception) -> str:
    if isinstance(error, MemoryError):  # it has no message, and the engine goes by the words
        return "out of memory"
    return str(error) if isinstance(error, StartupError) else f"{type(error).__name__}: {error}"
