"""Errors that reach clients, in OpenAI's form, and how one gets out of a group of tasks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

log = logging.getLogger("baton")


class ApiError(Exception):
    """An error that a client is told of. Its message names the cause and the fix."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        retry_after: int = 5,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.status = status
        self.code = code
        self.retry_after = retry_after  # seconds, for a 429 or 503

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    @property
    def headers(self) -> dict[str, str]:
        if self.code == "insufficient_quota":  # or the official SDKs would try again at once, in vain
            return {"retry-after": str(self.retry_after), "x-should-retry": "false"}
        if self.status in (429, 503):
            return {"retry-after": str(self.retry_after)}
        if self.status == 408:
            return {"connection": "close"}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


class PromptTooLong(ApiError):
    """A prompt's overflow, with the numbers from which an agent works out how much of its history to compact."""

    def __init__(self, message: str, param: str, tokens: int, maximum: int) -> None:
        super().__init__(message, param, code="context_length_exceeded")
        self.tokens = tokens
        self.maximum = maximum  # of a prompt that would have been taken


def context_exceeded(limit: int, detail: str, param: str) -> ApiError:
    """The error for a prompt that is too long. Agent frameworks know it by its code, or by its first words."""
    message = f"This model's maximum context length is {limit} tokens. However, {detail}"
    return ApiError(message, param, code="context_length_exceeded")


def unexpected(request_id: str) -> ApiError:
    """Log the exception being handled, which is a bug, and return what the client is told."""
    log.exception("Request %s failed", request_id)
    return ApiError(f"Baton failed unexpectedly. Its log has the details, under {request_id}.", status=500)


@contextmanager
def first_error() -> Iterator[None]:
    """Around a TaskGroup, raise its first error as it is. Those that follow are only its consequences."""
    try:
        yield
    except ExceptionGroup as group:
        error = group.exceptions[0]
        raise error from error.__cause__
