"""Steps that every attention back end must get right, with NaN wherever it must not look."""

from dataclasses import dataclass

import torch
from torch import Tensor

from workers.engine.step import Span
from workers.model.backends.layout import Attend, AttentionOptions, BatchLayout
from workers.model.backends.plain import attention as plain
from workers.model.cache import LayerCache

TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
MIXED = ((70, 71), (0, 37), (0, 1), (45, 50), (90, 140), (15, 16), (16, 17))


@dataclass(frozen=True)
class Case:
    runs: tuple[tuple[int, int], ...] = MIXED  # each sequence's start and stop
    heads: int = 4
    kv_heads: int = 2
    size: int = 32
    page_size: int = 16
    window: int | None = None
    softcap: float | None = None
    sinks: bool = False
    scale: float | None = None
    strided: bool = False
    rank: int | None = None
    int8: bool = False


CASES = {
    "mixed": Case(),
    "one token": Case(((0, 1),)),
    "ungrouped": Case(((0, 140), (5, 6)), heads=3, kv_heads=3),
    "groups of three": Case(((3, 100), (20, 27), (64, 65)), heads=6),
    "a group wider than a tile": Case(((80, 81), (3, 5)), heads=19, kv_heads=1),
    "either side of a short run": Case(((60, 76), (60, 77), (0, 15)), kv_heads=1),
    "many sequences": Case(tuple((9 * at, 9 * at + 1) for at in range(9))),
    "one long stream": Case(((1200, 1201),), kv_heads=1),
    "head size 8": Case(((0, 20), (70, 71)), size=8),
    "head size 80": Case(((0, 20), (70, 71)), size=80),
    "head size 96": Case(((0, 20), (70, 71)), size=96),
    "head size 256": Case(((0, 40), (70, 71)), size=256, kv_heads=1),
    "head size 512": Case(((0, 20), (140, 141)), size=512, kv_heads=1),
    "one long among short ones": Case(((5, 6), (700, 701), (30, 34), (400, 412), (9, 10)), kv_heads=1),
    "pages of five": Case(((30, 50), (70, 71)), page_size=5),
    "window": Case(window=20),
    "window of one": Case(((0, 20), (70, 71)), window=1),
    "window over splits": Case(((500, 507),), window=130, kv_heads=1),
    "soft cap": Case(((0, 20), (70, 71)), softcap=2.0),
    "sinks": Case(((0, 20), (0, 1), (200, 201)), sinks=True),
    "steep scores": Case(((0, 20), (200, 201)), scale=8.0),
    "strided": Case(((0, 20), (70, 71)), strided=True),
    "latent": Case(heads=5, kv_heads=1, size=48, rank=32),
    "latent of DeepSeek's size": Case(((0, 20), (140, 141)), heads=20, kv_heads=1, size=576, rank=512),
    "latent of odd sizes": Case(((0, 20), (200, 203)), kv_heads=1, size=28, rank=24, window=50, strided=True),
    "latent with nothing rotated": Case(((0, 20), (70, 71)), kv_heads=1, rank=32),
    "everything": Case(heads=6, size=80, window=40, softcap=3.0, sinks=True, strided=True),
    "8 bits": Case(((0, 20), (70, 71), (200, 203)), heads=6, kv_heads=3, size=80, window=150, strided=True, int8=True),
    "8-bit latent": Case(((0, 20), (70, 71)), kv_heads=1, size=48, rank=32, int8=True),
}


def rounded(x: Tensor) -> Tensor:
    """What 8 bits keep of each vector."""
    scale = x.float().abs().amax(-1, keepdim=True) / 127
    return ((x / scale).round() * scale).to(x.dtype)


class Step:
    """A case's tensors. They are the same each time, so that two back ends can be given one step."""

    def __init__(self, case: Case, dtype: torch.dtype, device: str = "cpu") -> None:
        self.case, self.device = case, torch.device(device)
        random = torch.Generator().manual_seed(0)

        def draw(*shape: int) -> Tensor:
            return torch.randn(shape, generator=random).to(device, dtype)

        # For each sequence, from position 0: [length, KV heads, size]
        self.keys = [draw(stop, case.kv_heads, case.size) for _, stop in case.runs]
        self.values = [draw(stop, case.kv_heads, case.size) for _, stop in case.runs]
        if case.rank:
            self.values = [keys[..., : case.rank] for keys in self.keys]
        self.query = draw(sum(stop - start for start, stop in case.runs), case.heads, case.size)
        sinks = 2 * draw(case.heads) if case.sinks else None
        self.options = AttentionOptions(case.scale or case.size**-0.5, case.window, case.softcap, sinks, case.rank)

        # Pages are scattered. Page 0 pads the table, and belongs to nobody.
        needs = [-(-stop // case.page_size) for _, stop in case.runs]
        owned = (1 + torch.randperm(sum(needs), generator=random)).split(needs)
        self.spans = [Span(*run, pages.tolist()) for run, pages in zip(case.runs, owned, strict=True)]
        layer = LayerCache("kv", case.kv_heads, case.size, torch.int8 if case.int8 else dtype, rank=case.rank)
        shape = (1 if case.rank else 2, case.kv_heads, 1 + sum(needs), case.page_size, layer.width)
        self.spoilt = -1 if case.int8 else torch.nan  # four such bytes are a scale of NaN
        self.cache = torch.full(shape, self.spoilt, dtype=layer.dtype, device=device)

    def fill(self) -> None:
        """Store what earlier steps would have, and spoil the pages that a window has left behind."""
        for span, keys, values in zip(self.spans, self.keys, self.values, strict=True):
            at = torch.arange(span.start)
            pages, offsets = torch.tensor(span.pages)[at // self.case.page_size], at % self.case.page_size
            slots = pages * self.case.page_size + offsets
            for pool, new in zip(self.cache, (keys, values), strict=False):  # on the CPU, which divides exactly
                plain.write(own := pool.cpu(), slots, new[at].cpu(), self.case.rank)
                pool.copy_(own)
            behind = max(span.start - (self.case.window or span.stop) + 1, 0) // self.case.page_size
            self.cache[:, :, span.pages[:behind]] = self.spoilt

    def inputs(self) -> tuple[Tensor, Tensor, Tensor | None]:
        query = self.query
        key = torch.cat([keys[span.start :] for span, keys in zip(self.spans, self.keys, strict=True)])
        value = torch.cat([values[span.start :] for span, values in zip(self.spans, self.values, strict=True)])
        if self.case.strided:  # head-major; a misaligned slice of a wider tensor; each head in pieces
            query = query.transpose(0, 1).contiguous().transpose(0, 1)
            key = torch.nn.functional.pad(key, (1, 2), value=torch.nan)[..., 1:-2]
            value = value.mT.contiguous().mT
        return query, key, None if self.case.rank else value

    def layout(self) -> BatchLayout:
        return BatchLayout.build(self.spans, self.case.page_size, self.device)

    def run(self, attend: Attend, layout: BatchLayout | None = None) -> Tensor:
        self.fill()
        return attend(*self.inputs(), self.cache, layout or self.layout(), self.options)

    def assert_close(self, result: Tensor, expected: Tensor) -> None:
        assert result.dtype == self.query.dtype
        tolerance = TOLERANCE[result.dtype] * max(1.0, self.options.scale)  # rounding grows with the scores
        torch.testing.assert_close(result.cpu().double(), expected.cpu().double(), atol=tolerance, rtol=tolerance)
