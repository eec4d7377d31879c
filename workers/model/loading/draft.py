"""Loads what guesses for a model: the --draft model, or else the checkpoint's multi-token head."""

from dataclasses import replace
from typing import Any

from workers.checkpoint.tokenizer import load_tokenizer
from workers.common.errors import StartupError, about_draft
from workers.model.capacity import step_limits
from workers.model.loading import Loaded, load, quantize
from workers.model.loading.head import NoHead, head_tensors, load_head
from workers.model.probe import LONG_TOKENS
from workers.protocol.launch import Launch


def check_vocabulary(launch: Launch, tokenizer: Any) -> None:
    """Added tokens may differ, as they do between a family's releases: those are only guessed wrongly."""
    if not (draft := launch.draft):
        return
    try:
        other = load_tokenizer(draft)
    except StartupError as error:
        reason = str(error.__cause__ or "it has no tokenizer files").partition("\n")[0]
        raise StartupError(
            f"Could not read the vocabulary of --draft {draft.settings.model}: {reason}. Add its tokenizer's files."
        ) from error
    added = {*tokenizer.added_tokens_decoder, *other.added_tokens_decoder}
    ours, theirs = ({at: token for token, at in each.get_vocab().items()} for each in (tokenizer, other))
    if unlike := [at for at in sorted({*ours, *theirs} - added) if ours.get(at) != theirs.get(at)]:
        raise StartupError(
            f"--draft {draft.settings.model} has another vocabulary than {launch.settings.model}: {len(unlike):,} ids "
            f"differ, such as {unlike[0]}, which is {theirs.get(unlike[0])!r} instead of {ours.get(unlike[0])!r}. "
            "Use a smaller model of the same family."
        )


def load_draft(draft: Launch, served: Loaded) -> Loaded:
    """As any model is loaded, on the first of the worker's devices."""
    device, label = draft.settings.device_groups[0][0], draft.label.partition("+")[0]
    settings = draft.settings.model_copy(update={"devices": device, "dtype": served.deployment.dtype})
    with about_draft():
        return load(draft.model_copy(update={"settings": settings, "label": label}))


def load_own_head(launch: Launch, served: Loaded) -> Loaded | None:
    """None if the checkpoint has none. Raises NoHead. Call it once the model's weights have been packed."""
    settings, device = launch.settings, served.input_device
    if not (names := head_tensors(served.model.config, launch.folder)):
        return None
    if "+" in settings.devices or settings.device_map:
        raise NoHead("the model is split or has a --device-map")
    head = load_head(served.model, names, device)
    for name, how in quantize.targets(head, settings.quantize).items() if settings.quantize else ():
        if name.startswith("layers."):  # the rest is the model's
            quantize.quantize_layer(head, name, how, device)
    head.reserve(max(*step_limits(settings, device.type == "cpu"), LONG_TOKENS))
    return replace(
        served, model=head, kernel_warnings=[], deployment=served.deployment.model_copy(update={"warnings": []})
    )
