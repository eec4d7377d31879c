"""Copies pages between the pools and the host, as bytes. Each back end lays out the inside of a page as it likes."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from workers.engine.kv_cache import Kind
from workers.model.cache import LayerCache
from workers.model.transfer import upload


class PoolBytes:
    """One process's pools. An item is the same page of each pool of its kind, in the layers' order."""

    def __init__(
        self, layers: Sequence[LayerCache], caches: Sequence[Tensor], two_pools: bool = False, seats: int = 0
    ) -> None:
        """With `two_pools`, windowed layers number their pages apart. Snapshots come after the `seats`' states."""
        self._pools: dict[Kind, list[Tensor]] = {}  # each [rows, pages, bytes]
        for layer, pool in zip(layers, caches, strict=True):
            if layer.source is None and pool.numel():
                kind: Kind = "states" if layer.has_state else "window" if two_pools and layer.window else "pages"
                rows = pool[None, seats:] if layer.has_state else pool.flatten(0, 1)
                self._pools.setdefault(kind, []).append(rows.flatten(2).view(torch.uint8))
        self.sizes = {kind: sum(map(_item_bytes, pools)) for kind, pools in self._pools.items()}
        self.on_cpu = any(pool.is_cpu for pool in caches)

    @torch.inference_mode()
    def read(self, kind: Kind, pages: list[int]) -> Callable[[], memoryview]:
        """On CUDA the copies are only queued."""
        pools = self._pools[kind]
        if all(pool.is_cpu for pool in pools):
            data = np.empty((len(pages), self.sizes[kind]), np.uint8)
            for pool, part in zip(pools, _parts(data, pools), strict=True):
                part[:] = pool.numpy()[:, pages].swapaxes(0, 1)
            return lambda: data.reshape(-1).data
        indexes = {device: upload(pages, device, np.int64) for device in {pool.device for pool in pools}}
        copies = [pool.index_select(1, indexes[pool.device]).to("cpu", non_blocking=pool.is_cuda) for pool in pools]
        events = [torch.cuda.current_stream(device).record_event() for device in indexes if device.type == "cuda"]

        def wait() -> memoryview:
            for event in events:
                event.synchronize()
            parts = [each.numpy().swapaxes(0, 1).reshape(len(pages), -1) for each in copies]
            return np.concatenate(parts, 1).reshape(-1).data

        return wait

    @torch.inference_mode()
    def write(self, kind: Kind, pages: list[int], data: memoryview) -> None:
        pools = self._pools[kind]
        parts = _parts(np.frombuffer(data, np.uint8).reshape(len(pages), -1), pools)
        indexes = {device: upload(pages, device, np.int64) for device in {pool.device for pool in pools}}
        for pool, part in zip(pools, parts, strict=True):
            if pool.is_cpu:
                pool.numpy()[:, pages] = part.swapaxes(0, 1)
            else:
                pool.index_copy_(1, indexes[pool.device], upload(part.swapaxes(0, 1).copy(), pool.device))


def _item_bytes(pool: Tensor) -> int:
    return pool.shape[0] * pool.shape[2]


def _parts(data: np.ndarray, pools: list[Tensor]) -> list[np.ndarray]:
    """[items, bytes] -> a view for each pool, [items, rows, bytes]."""
    parts = np.split(data, np.cumsum([_item_bytes(pool) for pool in pools[:-1]], dtype=int), 1)
    return [part.reshape(len(data), len(pool), -1) for part, pool in zip(parts, pools, strict=True)]
