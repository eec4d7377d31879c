"""Prompts and answers that are many windows long."""

import pytest
import torch

from tests.support.architectures import WINDOW, save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from tests.support.servers import Server
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.engine.kv_cache import PAGE_SIZE
from workers.model.traits import stated_caches

pytestmark = pytest.mark.slow


# All layers windowed or only some; and the last two pass no window to their attention.
@pytest.mark.parametrize("name", ["Mistral", "Gemma 3", "PhiMoE", "Qwen2-MoE"])
def test_long_prompts_and_answers_with_prefix_hits(tmp_path, name):
    model = save(tmp_path, name)
    engine = start_service(tmp_path, step_tokens=50, runner="paged").engine
    prompt = random_prompt(8 * WINDOW + 5)
    (first,) = run(engine, request(prompt, 3 * WINDOW))
    assert first["ids"] == greedy(model, prompt, 3 * WINDOW)

    later = [prompt + first["ids"] + random_prompt(9, seed=1), prompt[:100] + random_prompt(60, seed=2)]
    events = run(engine, *(request(each, WINDOW) for each in later))
    assert [event["cached_tokens"] for event in events] == [256, 96]
    assert [event["ids"] for event in events] == [greedy(model, each, WINDOW) for each in later]


def test_the_per_sequence_runner_batches_across_the_window(tmp_path):
    model = save(tmp_path, "Gemma 3")
    prompts = [random_prompt(length, seed=length) for length in (3, WINDOW - 2, WINDOW, 3 * WINDOW)]
    service = start_service(tmp_path, step_tokens=50, runner="per-sequence")
    assert service.handshake.deployment.runner_reason.endswith("decoding is batched")
    events = run(service.engine, *(request(prompt, 2 * WINDOW) for prompt in prompts))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 2 * WINDOW) for prompt in prompts]


def test_a_window_that_only_the_cache_knows_of(tmp_path):
    """As when a Mistral is converted to a Llama, and keeps the key in its config."""
    model = save(tmp_path, "Llama", sliding_window=WINDOW)
    prompts = [random_prompt(length) for length in (WINDOW - 4, 3 * WINDOW)]
    events = run(start_service(tmp_path, step_tokens=16).engine, *(request(prompt, 12) for prompt in prompts))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 12) for prompt in prompts]


def test_pages_behind_the_window_are_freed(tmp_path):
    """Two sequences of 400 tokens, in a cache of 160."""
    model = save(tmp_path, "Mistral")
    service = start_service(tmp_path, step_tokens=16, kv_memory="80KiB")
    assert (service.handshake.deployment.kv_tokens, service.handshake.max_context) == (10 * PAGE_SIZE, 512)
    prompts = [random_prompt(340, seed) for seed in range(2)]
    events = run(service.engine, *(request(prompt, 60) for prompt in prompts))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 60) for prompt in prompts]
    assert (service.engine.stats.preemptions, service.engine.stats.kv_usage) == (0, 0)


@pytest.mark.parametrize("name", ["Gemma 3", "Gemma 4"])
def test_windowed_layers_free_their_pages_beside_a_full_one(tmp_path, name):
    """Two sequences of 400 tokens, in a cache that would hold 600 if every layer kept them."""
    model = save(tmp_path, name)
    size = 600 * sum(layer.token_bytes for layer in stated_caches(model.config))
    service = start_service(tmp_path, step_tokens=16, kv_memory=size, max_batch=2)
    assert service.handshake.deployment.kv_bytes <= size
    prompts = [random_prompt(340, seed) for seed in range(2)]
    events = run(service.engine, *(request(prompt, 60) for prompt in prompts))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 60) for prompt in prompts]
    assert service.handshake.deployment.kv_tokens >= 800 and service.engine.stats.preemptions == 0


def test_mistrals_chat_of_4303_tokens_with_a_window_of_4096(tmp_path):
    model = save(tmp_path, "Mistral", sliding_window=4096, max_position_embeddings=32768)
    model.set_attn_implementation("sdpa")
    tokenizer = sentencepiece_tokenizer()

    def chat(length):
        digits = "".join(str(token % 10) for token in random_prompt(length))  # one token each
        turns = [("user", digits[:2000]), ("assistant", digits[2000:3000]), ("user", digits[3000:])]
        messages = [{"role": role, "content": content} for role, content in turns]
        return messages, tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]

    messages, prompt = chat(4000 + 4303 - len(chat(4000)[1]))
    output = model.generate(
        torch.tensor([prompt]), max_new_tokens=12, eos_token_id=None, output_logits=True, return_dict_in_generate=True
    )
    expected = [logits.log_softmax(-1).max().item() for logits in output.logits]

    with Server("serve", tmp_path, "--devices", "cpu", "--dtype", "float32", fork_workers=True) as server:
        for cached in (0, 4288):
            reply = server.client.chat.completions.create(
                model=str(tmp_path),
                messages=messages,
                max_tokens=12,
                temperature=0,
                logprobs=True,
                extra_body={"ignore_eos": True},
            )
            assert (reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens) == (4303, cached)
            assert [each.logprob for each in reply.choices[0].logprobs.content] == pytest.approx(expected, abs=1e-3)
