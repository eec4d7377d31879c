"""Starts a tiny random model of every causal architecture in transformers, and compares it with `generate()`.

Name some model types to try only those. It fails unless each is matched or refused.
"""

import gc
import multiprocessing
import os
import tempfile
import time
import traceback
import warnings
from collections import Counter
from multiprocessing.connection import Connection
from typing import Any

import click
import psutil
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

from benchmarks.tiny_configs import tiny_config
from tests.support.engines import request, run
from tests.support.models import random_prompt
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model import startup
from workers.model.probe import describe
from workers.plan import plan
from workers.plan.estimate import estimate

# With their answers, these end before, across and past the tiny windows. They run together, in steps of 20 tokens.
PROMPTS = [random_prompt(length, seed) for seed, length in enumerate((3, 20, 45))]
ANSWER = 8
TOLERANCE = 2e-3  # of a logprob
MAX_WEIGHTS = 100e6
FAULTS = ("crashes", "differs", "not built", "no reference")
UNBUILDABLE = ("gemma3n", "musicgen", "musicgen_melody")  # one needs timm, and the others write sound

Answer = tuple[list[int], torch.Tensor]  # its ids, and the logprobs that each was chosen from
Verdict = tuple[str, str]  # and the details


def save_random(model_type: str, folder: str) -> Any:
    """Returns the model as transformers reads it back. One that can see is saved whole, as it would be published."""
    sentencepiece_tokenizer().save_pretrained(folder)
    if model_type in UNBUILDABLE:
        tiny_config(model_type).save_pretrained(folder)
        return None
    sees = model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    auto = AutoModelForImageTextToText if sees else AutoModelForCausalLM
    with torch.device("meta"):
        if (count := auto.from_config(tiny_config(model_type)).num_parameters()) > MAX_WEIGHTS:
            raise ValueError(f"it still has {count:,} weights")
    torch.manual_seed(0)
    model = auto.from_config(tiny_config(model_type), dtype=torch.float32)
    for each in model.parameters():
        if each.is_floating_point() and each.numel() and each.min() == each.max():  # or biases and gates do nothing
            each.data += 0.1 * torch.randn_like(each)
    model.save_pretrained(folder)
    return auto.from_pretrained(folder, attn_implementation="eager")


def generated(model: Any, prompt: list[int], **options: Any) -> Answer:
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=ANSWER,
        do_sample=False,
        eos_token_id=None,
        forced_eos_token_id=None,
        output_logits=True,
        return_dict_in_generate=True,
        **options,
    )
    return output.sequences[0, -ANSWER:].tolist(), torch.cat(output.logits).float().log_softmax(-1)


def mismatch(event: Any, answer: Answer) -> str | None:
    ids, logprobs = answer
    for step, (token, (logprob, _)) in enumerate(zip(event["ids"], event["logprobs"], strict=True)):
        error = max(abs(logprob - float(logprobs[step, each])) for each in (token, ids[step]))
        if not error <= TOLERANCE:
            return f"token {step + 1} is off by {error:.2g}"
        if token != ids[step]:  # a tie, after which the two can't be compared
            break
    return None


def judge(model_type: str, folder: str) -> Verdict:
    try:
        model = save_random(model_type, folder)
    except Exception as error:
        traceback.print_exc()
        return "not built", describe(error)
    try:
        (launch,) = plan([ModelSettings(model=folder, devices="cpu", step_tokens=20)], alone=True)
        service = startup.start(launch)
    except StartupError as refusal:
        traceback.print_exc()
        return "refused", str(refusal).replace(folder, "It")
    deployment = service.handshake.deployment
    if service.handshake.task != "generate":
        return "differs", f"It is served with --task {service.handshake.task}."
    events = run(service.engine, *(request(prompt, ANSWER, logprobs=0) for prompt in PROMPTS))
    if errors := [event["error"] for event in events if "error" in event]:
        return "crashes", errors[0]
    details = "; ".join([deployment.runner_reason, *deployment.warnings])
    if deployment.runner == "paged":
        planned = estimate(launch).placement.uses["cpu"].token_bytes
        if planned != (real := sum(layer.token_bytes for layer in service.engine.runner.paged.layers)):
            details += f"; a token takes {real} bytes, and `baton doctor` expects {planned}"
    try:
        fault = _fault(model, events)
    except Exception as error:
        fault = f"it raises {describe(error)}"
    if not fault:
        return deployment.runner, details
    try:
        if _fault(model, events, **{"use_mems" if model_type == "xlnet" else "use_cache": False}):
            return "differs", f"{fault}; {details}"
    except Exception as error:
        traceback.print_exc()
        return "no reference", f"It starts, but generate() raises {describe(error)}"
    return "matched without a cache", f"generate() is wrong with its cache: {fault}; {details}"


def _fault(model: Any, events: list[Any], **options: Any) -> str | None:
    answers = [generated(model, prompt, **options) for prompt in PROMPTS]
    return next(filter(None, map(mismatch, events, answers)), None)


def child(model_type: str, folder: str, verbose: bool, pipe: Connection) -> None:
    if not verbose:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    os.dup2(2, 1)  # some models print
    try:
        with torch.no_grad():
            pipe.send(judge(model_type, folder))
    except Exception as error:
        traceback.print_exc()
        pipe.send(("crashes", describe(error)))


def judge_apart(model_type: str, seconds: float, memory: float, verbose: bool) -> Verdict:
    """In a fork of this process, which has done the imports."""
    ours, theirs = multiprocessing.Pipe(duplex=False)
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=child, args=(model_type, folder, verbose, theirs))
        process.start()
        theirs.close()
        deadline, watched = time.monotonic() + seconds, psutil.Process(process.pid)
        try:
            while not ours.poll(0.1):
                if time.monotonic() > deadline or watched.memory_info().rss > memory * 2**30:
                    return "crashes", f"It took over {seconds:g} s or {memory:g} GiB."
            return ours.recv()
        except EOFError:
            return "crashes", "Its process died."
        finally:
            process.kill()
            process.join()


@click.command(help=__doc__)
@click.argument("model_types", nargs=-1)
@click.option("--seconds", default=120.0, show_default=True, help="The most for each.")
@click.option("--memory", default=3.0, show_default=True, help="The most GiB for each.")
@click.option("--verbose", is_flag=True, help="Show logs and tracebacks.")
def main(model_types: tuple[str, ...], seconds: float, memory: float, verbose: bool) -> None:
    torch.set_num_threads(1)  # a pool of threads would not survive a fork
    warnings.simplefilter("ignore")
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # every child inherits the imports and kernels that this needs
        judge("llama", folder)
    gc.freeze()
    counts: Counter[str] = Counter()
    print("| Model type | Result | Details |\n|---|---|---|", flush=True)
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        verdict, details = judge_apart(model_type, seconds, memory, verbose)
        counts[verdict] += 1
        print(f"| {model_type} | {verdict} | {' '.join(details.split())} |", flush=True)
    print(f"\ntransformers {transformers.__version__}:", ", ".join(f"{n} {name}" for name, n in counts.most_common()))
    raise SystemExit(any(counts[each] for each in FAULTS))


if __name__ == "__main__":
    main()
