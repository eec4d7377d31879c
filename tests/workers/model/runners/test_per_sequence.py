"""The per-sequence runner: batching, the memory budget, and what requests can ask of it."""

import pytest
import torch

from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from workers.common.errors import StartupError
from workers.engine.sequence import Sequence

pytestmark = pytest.mark.slow

PROMPTS = [random_prompt(length, seed=length) for length in (20, 31, 45, 60)]


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """A model and its engine, by the architecture's name."""
    loaded = {}

    def get(name):
        if name not in loaded:
            folder = tmp_path_factory.mktemp("model")
            loaded[name] = save(folder, name), start_service(folder, step_tokens=32, runner="per-sequence").engine
        return loaded[name]

    return get


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Jamba", "T5"])
def test_decode_steps_share_a_forward_pass(served, name):
    _, engine = served(name)
    sizes = []
    with engine.runner.stepper.model.register_forward_hook(lambda model, _, output: sizes.append(len(output.logits))):
        run(engine, *(request(prompt, 20) for prompt in PROMPTS))
    assert sizes.count(len(PROMPTS)) >= 12


def test_a_long_prompt_does_not_hold_up_an_answer(served):
    _, engine = served("DeepSeek-V3")
    short, long = Sequence(request(PROMPTS[0], 5)), Sequence(request(random_prompt(400), 1))
    order = []
    engine.publish = lambda events: order.extend(sequence for sequence, _ in events)
    engine.submit(short)
    engine.submit(long)
    while engine.step():
        pass
    assert order == [short] * 5 + [long]
    assert not engine.runner.slots


@pytest.mark.parametrize("name", ["Jamba", "T5", "BART"])
def test_a_sampled_answer_is_the_same_alone_batched_and_resumed(served, name):
    _, engine = served(name)
    options = {"temperature": 1.5, "top_p": 0.95, "seed": 5, "frequency_penalty": 0.5}
    (alone,) = run(engine, request(PROMPTS[1], 16, **options))
    batched, resumed, other = run(
        engine,
        request(PROMPTS[1], 16, **options),
        request(PROMPTS[1], 16, generated=alone["ids"][:7], **options),
        request(PROMPTS[1], 16, choice=1, **options),
    )
    assert batched["ids"] == alone["ids"] != other["ids"]
    assert resumed["ids"] == alone["ids"][7:]


@pytest.mark.parametrize("name", ["DeepSeek-V3", "Jamba", "Phi-3 with LongRoPE"])  # read in chunks, or whole
def test_logprobs_of_prompt_and_answer(served, name):
    model, engine = served(name)
    prompt = random_prompt(75)
    (event,) = run(engine, request(prompt, 5, score_prompt=True, logprobs=1))
    ids = torch.tensor([prompt + event["ids"]])
    with torch.no_grad():
        truth = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
    given = [logprob for logprob, _ in event["prompt_logprobs"] + event["logprobs"]]
    assert given == pytest.approx(truth.tolist(), abs=1e-3)


def test_an_encoder_decoder_scores_its_answer_but_not_its_prompt(served):
    model, engine = served("T5")
    refused, event = run(engine, request(PROMPTS[0], 5, score_prompt=True), request(PROMPTS[1], 5, logprobs=0))
    assert "Leave out `echo`" in refused["error"]
    with torch.no_grad():
        truth = model(torch.tensor([PROMPTS[1]]), labels=torch.tensor([event["ids"]])).logits[0].log_softmax(-1)
    assert [logprob for logprob, _ in event["logprobs"]] == pytest.approx(truth.amax(-1).tolist(), abs=1e-3)


def test_only_relative_positions_allow_a_longer_context_than_the_config_states(tmp_path):
    save(tmp_path / "t5", "T5", n_positions=64)
    assert start_service(tmp_path / "t5", max_context=128).handshake.max_context == 128
    save(tmp_path / "bart", "BART", max_position_embeddings=64)
    with pytest.raises(StartupError, match="allows at most 64"):
        start_service(tmp_path / "bart", max_context=128)


def test_the_caches_stay_within_the_budget(tmp_path):
    model = save(tmp_path, "Llama")
    budget = 192 * 1024
    engine = start_service(tmp_path, runner="per-sequence", kv_memory=budget).engine
    held = []

    def weigh(*_):
        states = [slot.state for slot in engine.runner.slots.values() if slot.state]
        tensors = [each for state in states for layer in state.cache.layers for each in (layer.keys, layer.values)]
        storages = [tensor.untyped_storage() for tensor in tensors if tensor is not None]
        held.append(sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values()))

    engine.runner.stepper.model.register_forward_pre_hook(weigh)
    events = run(engine, *(request(prompt, 50) for prompt in PROMPTS))
    assert [event["ids"] for event in events] == [greedy(model, prompt, 50) for prompt in PROMPTS]
    assert engine.stats.preemptions > 0
    assert budget / 4 < max(held) <= budget


def test_a_state_of_fixed_size_limits_the_batch(tmp_path):
    save(tmp_path, "Mamba")
    state = 2 * 96 * (4 + 8) * 4  # layers * channels * (convolution + recurrence) * float32
    service = start_service(tmp_path, kv_memory=3 * state, max_batch=8, max_context=64)
    assert service.engine.scheduler.max_batch == 2
    assert 2 * state < service.handshake.deployment.kv_bytes <= 3 * state
    assert any("--max-batch is limited to 2" in warning for warning in service.handshake.deployment.warnings)
    with pytest.raises(StartupError, match="Not enough memory"):
        start_service(tmp_path, kv_memory=state - 1)


def test_an_exception_in_a_shared_step_fails_one_request(tmp_path):
    model = save(tmp_path, "Remote code", breaks_on=383)
    engine = start_service(tmp_path, trust_remote_code=True).engine
    broken, beside = run(engine, request(PROMPTS[0], 5, logit_bias={383: 100}), request(PROMPTS[1], 8))
    assert "IndexError: a token that I can't read" in broken["error"]
    assert beside["ids"] == greedy(model, PROMPTS[1], 8, use_cache=False)
    assert engine.stats.kv_usage == 0
