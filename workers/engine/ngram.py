"""Drafts an answer's next tokens by finding its last few earlier in the sequence.

A step checks the drafts by sampling each position as usual, and keeps them while they are what was sampled. Since
a sample depends only on the logits, the seed and the position, the answer is the one that it would have been anyway.
"""

from array import array
from collections import abc

from workers.engine.sequence import Sequence

# Tokens matched, and how many to draft on the strength of that. A longer match is likelier to go on.
MATCHES = ((12, 15), (6, 3), (3, 1))
WIDTH = array("I").itemsize
SEARCHED = 1 << 17  # the tokens that one step searches, shared among its sequences


def draft(sequence: Sequence, most: int, reach: int = SEARCHED) -> list[int]:
    """Up to `most` tokens, going by the sequence's last `reach`."""
    tokens, packed = sequence.tokens, sequence.packed
    most = min(most, sequence.request.max_tokens - sequence.generated - 1)
    if most < 1:
        return []
    packed += array("I", tokens[len(packed) // WIDTH :]).tobytes()  # bytes can be searched at memory speed
    first, stop = max(0, len(tokens) - reach) * WIDTH, len(packed) - WIDTH
    drafts: list[int] = []
    for matched, count in reversed(MATCHES):  # a longer match ends no later than a shorter, so this is one pass
        ending = packed[-matched * WIDTH :]
        at = packed.rfind(ending, first, stop)
        while at > 0 and at % WIDTH:
            at = packed.rfind(ending, first, at + len(ending) - 1)
        if at < 0:
            break
        stop = at + len(ending)
        drafts = tokens[stop // WIDTH : stop // WIDTH + min(count, most)]
    return drafts


def count_right(drafts: abc.Sequence[int], sampled: abc.Sequence[int], stop_ids: list[int]) -> int:
    """How many drafts stand. The token sampled after the last of them is good too."""
    pairs = enumerate(zip(drafts, sampled[:-1], strict=False))
    return next(
        (at for at, (drafted, token) in pairs if drafted != token or token in stop_ids),
        min(len(drafts), max(0, len(sampled) - 1)),
    )
