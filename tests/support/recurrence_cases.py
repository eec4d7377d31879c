"""Recurrent kernels on a few mixed steps, beside transformers' own functions on each whole sequence."""

from types import SimpleNamespace

import torch
from transformers.models.mamba2.modeling_mamba2 import mamba2_chunk_scan
from transformers.models.qwen3_5.modeling_qwen3_5 import causal_conv1d_fn, torch_recurrent_gated_delta_rule

from workers.engine.step import Span
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import Scan

SLOTS = 7


def steps(length):
    """Sequence 0 leaves a snapshot at 2 tokens, which sequence 2 goes on from. Its last draft is refused."""
    return [
        [(0, 0, length, None, [(2, 4), (length, 1)]), (1, 0, 1, None, [])],
        [(1, 1, 2, None, []), (0, length, length + 3, None, [(length + 1, 1), (length + 2, 5), (length + 3, 6)])],
        [(2, 2, 5, 4, []), (0, length + 2, length + 3, 5, []), (1, 2, 3, None, [])],
        [(0, length + 3, length + 4, None, []), (2, 5, 6, None, [])],
    ]


def _inputs(length, *shapes):
    """Each [3, tokens, ...]. They are cut from wider rows, as a model's are."""
    random = torch.Generator().manual_seed(0)
    made = [torch.randn(3, length + 4, 2, *shape, generator=random)[:, :, 0] for shape in shapes]
    for each in made:
        each[2, :2] = each[0, :2]
    return made


def _run(compute, inputs, expected, state, length, device):
    """What the kernel gave and what it should have, for every step's rows."""
    states = torch.full((SLOTS, *state), torch.nan).index_fill_(0, torch.tensor([0]), 0).to(device)
    actual, wanted = [], []
    for step in steps(length):
        spans = [Span(start, stop, [1] * 9, slot, 0, source, saves) for slot, start, stop, source, saves in step]
        *flat, right = (torch.cat([x[at, start:stop] for at, start, stop, *_ in step]) for x in (*inputs, expected))
        apart = [torch.stack([each, each], 1).to(device)[:, 0] for each in flat]
        actual.append(compute(*apart, states, BatchLayout.build(spans, 16, device, has_states=True)).cpu())
        wanted.append(right)
    assert not states[0].cpu().any()
    return SimpleNamespace(actual=torch.cat(actual), expected=torch.cat(wanted))


def convolve(kernel, channels, width, silu, length=5, device=torch.device("cpu")):  # noqa: B008
    (x,) = _inputs(length, (channels,))
    weight, bias = x[1, :width].T.cos(), x[1, -1].sin() if silu else None
    expected = causal_conv1d_fn(x.mT, weight, bias, "silu" if silu else None).mT

    def compute(x, states, layout):
        return kernel.convolve(x, weight.to(device), None if bias is None else bias.to(device), silu, states, layout)

    return _run(compute, [x], expected, (1, width - 1, channels), length, device)


def scan(kernel, keys, values, delta, length=5, device=torch.device("cpu")):  # noqa: B008
    groups, heads = 2, 4
    query, key, value, log_decay, rate = _inputs(length, *[(groups, keys)] * 2, (heads, values), (heads,), (heads,))
    rate = rate.sigmoid()
    if delta:
        log_decay = -0.2 * log_decay.abs()
        expected, _ = torch_recurrent_gated_delta_rule(query, key, value, log_decay, rate, use_qk_l2norm_in_kernel=True)
    else:
        speeds = -torch.tensor([0.01, 0.1, 1, 10])
        log_decay, expected = speeds * rate, mamba2_chunk_scan(value, rate, speeds, key, query, chunk_size=8)

    def compute(*given):
        return kernel.scan(Scan(*given[:5], delta), *given[5:])

    return _run(compute, [query, key, value, log_decay, rate], expected, (heads, keys, values), length, device)


def check(result):
    torch.testing.assert_close(result.actual, result.expected, rtol=1e-4, atol=1e-5 * result.expected.abs().max())
