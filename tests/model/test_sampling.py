"""The sampler against transformers' logits processors."""

import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from tests.support.engines import request
from workers.model import sampling
from workers.model.sampling import Row

VOCABULARY = 700  # more than two blocks, and not a whole number of them


def sample(logits, rows):
    return sampling.sample(logits.expand(len(rows), -1).clone(), rows, sampling.draw)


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
        rows = [Row(request([1], 1, **options), [1] * (index + 1)) for index in range(draws)]
    else:
        rows = [Row(request([1], 1, **options, **{varying: index}), [1]) for index in range(draws)]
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
    kept = weights >= sampling._nucleus_floor(weights, top_p * weights.sum(-1, keepdim=True))
    assert torch.equal(kept, TopPLogitsWarper(top_p)(None, logits).isfinite())


@pytest.mark.parametrize("options", [{"temperature": 1e-8}, {"top_p": 0.0001}, {"top_p": 0}, {"top_k": 1}])
def test_extreme_values_are_greedy_even_when_the_best_logits_tie(options):
    logits = logits_for(2)
    logits[[300, 40, 650]] = 20
    rows = [Row(request([1], 1, **{"temperature": 1, "seed": seed} | options), [1]) for seed in range(50)]
    assert set(sample(logits, rows).tolist()) == {40}


def test_a_row_does_not_depend_on_its_neighbours():
    kinds = [{}, {"temperature": 1}, {"temperature": 2, "top_k": 3}, {"temperature": 0.7, "top_p": 0.8}]
    rows = [Row(request([1], 1, seed=seed, **kind), [1]) for seed in range(-10, 10) for kind in kinds]
    logits = logits_for(3)
    assert sample(logits, rows).tolist() == [sample(logits, [row]).item() for row in rows]


def test_rounding_noise_in_the_logits_changes_no_token():
    logits = logits_for(4, spread=0.5)
    rows = [Row(request([1], 1, temperature=1, seed=seed), [1]) for seed in range(2000)]
    assert torch.equal(sample(logits, rows), sample(logits + logits_for(5, spread=1e-5), rows))


def test_bias_penalties_and_min_tokens():
    options = {"frequency_penalty": 0.5, "presence_penalty": 0.25, "logit_bias": {4: 3}}
    asked = request([0, 1], 9, min_tokens=4, stop_ids=[5], **options)
    rows = [Row(asked, [0, 1, 2, 2, 1]), Row(request([0], 9), [0]), Row(asked, [0, 1]), Row(asked, [0, 1, 4, 4, 4, 3])]
    logits = torch.zeros(4, 6)
    sampling._adjust(logits, rows)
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
        RepetitionPenaltyLogitsProcessor(penalty)(torch.tensor([tokens]), row[None].clone())
        for row, (penalty, tokens) in zip(logits, cases, strict=True)
    ]
    sampling._adjust(logits, [Row(request(ids[:1], 99, repetition_penalty=penalty), ids) for penalty, ids in cases])
    torch.testing.assert_close(logits, torch.cat(expected))
