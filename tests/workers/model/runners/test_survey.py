"""One of each kind that `python -m benchmarks.survey` has found, besides those in `test_architectures`."""

import re

import pytest

from benchmarks import survey

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "verdict", "words"),
    [
        ("gemma3n_text", "paged", "forward pass$"),  # lists of projections follow its layers
        ("longcat_flash", "paged", "forward pass$"),  # each of its layers attends twice
        ("emu3", "paged", "forward pass$"),  # only its multimodal class can read its checkpoint
        ("llama4", "per-sequence", "chunked_attention"),  # transformers lists its generating class as the headless one
        ("xlnet", "matched without a cache", "no usable cache"),
        ("gemma4_unified_assistant", "refused", "fails on a prompt of plain text.*shared_kv_states"),
    ],
)
def test_each_is_matched_or_refused(tmp_path, model_type, verdict, words):
    found, details = survey.judge(model_type, str(tmp_path))
    assert found == verdict and re.search(words, details), details


def test_a_wrong_answer_is_found(tmp_path, monkeypatch):
    right = survey.run
    monkeypatch.setattr(survey, "run", lambda *arguments: right(*arguments)[::-1])
    assert survey.judge("llama", str(tmp_path))[0] == "differs"
