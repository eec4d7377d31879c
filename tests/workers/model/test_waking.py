"""A worker's start after a sleep, which leaves out the checks that the same files and kernels have passed."""

import pytest

from tests.support.drafts import add_head, blurred, guess_freely
from tests.support.engines import run
from tests.support.loras import answers, asking, error, save_lora
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.samples import assert_writers_logprobs, last_step, sample
from workers.common.settings import ModelSettings
from workers.model import startup
from workers.model.runners import fit
from workers.plan import plan


@pytest.fixture
def references(monkeypatch):
    """The models whose own logits have been taken to check against."""
    taken, take = [], fit.take_reference
    monkeypatch.setattr(fit, "take_reference", lambda model, *rest: taken.append(model) or take(model, *rest))
    return taken


def start(model, **settings):
    """The first service, and what wakes its successor."""
    defaults = {"devices": "cpu", "dtype": "float32", "idle_timeout": 1}
    (launch,) = plan([ModelSettings(model=str(model), **defaults | settings)], alone=True)
    first = startup.start(launch)
    return first, lambda: startup.start(launch.model_copy(update={"checked": first.handshake.checked}))


@pytest.mark.parametrize("name", ["awq", "llama3"])
def test_a_quantised_checkpoint_wakes_unchecked_with_its_writers_logits(tmp_path, references, name):
    _, wake = start(sample(name, tmp_path))
    assert_writers_logprobs(last_step(wake()), name)
    assert len(references) == 1


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "kv_dtype": "int8"}], ids=["float32", "rounded"])
def test_a_wake_with_a_draft_and_an_adapter_gives_the_same_bits(tmp_path, references, settings):
    model, prompt = save_tiny(base := tmp_path / "base"), random_prompt(20)
    adapted = save_lora(model, tmp_path / "lora")
    draft = blurred(base, tmp_path / "draft")
    first, wake = start(base, draft=str(draft), lora={"a": str(tmp_path / "lora")}, **settings)
    woken = wake()
    assert len(references) == 2 and woken.handshake.checked == first.handshake.checked
    assert woken.handshake.deployment.execution_reason == first.handshake.deployment.execution_reason
    guess_freely(woken.engine)
    asked = [asking(first, name, prompt, 12, logprobs=0) for name in ("a", None)]
    before, after = answers(first, *asked), answers(woken, *asked)
    assert [(each["ids"], each["logprobs"]) for each in after] == [(each["ids"], each["logprobs"]) for each in before]
    if not settings:
        assert error(adapted, asked[0], after[0]) < 1e-3 and after[1]["ids"] == greedy(model, prompt, 12)


@pytest.mark.parametrize("name", ["qwen3.5-moe-f16", "gpt-oss-f16", "lfm2", "gemma4"])
def test_a_wake_finds_the_same_layers_without_their_products(tmp_path, references, name):
    first, wake = start(sample(name, tmp_path))
    woken = wake()
    assert woken.engine.runner.paged.layers == first.engine.runner.paged.layers and len(references) == 1
    assert last_step(woken)["logprobs"] == last_step(first)["logprobs"]


@pytest.mark.parametrize("changed", ["draft", "kernels"])
def test_what_has_changed_during_the_sleep_is_checked(tmp_path, references, monkeypatch, changed):
    save_tiny(tmp_path / "base")
    save_tiny(tmp_path / "draft", seed=1)
    first, wake = start(tmp_path / "base", draft=str(tmp_path / "draft"))
    if changed == "draft":
        save_tiny(tmp_path / "draft", seed=2)
    else:
        monkeypatch.setattr(startup, "kernels_name", lambda: "kernels-upgraded.so")
    assert wake().handshake.checked not in (None, first.handshake.checked) and len(references) == 4


def test_a_head_still_guesses_after_a_wake(tmp_path, references):
    model, prompt = save_tiny(tmp_path, num_nextn_predict_layers=1), random_prompt(20)
    add_head(tmp_path, "deepseek")
    woken = start(tmp_path)[1]()
    assert "guesses come from its multi-token head" in woken.handshake.deployment.execution_reason
    assert run(guess_freely(woken.engine), asking(woken, None, prompt, 12))[0]["ids"] == greedy(model, prompt, 12)
    assert len(references) == 3  # the head's twice
