"""A chat's images: where they come from, and which tokens each takes. Only a worker decodes them."""

import base64
import hashlib
import re
from dataclasses import replace
from urllib.parse import unquote

from gateway.access.keys import Caller
from gateway.errors import ApiError
from gateway.fetch import FetchError, fetch
from gateway.fleet.failover import call
from gateway.fleet.fleet import ServedModel
from gateway.requests.params import ChatImage, ChatPrompt
from gateway.requests.services import Services
from gateway.text import image_marks
from workers.common.fair_pool import in_thread
from workers.protocol.messages import ImageRequest, ImageTokens

# What the model reads in place of an image in a tool's result. A refusal would end the conversation.
UNSEEN = "[The tool returned an image, which could not be shown to you.{}]"
MAX_SENT = 128 * 2**20  # each choice takes the images to its worker, in base64
REMEMBERED = 256  # images whose tokens are known, so that a conversation's are decoded once

_DATA_URL = re.compile(r"\s*data:[^,]{0,200};base64,", re.IGNORECASE)


async def with_images(
    services: Services, caller: Caller, model: ServedModel, chat: ChatPrompt, answers: int = 1
) -> ChatPrompt:
    """The chat with its `images`, and with their numbers in their marks."""
    found = [(each["role"] == "tool", url) for each in chat.messages for url in image_marks.sources(each["content"])]
    if not found:
        return chat
    vision, required = model.handshake.vision, sum(not from_tool for from_tool, _ in found)
    most = vision.max_images if vision else 0
    if required and not vision:
        why = model.handshake.blind_reason
        raise ApiError(f"This model takes no images, since {why}. Leave them out.", "messages")
    if required > most:
        limit = f"The chat has {required} images, and this server takes {most} (--max-images)."
        raise ApiError(f"{limit} Leave out the oldest.", "messages")

    images: list[ChatImage] = []
    marks: list[str] = []
    extra = len(found) - most  # so many of the tools' oldest are left out
    for number, (from_tool, url) in enumerate(found, 1):
        if from_tool and (extra := extra - 1) >= 0:
            marks.append(UNSEEN.format(""))
            continue
        try:
            images.append(await _image(services, caller, model, url))
            marks.append(image_marks.mark(str(len(images) - 1)))
        except (ApiError, FetchError) as error:
            if isinstance(error, ApiError) and error.status != 400:
                raise
            if not from_tool:
                raise ApiError(f"Image {number} can't be used. {error}", "messages", code="invalid_image") from None
            marks.append(UNSEEN.format(f" {error}"))
        if answers * sum(len(each.data) for each in images) > MAX_SENT:
            limit = f"The images come to over {MAX_SENT >> 20} MiB, counted once for each choice."
            raise ApiError(f"{limit} Send smaller ones, or lower `n`.", "messages")
    rest = iter(marks)
    messages = [
        each | {"content": image_marks.rewrite(each["content"], lambda _: next(rest))} for each in chat.messages
    ]
    return replace(chat, messages=messages, images=images)


async def _image(services: Services, caller: Caller, model: ServedModel, url: str) -> ChatImage:
    if head := _DATA_URL.match(url):
        data = await in_thread(unquote, url[head.end() :])
    else:
        data = base64.b64encode(await fetch(url.strip(), services.config.settings.image_hosts)).decode()
    fingerprint, known = model.handshake.fingerprint, services.image_tokens
    # Salted like the prefix cache, or a quick answer would tell one key what another has sent.
    digest = await in_thread(_digest, fingerprint, caller.key.cache_salt, data)
    if (tokens := known.pop(digest, None)) is None:
        request = ImageRequest(data=data, tenant=caller.key.name, fingerprint=fingerprint)
        tokens = ImageTokens(**await call(services.fleet, fingerprint, model.name, "/image", request))
    known[digest] = tokens
    while len(known) > REMEMBERED:
        del known[next(iter(known))]
    return ChatImage(data, digest, tokens)


def _digest(*texts: str) -> str:
    return hashlib.sha256("\0".join(texts).encode()).hexdigest()
