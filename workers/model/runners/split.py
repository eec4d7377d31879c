"""A step on several ranks. Rank 0 schedules and samples, so the others need only each forward pass's inputs."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from workers.common.ranks import Ranks
from workers.engine.kv_cache import SPARE_PAGE, Kind
from workers.engine.step import Span
from workers.model.collectives import broadcast
from workers.model.runners.paged import Amend, PagedModel
from workers.model.runners.pool_bytes import PoolBytes

log = logging.getLogger("baton")


@dataclass(frozen=True)
class LeadingModel(PagedModel):
    """Rank 0's model, which has the other ranks make each forward pass with it."""

    def logits(self, token_ids: list[int] | Tensor, spans: list[Span], rows: list[int], amend: Amend = None) -> Tensor:
        assert amend is None, "a split model takes no images"
        if isinstance(token_ids, Tensor):  # some of which the host has not seen yet
            self.ranks.send((None, spans, rows))
            broadcast(token_ids)
        else:
            self.ranks.send((token_ids, spans, rows))
        return super().logits(token_ids, spans, rows)


@dataclass(frozen=True)
class Copy:
    """Rank 0's order to send it these pages, or else to store them."""

    pages: list[int]
    shares: list[np.ndarray] | None = None  # for each of the other ranks, [pages, bytes]


class SplitBytes:
    """Every rank's pools, as rank 0 sees them. An item has each rank's share in turn, so all are there or none."""

    def __init__(self, own: PoolBytes, ranks: Ranks) -> None:
        self._own = own
        self._ranks = ranks
        ranks.send(Copy([SPARE_PAGE]))
        self._sizes = [own.sizes["pages"], *map(len, ranks.collect())]
        self.sizes: dict[Kind, int] = {"pages": sum(self._sizes)}  # a split model has only the one pool
        self.on_cpu = own.on_cpu

    def read(self, kind: Kind, pages: list[int]) -> Callable[[], memoryview]:
        own = self._own.read(kind, pages)
        self._ranks.send(Copy(pages))
        others = self._ranks.collect()
        return lambda: np.concatenate([_rows(each, pages) for each in (own(), *others)], 1).reshape(-1).data

    def write(self, kind: Kind, pages: list[int], data: memoryview) -> None:
        shares = np.split(_rows(data, pages), np.cumsum(self._sizes[:-1]), 1)
        self._ranks.send(Copy(pages, shares[1:]))
        self._own.write(kind, pages, shares[0].flatten().data)


def _rows(data: bytes | memoryview, pages: list[int]) -> np.ndarray:
    return np.frombuffer(data, np.uint8).reshape(len(pages), -1)


def _obey(order: Copy, paged: PagedModel) -> None:
    pools = PoolBytes(paged.layers, paged.caches)
    if order.shares is None:
        paged.ranks.send(bytes(pools.read("pages", order.pages)()))
    else:
        pools.write("pages", order.pages, order.shares[paged.ranks.rank - 1].flatten().data)


@torch.inference_mode()
def follow(paged: PagedModel, most_tokens: int) -> NoReturn:
    """The life of every other rank."""
    ranks = paged.ranks
    sampled = torch.zeros(most_tokens, dtype=torch.int64, device=paged.device)
    while True:
        if isinstance(order := ranks.receive(), Copy):
            _obey(order, paged)
            continue
        token_ids, spans, rows = order
        if token_ids is None:
            broadcast(token_ids := sampled[: sum(span.stop - span.start for span in spans)])
        failures = ranks.failures
        try:
            paged.logits(token_ids, spans, rows)
        except Exception as error:
            if ranks.failures == failures:
                raise
            # Rank 0 has raised too, and will retry with less or end the worker.
            log.debug("A step failed on rank %d: %s", ranks.rank, type(error).__name__)
