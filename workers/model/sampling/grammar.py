"""Says which tokens a request's grammar allows next, with llguidance.

A mask depends only on the grammar and the tokens before it, never on earlier calls. So a step may be run again, and
an answer may be preempted or begun elsewhere.
"""

import copy
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from workers.common.encoding import EncodeError
from workers.common.grammar import DROPS_SPACE, LIMITS, OPTIONS
from workers.protocol.messages import GenerateRequest, TokenizerInfo

Mask = NDArray[np.uint8]  # a bit for each token id, the lowest bit first

# llguidance's limits still let an ambiguous grammar take a good part of a second on every token, and the whole batch
# waits for it. So an answer earns CPU time with each token, may save up a little, and fails if it spends more.
SECONDS_PER_TOKEN = 0.02
MOST_SAVED = 0.5


class GrammarError(Exception):
    """The answer can't go on."""


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class Grammars:
    """One model's vocabulary, as llguidance needs it. Its `constrain` is the service's."""

    def __init__(self, info: TokenizerInfo, size: int, stop_ids: list[int], forced_first: int | None = None) -> None:
        """forced_first: a token that the runner puts before every answer, as for BART."""
        pieces = [piece.encode("latin-1") for piece in info.pieces[:size]]
        self.size = size
        self.pieces = pieces + [b""] * (size - len(pieces))  # an empty token is never allowed
        self.special = sorted(index for index in info.special_ids if index < size)
        self.forced_first = forced_first if forced_first in self.special else None  # text must fit the grammar
        # What follows a finished answer that may not stop, as with `ignore_eos`: a token that leaves no text.
        self.filler = next((index for index in (*stop_ids, *self.special) if index in self.special), None)
        self.space = self.pieces.index(b" ") if b" " in self.pieces else None
        self.spaced = self.mask(index for index, piece in enumerate(self.pieces) if piece.startswith(b" "))

        # The end of the text is a token of its own, past the model's: each request has its own stop ids.
        # 0xFF is never part of UTF-8, and is how llguidance marks a special token.
        tokens = [b"" if piece.startswith(b"\xff") else piece for piece in self.pieces] + [b"<end>"]
        described = SimpleNamespace(
            tokens=tokens, eos_token_id=size, bos_token_id=None, special_token_ids=[*self.special, size]
        )
        self._tokenizer = LLTokenizer(TokenizerWrapper(described))  # with `no_forcing`, it never has to tokenise

    def mask(self, ids: Iterable[int]) -> Mask:
        bits = np.zeros((self.size // 32 + 1) * 32, np.bool_)
        bits[list(ids)] = True
        return np.packbits(bits, bitorder="little")

    def constrain(self, request: GenerateRequest) -> "Constraint":
        """Call it in a thread. llguidance compiles without the GIL."""
        grammar = request.grammar or ""
        drops_space = grammar.startswith(DROPS_SPACE) and self.space is not None
        if drops_space:
            grammar = f'start: " " %lark {{\n{grammar}\n}}'
        matcher = LLMatcher(self._tokenizer, OPTIONS + grammar, log_level=0, limits=LIMITS)
        constraint = Constraint(self, request, matcher, drops_space)
        try:
            constraint.catch_up(request.generated)  # here, so that no step waits for a long answer's replay
        except GrammarError as error:
            raise EncodeError(str(error), "response_format") from None
        return constraint


class Constraint:
    """One answer's place in its grammar."""

    def __init__(self, grammars: Grammars, request: GenerateRequest, matcher: LLMatcher, drops_space: bool) -> None:
        self._grammars = grammars
        self._request = request
        self._matcher = matcher
        self._drops_space = drops_space
        self._first = int(grammars.forced_first is not None)  # where the grammar begins
        self._taken = 0  # how many of the answer's tokens the matcher has read
        self._saved = MOST_SAVED

    def masks(self, tokens: list[int], drafts: list[int]) -> list[Mask]:
        """What may follow the sequence's tokens, and then each draft."""
        self.catch_up(tokens, len(self._request.prompt))
        with self._paying():
            masks = [self._mask(self._matcher, self._taken)]
        trial = self._matcher.deep_copy() if drafts else self._matcher
        for place, token in enumerate(drafts, self._taken):
            if not allows(masks[-1], token) or token in self._request.stop_ids:
                break  # the rows after it will be thrown away
            with self._paying(SECONDS_PER_TOKEN):
                self._take(trial, token, place)
                masks.append(self._mask(trial, place + 1))
        return masks + masks[-1:] * (1 + len(drafts) - len(masks))

    def peek(self, tokens: list[int], guesses: list[int]) -> Mask | None:
        """What may follow a draft model's guesses, if anything can. Neither its time nor a failure is the answer's."""
        trial = copy.copy(self)
        trial._matcher = self._matcher.deep_copy()
        try:
            return trial.masks([*tokens, *guesses], [])[0]
        except GrammarError:
            return None

    def catch_up(self, tokens: list[int], start: int = 0) -> None:
        """Read what is new of the answer, which begins at `start`."""
        _check(self._matcher)
        for token in tokens[start + self._taken :]:
            with self._paying(SECONDS_PER_TOKEN):
                self._take(self._matcher, token, self._taken)
                self._taken += 1

    @contextmanager
    def _paying(self, earned: float = 0) -> Iterator[None]:
        began = time.thread_time()
        yield
        self._saved = min(MOST_SAVED, self._saved + earned) - (time.thread_time() - began)
        if self._saved < 0:
            raise _too_hard(f"it takes over {SECONDS_PER_TOKEN * 1000:.0f} ms a token")

    def _take(self, matcher: LLMatcher, token: int, place: int) -> None:
        grammars = self._grammars
        if place < self._first:
            return
        if self._drops_space and place == self._first and not allows(grammars.spaced, token):
            matcher.consume_token(grammars.space or 0)
        is_end = token == grammars.filler or token in self._request.stop_ids
        if not (is_end and matcher.is_accepting() and not matcher.validate_tokens([token])):
            matcher.consume_token(token)
        _check(matcher)

    def _mask(self, matcher: LLMatcher, place: int) -> Mask:
        grammars, request = self._grammars, self._request
        if grammars.forced_first is not None and not place:
            return grammars.mask([grammars.forced_first])
        mask = _next_tokens(matcher)
        if self._drops_space and place == self._first:
            # The grammar was given a space to begin with. A token either brings that space, or comes after it.
            matcher = matcher.deep_copy()
            matcher.consume_token(grammars.space or 0)
            mask |= _next_tokens(matcher) & ~grammars.spaced

        # A stop id comes only where the text is whole, or as the grammar's own last token.
        is_whole = allows(mask, grammars.size)
        stops = [token for token in request.stop_ids if is_whole or self._completes(matcher, mask, token)]
        for token in (grammars.size, *request.stop_ids):
            mask[token >> 3] &= 0xFF ^ 1 << (token & 7)
        goes_on = mask.any()
        if not goes_on and not stops:
            if not is_whole or grammars.filler is None:
                raise GrammarError("The grammar needs a token that the model lacks, or that is among the stop ids.")
            stops = [grammars.filler]
        if place >= request.min_tokens or not goes_on:  # a grammar that has ended overrules `min_tokens`
            for token in stops:
                mask[token >> 3] |= 1 << (token & 7)
        return mask

    def _completes(self, matcher: LLMatcher, mask: Mask, stop: int) -> bool:
        if not allows(mask, stop) or stop not in self._grammars.special:  # a stop id's text is cut from the answer
            return False
        after = matcher.deep_copy()
        return after.consume_token(stop) and after.is_accepting()


def _next_tokens(matcher: LLMatcher) -> Mask:
    mask = np.frombuffer(matcher.compute_bitmask(), np.uint8).copy()
    _check(matcher)  # one that has failed allows the end, as if the text were whole
    return mask


def _check(matcher: LLMatcher) -> None:
    if matcher.is_error():
        raise _too_hard(matcher.get_error().strip().partition("\n")[0][:300])


def _too_hard(reason: str) -> GrammarError:
    return GrammarError(f"The schema or grammar could not be followed ({reason}). Simplify it.")
