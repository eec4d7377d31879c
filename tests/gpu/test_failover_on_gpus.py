"""Two workers on one card, one of which is killed in the middle of an answer."""

import psutil
import pytest

from benchmarks.random_models import vocabulary
from tests.gpu import wide_models as wide
from tests.gpu.machine import DEVICE, assert_tuned, sized
from tests.support.servers import Server

pytestmark = pytest.mark.gpu

TOKENS = sized(4000, 400)  # seconds' worth, so that the answer is still going when the signal lands


def test_an_answer_goes_on_at_the_other_worker_and_the_killed_one_comes_back(tmp_path):
    folder, prompt = wide.save_wide(tmp_path, "qwen3-1.7b"), wide.wide_prompt(50, seed=0)
    with Server(*wide.serve_arguments(folder, f"{DEVICE},{DEVICE}")) as server:
        server.wait_for_workers()
        options = {"max_tokens": TOKENS, "logprobs": wide.TOP, "seed": 0, "ignore_eos": True}
        stream = server.stream("/v1/completions", prompt=prompt, **options)
        chunks = [next(stream)]
        (victim,) = [worker for worker in server.workers if worker["running"]]
        psutil.Process(victim["pid"]).kill()
        chunks += stream
        assert server.metric("failovers_total") == 1

        server.wait_for_workers()
        assert [worker["restarts"] for worker in server.workers if worker["id"] == victim["id"]] == [1]
        for worker in server.workers:
            assert_tuned(worker)
            assert worker["device_map"] == {"": DEVICE}
    answer = wide.read_stream(prompt, chunks, vocabulary(wide.VOCAB_SIZE))
    assert len(answer.ids) == TOKENS
    wide.assert_logprobs_match(folder, [answer])  # a token lost or repeated at the handover would spoil those after it
