"""Ranks over gloo give transformers' answers, and stay in step when one of them fails."""

import itertools
from dataclasses import replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.architectures import save
from tests.support.engines import request, run
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.ranks import on_ranks
from workers.common.errors import StartupError
from workers.common.settings import DEFAULT_MODEL

pytestmark = pytest.mark.slow

PROMPTS = [random_prompt(40), random_prompt(3, seed=1)]
SMALL = {"step_tokens": 32, "kv_memory": 2**20}  # so the first prompt has a step that needs no logits
COUNT = 6


def answer(service, prompts=PROMPTS, ahead=False):
    service.engine.ahead = ahead
    events = run(service.engine, *(request(prompt, COUNT, logprobs=0) for prompt in prompts))
    return events, service.handshake.deployment, service.engine.stats


def assert_as_transformers(model, events, prompts=PROMPTS):
    for prompt, event in zip(prompts, events, strict=True):
        assert event["ids"] == greedy(model, prompt, COUNT)
        logits = model(torch.tensor([prompt + event["ids"]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(COUNT), event["ids"]].tolist()
        assert [own for own, _ in event["logprobs"]] == pytest.approx(expected, abs=1e-3)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = save_tiny(folder, attention_bias=True, mlp_bias=True, tie_word_embeddings=True)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which could be added any number of times
            parameter.data.normal_(std=0.3)
    model.save_pretrained(folder)
    return folder, model


def test_three_ranks_share_two_kv_heads_and_get_each_token_from_rank_0s_device(llama):
    folder, model = llama
    events, deployment, _ = on_ranks(partial(answer, ahead=True), folder, "cpu+cpu+cpu", speculate=False, **SMALL)
    assert_as_transformers(model, events)
    assert [share.rank for share in deployment.placement] == [0, 1, 2]
    assert sum(share.kv_bytes for share in deployment.placement) == deployment.kv_bytes <= SMALL["kv_memory"]
    assert deployment.warnings == []
    assert "native attention; not fused, since the native step can't add up" in deployment.execution_reason


@pytest.mark.parametrize("name", ["Mixtral", "Qwen2-MoE", "Gemma 3 with vision"])
def test_two_ranks_give_transformers_answers_with_about_half_of_the_weights_each(tmp_path, name):
    model = save(tmp_path, name)
    events, deployment, _ = on_ranks(answer, tmp_path, eager=True, **SMALL)
    assert_as_transformers(model, events)
    whole = sum(each.nbytes for key, each in model.named_parameters() if "vision" not in key)
    unsplit = sum(each.nbytes for key, each in model.named_parameters() if "vision" in key)
    assert all(0.4 < (share.weight_bytes - unsplit) / whole < 0.62 for share in deployment.placement)


def test_a_real_model_with_three_kv_heads_gives_transformers_tokens_on_two_ranks():
    prompts = [AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode("The three largest cities of France are")]
    events, deployment, _ = on_ranks(partial(answer, prompts=prompts), DEFAULT_MODEL, kv_memory=2**24)
    assert_as_transformers(AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32), events, prompts)
    first, second = deployment.placement
    assert second.kv_bytes == 2 * first.kv_bytes


def test_each_rank_quantises_its_share(llama):
    pytest.importorskip("torchao")
    folder, model = llama
    events, deployment, _ = on_ranks(answer, folder, quantize="int8", **SMALL)
    assert deployment.weight_bytes < 0.7 * sum(each.nbytes for each in model.parameters())
    for prompt, event in zip(PROMPTS, events, strict=True):
        expected = model(torch.tensor([prompt])).logits[0, -1].log_softmax(-1)[event["ids"][0]].item()
        assert event["logprobs"][0][0] == pytest.approx(expected, abs=0.15)


def break_attention(rank):
    from workers.model.backends.cpu import attention

    if rank == 1:
        attention.attend = lambda *arguments: 1 / 0


def test_a_kernel_that_raises_on_one_rank_makes_all_fall_back(llama):
    folder, model = llama
    events, deployment, _ = on_ranks(answer, folder, plant=break_attention, **SMALL)
    assert_as_transformers(model, events)
    (warning,) = deployment.warnings
    assert "native attention failed the start-up check" in warning and "rank 1: ZeroDivisionError" in warning


def run_out_of_memory(rank):
    """In steps of over 30 tokens, which start-up has none of: rank 1 in its second layer, then rank 0 before any."""
    from workers.model.backends.layout import BatchLayout
    from workers.model.backends.plain import attention

    def failing(usual, tokens, call):
        calls = itertools.count(1)

        def wrapper(*arguments):
            if tokens(arguments[0]) > 30 and next(calls) == call:
                torch.empty(2**60, dtype=torch.uint8)
            return usual(*arguments)

        return wrapper

    if rank == 1:
        attention.attend = failing(attention.attend, len, 2)
    else:
        BatchLayout.build = failing(BatchLayout.build, lambda spans: sum(each.stop - each.start for each in spans), 2)


def test_when_one_rank_runs_out_of_memory_all_retry_with_less(llama):
    folder, model = llama
    prompts = [random_prompt(130), random_prompt(3, seed=1)]
    settings = SMALL | {"step_tokens": 128, "eager": True}
    events, _, stats = on_ranks(partial(answer, prompts=prompts), folder, plant=run_out_of_memory, **settings)
    assert stats.out_of_memory == 2
    assert_as_transformers(model, events, prompts)


def leave_little_room(rank):
    from workers.model import startup

    def load_share(*arguments, usual=startup.load_share):
        return replace(usual(*arguments), kv_room={torch.device("cpu"): 2**15})

    if rank == 1:
        startup.load_share = load_share


def test_the_kv_cache_is_as_large_as_the_fullest_rank_allows(llama):
    folder, model = llama
    events, deployment, _ = on_ranks(answer, folder, plant=leave_little_room, eager=True)
    assert [share.kv_bytes for share in deployment.placement] == [2**15, 2**15]
    assert_as_transformers(model, events)


def test_a_checkpoint_that_lacks_a_tensor_is_refused(tmp_path):
    save_tiny(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["model.layers.1.mlp.up_proj.weight"]
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    with pytest.raises(StartupError, match=r"such as model\.layers\.1\.mlp\.up_proj\.weight, so they would be random"):
        on_ranks(answer, tmp_path)
