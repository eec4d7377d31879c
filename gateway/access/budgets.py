"""A key's budgets: the tokens that it may use in a day or a month, by UTC's calendar."""

import math
import time
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from typing import Literal, NamedTuple

from gateway.errors import ApiError

Period = Literal["day", "month"]


def today() -> date:
    return datetime.fromtimestamp(time.time(), UTC).date()


class Budget(NamedTuple):
    """The most tokens, of prompts and answers together, in each period."""

    period: Period
    limit: int

    def used(self, spent: Mapping[date, int]) -> int:
        """How much of it is gone, given the key's tokens by day."""
        start = today() if self.period == "day" else today().replace(day=1)
        return sum(tokens for day, tokens in spent.items() if day >= start)

    def resets_at(self) -> datetime:
        next_month = (today().replace(day=1) + timedelta(31)).replace(day=1)
        day = today() + timedelta(1) if self.period == "day" else next_month
        return datetime(day.year, day.month, day.day, tzinfo=UTC)


def check_budgets(budgets: list[Budget], spent: Mapping[date, int], held: int = 0) -> None:
    """Refuse a request if a budget is spent, or would be once the running requests had used what they hold."""
    if gone := [budget for budget in budgets if budget.used(spent) >= budget.limit]:
        budget = max(gone, key=Budget.resets_at)
        when = budget.resets_at()
        message = (
            f"This key has spent its budget of {budget.limit} tokens a {budget.period}. It is renewed at "
            f"{when:%Y-%m-%d %H:%M} UTC, unless the operator raises `tokens_per_{budget.period}` first."
        )
        wait = math.ceil(when.timestamp() - time.time())
        raise ApiError(message, status=429, code="insufficient_quota", retry_after=wait)
    for budget in budgets:
        if budget.used(spent) + held >= budget.limit:
            message = (
                f"This key's running requests may use the rest of its budget of {budget.limit} tokens a "
                f"{budget.period}. Try again when they end, or give them a lower `max_tokens`."
            )
            raise ApiError(message, status=429, code="rate_limit_exceeded", retry_after=1)
