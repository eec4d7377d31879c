"""What guessing costs and what it brings, learnt from the steps so far. It decides only how much is guessed."""

from collections import defaultdict, deque
from math import inf
from statistics import median
from typing import NamedTuple

ROW_PRICE = 0.05  # in tokens, of a row that checks a guess, until steps of several sizes have been timed
LEAST_ROW_PRICE = 0.01
FADING = 0.002  # a step, of what is known of that price
REMEMBERED = 64  # steps or guesses
PRIOR_WEIGHT = 3  # as so many observations
LONG_READ = 32  # tokens; a shorter pass of a draft model is bound by reading its weights


class Average:
    """A mean that starts from a prior, and forgets."""

    def __init__(self, prior: float) -> None:
        self.value = prior
        self._weight = PRIOR_WEIGHT

    def add(self, sample: float) -> None:
        self._weight = min(self._weight + 1, REMEMBERED)
        self.value += (sample - self.value) / self._weight


class Prices(NamedTuple):
    """Each as the tokens that the engine would otherwise give in that time."""

    row: float = ROW_PRICE  # one more row in the step
    guess: float = 0  # a pass of the draft model
    read: float = 0  # a token of a prompt that it reads


class Costs:
    """Recent timings, in seconds. Medians keep a step that was held up from counting."""

    def __init__(self) -> None:
        self._steps: deque[tuple[int, float]] = deque(maxlen=REMEMBERED)
        self._passes: deque[float] = deque(maxlen=15)
        self._reads: deque[float] = deque(maxlen=5)
        self._speedup = Average(1)
        self._row_price = ROW_PRICE

    def note_step(self, sequences: int, rows: int, seconds: float, tokens: int, guessing: float) -> None:
        """A step of decoding alone, which gave `tokens`. `guessing` is the draft model's time before it."""
        self._steps.append((rows, seconds))
        plain, row = self._fit(sequences)
        self._row_price += (row * sequences / plain - self._row_price) / 8 + (ROW_PRICE - self._row_price) * FADING
        self._speedup.add(tokens / sequences * plain / (plain + (rows - sequences) * row + guessing))

    def note_pass(self, tokens: int, seconds: float) -> None:
        if tokens < LONG_READ:
            self._passes.append(seconds)
        else:
            self._reads.append(seconds / tokens)

    def prices(self, rows: int) -> Prices:
        """For a step that has so many rows without guesses."""
        if not self._steps:
            return Prices(guess=inf)
        plain, row = self._fit(rows)
        rate = rows / plain * max(1, self._speedup.value)
        return Prices(row * rate, median(self._passes or [0]) * rate, median(self._reads or [0]) * rate)

    def _fit(self, rows: int) -> tuple[float, float]:
        """The time of a step of so many rows, and of each row more.

        A ridge regression towards the price so far. That fades while no step has guesses, so they are tried again.
        """
        by_rows = defaultdict(list)
        for size, seconds in self._steps:
            by_rows[size].append(seconds)
        points = [(size, median(times), len(times)) for size, times in by_rows.items()]
        mean_size = sum(size * count for size, _, count in points) / len(self._steps)
        mean_time = max(1e-9, sum(time * count for _, time, count in points) / len(self._steps))
        spread = sum(count * (size - mean_size) ** 2 for size, _, count in points)
        rise = sum(count * (size - mean_size) * (time - mean_time) for size, time, count in points)
        token = mean_time / mean_size
        slope = (rise + PRIOR_WEIGHT * self._row_price * token) / (spread + PRIOR_WEIGHT)
        slope = min(max(slope, LEAST_ROW_PRICE * token), token)
        return max(mean_time + slope * (rows - mean_size), min(mean_time, token * rows)), slope
