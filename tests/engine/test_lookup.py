from hypothesis import given
from hypothesis import strategies as st

from workers.engine.lookup import GUESSES, guess
from workers.engine.sequence import Sequence
from workers.protocol.messages import GenerateRequest


def plain_guess(tokens, most):
    for matched, count in GUESSES:
        for end in range(len(tokens) - 1, matched - 1, -1):
            if tokens[end - matched : end] == tokens[-matched:]:
                return tokens[end : end + min(count, most)]
    return []


# These ids' bytes also match at offsets that are no token's start.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=60), st.integers(0, 20), st.integers(1, 40))
def test_a_guess_is_what_followed_the_latest_longest_match(tokens, most, max_tokens):
    sequence = Sequence(GenerateRequest(prompt=tokens[:1], max_tokens=len(tokens) + max_tokens))
    for token in tokens[1:]:
        sequence.tokens.append(token)
        room = sequence.request.max_tokens - sequence.generated - 1
        assert guess(sequence, most) == plain_guess(sequence.tokens, min(most, room))
