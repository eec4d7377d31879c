"""What the configs tell of the model that guesses: whether it can, and the memory that it takes."""

from typing import TYPE_CHECKING

import torch

from workers.common.errors import StartupError
from workers.devices.placement import ModelPart, weight_bytes
from workers.model import cache, traits
from workers.model.capacity import context_limit
from workers.model.loading import quantize
from workers.model.loading.head import NoHead, empty_head, head_tensors

if TYPE_CHECKING:
    from workers.model.loading.skeleton import Skeleton

HEAD = "its multi-token head"


def check_draft(served: "Skeleton", draft: "Skeleton") -> None:
    name = draft.settings.model
    if obstacle := served.paged_obstacle():
        raise needs_pages(served.settings.model, obstacle)
    if draft.task != "generate":
        raise StartupError(f"--draft {name} generates no text. Name a small model of the same family.")
    context = min(context_limit(each.config, each.settings) for each in (served, draft))
    if obstacle := traits.paged_obstacle(draft.config, context):
        raise needs_pages(name, obstacle)


def needs_pages(model: str, obstacle: object) -> StartupError:
    return StartupError(f"--draft needs the paged runner, which {model} won't run on: {obstacle}. Leave out --draft.")


def guesser_part(served: "Skeleton", dtype: torch.dtype, kind: str) -> ModelPart | None:
    """The draft model or the head, as one part. `dtype` is the served model's, and `kind` its device's."""
    if draft := served.draft:
        parts = draft.shape(str(dtype).removeprefix("torch."), kind).parts
        size, token_bytes = weight_bytes(parts), sum(part.token_bytes for part in parts)
        return ModelPart(f"the draft {draft.settings.model}", size, token_bytes=token_bytes)
    if not served.settings.speculate or served.settings.device_map or served.paged_obstacle():
        return None
    names = head_tensors(served.config, served.folder)
    if not names and (names is not None or served.contents):  # a GGUF model's weights are in another folder
        return None
    try:
        head = empty_head(served.model)
    except NoHead:  # start-up says why
        return None
    method = served.settings.quantize
    shrunk = quantize.sizes(head, method, kind, dtype.itemsize) if method else {}
    size = sum(shrunk.get(name, each.numel() * dtype.itemsize) for name, each in head.layers.named_parameters("layers"))
    (layer,) = cache.stored_as(cache.from_config(head.config, 1, dtype), served.settings.kv_dtype)
    return ModelPart(HEAD, size, token_bytes=layer.token_bytes + head.config.hidden_size * dtype.itemsize)
