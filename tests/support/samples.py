"""Tiny checkpoints that other people's tools wrote, as `tests/workers/checkpoint/samples/make.py` has them do."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.devices import load_model
from tests.support.engines import request, run
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.model.quantized import QuantizedLinear

SAMPLES = Path(__file__).parents[1] / "workers/checkpoint/samples"
LOGITS = load_file(SAMPLES / "logits.safetensors")  # after the prompt's last token
PROMPT = LOGITS.pop("prompt").tolist()


def sample(name, scratch):
    """What to give as MODEL. A folder is copied, and given a tokenizer."""
    if not (SAMPLES / name).is_dir():
        return min(SAMPLES.glob(f"{name}-00001-*.gguf"), default=SAMPLES / f"{name}.gguf")
    folder = shutil.copytree(SAMPLES / name, scratch / name)
    sentencepiece_tokenizer().save_pretrained(folder)
    return folder


def unpacked(name, path):
    """transformers' model with plain linear layers, which PEFT can adapt, once it has given the writer's logits."""
    model = load_model(path, eager=True).model
    for key, packed in [each for each in model.named_modules() if isinstance(each[1], QuantizedLinear)]:
        model.set_submodule(key, plain := torch.nn.Linear(packed.in_features, packed.out_features))
        plain.weight.data, plain.bias = packed.unpack(torch.arange(packed.out_features)), packed.bias
    table = model.get_input_embeddings()(torch.arange(model.config.vocab_size)).detach()
    model.set_input_embeddings(torch.nn.Embedding.from_pretrained(table))
    # A GGUF file moves rows and columns, and an adapter was trained on the original's order.
    torch.testing.assert_close(model(torch.tensor([PROMPT])).logits[0, -1], LOGITS[name], atol=0.01, rtol=0)
    return model


def last_step(service):
    """The event of one token after the prompt."""
    return run(service.engine, request(PROMPT, 1, logprobs=5))[0]


def assert_writers_logprobs(event, name, tolerance=0.01):
    expected, ((_, top),) = LOGITS[name].log_softmax(0), event["logprobs"]
    assert len(top) == 5
    assert [each for _, each in top] == pytest.approx([expected[at].item() for at, _ in top], abs=tolerance)
