"""The sampler against transformers' logits processors."""

import random

import pytest
import torch
from msgspec.structs import replace
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.engines import request
from workers.model.sampling import penalties
from workers.model.sampling import sampler as sampling
from workers.model.sampling.penalties import SampleRow

VOCABULARY = 700  # more than two blocks, and not a whole number of them


def row(request, tokens):
    return SampleRow(request, len(tokens), uncounted=tokens)


def sample(logits, rows):
    return sampling.Sampler().sample(logits.expand(len(rows), -1).clone(), rows)


def adjust(logits, rows):
    sampler, rows = sampling.Sampler(), [replace(each, slot=slot) for slot, each in enumerate(rows)]
    sampler.penalties.apply(sampler.bias(logits, rows), rows)


def logits_for(seed, spread=3):
    return spread * torch.randn(VOCABULARY, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1},
        {"temperature": 0.6, "top_p": 0.9},
        {"temperature": 2, "top_k": 7},
        {"temperature": 1.3, "min_p": 0.1},
        {"temperature": 1.5, "top_k": 30, "top_p": 0.7, "min_p": 0.02},
    ],
)
@pytest.mark.parametrize("varying", ["seed", "position", "choice"])
def test_tokens_are_drawn_from_the_distribution_that_transformers_makes(options, varying):
    logits, draws = logits_for(1), 4000
    scores = TemperatureLogitsWarper(float(options["temperature"]))(None, logits[None])
    for name, warper in (("top_k", TopKLogitsWarper), ("top_p", TopPLogitsWarper), ("min_p", MinPLogitsWarper)):
        scores = warper(options[name])(None, scores) if name in options else scores
    expected = scores[0].softmax(-1) * draws

    if varying == "position":
        rows = [row(request([1], 1, **options), [1] * (index + 1)) for index in range(draws)]
    else:
        rows = [row(request([1], 1, **options, **{varying: index}), [1]) for index in range(draws)]
    counts = sample(logits, rows).bincount(minlength=VOCABULARY)

    assert counts[expected == 0].sum() == 0
    common = expected > 10
    assert ((counts - expected).abs() < 4.5 * expected.sqrt())[common].all()
    assert abs(counts[~common].sum() - expected[~common].sum()) <= 4.5 * expected[~common].sum().sqrt()


@pytest.mark.parametrize("spread", [0.01, 1, 10])
@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.95])
def test_the_nucleus_is_exactly_that_of_a_sort(spread, top_p):
    logits = torch.stack([logits_for(seed, spread) for seed in range(20)])
    weights = (logits - logits.amax(-1, keepdim=True)).exp()
    kept = weights >= sampling._nucleus_floor(sampling._descending(weights), top_p * weights.sum(-1, keepdim=True))
    assert torch.equal(kept, TopPLogitsWarper(top_p)(None, logits).isfinite())


@pytest.mark.parametrize("options", [{"temperature": 1e-8}, {"top_p": 0.0001}, {"top_p": 0}, {"top_k": 1}])
def test_extreme_values_are_greedy_even_when_the_best_logits_tie(options):
    logits = logits_for(2)
    logits[[300, 40, 650]] = 20
    rows = [row(request([1], 1, **{"temperature": 1, "seed": seed} | options), [1]) for seed in range(50)]
    assert set(sample(logits, rows).tolist()) == {40}


def test_a_row_does_not_depend_on_its_neighbours():
    kinds = [{}, {"temperature": 1}, {"temperature": 2, "top_k": 3}, {"temperature": 0.7, "top_p": 0.8}]
    rows = [row(request([1], 1, seed=seed, **kind), [1]) for seed in range(-10, 10) for kind in kinds]
    logits = logits_for(3)
    assert sample(logits, rows).tolist() == [sample(logits, [each]).item() for each in rows]


def test_rounding_noise_in_the_logits_changes_no_token():
    logits = logits_for(4, spread=0.5)
    rows = [row(request([1], 1, temperature=1, seed=seed), [1]) for seed in range(2000)]
    assert torch.equal(sample(logits, rows), sample(logits + logits_for(5, spread=1e-5), rows))


def test_bias_penalties_and_min_tokens():
    options = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {4: 3}}
    asked = request([0, 1], 9, min_tokens=4, stop_ids=[5], **options)
    rows = [row(asked, [0, 1, 2, 2, 1]), row(request([0], 9), [0]), row(asked, [0, 1]), row(asked, [0, 1, 4, 4, 4, 3])]
    logits = torch.zeros(4, 6)
    adjust(logits, rows)
    assert logits.tolist() == [
        [0, -0.75, -1.25, 0, 3, -torch.inf],
        [0, 0, 0, 0, 0, 0],
        [0, 0, 0, 0, 3, -torch.inf],
        [0, 0, 0, -0.75, 1.25, 0],
    ]


def test_each_rows_repetition_penalty_is_that_of_transformers():
    cases = [(1.3, [5, 9, 5, 600]), (1.0, [5]), (0.7, list(range(40)))]
    logits = torch.stack([logits_for(seed) for seed in range(len(cases))])
    expected = [
        RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([tokens]), each[None].clone())
        for each, (penalty, tokens) in zip(logits, cases, strict=True)
    ]
    adjust(logits, [row(request(ids[:1], 99, repetition_penalty=penalty), ids) for penalty, ids in cases])
    torch.testing.assert_close(logits, torch.cat(expected))


@pytest.mark.parametrize("way", [penalties._apply_sparse, penalties._apply_dense])
def test_counts_kept_from_step_to_step_are_those_of_the_whole_sequence(way, monkeypatch):
    """Slots are taken over, grow in number, and see drafts that don't stand."""
    sampler, chance = sampling.Sampler(), random.Random(0)
    monkeypatch.setattr(penalties, "_apply_sparse", way)
    held = {}
    for step in range(60):
        slot = chance.randrange(1 + step // 10)
        if slot not in held or chance.random() < 0.2:
            prompt = chance.choices(range(9), k=3)
            held[slot] = request(prompt, 99, repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=1), []
            new = prompt + chance.choices(range(9), k=chance.randrange(3))  # as after a failover
        else:
            new = chance.choices(range(9), k=chance.randint(1, 2))
        asked, tokens = held[slot]
        tokens += new
        drafts = chance.choices(range(9), k=2)
        rows = [SampleRow(asked, len(tokens) + at, slot, () if at else new, drafts[:at]) for at in range(3)]
        logits = logits_for(step)[:9].expand(3, -1).clone()
        expected = logits.clone()
        for at in range(3):
            before = torch.tensor([tokens + drafts[:at]])
            said = before[0, 3:].bincount(minlength=9)
            expected[at] = RepetitionPenaltyLogitsProcessor(1.5)(before, expected[at, None]) - said / 2 - said.sign()
        sampler.penalties.apply(logits, rows)
        torch.testing.assert_close(logits, expected)
