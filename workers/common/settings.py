"""How to run one model. Each field is also a flag, a `BATON_*` variable and a key in the config file."""

import json
import re
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator

from workers.common.errors import StartupError
from workers.common.units import parse_limit, parse_size

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
KV_DIR_SIZE = 16 << 30

_DEVICE = re.compile(r"cpu|mps|(cuda|xpu)(:\d+)?")
_DTYPES = {"fp32": "float32", "f32": "float32", "bf16": "bfloat16", "fp16": "float16", "f16": "float16"}

Task = Literal["generate", "embed", "rerank", "classify", "tag"]
TokenId = Annotated[int, Field(ge=0)]
Size = Annotated[int, BeforeValidator(parse_size)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]  # 0 and -1 both mean no limit
RepetitionPenalty = Annotated[float, Field(ge=0.01, le=100)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class Settings(BaseModel):
    """The base of every group of settings: frozen, with unknown keys refused, and field docstrings as help."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)


class SamplingFields(BaseModel):
    """The sampling values that a client's request may state, and so may a model or the server's configuration."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None


class SamplingDefaults(SamplingFields, Settings):
    """What a request gets for the values that it leaves out."""


class ModelSettings(Settings):
    """One model's settings: which files, under which names, on which devices and within which limits."""

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A model's name on huggingface.co, its folder, or a GGUF file. NAME:Q4_K_M chooses among GGUF files."""
    name: str | None = Field(default=None, min_length=1)
    """The name that clients ask for. Default: MODEL as given."""
    aliases: list[str] = []
    """Other names that clients may use."""
    revision: str | None = None
    """A branch, tag or commit of the model."""
    adapter: str | None = Field(default=None, min_length=1)
    """A PEFT adapter's name or folder, merged into the model as it loads."""
    lora: dict[str, str] = {}
    """A LoRA adapter to serve beside the model, under a name of its own: NAME=PATH. It may be repeated."""
    lora_memory: Size | None = None
    """Memory kept from the KV cache for --lora adapters, like 1GiB. Default: twice the size of their files."""
    trust_remote_code: bool = False
    """Run the Python code in the model's repository."""
    task: Task | None = None
    """generate, embed, rerank, classify or tag. Default: what the model's config says."""
    tokenizer: str | None = None
    """A model name or folder to take the tokenizer from. Default: MODEL."""
    chat_template: str | None = None
    """A Jinja chat template, or a file that holds one. Default: the model's, or else a plain one."""
    stop_ids: list[TokenId] | None = None
    """The token ids that end an answer. Default: the model's."""
    bos_id: TokenId | None = None
    """The token id that begins every prompt. Default: the tokenizer's."""
    pad_id: TokenId | None = None
    """The token id that pads an encoder's batches. Default: the model's."""
    runner: Literal["auto", "paged", "per-sequence"] = "auto"
    """paged is the fast one, and per-sequence runs any model; auto checks which fits."""
    eager: bool = False
    """Run on plain torch, without Baton's own kernels or CUDA graphs."""
    speculate: bool = True
    """Guess tokens from the text so far, in steps that have room to check them. Default: on."""
    draft: str | None = Field(default=None, min_length=1)
    """A small model with the same vocabulary, to guess tokens. Default: the checkpoint's multi-token head, if any."""
    draft_quantize: Literal["int8", "int4"] | None = None
    """Quantise the draft model's weights, to int8 or int4. Answers stay the same."""
    devices: str = "auto"
    """A comma separates workers and a plus joins one worker's devices: auto, cuda:0,cuda:1, cuda:0+cuda:1, cpu,cpu."""
    split: Literal["layers", "tensor"] = "layers"
    """How joined devices share a model: layers gives each some layers, and tensor a part of every layer."""
    device_map: dict[str, str] | Literal["auto"] | None = None
    """Where modules go, like model.layers.0=cpu,lm_head=disk or the same in JSON; auto offloads what doesn't fit."""
    quantize: Literal["int8", "int4"] | None = None
    """Quantise the weights as they load, to int8 or int4."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The type of weights and KV cache: float32, bfloat16, float16, or auto for the fastest that is safe here."""
    max_memory: int | float | dict[str, int | float] | None = None
    """The most that a worker may use of each device: 20GiB, 80%, or cuda:0=20GiB,cuda:1=80%."""
    kv_memory: Size | None = None
    """The size of each worker's KV cache, like 2GiB. Default: what fits, and on a CPU at most 4 GiB."""
    kv_dtype: Literal["auto", "int8"] = "auto"
    """The type of the KV cache: auto for the model's, or int8, which holds about twice the tokens of 16 bits."""
    kv_dir: str | None = Field(default=None, min_length=1)
    """A folder in which cached prefixes outlive their worker. Workers and models can share it."""
    kv_dir_size: Size | None = None
    """The most that --kv-dir holds, for all its workers together. Default: 16GiB."""
    max_context: int | None = Field(default=None, ge=2)
    """The most tokens in a prompt and its answer together. Default: the model's limit."""
    max_images: int = Field(default=32, ge=0)
    """The most images in a request to a vision model. With 0, it takes none."""
    max_image_tokens: int = Field(default=4096, ge=1)
    """The most tokens for one image. A picture that would take more is scaled down."""
    max_batch: int | None = Field(default=None, ge=1)
    """The most sequences that a worker runs at once. Default: 64 on a CPU, 256 on a GPU."""
    step_tokens: int | None = Field(default=None, ge=1)
    """The most tokens in one step; longer prompts are read in chunks. Default: 256 on a CPU, 2048 on a GPU;
    for encoders, 1024 and 8192."""
    step_timeout: float = Field(default=300, gt=0)
    """Seconds that one step may take before the worker counts as stuck."""
    idle_timeout: float = Field(default=0, ge=0)
    """Seconds without a request, after which the model gives back its memory until the next. Models with one take
    turns where they don't fit together. Default: 0, for never."""
    sampling: SamplingDefaults = SamplingDefaults()
    """Defaults for requests, as JSON: {"temperature": 0.7}. They go before the model's own."""

    @property
    def served_name(self) -> str:
        return self.name or self.model

    @property
    def device_groups(self) -> list[list[str]]:
        """One list of devices for each worker."""
        return [group.split("+") for group in self.devices.split(",")]

    @property
    def mapped_gpus(self) -> list[str]:
        """The GPUs that the device map names."""
        places = self.device_map.values() if isinstance(self.device_map, dict) else ()
        return [place for place in dict.fromkeys(places) if place not in ("cpu", "disk")]

    def for_draft(self) -> "ModelSettings | None":
        """The draft model's settings: how to run is as for this model, and what names its files is not."""
        shared = {"trust_remote_code", "runner", "eager", "devices", "dtype", "kv_dtype", "max_batch", "step_tokens"}
        own = {"model": self.draft, "quantize": self.draft_quantize, "speculate": False, "max_images": 0}
        return self.model_validate(self.model_dump(include=shared) | own) if self.draft else None

    @field_validator("devices", mode="before")
    @classmethod
    def _tidy_devices(cls, value: object) -> str:
        text = "".join((",".join(map(str, value)) if isinstance(value, list) else str(value)).lower().split())
        if text == "auto":
            return text
        groups = [[_device(name, "auto alone, or ") for name in group.split("+")] for group in text.split(",")]
        for group in groups:
            if len({name.partition(":")[0] for name in group}) > 1:
                raise ValueError(f"{'+'.join(group)} joins unlike devices; to offload to the CPU use --device-map")
            if "cpu" not in group and len(set(group)) < len(group):
                raise ValueError(f"{'+'.join(group)} names a GPU twice")
        return ",".join("+".join(group) for group in groups)

    @field_validator("device_map", mode="before")
    @classmethod
    def _tidy_device_map(cls, value: object) -> object:
        if value is None or value == "auto":
            return value
        table = _table(value)
        places = {name: str(place).strip().lower() for name, place in ({"": value} if table is None else table).items()}
        return {name: place if place == "disk" else _device(place, "disk, ") for name, place in places.items()} or None

    @field_validator("lora", mode="before")
    @classmethod
    def _tidy_lora(cls, value: object) -> object:
        if (table := _table(value)) is None or not all(name and path for name, path in table.items()):
            raise ValueError("give each adapter a name and a path, as NAME=PATH or in a table")
        return table

    @field_validator("max_memory", mode="before")
    @classmethod
    def _tidy_max_memory(cls, value: object) -> object:
        if (table := _table(value)) is not None:
            return {_device(name.lower()): parse_limit(limit) for name, limit in table.items()}
        return None if value is None else parse_limit(value)

    @field_validator("quantize", "draft_quantize", "kv_dtype", mode="before")
    @classmethod
    def _tidy_quantize(cls, value: object) -> object:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("kv_dir_size")
    @classmethod
    def _needs_kv_dir(cls, value: int | None, info: ValidationInfo) -> int | None:
        if value and not info.data.get("kv_dir"):
            raise ValueError("it limits --kv-dir, so give that too")
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _tidy_dtype(cls, value: object) -> str:
        text = str(value).strip().lower().removeprefix("torch.")
        return _DTYPES.get(text, text)


def check_stays_awake(settings: ModelSettings, command: str) -> None:
    """Refuse --idle-timeout where the gateway doesn't start the workers."""
    if settings.idle_timeout:
        raise StartupError(
            f"{command} can't take --idle-timeout: a model sleeps by ending its process, and only `baton serve` can "
            "start the next. Use that, or pass --idle-timeout 0."
        )


def _device(name: str, others: str = "") -> str:
    name = f"cuda:{name}" if name.isdigit() else name  # as in transformers' device maps
    if not _DEVICE.fullmatch(name):
        raise ValueError(f"{name!r} is not a device; use {others}cpu, cuda:N, xpu:N or mps")
    return f"{name}:0" if name in ("cuda", "xpu") else name


def _table(value: object) -> dict[str, object] | None:
    """A table, from a config file, JSON or `a=b,c=d`. TOML nests the keys that have dots, which is undone here."""
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = json.loads(value)
        except ValueError as error:
            raise ValueError(f"this is not JSON: {error}") from None
    elif isinstance(value, str) and "=" in value:
        pairs = [pair.rpartition("=") for pair in value.split(",") if pair.strip()]
        return {key.strip(): each for key, _, each in pairs}
    if not isinstance(value, dict):
        return None
    table: dict[str, object] = {}
    for key, each in value.items():
        inner = _table(each) if isinstance(each, dict) else None
        table |= {str(key): each} if inner is None else {f"{key}.{name}": leaf for name, leaf in inner.items()}
    return table
