"""The tensors that ranks exchange, over NCCL or gloo, and the modules that exchange them in a forward pass."""

import os
import traceback
from collections.abc import Callable
from datetime import timedelta
from functools import wraps
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from workers.common.ranks import Ranks

# All ranks are on one machine, and neither library authenticates its peers. NCCL's RAS would open one more port.
LOOPBACK_ONLY = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "=lo", "NCCL_RAS_ENABLE": "0"}

all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed after torch 2.11


def connect(ranks: Ranks, device: torch.device) -> None:
    """Make torch.distributed's default group. Given `device_id`, NCCL connects now and not in the first step."""
    os.environ.update(LOOPBACK_ONLY)
    os.environ.pop("NCCL_COMM_ID", None)  # an address to meet at, which would go before the interface
    dist.init_process_group(
        "gloo" if device.type == "cpu" else "nccl",
        store=dist.FileStore(ranks.store, ranks.size),  # type: ignore[attr-defined]
        rank=ranks.rank,
        world_size=ranks.size,
        timeout=timedelta(seconds=ranks.timeout),
        device_id=None if device.type == "cpu" else device,
    )


def broadcast(tensor: Tensor) -> None:
    """Overwrite it with rank 0's. On a GPU the host doesn't wait."""
    dist.broadcast(tensor, src=0)


class Collectives:
    """One rank's exchanges in a forward pass: a sum for each `Summed` module, and then the logits.

    Their number and sizes are known beforehand. So a rank that raises half-way can still take part in the rest, with
    zeros, and leaves no other waiting. Then all of them raise, and can fall back or retry in step.
    """

    def __init__(self, ranks: Ranks, hidden: int, vocabulary: int, dtype: torch.dtype, device: torch.device) -> None:
        self.sums = 0  # in a whole pass
        self._ranks = ranks
        self._hidden = hidden
        self._vocabulary = vocabulary
        self._columns = -(-vocabulary // ranks.size)  # of the logits, on each rank but the last
        self._dtype = dtype
        self._device = device
        self._done = 0  # exchanges, in this pass

    def sum(self, part: Tensor) -> Tensor:
        if self._ranks.is_apart:
            return part
        total = part.to(self._dtype).contiguous()
        dist.all_reduce(total)
        self._done += 1
        return total.to(part.dtype)

    def join(self, part: Tensor) -> Tensor:
        """[..., this rank's share of the vocabulary] -> [..., vocabulary]"""
        if self._ranks.is_apart:
            return part
        rows = part.flatten(0, -2).to(self._dtype)
        if short := self._columns - rows.shape[1]:
            rows = F.pad(rows, (0, short))
        parts = rows.new_empty(self._ranks.size, *rows.shape)
        if len(rows):  # the middle of a long prompt needs no logits
            all_gather(parts.flatten(0, 1), rows.contiguous())
        self._done += 1
        joined = parts.transpose(0, 1).flatten(1)[:, : self._vocabulary].contiguous()
        return joined.view(*part.shape[:-1], self._vocabulary)

    def guard(self, forward: Callable[..., Any]) -> Callable[..., Any]:
        """A model's `forward` that raises on all ranks or on none."""

        @wraps(forward)
        def guarded(*, input_ids: Tensor, **arguments: Any) -> Any:
            if self._ranks.is_apart:
                return forward(input_ids=input_ids, **arguments)
            self._done = 0
            with self._ranks.together("the end of a forward pass"):
                try:
                    return forward(input_ids=input_ids, **arguments)
                except Exception as error:
                    traceback.clear_frames(error.__traceback__)  # they hold the memory that may have run out
                    self._finish(input_ids.numel(), arguments.get("logits_to_keep", input_ids).numel(), error)
                    raise

        return guarded

    def _finish(self, tokens: int, rows: int, cause: Exception) -> None:
        try:
            zeros = torch.zeros(tokens, self._hidden, dtype=self._dtype, device=self._device)
            while self._done < self.sums:
                self.sum(zeros.zero_())
            if self._done == self.sums:
                self.join(zeros.new_zeros(rows, self._columns))
        except Exception:
            if self._device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                return  # a spoilt capture takes no more launches, and nobody waits for those that are only recorded
            self._ranks.give_up(f"rank {self._ranks.rank} could not finish a step ({type(cause).__name__}: {cause})")


class Shard(nn.Module):
    """A module of which each rank has a part. `local` is the model's own, so it can be packed or quantised."""

    def __init__(self, local: nn.Module, collectives: Collectives) -> None:
        super().__init__()
        self.local = local
        self._collectives = collectives

    @property
    def weight(self) -> Any:
        """Some models ask it for its type or device."""
        return self.local.weight


class Summed(Shard):
    """A row-wise linear layer or a mixture's experts: each rank has some of the inner width."""

    def __init__(self, local: nn.Module, collectives: Collectives) -> None:
        super().__init__(local, collectives)
        collectives.sums += 1

    def forward(self, *inputs: Any, **arguments: Any) -> Tensor:
        return self._collectives.sum(self.local(*inputs, **arguments))


class SplitEmbedding(Summed):
    """An embedding of which each rank has the rows of some tokens, and adds zeros for the others."""

    def __init__(self, local: nn.Module, collectives: Collectives, tokens: range) -> None:
        super().__init__(local, collectives)
        self._tokens = tokens

    def forward(self, token_ids: Tensor) -> Tensor:
        rows = token_ids - self._tokens.start
        held = rows.clamp(0, len(self._tokens) - 1)
        return self._collectives.sum(self.local(held) * (held == rows)[..., None])


class SplitHead(Shard):
    """An output head of which each rank computes the logits of some tokens."""

    def forward(self, hidden: Tensor) -> Tensor:
        return self._collectives.join(self.local(hidden))
