"""What a model is for, and which of transformers' classes loads it."""

from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto import modeling_auto as known

from workers.checkpoint.recipe import read_recipe, saved_as
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings, Task

HEADS: dict[Task, str] = {
    "rerank": "ForSequenceClassification",
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
}
UNSERVED_HEADS = ("ForMaskedLM", "ForPreTraining", "ForQuestionAnswering", "ForMultipleChoice")
T5_FAMILY = ("t5", "mt5", "umt5", "t5gemma")  # their encoders load without the decoder
LOADED_WHOLE = ("emu3",)  # their causal class can't find its weights in the checkpoint


def detect_task(config: Any, folder: Path, settings: ModelSettings) -> Task:
    """The model's task. No weights are read, so a model that can't do its task is refused at once."""
    architecture = (config.architectures or [""])[0]
    task = settings.task or _stated_task(config, architecture, folder, settings.model)
    if problem := _obstacle(task, config, architecture):
        raise StartupError(f"{settings.model} can't be served with --task {task}: {problem}.")
    if task != "generate":
        read_recipe(folder, task)
    return task


def has_tower(config: Any, folder: Path) -> bool:
    """Whether it is a vision model, with the file that says how to prepare its images."""
    prepared = any((folder / name).is_file() for name in ("preprocessor_config.json", "processor_config.json"))
    is_known = config.model_type in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    return prepared and is_known and hasattr(config, "vision_config") and not config.is_encoder_decoder


def auto_class(task: Task, config: Any, sees: bool = False) -> Any:
    if sees:
        return transformers.AutoModelForImageTextToText
    if task == "generate":
        if config.is_encoder_decoder:
            return transformers.AutoModelForSeq2SeqLM
        # Multimodal: its text part is served.
        if config.model_type not in known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES or config.model_type in LOADED_WHOLE:
            if config.model_type in known.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
                return transformers.AutoModelForImageTextToText
            if config.model_type in known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES:  # where the audio ones are
                return transformers.AutoModelForSeq2SeqLM
        return transformers.AutoModelForCausalLM
    if task == "embed":
        return transformers.AutoModelForTextEncoding if config.model_type in T5_FAMILY else transformers.AutoModel
    return getattr(transformers, f"AutoModel{HEADS[task]}")


def _stated_task(config: Any, architecture: str, folder: Path, name: str) -> Task:
    if kind := saved_as(folder):
        if kind != "CrossEncoder":
            return "embed"
        if not architecture.endswith(HEADS["rerank"]):
            return "rerank"  # to be refused, with the reason
    if architecture.endswith(HEADS["tag"]):
        return "tag"
    if architecture.endswith(HEADS["classify"]):
        return "rerank" if config.num_labels == 1 else "classify"
    if architecture.endswith(UNSERVED_HEADS):
        raise StartupError(
            f"{name} is a {architecture}, and Baton has no route for that head. "
            "Use a fine-tuned model, or add --task embed to serve the mean of its hidden states."
        )
    if _only_encodes(config) or architecture.endswith("EncoderModel"):
        return "embed"
    # A decoder that was saved without its head can still generate, if the head is its input embeddings.
    headless = architecture == known.MODEL_MAPPING_NAMES.get(config.model_type) and not config.is_encoder_decoder
    headless = headless and not architecture.endswith("ForConditionalGeneration")  # Llama 4 has no class without one
    return "embed" if headless and not getattr(config, "tie_word_embeddings", False) else "generate"


def _only_encodes(config: Any) -> bool:
    decodes = config.is_encoder_decoder or getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    return config.model_type in known.MODEL_FOR_MASKED_LM_MAPPING_NAMES and not decodes


def _obstacle(task: Task, config: Any, architecture: str) -> str | None:
    if task == "generate" and _only_encodes(config):
        return "it is an encoder, which writes no text. Leave out --task"
    if task == "embed" and config.is_encoder_decoder and config.model_type not in T5_FAMILY:
        return f"the only encoder-decoders that embed are {', '.join(T5_FAMILY)}. Choose another model"
    if task in HEADS and architecture and not architecture.endswith(HEADS[task]):
        # transformers would make up a random head, and its answers would look real.
        return f"it is a {architecture}, and has no trained head for that. Choose a ...{HEADS[task]} model"
    if task == "rerank" and config.num_labels > 2:
        return f"it has {config.num_labels} labels, and a reranker has one or two. Use --task classify"
    return None
