"""Whether a model's tower is used, decided at start-up by trying it."""

import base64
import io
from pathlib import Path
from typing import Any

import torch
from PIL import Image as Picture

from workers.model.vision.processor import load_processor
from workers.model.vision.tower import Tower
from workers.protocol.messages import Image

TRIAL_SIZE = (64, 48)


def find_tower(model: Any, device: torch.device, folder: Path, max_tokens: int) -> Tower:
    """Raises whatever keeps the model from taking an image. The tower itself isn't run, which can take a minute."""
    tower = Tower(model, device, load_processor(folder, model.config.model_type), max_tokens)
    Picture.new("RGB", TRIAL_SIZE).save(file := io.BytesIO(), "PNG")
    tokens = tower.tokens(data := base64.b64encode(file.getvalue()).decode())
    if tower.has_grid:
        tower.positions(tokens.ids, [Image(data=data, digest="", **tokens.model_dump(exclude={"ids"}))])
    return tower
