"""Guesses an answer's next tokens by finding its last few earlier in the sequence.

A step checks the guesses by sampling each position as usual, and keeps them while they are what was sampled. Since
a sample depends only on the logits, the seed and the position, the answer is the one that it would have been anyway.
"""

from array import array

from workers.engine.sequence import Sequence

# Tokens matched, and how many to guess on the strength of that. A longer match is likelier to go on.
GUESSES = ((12, 15), (6, 3), (3, 1))
WIDTH = array("I").itemsize


def guess(sequence: Sequence, most: int) -> list[int]:
    tokens, packed = sequence.tokens, sequence.packed
    most = min(most, sequence.request.max_tokens - sequence.generated - 1)
    if most < 1:
        return []
    packed += array("I", tokens[len(packed) // WIDTH :]).tobytes()  # bytes can be searched at memory speed
    for matched, count in GUESSES:
        ending = packed[-matched * WIDTH :]
        at = packed.rfind(ending, 0, len(packed) - WIDTH)
        while at > 0 and at % WIDTH:
            at = packed.rfind(ending, 0, at + len(ending) - 1)
        if at >= 0:
            after = at // WIDTH + matched
            return tokens[after : after + min(count, most)]
    return []


def count_right(guesses: list[int], sampled: list[int], stop_ids: list[int]) -> int:
    """How many guesses stand. The token sampled after the last of them is good too."""
    pairs = enumerate(zip(guesses, sampled[:-1], strict=False))
    return next(
        (at for at, (guessed, token) in pairs if guessed != token or token in stop_ids),
        min(len(guesses), max(0, len(sampled) - 1)),
    )
