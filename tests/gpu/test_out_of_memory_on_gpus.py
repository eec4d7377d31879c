"""Steps whose allocations really fail. A cap on this process brings that about, so others on the card are safe."""

import contextlib

import psutil
import pytest
import torch

from tests.gpu import wide_models as wide
from tests.gpu.machine import REHEARSAL, sized
from workers.common.errors import StartupError

pytestmark = pytest.mark.gpu

STEP_TOKENS = 8192  # each of such a step's MLP activations takes 192 MiB
HEADROOM = 128 * 2**20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wide.save_wide(tmp_path_factory.mktemp("wide"), intermediate_size=12288)


@contextlib.contextmanager
def little_memory():
    wide.release()
    with contextlib.ExitStack() as undo:
        if REHEARSAL:
            process = psutil.Process()
            usual = process.rlimit(psutil.RLIMIT_DATA)
            undo.callback(process.rlimit, psutil.RLIMIT_DATA, usual)
            process.rlimit(psutil.RLIMIT_DATA, (process.memory_info().data + HEADROOM, usual[1]))
        else:
            undo.callback(torch.cuda.set_per_process_memory_fraction, 1.0)
            total = torch.cuda.mem_get_info()[1]
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + HEADROOM) / total)
        yield


def test_a_cache_that_cannot_fit_is_refused_at_start_up(folder):
    with pytest.raises(StartupError, match="Not enough memory"):
        wide.start_wide(folder, kv_memory="4096GiB")


def test_answers_are_whole_and_right_though_steps_run_out_of_memory(folder, record_property):
    wide.release()
    engine = wide.start_wide(folder, step_tokens=STEP_TOKENS, eager=REHEARSAL)  # the CPU's kernels take next to none
    prompts = [wide.wide_prompt(300, seed) for seed in range(32)]
    with little_memory():
        answers = wide.generate(engine, prompts, sized(24, 4))
    failed_steps = engine.stats.out_of_memory
    assert failed_steps > 0 and engine.stats.kv_usage == 0
    record_property("steps that ran out of memory", failed_steps)

    answers += wide.generate(engine, [wide.wide_prompt(300, seed=99)], 24)
    assert engine.stats.out_of_memory == failed_steps
    wide.assert_greedy(answers)
    wide.assert_logprobs_match(folder, answers[:: sized(1, 4)])
