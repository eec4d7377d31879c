from collections.abc import Iterator

import pytest
import torch
from torch import Tensor
from torch.testing import assert_close

from workers.engine.step import Span
from workers.model.backends.cpu import attention
from workers.model.backends.cpu.build import library
from workers.model.backends.layout import Attend, AttentionOptions, BatchLayout
from workers.model.backends.plain import attention as plain
from workers.model.cache import LayerCache

CPU = torch.device("cpu")
LENGTH = 208
SHARED = 96  # positions of the first sequence that the second and third reuse
# Each step gives (sequence, start, stop): prompts in chunks, then decoding, and both at once.
STEPS = [
    [(0, 0, 70), (3, 0, 1)],
    [(0, 70, 131), (3, 1, 4)],
    [(0, 131, 132), (1, SHARED, 150), (2, SHARED, 97), (3, 4, 5)],
    [(0, 132, 133), (1, 150, 151), (2, 97, 98), (3, 5, 66)],
    [(1, 151, 193), (0, 133, 135), (2, 98, 99)],
]


def run(
    attend: Attend,
    shape: tuple[int, int, int],
    options: AttentionOptions,
    stored: torch.dtype,
    rounded: torch.dtype,
    page: int = 16,
) -> Iterator[Tensor]:
    """Plays the steps on a cache full of NaN. Pages behind the window are swapped for a page that stays NaN."""
    heads, kv_heads, size = shape
    generator = torch.Generator().manual_seed(1)
    each = -(-LENGTH // page)
    pages = (torch.randperm(4 * each, generator=generator) + 1).view(4, each)
    pages[1:3, : SHARED // page] = pages[0, : SHARED // page]
    width = LayerCache("kv", kv_heads, size, stored, rank=options.rank).width
    spoilt, given = (-1, torch.float32) if stored == torch.int8 else (torch.nan, stored)  # -1 makes scales of NaN
    cache = torch.full((1 if options.rank else 2, kv_heads, 4 * each + 1, page, width), spoilt, dtype=stored)
    for step in STEPS:
        spans = []
        for sequence, start, stop in step:
            stale = max(start - (options.window or LENGTH) + 1, 0) // page
            spans.append(Span(start, stop, [0] * stale + pages[sequence, stale : -(-stop // page)].tolist()))
        layout = BatchLayout.build(spans, page, CPU)
        fused = torch.randn(len(layout.positions), heads + 2 * kv_heads, size, generator=generator)
        query, key, value = fused.to(rounded).to(given).split([heads, kv_heads, kv_heads], dim=1)
        yield attend(query, key, None if options.rank else value, cache, layout, options)


def compare(
    shape: tuple[int, int, int], options: AttentionOptions, dtype: torch.dtype = torch.float32, page: int = 16
) -> None:
    expected = torch.cat(list(run(plain.attend, shape, options, torch.float32, dtype, page)))
    actual = torch.cat(list(run(attention.attend, shape, options, dtype, dtype, page)))
    if dtype == torch.bfloat16 and not options.rank and library().baton_rounds_attention():
        # Each weight is off by up to 2 ** -8 of itself, and the values that they average are about 1 apart.
        assert_close(actual.float(), expected, atol=2**-8, rtol=2**-8)
    else:
        assert_close(actual, expected.to(dtype))


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(9, 3, 64), (2, 2, 16), (7, 1, 80)])
def test_matches_plain_attention(shape: tuple[int, int, int], dtype: torch.dtype) -> None:
    compare(shape, AttentionOptions(shape[2] ** -0.5), dtype)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize(
    "options",
    [
        AttentionOptions(0.3, window=1),
        AttentionOptions(0.3, window=21),
        AttentionOptions(0.3, window=90),
        AttentionOptions(0.3, softcap=2.0),
        AttentionOptions(0.3, softcap=50.0),
        AttentionOptions(0.3, sinks=torch.tensor([-200.0, 0.0, 3.0, 200.0])),
        AttentionOptions(0.3, 40, 5.0, torch.tensor([1.0, 2.0, 3.0, 4.0], dtype=torch.bfloat16)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_windows_soft_caps_and_sinks(options: AttentionOptions, dtype: torch.dtype) -> None:
    compare((4, 2, 32), options, dtype)


@pytest.mark.usefixtures("every_dot_product")
@pytest.mark.parametrize(
    ("shape", "options", "page"),
    [
        ((9, 3, 64), AttentionOptions(0.1), 16),
        ((4, 2, 80), AttentionOptions(0.3, 21, 5.0, torch.tensor([1.0, 2.0, 3.0, 4.0])), 32),
        ((7, 1, 96), AttentionOptions(0.2, 90, rank=80), 16),
        ((2, 1, 16), AttentionOptions(0.2, rank=16), 16),
    ],
)
def test_8_bits(shape: tuple[int, int, int], options: AttentionOptions, page: int) -> None:
    results = (run(each.attend, shape, options, torch.int8, torch.float32, page) for each in (attention, plain))
    assert_close(*(torch.cat(list(each)) for each in results))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
@pytest.mark.parametrize("window", [None, 75])
def test_a_row_has_the_same_bits_alone_as_in_a_prompt(dtype: torch.dtype, window: int | None) -> None:
    inputs = 3 * torch.randn(3, 150, 2, 32)  # steep enough for the sums to be scaled down on the way
    cache = torch.zeros(LayerCache("kv", 2, 32, dtype).pool_shape(9), dtype=dtype)

    def read(start: int, stop: int) -> Tensor:
        layout = BatchLayout.build([Span(start, stop, range(10))], 16, CPU)
        return attention.attend(*inputs[:, start:stop], cache, layout, AttentionOptions(0.2, window))

    assert torch.equal(torch.cat([read(at, at + 1) for at in range(150)]), read(0, 150))


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("size", "rank", "window"), [(96, 80, None), (32, 16, 21), (16, 16, None)])
def test_latents(size: int, rank: int, window: int | None, dtype: torch.dtype) -> None:
    compare((7, 1, size), AttentionOptions(0.2, window, rank=rank), dtype)


def test_larger_pages_and_more_heads_than_a_task_holds() -> None:
    compare((50, 1, 16), AttentionOptions(0.25, window=70), page=32)


@pytest.mark.parametrize(("kv_heads", "rank"), [(2, None), (1, 16)])
def test_the_number_of_threads_changes_no_bit(kv_heads: int, rank: int | None) -> None:
    def result() -> Tensor:
        options = AttentionOptions(0.25, rank=rank)
        return torch.cat(list(run(attention.attend, (6, kv_heads, 32), options, torch.float32, torch.float32)))

    alone = result()
    torch.set_num_threads(7)  # more than the last step has tokens
    assert torch.equal(result(), alone)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_cache_rounds_as_torch_does(dtype: torch.dtype) -> None:
    edges = torch.tensor([0, 65504, 65519, 65520, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 2**-25, torch.inf, torch.nan])
    value = torch.cat([edges, torch.randn(502) * torch.logspace(-9, 5, 502)]).view(1, 1, -1)
    cache, zeros = torch.zeros(2, 1, 1, 16, 512, dtype=dtype), torch.zeros_like(value)
    seen = attention.attend(
        zeros, zeros, value, cache, BatchLayout.build([Span(0, 1, [0])], 16, CPU), AttentionOptions(1)
    )
    assert_close(seen, value.to(dtype).float(), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_a_broken_sequence_spoils_only_itself(dtype: torch.dtype) -> None:
    x = torch.randn(6, 1, 16)
    key = x.clone()
    key[0] = torch.nan
    layout = BatchLayout.build([Span(0, 3, [0]), Span(0, 3, [1])], 16, CPU)
    cache = torch.zeros(LayerCache("kv", 1, 16, dtype).pool_shape(1), dtype=dtype)
    seen = attention.attend(x, key, x, cache, layout, AttentionOptions(1))
    assert seen[:3].isnan().all()
    assert seen[3:].isfinite().all()


@pytest.mark.parametrize(
    ("span", "cache_shape", "complaint"),
    [
        (Span(0, 2, [4]), (2, 2, 4, 16, 16), "pages do not fit"),
        (Span(0, 2, [-1]), (2, 2, 4, 16, 16), "negative"),
        (Span(0, 2, [0]), (2, 2, 4, 32, 16), "pages do not fit"),
        (Span(0, 2, [0]), (2, 2, 4, 16, 8), "cannot use"),
        (Span(0, 2, [0]), (2, 1, 4, 16, 16), "do not fit"),
        (Span(0, 3, [0]), (2, 2, 4, 16, 16), "do not fit"),
    ],
)
def test_bad_arguments_never_reach_the_kernel(span: Span, cache_shape: tuple[int, ...], complaint: str) -> None:
    x = torch.randn(2, 2, 16)
    with pytest.raises(ValueError, match=complaint):
        attention.attend(x, x, x, torch.zeros(cache_shape), BatchLayout.build([span], 16, CPU), AttentionOptions(1))
