"""Turns a step's logits into each entry's result: tokens, logprobs, or an error for that request alone."""

from math import isfinite

import numpy as np
from torch import Tensor

from workers.engine.step import Result, Work
from workers.model.sampling.masks import Masks
from workers.model.sampling.penalties import SampleRow
from workers.model.sampling.sampler import Sampler
from workers.model.transfer import Download, upload
from workers.protocol.messages import MAX_LOGPROBS, Logprob

LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
NOT_FINITE = "The model's logits were not finite. If it runs in float16, try --dtype bfloat16 or float32."


class PendingStep:
    """A step's sampling, queued behind its forward pass. Only `results` waits for the device."""

    def __init__(self, work: list[Work], logits: Tensor, sampler: Sampler) -> None:
        """logits: [R, vocabulary], a row for each of the entries' `logit_positions`, in order. They are overwritten."""
        self._work = work
        self._wanted: dict[int, int] = {}  # the rows whose logprobs are wanted, and how many alternatives
        known: dict[int, int] = {}  # the rows that score a prompt, and its next token
        to_sample: list[SampleRow] = []
        for slot, entry in work:
            request, sampled, drafts, number = slot.request, entry.sampled, entry.drafts, entry.span.slot or 0
            if slot.wants_logprobs:
                first, count = len(known) + len(to_sample), len(entry.scored) + len(sampled)
                self._wanted |= dict.fromkeys(range(first, first + count), request.logprobs or 0)
                known |= {row: slot.tokens[position + 1] for row, position in enumerate(entry.scored, first)}
            for position in sampled:
                row = SampleRow(request, position + 1, number, (), (), False, slot.biased)
                if slot.penalised:
                    if slot.counted < len(slot.tokens):
                        row.uncounted = slot.tokens[slot.counted :]
                    if drafts:
                        row.drafts, slot.counted = drafts[: position - sampled.start], len(slot.tokens)
                    else:
                        row.kept, slot.counted = True, position + 2
                to_sample.append(row)
        peaks = logits.amax(-1)

        # Logprobs are the model's own, from before grammars, temperature, penalties and cut-offs.
        wanted = list(self._wanted)
        logprobs = _select(logits, wanted).float().log_softmax(-1).clamp_(min=LOWEST_LOGPROB) if wanted else None
        self._masks = Masks(work)
        logits = self._masks.apply(logits)

        if to_sample and not known:
            self.tokens = sampler.sample(logits, to_sample)
        else:
            self.tokens = upload([known.get(row, 0) for row in range(len(logits))], logits.device, np.int64)
            if rows := [row for row in range(len(logits)) if row not in known]:
                drawn = sampler.sample(_select(logits, rows), to_sample)
                self.tokens.index_copy_(0, upload(rows, logits.device, np.int64), drawn)

        described: tuple[Tensor, ...] = ()
        if logprobs is not None:
            # Always as many, since the order of ties depends on how many, and so would on what other rows ask for.
            top = logprobs.topk(min(MAX_LOGPROBS if any(self._wanted.values()) else 0, logprobs.shape[1]))
            described = (logprobs.gather(1, _select(self.tokens, wanted)[:, None])[:, 0], top.indices, top.values)
        self._download = Download(peaks, self.tokens, *described)

    def results(self) -> list[Result]:
        peaks, tokens, *described = self._download.wait()
        logprobs: dict[int, Logprob] = {
            row: (own, list(zip(ids, values, strict=True))[:count])
            for (row, count), own, ids, values in zip(self._wanted.items(), *described, strict=True)
        }
        errors = self._masks.errors(tokens)
        if not all(map(isfinite, peaks)):
            errors |= {row: NOT_FINITE for row, peak in enumerate(peaks) if not isfinite(peak)}
        results, stop = [], 0
        for _, entry in self._work:
            first, start = stop, stop + len(entry.scored)
            last = stop = start + len(entry.sampled)
            error = None
            if errors and (broken := next((row for row in range(first, stop) if row in errors), None)) is not None:
                # A row that checks a draft may be thrown away. If it is broken, the next step computes it again.
                error, last = (errors[broken], stop) if broken <= start else (None, broken)
            if first in logprobs and first < stop:
                own = [logprobs[row] for row in range(first, last)]
                results.append(Result(tokens[start:last], own[start - first :], own[: start - first], error))
            else:
                results.append(Result(tokens[start:last], (), (), error))
        return results


def _select(tensor: Tensor, rows: list[int]) -> Tensor:
    return tensor if len(rows) == len(tensor) else tensor.index_select(0, upload(rows, tensor.device, np.int64))
