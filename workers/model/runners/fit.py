"""Puts a model on the paged runner, and on each fast path that gives the model's own logits."""

from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model import traits
from workers.model.backends.cpu.weight_use import WeightUse
from workers.model.cache import stored_as
from workers.model.loading import Loaded
from workers.model.probe import PROBE_PAGES, Reference, probe, take_reference, tolerance_of
from workers.model.runners.fast_paths import FastPaths
from workers.model.runners.paged import PagedModel
from workers.model.runners.survey import NotPageable, ShapesOnly, WindowOnlyInCache, survey
from workers.model.sampling.results import NOT_FINITE
from workers.model.sampling.sampler import Sampler


class Fitted(NamedTuple):
    """A model that lacks only its real cache, and the graphs that would hold its addresses."""

    paged: PagedModel
    reference: Reference
    paths: FastPaths
    sampler: Sampler
    needs_a_pass: bool  # before it is packed, so a wake can't leave that out


def fit(loaded: Loaded, settings: ModelSettings, context: int, fuses: bool = True, checked: bool = False) -> Fitted:
    """Raises NotPageable. With `checked`, every path is known to pass."""
    use = WeightUse(loaded.model)
    paged, reference = _fit_paged(loaded, settings, context, use, checked)
    if settings.kv_dtype != "auto":
        paged, reference = _round_cache(paged, reference, settings)
    paths = FastPaths(loaded.model, loaded.input_device, settings.eager, loaded.ranks)
    paths.pack(use.read, lambda: probe(reference, paged.logits))
    paged = paths.attend(paged, reference, context)
    paths.experts(lambda: probe(reference, paged.logits))
    if fuses:
        paged = paths.fuse(paged, reference, loaded.stages, context)
    # Only a pass shows the weights that are read outside their layers, and makes latent attention's own matrices.
    needs_a_pass = bool(use.read) or any(layer.kind == "latent" for layer in paged.layers)
    return Fitted(paged, reference, paths, paths.sampler(reference, paged.layers[-1].device), needs_a_pass)


def _fit_paged(
    loaded: Loaded, settings: ModelSettings, context: int, use: WeightUse, checked: bool
) -> tuple[PagedModel, Reference]:
    """Raises NotPageable, and leaves the model its own attention, unless paging gives the model's own logits."""
    model, device = loaded.model, loaded.input_device
    if obstacle := traits.paged_obstacle(model.config, context):
        raise NotPageable(obstacle)
    if model.is_remote_code() and settings.runner != "paged":
        raise NotPageable("it is remote code, which a short probe can't vouch for")
    with ShapesOnly() if checked else nullcontext():
        layers = survey(model, device)
    stated = any((layer.window or context) < context for layer in traits.stated_caches(model.config))
    if stated and not any(layer.window for layer in layers):
        raise WindowOnlyInCache("its config states a sliding window that its attention masks lack")
    if checked:
        reference = Reference([], [], model.dtype, tolerance_of(model), checked)
    else:
        with use.watch():
            reference = take_reference(model, device, context)
    if any(logits.isnan().any() for logits in reference.logits):
        raise StartupError(NOT_FINITE)

    usual = model.config._attn_implementation
    paged = replace(PagedModel.plain(model, device, layers, PROBE_PAGES), ranks=loaded.ranks)
    if fault := loaded.ranks.first_fault("paging", probe(reference, paged.logits)):
        model.set_attn_implementation(usual)
        raise NotPageable(f"in a mixed batch {fault}")
    return paged, reference


def _round_cache(paged: PagedModel, reference: Reference, settings: ModelSettings) -> tuple[PagedModel, Reference]:
    """With a cache of --kv-dtype. Only now that paging has been checked, since rounding would hide a small fault."""
    layers = stored_as(paged.layers, settings.kv_dtype)
    paged = replace(PagedModel.plain(paged.model, paged.device, layers, PROBE_PAGES), ranks=paged.ranks)
    reference = replace(reference, tolerance=tolerance_of(paged.model, rounds=True))
    if fault := paged.ranks.first_fault("rounding the KV cache", probe(reference, paged.logits)):
        raise StartupError(f"{settings.model} can't have its KV cache in 8 bits: {fault}. Leave out --kv-dtype.")
    return paged, reference
