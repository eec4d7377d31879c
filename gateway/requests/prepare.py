"""From a request to its Generation: admission, the prompt's tokens, the grammar, and every check that can refuse it."""

import hashlib
import secrets
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gateway.access.keys import Caller
from gateway.errors import ApiError
from gateway.fleet.fleet import ServedModel
from gateway.requests.context import answer_limit, least_room
from gateway.requests.generate import Generation
from gateway.requests.images import with_images
from gateway.requests.params import MAX_ANSWERS, ChatPrompt, GenerationParams, TextPrompts
from gateway.requests.render import render, render_newest
from gateway.requests.services import Services
from gateway.requests.token_ids import check_ids
from gateway.text.answer import Answer, Detokenizer, Echo
from gateway.text.grammar.rules import Rule, choice_rule, compose, grammar_rule, json_rule, regex_rule
from gateway.text.turns.layout import AnswerLayout, lark, mid_text, thinking_after
from gateway.text.turns.parsed_answer import ParsedAnswer, ThinkingBudget
from workers.common.fair_pool import in_thread
from workers.protocol.messages import GenerateRequest, Image, Sampling

DEFAULT_COMPLETION_TOKENS = 16  # as at OpenAI

_RULES: dict[str, Callable[[Any, str], Awaitable[Rule]]] = {
    "json": json_rule,
    "regex": regex_rule,
    "choice": choice_rule,
    "grammar": grammar_rule,
}


async def prepare_chat(services: Services, caller: Caller, chat: ChatPrompt, params: GenerationParams) -> Generation:
    model = await services.admission.admit(caller, chat.model, ["generate"], params.n)
    if chat.continues and not model.handshake.continues_prompt:
        raise ApiError("An encoder-decoder can't continue a message. End with the user's.", "continue_final_message")
    chat = await with_images(services, caller, model, chat, params.n)
    if chat.drops_oldest:
        context, wanted = model.max_context, params.max_tokens
        strict = services.config.settings.strict_max_tokens
        room = wanted if strict and wanted else least_room(context, wanted or context)
        prompt, images = await render_newest(model, chat, context - room)
    else:
        prompt, images = await render(model, chat, chat.messages)
    layout, grammar = await _chat_grammar(chat, params, model, prompt)
    if model.tokenizer.turn_end and not params.ignore_eos and layout.text == "free":
        params = replace(params, stop=[*params.stop, model.tokenizer.turn_end])
    budget = None
    if chat.thinking_budget is not None and layout.thought:
        closing = await model.tokenizer.encode_markers(layout.thought.lead + layout.thought.close)
        budget = ThinkingBudget(chat.thinking_budget, closing)
    return _generation(
        services,
        caller,
        model,
        params,
        [prompt],
        param="messages",
        continues_text=chat.continues,
        grammar=grammar,
        layout=layout,
        budget=budget,
        images=images,
    )


async def render_chat(services: Services, caller: Caller, chat: ChatPrompt) -> tuple[ServedModel, list[int]]:
    """The model and the prompt that a chat comes to."""
    model = await services.admission.admit(caller, chat.model, ["generate"])
    chat = await with_images(services, caller, model, chat)
    return model, (await render(model, chat, chat.messages)).ids


async def prepare_completion(
    services: Services, caller: Caller, texts: TextPrompts, params: GenerationParams
) -> Generation:
    if (answers := len(texts.prompts) * params.n) > MAX_ANSWERS:
        raise ApiError(f"A request may have at most {MAX_ANSWERS} choices in all. Split it.", "prompt")
    model = await services.admission.admit(caller, texts.model, ["generate"], answers)
    if texts.echo and params.logprobs is not None and not model.handshake.continues_prompt:
        raise ApiError("An encoder-decoder gives its prompt no logprobs. Leave out `echo` or `logprobs`.", "echo")
    if texts.suffix:
        texts, params = _with_suffix(model, texts, params)
    prompts = await _encode(model, texts.prompts, texts.add_special_tokens)
    return _generation(
        services,
        caller,
        model,
        params,
        prompts,
        param="prompt",
        default_max_tokens=DEFAULT_COMPLETION_TOKENS,
        continues_text=model.handshake.continues_prompt,
        echoes=await in_thread(_echoes, model, texts.prompts, prompts) if texts.echo else None,
        grammar=await _completion_grammar(params, model, prompts),
    )


def _with_suffix(
    model: ServedModel, texts: TextPrompts, params: GenerationParams
) -> tuple[TextPrompts, GenerationParams]:
    """The request as a plain completion, in the model's fill-in-the-middle form."""
    if model.tokenizer.infill is None:
        raise ApiError(
            "This model has no fill-in-the-middle tokens. Leave out `suffix`, or use a code model.", "suffix"
        )
    form, stop_ids = model.tokenizer.infill
    prompts: list[str | list[int]] = [
        form.prompt(each, texts.suffix) for each in texts.prompts if isinstance(each, str)
    ]
    if texts.echo or len(prompts) < len(texts.prompts):
        raise ApiError("With `suffix`, send prompts as text, and leave out `echo`.", "suffix")
    stop_ids = params.stop_token_ids + ([] if params.ignore_eos else stop_ids)
    return replace(texts, prompts=prompts), replace(params, stop_token_ids=stop_ids)


async def _encode(model: ServedModel, prompts: list[str | list[int]], add_special: bool) -> list[list[int]]:
    encode, encoded = partial(model.tokenizer.encode_text, max_context=model.max_context, add_special=add_special), []
    for prompt in prompts:
        encoded.append(prompt if isinstance(prompt, list) else await encode(prompt))
        if len(encoded[-1]) > model.max_context:
            break  # it will be refused, so the rest needn't be read
    return encoded


def _echoes(model: ServedModel, sent: list[str | list[int]], prompts: list[list[int]]) -> list[Echo]:
    vocabulary = model.tokenizer.vocabulary
    # A prompt past the context will be refused, so its end needn't be read.
    return [Echo.of(vocabulary, each, ids[: model.max_context]) for each, ids in zip(sent, prompts, strict=False)]


async def _answer_rule(params: GenerationParams) -> Rule | None:
    if params.constraint is None:
        return None
    param, kind, source = params.constraint
    return await _RULES[kind](source, param)


async def _chat_grammar(
    chat: ChatPrompt, params: GenerationParams, model: ServedModel, prompt: list[int]
) -> tuple[AnswerLayout, str | None]:
    """What the answer may hold, and the grammar that keeps it so, if it needs one."""
    style, vocabulary = model.tokenizer.style, model.tokenizer.vocabulary
    mode, allowed = chat.tool_mode, chat.allowed_tools
    answer = await _answer_rule(params)
    only_calls = mode in ("required", "function")
    if only_calls and chat.continues:
        raise ApiError("A forced call leaves no text to continue. Leave out `tool_choice`.", "tool_choice")
    if answer and chat.continues and chat.messages[-1].get("content"):
        message = "A format holds a whole answer, so it can't continue a message. End with the user's."
        raise ApiError(message, "response_format")
    if only_calls:
        answer = None  # it had to be valid, but there is no text for it to shape
    layout = AnswerLayout(
        mid_text(style) if chat.continues else style,
        "no" if chat.continues else thinking_after(prompt, style, vocabulary, answer.prefix if answer else ""),
        text="none" if only_calls else "format" if answer else "free",
        tools=tuple(chat.tools[at].name for at in allowed),
        parallel=chat.parallel_calls and mode != "function",
        custom_tools=frozenset(tool.name for tool in chat.tools if tool.custom),
    )
    if not chat.tools and answer is None:
        return layout, None
    rules = {f"tool_{number}": await chat.tools[at].rule(at, style.notation) for number, at in enumerate(allowed)}
    layout = replace(layout, types={name: rule.types for name, rule in zip(layout.tools, rules.values(), strict=True)})
    if answer:
        rules["format"] = answer
    param = "tools" if chat.tools else "response_format"
    return layout, await compose(lark(layout), rules, vocabulary, param, continues_text=chat.continues)


async def _completion_grammar(params: GenerationParams, model: ServedModel, prompts: list[list[int]]) -> str | None:
    if (rule := await _answer_rule(params)) is None:
        return None
    vocabulary = model.tokenizer.vocabulary
    follows = {model.handshake.continues_prompt and not vocabulary.special.issuperset(prompt) for prompt in prompts}
    if vocabulary.strips_space and len(follows) > 1:  # some answers would lose their first space, and some keep it
        raise ApiError("With structured output, send prompts that have no text in a request of their own.", "prompt")
    return await compose("start: answer", {"answer": rule}, vocabulary, "response_format", continues_text=all(follows))


def _generation(
    services: Services,
    caller: Caller,
    model: ServedModel,
    params: GenerationParams,
    prompts: list[list[int]],
    *,
    param: str,
    default_max_tokens: int | None = None,
    continues_text: bool = False,
    echoes: list[Echo] | None = None,
    grammar: str | None = None,
    layout: AnswerLayout | None = None,
    budget: ThinkingBudget | None = None,
    images: Sequence[Image] = (),
) -> Generation:
    """The answers, checked so that no error has to follow a 200. `param` is the prompt's field."""
    vocabulary, key = model.tokenizer.vocabulary, caller.key
    formatted = grammar is not None and (layout is None or layout.text == "format")
    stop_ids = _stop_ids(model, params, layout, formatted)
    stops = [] if formatted else params.stop  # they name special tokens, whose spelling a valid answer may hold
    sampling = _sampling(model, params)
    # Added to the key's own, so that no client can reach another key's cache.
    salt = key.cache_salt + (hashlib.sha256(params.cache_salt.encode()).hexdigest() if params.cache_salt else "")
    strict = services.config.settings.strict_max_tokens
    answers: list[Answer] = []
    for number, prompt in enumerate(prompts):
        echo = echoes[number] if echoes else None
        if not prompt:
            raise ApiError("The prompt is empty. Send at least one token.", param)
        max_tokens = answer_limit(
            model.max_context, len(prompt), params, default=default_max_tokens, strict=strict, param=param
        )
        check_ids(model, prompt, param, f"{param}[{number}]" if len(prompts) > 1 else param)
        request = GenerateRequest(
            prompt=prompt,
            images=list(images),
            max_tokens=max_tokens,
            min_tokens=params.min_tokens,
            stop_ids=stop_ids,
            sampling=sampling,
            logprobs=params.logprobs,
            score_prompt=echo is not None and params.logprobs is not None,
            fingerprint=model.handshake.fingerprint,
            adapter=model.adapter,
            grammar=grammar,
            tenant=key.name,
            weight=key.weight,
            cache_salt=salt,
        )
        follows_text = continues_text and not vocabulary.special.issuperset(prompt)
        for choice in range(params.n):
            own = request.model_copy(update={"choice": choice, "score_prompt": False}) if choice else request
            decoder = Detokenizer(vocabulary, follows_text)
            if layout is None or layout.plain:
                answers.append(Answer(len(answers), own, decoder, stops, echo))
            else:
                answers.append(ParsedAnswer(len(answers), own, decoder, stops, layout, budget))
    return Generation(services, caller, model, answers, params.cache_key)


def _stop_ids(model: ServedModel, params: GenerationParams, layout: AnswerLayout | None, formatted: bool) -> list[int]:
    check_ids(model, params.stop_token_ids, "stop_token_ids")
    vocabulary = model.tokenizer.vocabulary
    own = model.handshake.stop_ids + (layout.style.stop_ids if layout and layout.tools else [])
    # A special token leaves no text to match, so a stop string that spells one stops at its id.
    spelt = [vocabulary.special_by_text[stop] for stop in params.stop if stop in vocabulary.special_by_text]
    if formatted or (layout and layout.tools):
        # A stop id is barred until the answer is whole, so it can't be one that the answer is written with.
        spare = vocabulary.special.difference(layout.style.marks if layout else ()).union(own)
        harmful = {
            "stop": not spare.issuperset(spelt) or (formatted and len(spelt) < len(params.stop)),
            "stop_token_ids": not spare.issuperset(params.stop_token_ids),
        }
        if param := next((param for param in harmful if harmful[param]), None):
            message = f"`{param}` could cut short {'the structured answer' if formatted else 'a call'}, which ends"
            raise ApiError(f"{message} by itself. Leave it out, or name only tokens that end a turn.", param)
    return params.stop_token_ids + spelt + ([] if params.ignore_eos else own)


def _sampling(model: ServedModel, params: GenerationParams) -> Sampling:
    values = model.handshake.sampling.model_dump(exclude_none=True) | params.sampling
    check_ids(model, params.logit_bias, "logit_bias")
    # The seed is always chosen here, so that another worker can go on with the same answer.
    seed = secrets.randbits(63) if params.seed is None else params.seed
    return Sampling(**values, logit_bias=params.logit_bias, seed=seed)
