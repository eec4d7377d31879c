"""Measures what the largest step takes of each GPU, so that the KV cache can have the rest."""

import torch

from workers.common.errors import StartupError
from workers.common.ranks import RankFailed
from workers.engine.kv_cache import PAGE_SIZE
from workers.engine.scheduler import MAX_SCORED
from workers.engine.step import Entry, Span, Step
from workers.model.runners.paged import PagedRunner
from workers.protocol.messages import GenerateRequest, Sampling

MARGIN = 1.1  # the allocator can't always reuse what a step of another shape has left
GRAPH_SHARE = 0.3  # of the largest step's memory: an estimate of what the graphs' pool holds


def measured_room(
    runner: PagedRunner, budgets: dict[torch.device, int], step: Step, stages: int, graphs: int
) -> dict[torch.device, int]:
    """The bytes left for KV on each GPU of `budgets`, beside so many sets of `graphs`."""
    for cache in runner.paged.caches:
        cache.zero_()
    torch.accelerator.empty_cache()
    held = {device: torch.accelerator.memory_reserved(device) for device in budgets}
    for device in budgets:
        torch.accelerator.reset_peak_memory_stats(device)
    try:
        runner.start(step)()
    except (torch.OutOfMemoryError, RankFailed) as error:
        if isinstance(error, RankFailed) and "out of memory" not in str(error):
            raise
        raise StartupError("Not enough memory for the largest step. Lower --step-tokens or --max-batch.") from None
    peaks = {device: torch.accelerator.max_memory_reserved(device) - held[device] for device in budgets}
    torch.accelerator.empty_cache()
    # A stage holds one batch while the one ahead of it is sampled. Graphs keep a smaller step's memory for good.
    copies = MARGIN * min(stages, 2) + GRAPH_SHARE * graphs
    return {device: int(budget - held[device] - copies * peaks[device]) for device, budget in budgets.items()}


def largest_step(context: int, rows: int, step_tokens: int) -> Step:
    """A full batch with every costly option on, beside a scored prompt and one that ends at the context's end.

    Only sizes matter, so every page is page 1, and every state is state 1.
    """
    sampling = Sampling(top_p=0.9, repetition_penalty=1.1, frequency_penalty=0.1)
    scored, longest = min(MAX_SCORED, step_tokens, context), min(step_tokens, context)
    shapes = [(context, longest, 0), (scored, scored, scored - 1), *[(1, 1, 0)] * rows]
    step = Step([], [], [])
    for index, (length, count, scores) in enumerate(shapes):
        prompt = [0] * length
        request = GenerateRequest(prompt=prompt, max_tokens=1, sampling=sampling, logprobs=20, score_prompt=scores > 0)
        span = Span(
            length - count, length, [1] * -(-length // PAGE_SIZE), slot=index % rows, source=0, saves=[(length, 1)]
        )
        entry = Entry(span, range(scores), range(length - 1, length), request=request, new_tokens=prompt)
        step.entries.append(entry)
        step.logit_rows.extend(len(step.token_ids) + position - span.start for position in entry.logit_positions)
        step.token_ids.extend(prompt[span.start :])
    return step
