"""Random models at real widths in bfloat16, and how their answers are judged.

Rounding makes two right answers part ways, so transformers is given Baton's own tokens, and logprobs are compared.
Its float32 is the truth, and its bfloat16 shows how much error rounding explains on this device.
"""

import gc
import random
from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, TemperatureLogitsWarper, TopPLogitsWarper

from benchmarks import random_models
from benchmarks.random_models import QWEN3_SAMPLING
from tests.gpu.machine import DEVICE, assert_tuned, require_cuda, sized
from tests.support.engines import request, run, start_service

VOCAB_SIZE = 151936
TOP = QWEN3_SAMPLING["top_k"]
SETTINGS = {"dtype": "bfloat16", "kv_memory": "512MiB", "max_batch": 256}
CHUNK = 512  # in float32, SDPA may hold every score of a pass at once
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]  # it plans each shape


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    ids: list[int]
    top: list[list[tuple[int, float]]]  # at each token, the likeliest ids with their logprobs


def save_wide(folder, shape="qwen3-8b", **changes):
    """Two layers of a real model's shape."""
    require_cuda()
    config = random_models.make_config(sized(shape, "qwen3-tiny"), num_hidden_layers=2, **changes)
    config.initializer_range = 1.28 / config.hidden_size**0.5  # at any width, as the usual 0.02 is at 4,096
    model = random_models.make_model(config, DEVICE)
    # Flat attention would hide a wrong key among thousands, and flat logits would leave top-p nothing to cut.
    for name, weight in model.named_parameters():
        if name.endswith(("q_norm.weight", "model.norm.weight")):
            weight.data.fill_(3)
    random_models.save(model, folder)
    del model
    release()
    return folder


def start_wide(folder, **settings):
    service = start_service(folder, devices=DEVICE, **SETTINGS | settings)
    assert_tuned(service.handshake.deployment.model_dump())
    return service.engine


def serve_arguments(folder, devices=DEVICE):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SETTINGS.items()]
    return ["serve", folder, "--name=wide", f"--devices={devices}", *flags]


def release():
    gc.collect()
    if DEVICE != "cpu":
        torch.accelerator.empty_cache()


def wide_prompt(length, seed):
    return random.Random(seed).choices(range(3, VOCAB_SIZE), k=length)


def generate(engine, prompts, count, **sampling):
    """The answers to prompts that are submitted together."""
    requests = [request(prompt, count, logprobs=TOP, seed=seed, **sampling) for seed, prompt in enumerate(prompts)]
    answers = []
    for prompt, event in zip(prompts, run(engine, *requests), strict=True):
        assert "error" not in event, event["error"]
        assert len(event["ids"]) == count
        answers.append(Answer(prompt, event["ids"], [top for _, top in event["logprobs"]]))
    return answers


def read_stream(prompt, chunks, vocabulary):
    """The answer in the chunks of a completion that asked for logprobs."""
    ids, top = [], []
    for logprobs in filter(None, (choice["logprobs"] for chunk in chunks for choice in chunk["choices"])):
        ids += [vocabulary[word.strip()] for word in logprobs["tokens"]]
        for words in logprobs["top_logprobs"]:
            top.append([(vocabulary[word.strip()], value) for word, value in words.items()][:TOP])
    return Answer(prompt, ids, top)


@torch.inference_mode()
def reference(folder, dtype, answers):
    """For each answer, transformers' logprobs of the ids in its `top`: [tokens, TOP]."""
    options = {"dtype": dtype, "device_map": DEVICE, "use_kernels": False, "experts_implementation": "eager"}
    model, results = AutoModelForCausalLM.from_pretrained(folder, **options), []
    for answer in answers:
        tokens, cache, found = torch.tensor(answer.prompt + answer.ids[:-1], device=DEVICE), None, []
        wanted = torch.tensor([[index for index, _ in top] for top in answer.top], device=DEVICE)
        first = len(answer.prompt) - 1  # the position whose logits give the first token
        for start in range(0, len(tokens), CHUNK):
            with sdpa_kernel(WITHOUT_CUDNN):
                output = model.model(tokens[None, start : start + CHUNK], cache=cache, use_cache=True)
            cache, hidden = output.cache, output.last_hidden_state[0, max(0, first - start) :]
            rows = wanted[max(0, start - first) :][: len(hidden)]
            found.append(model.lm_head(hidden).float().log_softmax(-1).gather(1, rows).cpu())
        results.append(torch.cat(found))
    del model, output, cache
    release()
    return results


def assert_within_rounding(served, rounded, exact):
    """Each is a list with a tensor for each request. Returns the errors, in words."""

    def measure(results):
        """The median error, which a token that rounding sent to another expert can't move; the worst request's mean;
        and the largest."""
        errors = [(result - truth).abs() for result, truth in zip(results, exact, strict=True)]
        every = torch.cat([each.flatten() for each in errors])
        return torch.stack([every.median(), torch.stack([each.mean() for each in errors]).max(), every.max()])

    found, usual = measure(served), measure(rounded)
    names = ("median", "worst request", "peak")
    figures = ", ".join(f"{name} {a:.3f} ({b:.3f})" for name, a, b in zip(names, found, usual, strict=True))
    figures += "; transformers' bfloat16 in brackets"
    assert (found <= torch.tensor([2, 3, 4]) * usual).all(), f"off by more than rounding: {figures}"
    return figures


def assert_logprobs_match(folder, answers):
    """Returns the errors, in words."""
    served = [torch.tensor([[value for _, value in top] for top in answer.top]) for answer in answers]
    rounded, exact = (reference(folder, dtype, answers) for dtype in (torch.bfloat16, torch.float32))
    return assert_within_rounding(served, rounded, exact)


def assert_greedy(answers):
    for answer in answers:
        for token, top in zip(answer.ids, answer.top, strict=True):
            assert dict(top).get(token) == top[0][1], f"{token} is not the likeliest of {top}"


def assert_sampled_as_qwen3(answers):
    """The tokens are draws from what transformers' warpers make of the logprobs that came with them."""
    pairs = [pair for answer in answers for pair in zip(answer.ids, answer.top, strict=True)]
    values = torch.tensor([[value for _, value in top] for _, top in pairs], dtype=torch.float64)
    # Logits tie in bfloat16, so a token is known by its value. One that isn't listed can only tie with the last.
    drawn = torch.tensor([dict(top).get(token, top[-1][1]) for token, top in pairs], dtype=torch.float64)

    def chances(top_p):
        scaled = TemperatureLogitsWarper(QWEN3_SAMPLING["temperature"])(None, values)
        return TopPLogitsWarper(top_p)(None, scaled).softmax(-1)

    # The slack is for ties at the last of the top k, which add to the total that top-p is a share of.
    lowest = values.masked_fill(chances(QWEN3_SAMPLING["top_p"] + 0.01) == 0, torch.inf).amin(-1)
    assert (outside := int((drawn < lowest).sum())) == 0, f"{outside} of {len(drawn)} tokens lie outside top-p"
    weights = chances(QWEN3_SAMPLING["top_p"])
    mean = (weights * values).sum(-1)
    score = (drawn - mean).sum() / (weights * (values - mean[:, None]) ** 2).sum().sqrt()
    assert abs(score) < 5, f"the tokens' mean logprob is {score:.1f} standard errors from what sampling would give"
