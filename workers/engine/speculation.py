"""Decides what each step guesses: tokens copied from earlier in the text, a draft model's, or none.

A guess is worth its chance of standing, in tokens, and is made or checked only if that is more than its price.
Chances are learnt for each kind of guess, such as a draft model's at some confidence. The token after the last one
that is checked is sampled anyway, so even a guess that is left out shows whether it was right.
"""

import logging
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from math import inf

from workers.engine.drafter import MOST_GUESSES, Drafter, Guess, Shadow
from workers.engine.ngram import MATCHES
from workers.engine.payoff import Average, Costs, Prices
from workers.engine.sequence import Chunk, Sequence
from workers.engine.step import is_out_of_memory

log = logging.getLogger("baton")

TRIAL_SHARE = 0.01  # of the steps' time goes to trying a draft model that doesn't pay
HOPED = 0.6  # a guess's chance, until some have been seen
CONFIDENCES = 8  # the bands whose chances are learnt
USUAL_ANSWER = 128  # tokens; an answer that is longer already is taken to go on as long again
OUT_OF_MEMORY_SECONDS = 1.0  # what such a pass is taken to cost, so that guessing backs off


@dataclass
class Draft:
    """Guesses at one sequence's next tokens."""

    by_model: bool
    tokens: list[int] = field(default_factory=list)
    rates: list[Average] = field(default_factory=list)  # how often each one's kind is right
    chances: list[float] = field(default_factory=list)  # that it stands, with all before it

    def add(self, token: int, rate: Average) -> None:
        self.tokens.append(token)
        self.rates.append(rate)
        self.chances.append(rate.value * (self.chances[-1] if self.chances else 1))

    def worth(self, price: float) -> int:
        """How many of them to check."""
        return sum(chance > price for chance in self.chances)

    def gain(self, price: float) -> float:
        return sum(chance - price for chance in self.chances if chance > price)


class Speculator:
    """Without a drafter nothing is timed, and a row has a fixed price."""

    def __init__(self, drafter: Drafter | None = None, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafter = drafter
        self._clock = clock
        self._costs = Costs()
        self._rates: dict[Hashable, Average] = {}
        self._drafts: dict[Sequence, Draft] = {}  # those of the steps in flight
        self._debt = 0.0  # seconds of trials that steps have yet to earn
        self._guessing = 0.0  # seconds of the last round
        self._mark = clock()  # when the step that ends next began

    def choose(self, copies: dict[Sequence, list[int]], rows: int, spare: int) -> dict[Sequence, list[int]]:
        """Fill up to `spare` rows of a step that has `rows`. `copies` has each decoding sequence's n-gram draft."""
        prices = self._costs.prices(rows)
        drafts = {sequence: self._copied(tokens) for sequence, tokens in copies.items()}
        shadows, is_trial = self._shadows(drafts, prices, spare)
        if shadows:
            reals = {shadow.real for shadow in shadows}
            left = spare - sum(draft.worth(prices.row) for sequence, draft in drafts.items() if sequence not in reals)
            for sequence, draft in self._guess(shadows, rows, left, is_trial).items():
                drafts[sequence] = max(draft, drafts[sequence], key=lambda each: each.gain(prices.row))
        self._drafts |= {sequence: draft for sequence, draft in drafts.items() if draft.tokens}
        chosen = {}
        for sequence, draft in drafts.items():
            if count := min(draft.worth(prices.row), spare):
                chosen[sequence], spare = draft.tokens[:count], spare - count
        return chosen

    def would_guess(self, copies: dict[Sequence, list[int]], rows: int, spare: int) -> bool:
        """Whether `choose` has anything to do, which a step that is queued ahead would forgo."""
        prices = self._costs.prices(rows)
        drafts = {sequence: self._copied(tokens) for sequence, tokens in copies.items()}
        if any(draft.worth(prices.row) for draft in drafts.values()) or self._shadows(drafts, prices, spare)[0]:
            return True
        self._drafts = {sequence: draft for sequence, draft in drafts.items() if draft.tokens} | self._drafts
        return False

    def is_models(self, sequence: Sequence) -> bool:
        """Whether its drafts in flight are the draft model's."""
        return sequence in self._drafts and self._drafts[sequence].by_model

    def learn(self, sequence: Sequence, ids: list[int]) -> None:
        """These tokens followed it."""
        if draft := self._drafts.pop(sequence, None):
            for guessed, rate, token in zip(draft.tokens, draft.rates, ids, strict=False):
                rate.add(guessed == token)
                if draft.by_model:
                    self._mean(sequence).add(guessed == token)

    def begin_step(self) -> None:
        self._mark = self._clock()

    def end_step(self, batch: list[Chunk], tokens: int, most_rows: int) -> None:
        """It gave so many `tokens`."""
        if self.drafter:
            began, self._mark = self._mark, self._clock()
            self._debt = max(0, self._debt - TRIAL_SHARE * (self._mark - began))
            rows = sum(chunk.size for chunk in batch)
            if rows <= most_rows and all(chunk.size == 1 + len(chunk.drafts) for chunk in batch):
                self._costs.note_step(len(batch), rows, self._mark - began, tokens, self._guessing)
            self._guessing = 0

    def forget(self, sequence: Sequence) -> None:
        self._drafts.pop(sequence, None)
        if self.drafter:
            self.drafter.forget(sequence)

    def _copied(self, tokens: list[int]) -> Draft:
        draft = Draft(by_model=False)
        match = sum(len(tokens) > count for _, count in MATCHES)  # only a longer match gives more tokens
        for place, token in enumerate(tokens):
            draft.add(token, self._rate(("copied", match, place > 0), 0.9 if match else HOPED))
        return draft

    def _shadows(self, drafts: dict[Sequence, Draft], prices: Prices, spare: int) -> tuple[list[Shadow], bool]:
        """Those that the draft model is to guess for, and whether that is only to see how it does."""
        if not (drafter := self.drafter):
            return [], False
        candidates = [each for each in drafts if drafter.room(each) > 0][: min(spare, drafter.seats)]
        chosen = []
        for sequence in candidates:
            depth, chance = min(spare // len(candidates), MOST_GUESSES), self._mean(sequence).value
            price = prices.row + prices.guess / len(candidates)
            gain = sum(max(0, chance**place - price) for place in range(1, depth + 1))
            if gain > drafts[sequence].gain(prices.row) and (shadow := drafter.follow(sequence)):
                rest = min(sequence.longest - len(sequence.tokens), max(sequence.generated, USUAL_ANSWER))
                if shadow.lag * prices.read < rest * gain / (1 + gain):  # or the answer would end before it paid
                    chosen.append(shadow)
        if chosen or self._debt or prices.guess == inf:
            return chosen, False
        shadow = next(filter(None, map(drafter.follow, candidates)), None)
        return [shadow] if shadow else [], True

    def _guess(self, shadows: list[Shadow], rows: int, spare: int, is_trial: bool) -> dict[Sequence, Draft]:
        assert self.drafter
        began = self._clock()
        try:
            drafts = self._round(self.drafter, shadows, rows, spare)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            log.warning("The draft model ran out of memory, so this step goes without it.")
            self.drafter.forget_all()
            drafts = {}
            self._costs.note_pass(1, OUT_OF_MEMORY_SECONDS)
        self._guessing = self._clock() - began
        self._debt += self._guessing * is_trial
        return drafts

    def _round(self, drafter: Drafter, shadows: list[Shadow], rows: int, spare: int) -> dict[Sequence, Draft]:
        """Pass after pass, while what the next is likely to add is worth it. So a doubtful guess is the last."""
        began = self._clock()
        guesses, tokens = drafter.read(shadows)
        drafts = {shadow.real: Draft(by_model=True) for shadow in guesses}
        while tokens:
            self._costs.note_pass(tokens, self._clock() - began)
            prices, gains = self._costs.prices(rows), {}
            for shadow, guess in guesses.items():
                sequence, draft = shadow.real, drafts[shadow.real]
                draft.add(guess.token, self._rate_of(sequence, guess))
                spare -= draft.chances[-1] > prices.row
                gain = draft.chances[-1] * self._mean(sequence).value - prices.row
                if gain > 0 and len(draft.tokens) < drafter.room(sequence) and guess.token not in sequence.stop_ids:
                    gains[shadow] = gain
            going = sorted(gains, key=gains.__getitem__, reverse=True)[: max(0, spare)]
            if sum(gains[each] for each in going) <= prices.guess:
                break
            began = self._clock()
            guesses, tokens = drafter.extend(going), len(going)
        return drafts

    def _rate_of(self, sequence: Sequence, guess: Guess) -> Average:
        band = min(int(guess.confidence * CONFIDENCES), CONFIDENCES - 1)
        return self._rate((_is_greedy(sequence), band), (band + 1) / (CONFIDENCES + 1))

    def _mean(self, sequence: Sequence) -> Average:
        """How often the draft model is right, at any confidence."""
        return self._rate(_is_greedy(sequence), HOPED)

    def _rate(self, kind: Hashable, prior: float) -> Average:
        return self._rates.get(kind) or self._rates.setdefault(kind, Average(prior))


def _is_greedy(sequence: Sequence) -> bool:
    return sequence.request.sampling.temperature == 0
