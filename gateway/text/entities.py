"""Reads a long text in overlapping windows, and turns each token's label into the text's entities."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from statistics import fmean

from gateway.text.encoder_tokens import TokenizedText

MAX_OVERLAP = 128  # tokens
MAX_TEXT_OVERLAP = 1000  # characters, for a model that reads text
OUTSIDE = "O"

Tag = tuple[str, float]  # a token's likeliest label, like "B-PER", and its probability


@dataclass(frozen=True, slots=True)
class Entity:
    """A labelled stretch of a text."""

    label: str
    score: float
    start: int
    end: int
    text: str = ""


def windows(length: int, size: int, max_overlap: int = MAX_OVERLAP) -> list[range]:
    """Ranges of at most `size` tokens that cover a text. Neighbours share a third of that, or `max_overlap`."""
    overlap = min(max_overlap, -(-size // 3), size - 1)
    starts = range(0, max(length - overlap, min(length, 1)), size - overlap)
    return [range(start, min(start + size, length)) for start in starts]


def find_entities(text: str, tokens: TokenizedText, tagged: Iterable[tuple[range, list[Tag]]]) -> list[Entity]:
    """All that any window found, each once and in order."""
    found: list[Entity] = []
    words: list[Entity] = []
    for window, tags in tagged:
        last, words = words[-1:], list(_words(tokens, window, tags))
        if last and (not words or words[0].start > last[0].start):
            words = last + words  # one word fills the overlap, and an entity may run on past it
        found += _group(words)
    return [quoted for entity in merge(found) if (quoted := _quote(text, entity)).text]


def join_spans(text: str, own: list[range], spans: Iterable[list[tuple[str, int, int]]]) -> list[Entity]:
    """The entities in a text's windows of characters, which have no scores.

    An edge may cut a word or hide its context, so each window is believed only up to the middle of an overlap.
    """
    middles = [0, *((before.stop + after.start) // 2 for before, after in pairwise(own)), len(text)]
    found = [
        Entity(label, 1.0, window.start + start, window.start + end)
        for window, (first, last), each in zip(own, pairwise(middles), spans, strict=False)
        for label, start, end in each
        if window.start + end > first and window.start + start < last
    ]
    return [replace(entity, text=text[entity.start : entity.end]) for entity in merge(found)]


def merge(found: list[Entity]) -> list[Entity]:
    """Join two windows' entities. Where both saw the same characters the longer wins: an edge may cut the other."""
    merged: list[Entity] = []
    for entity in sorted(found, key=lambda each: (each.start, -each.end, -each.score)):
        if not merged or entity.start >= merged[-1].end:
            merged.append(entity)
        elif entity.end > (last := merged[-1]).end:
            if entity.label == last.label:  # it is longer than the overlap, so each window saw one end
                merged[-1] = replace(last, end=entity.end, score=(last.score + entity.score) / 2)
            else:
                merged[-1] = max(last, entity, key=lambda each: (each.end - each.start, each.score))
    return merged


def _words(tokens: TokenizedText, window: range, tags: list[Tag]) -> Iterator[Entity]:
    """Each word that begins in the window, with its first token's label. It may end past the window."""
    for index, (label, score) in zip(window, tags, strict=True):
        if not tokens.continues[index]:
            last = index
            while last + 1 < len(tokens.ids) and tokens.continues[last + 1]:
                last += 1
            yield Entity(label, score, tokens.starts[index], tokens.ends[last])


def _group(words: Iterable[Entity]) -> Iterator[Entity]:
    """Join words by the BIO, BIOES or BILOU scheme. A label with no prefix continues its like."""
    runs: list[tuple[str, list[Entity]]] = []
    is_open = False
    for word in words:
        prefix, label = (word.label[0], word.label[2:]) if _has_prefix(word.label) else ("I", word.label)
        if is_open and prefix in "IEL" and label == runs[-1][0]:
            runs[-1][1].append(word)
        else:
            runs.append((label, [word]))
        is_open = prefix in "BI"
    for label, run in runs:
        if label != OUTSIDE:
            yield Entity(label, fmean(word.score for word in run), run[0].start, run[-1].end)


def _has_prefix(label: str) -> bool:
    return label.startswith(("B-", "I-", "E-", "S-", "L-", "U-"))


def _quote(text: str, entity: Entity) -> Entity:
    """Add its text, less the space that SentencePiece counts as part of the next word."""
    covered = text[entity.start : entity.end]
    start = entity.end - len(covered.lstrip())
    return replace(entity, start=start, end=start + len(covered.strip()), text=covered.strip())
