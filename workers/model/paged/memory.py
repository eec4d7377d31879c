"""Measures what the largest step takes of each GPU, so that the KV cache can have the rest."""

import torch

from workers.engine.cache import PAGE_SIZE
from workers.engine.scheduler import MAX_SCORED
from workers.engine.sequence import Chunk, Sequence
from workers.model.paged.runner import PagedRunner
from workers.protocol.errors import StartupError
from workers.protocol.messages import GenerateRequest, Sampling

MARGIN = 1.1  # the allocator can't always reuse what a step of another shape has left
GRAPH_SHARE = 0.3  # of the largest step's memory: an estimate of what the graphs' pool holds


def measured_room(
    runner: PagedRunner, budgets: dict[torch.device, int], step: list[Chunk], stages: int, graphs: bool
) -> dict[torch.device, int]:
    """The bytes left for KV on each GPU of `budgets`."""
    for cache in runner.caches:
        cache.zero_()
    torch.accelerator.empty_cache()
    held = {device: torch.accelerator.memory_reserved(device) for device in budgets}
    for device in budgets:
        torch.accelerator.reset_peak_memory_stats(device)
    try:
        runner.run(step)
    except torch.OutOfMemoryError:
        raise StartupError("Not enough memory for the largest step. Lower --step-tokens or --max-batch.") from None
    peaks = {device: torch.accelerator.max_memory_reserved(device) - held[device] for device in budgets}
    torch.accelerator.empty_cache()
    # A stage holds one batch while the one ahead of it is sampled. Graphs keep a smaller step's memory for good.
    copies = MARGIN * min(stages, 2) + GRAPH_SHARE * graphs
    return {device: int(budget - held[device] - copies * peaks[device]) for device, budget in budgets.items()}


def largest_step(context: int, rows: int, step_tokens: int) -> list[Chunk]:
    """A full batch with every costly option on, beside a scored prompt and one that ends at the context's end.

    Only sizes matter, so every page is page 1.
    """

    def chunk(length: int, count: int, score: bool = False) -> Chunk:
        sampling = Sampling(top_k=50, top_p=0.9)
        request = GenerateRequest(prompt=[0] * length, max_tokens=1, sampling=sampling, logprobs=20, score_prompt=score)
        sequence = Sequence(request)
        sequence.computed, sequence.pages = length - count, [1] * -(-length // PAGE_SIZE)
        return Chunk(sequence, count)

    scored, longest = min(MAX_SCORED, step_tokens, context), min(step_tokens, context)
    return [chunk(context, longest), chunk(scored, scored, score=True), *(chunk(1, 1) for _ in range(rows))]
