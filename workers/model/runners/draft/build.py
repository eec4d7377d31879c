"""Readies a draft model or a head: first its kernels, and once the served model's cache is sized, its own."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from workers.common.errors import StartupError
from workers.common.heap import trim_heap
from workers.common.settings import ModelSettings
from workers.common.units import format_size
from workers.engine.drafter import Drafter
from workers.engine.hybrid_cache import HybridCache
from workers.engine.kv_cache import KVCache
from workers.model.backends.cpu.backend import DRAFT_BUDGET
from workers.model.backends.cpu.linear import packed_bytes
from workers.model.backends.plain.backend import GPU_DRAFT_BUDGET, StepSize
from workers.model.cache import LayerCache, state_bytes
from workers.model.capacity import Capacity, context_limit
from workers.model.loading import Loaded, hub_kernels
from workers.model.loading.draft import load_draft, load_own_head
from workers.model.loading.guesses import HEAD, needs_pages
from workers.model.loading.head import Head, NoHead
from workers.model.loading.quantize import stored_bytes
from workers.model.loading.unmap import unmap
from workers.model.probe import PROBE_PAGES
from workers.model.runners.draft.guesser import Guesser, HeadGuesser
from workers.model.runners.fast_paths import FastPaths
from workers.model.runners.fit import Fitted, fit
from workers.model.runners.paged import PagedModel
from workers.model.runners.survey import NotPageable
from workers.protocol.launch import Launch

HYBRID_SEATS, HYBRID_SNAPSHOTS = 4, 8  # a state takes as much as a thousand tokens or more
HYBRID_STATES = 2 * HYBRID_SEATS + HYBRID_SNAPSHOTS
CAPTURED_TOKENS = 64  # a longer pass reads a prompt, which is rare

Sizes = dict[torch.device, int]


@dataclass(frozen=True)
class Drafting:
    """A model that guesses, on its fast paths. Its cache has as many pages as the served model's."""

    name: str  # for /status
    fitted: Fitted
    context: int

    @property
    def head(self) -> Head | None:
        return model if isinstance(model := self.fitted.paged.model, Head) else None

    @property
    def weight_bytes(self) -> int:
        own = self.head.layers if self.head else self.fitted.paged.model
        return packed_bytes(own) + sum(map(stored_bytes, own.parameters()))

    @property
    def layers(self) -> list[LayerCache]:
        """All that is kept for it of each token, behind a window too."""
        paged = [replace(each, window=None) for each in self.fitted.paged.layers if not each.has_state]
        return [*paged, self.head.hidden_cache] if self.head else paged

    def leaves(self, room: Sizes, measured: Sizes) -> Sizes:
        """The room for pages. The `measured` room, which replaces the planned, lacks its weights already."""
        paged = self.fitted.paged
        room = room | {paged.device: room[paged.device] - self.weight_bytes} | measured
        return room | {paged.device: room[paged.device] - (HYBRID_STATES + 1) * state_bytes(paged.layers)[paged.device]}

    def keep_hidden(self, served: PagedModel, capacity: Capacity) -> dict[LayerCache, Tensor]:
        """Have the served model's steps, not yet captured, store what a head reads. Returns that pool, if any.

        It lies beside the model's KV, page for page, so that a cached prefix has its hidden states too.
        """
        if not self.head:
            return {}
        (pool,) = self.fitted.paths.allocate([self.head.hidden_cache], max(capacity.pages, PROBE_PAGES))
        forward: Any = served.forward  # the model's own or the fused step
        forward.keep_hidden(_by_slot(pool if pool.is_cpu else pool.zero_()))  # a CPU's pages are blank until touched
        return {self.head.hidden_cache: pool}

    def drafter(self, served: PagedModel, capacity: Capacity, rows: int, kept: dict[LayerCache, Tensor]) -> Drafter:
        """For steps of up to so many `rows`. `kept` is from `keep_hidden`."""
        paged, paths, sampler = self.fitted.paged, self.fitted.paths, self.fitted.sampler
        pages = max(capacity.pages, PROBE_PAGES)
        seats, cache = min(capacity.max_batch, max(1, rows // 2)), KVCache(capacity.pages)
        if paged.has_states:
            seats = min(seats, HYBRID_SEATS)
            cache = HybridCache(capacity.pages, 2 * seats, HYBRID_SNAPSHOTS)
        paged = paged.with_caches(paths.allocate([replace(each, states=HYBRID_STATES) for each in paged.layers], pages))
        limits = StepSize(seats, min(capacity.step_tokens, CAPTURED_TOKENS), self.context)
        paged = paths.capture(paged, self.fitted.reference, limits)
        vocabulary = served.model.config.get_text_config().vocab_size
        guesser = Guesser(paged, sampler, vocabulary)
        if head := self.head:
            guesser = HeadGuesser(paged, sampler, vocabulary, _by_slot(kept[head.hidden_cache]))
        return Drafter(guesser, cache, seats, self.context, capacity.step_tokens, skipped=int(head is not None))

    def report(self, paths: FastPaths, capacity: Capacity, rows: int) -> None:
        """Add what came of it to the served model's notes."""
        own = self.fitted.paths
        paths.guess_notes.append(f"guesses come from {self.name} ({format_size(self.weight_bytes)}, {own.execution})")
        paths.warnings += [f"For {self.name}: {warning}" for warning in own.warnings]
        if min(rows, capacity.step_tokens) < 2:
            paths.warnings.append("A step has no room for a guess. Raise --kv-memory or --step-tokens.")
        if self.context < capacity.max_context:
            paths.warnings.append(f"The draft guesses only within its own context, of {self.context:,} tokens.")


def _by_slot(pool: Tensor) -> Tensor:
    return pool.view(-1, pool.shape[-1])


def timed_budget(device: torch.device) -> int:
    """The rows that a step may be filled to. Their cost is timed, so even a mixture or plain torch may try."""
    return DRAFT_BUDGET if device.type == "cpu" else GPU_DRAFT_BUDGET


def find_drafting(launch: Launch, served: Loaded, paths: FastPaths, context: int, checked: bool) -> Drafting | None:
    """A --draft that can't run ends start-up. A head that can't is only noted in `paths`, since nobody asked for it."""
    if draft := launch.draft:
        with hub_kernels.restoring_gate():
            loaded = load_draft(draft, served)
            context = min(context, context_limit(loaded.model.config, draft.settings))
            try:
                return _ready(draft.settings.model, loaded, draft.settings, context, checked)
            except NotPageable as obstacle:
                raise needs_pages(draft.settings.model, obstacle) from obstacle
    try:  # always with its checks, since it may have failed them
        head = load_own_head(launch, served) if launch.settings.speculate else None
        return _ready(HEAD, head, launch.settings, context) if head else None
    except (NoHead, NotPageable, StartupError) as obstacle:
        paths.guess_notes.append(f"{HEAD} is not used, since {obstacle}")
        return None


def _ready(name: str, loaded: Loaded, settings: ModelSettings, context: int, checked: bool = False) -> Drafting:
    fitted = fit(loaded, settings, context, fuses=not isinstance(loaded.model, Head), checked=checked)
    fitted.paths.warnings += [*loaded.deployment.warnings, *loaded.kernel_warnings]
    unmap(loaded.model)
    trim_heap()
    return Drafting(name, fitted, context)
