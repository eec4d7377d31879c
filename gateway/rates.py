"""A key's limits on requests and tokens a minute."""

import math
import time

from gateway.errors import ApiError


class Bucket:
    """Holds a minute's allowance, and refills evenly. It can be overdrawn."""

    def __init__(self, per_minute: int, before: "Bucket | None" = None) -> None:
        self.per_minute = per_minute
        self._used: float = before.used if before else 0.0
        self._at = time.monotonic()

    @property
    def used(self) -> float:
        now = time.monotonic()
        self._used, self._at = max(0.0, self._used - (now - self._at) * self.per_minute / 60), now
        return self._used

    def wait(self, amount: float) -> float:
        """Seconds until that much is there."""
        return max(0.0, self.used + amount - self.per_minute) * 60 / self.per_minute

    def take(self, amount: float) -> None:
        self._used = max(0.0, self.used + amount)


class Quota:
    """It outlives reloads, so that a reload forgives nothing."""

    def __init__(self) -> None:
        self.requests: Bucket | None = None
        self.tokens: Bucket | None = None

    def limit(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        self.requests = Bucket(requests_per_minute, self.requests) if requests_per_minute else None
        self.tokens = Bucket(tokens_per_minute, self.tokens) if tokens_per_minute else None

    def admit(self) -> None:
        """Count a request, before its body is read."""
        if self.requests is not None:
            if wait := self.requests.wait(1):
                wait = max(wait, self.tokens.wait(0) if self.tokens else 0)
                raise _refusal(f"{self.requests.per_minute} requests a minute", wait)
            self.requests.take(1)

    def reserve(self, estimate: int) -> "Tab | None":
        """Take a request's tokens in advance, or a burst of long requests would all start before any was charged."""
        if self.tokens is None:
            return None
        amount = min(estimate, self.tokens.per_minute)  # a larger request needs a full bucket, and then overdraws it
        if wait := self.tokens.wait(amount):
            if self.requests is not None:
                self.requests.take(-1)  # a refusal costs nothing
            limit = f"{self.tokens.per_minute} tokens a minute, and this request is reckoned at {estimate}"
            raise _refusal(limit, wait, ", or lower `max_tokens`")
        self.tokens.take(amount)
        return Tab(self, amount)


class Tab:
    """The tokens that one request has paid for and not yet used."""

    def __init__(self, quota: Quota, credit: int) -> None:
        self._quota = quota
        self._credit = credit

    def spend(self, tokens: int) -> None:
        self._credit -= tokens
        if self._credit < 0:
            self.settle()

    def settle(self) -> None:
        """Give back what is left, or pay what is owed."""
        if self._quota.tokens is not None:
            self._quota.tokens.take(-self._credit)
        self._credit = 0


def _refusal(limit: str, wait: float, advice: str = "") -> ApiError:
    seconds = math.ceil(wait)
    message = f"Rate limit reached: this key may use {limit}. Try again in {seconds} s{advice}."
    return ApiError(message, status=429, code="rate_limit_exceeded", retry_after=seconds)
