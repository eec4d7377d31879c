"""A worker's HTTP routes. They answer while the model loads, so that the gateway can see it loading."""

import asyncio
import contextlib
import logging
import os
import secrets
import threading
from functools import partial
from typing import NoReturn

import orjson
from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from workers.common.encoding import EncodeError, encode_in_turn
from workers.common.errors import StartupError
from workers.common.fair_pool import FairPool, current_tenant
from workers.common.settings import ModelSettings
from workers.common.transport import EventStream, has_bearer, until_disconnect
from workers.engine.encoder import EncoderEngine
from workers.engine.loop import Engine
from workers.engine.sequence import Sequence
from workers.engine.service import Service
from workers.protocol.messages import (
    AdaptersRequest,
    DrainRequest,
    EncodeRequest,
    GenerateRequest,
    Handshake,
    Health,
    ImageRequest,
    InferRequest,
    State,
)
from workers.server.adapters import change_adapters
from workers.server.drain import Drain
from workers.server.streams import Streams

log = logging.getLogger("baton")


class WorkerApp:
    """A worker's ASGI app. Its `service` is None until the model has loaded."""

    def __init__(self, settings: ModelSettings, secret: str | None, supervised: bool = False) -> None:
        self.settings = settings
        self.secret = secret
        self.instance = secrets.token_hex(8)
        self.service: Service | None = None
        self.drain = Drain(self._hand_over, lambda: self.service is not None, self._flush)
        self._streams: Streams | None = None
        self._exiting = False
        self._compilers = FairPool(2, "grammar")  # more would take the model's cores
        self._decoders = FairPool(1, "image")  # a large picture takes hundreds of megabytes
        self._routes = {
            ("GET", "/health"): self._health,
            ("GET", "/handshake"): self._handshake,
            ("GET", "/tokenizer"): self._tokenizer,
            ("POST", "/encode"): self._encode,
            ("POST", "/image"): self._image,
            ("POST", "/generate"): self._generate,
            ("POST", "/infer"): self._infer,
            ("POST", "/drain"): self._drain,
        }
        if supervised:  # it reads files, which only the process that started this one may ask for
            self._routes["POST", "/adapters"] = self._adapters

    def run_engine(self) -> NoReturn:
        """If the engine fails, the routes go on answering while Python shuts down, and must send work elsewhere."""
        try:
            self._ready.engine.run()
        finally:
            self._exiting = True

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def respond(body: bytes) -> None:
            await (await self._answer(scope, body))(scope, receive, send)

        if refusal := self._refuse_stranger(scope):
            await refusal(scope, receive, send)
            return
        is_work = scope["path"] in ("/generate", "/infer", "/encode", "/image")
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
        except Exception as error:
            if self._exiting:  # its thread pools have closed, which is no fault of this request
                return _json(orjson.dumps({"error": "This worker is exiting."}), 503)
            log.exception("A call to %s failed", scope["path"])
            return _json(orjson.dumps({"error": f"The worker failed with {type(error).__name__}."}), 500)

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

    def _flush(self) -> threading.Event | None:
        return engine.flush() if isinstance(engine := self._ready.engine, Engine) else None

    async def _drain(self, body: bytes) -> Response:
        action = DrainRequest.model_validate_json(body).action
        if action == "stay":
            self.drain.stay()
        elif action == "exit":
            self.drain.exit_now()
        else:
            self._hand_over()
        return _json("{}")

    async def _adapters(self, body: bytes) -> Response:
        try:
            loaded = await change_adapters(self._ready, AdaptersRequest.model_validate_json(body))
        except StartupError as error:
            raise HTTPException(400, str(error)) from None
        return _json(orjson.dumps({name: info.model_dump() for name, info in loaded.items()}))

    async def _health(self, body: bytes) -> Response:
        names = [self.settings.served_name, *self.settings.aliases]
        health = Health(instance=self.instance, pid=os.getpid(), names=names, state=self._state)
        health.adapters = list(self.settings.lora)
        if self.service is not None:
            health.stats, health.devices = self.service.engine.stats, self.service.usage()
        return _json(health.model_dump_json(), 200 if health.state == "ready" else 503)

    async def _handshake(self, body: bytes) -> Response:
        return _json(orjson.dumps(self._ready.handshake.for_wire()))

    async def _tokenizer(self, body: bytes) -> Response:
        return _json(self._ready.tokenizer_json)

    async def _encode(self, body: bytes) -> Response:
        request = EncodeRequest.model_validate_json(body)
        if self._ready.handshake.reads_text:  # only a gateway of an earlier release asks
            raise HTTPException(400, "A spaCy pipeline has no token ids. Upgrade the gateway to serve it.")
        current_tenant.set(request.tenant)
        return _json(orjson.dumps(await encode_in_turn(self._ready.tokenizer, request)))

    async def _image(self, body: bytes) -> Response:
        request, service = ImageRequest.model_validate_json(body), self._ready
        _check_tokens(service.handshake, request.fingerprint, [], 0)
        if service.image_tokens is None:
            raise HTTPException(409, "This worker takes no images.")
        current_tenant.set(request.tenant)
        return _json((await self._decoders.run(service.image_tokens, request.data)).model_dump_json())

    async def _generate(self, body: bytes) -> Response:
        self._check_open()
        request = GenerateRequest.model_validate_json(body)
        _check(request, self._ready.handshake)
        if not isinstance(engine := self._ready.engine, Engine):
            raise HTTPException(409, "This worker serves an encoder, which generates no text.")
        adapter = self._ready.adapters.held.get(request.adapter)
        if request.adapter and adapter is None:
            raise HTTPException(409, "This worker does not hold that adapter.")
        self._streams = self._streams or Streams(engine)
        current_tenant.set(request.tenant)
        constraint = await self._compilers.run(self._ready.constrain, request) if request.grammar else None
        return EventStream(partial(self._streams.generate, Sequence(request, constraint, adapter)))

    async def _infer(self, body: bytes) -> Response:
        self._check_open()
        request = InferRequest.model_validate_json(body)
        engine, handshake = self._ready.engine, self._ready.handshake
        if not isinstance(engine, EncoderEngine) or handshake.encoder is None:
            raise HTTPException(409, "This worker serves a model that generates text, not an encoder.")
        for each in request.inputs:
            _check_tokens(handshake, request.fingerprint, each.ids, each.length)
            if not (each.text if handshake.reads_text else each.ids):
                raise HTTPException(400, f"Each input needs {'text' if handshake.reads_text else 'ids'}.")
            if each.types and (
                len(each.types) != len(each.ids) or set(each.types) - set(handshake.encoder.frame.types)
            ):
                raise HTTPException(400, "Each token needs one type, of those that the tokenizer gives.")
        return _json((await asyncio.wrap_future(engine.submit(request))).model_dump_json())


def _check(request: GenerateRequest, handshake: Handshake) -> None:
    ids = [*request.prompt, *request.generated, *request.stop_ids, *request.sampling.logit_bias]
    length = len(request.prompt) + max(request.max_tokens, len(request.generated))
    _check_tokens(handshake, request.fingerprint, ids, length)
    if request.images and handshake.vision is None:
        raise HTTPException(409, "This worker takes no images.")
    edges = [0, *(edge for image in request.images for edge in (image.start, image.stop)), len(request.prompt)]
    if edges != sorted(edges):
        raise HTTPException(400, "Images must lie inside the prompt, in order.")


def _check_tokens(handshake: Handshake, fingerprint: str | None, ids: list[int], length: int) -> None:
    """Refuse what the model can't take. The gateway has checked too, but one bad id ends every answer on a GPU."""
    if fingerprint not in (None, handshake.fingerprint, handshake.legacy_fingerprint):
        raise HTTPException(409, "This worker now serves another model.")
    if ids and (min(ids) < 0 or max(ids) >= handshake.vocab_size):
        bad = min(ids) if min(ids) < 0 else max(ids)
        raise HTTPException(400, f"Token ids must be from 0 to {handshake.vocab_size - 1}, and one is {bad}.")
    if length > handshake.max_context:
        raise HTTPException(400, f"This worker's maximum context length is {handshake.max_context} tokens.")


def _json(content: str | bytes, status: int = 200) -> Response:
    return Response(content, status, media_type="application/json")
