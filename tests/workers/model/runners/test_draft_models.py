"""--draft changes no answer. A model that is its own draft must be right every time, which checks the draft's side."""

import json

import pytest
from transformers import AutoTokenizer

from tests.support.architectures import save
from tests.support.drafts import blurred, guess_freely
from tests.support.encoders import save_encoder
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.ranks import on_ranks
from tests.support.same_bits import bits, save_wide, subjects
from tests.support.samples import PROMPT as SAMPLE_PROMPT
from tests.support.samples import sample
from tests.support.vision import Seeing
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.plan import plan
from workers.plan.doctor import examine
from workers.plan.estimate import estimate

SMALL = {"kv_memory": "4MiB", "max_context": 256}
PROMPT = random_prompt(37)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_tiny(folder)


@pytest.fixture(scope="module")
def twins(llama):
    """The model without a draft, and with itself as one."""
    folder, _ = llama
    return start_service(folder, speculate=False, **SMALL), start_service(folder, draft=str(folder), **SMALL)


def answers(service, *requests):
    """With how many of the draft's guesses were checked, and how many stood."""
    engine = guess_freely(service.engine)
    before, events = engine.stats, run(engine, *requests, constrain=service.constrain)
    guessed = engine.stats.model_guessed_tokens - before.model_guessed_tokens
    return events, guessed, engine.stats.model_accepted_tokens - before.model_accepted_tokens


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 1.0, "top_p": 0.9, "seed": 5, "choice": 1},
        {"temperature": 0.7, "repetition_penalty": 1.5, "frequency_penalty": 0.6, "seed": 6},
        {"logit_bias": {2: 100, 9: 2}, "min_tokens": 21, "stop_ids": [2]},
        {"temperature": 1.0, "grammar": "start: /([a-z][0-9]){30}/"},
    ],
)
def test_a_draft_follows_all_of_a_request(twins, fields):
    asked = [request(prompt, 30, logprobs=2, **fields) for prompt in (PROMPT, PROMPT[:20])]
    plain, drafted = twins
    events, guessed, right = answers(drafted, *asked)
    assert list(map(bits, events)) == list(map(bits, run(plain.engine, *asked, constrain=plain.constrain)))
    stops = sum(event["finish"] == "stop" for event in events)  # a guess that ends the answer saves no step
    assert guessed - stops <= right > 15


@pytest.mark.parametrize("name", ["Qwen3-Next", "Gemma 3", "Mistral", "DeepSeek-V3"])
def test_hybrids_windows_and_mixtures_guess_and_are_guessed_for(tmp_path, name):
    model = save(tmp_path / "model", name)
    expected = greedy(model, PROMPT, 40)
    for draft in (tmp_path / "model", blurred(tmp_path / "model", tmp_path / "draft")):
        service = start_service(tmp_path / "model", draft=str(draft), step_tokens=16, **SMALL)
        for _ in ("cold", "cached"):
            (event,), guessed, right = answers(service, request(PROMPT, 40))
            assert event["ids"] == expected
            assert right == guessed > 15 if draft.name == "model" else 0 < right < guessed


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"dtype": "bfloat16", "draft_quantize": "int8"}])
def test_the_same_bits(tmp_path, settings):
    folder = save_wide(tmp_path / "model", "Llama")
    plain = start_service(folder, speculate=False, dtype=settings["dtype"], **SMALL)
    drafted = start_service(folder, draft=str(blurred(folder, tmp_path / "draft")), **settings, **SMALL)
    assert drafted.handshake.fingerprint == plain.handshake.fingerprint, "so either can take over the other's answers"
    events, guessed, right = answers(drafted, *subjects())
    assert list(map(bits, events)) == [bits(run(plain.engine, each)[0]) for each in subjects()]
    assert 0 < right < guessed


@pytest.mark.parametrize("settings", [{"devices": "cpu+cpu"}, {"eager": True}, {"kv_dtype": "int8"}])
def test_other_ways_to_run(llama, settings):
    folder, _ = llama
    (expected,) = run(start_service(folder, speculate=False, **settings, **SMALL).engine, request(PROMPT, 24))
    (event,), guessed, right = answers(
        start_service(folder, draft=str(folder), **settings, **SMALL), request(PROMPT, 24)
    )
    assert event["ids"] == expected["ids"] and right == guessed > 10


@pytest.mark.parametrize("name", ["llama3", "awq"])
def test_a_draft_may_be_a_gguf_file_or_quantised_already(tmp_path, name):
    model = str(sample(name, tmp_path))
    service = start_service(model, draft=model, max_context=64)
    _, guessed, right = answers(service, request(SAMPLE_PROMPT, 16))
    assert right == guessed > 5
    with pytest.raises(StartupError, match=r"--draft: .* is quantised already\. Leave out --draft-quantize"):
        start_service(model, draft=model, draft_quantize="int8")


def one_answer(service):
    return answers(service, request(PROMPT, 24))


@pytest.mark.slow
def test_the_first_rank_guesses_for_all(llama):
    folder, model = llama
    (event,), guessed, right = on_ranks(one_answer, folder, draft=str(folder), **SMALL)
    assert event["ids"] == greedy(model, PROMPT, 24) and right == guessed > 10


def test_a_draft_is_blind_to_images_and_still_guesses(tmp_path):
    asked, expected = Seeing(tmp_path, "qwen3_vl").ask(0, "?")
    (event,), guessed, _ = answers(start_service(tmp_path, draft=str(tmp_path), **SMALL), asked)
    assert event["ids"] == expected and guessed


@pytest.mark.parametrize("sizes", [(400, 336), (336, 400)])
def test_tables_may_be_padded_differently(tmp_path, sizes):
    model = save_tiny(tmp_path / "model", vocab_size=sizes[0])
    save_tiny(tmp_path / "draft", vocab_size=sizes[1], max_position_embeddings=48)
    service = start_service(tmp_path / "model", draft=str(tmp_path / "draft"), **SMALL)
    prompt = [*PROMPT, sizes[0] - 1]
    (event,), guessed, _ = answers(service, request(prompt, 24))
    assert event["ids"] == greedy(model, prompt, 24) and guessed
    assert service.handshake.deployment.warnings == ["The draft guesses only within its own context, of 48 tokens."]


def test_another_vocabulary_is_refused(llama, tmp_path):
    save_tiny(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    ids = saved["model"]["vocab"]
    ids["x"], ids["y"] = ids["y"], ids["x"]
    (tmp_path / "tokenizer.json").write_text(json.dumps(saved))
    first = AutoTokenizer.from_pretrained(llama[0]).convert_tokens_to_ids("x")
    with pytest.raises(StartupError, match=f"another vocabulary .* 2 ids differ, such as {first}, which is 'y'"):
        start_service(llama[0], draft=str(tmp_path))


def test_what_cannot_work_is_refused(llama, tmp_path):
    folder, mamba, encoder = str(llama[0]), str(tmp_path / "mamba"), str(tmp_path / "encoder")
    save(tmp_path / "mamba", "Mamba")
    save_encoder(tmp_path / "encoder", tokenizer=AutoTokenizer.from_pretrained(folder))
    for model, settings, words in [
        (folder, {"draft": mamba}, "needs the paged runner, which .*mamba won't run on: it has no attention"),
        (mamba, {"draft": folder}, "needs the paged runner, which .*mamba won't run on: it has no attention"),
        (folder, {"draft": folder, "runner": "per-sequence"}, "needs the paged runner.*--runner asks"),
        (folder, {"draft": folder, "speculate": False}, "--draft can't be used with --no-speculate"),
        (folder, {"draft": folder, "device_map": "model.layers.1=disk"}, "--draft can't be used with an offloaded"),
        (folder, {"draft": str(tmp_path)}, "--draft: .* has no config.json"),
        (folder, {"draft_quantize": "int8"}, "--draft-quantize needs --draft"),
        (encoder, {"draft": folder}, "it generates no text"),
    ]:
        with pytest.raises(StartupError, match=words):
            start_service(model, **settings)


def test_the_plan_counts_the_draft(llama, twins):
    folder, model = llama
    settings = ModelSettings(model=str(folder), devices="cpu", dtype="float32")
    drafted = settings.model_copy(update={"draft": str(folder)})
    alone, both = (estimate(plan([each], alone=True)[0]).placement.uses["cpu"] for each in (settings, drafted))
    assert both.weights - alone.weights == pytest.approx(4 * model.num_parameters(), rel=0.01)
    assert both.token_bytes == 2 * alone.token_bytes
    real = twins[1].handshake.deployment
    assert (real.kv_bytes, real.kv_tokens) == (4 * 2**20, 4 * 2**20 // both.token_bytes)
    lines = []
    assert examine([drafted], lines.append) and any(f"the draft {folder}" in line for line in lines)
