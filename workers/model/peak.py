"""Measures what the largest step takes of each GPU, so that the KV cache can have the rest."""

import torch

from workers.engine.cache import PAGE_SIZE
from workers.engine.scheduler import MAX_SCORED
from workers.engine.sequence import Chunk, Sequence
from workers.model.paged import PagedRunner
from workers.protocol.messages import GenerateRequest, Sampling

MARGIN = 1.25  # the allocator can't always reuse what a step of another shape has left
GRAPH_BYTES = 512 * 2**20  # CUDA graphs keep activations of their own, and are captured after the cache is made


def measured_room(
    runner: PagedRunner, budgets: dict[torch.device, int], context: int, rows: int, step_tokens: int, stages: int
) -> dict[torch.device, int]:
    """The bytes left for KV on each GPU of `budgets`. The step's pages are all page 1, as only sizes matter."""
    for cache in runner.caches:
        cache.zero_()
    held = {}
    for device in budgets:
        with torch.accelerator.device_index(device.index):
            torch.accelerator.empty_cache()
        torch.accelerator.reset_peak_memory_stats(device.index)
        held[device] = torch.accelerator.memory_reserved(device.index)
    runner.run(largest_step(context, rows, step_tokens))
    room = {}
    for device, budget in budgets.items():
        step = torch.accelerator.max_memory_reserved(device.index) - held[device]
        room[device] = int(budget - held[device] - MARGIN * step * stages - GRAPH_BYTES)
        with torch.accelerator.device_index(device.index):
            torch.accelerator.empty_cache()
    return room


def largest_step(context: int, rows: int, step_tokens: int) -> list[Chunk]:
    """A full batch with every costly option on, beside a scored prompt and one that ends at the context's end."""

    def chunk(length: int, count: int, score: bool = False) -> Chunk:
        sampling = Sampling(top_k=50, top_p=0.9)
        request = GenerateRequest(prompt=[0] * length, max_tokens=1, sampling=sampling, logprobs=20, score_prompt=score)
        sequence = Sequence(request)
        sequence.computed, sequence.pages = length - count, [1] * -(-length // PAGE_SIZE)
        return Chunk(sequence, count)

    scored, longest = min(MAX_SCORED, step_tokens, context), min(step_tokens, context)
    return [chunk(context, longest), chunk(scored, scored, score=True), *(chunk(1, 1) for _ in range(rows))]
