"""Turns a step's logits into each chunk's result: tokens, logprobs, or an error for that request alone."""

import numpy as np
from torch import Tensor

from workers.engine.sequence import Chunk, Result
from workers.model import sampling
from workers.model.masks import Masks
from workers.model.transfer import Download, upload

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
NOT_FINITE = "The model's logits were not finite. If it runs in float16, try --dtype bfloat16 or float32."


class Outcome:
    """Making one queues all the work behind the forward pass. Only `results` waits for the device."""

    def __init__(self, batch: list[Chunk], logits: Tensor, draw: sampling.Draw = sampling.draw) -> None:
        """logits: [R, vocabulary], a row for each of the chunks' `logit_positions`, in order. They are overwritten."""
        self._batch = batch
        self._rows = rows = [(chunk, position) for chunk in batch for position in chunk.logit_positions]
        logits, device = logits.float(), logits.device
        finite = logits.amax(-1).isfinite()

        # Logprobs are the model's own, from before grammars, temperature, penalties and cut-offs.
        self._wanted = {
            row: count for row, (chunk, _) in enumerate(rows) if (count := _alternatives(chunk)) is not None
        }
        wanted = list(self._wanted)
        logprobs = _select(logits, wanted).log_softmax(-1).clamp_(min=LOWEST_LOGPROB) if wanted else None

        self._masks = Masks(batch)
        self._masks.apply(logits)

        # Each row's token: the prompt's next one where it is scored, and otherwise a sampled one.
        sampled = [row for row, (chunk, position) in enumerate(rows) if position not in chunk.scores]
        if sampled:
            asks = [sampling.Row(rows[row][0].sequence.request, rows[row][0].history(rows[row][1])) for row in sampled]
            self.tokens = drawn = sampling.sample(_select(logits, sampled), asks, draw)
        if not sampled or len(sampled) < len(rows):
            known = [chunk.sequence.tokens[at + 1] if at in chunk.scores else 0 for chunk, at in rows]
            self.tokens = upload(known, device, np.int64)
            if sampled:
                self.tokens.index_copy_(0, upload(sampled, device, np.int64), drawn)

        described: tuple[Tensor, ...] = ()
        if logprobs is not None:
            top = logprobs.topk(min(max(self._wanted.values()), logprobs.shape[1]))
            described = (logprobs.gather(1, _select(self.tokens, wanted)[:, None])[:, 0], top.indices, top.values)
        self._download = Download(finite, self.tokens, *described)

    def results(self) -> list[Result]:
        finite, tokens, *described = self._download.wait()
        logprobs = dict(zip(self._wanted, zip(*described, strict=True), strict=True))
        results = {chunk: Result() for chunk in self._batch}
        broken: set[Chunk] = set()
        for row, (chunk, position) in enumerate(self._rows):
            result, scored = results[chunk], position in chunk.scores
            # A row that checks a guess may be thrown away. If it is broken, the next step computes it again.
            error = self._masks.error(row, tokens[row]) if finite[row] else NOT_FINITE
            if error and result.ids:
                broken.add(chunk)
            if chunk in broken:
                continue
            result.error = result.error or error
            if not scored:
                result.ids.append(tokens[row])
            if row in logprobs:
                own, ids, values = logprobs[row]
                top = list(zip(ids, values, strict=True))[: self._wanted[row]]
                (result.prompt_logprobs if scored else result.logprobs).append((own, top))
        return list(results.values())


def _alternatives(chunk: Chunk) -> int | None:
    """How many of the likeliest tokens to list, or None if no logprob is wanted at all."""
    request = chunk.sequence.request
    return (request.logprobs or 0) if request.score_prompt else request.logprobs


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor if len(rows) == len(tensor) else tensor.index_select(0, upload(rows, tensor.device, np.int64))
