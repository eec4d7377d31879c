"""The fast paths are the default, give the plain path's tokens, and say so when they step aside."""

import pytest
import torch

from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from workers.engine.cache import PAGE_SIZE
from workers.engine.lookup import count_right
from workers.engine.loop import Engine
from workers.engine.sequence import Chunk, Sequence
from workers.model import tuning
from workers.model.attention import plain
from workers.model.attention.layout import Layout, Span
from workers.model.native.build import can_build
from workers.model.paged.graphs import Graphs
from workers.model.paged.memory import largest_step
from workers.model.probe import take_reference
from workers.model.results import Outcome
from workers.protocol.errors import StartupError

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
    [(tuning.native_attention, "attend", "native attention"), (tuning.FusedDecoder, "__call__", "The fused step")],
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
    assert on.scheduler.free_rows == (8 if can_build() and not eager else 0)
    on.scheduler.free_rows = 8
    assert_same(run(on, *varied_requests(), penalised), run(off, *varied_requests(), penalised))
    assert 20 < on.stats.accepted_tokens < on.stats.guessed_tokens and off.stats.guessed_tokens == 0


@pytest.mark.parametrize("speculate", [False, True])
def test_a_gpus_way_of_stepping_gives_the_same_tokens(tiny, speculate):
    """Padded, fixed buffers, and steps queued before their tokens are known. Only the capture itself needs a GPU."""
    expected = run(start_service(tiny[0], speculate=False).engine, *varied_requests())
    usual = start_service(tiny[0], eager=True).engine
    usual.scheduler.free_rows, usual.scheduler.fewest_guesses = 8 * speculate, 2
    runner, sizes, followed = usual.runner, set(), []

    def from_buffers(token_ids, layout):
        """As in a replay, only the buffers count."""
        sizes.add(len(token_ids))
        rows = zip(layout.lengths.tolist(), layout.page_table.tolist(), strict=True)
        spans = [Span(length - 1, length, pages) for length, pages in rows]
        tensors = (layout.positions, layout.slots, layout.query_starts, layout.lengths, layout.page_table)
        return runner.forward(token_ids, Layout(spans, PAGE_SIZE, *tensors))

    def launch(batch):
        followed.append(batch[0].follows is not None)
        return runner.launch(batch)

    assert set(runner.attend) == {plain.attend}
    with torch.inference_mode():
        runner.shortcut = Graphs(from_buffers, torch.device("cpu"), 12, 512, capture=lambda step: step)
    engine = Engine(usual.scheduler, runner, launch)
    assert_same(run(engine, *varied_requests()), expected)
    assert 4 in sizes and sizes <= {1, 2, 4, 8, 12}
    assert (engine.stats.accepted_tokens > 0) == speculate
    assert sum(followed) > 10 and engine.stats.kv_usage == 0


def test_the_step_that_sizes_a_gpus_cache_can_be_run(tiny):
    runner = start_service(tiny[0]).engine.runner
    results = runner.run(largest_step(context=512, rows=4, step_tokens=300))
    assert [len(result.ids) for result in results] == [1] * 6 and len(results[1].prompt_logprobs) == 255


@pytest.mark.parametrize("broken_from", [None, 100])
def test_a_kernel_that_is_wrong_only_on_long_prompts_is_caught(tiny, broken_from):
    def kernel(query, *rest):
        return plain.attend(query, *rest) * (0.5 if broken_from and len(query) > broken_from else 1)

    runner = start_service(tiny[0], eager=True).engine.runner
    reference = take_reference(runner.model, torch.device("cpu"), 512)
    fault = tuning.try_attention(runner, [kernel] * 2, reference, 512)
    assert (fault is None, runner.attend[0] is kernel) == (broken_from is None,) * 2


def test_a_broken_row_behind_a_guess_fails_nothing():
    sequence = Sequence(request([1, 2], 9, generated=[3]))
    sequence.computed = 2
    logits = torch.eye(8)[[4, 5, 6]]
    logits[2] = torch.nan
    (result,) = Outcome([Chunk(sequence, 1, [4, 5])], logits).results()
    assert (result.ids, result.error, count_right([4, 5], result.ids, [])) == ([4, 5], None, 1)
