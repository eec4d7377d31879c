"""transformers' processor, for images alone. Its parts for video and sound need packages that Baton does without."""

import importlib
import sys
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from transformers import AutoImageProcessor, ProcessorMixin
from transformers.models.auto.processing_auto import PROCESSOR_MAPPING_NAMES
from transformers.utils.import_utils import is_torchvision_available


def load_processor(folder: Path, model_type: str) -> Any:
    usual = _processor_class(model_type)
    overrides = {"check_argument_for_proper_class": lambda *_: None, "__repr__": object.__repr__}
    lenient: Any = type(usual.__name__, (usual,), overrides)
    parts = {name: SimpleNamespace() for name in usual.get_attributes() if "tokenizer" not in name}
    # Pillow's even where torchvision is installed, so that every worker sees the same pixels.
    parts["image_processor"] = AutoImageProcessor.from_pretrained(folder, backend="pil")
    return lenient.from_pretrained(folder, **parts)


def _processor_class(model_type: str) -> type[ProcessorMixin]:
    """From its own file: without torchvision, transformers offers only a stand-in for some that work."""
    name = PROCESSOR_MAPPING_NAMES.get(model_type)
    if name == "PixtralProcessor" and not is_torchvision_available():  # it imports one function that both files have
        file = "transformers.models.pixtral.image_processing_{}pixtral"
        sys.modules[file.format("")] = importlib.import_module(file.format("pil_"))
    for family in (each for each, own in PROCESSOR_MAPPING_NAMES.items() if own == name):
        with suppress(ModuleNotFoundError, AttributeError):
            found: type[ProcessorMixin] = getattr(
                importlib.import_module(f"transformers.models.{family}.processing_{family}"), name or ""
            )
            return found
    raise LookupError(f"transformers has no processor for {model_type}")
