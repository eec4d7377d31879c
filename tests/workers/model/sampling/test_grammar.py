"""Grammars in the engine, on tiny random models with a SentencePiece-style tokenizer."""

import asyncio
import re
from functools import cache

import numpy as np
import pytest
import torch

from benchmarks.schemas import SCHEMAS, validate
from gateway.text.answer import Detokenizer
from gateway.text.grammar.rules import compose, grammar_rule, json_rule, regex_rule
from gateway.text.vocabulary import Vocabulary
from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt
from tests.support.tokenizers import EOS
from workers.engine.step import Entry, Slot, Span
from workers.model.sampling.masks import apply_on_device, apply_on_host
from workers.model.sampling.results import PendingStep
from workers.model.sampling.sampler import Sampler
from workers.protocol.messages import TokenizerInfo

pytestmark = pytest.mark.slow

PROMPT = random_prompt(12)
SCHEMA = SCHEMAS["list of records"]


class Served:
    def __init__(self, folder, name, **settings):
        self.model = save(folder, name)
        self.service = start_service(folder, **settings)
        self.engine = self.service.engine
        info = TokenizerInfo.model_validate_json(self.service.tokenizer_json)
        self.vocabulary = Vocabulary(info, self.service.handshake.vocab_size)

    def request(self, make, source, max_tokens=200, **fields):
        async def check():
            return await compose("start: it", {"it": await make(source, "")}, self.vocabulary, "")

        return request(PROMPT, max_tokens, grammar=asyncio.run(check()), **{"stop_ids": [EOS]} | fields)

    def run(self, *requests):
        return run(self.engine, *requests, constrain=self.service.constrain)

    def text(self, event):
        return Detokenizer(self.vocabulary).push_all(event["ids"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    return cache(lambda name="Llama", **settings: Served(tmp_path_factory.mktemp("model"), name, **settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [("Llama", {}), ("Llama", {"eager": True}), ("Llama", {"runner": "per-sequence"}), ("T5", {}), ("BART", {})],
)
def test_constrained_and_free_answers_share_a_batch(served, name, settings):
    one = served(name, **settings)
    options = [{}, {"temperature": 1}, {"temperature": 2, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.3}]
    free = request(random_prompt(20, seed=1), 30)
    steps = one.engine.stats.steps
    beside, *events = one.run(free, *(one.request(json_rule, SCHEMA, 400, **each) for each in options))
    assert one.engine.stats.steps - steps <= max(len(event["ids"]) for event in (beside, *events)) + 1
    assert beside["ids"] == one.run(free)[0]["ids"]
    for event in events:
        assert event["finish"] == "stop"
        validate(one.text(event), SCHEMA)


def test_a_greedy_answer_is_that_of_generate_with_the_same_tokens_allowed(served):
    one = served()
    digits = [token for token, piece in enumerate(one.vocabulary.pieces) if piece.isdigit()]
    asked = request(PROMPT, 12, grammar="start: /[0-9]+/")
    assert one.run(asked)[0]["ids"] == greedy(one.model, PROMPT, 12, prefix_allowed_tokens_fn=lambda *_: digits)


@pytest.mark.parametrize("settings", [{}, {"runner": "per-sequence"}])
def test_an_answer_resumed_at_any_token_is_the_whole_one(served, settings):
    one = served(**settings)
    asked = one.request(json_rule, SCHEMAS["Chinese and emoji"], temperature=1, seed=5, min_tokens=3)
    whole = one.run(asked)[0]["ids"]
    rests = one.run(*(asked.model_copy(update={"generated": whole[:cut]}) for cut in range(len(whole))))
    assert [rest["ids"] for rest in rests] == [whole[cut:] for cut in range(len(whole))]


def test_drafts_preemption_and_repeated_steps_change_no_answer(served, monkeypatch):
    one, small = served(), served(max_context=256, kv_memory="160KiB", speculate=False)
    asks = [
        one.request(regex_rule, r"(<item>[ab]</item>,){8}\d+", 150, temperature=1, seed=seed, logprobs=1)
        for seed in range(4)
    ]
    monkeypatch.setattr(one.engine.scheduler, "draft_budget", 32)
    before = one.engine.stats
    drafted = [event["ids"] for event in one.run(*asks, one.request(regex_rule, "(abc,){9}(abd,){9}"))[:-1]]
    accepted = one.engine.stats.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < one.engine.stats.guessed_tokens - before.guessed_tokens

    once = small.engine.runner.start
    monkeypatch.setattr(small.engine.runner, "start", lambda *step: once(*step) and once(*step))
    assert [event["ids"] for event in small.run(*asks)] == drafted
    assert small.engine.stats.preemptions


def test_steps_are_queued_ahead_beside_a_grammar(served, monkeypatch):
    one = served(eager=True)
    asks = [request(PROMPT, 60), one.request(json_rule, SCHEMA, 40, temperature=1)]
    plain = [event["ids"] for event in one.run(*asks)]
    monkeypatch.setattr(one.engine, "ahead", True)
    launch, followed = one.engine.runner.launch, []
    monkeypatch.setattr(
        one.engine.runner, "launch", lambda *step: followed.append(len(step[0].follows)) or launch(*step)
    )
    assert [event["ids"] for event in one.run(*asks)] == plain
    assert followed.count(2) >= len(plain[1]) - 1 > 10


def test_the_grammar_outranks_other_options(served):
    one = served()
    biased, long, short, endless = one.run(
        one.request(regex_rule, "[ab]{3}", logit_bias={EOS: 100, 1: 100, 383: 100, 3 + ord("z"): 100}),
        one.request(regex_rule, "[ab]+", min_tokens=9, logit_bias={EOS: 100}),
        one.request(regex_rule, "[ab]{3}", min_tokens=50),
        one.request(regex_rule, "[ab]{3}", 20, stop_ids=[]),  # as with ignore_eos
    )
    assert all(re.fullmatch("[ab]{3}", one.text(event)) for event in (biased, short, endless))
    assert [event["finish"] for event in (biased, long, short, endless)] == ["stop", "stop", "stop", "length"]
    assert (len(long["ids"]), len(endless["ids"])) == (10, 20)


def test_a_scored_prompt_is_not_masked(served):
    one = served()
    free, bound = one.run(request(PROMPT, 1, score_prompt=True), one.request(regex_rule, "ab", score_prompt=True))
    assert [own for own, _ in bound["prompt_logprobs"]] == pytest.approx(
        [own for own, _ in free["prompt_logprobs"]], 1e-4
    )
    assert one.text(bound) == "ab"


def test_a_grammar_too_costly_to_follow_fails_alone(served):
    one = served()
    ambiguous = one.request(grammar_rule, 'start: e "!"\ne: e e e | e e | "a"', 450, logit_bias={3 + 97: 100})
    failed, other = one.run(ambiguous, one.request(json_rule, SCHEMA))
    assert "could not be followed" in failed["error"] and "finish" not in failed
    validate(one.text(other), SCHEMA)


def test_no_token_outside_the_grammar_is_sent_when_none_inside_has_a_chance(served):
    one = served()
    asked = one.request(regex_rule, "a")
    logits = torch.full((1, 384), -torch.inf).index_fill(1, torch.tensor([5]), 0)
    slot, last = Slot(asked, PROMPT, one.service.constrain(asked)), range(len(PROMPT) - 1, len(PROMPT))
    (result,) = PendingStep([(slot, Entry(Span(0, len(PROMPT), [1]), sampled=last))], logits, Sampler()).results()
    assert "no chance" in result.error


@pytest.mark.parametrize(
    ("apply", "device"),
    [(apply_on_host, "cpu"), (apply_on_device, "cpu"), pytest.param(apply_on_device, "cuda", marks=pytest.mark.gpu)],
)
def test_a_mask_changes_only_what_it_forbids(apply, device):
    allowed = np.random.default_rng(0).random((3, 128)) < 0.5
    allowed[1] = True
    logits = torch.randn(3, 101)
    expected = logits.masked_fill(torch.from_numpy(~allowed[:, :101]), -torch.inf)
    apply(logits := logits.to(device), {row: np.packbits(allowed[row], bitorder="little") for row in (0, 2)})
    assert torch.equal(logits.cpu(), expected)
