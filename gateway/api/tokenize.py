"""POST /tokenize, POST /detokenize and GET /tokenizer_info, in vLLM's form."""

from typing import Any, Literal

from pydantic import Field
from starlette.responses import Response

from gateway.access.admission import may_generate
from gateway.access.keys import Caller
from gateway.api.body import Body
from gateway.api.replies import json_reply
from gateway.api.route import PathParams
from gateway.api.translation import parse_chat
from gateway.errors import ApiError
from gateway.fleet.fleet import ROUTE_OF, ServedModel
from gateway.requests.prepare import render_chat
from gateway.requests.services import Services
from workers.common.fair_pool import in_thread

MAX_TOKENS = 2**18  # or the model's context, if that is longer; a tokenizer takes 500 bytes for each while it works


class TokenizeRequest(Body):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None  # by default a prompt gets them, and a chat only its template's
    return_token_strs: bool = False

    # Instead of `prompt`, and checked as a chat's are.
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    # Refused, unless they ask for the prompt that a chat would get.
    add_generation_prompt: Literal[True] = True
    continue_final_message: Literal[False] = False
    chat_template: None = None


class DetokenizeRequest(Body):
    model: str | None = None
    tokens: list[int] = Field(max_length=4 * MAX_TOKENS)


async def tokenize(services: Services, caller: Caller, body: TokenizeRequest) -> Response:
    if (body.prompt is None) == (body.messages is None):
        raise ApiError("Send either `prompt` or `messages`.", "prompt")
    if body.prompt is not None:
        model = await _model(services, caller, body.model)
        ids = await _encode(model, body.prompt, body.add_special_tokens is not False)
    elif body.add_special_tokens:
        raise ApiError(
            "A chat has its template's special tokens. Leave out `add_special_tokens`.", "add_special_tokens"
        )
    else:
        fields = {name: getattr(body, name) for name in ("model", "messages", "tools", "chat_template_kwargs")}
        model, ids = await render_chat(services, caller, (await parse_chat(fields)).prompt())
    names = await in_thread(_names, model, ids) if body.return_token_strs else None
    return json_reply({"count": len(ids), "max_model_len": model.max_context, "tokens": ids, "token_strs": names})


async def detokenize(services: Services, caller: Caller, body: DetokenizeRequest) -> Response:
    vocabulary = (await _model(services, caller, body.model)).tokenizer.vocabulary
    size = len(vocabulary.pieces)
    if body.tokens and not 0 <= min(body.tokens) <= max(body.tokens) < size:
        raise ApiError(f"`tokens` has an id outside this model's, which are 0 to {size - 1}.", "tokens")
    text = b"".join(map(vocabulary.pieces.__getitem__, body.tokens)).decode(errors="replace")
    return json_reply({"prompt": text.removeprefix(" ") if vocabulary.strips_space else text})


async def tokenizer_info(services: Services, caller: Caller, path: PathParams) -> Response:
    model = await _model(services, caller, path.get("name"))
    tokenizer = model.tokenizer
    if tokenizer.local is not None:
        info = {**tokenizer.local.special_tokens_map, "chat_template": tokenizer.local.chat_template}
    else:  # only the worker can run it, so this is what its ids tell
        marks = {"bos_token": tokenizer.prefix_ids, "eos_token": model.handshake.stop_ids}
        info = {name: _names(model, ids)[0] for name, ids in marks.items() if ids}
    unknown = dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token", "chat_template"))
    return json_reply(unknown | info | {"model": model.public_name, "model_max_length": model.max_context})


async def _model(services: Services, caller: Caller, name: str | None) -> ServedModel:
    """The model whose tokenizer is meant. These routes' clients often name none, and mean the one that generates."""
    means_generator = name is None and may_generate(services.fleet, caller.key)
    model = await services.admission.admit(caller, name, ["generate"] if means_generator else ROUTE_OF)
    if model.handshake.reads_text:
        raise ApiError(f"{model.name} is a spaCy pipeline, which has no token ids. Its route is /classify.", "model")
    return model


async def _encode(model: ServedModel, text: str, special: bool) -> list[int]:
    limit = max(MAX_TOKENS, model.max_context)
    try:
        return await model.tokenizer.encode_text(text, limit, add_special=special)
    except ApiError as error:
        if error.code != "context_length_exceeded":
            raise
        message = f"`prompt` has more than {limit} tokens. Split it."
        raise ApiError(message, "prompt", code="max_tokens_per_request") from None


def _names(model: ServedModel, ids: list[int]) -> list[str]:
    if model.tokenizer.local is not None:
        return list(model.tokenizer.local.convert_ids_to_tokens(ids))
    return [model.tokenizer.vocabulary.pieces[index].decode(errors="backslashreplace") for index in ids]
