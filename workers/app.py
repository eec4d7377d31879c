"""A worker's HTTP routes. They answer while the model loads, so that the gateway can see it loading."""

import asyncio
import os
import secrets
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import orjson
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from workers.engine.loop import Engine
from workers.protocol.encoding import EncodeError, encode
from workers.protocol.messages import EncodeRequest, GenerateRequest, Handshake, Health
from workers.protocol.settings import ModelSettings
from workers.protocol.transport import EventStream, has_bearer, until_disconnect
from workers.streams import Streams


@dataclass(frozen=True)
class Service:
    """A loaded model."""

    engine: Engine
    handshake: Handshake
    tokenizer: Any
    tokenizer_json: str  # its TokenizerInfo


class WorkerApp:
    def __init__(self, settings: ModelSettings, secret: str | None) -> None:
        self.settings = settings
        self.secret = secret
        self.instance = secrets.token_hex(8)
        self.service: Service | None = None
        self._routes = {
            ("GET", "/health"): self._health,
            ("GET", "/handshake"): self._handshake,
            ("GET", "/tokenizer"): self._tokenizer,
            ("POST", "/encode"): self._encode,
            ("POST", "/generate"): self._generate,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            # Health is open, for container health checks.
            if self.secret and scope["path"] != "/health" and not has_bearer(scope, self.secret):
                raise HTTPException(401, "Wrong worker secret. Give the gateway the same BATON_WORKER_SECRET.")
            if (route := self._routes.get((scope["method"], scope["path"]))) is None:
                raise HTTPException(404, "This is a Baton worker. Clients talk to the gateway.")
            response = await route(await Request(scope, receive).body())
        except ClientDisconnect:
            return
        except HTTPException as error:
            response = _json(orjson.dumps({"error": error.detail}), error.status_code)
        except (ValidationError, EncodeError) as error:
            response = _json(orjson.dumps({"error": str(error), "param": getattr(error, "param", None)}), 400)
        await until_disconnect(receive, response(scope, receive, send))

    @property
    def _ready(self) -> Service:
        if self.service is None:
            raise HTTPException(503, "The model is still loading.")
        return self.service

    @cached_property
    def _streams(self) -> Streams:
        return Streams(self._ready.engine)

    async def _health(self, body: bytes) -> Response:
        names = [self.settings.served_name, *self.settings.aliases]
        health = Health(instance=self.instance, pid=os.getpid(), names=names, state="loading")
        if self.service is not None:
            health.stats = self.service.engine.stats
            health.state = "ready" if self.service.engine.step_seconds < self.settings.step_timeout else "down"
        return _json(health.model_dump_json(), 200 if health.state == "ready" else 503)

    async def _handshake(self, body: bytes) -> Response:
        return _json(self._ready.handshake.model_dump_json())

    async def _tokenizer(self, body: bytes) -> Response:
        return _json(self._ready.tokenizer_json)

    async def _encode(self, body: bytes) -> Response:
        ids = await asyncio.to_thread(encode, self._ready.tokenizer, EncodeRequest.model_validate_json(body))
        return _json(orjson.dumps(ids))

    async def _generate(self, body: bytes) -> Response:
        request = GenerateRequest.model_validate_json(body)
        _check(request, self._ready.handshake)
        return EventStream(partial(self._streams.generate, request))


def _check(request: GenerateRequest, handshake: Handshake) -> None:
    """The gateway has checked all this, but one id out of range would end every answer on a GPU."""
    if request.fingerprint not in (None, handshake.fingerprint):
        raise HTTPException(409, "This worker now serves another model.")
    ids = [*request.prompt, *request.generated, *request.stop_ids, *request.sampling.logit_bias]
    if min(ids) < 0 or max(ids) >= handshake.vocab_size:
        raise HTTPException(400, f"Token ids must be from 0 to {handshake.vocab_size - 1}.")
    if len(request.prompt) + max(request.max_tokens, len(request.generated)) > handshake.max_context:
        raise HTTPException(400, f"This worker's maximum context length is {handshake.max_context} tokens.")


def _json(content: str | bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
