"""A random mixture of experts at Qwen3-30B-A3B's widths on a CPU, against the memory's bandwidth and plain torch.

It has 8 layers of 16 experts, so a token reads 1 GB in bfloat16. On one thread, the times are the CPU's own.
"""

import gc
import tempfile
import time
from collections.abc import Callable
from statistics import median

import click
import torch

from benchmarks import random_models
from tests.support.engines import request, start_service
from tests.support.models import random_prompt
from workers.engine.sequence import Sequence

EXPERTS, CHOSEN, PROMPT, ANSWER = 16, 8, 128, 16
SHAPE = {"model_type": "qwen3_moe", "vocab_size": 32768, "num_hidden_layers": 8, "num_attention_heads": 32}
SHAPE |= {"num_key_value_heads": 4, "moe_intermediate_size": 768, "num_experts": EXPERTS, "num_experts_per_tok": CHOSEN}
WAYS = {
    "bfloat16": {},
    "int8": {"quantize": "int8"},
    "int4": {"quantize": "int4"},
    "bfloat16, with `--eager`": {"eager": True},
}


def timed(work: Callable[[], object]) -> float:
    clock = time.process_time if torch.get_num_threads() == 1 else time.perf_counter
    began = clock()
    work()
    return clock() - began


def bandwidth() -> float:
    """Bytes a second: the better of torch's sum and its product with a vector."""
    matrix, vector = torch.ones(2**17, 2048), torch.ones(2048)
    return matrix.nbytes / min(timed(work) for work in (matrix.sum, lambda: matrix @ vector) * 5)


def measure(folder: str, settings: dict) -> tuple[float, float, float]:
    """The seconds that a prompt takes, those that a token takes, and the bytes that a token reads."""
    service = start_service(folder, dtype="bfloat16", kv_memory=2**26, **settings)
    service.engine.submit(Sequence(request(random_prompt(PROMPT), ANSWER)))
    prompt, *steps = (timed(service.engine.step) for _ in range(ANSWER))
    model = service.engine.runner.paged.model
    stacks = [
        each for layer in model.model.layers for each in (layer.mlp.experts.gate_up_proj, layer.mlp.experts.down_proj)
    ]
    unread = model.get_input_embeddings().weight.nbytes + sum(each.nbytes for each in stacks) * (1 - CHOSEN / EXPERTS)
    return prompt, median(steps), service.handshake.deployment.weight_bytes - unread


@click.command(help=__doc__)
@click.option("--threads", default=torch.get_num_threads(), show_default=True)
def main(threads: int) -> None:
    torch.set_num_threads(threads)
    print(f"The memory gives {(bound := bandwidth()) / 1e9:.1f} GB/s.\n")
    print("| Weights | Prompt, tokens/s | One stream, tokens/s | GB a token | Of the bound |\n|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        random_models.save(random_models.make_model(random_models.make_config("qwen3-1.7b", **SHAPE), "cpu"), folder)
        for name, settings in WAYS.items():
            gc.collect()
            prompt, step, read = measure(folder, settings)
            print(
                f"| {name} | {PROMPT / prompt:.1f} | {1 / step:.1f} | {read / 1e9:.2f} | {read / step / bound:.0%} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
