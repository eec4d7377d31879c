"""bfloat16 at Qwen3-8B's widths and vocabulary, against transformers."""

import pytest

from benchmarks.random_models import QWEN3_SAMPLING
from tests.gpu import wide_models as wide
from tests.gpu.machine import sized

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return wide.save_wide(tmp_path_factory.mktemp("wide"))


@pytest.fixture(scope="module")
def engine(folder):
    return wide.start_wide(folder)


def test_greedy_answers_alone_and_together(folder, engine, record_property):
    prompts = [wide.wide_prompt(length, seed=length) for length in (40, 1, 17, 300, sized(2500, 600))]
    answers = wide.generate(engine, prompts[:1], 32) + wide.generate(engine, prompts[1:], 32)
    wide.assert_greedy(answers)
    record_property("logprob error", wide.assert_logprobs_match(folder, answers))


def test_a_full_batch_with_qwen3s_sampling(folder, engine):
    prompts = [wide.wide_prompt(1 + seed % sized(60, 3), seed) for seed in range(256)]
    answers = wide.generate(engine, prompts, sized(32, 6), **QWEN3_SAMPLING)
    wide.assert_sampled_as_qwen3(answers)
    wide.assert_logprobs_match(folder, answers[:: sized(1, 8)])
