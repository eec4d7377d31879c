"""A draft model's and a head's passes are CUDA graphs too, and keep the simulated GPU's rules."""

import pytest

from tests.support.drafts import add_head, guess_freely
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.simulated_gpu import machine

pytest.importorskip("triton")

SMALL = {"max_batch": 1, "step_tokens": 16, "kv_memory": 2**18, "max_context": 32}
PROMPT = random_prompt(7)


def guesses(folder, device, **settings):
    """The answer, and every guess that was made on the way, by the tokens and guesses before it."""
    service = start_service(folder, devices=device, **SMALL, **settings)
    drafter, made = guess_freely(service.engine).scheduler.speculator.drafter, {}
    model, service.engine.ahead = drafter.model, True  # as on a GPU, so that the same steps have guesses

    def noting(rows):
        found = model(rows)
        made.update(
            {(*row.shadow.real.tokens, None, *row.shadow.guesses): each for row, each in zip(rows, found, strict=True)}
        )
        return found

    drafter.model = noting
    if device != "cpu":
        machine.clear_counts()
    (event,) = run(service.engine, request(PROMPT, 6))
    return event["ids"], made, service.handshake.deployment


def on_gpu(folder, **settings):
    machine.reset()
    return *guesses(folder, "cuda:0", **settings), machine.faults + machine.syncs, machine.launches["mm"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["draft", "head"])
def test_they_guess_as_on_a_cpu(simulate, tmp_path, kind):
    model = save_tiny(tmp_path, num_hidden_layers=1, num_key_value_heads=1, num_nextn_predict_layers=1)
    settings = {"draft": str(tmp_path)} if kind == "draft" else {}
    if kind == "head":
        add_head(tmp_path, "deepseek", layers=1)
    ids, made, deployment, faults, outside_graphs = simulate(on_gpu, tmp_path, **settings)
    assert (faults, deployment.warnings, outside_graphs) == ([], [], 0)
    assert deployment.execution == "captured" and deployment.execution_reason.endswith("captured)")
    assert ids == greedy(model, PROMPT, 6)
    expected = guesses(tmp_path, "cpu", **settings)[1]
    assert made.keys() == expected.keys() and {each[-1] is None for each in made} == {True, False}
    for before, guess in made.items():
        assert guess == pytest.approx(expected[before], abs=1e-3)
