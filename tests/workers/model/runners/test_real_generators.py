"""Real checkpoints, through a server and the OpenAI SDK, against transformers."""

import pytest
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer, pipeline

from tests.support.servers import Server

pytestmark = pytest.mark.slow

FLOAT32 = ("--devices", "cpu", "--dtype", "float32")


def complete(server, model, prompts):
    reply = server.client.completions.create(model=model, prompt=prompts, max_tokens=16, temperature=0)
    return [choice.text for choice in reply.choices]


def test_distilgpt2():
    name = "distilbert/distilgpt2"
    prompts = ["The lighthouse keeper opened the door and", "def add(a, b):", "In 1969,"]
    reference = pipeline("text-generation", name, device="cpu")
    options = {"do_sample": False, "max_new_tokens": 16, "return_full_text": False}
    expected = [reference(each, clean_up_tokenization_spaces=False, **options)[0]["generated_text"] for each in prompts]
    with Server("serve", name, *FLOAT32, fork_workers=True) as server:
        assert server.workers[0]["runner"] == "paged"
        assert complete(server, name, prompts) == expected


def test_flan_t5_small():
    """transformers 5 has no text-to-text pipeline, so the reference is the model card's: encode, generate, decode."""
    name = "google/flan-t5-small"
    prompts = [
        "Translate English to German: How old are you?",
        "Answer the question: what colour is the sky?",
        "Summarize: The council met on Tuesday and, after a long debate, voted to rebuild the old stone bridge.",
    ]
    tokenizer, model = AutoTokenizer.from_pretrained(name), AutoModelForSeq2SeqLM.from_pretrained(name)
    outputs = [model.generate(**tokenizer(each, return_tensors="pt"), max_new_tokens=16)[0] for each in prompts]
    with Server("serve", name, *FLOAT32, fork_workers=True) as server:
        (worker,) = server.workers
        assert (worker["runner"], "encoder-decoder" in worker["runner_reason"]) == ("per-sequence", True)
        assert complete(server, name, prompts) == tokenizer.batch_decode(outputs, skip_special_tokens=True)
