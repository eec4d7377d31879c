"""One worker split by tensor over two cards: NCCL inside CUDA graphs, and a rank that is killed."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from benchmarks.random_models import vocabulary
from tests.gpu import wide_models as wide
from tests.gpu.machine import assert_tuned, sized
from tests.support.servers import Server, eventually

pytestmark = [pytest.mark.gpu, pytest.mark.two_gpus]

DEVICES = sized("cuda:0+cuda:1", "cpu+cpu")
LENGTHS = sized((3, 50, 700, 3000), (3, 300))  # on a GPU, steps with a graph and without


def test_two_ranks_answer_within_rounding_and_end_together(tmp_path):
    folder = wide.save_wide(tmp_path, "qwen3-1.7b")

    def answer(length):
        prompt = wide.wide_prompt(length, seed=length)
        options = {"max_tokens": sized(64, 16), "logprobs": wide.TOP, "seed": 0, "ignore_eos": True}
        return wide.read_stream(prompt, server.stream("/v1/completions", prompt=prompt, **options), words)

    words = vocabulary(wide.VOCAB_SIZE)
    with Server(*wide.serve_arguments(folder, DEVICES), "--split=tensor") as server, ThreadPoolExecutor() as clients:
        answers = list(clients.map(answer, LENGTHS))
        (worker,) = server.workers
        assert_tuned(worker)
        assert [share["device"] for share in worker["placement"]] == DEVICES.split("+")
        eventually(lambda: all(use["used_bytes"] for use in server.workers[0]["device_use"]))

        psutil.Process(worker["placement"][1]["pid"]).kill()
        eventually(lambda: not psutil.pid_exists(worker["pid"]))
    wide.assert_logprobs_match(folder, answers)
