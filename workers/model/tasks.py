"""What a model is for, and which of transformers' classes loads it."""

from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from workers.protocol.settings import ModelSettings, Task


def detect_task(config: Any, folder: Path, settings: ModelSettings) -> Task:
    return "generate"


def auto_class(task: Task, config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM
