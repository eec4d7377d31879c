"""How many times as fast as in bfloat16 a layer's product is in each format, with Baton's kernels.

Each format has enough copies of the layer to overflow the device's caches, as a model's layers do.
"""

import copy
import time
from collections.abc import Callable
from functools import partial

import click
import torch
import torch.nn.functional as F

from tests.support.quantized import FORMATS, random_weight
from workers.model.quantized import QuantizedLinear

ROWS = (1, 16, 256)


def layers(weight, device: torch.device, count: int) -> list[Callable]:
    if device.type == "cpu":
        from workers.model.backends.cpu.memory import Arena
        from workers.model.backends.cpu.packing import PackedMatrix

        arena = Arena()
        return [PackedMatrix(weight, arena=arena).multiply for _ in range(count)]
    if isinstance(weight, torch.Tensor):
        return [partial(F.linear, weight=weight.to(device)) for _ in range(count)]
    from workers.model.backends.cuda.products import product

    stack = QuantizedLinear(weight, None, device).stack
    return [partial(product, copy.deepcopy(stack), bias=None) for _ in range(count)]


def seconds(products: list[Callable], x: torch.Tensor) -> float:
    """The least for one product. On a GPU they run in a graph, as in a step."""

    def run() -> None:
        for product in products:
            product(x)

    run()
    if x.is_cuda:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()
    times = []
    for _ in range(5):
        began = time.perf_counter()
        if x.is_cuda:
            graph.replay()
            torch.cuda.synchronize()
        else:
            run()
        times.append(time.perf_counter() - began)
    return min(times) / len(products)


@click.command(help=__doc__)
@click.option("--device", default="cpu", show_default=True)
@click.option("--shape", nargs=2, default=(8192, 2048), show_default=True, help="Outputs and inputs.")
@click.option("--copies", default=16, show_default=True)
@click.option("--only", multiple=True, type=click.Choice(list(FORMATS)))
def main(device: str, shape: tuple[int, int], copies: int, only: tuple[str, ...]) -> None:
    inputs = [torch.randn(rows, shape[1], dtype=torch.bfloat16, device=device) for rows in ROWS]

    def times(weight) -> list[float]:
        products = layers(weight, torch.device(device), copies)
        return [seconds(products if len(x) < 100 or x.is_cuda else products[:2], x) for x in inputs]

    usual = times(torch.randn(shape, dtype=torch.bfloat16))
    print(f"| Rows | {' | '.join(map(str, ROWS))} |\n|---|{'--:|' * len(ROWS)}")
    print(f"| bfloat16, in µs | {' | '.join(f'{each * 1e6:.0f}' for each in usual)} |")
    for name in only or FORMATS:
        own = times(random_weight(FORMATS[name], *shape, torch.bfloat16)[0])
        print(f"| {name} | {' | '.join(f'{a / b:.2f}' for a, b in zip(usual, own, strict=True))} |", flush=True)


if __name__ == "__main__":
    with torch.inference_mode():
        main()
