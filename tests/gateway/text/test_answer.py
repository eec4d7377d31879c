"""Incremental decoding and stop strings, against the tokenizer's own decoding of the whole text."""

from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer, ByT5Tokenizer

from gateway.text.answer import Answer, Detokenizer, StopMatcher
from gateway.text.vocabulary import Vocabulary
from tests.support.tokenizers import SMOL, sentencepiece_tokenizer
from workers.checkpoint.tokenizer import describe
from workers.common.settings import ModelSettings
from workers.protocol.messages import GenerateRequest

every_tokenizer = pytest.mark.parametrize("name", [SMOL, "byte fallback", "google/flan-t5-small"])
texts = st.lists(st.sampled_from([*"ab .,'\n", " the", "  ", "é", "你好", "🦙", "👩‍👩‍👧", "\u2028", "\ufffd"])).map(
    "".join
)
cuts = st.lists(st.integers(1, 4), min_size=1)


@cache
def load(name):
    made = {"byte fallback": sentencepiece_tokenizer, "bytes": ByT5Tokenizer}
    tokenizer = made[name]() if name in made else AutoTokenizer.from_pretrained(name)
    return tokenizer, Vocabulary(describe(tokenizer, ModelSettings()), len(tokenizer))


def whole(tokenizer, ids):
    return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def pieces(items, sizes):
    at, turn = 0, 0
    while at < len(items):
        yield items[at : (at := at + sizes[turn % len(sizes)])]
        turn += 1


def deltas(vocabulary, ids, sizes, stops=(), logprobs=0, **fields):
    request = GenerateRequest(prompt=[0], max_tokens=len(ids), logprobs=logprobs, **fields)
    answer = Answer(0, request, Detokenizer(vocabulary), list(stops))
    events = [{"ids": part, "logprobs": [(-1.0, [])] * len(part)} for part in pieces(ids, sizes)] or [{"ids": []}]
    events[-1]["finish"] = "length"
    return [answer.take(event) for event in events if not answer.finish]


def cut_at_stop(text, stops):
    """The plain definition: read a character at a time, and end as soon as a stop string has been read."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(lengths)], True
    return text, False


@every_tokenizer
@given(text=texts, sizes=cuts)
def test_joined_deltas_equal_the_whole_text(name, text, sizes):
    tokenizer, vocabulary = load(name)
    ids = tokenizer.encode(text)
    for logprobs in (0, None):
        assert "".join(delta.text for delta in deltas(vocabulary, ids, sizes, (), logprobs)) == whole(tokenizer, ids)


@given(ids=st.lists(st.integers(0, 400) | st.integers(0, 49151)), sizes=cuts)
def test_any_ids_at_all_decode_as_the_tokenizer_does(ids, sizes):
    tokenizer, vocabulary = load(SMOL)
    ids = [*ids, *tokenizer.encode(".")]
    assert "".join(delta.text for delta in deltas(vocabulary, ids, sizes)) == whole(tokenizer, ids)


@every_tokenizer
@given(text=texts, sizes=cuts, stops=st.lists(texts.map(lambda text: text[:3]).filter(bool), max_size=3))
def test_stop_strings_cut_the_text_wherever_tokens_end(name, text, sizes, stops):
    tokenizer, vocabulary = load(name)
    ids = tokenizer.encode(text)
    expected, stopped = cut_at_stop(whole(tokenizer, ids), stops)
    parts = deltas(vocabulary, ids, sizes, stops)
    assert "".join(delta.text for delta in parts) == expected
    assert [delta.finish for delta in parts] == [None] * (len(parts) - 1) + ["stop" if stopped else "length"]
    tokens = [token for delta in parts for token in delta.tokens]
    assert tokens == [token for delta in deltas(vocabulary, ids, [10**6], stops) for token in delta.tokens]
    assert all(token.offset < len(expected) for token in tokens) if stopped else len(tokens) == len(ids)


@given(text=st.text("ab"), sizes=cuts, stops=st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3))
def test_only_what_could_become_a_stop_string_is_held_back(text, sizes, stops):
    matcher, seen, sent = StopMatcher(stops), "", ""
    for part in pieces(text, sizes):
        seen, sent = seen + part, sent + matcher.push(part)
        if matcher.stopped:
            break
        assert any(stop.startswith(seen.removeprefix(sent)) for stop in stops)
    assert (sent + matcher.flush(), bool(matcher.stopped)) == cut_at_stop(text, stops)


def test_a_character_cut_off_by_max_tokens_is_left_out():
    tokenizer, vocabulary = load("byte fallback")
    assert deltas(vocabulary, tokenizer.encode("你好")[:-1], [99])[0].text == "你"


def test_stop_strings_wait_for_min_tokens():
    tokenizer, vocabulary = load(SMOL)
    (delta,) = deltas(vocabulary, tokenizer.encode("one, two, three"), [99], [","], min_tokens=2)
    assert delta.text == "one, two"


@given(text=texts, sizes=cuts)
def test_a_tokenizer_of_raw_bytes(text, sizes):
    tokenizer, vocabulary = load("bytes")
    assert "".join(delta.text for delta in deltas(vocabulary, tokenizer.encode(text), sizes)) == text
