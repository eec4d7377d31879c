"""A prompt far past the context is refused without being tokenised whole, which would take gigabytes."""

import pytest

from tests.support.tokenizers import sentencepiece_tokenizer
from workers.protocol.encoding import PIECE, EncodeError, encode
from workers.protocol.messages import EncodeRequest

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
    real = tokenizer._encode_plus
    monkeypatch.setattr(tokenizer, "_encode_plus", lambda text, **rest: read.append(len(text)) or real(text, **rest))
    with pytest.raises(EncodeError, match=r"maximum context length is 30000 .* about 1[56]\d{5} tokens"):
        encode(tokenizer, EncodeRequest(max_context=30_000, **fields))
    assert max(read) == PIECE and len(read) < 5


def test_a_long_prompt_that_just_fits_and_one_that_the_template_shortens():
    tokenizer = sentencepiece_tokenizer()
    expected = tokenizer.encode(HUGE[:100_000], add_special_tokens=False)
    assert encode(tokenizer, EncodeRequest(text=HUGE[:100_000], max_context=len(expected))) == expected
    dropped = [{"role": "assistant", "content": "a", "reasoning_content": HUGE}]
    assert len(encode(tokenizer, EncodeRequest(messages=dropped, max_context=100))) < 100
