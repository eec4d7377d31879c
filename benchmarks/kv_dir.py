"""--kv-dir: loading a prompt against computing it, and what writing and loading take from the steps.

Each time is given by the clock, and as the CPU time of all threads, which other work on the machine changes little.
With OMP_NUM_THREADS=1, the latter is what a worker would take if the disk's threads had no core but the steps' own.

python -m benchmarks.kv_dir [MODEL] [--tokens N] [--rounds N] [--folder DIR]
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.servers import SMOL
from workers.common.settings import ModelSettings
from workers.common.units import format_size
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Sequence
from workers.plan import plan
from workers.protocol.messages import GenerateRequest, Sampling

WRITTEN_TOKENS = 1024


def restarted(real: Engine, disk: bool = True) -> Engine:
    """An engine on the same model, with nothing cached in memory."""
    usual = real.scheduler
    engine = Engine(Scheduler(usual.cache.blank(), usual.max_batch, usual.step_tokens), real.runner)
    if disk:
        engine.keep_on_disk(real.disk.tensors, real.disk.folder)
    return engine


def submit(engine: Engine, tokens: int, seed: int, answer: int = 1) -> Sequence:
    prompt = random.Random(seed).choices(range(100, 10_000), k=tokens)
    sequence = Sequence(GenerateRequest(prompt=prompt, max_tokens=answer, sampling=Sampling(temperature=0)))
    engine.submit(sequence)
    return sequence


def steps(engine: Engine, sequence: Sequence) -> np.ndarray:
    """For each step up to its end, the seconds by the clock and of CPU."""
    times = [(time.perf_counter(), time.process_time())]
    while not sequence.finished:
        engine.step()
        times.append((time.perf_counter(), time.process_time()))
    return np.diff(times, axis=0)


def settle(engine: Engine) -> None:
    while engine.step():
        pass


def show(name: str, figures: np.ndarray) -> None:
    print(f"| {name} | {figures[0]:.3f} | {figures[1]:.3f} |", flush=True)


def drop_from_memory(folder: Path) -> None:
    for path in folder.glob("*.kv"):
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def loading(real: Engine, tokens: int) -> None:
    engine = restarted(real)
    computing = steps(engine, submit(engine, tokens, 0)).sum(0)
    settle(engine)
    show(f"Seconds to compute {tokens:,} tokens, {format_size(real.disk.folder.used)}", computing)
    for name in ["the system's cache", *["the disk"] * hasattr(os, "posix_fadvise")]:
        if name == "the disk":
            drop_from_memory(real.disk.folder.path)
        engine = restarted(real)
        seconds = steps(engine, sequence := submit(engine, tokens, 0)).sum(0)
        settle(engine)
        show(f"To load {sequence.cached_tokens:,} from {name}, and compute the rest", seconds)
        show("Times as fast", computing / seconds)

    engine = restarted(real)
    show("A stream's median step", np.median(steps(engine, submit(engine, 8, 1, answer=20)), 0))
    stream = submit(engine, 8, 1, answer=1000)
    engine.step()
    show("Its longest during a load", steps(engine, submit(engine, tokens, 0))[:-1].max(0))  # the last computes
    engine.cancel(stream)
    settle(engine)


def timed(owner: object, name: str, spent: list[float]) -> None:
    """From now on, note the CPU time of each call to a method."""
    method = getattr(owner, name)

    def call(*arguments):
        began = time.thread_time()
        result = method(*arguments)
        spent.append(time.thread_time() - began)
        return result

    setattr(owner, name, call)


def writing(real: Engine, rounds: int) -> None:
    """Prompts, which fill pages far faster than answers do. The two engines take turns, as the machine drifts."""
    ratios, spent, folder = [], [], real.disk.folder
    during, whole = np.zeros(2), np.zeros(2)  # seconds and bytes
    total = 0
    for name in ("write", "touch"):
        timed(folder, name, spent)
    for seed in range(10, 10 + rounds):
        seconds = {}
        for disk in (True, False) if seed % 2 else (False, True):
            engine, before = restarted(real, disk), (sum(spent), folder.written)
            if disk:
                timed(engine.disk, "take_turn", spent)
            seconds[disk] = steps(engine, submit(engine, WRITTEN_TOKENS, seed)).sum(0)
            during += np.subtract((sum(spent), folder.written), before)
            settle(engine)
            whole += np.subtract((sum(spent), folder.written), before)
        ratios.append(seconds[True] / seconds[False])
        total += seconds[False][1]
    for name, percentile in (("median", 50), ("lower quartile", 25), ("upper quartile", 75)):
        show(f"Steps with writing over steps without, {name}", np.percentile(ratios, percentile, axis=0))
    print(
        f"\nWriting took {during[0] / total:.1%} of the steps' CPU time, for {during[1] / whole[1]:.0%} of their pages."
    )
    print(f"With the rest, which waited until the engine was idle, it took {whole[0] / total:.1%}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--tokens", type=int, default=6000)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--folder", help="On the disk to measure. Default: the temporary one.")
    args = parser.parse_args()
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")  # as in a worker
    from workers.model import startup

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        context = max(args.tokens, WRITTEN_TOKENS) + 16
        settings = ModelSettings(model=args.model, kv_dir=folder, max_context=context, speculate=False)
        real = startup.start(*plan([settings], alone=True)).engine
        print("| | Clock | CPU |\n|---|--:|--:|")
        if args.tokens:
            loading(real, args.tokens)
        if args.rounds:
            writing(real, args.rounds)


if __name__ == "__main__":
    main()
