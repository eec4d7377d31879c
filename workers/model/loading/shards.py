"""Turns a model into one rank's share of it, as its `RankPlan` says."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_module
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from workers.common.ranks import Ranks
from workers.model.collectives import Collectives, SplitEmbedding, SplitHead, Summed
from workers.model.loading.packed import is_placeholder, placeholder
from workers.model.loading.split import RankPlan


@contextmanager
def keeping_share(plan: RankPlan, kind: type[nn.Module], device: torch.device) -> Iterator[None]:
    """While transformers loads a model of this kind on the CPU, cut each tensor as it arrives and move it to `device`.

    By then it has the model's name and layout, whatever the checkpoint's were. Most are still only mapped from their
    file. One that had to be converted, like a layer's experts, is in RAM whole for that moment.
    """
    models: list[nn.Module] = []
    names = cache(lambda: {module: name for name, module in models[0].named_modules()})

    def note(parent: nn.Module, name: str, child: nn.Module) -> None:
        if type(parent) is kind and not models:
            models.append(parent)

    def keep(module: nn.Module, name: str, whole: nn.Parameter | None) -> nn.Parameter | None:
        if whole is None or whole.is_meta or hasattr(whole, "is_share"):  # the last, when it is being tied
            return None
        if not getattr(whole, "_is_hf_initialized", False):  # not from the checkpoint
            return None
        cut = plan.cuts.get(f"{names()[module]}.{name}")
        if is_placeholder(whole):
            own = nn.Parameter(placeholder((cut.of(whole.to("meta")) if cut else whole).shape, whole.dtype), False)
        else:
            own = nn.Parameter(cut.of(whole.data).to(device) if cut else whole.data.to(device, copy=True), False)
        vars(own).update(vars(whole), is_share=True)
        return own

    os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # or its threads would convert the whole model ahead of the cuts
    with on_new_module(note), on_new_parameter(keep):  # type: ignore[arg-type]
        yield


def resize(model: Any, plan: RankPlan, rank: int) -> None:
    """Have each module state the sizes that it now has."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.out_features, module.in_features = module.weight.shape
    embedding = model.get_input_embeddings()
    embedding.num_embeddings, embedding.padding_idx = len(plan.tokens), None  # which only training needs
    for name, (queries, kv, _) in plan.heads.items():
        module = model.get_submodule(name)
        counts = dict.fromkeys(("num_heads", "num_attention_heads"), len(queries))
        counts |= {"num_key_value_heads": len(kv), "num_key_value_groups": len(queries) // len(kv)}
        vars(module).update({key: count for key, count in counts.items() if hasattr(module, key)})
    for name in plan.summed if rank else ():
        if isinstance(module := model.get_submodule(name), nn.Linear):
            module.register_parameter("bias", None)  # the sum must have it once


def join(model: Any, plan: RankPlan, ranks: Ranks, dtype: torch.dtype, device: torch.device, vocabulary: int) -> None:
    """Put in the exchanges that make the ranks' shares one model again."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    collectives = Collectives(ranks, embedding.embedding_dim, vocabulary, dtype, device)
    for name in plan.summed:
        model.set_submodule(name, Summed(model.get_submodule(name), collectives))
    model.set_input_embeddings(SplitEmbedding(embedding, collectives, plan.tokens))
    model.set_output_embeddings(SplitHead(head, collectives))
    model.forward = collectives.guard(model.forward)
