"""How a runner is chosen, and that the probe tells faults from rounding."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.support.architectures import save
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.tokenizers import SMOL
from workers.common.errors import StartupError
from workers.model.backends.cpu.build import can_build
from workers.model.backends.cpu.linear import PackedLinear
from workers.model.backends.plain import attention as plain
from workers.model.backends.plain.attention import attend
from workers.model.backends.plain.forward import ModelForward
from workers.model.probe import PROBE_PAGES, probe, take_reference
from workers.model.runners.paged import PagedModel
from workers.model.runners.survey import survey

pytestmark = pytest.mark.slow

CPU = torch.device("cpu")


def probed(model):
    reference = take_reference(model, CPU, 512)
    paged = PagedModel.plain(model, CPU, survey(model, CPU), PROBE_PAGES)

    def fault(kernel):
        forward = ModelForward(model, paged.layers, [kernel] * len(paged.layers))
        return probe(reference, replace(paged, forward=forward).logits)

    return fault


def wrong_scale(query, key, value, cache, layout, options):
    return attend(query, key, value, cache, layout, options._replace(scale=2 * options.scale))


def forgets_between_steps(query, key, value, cache, layout, options):
    return attend(query, key, value, torch.zeros_like(cache), layout, options)


def wrong_only_in_decode(query, key, value, cache, layout, options):
    result = attend(query, key, value, cache, layout, options)
    return result.flip(0) if len(query) == len(layout.spans) else result


def not_finite(query, *rest):
    return torch.full_like(query, torch.nan)


def raises(*arguments):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_one_reference_guards_any_number_of_candidates(tmp_path, dtype):
    fault = probed(save_tiny(tmp_path).to(dtype))
    for faulty, words in [
        (wrong_scale, "off by"),
        (forgets_between_steps, "off by"),
        (wrong_only_in_decode, "off by"),
        (not_finite, "not finite"),
        (raises, "RuntimeError: no kernel image"),
    ]:
        assert words in fault(faulty)
    assert fault(attend) is None


def test_no_false_alarm_on_a_real_model_in_bfloat16():
    fault = probed(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16))
    assert fault(attend) is None
    assert fault(forgets_between_steps)


@pytest.mark.parametrize(
    ("model_type", "config", "words"),
    [
        ("falcon", {"alibi": True}, "ALiBi"),
        (
            "mimo_v2_flash",
            {"head_dim": 16, "v_head_dim": 8, "moe_intermediate_size": 8, "n_routed_experts": 8},
            "differ",
        ),
        ("doge", {}, "attention replaced|mask"),
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64}, "place in the batch|layers of type"),
    ],
)
def test_forcing_paged_on_a_misfit_names_the_cause(tmp_path, model_type, config, words):
    save_tiny(tmp_path, model_type, **config)
    with pytest.raises(StartupError, match=rf"The paged runner can't run .*({words}).*Use --runner auto"):
        start_service(tmp_path, runner="paged", dtype="bfloat16")


def test_a_model_that_fails_the_probe_is_restored_and_served(tmp_path, monkeypatch):
    model = save_tiny(tmp_path)
    monkeypatch.setattr(plain, "attend", wrong_scale)
    service = start_service(tmp_path)
    assert service.handshake.deployment.runner == "per-sequence"
    assert "off by" in service.handshake.deployment.runner_reason
    assert run(service.engine, request(random_prompt(40), 10))[0]["ids"] == greedy(model, random_prompt(40), 10)


def test_longrope_is_paged_when_its_switch_is_out_of_reach(tmp_path):
    model = save(tmp_path, "Phi-3 with LongRoPE")
    service = start_service(tmp_path, max_context=32)
    assert service.handshake.deployment.runner == "paged"
    assert run(service.engine, request(random_prompt(22), 10))[0]["ids"] == greedy(model, random_prompt(22), 10)


@pytest.mark.parametrize(("name", "words"), [("Mamba", "read whole"), ("BART", "equal lengths")])
def test_faults_smaller_than_rounding_are_found_in_bfloat16(tmp_path, name, words):
    save(tmp_path, name, initializer_range=0.02, init_std=0.02)
    assert words in start_service(tmp_path, dtype="bfloat16").handshake.deployment.runner_reason


def test_a_model_that_keeps_its_state_in_its_modules_gets_no_cache(tmp_path):
    """Or one request would read another's state, by less than the probe allows for in 16 bits."""
    save_tiny(tmp_path, "recurrent_gemma", num_hidden_layers=3, lru_width=64)
    assert "no usable cache" in start_service(tmp_path, dtype="bfloat16").handshake.deployment.runner_reason


@pytest.mark.skipif(not can_build(), reason="needs a C compiler")
def test_only_layers_whose_weights_are_never_read_are_packed(tmp_path):
    def packed(model):
        return {name for name, module in model.named_modules() if isinstance(module, PackedLinear)}

    save(tmp_path / "toy", "Remote code")
    toy = start_service(tmp_path / "toy", trust_remote_code=True).engine.runner.stepper.model
    assert packed(toy) == {"layers.0.qkv", "layers.1.qkv", "lm_head"}

    save_tiny(tmp_path / "tied", tie_word_embeddings=True)
    assert len(packed(start_service(tmp_path / "tied").engine.runner.paged.model)) == 2 * 7 + 1
