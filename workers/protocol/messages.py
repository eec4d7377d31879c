"""The messages between the gateway and a worker."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypedDict

from pydantic import AliasChoices, BaseModel, Field

from workers.common.encoding import EncodeRequest as EncodeRequest  # POST /encode; the gateway encodes one itself too
from workers.common.settings import (
    Penalty,
    Probability,
    RepetitionPenalty,
    SamplingDefaults,
    Task,
    Temperature,
    TopK,
)
from workers.common.units import format_size
from workers.protocol.deployment import Deployment

VERSION = 1  # raise it when an older gateway or worker would misread a message
ABANDON_SECONDS = 30  # a worker drops a connection, and so its sequence, after this long without a sign of its peer
TEXT_ONLY = "it reads only text"  # why most models take no images
MAX_LOGPROBS = 20  # alternatives to a token

State = Literal["loading", "ready", "draining", "down"]
Finish = Literal["stop", "length"]
Activation = Literal["softmax", "sigmoid", "none"]
Logprob = tuple[float, list[tuple[int, float]]]  # a token's log-probability, and the likeliest ids with theirs


class Sampling(BaseModel):
    """How one answer's tokens are drawn, with every default filled in."""

    temperature: Temperature = 1
    top_p: Probability = 1
    top_k: TopK = 0
    min_p: Probability = 0
    repetition_penalty: RepetitionPenalty = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int = 0

    @property
    def penalised(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class ImagePlace(BaseModel):
    """Where an image's own tokens are among some ids."""

    start: int = Field(ge=0)
    stop: int
    grid: list[int] = []  # its patches in time, height and width, for a model whose positions follow them
    whole: bool = False  # its tokens see each other, so no step may end among them


class ImageRequest(BaseModel):
    """POST /image, whose reply is `ImageTokens`."""

    data: str  # a file, in base64
    tenant: str = ""
    fingerprint: str | None = None


class ImageTokens(ImagePlace):
    """What stands in a prompt for the placeholder that a template prints."""

    ids: list[int]


class Image(ImagePlace):
    """An image in a prompt."""

    data: str
    digest: str  # names the data, in the hashes of its pages too


class GenerateRequest(BaseModel):
    """POST /generate: one choice of one prompt. The reply is a stream of `Event`s; hanging up cancels it."""

    prompt: list[int] = Field(min_length=1)
    images: list[Image] = []  # in order; only for a worker whose handshake has `vision`
    generated: list[int] = []  # the answer so far, when another worker began it
    max_tokens: int = Field(ge=0)  # `generated` counts towards this and `min_tokens`
    min_tokens: int = 0
    stop_ids: list[int] = []
    sampling: Sampling = Sampling()
    choice: int = Field(default=0, ge=0, lt=2**32)
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)  # how many alternatives; None for no logprobs
    score_prompt: bool = False  # give logprobs for the prompt too
    fingerprint: str | None = None  # refuse if another model now lives at this address
    adapter: str = ""  # the digest of a LoRA adapter that the worker holds
    grammar: str | None = None  # in llguidance's Lark; the whole answer follows it, and may stop only where it does
    tenant: str = ""  # under contention, tenants share the worker's tokens by weight
    weight: float = Field(default=1, gt=0)
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    alone: bool = False  # it may have killed workers, so nothing shares a step with it until it has a new token

    @property
    def cache_scope(self) -> str:
        """Only requests with the same scope share cached prefixes."""
        return f"{self.cache_salt} {self.adapter}" if self.adapter else self.cache_salt


class Event(TypedDict, total=False):
    """What happened to a sequence since its last event. The last one has `finish`, `error` or `moved`."""

    ids: list[int]
    logprobs: list[Logprob]
    finish: Finish
    error: str
    moved: bool  # the worker is draining, and another is to go on with the answer
    # In the first event only:
    prompt_logprobs: list[Logprob]  # from the prompt's second token on
    cached_tokens: int
    queue_seconds: float


def merge(event: Event, later: Event) -> None:
    """Fold a later event of the same sequence into `event`."""
    ids = event.get("ids", []) + later.get("ids", [])
    logprobs = event.get("logprobs", []) + later.get("logprobs", [])
    event.update(later)
    event["ids"] = ids
    if logprobs:
        event["logprobs"] = logprobs


class Input(BaseModel):
    """One input of an encoder, special tokens included."""

    ids: list[int] = []
    types: list[int] = []  # token_type_ids; empty if the model takes none
    text: str = ""  # in place of ids, for a worker whose handshake has `reads_text`

    @property
    def length(self) -> int:
        return len(self.ids) + len(self.text)


class InferRequest(BaseModel):
    """POST /infer, for an encoder. Hanging up drops the inputs that have not run."""

    inputs: list[Input] = Field(min_length=1)
    dimensions: int | None = Field(default=None, ge=1)  # shorten each embedding to this many
    tenant: str = ""
    weight: float = Field(default=1, gt=0)
    fingerprint: str | None = None


class InferReply(BaseModel):
    """The reply to POST /infer.

    An output is little-endian float32 in base64: a vector, logits, or each token's label and its probability.
    For an input of text it is JSON in base64: each entity's label, start and end.
    """

    outputs: list[str] = []
    queue_seconds: float = 0
    error: str | None = None
    failed: int = 0  # the input that the error is about


class Frame(BaseModel):
    """The special tokens around an encoder's text or pair, with a slot for each text: [CLS] FIRST [SEP]."""

    FIRST: ClassVar[int] = -1
    SECOND: ClassVar[int] = -2

    ids: list[int]
    types: list[int] = []

    @property
    def size(self) -> int:
        """How many tokens it adds."""
        return sum(index >= 0 for index in self.ids)

    def fill(self, first: Sequence[int], second: Sequence[int] = ()) -> Input:
        parts = [{self.FIRST: first, self.SECOND: second}.get(index, [index]) for index in self.ids]
        types = [kind for kind, part in zip(self.types, parts, strict=False) for _ in part]
        return Input(ids=[index for part in parts for index in part], types=types)


class EncoderInfo(BaseModel):
    """What the gateway needs to build an encoder's inputs and to read its outputs."""

    frame: Frame
    prompt: str  # goes before every text, or a reranker's query
    width: int  # an embedding's dimensions, or the number of labels
    labels: list[str]
    activation: Activation  # what turns a classifier's logits into scores


class Stats(BaseModel):
    """An engine's load now, and its totals since it started."""

    running: int = 0
    waiting: int = 0
    seats: int = 0  # how many sequences it can run at once
    kv_usage: float = 0  # the share of pages that sequences hold; idle cached pages count as free
    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_queries: int = 0  # in tokens, like the hits
    prefix_hits: int = 0
    preemptions: int = 0
    out_of_memory: int = 0  # steps
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    model_guessed_tokens: int = 0  # those of them that a draft model or a multi-token head made
    model_accepted_tokens: int = 0
    kv_dir_loaded_tokens: int = 0
    kv_dir_written_bytes: int = 0
    kv_dir_used_bytes: int = 0  # by all workers, when this one last wrote
    kv_dir_errors: int = 0


class DeviceUse(BaseModel):
    """One of a worker's devices, now. None stands for what this kind of device can't tell."""

    device: str  # as the user knows it
    used_bytes: int | None = None
    total_bytes: int | None = None
    utilization: float | None = None  # from 0 to 1


class Health(BaseModel):
    """GET /health, with status 200 only when the state is `ready`."""

    protocol: int = VERSION
    instance: str  # new at every start
    pid: int
    names: list[str]  # the served name, then its aliases
    adapters: list[str] = []  # the names of those that it starts with
    state: State
    stats: Stats = Stats()
    devices: list[DeviceUse] = []


class VisionInfo(BaseModel):
    """Of a model that takes images."""

    placeholder: int  # the token that its template prints for one
    max_images: int


class AdapterInfo(BaseModel):
    """A LoRA adapter that a worker holds."""

    digest: str  # of its weights and scales. A worker can continue its answers only with the same digest
    size: int  # in bytes
    folder: str = ""
    warnings: list[str] = []

    def describe(self, name: str) -> list[str]:
        return [f"adapter {name}: {format_size(self.size)}", *(f"WARNING: {each}" for each in self.warnings)]


class AdaptersRequest(BaseModel):
    """POST /adapters, from the worker's own supervisor. The reply has an `AdapterInfo` for each name in `load`."""

    load: dict[str, str] = {}  # paths, by name. All are loaded, or none
    release: list[str] = []  # digests. Their answers that have begun go on


class Handshake(BaseModel):
    """GET /handshake. Workers with the same fingerprint can continue each other's answers."""

    fingerprint: str = Field(validation_alias=AliasChoices("fingerprint_v2", "fingerprint"))
    legacy_fingerprint: str | None = None  # what a worker of an earlier release calls the same files; None from one
    task: Task = "generate"
    encoder: EncoderInfo | None = None  # for every other task
    reads_text: bool = False  # a spaCy pipeline, which has no token ids; `max_context` counts characters
    vocab_size: int
    max_context: int
    stop_ids: list[int]
    sampling: SamplingDefaults
    continues_prompt: bool = True  # False for an encoder-decoder, whose answer is a text of its own
    vision: VisionInfo | None = None
    blind_reason: str = TEXT_ONLY  # if it has no `vision`
    checked: str | None = None  # names what has passed the start-up checks, if its next start may skip them
    adapters: dict[str, AdapterInfo] = {}  # those that it starts with, by name
    deployment: Deployment

    def for_wire(self) -> dict[str, Any]:
        """A gateway of an earlier release reads only `fingerprint`, and compares it with its own workers'."""
        names = {"fingerprint": self.legacy_fingerprint or self.fingerprint, "fingerprint_v2": self.fingerprint}
        return self.model_dump(mode="json") | names


class TokenizerInfo(BaseModel):
    """GET /tokenizer. It is large, so the gateway asks once for each fingerprint."""

    backend: str | None  # tokenizer.json; None if only the worker can run this tokenizer, behind POST /encode
    options: dict[str, Any]  # for PreTrainedTokenizerFast: named special tokens and the chat template
    prefix_ids: list[int]  # what surrounds a plain prompt, such as a BOS
    suffix_ids: list[int]
    turn_end: str | None  # set for the plain template, which writes no special tokens: the text that ends an answer
    pieces: list[str]  # each id's bytes, as Latin-1
    special_ids: list[int]
    strips_space: bool  # whether a text's first token loses its leading space, as in SentencePiece


class DrainRequest(BaseModel):
    """POST /drain: a gateway's order to a worker that has had SIGTERM.

    A worker can't know whether another could go on with its answers, but a gateway does. So it only reports `draining`
    and refuses new work. `stay` makes it take work a moment more. A gateway moves its own answers by hanging up; only
    those of release 0.1 send `hand_over`, which ends every gateway's streams with `moved`.

    `exit` needs no signal. It is a supervisor's order to its own idle worker, whose model is going to sleep.
    """

    action: Literal["hand_over", "stay", "exit"]
