"""What one step asks of the host on a GPU: kernel launches, read-backs and time in Python. It needs no GPU.

A real worker starts on a simulated H100, with weights of Qwen3-8B's shape that hold no values. The host's time leaves
out the simulator's own, and so also what the driver takes for each launch, some microseconds.
"""

import atexit
import functools
import gc
import json
import math
import statistics
import struct
import tempfile
import time
from itertools import count, product
from pathlib import Path

import click

from tests.support import simulated_gpu
from tests.support.simulated_gpu import machine

QWEN3_8B = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "dtype": "bfloat16",
}
SAMPLING = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}  # Qwen3's defaults
PENALTIES = {"repetition_penalty": 1.1, "frequency_penalty": 0.1}
SHORT = 512  # tokens


def save_hollow(folder: Path, layers: int) -> None:
    """A checkpoint whose weights are one hole in a sparse file."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    from tests.support.tokenizers import sentencepiece_tokenizer

    config = AutoConfig.for_model("qwen3", **QWEN3_8B, num_hidden_layers=layers)
    config.save_pretrained(folder)
    sentencepiece_tokenizer().save_pretrained(folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    header, size = {}, 0
    for name, weight in model.state_dict().items():
        offsets = [size, size := size + 2 * math.prod(weight.shape)]
        header[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        file.truncate(file.tell() + size)


@functools.cache
def detour(calls: int = 100, rounds: int = 300) -> float:
    """The seconds that an operation takes to reach the simulator and return, beyond what torch takes by itself.

    It comes from the quickest round: one that was disturbed would take too much off every step.
    """
    import torch

    def timed(tensor) -> float:
        began = time.thread_time() - machine.seconds
        for _ in range(calls):
            tensor + tensor
        return (time.thread_time() - machine.seconds - began) / calls

    with torch.inference_mode():
        simulated = min(timed(torch.ones(1, device="cuda")) for _ in range(rounds))
        with torch._C._DisableTorchDispatch():
            return simulated - min(timed(torch.ones(1)) for _ in range(rounds))


def measure(engine, steps: int, before=lambda: None) -> tuple[float, ...]:
    """A usual step's launches, those in graphs, Triton's among both and read-backs; and the least and median time."""
    rows, overhead = [], detour()
    for _ in range(steps):
        before()
        machine.clear_counts()
        began = time.thread_time()
        engine.step()
        seconds = time.thread_time() - began - machine.seconds - machine.calls * overhead
        triton = sum(number for name, number in (machine.launches + machine.replayed).items() if "triton" in name)
        rows.append((machine.launches.total(), machine.replayed.total(), triton, len(machine.syncs), seconds * 1000))
    *counts, milliseconds = zip(*rows, strict=True)
    return *map(statistics.median, counts), min(milliseconds), statistics.median(milliseconds)


def cases(engine, steps: int, long: int):
    from tests.support.engines import request
    from tests.support.models import random_prompt
    from workers.engine.sequence import Sequence

    for rows, context, penalised in [(1, SHORT, False), *product([256], [SHORT, long], [False, True])]:
        prompt, options = random_prompt(context), SAMPLING | (PENALTIES if penalised else {})
        sequences = [Sequence(request(prompt, 1000, seed=row, **options)) for row in range(rows)]
        for sequence in sequences:
            engine.submit(sequence)
        while min(sequence.generated for sequence in sequences) < 3:
            engine.step()
        name = f"{rows} x {context:,} tokens" + ", penalties" * penalised
        yield name, measure(engine, steps)
        if penalised and context == SHORT:
            engine.cancel(sequences.pop())
            engine.ahead = False  # so that each of these steps takes in a prompt
            prompts = (Sequence(request(random_prompt(200, seed), 1, **options)) for seed in count(1))
            measure(engine, 1)
            yield f"{name}, one a new prompt", measure(engine, steps, lambda each=prompts: engine.submit(next(each)))
            engine.ahead = True
        for sequence in sequences:
            engine.cancel(sequence)
        while engine.step():
            pass


def sampling_cost(sampler) -> tuple[int, int]:
    """The launches and bytes from logits to tokens on the host. Triton's interpreter counts the bytes of two rows."""
    import torch

    from tests.support.engines import request
    from workers.engine.step import Entry, Slot, Span
    from workers.model.sampling.results import PendingStep

    machine.hollow_from = None
    logits = (3 * torch.randn(2, QWEN3_8B["vocab_size"])).to("cuda:0", torch.bfloat16)
    slots = [Slot(request([1], 9, seed=row, **SAMPLING), [1]) for row in range(2)]
    work = [(slot, Entry(Span(0, 1, [1], row), sampled=range(1))) for row, slot in enumerate(slots)]
    with torch.inference_mode():
        machine.clear_counts()
        PendingStep(work, logits, sampler).results()
    return machine.launches.total(), machine.moved * 256 // len(work)


@click.command(help=__doc__)
@click.option("--layers", default=36, show_default=True, help="Fewer start sooner.")
@click.option("--steps", default=300, show_default=True, help="How many steps are measured in each case.")
@click.option("--context", default=4096, show_default=True, help="The tokens of each sequence in the long cases.")
def main(layers: int, steps: int, context: int) -> None:
    simulated_gpu.install()
    from tests.support.engines import start_service
    from workers.engine.loop import GC_THRESHOLD

    machine.reset(hollow_from=2**18)
    with tempfile.TemporaryDirectory() as folder:
        save_hollow(Path(folder), layers)
        service = start_service(folder, devices="cuda:0", dtype="bfloat16", speculate=False, kv_memory="40GiB")
    gc.freeze()  # as a worker does
    gc.set_threshold(GC_THRESHOLD)
    atexit.register(gc.unfreeze)  # or Triton's bindings report frozen objects as leaks
    deployment = service.handshake.deployment
    print(f"{deployment.execution}: {deployment.execution_reason}", *deployment.warnings, sep="\n")
    print("| Step | Launches | In its graph | Triton's, of both | Read-backs | Host ms, least | Median |")
    print("|---|" + "--:|" * 6)
    for name, (*counts, least, median) in cases(service.engine, steps, context):
        print(f"| {name} | {' | '.join(f'{each:,.0f}' for each in counts)} | {least:.1f} | {median:.1f} |", flush=True)
    launches, moved = sampling_cost(type(service.engine.runner.sampler)())
    print(f"\nSampling 256 rows with top-k and top-p takes {launches} launches, and moves {moved / 1e9:.2f} GB.")
    if machine.faults:
        raise click.ClickException(machine.faults[0])


if __name__ == "__main__":
    main()
