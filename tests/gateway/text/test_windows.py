"""Windows, entities and tokenising in pieces."""

import asyncio
from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.text import encoder_tokens
from gateway.text.encoder_tokens import encode_locally, share, tokenize
from gateway.text.entities import Entity, find_entities, merge, windows
from tests.support.encoders import wordpiece_tokenizer
from tests.support.tokenizers import sentencepiece_tokenizer

WORDPIECE = wordpiece_tokenizer().backend_tokenizer
SENTENCEPIECE = sentencepiece_tokenizer().backend_tokenizer


def tokens_of(texts, backend=WORDPIECE, enough=10**6):
    async def gather():
        return [each async for each in tokenize(partial(encode_locally, backend, True), texts, enough)]

    return asyncio.run(gather())


@given(st.integers(0, 3000), st.integers(1, 600))
def test_windows_cover_the_text_and_overlap(length, size):
    ranges = windows(length, size)
    assert {index for window in ranges for index in window} == set(range(length))
    assert all(0 < len(window) <= size for window in ranges)
    assert (len(ranges) > 1) == (length > size)
    for one, other in pairwise(ranges):
        assert one.stop < other.stop and one.stop - other.start >= min(128, size // 3)


PHRASES = st.lists(st.tuples(st.sampled_from(["O", "PER", "LOC"]), st.lists(st.integers(1, 3), min_size=1, max_size=9)))


@given(PHRASES, st.integers(3, 40), st.sampled_from(["BIIB", "BIES", "BILU"]), st.booleans())
def test_no_entity_is_lost_cut_or_doubled_at_any_edge(phrases, size, scheme, restarts):
    """Entities may touch, and be longer than a window. With `restarts` a window takes a cut entity for a new one."""
    text, labels, expected = "", [], []
    for kind, words in phrases:
        phrase = " ".join("x" * length for length in words)
        expected += [(kind, len(text), len(text) + len(phrase))] if kind != "O" else []
        text += phrase + " "
        prefixes = scheme[3] if len(words) == 1 else scheme[0] + scheme[1] * (len(words) - 2) + scheme[2]
        for prefix, length in zip(prefixes, words, strict=True):
            labels += ["O" if kind == "O" else f"{prefix}-{kind}"] + ["B-JUNK"] * (length - 1)  # never trained
    (tokens,) = tokens_of([text])

    def tags(window):
        seen = [labels[index] for index in window]
        if restarts and seen[0].startswith("I-"):
            seen[0] = "B" + seen[0][1:]
        return [(label, 0.9) for label in seen]

    found = find_entities(text, tokens, [(window, tags(window)) for window in windows(len(labels), size)])
    assert [(each.label, each.start, each.end) for each in found] == expected


@given(st.lists(st.tuples(st.sampled_from("AB"), st.floats(0, 1), st.integers(0, 50), st.integers(1, 9))))
def test_windows_that_disagree_leave_no_overlap(spans):
    found = [Entity(label, score, start, start + length) for label, score, start, length in spans]
    merged = merge(found)
    assert all(one.end <= other.start for one, other in pairwise(merged))
    for entity in found:
        if sum(other.start < entity.end and entity.start < other.end for other in found) == 1:
            assert entity in merged


def test_sentencepiece_words_end_at_punctuation_and_within_chinese():
    text = "to  Paris, 北京 été"
    (tokens,) = tokens_of([text], SENTENCEPIECE)
    window = range(len(tokens.ids))
    found = find_entities(text, tokens, [(window, [("B-X", 1.0)] * len(window))])
    assert [text[each.start : each.end] for each in found] == ["to", "Paris", ",", "北", "京", "été"]


@pytest.mark.parametrize("backend", [WORDPIECE, SENTENCEPIECE])
@given(st.lists(st.lists(st.sampled_from(["the", "in", "", "a,b", "é北", "x\ny"])).map(" ".join), min_size=1))
def test_a_text_in_pieces_has_the_tokens_of_the_whole(backend, texts):
    with patch.object(encoder_tokens, "PIECE", 24):
        for text, tokens in zip(texts, tokens_of(texts, backend), strict=True):
            whole = backend.encode(text, add_special_tokens=False)
            assert list(tokens.ids) == whole.ids
            assert list(zip(tokens.starts, tokens.ends, strict=True)) == whole.offsets


def test_a_huge_text_is_read_no_further_than_is_needed():
    (tokens,) = tokens_of(["a " * 10**6], enough=100)
    assert not tokens.whole and 100 < len(tokens.ids) <= encoder_tokens.PIECE


@given(st.integers(1, 30), st.integers(1, 30), st.integers(2, 40))
def test_a_pair_is_cut_as_transformers_cuts_it(first, second, room):
    encoded = wordpiece_tokenizer()("x" * first, "y" * second, truncation=True, max_length=room + 3)
    assert share(first, second, room) == (encoded.sequence_ids().count(0), encoded.sequence_ids().count(1))
