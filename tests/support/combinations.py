"""Each kind of checkpoint with every feature on at once, held to transformers' and PEFT's logprobs."""

import re
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torchao.quantization import Int8Tensor, PerRow

from tests.support.architectures import save
from tests.support.drafts import guess_freely
from tests.support.engines import run
from tests.support.int8_cache import round_cache
from tests.support.loras import asking, save_lora
from tests.support.samples import PROMPT, sample, unpacked
from tests.support.vision import PICTURES, own_inputs, place_images, save_seeing
from workers.model import experts

ANSWER, CUT = 10, 4  # tokens: of an answer, and of it when its worker is lost
PATTERN = "[a-z]{3}[0-9]{40}"
ADAPTER = "team"


class Checkpoint(NamedTuple):
    path: Path
    model: Any  # transformers' own, with the values that the files hold
    processor: Any = None
    settings: dict = {}  # noqa: RUF012


def plain(name, folder):
    return Checkpoint(folder, save(folder, name))


def seeing(model_type, folder):
    return Checkpoint(folder, *save_seeing(folder, model_type))


def written(name, folder):
    folder.mkdir()
    return Checkpoint(path := sample(name, folder), unpacked(name, path))


def in_int8(make, folder):
    """`--quantize`, with torchao's rounding for the answer."""
    checkpoint = make(folder)
    model = checkpoint.model.requires_grad_(False)
    matrices = [each.weight for each in model.modules() if isinstance(each, torch.nn.Linear)]
    for module in experts.find(model).values():
        matrices += [each for name in experts.stack_names(module) for each in experts.matrices(module, name)]
    for matrix in matrices:
        matrix.copy_(Int8Tensor.from_hp(matrix, PerRow()).dequantize())
    return checkpoint._replace(settings={"quantize": "int8"})


CHECKPOINTS = {
    "dense": partial(plain, "Llama"),
    "experts": partial(plain, "Qwen3-MoE"),
    "latent experts": partial(plain, "GLM-4.7-Flash"),
    "mamba experts": partial(plain, "Granite 4"),
    "images": partial(seeing, "qwen3_vl"),
    "windows images": partial(seeing, "gemma3"),
    "hybrid experts images": partial(seeing, "qwen3_5_moe"),
    "int8 experts": partial(in_int8, partial(plain, "Qwen3-MoE")),
    "int8 hybrid images": partial(in_int8, partial(seeing, "qwen3_5")),
    "awq": partial(written, "awq"),
    "act-order": partial(written, "act-order-4"),
    "gptq experts": partial(written, "gptq-moe"),
    "w4a16": partial(written, "w4a16"),
    "w8a8": partial(written, "w8a8"),
    "fp8": partial(written, "fp8"),
    "mxfp4": partial(written, "mxfp4"),
    "gguf": partial(written, "llama3"),
    "gguf experts": partial(written, "qwen3-moe"),
    "gguf hybrid experts": partial(written, "qwen3.5-moe"),
}


class Case(NamedTuple):
    """One request. Together they pair adapters, grammars and images."""

    adapter: str | None
    grammar: bool
    image: bool


class Combination:
    """A checkpoint with 8-bit KV, a draft, a cache on disk and, unless it is split by tensor, an adapter and images."""

    def __init__(self, name, folder, split=False):
        path, model, processor, own = CHECKPOINTS[name](folder / "model")
        self.path, self.models = path, {None: model}
        self.settings = own | {"kv_dtype": "int8", "draft": str(path), "kv_dir": str(folder / "kv")}
        self.settings |= {"kv_memory": 2**23, "max_context": 256, "step_tokens": 48, "max_batch": 4}
        round_cache(model)
        if not split:
            targets = r"(?!.*(visual|vision)).*\.(q_proj|q_b_proj|o_proj|out_proj)"
            self.models[ADAPTER] = save_lora(model, folder / ADAPTER, target_modules=targets)
            self.settings["lora"] = {ADAPTER: str(folder / ADAPTER)}
        self.inputs = {False: {"input_ids": torch.tensor([PROMPT])}}
        if processor and not split:
            content = [{"type": "image"}, {"type": "text", "text": "What is this? " * 5}]
            self.inputs[True] = dict(own_inputs(processor, [{"role": "user", "content": content}], PICTURES[:1]))
        self.cases = [Case(each, held, image) for each in self.models for held in (0, 1) for image in self.inputs]

    def work(self, earlier=None):
        """What a worker does: a function of its service, for any process. With `earlier`, it takes those over."""
        prompts = {image: inputs["input_ids"][0].tolist() for image, inputs in self.inputs.items()}
        return partial(_answer, self.cases, prompts, earlier)

    def check(self, first, second):
        """`second` took over from `first` on a new service."""
        assert first.accepted and second.deployment["runner"] == "paged" and second.deployment["kv_dtype"] == "int8"
        for case, event, text, rest in zip(self.cases, first.events, first.texts, second.events, strict=True):
            expected = self._logprobs(case, case.adapter, event["ids"])
            served = torch.tensor([value for value, _ in event["logprobs"]])
            own = expected[range(ANSWER), event["ids"]]
            assert (served - own).abs().mean() < 0.02, case  # a key between two levels can go to either
            if case.grammar:
                assert re.fullmatch("[a-z]{3}[0-9]+", text), (case, text)
            else:
                assert (expected.amax(1) - own).max() < 0.1, f"{case} is not greedy"
            if case.adapter:
                assert (
                    served - self._logprobs(case, None, event["ids"])[range(ANSWER), event["ids"]]
                ).abs().max() > 0.1
            assert rest["ids"] == event["ids"][CUT:], case
        assert second.loaded, "nothing came from the disk"

    @torch.inference_mode()
    def _logprobs(self, case, adapter, ids):
        inputs = dict(self.inputs[case.image])
        rests = {"input_ids": ids, "attention_mask": [1] * ANSWER, "token_type_ids": [0] * ANSWER}
        for name, rest in (rests | {"mm_token_type_ids": [0] * ANSWER}).items():
            if name in inputs:
                inputs[name] = torch.cat([inputs[name], torch.tensor([rest])], 1)
        return self.models[adapter](**inputs, use_cache=False).logits[0, -ANSWER - 1 : -1].log_softmax(-1)


class Outcome(NamedTuple):
    events: list
    texts: list
    accepted: int  # of the draft's guesses
    loaded: int  # tokens from the disk
    deployment: dict


def _answer(cases, prompts, earlier, service):
    asked = []
    for at, case in enumerate(cases):
        fields = {"grammar": f"start: /{PATTERN}/", "temperature": 1, "seed": at} if case.grammar else {}
        fields |= {"generated": earlier.events[at]["ids"][:CUT]} if earlier else {}
        images = place_images(service, prompts[case.image], [0] * case.image)
        asked.append(asking(service, case.adapter, prompts[case.image], ANSWER, logprobs=0, images=images, **fields))
    events = run(guess_freely(service.engine), *asked, constrain=service.constrain, adapters=service.adapters)
    assert not [each for each in events if "error" in each], events
    texts, stats = [service.tokenizer.decode(each["ids"]) for each in events], service.engine.stats
    deployment = service.handshake.deployment.model_dump()
    return Outcome(events, texts, stats.model_accepted_tokens, stats.kv_dir_loaded_tokens, deployment)
