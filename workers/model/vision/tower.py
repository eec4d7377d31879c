"""A model's vision tower: an image's tokens, and what the text model is to read in their place.

Families differ in how they call their towers, but all end by handing embeddings to a text model. So the whole model
is run on one image's tokens, and stopped there. Later, the same hook puts those embeddings into a step.
"""

import threading
from typing import Any, NamedTuple

import torch
from PIL import ImageOps
from PIL.Image import Image as Picture
from torch import Tensor, nn

from workers.model.probe import describe
from workers.model.vision.pictures import BadImage, decode
from workers.protocol.messages import Image, ImageTokens

KEPT_BYTES = 256 * 2**20  # of embeddings, on the host; a cached prefix may end inside an image
MOST_SCALINGS = 8  # some processors' sizes go in steps, and some have only one
ENLARGING = ("Idefics3Processor", "SmolVLMProcessor")  # they bring any picture to their longest edge
TEXT_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}
DEEP = "deepstack_visual_embeds"  # Qwen3-VL adds more of an image to its first layers


class Embedded(NamedTuple):
    """An image's own tokens, which may have others between them, such as the ends of rows."""

    offsets: Tensor  # [N]: from its first token
    embeddings: Tensor  # [N, 1 + the layers that get more, width]


class _Reached(Exception):
    """Ends a forward pass at the text model, with its arguments."""


class Tower:
    """`tokens` may be called from any thread."""

    def __init__(self, model: Any, device: torch.device, processor: Any, max_tokens: int) -> None:
        self.model = model
        self.token_id: int = model.config.image_token_id
        self.placeholder: int = processor.tokenizer.convert_tokens_to_ids(processor.image_token)
        self.has_grid = hasattr(model.model, "get_rope_index")  # its positions are a time, a row and a column
        self.looks_ahead = _looks_ahead(model.config)
        self._device = device
        self._processor = processor
        self._max_tokens = max_tokens
        self._kept: dict[str, Embedded] = {}  # least recently used first
        self._lock = threading.Lock()  # the stages of a sharded model run in threads
        model.get_decoder().register_forward_pre_hook(_before_text_model, with_kwargs=True)

    def tokens(self, data: str) -> ImageTokens:
        """Raises BadImage."""
        inputs = self._inputs(data)
        ids = inputs["input_ids"][0].tolist()
        start, stop = ids.index(self.token_id), len(ids) - ids[::-1].index(self.token_id)
        grid = inputs["image_grid_thw"][0].tolist() if self.has_grid else []
        return ImageTokens(ids=ids, start=start, stop=stop, grid=grid, whole=self.looks_ahead is not None)

    def embed(self, image: Image) -> Embedded:
        with self._lock:
            embedded = self._kept.pop(image.digest) if image.digest in self._kept else self._run(image.data)
            self._kept[image.digest] = embedded
            while len(self._kept) > 1 and sum(each.embeddings.nbytes for each in self._kept.values()) > KEPT_BYTES:
                del self._kept[next(iter(self._kept))]
            return embedded

    def positions(self, prompt: list[int], images: list[Image]) -> Tensor:
        """[3, the prompt's length], for a model that `has_grid`."""
        ids = torch.tensor([prompt], device="cpu")
        kinds = torch.zeros_like(ids)
        for image in images:
            kinds[0, image.start : image.stop] = 1
        grids = torch.tensor([image.grid for image in images], device="cpu")
        positions: Tensor = self.model.model.get_rope_index(ids, mm_token_type_ids=kinds, image_grid_thw=grids)[0]
        return positions[:, 0]

    def _inputs(self, data: str) -> dict[str, Any]:
        """A tower's time can grow with the square of the tokens, and Qwen's files allow 16,384: minutes on a CPU."""
        picture, scale = decode(data), 1.0
        for attempt in range(MOST_SCALINGS):
            inputs = self._process(picture, scale)
            if (count := inputs["input_ids"].shape[1]) <= self._max_tokens:
                return inputs
            scale *= 0.98**2**attempt * (self._max_tokens / count) ** 0.5  # ever more boldly, to get past a step
            if scale * min(picture.size) < 1:
                break
        limit = f"--max-image-tokens is {self._max_tokens}"
        raise BadImage(f"It takes {count} tokens even when scaled down, and {limit}. Raise that.")

    def _process(self, picture: Picture, scale: float) -> dict[str, Any]:
        processor = self._processor
        options: dict[str, Any] = {"add_special_tokens": False, "return_tensors": "pt"}
        if scale < 1 and type(processor).__name__ in ENLARGING:
            options["size"] = {"longest_edge": round(scale * processor.image_processor.size["longest_edge"])}
        elif scale < 1:
            picture = ImageOps.scale(picture, scale)
        try:
            return dict(processor(text=[processor.image_token], images=[[picture]], **options))
        except (ValueError, ZeroDivisionError) as error:
            size = f"{picture.width} by {picture.height}"
            raise BadImage(f"This model can't take one of {size} pixels ({describe(error)}). Resize it.") from None

    @torch.inference_mode()
    def _run(self, data: str) -> Embedded:
        inputs, device = self._inputs(data), self._device
        ids = inputs["input_ids"]
        pixels = {name: each for name, each in inputs.items() if name not in TEXT_INPUTS and isinstance(each, Tensor)}
        pixels = {name: x.to(device, self.model.dtype if x.is_floating_point() else None) for name, x in pixels.items()}
        positions = torch.arange(ids.shape[1], device=device)[None]
        try:
            self.model(input_ids=ids.to(device), position_ids=positions, use_cache=False, stop_early=True, **pixels)
        except _Reached as reached:
            (given,) = reached.args
        else:
            raise ValueError("it passes no extra arguments on to its text model")
        rows = (ids[0] == self.token_id).nonzero()[:, 0]
        levels = [given["inputs_embeds"][0].cpu()[rows], *(each.cpu() for each in given.get(DEEP) or ())]
        return Embedded(rows - rows[0], torch.stack(levels, 1))


def _looks_ahead(config: Any) -> str | None:
    """The layers in which an image's tokens see all of the image, and not only what comes before them."""
    if config.model_type == "gemma3":
        return "all"
    return "windowed" if getattr(config.get_text_config(), "use_bidirectional_attention", None) == "vision" else None


def _before_text_model(module: nn.Module, inputs: Any, arguments: dict[str, Any]) -> None:
    if arguments.get("stop_early"):
        raise _Reached(arguments)
    if (images := getattr(arguments.get("paged"), "images", None)) is None:
        return
    text = arguments["inputs_embeds"]
    rows, (first, *deeper) = images.rows.to(text.device), images.embeddings.to(text.device).unbind(1)
    arguments["inputs_embeds"] = text.index_copy(1, rows, first[None])
    if deeper:
        is_image = text.new_zeros(text.shape[:2], dtype=torch.bool).index_fill_(1, rows, True)
        arguments |= {DEEP: deeper, "visual_pos_masks": is_image}
