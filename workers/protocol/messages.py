"""The messages between the gateway and a worker."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, TypedDict

from pydantic import BaseModel, Field

from workers.protocol.deployment import Deployment
from workers.protocol.settings import (
    Penalty,
    Probability,
    RepetitionPenalty,
    SamplingDefaults,
    Task,
    Temperature,
    TopK,
)

VERSION = 1  # raise it when an older gateway or worker would misread a message

State = Literal["loading", "ready", "draining", "down"]
Finish = Literal["stop", "length"]
Activation = Literal["softmax", "sigmoid", "none"]
Logprob = tuple[float, list[tuple[int, float]]]  # a token's log-probability, and the likeliest ids with theirs


class Sampling(BaseModel):
    temperature: Temperature = 1
    top_p: Probability = 1
    top_k: TopK = 0
    min_p: Probability = 0
    repetition_penalty: RepetitionPenalty = 1
    frequency_penalty: Penalty = 0
    presence_penalty: Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int = 0


class GenerateRequest(BaseModel):
    """POST /generate: one choice of one prompt. The reply is a stream of `Event`s; hanging up cancels it."""

    prompt: list[int] = Field(min_length=1)
    generated: list[int] = []  # the answer so far, when another worker began it
    max_tokens: int = Field(ge=0)  # `generated` counts towards this and `min_tokens`
    min_tokens: int = 0
    stop_ids: list[int] = []
    sampling: Sampling = Sampling()
    choice: int = Field(default=0, ge=0, lt=2**32)
    logprobs: int | None = Field(
        default=None, ge=0, le=20
    )  # how many alternatives to give; None for no logprobs at all
    score_prompt: bool = False  # give logprobs for the prompt too
    fingerprint: str | None = None  # refuse if another model now lives at this address
    grammar: str | None = None  # in llguidance's Lark; the whole answer follows it, and may stop only where it does
    tenant: str = ""  # under contention, tenants share the worker's tokens by weight
    weight: float = Field(default=1, gt=0)
    cache_salt: str = ""  # only requests with the same salt share cached prefixes
    alone: bool = False  # it may have killed workers, so nothing shares a step with it until it has a new token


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

    ids: list[int] = Field(min_length=1)
    types: list[int] = []  # token_type_ids; empty if the model takes none


class InferRequest(BaseModel):
    """POST /infer, for an encoder. Hanging up drops the inputs that have not run."""

    inputs: list[Input] = Field(min_length=1)
    dimensions: int | None = Field(default=None, ge=1)  # shorten each embedding to this many
    tenant: str = ""
    weight: float = Field(default=1, gt=0)
    fingerprint: str | None = None


class InferReply(BaseModel):
    """An output is little-endian float32 in base64: a vector, logits, or each token's label and its probability."""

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
    frame: Frame
    prompt: str  # goes before every text, or a reranker's query
    width: int  # an embedding's dimensions, or the number of labels
    labels: list[str]
    activation: Activation  # what turns a classifier's logits into scores


class Stats(BaseModel):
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
    state: State
    stats: Stats = Stats()
    devices: list[DeviceUse] = []


class Handshake(BaseModel):
    """GET /handshake. Workers with the same fingerprint can continue each other's answers."""

    fingerprint: str
    task: Task = "generate"
    encoder: EncoderInfo | None = None  # for every other task
    vocab_size: int
    max_context: int
    stop_ids: list[int]
    sampling: SamplingDefaults
    continues_prompt: bool = True  # False for an encoder-decoder, whose answer is a text of its own
    deployment: Deployment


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


class EncodeRequest(BaseModel):
    """POST /encode: a text, or a chat to put through the template. The reply is a list of ids."""

    text: str = ""
    messages: list[dict[str, Any]] | None = None
    template_kwargs: dict[str, Any] = {}
    max_context: int | None = None  # a prompt that is far longer is refused without being tokenised whole
