"""The encoder's step loop, with a runner that echoes its inputs."""

import base64

from hypothesis import given
from hypothesis import strategies as st

from workers.engine.encoder import Batcher, EncoderEngine
from workers.protocol.messages import InferRequest, Input


class Echo:
    def __init__(self, max_batch=8, step_tokens=64, max_padding=8):
        self.engine = EncoderEngine(Batcher(max_batch, step_tokens, max_padding), self)
        self.batches = []
        self.seen = []

    def run(self, batch):
        self.batches.append([item.length for item in batch])
        self.seen.append((self.engine.stats.running, self.engine.stats.waiting, self.engine.step_seconds > 0))
        return [bytes(item.input.ids) for item in batch]

    def submit(self, lengths, token=1):
        return self.engine.submit(InferRequest(inputs=[Input(ids=[token] * length) for length in lengths]))


@given(
    st.lists(st.lists(st.integers(1, 80), min_size=1, max_size=20), min_size=1, max_size=6),
    st.integers(1, 8),
    st.integers(1, 200),
    st.integers(0, 30),
)
def test_each_input_runs_once_within_the_budgets(requests, max_batch, step_tokens, max_padding):
    echo = Echo(max_batch, step_tokens, max_padding)
    replies = []
    for token, lengths in enumerate(requests):
        replies.append(echo.submit(lengths, token))
        echo.engine.step()
    while echo.engine.step():
        pass
    for token, (lengths, reply) in enumerate(zip(requests, replies, strict=True)):
        assert [base64.b64decode(each) for each in reply.result(0).outputs] == [bytes([token] * n) for n in lengths]
    for batch in echo.batches:
        padded = max(batch) * len(batch)
        assert len(batch) <= max_batch and padded - sum(batch) <= max_padding
        assert padded <= step_tokens or len(batch) == 1
    assert echo.engine.stats.prompt_tokens == sum(map(sum, requests))


def test_requests_share_a_step():
    echo = Echo()
    replies = [echo.submit([length]) for length in (7, 5, 7, 6)]
    echo.engine.step()
    assert all(reply.done() for reply in replies)


def test_a_large_request_does_not_block_a_small_one():
    echo = Echo()
    large = echo.submit([8] * 2000)
    echo.engine.step()
    small = echo.submit([30])
    echo.engine.step()
    echo.engine.step()
    assert small.done() and not large.done()


def test_work_is_dropped_when_its_client_leaves():
    echo = Echo()
    reply = echo.submit([8] * 2000)
    echo.engine.step()
    assert echo.seen == [(8, 1992, True)]
    reply.cancel()
    assert not echo.engine.step()
    assert (echo.engine.stats.steps, echo.engine.stats.waiting, echo.engine.step_seconds) == (1, 0, 0)
