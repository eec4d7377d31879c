"""Reads what sentence-transformers saves beside a model: its pooling, later layers, length limit and prompt."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from workers.common.errors import StartupError
from workers.common.settings import Task

# Each mode with the flag that older files use for it, in the order in which their vectors are joined.
POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
LAYERS = ("Dense", "LayerNorm", "Normalize", "Dropout")
OPTION_FILES = [
    f"sentence_{name}_config.json"
    for name in ("bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet")
]
# Options that change how the model or its tokenizer is called.
UNSUPPORTED_OPTIONS = (
    *("model_args", "model_kwargs", "config_args", "config_kwargs"),
    *("tokenizer_args", "processor_kwargs", "processing_kwargs", "query_expansion"),
)


@dataclass(frozen=True)
class RecipeModule:
    """One entry of modules.json, with its own folder's config."""

    kind: str
    folder: Path
    config: dict[str, Any]


@dataclass(frozen=True)
class Recipe:
    """How sentence-transformers turns a model's hidden states into its output."""

    pooling: list[str] = field(default_factory=list)  # empty if the model doesn't say
    layers: list[RecipeModule] = field(default_factory=list)  # those after the pooling
    max_length: int | None = None
    lower_case: bool = False
    prompt: str = ""
    dimensions: int | None = None  # keep only this many


def saved_as(folder: Path) -> str | None:
    """The class of sentence-transformers that saved this model, if one did."""
    if not (folder / "modules.json").is_file():
        return None
    return str(_read(folder / "config_sentence_transformers.json").get("model_type", "SentenceTransformer"))


def read_recipe(folder: Path, task: Task) -> Recipe:
    """A folder's recipe. Anything that would make Baton's vectors differ from sentence-transformers' is refused."""
    kind = saved_as(folder)
    if kind is None or (task == "embed") == (kind == "CrossEncoder"):  # --task has put it to another use
        return Recipe()
    try:
        return _recipe(folder, task)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise StartupError(
            f"The sentence-transformers files in {folder} are damaged ({error!r}). Save or download the model again."
        ) from error


def _recipe(folder: Path, task: Task) -> Recipe:
    first, *layers = [_layer(folder, entry) for entry in _read(folder / "modules.json")]
    if first.kind != "Transformer" or first.folder != folder:
        raise unsupported(f"a first module, {first.kind}, that is not a Transformer in the model's own folder")
    options: dict[str, Any] = next((_read(folder / name) for name in OPTION_FILES if (folder / name).is_file()), {})
    if name := next((name for name in UNSUPPORTED_OPTIONS if options.get(name)), None):
        raise unsupported(f"the option {name}")
    if "message" in options.get("modality_config", {}):
        raise unsupported("a chat template around its inputs")
    general = _read(folder / "config_sentence_transformers.json")
    prompt = general["prompts"][general["default_prompt_name"]] if general.get("default_prompt_name") else ""

    pooling = []
    if task == "embed":
        if not layers or layers[0].kind != "Pooling":
            raise unsupported(f"{layers[0].kind if layers else 'nothing'} in place of a Pooling module")
        pooling = _pooling(layers.pop(0), prompt)
    for layer in layers:
        names = {layer.config.get(key) for key in ("module_input_name", "module_output_name")}
        if task != "embed" or layer.kind not in LAYERS or names - {None, "sentence_embedding"}:
            raise unsupported(f"the module {layer.kind} in {layer.folder.name}")
    lower_case = bool(options.get("do_lower_case"))
    return Recipe(pooling, layers, options.get("max_seq_length"), lower_case, prompt, general.get("truncate_dim"))


def unsupported(what: str) -> StartupError:
    return StartupError(
        f"This sentence-transformers model has {what}, which Baton can't honour. Choose a model that is a "
        f"Transformer, then Pooling, then any of {', '.join(LAYERS)}; a reranker must be a Transformer alone."
    )


def _layer(folder: Path, entry: dict[str, Any]) -> RecipeModule:
    name = entry["type"]
    kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name
    return RecipeModule(kind, folder / entry["path"], _read(folder / entry["path"] / "config.json"))


def _pooling(layer: RecipeModule, prompt: str) -> list[str]:
    config = layer.config
    if not config:
        raise StartupError(f"{layer.folder / 'config.json'} is missing. Copy the model's subfolders too.")
    stated = config.get("pooling_mode") or [mode for mode, flag in POOLING_FLAGS.items() if config.get(flag)]
    modes = [stated] if isinstance(stated, str) else stated or ["mean"]
    if unknown := [mode for mode in modes if mode not in POOLING_FLAGS]:
        raise unsupported(f"the pooling mode {unknown[0]!r}")
    if prompt and not config.get("include_prompt", True):
        raise unsupported("a default prompt that its pooling leaves out")
    return modes


def _read(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes()) if path.is_file() else {}
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {path}: {error}. Save or download the model again.") from None
