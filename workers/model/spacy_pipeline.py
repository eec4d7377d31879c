"""Serves a spaCy pipeline as a tagger that reads text. Where other models count tokens, it counts characters."""

import hashlib
import importlib
import logging
from typing import Any

import orjson
import spacy
import thinc.api
import torch
from spacy.pipeline import Lemmatizer

from workers.checkpoint import spacy_files
from workers.checkpoint.fingerprint import begin_hashing, files_unchanged
from workers.checkpoint.hub import Snapshot
from workers.common.errors import StartupError
from workers.common.settings import SamplingDefaults
from workers.common.units import format_size
from workers.devices import budget, inventory
from workers.devices.usage import DeviceMonitor
from workers.engine.encoder import Batcher, EncoderEngine, Failure, JobInput
from workers.engine.service import Service
from workers.protocol.deployment import Deployment, Share
from workers.protocol.launch import Launch
from workers.protocol.messages import EncoderInfo, Frame, Handshake, TokenizerInfo

log = logging.getLogger("baton")

WINDOW = 10_000  # characters; a step's memory and time grow with it
SAMPLE = "Ada Lovelace read this sentence in London before Baton read any of yours."
NO_TOKENIZER = TokenizerInfo(
    backend=None, options={}, prefix_ids=[], suffix_ids=[], turn_end=None, pieces=[], special_ids=[], strips_space=False
)


class SpacyRunner:
    """Runs a pipeline's batches. One that fails is run again a text at a time."""

    def __init__(self, nlp: Any) -> None:
        self.nlp = nlp

    def run(self, batch: list[JobInput]) -> list[bytes | Failure]:
        try:
            return [*self.entities([item.input.text for item in batch])]
        except torch.AcceleratorError:
            raise  # the device is in an unknown state, so the process must end
        except Exception as error:
            if len(batch) == 1:
                log.exception("The pipeline failed on a text of %d characters", batch[0].length)
                return [Failure(f"The pipeline failed with {type(error).__name__}. The worker's log says where.")]
        return [output for item in batch for output in self.run([item])]

    def entities(self, texts: list[str]) -> list[bytes]:
        for _, component in self.nlp.pipeline:
            if isinstance(component, Lemmatizer):
                component.cache.clear()  # which the memory zone doesn't
        with self.nlp.memory_zone():  # or the vocabulary would keep every word that it ever saw
            docs = self.nlp.pipe(texts, batch_size=len(texts))
            return [orjson.dumps([(span.label_, span.start_char, span.end_char) for span in doc.ents]) for doc in docs]


def start(launch: Launch) -> Service:
    settings, device = launch.settings, launch.settings.devices
    if launch.cores:
        torch.set_num_threads(min(len(launch.cores), torch.get_num_threads()))
    if refusal := shortage(launch):
        raise StartupError(refusal)
    _use_device(launch)
    with files_unchanged(launch):
        nlp = load(launch)
        fingerprint = _fingerprint(launch)
    runner, window = SpacyRunner(nlp), settings.max_context or min(WINDOW, nlp.max_length)
    runner.entities([SAMPLE[:window]])

    max_batch, step = (64, 4096) if device == "cpu" else (256, 32768)  # an encoder's, at four characters a token
    step = settings.step_tokens or step
    engine = EncoderEngine(Batcher(settings.max_batch or max_batch, step, step // 8), runner)
    size = Snapshot(launch.folder, None).weight_bytes
    handshake = Handshake(
        fingerprint=fingerprint,
        legacy_fingerprint=fingerprint,
        task="tag",
        encoder=EncoderInfo(frame=Frame(ids=[Frame.FIRST]), prompt="", width=0, labels=[], activation="none"),
        reads_text=True,
        vocab_size=0,
        max_context=window,
        stop_ids=[],
        sampling=SamplingDefaults(),
        deployment=Deployment(
            device_map={"": launch.label},
            dtype="float32",
            weight_bytes=size,
            placement=[Share(device=launch.label, modules=", ".join(nlp.pipe_names), weight_bytes=size)],
            runner="spacy",
            runner_reason=f"tag: spaCy {spacy.about.__version__}; each character counts as a token",
            warnings=launch.warnings,
        ),
    )
    return Service(engine, handshake, None, NO_TOKENIZER.model_dump_json(), DeviceMonitor(launch))


def load(launch: Launch, weights: bool = True) -> Any:
    """The pipeline, checked. Without `weights`, it has only its components."""
    name, context = launch.settings.model, launch.settings.max_context
    try:
        module = importlib.import_module(name) if spacy_files.package(name) else None  # it may register components
        if weights:
            nlp = module.load() if module else spacy.load(launch.folder)
        else:
            nlp = spacy.util.load_model_from_config(spacy.util.load_config(launch.folder / "config.cfg"))
    except (ImportError, OSError, ValueError) as error:
        needs = ", ".join(spacy_files.read_meta(launch.folder).get("requirements", ())) or "its components' packages"
        cause = str(error).strip().partition("\n")[0]
        raise StartupError(f"spaCy can't load {name}. Check its files, and install {needs}. {cause}") from error
    if not any(_sets_entities(nlp, each) for each in nlp.pipe_names):
        raise StartupError(
            f"{name} finds no entities: none of its components ({', '.join(nlp.pipe_names)}) assigns doc.ents. "
            "Serve a pipeline with ner or entity_ruler, or declare that in your own component's `assigns`."
        )
    if context and context > nlp.max_length:
        raise StartupError(f"--max-context may be at most {nlp.max_length} for {name}. It reads longer texts in parts.")
    return nlp


def shortage(launch: Launch) -> str | None:
    """Why the pipeline does not fit its device, judged by the size of its files."""
    settings, size = launch.settings, Snapshot(launch.folder, None).weight_bytes
    device = inventory.describe(settings.devices)
    if device.problem:
        return f"torch can't use {launch.label}: {device.problem}. Run `baton doctor`, or add --devices cpu."
    if size <= (room := budget.budget(device, settings, launch.memory.get(device.name))):
        return None
    return (
        f"{settings.model} has {format_size(size)} of weights, and may use {format_size(room)} of {launch.label}. "
        "Free some memory, raise --max-memory, or choose other --devices."
    )


def _use_device(launch: Launch) -> None:
    """Before loading, and on the engine's thread: thinc keeps its choice of device for each thread."""
    if (device := torch.device(launch.settings.devices)).type == "cpu":
        thinc.api.require_cpu()
        return
    try:
        thinc.api.require_gpu(device.index or 0)
    except ValueError as error:
        raise StartupError(
            f"spaCy can't use {launch.label}: {error}. Install the CuPy that fits torch's CUDA, or add --devices cpu."
        ) from None
    thinc.api.use_pytorch_for_gpu_memory()  # two pools would each hold memory that the other needs


def _sets_entities(nlp: Any, name: str) -> bool:
    """A span ruler does so only on request, and doesn't declare it."""
    return "doc.ents" in nlp.get_pipe_meta(name).assigns or getattr(nlp.get_pipe(name), "annotate_ents", False)


def _fingerprint(launch: Launch) -> str:
    package = spacy_files.package(launch.settings.model)
    code = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sorted(package.rglob("*.py"))] if package else []
    data = [each.result() for each in begin_hashing(launch)]
    return hashlib.sha256(" ".join(["spacy", *data, *code]).encode()).hexdigest()[:16]
