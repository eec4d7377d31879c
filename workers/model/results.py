"""Turns a step's logits into each chunk's result: tokens, logprobs, or an error for that request alone."""

import torch
from torch import Tensor

from workers.engine.sequence import Chunk, Result
from workers.model import sampling
from workers.protocol.messages import Logprob

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
NOT_FINITE = "The model's logits were not finite. If it runs in float16, try --dtype bfloat16 or float32."


def to_results(batch: list[Chunk], logits: Tensor, draw: sampling.Draw = sampling.draw) -> list[Result]:
    """logits: [R, vocabulary], one row for each of the chunks' `logit_positions`, in order. They are overwritten."""
    results = [Result() for _ in batch]
    owners = [(index, position) for index, chunk in enumerate(batch) for position in chunk.logit_positions]
    if not owners:
        return results
    logits = logits.float()
    finite = logits.amax(-1).isfinite()

    # Logprobs are the model's own, from before temperature, penalties and cut-offs.
    wanted = {row: count for row, (index, _) in enumerate(owners) if (count := _alternatives(batch[index])) is not None}
    logprobs = _rows(logits, list(wanted)).log_softmax(-1).clamp_(min=LOWEST_LOGPROB) if wanted else None

    tokens = {row: batch[i].sequence.tokens[at + 1] for row, (i, at) in enumerate(owners) if at in batch[i].scores}
    sampled = {row: batch[index].sequence for row, (index, _) in enumerate(owners) if row not in tokens}
    if sampled:
        rows = [sampling.Row(sequence.request, sequence.tokens) for sequence in sampled.values()]
        tokens.update(zip(sampled, sampling.sample(_rows(logits, list(sampled)), rows, draw).tolist(), strict=True))

    described = {} if logprobs is None else _describe(logprobs, wanted, tokens)
    for row, ((index, _), healthy) in enumerate(zip(owners, finite.tolist(), strict=True)):
        result = results[index]
        if not healthy:
            result.error = NOT_FINITE
        if row in sampled:
            result.ids.append(tokens[row])
        if row in described:
            (result.logprobs if row in sampled else result.prompt_logprobs).append(described[row])
    return results


def _alternatives(chunk: Chunk) -> int | None:
    request = chunk.sequence.request
    return request.logprobs or 0 if request.score_prompt else request.logprobs


def _rows(logits: Tensor, rows: list[int]) -> Tensor:
    return logits if len(rows) == len(logits) else logits[torch.tensor(rows, device=logits.device)]


def _describe(logprobs: Tensor, wanted: dict[int, int], tokens: dict[int, int]) -> dict[int, Logprob]:
    chosen = logprobs.gather(1, torch.tensor([[tokens[row]] for row in wanted], device=logprobs.device))
    top = logprobs.topk(min(max(wanted.values()), logprobs.shape[1]))
    columns = zip(wanted.items(), chosen.tolist(), top.indices.tolist(), top.values.tolist(), strict=True)
    return {row: (own, list(zip(ids, values, strict=True))[:count]) for (row, count), (own,), ids, values in columns}
