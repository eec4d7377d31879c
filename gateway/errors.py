"""Errors that reach clients, in OpenAI's form."""

import logging
from typing import Any

log = logging.getLogger("baton")


class ApiError(Exception):
    """Its message names the cause and the fix."""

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
        if self.status in (429, 503):
            return {"retry-after": str(self.retry_after)}
        if self.status == 408:
            return {"connection": "close"}
        return {"www-authenticate": "Bearer"} if self.status == 401 else {}


def context_exceeded(limit: int, detail: str, param: str) -> ApiError:
    """Agent frameworks know this error by its code, or by the words "maximum context length is"."""
    message = f"This model's maximum context length is {limit} tokens. However, {detail}"
    return ApiError(message, param, code="context_length_exceeded")


def unexpected(request_id: str) -> ApiError:
    """Log the exception being handled, which is a bug, and return what the client is told."""
    log.exception("Request %s failed", request_id)
    return ApiError(f"Baton failed unexpectedly. Its log has the details, under {request_id}.", status=500)
