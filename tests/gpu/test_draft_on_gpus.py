"""A draft model in CUDA graphs of its own, at Qwen3-1.7B's widths."""

import pytest

from tests.gpu import wide_models as wide
from tests.gpu.machine import REHEARSAL
from tests.support.drafts import guess_freely

pytestmark = pytest.mark.gpu


def test_a_model_that_is_its_own_draft_is_mostly_right(tmp_path, record_property):
    folder, answers = wide.save_wide(tmp_path, "qwen3-1.7b"), []
    engine = guess_freely(wide.start_wide(folder, draft=str(folder)))
    assert REHEARSAL or engine.scheduler.speculator.drafter.model.paged.forward.replays
    for rows in (1, 3):
        answers += wide.generate(engine, [wide.wide_prompt(90 + row, seed=10 * rows + row) for row in range(rows)], 32)
    wide.assert_greedy(answers)
    guessed, right = engine.stats.model_guessed_tokens, engine.stats.model_accepted_tokens
    # Not all, since its steps have other shapes, and rounding decides near ties.
    assert right > guessed / 2 > 20, f"{right} of {guessed} guesses stood"
    record_property("logprob error", wide.assert_logprobs_match(tmp_path, answers))
