from hypothesis import given
from hypothesis import strategies as st

from workers.engine.ngram import MATCHES, draft
from workers.engine.sequence import Sequence
from workers.protocol.messages import GenerateRequest


def plain_draft(tokens, most):
    for matched, count in MATCHES:
        for end in range(len(tokens) - 1, matched - 1, -1):
            if tokens[end - matched : end] == tokens[-matched:]:
                return tokens[end : end + min(count, most)]
    return []


# These ids' bytes also match at offsets that are no token's start.
@given(st.lists(st.sampled_from([0, 1, 256, 65536]), min_size=1, max_size=60), st.integers(0, 20), st.integers(1, 40))
def test_a_draft_is_what_followed_the_latest_longest_match(tokens, most, max_tokens):
    sequence = Sequence(GenerateRequest(prompt=tokens[:1], max_tokens=len(tokens) + max_tokens))
    for token in tokens[1:]:
        sequence.tokens.append(token)
        room = sequence.request.max_tokens - sequence.generated - 1
        assert draft(sequence, most) == plain_draft(sequence.tokens, min(most, room))


def test_a_match_beyond_its_reach_is_not_looked_for():
    sequence = Sequence(GenerateRequest(prompt=[1, 2, 3, 4, *range(10, 30), 1, 2, 3], max_tokens=9))
    assert (draft(sequence, 5, reach=27), draft(sequence, 5, reach=26)) == ([4], [])
