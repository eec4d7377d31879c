"""What start-up hands to the worker's HTTP routes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from workers.engine.adapters import Adapters
from workers.engine.encoder import EncoderEngine
from workers.engine.loop import Engine
from workers.protocol.messages import DeviceUse, GenerateRequest, Handshake, ImageTokens


@dataclass(frozen=True)
class Service:
    """A loaded model."""

    engine: Engine | EncoderEngine
    handshake: Handshake
    tokenizer: Any
    tokenizer_json: str  # its TokenizerInfo
    usage: Callable[[], list[DeviceUse]] = list
    constrain: Callable[[GenerateRequest], Any] = lambda request: None  # compiles a grammar, or raises EncodeError
    image_tokens: Callable[[str], ImageTokens] | None = None  # of a file in base64, or raises EncodeError
    adapters: Adapters = field(default_factory=lambda: Adapters.refusing("the model generates no text"))
