"""A key's limits on requests and tokens a minute, and its budgets."""

import math
import time

from gateway.access.budgets import Budget
from gateway.database.rows import Levels
from gateway.errors import ApiError


class TokenBucket:
    """A minute's allowance, which refills evenly and can be overdrawn."""

    def __init__(self, per_minute: int, before: "TokenBucket | None" = None) -> None:
        self.per_minute = per_minute
        self._used: float = before.used if before else 0.0
        self._at = time.monotonic()
        self.unshared: float = before.unshared if before else 0.0  # taken here, and not yet in the database
        self.sent: float = before.sent if before else 0.0  # in the last transaction, which may yet fail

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
        self.unshared += amount

    def adopt(self, used: float, seconds_ago: float) -> None:
        """Go on from what all gateways had used, plus what this one has taken since and is not yet refilled."""
        self.unshared = min(self.unshared, self.used)
        self._used = max(0.0, max(0.0, used - seconds_ago * self.per_minute / 60) + self.unshared)

    def share(self) -> float:
        self.sent, self.unshared = self.unshared, 0.0
        return self.used


class Quota:
    """One key's limits. It outlives reloads, so that a reload forgives nothing."""

    def __init__(self) -> None:
        self.requests: TokenBucket | None = None
        self.tokens: TokenBucket | None = None
        self.budgets: list[Budget] = []

    def limit(self, requests_per_minute: int | None, tokens_per_minute: int | None) -> None:
        self.requests = TokenBucket(requests_per_minute, self.requests) if requests_per_minute else None
        self.tokens = TokenBucket(tokens_per_minute, self.tokens) if tokens_per_minute else None

    def adopt(self, levels: Levels, now: float) -> None:
        """Take up the levels that are in the database."""
        for bucket, used in ((self.requests, levels.requests), (self.tokens, levels.tokens)):
            if bucket is not None:
                bucket.adopt(used, now - levels.at)

    def share(self, now: float) -> Levels:
        """The levels for the database. Call `shared` once it is known whether they got there."""
        return Levels(self.requests.share() if self.requests else 0, self.tokens.share() if self.tokens else 0, now)

    def shared(self, written: bool) -> None:
        for bucket in filter(None, (self.requests, self.tokens)):
            bucket.unshared += 0 if written else bucket.sent
            bucket.sent = 0

    def headers(self) -> dict[bytes, bytes]:
        """OpenAI's `x-ratelimit-*` headers, for the limits that there are."""
        headers: dict[str, str] = {}
        for name, bucket in (("requests", self.requests), ("tokens", self.tokens)):
            if bucket is not None:
                headers |= {
                    f"x-ratelimit-limit-{name}": str(bucket.per_minute),
                    f"x-ratelimit-remaining-{name}": str(max(0, math.floor(bucket.per_minute - bucket.used))),
                    f"x-ratelimit-reset-{name}": f"{math.ceil(bucket.wait(bucket.per_minute))}s",
                }
        return {name.encode(): value.encode() for name, value in headers.items()}

    def admit(self) -> None:
        """Count a request, before its body is read."""
        if self.requests is not None:
            if wait := self.requests.wait(1):
                wait = max(wait, self.tokens.wait(0) if self.tokens else 0)
                raise _refusal(f"{self.requests.per_minute} requests a minute", wait)
            self.requests.take(1)

    def reserve(self, estimate: int) -> "Reservation | None":
        """Take a request's tokens in advance, or a burst of long requests would all start before any was charged."""
        if self.tokens is None:
            return None
        amount = min(estimate, self.tokens.per_minute)  # a larger request needs a full bucket, and then overdraws it
        if wait := self.tokens.wait(amount):
            limit = f"{self.tokens.per_minute} tokens a minute, and this request is reckoned at {estimate}"
            raise _refusal(limit, wait, ", or lower `max_tokens`")
        self.tokens.take(amount)
        return Reservation(self, amount)


class Reservation:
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
