"""A worker's HTTP routes. They answer while the model loads, so that the gateway can see it loading."""

import asyncio
import contextlib
import os
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import orjson
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from workers.drain import Drain
from workers.engine.encoder import EncoderEngine
from workers.engine.loop import Engine
from workers.engine.sequence import Sequence
from workers.protocol.draining import DrainRequest
from workers.protocol.encoding import EncodeError, encode
from workers.protocol.messages import DeviceUse, EncodeRequest, GenerateRequest, Handshake, Health, InferRequest, State
from workers.protocol.settings import ModelSettings
from workers.protocol.transport import EventStream, has_bearer, until_disconnect
from workers.streams import Streams


@dataclass(frozen=True)
class Service:
    """A loaded model."""

    engine: Engine | EncoderEngine
    handshake: Handshake
    tokenizer: Any
    tokenizer_json: str  # its TokenizerInfo
    usage: Callable[[], list[DeviceUse]] = list
    constrain: Callable[[GenerateRequest], Any] = lambda request: None  # compiles a grammar, or raises EncodeError


class WorkerApp:
    def __init__(self, settings: ModelSettings, secret: str | None) -> None:
        self.settings = settings
        self.secret = secret
        self.instance = secrets.token_hex(8)
        self.service: Service | None = None
        self.drain = Drain(self._hand_over, lambda: self.service is not None)
        self._streams: Streams | None = None
        self._routes = {
            ("GET", "/health"): self._health,
            ("GET", "/handshake"): self._handshake,
            ("GET", "/tokenizer"): self._tokenizer,
            ("POST", "/encode"): self._encode,
            ("POST", "/generate"): self._generate,
            ("POST", "/infer"): self._infer,
            ("POST", "/drain"): self._drain,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: bytes) -> None:
            await (await self._answer(scope, body))(scope, receive, send)

        if refusal := self._refuse_stranger(scope):
            await refusal(scope, receive, send)
            return
        is_work = scope["path"] in ("/generate", "/infer", "/encode")
        with contextlib.suppress(ClientDisconnect), self.drain.call() if is_work else contextlib.nullcontext():
            await until_disconnect(receive, respond(await Request(scope, receive).body()))

    def _refuse_stranger(self, scope: Scope) -> Response | None:
        if not self.secret:  # so it is on loopback, which a web page can reach too
            from_page = "origin" in Headers(scope=scope)
            return _json(orjson.dumps({"error": "A worker takes no calls from web pages."}), 403) if from_page else None
        if has_bearer(scope, self.secret):
            return None
        error = "Wrong worker secret. Give the gateway the same BATON_WORKER_SECRET."
        if scope["path"] == "/health":  # a container's health check learns the state, and no more
            state = self._state
            return _json(orjson.dumps({"state": state, "withheld": error}), 200 if state == "ready" else 503)
        return _json(orjson.dumps({"error": error}), 401)

    async def _answer(self, scope: Scope, body: bytes) -> Response:
        try:
            if (route := self._routes.get((scope["method"], scope["path"]))) is None:
                raise HTTPException(404, "This is a Baton worker. Clients talk to the gateway.")
            return await route(body)
        except HTTPException as error:
            return _json(orjson.dumps({"error": error.detail}), error.status_code)
        except (ValidationError, EncodeError) as error:
            details = {name: getattr(error, name, None) for name in ("param", "code")}
            return _json(orjson.dumps({"error": str(error), **details}), 400)

    @property
    def _ready(self) -> Service:
        if self.service is None:
            raise HTTPException(503, "The model is still loading.")
        return self.service

    @property
    def _state(self) -> State:
        if self.service is None:
            return "loading"
        if self.service.engine.step_seconds >= self.settings.step_timeout:
            return "down"
        return "draining" if self.drain.begun else "ready"

    def _check_open(self) -> None:
        if not self.drain.takes_work:
            raise HTTPException(503, "This worker is draining.")

    def _hand_over(self) -> None:
        if self._streams is not None:
            self._streams.hand_over()

    async def _drain(self, body: bytes) -> Response:
        if DrainRequest.model_validate_json(body).action == "stay":
            self.drain.stay()
        else:
            self._hand_over()
        return _json("{}")

    async def _health(self, body: bytes) -> Response:
        names = [self.settings.served_name, *self.settings.aliases]
        health = Health(instance=self.instance, pid=os.getpid(), names=names, state=self._state)
        if self.service is not None:
            health.stats, health.devices = self.service.engine.stats, self.service.usage()
        return _json(health.model_dump_json(), 200 if health.state == "ready" else 503)

    async def _handshake(self, body: bytes) -> Response:
        return _json(self._ready.handshake.model_dump_json())

    async def _tokenizer(self, body: bytes) -> Response:
        return _json(self._ready.tokenizer_json)

    async def _encode(self, body: bytes) -> Response:
        ids = await asyncio.to_thread(encode, self._ready.tokenizer, EncodeRequest.model_validate_json(body))
        return _json(orjson.dumps(ids))

    async def _generate(self, body: bytes) -> Response:
        self._check_open()
        request = GenerateRequest.model_validate_json(body)
        _check(request, self._ready.handshake)
        if not isinstance(engine := self._ready.engine, Engine):
            raise HTTPException(409, "This worker serves an encoder, which generates no text.")
        self._streams = self._streams or Streams(engine)
        constraint = await asyncio.to_thread(self._ready.constrain, request) if request.grammar else None
        return EventStream(partial(self._streams.generate, Sequence(request, constraint)))

    async def _infer(self, body: bytes) -> Response:
        self._check_open()
        request = InferRequest.model_validate_json(body)
        engine, handshake = self._ready.engine, self._ready.handshake
        if not isinstance(engine, EncoderEngine) or handshake.encoder is None:
            raise HTTPException(409, "This worker serves a model that generates text, not an encoder.")
        for each in request.inputs:
            _check_tokens(handshake, request.fingerprint, each.ids, len(each.ids))
            if each.types and (
                len(each.types) != len(each.ids) or set(each.types) - set(handshake.encoder.frame.types)
            ):
                raise HTTPException(400, "Each token needs one type, of those that the tokenizer gives.")
        return _json((await asyncio.wrap_future(engine.submit(request))).model_dump_json())


def _check(request: GenerateRequest, handshake: Handshake) -> None:
    ids = [*request.prompt, *request.generated, *request.stop_ids, *request.sampling.logit_bias]
    length = len(request.prompt) + max(request.max_tokens, len(request.generated))
    _check_tokens(handshake, request.fingerprint, ids, length)


def _check_tokens(handshake: Handshake, fingerprint: str | None, ids: list[int], length: int) -> None:
    """The gateway has checked all this, but one id out of range would end every answer on a GPU."""
    if fingerprint not in (None, handshake.fingerprint):
        raise HTTPException(409, "This worker now serves another model.")
    if min(ids) < 0 or max(ids) >= handshake.vocab_size:
        raise HTTPException(400, f"Token ids must be from 0 to {handshake.vocab_size - 1}.")
    if length > handshake.max_context:
        raise HTTPException(400, f"This worker's maximum context length is {handshake.max_context} tokens.")


def _json(content: str | bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
