"""A prompt far past the context is refused without being tokenised whole, which would take gigabytes."""

import asyncio
import gc
import threading
import weakref

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import ApiError
from gateway.text.tokenizer import Tokenizer
from tests.support.servers import eventually
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.checkpoint.tokenizer import describe
from workers.common import encoding
from workers.common.encoding import PIECE, EncodeError, encode
from workers.common.settings import ModelSettings
from workers.protocol.messages import EncodeRequest

TOKENIZER = sentencepiece_tokenizer()
HUGE = "word " * 400_000
CALL = {"function": {"name": "f", "arguments": HUGE}}


@pytest.mark.parametrize(
    "fields",
    [
        {"text": HUGE},
        {"messages": [{"role": "user", "content": HUGE}]},
        {"messages": [{"role": "assistant", "content": "", "tool_calls": [CALL]}]},
        {"messages": [{"role": "user", "content": ""}], "template_kwargs": {"mood": HUGE}},
    ],
)
def test_wherever_the_length_comes_from(fields, monkeypatch):
    tokenizer, read = sentencepiece_tokenizer(), []
    real = encoding._encode_text
    monkeypatch.setattr(encoding, "_encode_text", lambda own, text: read.append(len(text)) or real(own, text))
    with pytest.raises(EncodeError, match=r"maximum context length is 30000 .* about 1[56]\d{5} tokens"):
        encode(tokenizer, EncodeRequest(max_context=30_000, **fields))
    assert max(read) == PIECE and len(read) < 5


def test_a_long_prompt_that_just_fits_and_one_that_the_template_shortens():
    tokenizer = sentencepiece_tokenizer()
    expected = tokenizer.encode(HUGE[:100_000], add_special_tokens=False)
    assert encode(tokenizer, EncodeRequest(text=HUGE[:100_000], max_context=len(expected))) == expected
    dropped = [{"role": "assistant", "content": "a", "reasoning_content": HUGE}]
    assert len(encode(tokenizer, EncodeRequest(messages=dropped, max_context=100))) < 100


@given(st.lists(st.lists(st.sampled_from(["a", " the", "<", "s>", "</s>", "\n", "你"])).map("".join), min_size=1))
def test_a_chat_has_the_ids_that_transformers_gives_when_it_sanitises(texts):
    messages = [{"role": "user", "content": text} for text in texts]
    expected = TOKENIZER.apply_chat_template(messages, sanitize_control_tokens=True, return_dict=False)
    assert encode(TOKENIZER, EncodeRequest(messages=messages)) == expected


def call_with(arguments):
    return [{"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}]


@pytest.mark.parametrize(
    "messages, template_kwargs, thread",
    [
        ([{"role": "user", "content": HUGE[:3000]}], {}, "tokenize_"),
        ([{"role": "user", "content": "Hello"}], {"mood": HUGE}, "tokenize-long"),
        ([{"role": "user", "content": ""}] * 1000, {}, "tokenize-long"),
        (call_with({"numbers": [1] * 5000}), {}, "tokenize-long"),
        (call_with({"lists": [[]] * 5000}), {}, "tokenize-long"),
    ],
)
def test_a_chat_that_is_long_in_any_way_takes_the_long_lane(messages, template_kwargs, thread, monkeypatch):
    tokenizer = Tokenizer(describe(TOKENIZER, ModelSettings()), len(TOKENIZER), None)
    monkeypatch.setattr("workers.common.encoding.encode", lambda *_: [threading.current_thread().name])
    (name,) = asyncio.run(tokenizer.encode_chat(messages, template_kwargs))
    assert name.startswith(thread)


def test_a_tokenizer_that_has_been_used_is_freed_as_soon_as_it_is_dropped():
    async def use(tokenizer):
        for content in ("Hello", "</s>", HUGE[:20_000]):
            await tokenizer.encode_chat([{"role": "user", "content": content}], {"mood": "calm"})
        with pytest.raises(ApiError):
            await tokenizer.encode_text(HUGE, 100)

    gc.disable()  # a gateway freezes what it has at the start, so no collection would find a cycle in that
    try:
        tokenizer = Tokenizer(describe(TOKENIZER, ModelSettings()), len(TOKENIZER), None)
        parts = [weakref.ref(each) for each in (tokenizer, tokenizer.local, tokenizer.vocabulary)]
        asyncio.run(use(tokenizer))
        del tokenizer
        eventually(lambda: [part() for part in parts] == [None] * 3, 10)
    finally:
        gc.enable()
