"""The plain back end, against attention written the obvious way."""

import pytest
import torch
from torch import Tensor

from tests.support.attention_cases import CASES, TOLERANCE, Case, Step, rounded
from workers.engine.step import Span
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain import attention as plain


def dense(step: Step) -> Tensor:
    """One softmax for each query, in float64, with no pages and no masks."""
    scale, window, softcap, sinks, rank = step.options
    group = step.case.heads // step.case.kv_heads
    queries, rows = iter(step.query.double()), []
    for span, keys, values in zip(step.spans, step.keys, step.values, strict=True):
        start, stop = span.start, span.stop
        if step.case.int8:
            values = rounded(values)
            keys = torch.cat([values, rounded(keys[..., rank:])], -1) if rank else rounded(keys)
        keys, values = (tensor.double().repeat_interleave(group, 1) for tensor in (keys, values))
        for position in range(start, stop):
            visible = slice(max(0, position - window + 1) if window else 0, position + 1)
            scores = (keys[visible] * next(queries)).sum(-1) * scale  # [keys, heads]
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            weights = scores.softmax(0) if sinks is None else torch.cat([scores, sinks[None]]).softmax(0)[:-1]
            rows.append((weights[..., None] * values[visible]).sum(0))
    return torch.stack(rows)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize("name", CASES)
def test_matches_a_dense_softmax(name: str, dtype: torch.dtype) -> None:
    step = Step(CASES[name], dtype)
    step.assert_close(step.run(plain.attend), dense(step))


@pytest.mark.parametrize("name", ["mixed", "many sequences", "everything"])
def test_a_step_too_big_for_memory_is_done_in_pieces(name: str, monkeypatch: pytest.MonkeyPatch) -> None:
    step = Step(CASES[name], torch.float32)
    whole = len(plain._plan(step.layout(), step.options.window))
    monkeypatch.setattr(plain, "MAX_GATHERED", 256)
    monkeypatch.setattr(plain, "MAX_SCORES", 256)
    assert len(plain._plan(step.layout(), step.options.window)) > whole
    step.assert_close(step.run(plain.attend), dense(step))


def test_layers_with_different_windows_share_a_layout() -> None:
    layout = Step(Case(), torch.float32).layout()
    for window in (None, 20, 7, None):
        step = Step(Case(window=window), torch.float32)
        step.assert_close(step.run(plain.attend, layout), dense(step))


def test_a_layout_places_each_token() -> None:
    layout = BatchLayout.build([Span(3, 6, [7, 2]), Span(0, 1, [5])], 4, torch.device("cpu"))
    assert layout.positions.tolist() == [3, 4, 5, 0]
    assert layout.slots.tolist() == [31, 8, 9, 20]
    assert layout.query_starts.tolist() == [0, 3, 4]
    assert layout.lengths.tolist() == [6, 1]
    assert layout.page_table.tolist() == [[7, 2], [5, 0]]
