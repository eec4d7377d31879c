"""The fields that ask for structured output."""

from typing import Any

from pydantic import field_validator

from gateway.api.http import Body


class Formats(Body):
    response_format: dict[str, Any] | None = None

    @field_validator("response_format")
    @classmethod
    def _text_only(cls, value: dict[str, Any]) -> dict[str, Any]:
        if value.get("type") != "text":
            raise ValueError("structured output is not supported yet; leave it out and ask for JSON in the prompt")
        return value
