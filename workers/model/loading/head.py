"""A checkpoint's multi-token head: one more layer, which guesses the token after the next.

It is transformers' `MtpModel`, called as a causal model is, so that it gets the same kernels and the same checks.
Only its first layer is used. For a longer draft, that layer goes on from its own output.
"""

import copy
import json
import re
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_layers import MtpModel
from transformers.modeling_outputs import CausalLMOutput

from workers.model.cache import LayerCache
from workers.model.probe import describe

# transformers knows the first. The others are in configs whose checkpoints are laid out as ones that it knows.
COUNTS = ("num_mtp_layers", "num_nextn_predict_layers", "mtp_num_hidden_layers")
USUAL_TYPES = {"layer_types": "full_attention", "mlp_layer_types": "sparse"}
OTHER_WEIGHTS = (".bin", ".gguf")  # from which transformers reads no head
QUANTIZED = re.compile(r"\.(qweight|weight_packed|weight_scale\w*|\w+_scales)$")


class NoHead(Exception):
    """A checkpoint's head can't be used. The message says why."""


class Head(MtpModel):  # type: ignore[misc]
    """Token i comes with `previous[i]`, the hidden state before it. The wanted rows' own are left in `latest`."""

    previous: Tensor
    latest: Tensor

    def reserve(self, tokens: int) -> None:
        """Buffers, since a graph reads and writes fixed addresses. For the start-up checks, all rows are alike."""
        weight = self.layers[0].get_parameter("hnorm.weight")
        row = torch.randn(len(weight), generator=torch.Generator().manual_seed(0), device="cpu")
        self.previous = row.to(weight).repeat(tokens, 1)
        self.latest = torch.zeros_like(self.previous)

    @property
    def hidden_cache(self) -> LayerCache:
        """What the served model keeps for it."""
        return LayerCache("latent", 1, self.previous.shape[1], self.previous.dtype, device=self.previous.device)

    def forward(
        self,
        input_ids: Tensor,
        position_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        use_cache: bool = False,
        logits_to_keep: Tensor | None = None,
        **arguments: Any,
    ) -> CausalLMOutput:
        count = input_ids.shape[1]
        if position_ids is None:
            position_ids = torch.arange(count, device=input_ids.device)[None]
        hidden = self.forward_layer(0, self.previous[None, :count], position_ids + 1, None, input_ids, **arguments)
        if logits_to_keep is not None:
            hidden = hidden[:, logits_to_keep]
        self.latest[: hidden.shape[1]] = hidden[0]
        return CausalLMOutput(logits=self._project_to_logits(hidden))

    def create_masks_for_mtp_layer(self, layer_idx: int, inputs_embeds: Tensor, *_: Any) -> Any:
        """Without the positions, from which transformers would take a flat batch for packed sequences."""
        return super().create_masks_for_mtp_layer(layer_idx, inputs_embeds, None, None)


def head_tensors(config: Any, folder: Path) -> list[str] | None:
    """Their names in the checkpoint, which often lacks the head that its config states. None if it is not here yet."""
    text = config.get_text_config(decoder=True)
    if not any(getattr(text, name, None) for name in COUNTS):
        return []
    if (index := folder / "model.safetensors.index.json").is_file():
        names = list(json.loads(index.read_bytes())["weight_map"])
    elif (single := folder / "model.safetensors").is_file():
        with safe_open(single, "pt") as file:
            names = file.keys()
    else:
        return [] if any(path.suffix in OTHER_WEIGHTS for path in folder.iterdir()) else None
    return [name for name in names if re.search(_pattern(text), name)]


def empty_head(model: Any) -> Head:
    try:
        with init_empty_weights():
            return Head(_stating_one_layer(model), 1)
    except Exception as error:
        raise NoHead(f"transformers can't build it ({describe(error)})") from error


def load_head(model: Any, names: list[str], device: torch.device) -> Head:
    """From the tensors of these `names`. It shares the model's embeddings and output layer, packed or not."""
    if any(map(QUANTIZED.search, names)):  # transformers would take the levels for weights
        raise NoHead("its weights are quantised")
    if hasattr(model.get_decoder(), "hyper_connection_mixer"):
        raise NoHead("it has hyper-connections")
    try:
        head: Any = MtpModel.from_pretrained(_stating_one_layer(model), device_map={"": device})
    except Exception as error:
        raise NoHead(f"transformers can't load it ({describe(error)})") from error
    head.__class__ = Head  # only now, since transformers finds a checkpoint's names by the class's own
    return head.eval()  # type: ignore[no-any-return]


def _pattern(text: Any) -> str:
    """The names of its first layer's tensors: as a layer after the last, or under a name of their own."""
    return rf"(^|\.)layers\.{text.num_hidden_layers}\.|(^|\.)mtp[._]"


def _stating_one_layer(model: Any) -> Any:
    """A view of the model, with what `MtpModel` asks of one. Its own patterns fit only published sizes."""
    view = copy.copy(model)
    view.config = copy.deepcopy(model.config)
    text = view.config.get_text_config(decoder=True)
    text.num_mtp_layers = 1
    for name, usual in USUAL_TYPES.items():
        if getattr(text, name, None) is not None:
            setattr(text, f"mtp_{name}", (getattr(text, f"mtp_{name}", None) or [usual])[:1])
    view._keys_to_ignore_on_load_unexpected = [_pattern(text)]
    return view
