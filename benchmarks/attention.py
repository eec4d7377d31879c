"""The CPU's attention kernel alone, on SmolLM2-1.7B's shape, in the steps that `agent` and `batch` are made of.

It runs on one core and counts that core's time, so other work on the machine matters little.

python -m benchmarks.attention [--rounds N] [--kinds bfloat16 int8]
"""

import argparse
import os
import time
from itertools import count, islice, pairwise

import torch

from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.step import Span
from workers.model.backends.cpu import attention
from workers.model.backends.cpu.memory import Arena
from workers.model.backends.layout import AttentionOptions, BatchLayout
from workers.model.cache import LayerCache

HEADS, SIZE, LAYERS = 32, 64, 24
POOLS, PAGES = 8, 300  # enough layers that none finds its pages in the CPU's caches
FLAGS = os.environ.get("BATON_NATIVE_FLAGS", "-march=native")
KINDS = {
    "no-dots": (torch.bfloat16, f"{FLAGS} -DNO_DOTS"),
    "bfloat16": (torch.bfloat16, FLAGS),
    "int8": (torch.int8, FLAGS),
    "float32": (torch.float32, FLAGS),
}


def sequences(rows: int, shared: int, start: int, stop: int) -> list[Span]:
    """Each has the same first `shared` tokens."""
    pages = count(1)
    common = list(islice(pages, shared // PAGE_SIZE))
    return [Span(start, stop, [*common, *islice(pages, -(-stop // PAGE_SIZE) - len(common))]) for _ in range(rows)]


STEPS = {
    "Reading 1,500 tokens": [sequences(1, 0, at, min(at + 256, 1500)) for at in range(0, 1500, 256)],
    "8 prompts of 32 after them": [sequences(8, 1500, 1488, 1520)],
    "8 rows that share them": [sequences(8, 1500, 1559, 1560)],
    "16 rows of 290 tokens": [sequences(16, 24, 289, 290)],
    "1 row of 1,500 tokens": [sequences(1, 0, 1499, 1500)],
}


def seconds(kind: str, spans: list[Span], pools: list[torch.Tensor]) -> float:
    """Of the quickest layer."""
    os.environ["BATON_NATIVE_FLAGS"] = KINDS[kind][1]
    layout = BatchLayout.build(spans, PAGE_SIZE, torch.device("cpu"))
    inputs, times = torch.randn(3, len(layout.positions), HEADS, SIZE), [time.thread_time()]
    for pool in pools:
        attention.attend(*inputs, pool, layout, AttentionOptions(SIZE**-0.5))
        times.append(time.thread_time())
    return min(after - before for before, after in pairwise(times))


def filled_pools(kind: str) -> list[torch.Tensor]:
    dtype, _ = KINDS[kind]
    shape = LayerCache("kv", HEADS, SIZE, dtype).pool_shape(PAGES)
    first, *others = [Arena(0).zeros(shape, dtype) for _ in range(POOLS)]
    seconds(kind, sequences(PAGES, 0, 0, PAGE_SIZE), [first])
    return [first, *(each.copy_(first) for each in others)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=list(KINDS))
    args = parser.parse_args()
    torch.set_num_threads(1)
    pools = {kind: filled_pools(kind) for kind in args.kinds}
    print(f"| Least ms for {LAYERS} layers | {' | '.join(pools)} |\n|---|{'--:|' * len(pools)}")
    for name, steps in STEPS.items():
        totals = torch.zeros(len(pools))
        for spans in steps:  # the kinds take turns, so that a change in the machine's speed meets them all
            rounds = [[seconds(kind, spans, own) for kind, own in pools.items()] for _ in range(args.rounds)]
            totals += torch.tensor(rounds).amin(0)
        print(f"| {name} | {' | '.join(f'{1000 * LAYERS * each:.1f}' for each in totals)} |", flush=True)


if __name__ == "__main__":
    main()
