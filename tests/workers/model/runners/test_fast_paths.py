"""The fast paths are the default, give the plain path's tokens, and say so when they step aside."""

from dataclasses import replace

import pytest
import torch

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.common.errors import StartupError
from workers.engine.ngram import count_right
from workers.engine.step import Entry, Slot, Span
from workers.model.backends.cpu import attention as native_attention
from workers.model.backends.cpu.build import can_build
from workers.model.backends.cpu.decoder import FusedDecoder
from workers.model.backends.plain import attention as plain
from workers.model.backends.plain.forward import ModelForward
from workers.model.probe import COARSE, FINE, LONG_PAGES, probe, take_reference
from workers.model.runners.fast_paths import long_fault
from workers.model.runners.memory import largest_step
from workers.model.sampling.results import PendingStep
from workers.model.sampling.sampler import Sampler

needs_compiler = pytest.mark.skipif(not can_build(), reason="needs a C compiler")
PROMPTS = [random_prompt(length, seed=length) for length in (1, 17, 70)]
FEW_WORDS = dict.fromkeys((10, 11, 12), 100)  # with three words to choose from, the text soon repeats itself


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    model = save_tiny(folder)
    return folder, [greedy(model, prompt, 20) for prompt in PROMPTS]


def deployed(tiny, **settings):
    service = start_service(tiny[0], **settings)
    assert [event["ids"] for event in run(service.engine, *(request(prompt, 20) for prompt in PROMPTS))] == tiny[1]
    return service.handshake.deployment


@needs_compiler
def test_compiled_by_default_and_eager_on_request(tiny):
    usual, eager = deployed(tiny), deployed(tiny, eager=True)
    assert (usual.execution, usual.warnings) == ("compiled", [])
    assert (eager.execution, eager.warnings) == ("eager", [])


def test_without_a_compiler_it_runs_eagerly_and_says_so(tiny, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    deployment = deployed(tiny)
    assert deployment.execution == "eager" and "no C compiler" in deployment.warnings[0]


@needs_compiler
@pytest.mark.parametrize(
    ("owner", "name", "words"),
    [(native_attention, "attend", "native attention"), (FusedDecoder, "__call__", "The fused step")],
)
def test_a_kernel_that_is_wrong_is_caught_and_left_out(tiny, monkeypatch, owner, name, words):
    right = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: right(*arguments).flip(0))
    deployment = deployed(tiny)
    assert deployment.execution == "eager" and f"{words} failed the start-up check" in deployment.warnings[0]


@pytest.mark.parametrize(("eager", "fix"), [(False, "--eager"), (True, "--runner per-sequence")])
def test_a_gpu_that_fails_in_the_checks_ends_start_up_with_advice(tiny, monkeypatch, eager, fix):
    def fail(*arguments):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    monkeypatch.setattr(plain, "attend", fail)
    with pytest.raises(StartupError, match=f"illegal memory access.*Try {fix}"):
        start_service(tiny[0], eager=eager)


@needs_compiler
def test_auto_keeps_a_bfloat16_checkpoint_as_it_is_where_the_kernels_run_it(tmp_path):
    save_tiny(tmp_path).bfloat16().save_pretrained(tmp_path)
    narrow, wide = (start_service(tmp_path, dtype=dtype).handshake.deployment for dtype in ("auto", "float32"))
    assert (narrow.dtype, narrow.execution) == ("bfloat16", "compiled")
    assert wide.weight_bytes < 1.3 * narrow.weight_bytes


def varied_requests():
    return [
        request(PROMPTS[1], 120, logit_bias=FEW_WORDS, logprobs=2),
        request(PROMPTS[2], 90, 0.7, logit_bias=FEW_WORDS, seed=1, top_p=0.9),
        request(PROMPTS[0], 99, 1, logit_bias=FEW_WORDS, seed=2, stop_ids=[12], min_tokens=40),
    ]


def assert_same(events, expected):
    assert [(event["ids"], event["finish"]) for event in events] == [(each["ids"], each["finish"]) for each in expected]
    own = [[logprob for logprob, _ in side[0]["logprobs"]] for side in (events, expected)]
    assert own[0] == pytest.approx(own[1], abs=1e-3)


@pytest.mark.parametrize("eager", [False, True])
def test_speculation_changes_no_token(tiny, eager):
    penalised = request(PROMPTS[1], 80, 0.5, logit_bias=FEW_WORDS, frequency_penalty=0.05, repetition_penalty=1.01)
    off, on = (start_service(tiny[0], speculate=each, eager=eager).engine for each in (False, True))
    assert on.scheduler.draft_budget == (8 if can_build() and not eager else 0)
    on.scheduler.draft_budget = 8
    assert_same(run(on, *varied_requests(), penalised), run(off, *varied_requests(), penalised))
    assert 20 < on.stats.accepted_tokens < on.stats.guessed_tokens and off.stats.guessed_tokens == 0


@pytest.mark.parametrize("speculate", [False, True])
def test_steps_queued_before_their_tokens_are_known_give_the_same_tokens(tiny, speculate):
    penalised = request(PROMPTS[1], 80, 0.5, logit_bias=FEW_WORDS, frequency_penalty=0.05, repetition_penalty=1.01)
    expected = run(start_service(tiny[0], speculate=False).engine, *varied_requests(), penalised)
    engine, followed = start_service(tiny[0]).engine, []
    engine.ahead, engine.scheduler.draft_budget, engine.scheduler.fewest_drafts = True, 8 * speculate, 2
    launch = engine.runner.launch
    engine.runner.launch = lambda step, work: followed.append(len(step.follows)) or launch(step, work)
    assert_same(run(engine, *varied_requests(), penalised), expected)
    assert (engine.stats.accepted_tokens > 0) == speculate
    assert followed.count(4) > 10 and engine.stats.kv_usage == 0


def test_the_step_that_sizes_a_gpus_cache_can_be_run(tiny):
    runner = start_service(tiny[0]).engine.runner
    results = runner.start(largest_step(context=512, rows=4, step_tokens=300))()
    assert [len(result.ids) for result in results] == [1] * 6 and len(results[1].prompt_logprobs) == 255


@pytest.mark.parametrize("broken_from", [None, 100])
def test_a_kernel_that_is_wrong_only_on_long_prompts_is_caught(tiny, broken_from):
    def kernel(query, *rest):
        return plain.attend(query, *rest) * (0.5 if broken_from and len(query) > broken_from else 1)

    paged = start_service(tiny[0], eager=True).engine.runner.paged
    candidate = replace(paged, forward=ModelForward(paged.model, paged.layers, [kernel] * 2))
    assert probe(take_reference(paged.model, paged.device, 512), candidate.logits) is None
    caches = [torch.zeros(layer.pool_shape(LONG_PAGES)) for layer in paged.layers]
    assert (long_fault(paged, candidate, caches, 512, FINE) is None) == (broken_from is None)


@needs_compiler
def test_rounding_may_send_a_mixtures_tokens_to_other_experts_but_a_fault_is_caught(tmp_path):
    layers = ["linear_attention", "full_attention", "linear_attention"]
    shape = {"hidden_size": 64, "num_hidden_layers": 3, "head_dim": 32, "layer_types": layers}
    shape |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
    shape |= {"linear_value_head_dim": 32, "num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    rope = {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25}
    save_tiny(tmp_path, "qwen3_5_moe_text", **shape, shared_expert_intermediate_size=32, rope_parameters=rope)
    service = start_service(tmp_path, quantize="int4", dtype="auto", max_batch=4, kv_memory=2**24)
    assert service.handshake.deployment.execution == "compiled"

    paged = start_service(tmp_path, quantize="int4", dtype="auto", eager=True).engine.runner.paged
    reference = take_reference(paged.model, paged.device, 512)
    assert probe(reference, paged.logits) is None
    for layer in paged.model.model.layers:
        layer.mlp.gate.weight.data = layer.mlp.gate.weight.roll(1, 0)  # each token goes to its experts' neighbours
    assert "off by" in probe(reference, paged.logits)

    unquantised = start_service(tmp_path, dtype="bfloat16", eager=True).engine.runner.paged
    assert take_reference(unquantised.model, unquantised.device, 512).tolerance == COARSE


def test_a_broken_row_behind_a_draft_fails_nothing():
    work = Slot(request([1, 2], 9), [1, 2, 3]), Entry(Span(2, 5, [1]), sampled=range(2, 5), drafts=[4, 5])
    logits = torch.eye(8)[[4, 5, 6]]
    logits[2] = torch.nan
    (result,) = PendingStep([work], logits, Sampler()).results()
    assert (list(result.ids), result.error, count_right([4, 5], result.ids, [])) == ([4, 5], None, 1)


def test_a_prompt_joins_a_step_that_is_queued_ahead(tiny):
    engine, mixed = start_service(tiny[0], max_batch=2, speculate=False).engine, []
    engine.ahead, launch = True, engine.runner.launch
    engine.runner.launch = lambda step, work: mixed.append(bool(step.follows and step.token_ids)) or launch(step, work)
    lengths = (20, 5, 9)
    events = run(engine, *(request(prompt, length) for prompt, length in zip(PROMPTS, lengths, strict=True)))
    assert [event["ids"] for event in events] == [ids[:length] for ids, length in zip(tiny[1], lengths, strict=True)]
    assert mixed.count(True) == 1
