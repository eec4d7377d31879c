"""A prompt of 32,000 tokens at Qwen3-8B's widths, against transformers."""

from dataclasses import replace

import pytest

from tests.gpu import wide_models as wide
from tests.gpu.machine import sized

pytestmark = pytest.mark.gpu

LENGTH = sized(32_000, 3_000)


def test_a_long_prompt_is_read_whole_and_then_found_in_the_cache(tmp_path, record_property):
    engine = wide.start_wide(wide.save_wide(tmp_path))
    prompt = wide.wide_prompt(LENGTH, seed=0)
    (alone,) = wide.generate(engine, [prompt], 32)
    answers = [alone, *wide.generate(engine, [prompt + wide.wide_prompt(5, seed=1), wide.wide_prompt(9, seed=2)], 32)]
    assert engine.stats.prefix_hits > 0.99 * LENGTH
    wide.assert_greedy(answers)
    record_property(f"logprob error after {LENGTH:,} tokens", wide.assert_logprobs_match(tmp_path, answers))

    # The comparison means something only if this model's answer depends on tokens that far back.
    other_start = wide.wide_prompt(LENGTH // 2, seed=3) + prompt[LENGTH // 2 :]
    with pytest.raises(AssertionError, match="off by"):
        wide.assert_logprobs_match(tmp_path, [replace(alone, prompt=other_start)])
