"""From a chat to its prompt's tokens."""

from itertools import groupby
from typing import NamedTuple

import orjson

from gateway.errors import ApiError
from gateway.fleet.fleet import ServedModel
from gateway.requests.params import ChatImage, ChatPrompt, Json
from gateway.text import image_marks
from gateway.text.turns.history import fit
from workers.common.fair_pool import in_thread
from workers.protocol.messages import Image

MANY_MESSAGES = 256  # a longer history is fitted in a thread, so that streams go on

# A grammar only holds an answer to its format. A model that isn't told of one sees no way to answer, and calls again.
_FORMAT_NOTE = "When you need no more tools, answer with JSON that matches this schema: "
_MOVED = "[The image follows.]"


class Prompt(NamedTuple):
    """A chat's tokens, and where its images are among them."""

    ids: list[int]
    images: list[Image]


async def render(model: ServedModel, chat: ChatPrompt, messages: list[Json]) -> Prompt:
    """The prompt for these messages, with the chat's tools and options."""
    if not chat.images:
        return Prompt((await _encode(model, chat, messages))[0], [])
    assert model.handshake.vision is not None
    placeholder = model.handshake.vision.placeholder
    for attempt in messages, _with_images_from_user(messages):  # few templates print an image in a tool's result
        try:
            ids, images = await _encode(model, chat, attempt)
        except ApiError:
            if attempt is not messages:
                raise
            continue
        if ids.count(placeholder) == len(images):
            return await _expand(model, ids, placeholder, images)
    raise ApiError("The model's chat template doesn't print these images. Leave them out.", "messages")


async def _encode(model: ServedModel, chat: ChatPrompt, messages: list[Json]) -> tuple[list[int], list[ChatImage]]:
    """The ids, in which each image is one placeholder, and the images in that order."""
    tokenizer = model.tokenizer
    listed = [] if chat.tool_mode == "none" else [tool for tool in chat.tools if tool.name not in chat.inline_tools]
    tools = [tool.for_template() for tool in listed]
    if tools and chat.tool_mode == "auto" and chat.answer_schema is not None:
        messages = _with_instruction(messages, _FORMAT_NOTE + orjson.dumps(chat.answer_schema).decode())
    if len(messages) > MANY_MESSAGES:
        messages, arguments = await in_thread(fit, tokenizer.style, messages, tools)
    else:
        messages, arguments = fit(tokenizer.style, messages, tools)
    arguments |= chat.template_kwargs
    images: list[ChatImage] = []
    for at, message in enumerate(messages if chat.images else ()):
        text = message["content"] if isinstance(message["content"], str) else message["content"][0]["text"]
        if numbers := image_marks.sources(text):
            images += (chat.images[int(number)] for number in numbers)
            messages[at] = message | {"content": image_marks.as_parts(text)}
    if chat.continues:
        arguments |= {"continue_final_message": True}
    ids = await tokenizer.encode_chat(messages, arguments, model.max_context)
    thinks = chat.continues or arguments.get("enable_thinking") is not False
    return ids if thinks else await tokenizer.without_thinking(ids), images


def _with_images_from_user(messages: list[Json]) -> list[Json]:
    """Others' images move to a message of the user's, which follows theirs or the last of several results."""
    moved: list[Json] = []
    for role, run in groupby(messages, lambda message: message["role"]):
        marks: list[str] = []
        for message in run:
            if role != "user":
                marks += map(image_marks.mark, image_marks.sources(message["content"]))
                message = message | {"content": image_marks.rewrite(message["content"], lambda _: _MOVED)}
            moved.append(message)
        if marks:
            moved.append({"role": "user", "content": "\n".join(marks)})
    return moved


async def _expand(model: ServedModel, ids: list[int], placeholder: int, images: list[ChatImage]) -> Prompt:
    prompt, start = Prompt([], []), 0
    for data, digest, tokens in images:
        stop = ids.index(placeholder, start)
        await _append(model, prompt.ids, ids[start:stop])
        await _append(model, prompt.ids, tokens.ids)
        first, start = len(prompt.ids) - len(tokens.ids), stop + 1
        place = {"start": first + tokens.start, "stop": first + tokens.stop, "grid": tokens.grid, "whole": tokens.whole}
        prompt.images.append(Image.model_validate(place | {"data": data, "digest": digest}))
    await _append(model, prompt.ids, ids[start:])
    return prompt


async def _append(model: ServedModel, ids: list[int], more: list[int]) -> None:
    """As if tokenised together: Gemma 3 sets an image in blank lines, which merge with the line breaks beside them."""
    pieces = model.tokenizer.vocabulary.pieces
    if ids and more and not (breaks := pieces[ids[-1]] + pieces[more[0]]).strip(b"\n"):
        ids[-1:], more = await model.tokenizer.encode_text(breaks.decode(), add_special=False), more[1:]
    ids += more


async def render_newest(model: ServedModel, chat: ChatPrompt, limit: int) -> Prompt:
    """The prompt, without as many of the oldest messages as keep it over `limit` tokens.

    System messages and the last turn always stay, so it may still be too long. Results leave with their call.
    """
    messages = chat.messages
    starts = [0, *(at for at, message in enumerate(messages) if at and message["role"] in ("user", "assistant"))]

    async def starting_at(start: int) -> Prompt:
        kept = [message for at, message in enumerate(messages) if at >= start or message["role"] == "system"]
        return await render(model, chat, kept)

    low, high, middle, best = 0, len(starts) - 1, 0, None  # the whole history is tried first
    while low <= high:
        try:
            prompt = await starting_at(starts[middle])
        except ApiError as error:
            if error.code != "context_length_exceeded":
                raise
            prompt = None
        if prompt is not None and len(prompt.ids) <= limit:
            best, high = prompt, middle - 1
        else:
            low = middle + 1
        middle = (low + high) // 2
    return await starting_at(starts[-1]) if best is None else best


def _with_instruction(messages: list[Json], text: str) -> list[Json]:
    first, *rest = messages
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{text}"}, *rest]
    return [{"role": "system", "content": text}, *messages]
