"""256 clients of the official SDK, whose sampling is left to the model's generation_config.json, as Qwen3's is."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.random_models import vocabulary
from tests.gpu import wide_models as wide
from tests.gpu.machine import assert_tuned, sized
from tests.support.servers import Server

pytestmark = pytest.mark.gpu

CLIENTS = 256
TOKENS = sized(48, 6)


def test_every_client_gets_its_own_answer_sampled_as_the_model_asks(tmp_path):
    words, together = vocabulary(wide.VOCAB_SIZE), threading.Barrier(CLIENTS)

    def ask(seed):
        prompt = wide.wide_prompt(1 + seed % sized(100, 10), seed)
        options = {"max_tokens": TOKENS, "logprobs": wide.TOP, "seed": seed, "extra_body": {"ignore_eos": True}}
        together.wait(60)
        stream = server.client.completions.create(model="wide", prompt=prompt, stream=True, **options)
        return wide.read_stream(prompt, (chunk.to_dict() for chunk in stream), words)

    with Server(*wide.serve_arguments(wide.save_wide(tmp_path))) as server, ThreadPoolExecutor(CLIENTS) as pool:
        assert_tuned(*server.workers)
        answers = list(pool.map(ask, range(CLIENTS)))
        assert server.metric("worker_restarts_total") == server.metric("out_of_memory_steps_total") == 0
    assert {len(answer.ids) for answer in answers} == {TOKENS}
    wide.assert_sampled_as_qwen3(answers)
    wide.assert_logprobs_match(tmp_path, answers[:: sized(1, 8)])
