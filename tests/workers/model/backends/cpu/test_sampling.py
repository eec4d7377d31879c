import itertools

import numpy as np
import pytest
import torch
from numpy.typing import NDArray

from workers.model.backends.cpu import sampling as native
from workers.model.sampling import sampler as plain
from workers.protocol.messages import Sampling

SAMPLINGS = [
    Sampling(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    for temperature, top_k, top_p, min_p in itertools.product(
        (0, 0.7, 2), (0, 1, 3, 50), (0, 0.5, 0.95, 1), (0, 0.1, 1)
    )
]


def noise(rows: int, vocabulary: int) -> NDArray[np.float32]:
    """Far wider than the real noise, so that the tokens at the edge of a cut-off win often."""
    return np.exp(
        np.random.default_rng(0).normal(0, 6, (rows, -(-vocabulary // plain.BLOCK) + plain.BLOCK)), dtype=np.float32
    )


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("vocabulary", [5, 256, 4999])
@pytest.mark.parametrize("kind", ["smooth", "tied", "masked"])
def test_draws_the_same_tokens_as_torch(vocabulary: int, kind: str) -> None:
    logits = 3 * torch.randn(len(SAMPLINGS), vocabulary)
    if kind == "tied":
        logits = logits.round()
    if kind == "masked":
        logits[:, 1:].masked_fill_(torch.rand(len(logits), vocabulary - 1) < 0.9, -torch.inf)
    race = noise(*logits.shape)
    torch.set_num_threads(2)
    drawn = native.draw(logits, SAMPLINGS, race)
    torch.set_num_threads(1)
    assert drawn.tolist() == plain.draw(logits, SAMPLINGS, race).tolist()


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("spoilt", [1, 300])
def test_a_broken_row_stays_in_bounds(fault: float, spoilt: int) -> None:
    logits = torch.randn(len(SAMPLINGS), 300)
    logits[:, -spoilt:] = fault
    assert set(native.draw(logits, SAMPLINGS, noise(*logits.shape)).tolist()) <= set(range(300))


def test_bad_arguments_never_reach_the_kernel() -> None:
    logits = torch.randn(2, 300)
    with pytest.raises(ValueError, match="float32"):
        native.draw(logits.half(), SAMPLINGS[:2], noise(2, 300))
    with pytest.raises(ValueError, match="do not fit"):
        native.draw(logits, SAMPLINGS[:1], noise(2, 300))
    with pytest.raises(ValueError, match="do not fit"):
        native.draw(logits, SAMPLINGS[:2], noise(2, 200))
