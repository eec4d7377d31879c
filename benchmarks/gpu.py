"""Baton on one GPU, with random weights in a real model's shape. It needs no network, and for 8B, 16 GB of disk.

A decode step has to read the weights and its sequences' KV once, so the device's read bandwidth bounds its speed.
"""

import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import click
import httpx
import torch

from benchmarks import random_models
from benchmarks.random_models import QWEN3_SAMPLING, SHAPES
from benchmarks.servers import BATON, measure, running, warm
from gateway.bench.load import BenchError
from gateway.bench.workloads import WORKLOADS, Workload

LONG_PROMPT = 32_000  # tokens
# What is wanted of an H100 with the shape of Llama 3.1 8B.
TARGETS = {"ready": "25 s", "single": "165 tokens/s", "256 rows at 1,024": "21 ms", "8 long clients": "450 tokens/s"}


def prepare(folder: str, shape: str, device: str) -> tuple[float, int]:
    """Writes the model. Returns the bytes a second that the device reads, and the weights' bytes that a step reads."""
    model = random_models.make_model(random_models.make_config(shape), device)
    size = sum(each.nbytes for each in model.parameters())
    if shutil.disk_usage(folder).free < 1.05 * size:
        raise BenchError(f"The weights need {size / 1e9:.1f} GB of disk. Set TMPDIR to a folder with that much room.")
    random_models.save(model, folder)
    read = size - model.get_input_embeddings().weight.nbytes
    del model

    block, times = torch.ones(2**27 if device == "cpu" else 2**30, device=device), []
    for _ in range(10):
        began = time.perf_counter()
        block.sum().item()
        times.append(time.perf_counter() - began)
    return block.nbytes / min(times), read


def workloads(shape: str, context: int) -> dict[str, Workload]:
    loads = {name: WORKLOADS[name] for name in ("single", "batch", "agent")}
    loads["batch of 64"] = replace(loads["batch"], clients=64, requests=128)
    loads["batch of 256"] = replace(loads["batch"], clients=256, requests=256, own_words=32, max_tokens=256)
    words = min(LONG_PROMPT, context - 128)
    loads["long prompt"] = Workload(clients=1, requests=1, shared_words=0, own_words=words, max_tokens=64)
    # Half-way through their answers, the first has 1,024 tokens in each row.
    loads["256 rows at 1,024"] = replace(loads["batch of 256"], own_words=768, max_tokens=512)
    loads["8 long clients"] = Workload(clients=8, requests=8, shared_words=0, own_words=20_000, max_tokens=2000)
    if shape == "qwen3-tiny":  # for a rehearsal on a CPU
        return {
            name: replace(load, own_words=load.own_words // 16, max_tokens=load.max_tokens // 32)
            for name, load in loads.items()
        }
    return {name: load for name, load in loads.items() if load.own_words + load.max_tokens < context}


def target_of(name: str, shape: str) -> str:
    return f" (an H100's target: {TARGETS[name]})" if shape == "8b" and name in TARGETS else ""


def run(device: str, shape: str, folder: str) -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # whose end frees the device
        bandwidth, weights = pool.submit(prepare, folder, shape, device).result()
    print(f"{shape}: {device} reads {bandwidth / 1e9:.0f} GB/s, and a step reads {weights / 1e9:.2f} GB of weights")
    began = time.perf_counter()
    options = ["--devices", device, "--max-batch", "256", "--no-speculate"]  # a token a step
    with running([*BATON, "serve", folder, *options]) as server:
        (status,) = httpx.get(f"{server.url}/status", trust_env=False).json()["workers"]
        ready = f"ready in {time.perf_counter() - began:.0f} s{target_of('ready', shape)}"
        print(f"{ready}; {status['execution']}: {status['execution_reason']}")
        for warning in status["warnings"]:
            print(f"WARNING: {warning}")
        target = server.target(ignore_eos=True, **QWEN3_SAMPLING)
        warm(target)
        for name, load in workloads(shape, status["max_context"]).items():
            result = measure(target, load)
            prompt = result["prompt_tokens"] / result["requests"]
            own = prompt - load.shared_words + load.max_tokens / 2
            kv = (load.shared_words + load.clients * own) * status["kv_bytes"] / status["kv_tokens"]
            step_ms = result["between_tokens_ms"]["p50"]
            # Tokens that all came in one chunk have no time between them.
            share = f"{1000 * (weights + kv) / bandwidth / step_ms:.0%}" if step_ms else "an unknown share"
            print(
                f"{name}: {result['tokens_per_s']} tokens/s, {step_ms} ms between tokens, {share} of the bandwidth "
                f"bound; {result['first_token_ms']['p50']:.0f} ms to the first, with {prompt:,.0f}-token prompts"
                + target_of(name, shape)
            )


@click.command(help=__doc__)
@click.option("--device", default="cuda:0", show_default=True)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="8b", show_default=True, help="8b is Llama 3.1's.")
def main(device: str, shape: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(device, shape, folder)


if __name__ == "__main__":
    main()
