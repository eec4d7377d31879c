"""Who sent a request, and what it has cost."""

import secrets
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from gateway.rates import Quota, Tab


@dataclass(frozen=True)
class Key:
    """What an API key stands for. It holds no secret."""

    name: str = ""
    weight: float = 1
    cache_salt: str = ""  # the same at every gateway; keys with different salts share no cached prefixes
    models: frozenset[str] | None = None  # None allows all
    quota: Quota | None = field(default=None, compare=False)


@dataclass
class Caller:
    """One for each request."""

    key: Key = field(default_factory=Key)
    id: str = field(default_factory=lambda: secrets.token_hex(12))
    arrived: float = field(default_factory=time.monotonic)
    model: str | None = None  # as the server names it, never as the request does
    prompt_tokens: int = 0
    completion_tokens: int = 0
    failovers: int = 0
    error: str | None = None  # the code of an error that came after the 200
    tab: Tab | None = None  # if its key's tokens are limited
    held: ExitStack = field(default_factory=ExitStack)  # what it gives back when it ends

    def spend(self, prompt_tokens: int = 0, completion_tokens: int = 0) -> None:
        """Called as the work is done: once for the prompts, and then at every event."""
        self.prompt_tokens += prompt_tokens
        self.completion_tokens += completion_tokens
        if self.tab is not None:
            self.tab.spend(prompt_tokens + completion_tokens)
