"""A checkpoint's own head, against transformers' `MtpModel` on the whole text at once."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.architectures import DELTA_NET, save
from tests.support.drafts import add_head, guess_freely
from tests.support.engines import request, run, start_service
from tests.support.loras import save_lora
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.same_bits import bits, subjects
from workers.checkpoint.lora import read_lora
from workers.common.settings import ModelSettings
from workers.plan import plan
from workers.plan.estimate import estimate

SMALL = {"kv_memory": "4MiB", "max_context": 256}
PROMPT = random_prompt(37)


def save_deepseek(folder):
    save(folder, "DeepSeek-V3")
    add_head(folder, "deepseek")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]  # its own names layer 61
    return model


def save_qwen(folder):
    """A hybrid, whose step is fused."""
    rope = {"head_dim": 32, "rope_parameters": {"mrope_section": [2, 1, 1]}}
    save_tiny(folder, "qwen3_5_text", **DELTA_NET | rope, mtp_num_hidden_layers=1)
    add_head(folder, "qwen")
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.config.num_mtp_layers, model.config.mtp_layer_types = 1, ["full_attention"]
    return model


@torch.inference_mode()
def expected_logits(model, head, tokens, guesses):
    """After a guess, the head goes on from its own hidden state."""
    hidden = model(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states[-1]
    for count in range(len(guesses) + 1):
        ids = torch.tensor([tokens[1:] + guesses[:count]])
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        _, logits, _ = head(ids, hidden, None, positions, None)
        hidden = torch.cat([hidden, head.forward_layer(0, hidden, positions, None, ids)[:, -1:]], 1)
    return logits[0, 0]


def watch(engine):
    """A list that gains each guess's text, the guesses before it, and its logits."""
    guesser, seen = engine.scheduler.speculator.drafter.model, []
    usual = guesser.logits

    def logits(rows):
        result = usual(rows)
        for (shadow, span, _), own in zip(rows, result, strict=True):
            if span.stop >= len(shadow.tokens):
                seen.append((list(shadow.real.tokens), list(shadow.guesses), own.clone()))
        return result

    guesser.logits = logits
    return seen


@pytest.mark.parametrize(("make", "execution"), [(save_deepseek, "eager"), (save_qwen, "compiled")])
def test_its_logits_are_those_of_transformers(tmp_path, make, execution):
    model = make(tmp_path)
    head = MtpModel.from_pretrained(model, device_map={"": "cpu"}).eval()
    service = start_service(tmp_path, step_tokens=16, **SMALL)
    deployment, engine = service.handshake.deployment, guess_freely(service.engine)
    assert "guesses come from its multi-token head" in deployment.execution_reason
    assert (deployment.execution, deployment.warnings) == (execution, [])
    seen = watch(engine)
    for prompts in ([PROMPT], [[*PROMPT[:34], 5], PROMPT[9:]]):  # then from cached pages, and in a batch
        events = run(engine, *(request(prompt, 6) for prompt in prompts))
        assert [event["ids"] for event in events] == [greedy(model, prompt, 6) for prompt in prompts]
    assert engine.stats.prefix_hits and engine.stats.model_guessed_tokens
    assert {len(guesses) for _, guesses, _ in seen} >= {0, 1, 2}
    for tokens, guesses, logits in seen:
        torch.testing.assert_close(logits, expected_logits(model, head, tokens, guesses), atol=2e-3, rtol=0)


def assert_guesses_right(model, engine, prompt):
    head, seen = MtpModel.from_pretrained(model, device_map={"": "cpu"}).eval(), watch(engine)
    run(engine, request(prompt, 6))
    assert seen
    for tokens, guesses, logits in seen:
        torch.testing.assert_close(logits, expected_logits(model, head, tokens, guesses), atol=2e-3, rtol=0)


@pytest.mark.parametrize("make", [save_deepseek, save_qwen])
def test_it_guesses_as_well_from_a_prefix_on_disk(tmp_path, make):
    model, prompt = make(tmp_path / "model"), random_prompt(100)
    for _ in range(2):
        engine = guess_freely(start_service(tmp_path / "model", kv_dir=str(tmp_path / "kv"), **SMALL).engine)
        assert_guesses_right(model, engine, prompt)
    assert engine.stats.kv_dir_loaded_tokens


def test_the_first_adapter_leaves_what_it_has_cached(tmp_path):
    model = save_deepseek(tmp_path / "model")
    save_lora(model, tmp_path / "lora", target_modules=["o_proj"])
    service = start_service(tmp_path / "model", lora_memory="4MiB", **SMALL)
    run(engine := guess_freely(service.engine), request(PROMPT, 1))
    service.adapters.add(read_lora("a", tmp_path / "lora"))
    assert_guesses_right(model, engine, PROMPT)


@pytest.mark.parametrize("settings", [{"dtype": "float32"}, {"dtype": "bfloat16", "quantize": "int8"}])
def test_the_same_bits(tmp_path, settings):
    save_qwen(tmp_path)
    plain = start_service(tmp_path, speculate=False, **settings, **SMALL)
    assert "head" not in plain.handshake.deployment.execution_reason
    engine = guess_freely(start_service(tmp_path, **settings, **SMALL).engine)
    assert list(map(bits, run(engine, *subjects()))) == [bits(run(plain.engine, each)[0]) for each in subjects()]
    assert engine.stats.model_guessed_tokens


@pytest.mark.parametrize(
    ("settings", "renamed", "reason"),
    [
        ({"devices": "cpu+cpu"}, "mtp.fc.weight", "the model is split"),
        ({}, "mtp.fc.other", "transformers can't load it"),
        ({}, "mtp.fc.qweight", "its weights are quantised"),
    ],
)
def test_a_head_that_cannot_run_is_left_out_with_its_reason(tmp_path, settings, renamed, reason):
    model = save_qwen(tmp_path)
    expected, tensors = greedy(model, PROMPT, 6), load_file(tmp_path / "model.safetensors")
    tensors[renamed] = tensors.pop("mtp.fc.weight")
    save_file({name: each.clone() for name, each in tensors.items()}, tmp_path / "model.safetensors", {"format": "pt"})
    service = start_service(tmp_path, **settings, **SMALL)
    assert f"its multi-token head is not used, since {reason}" in service.handshake.deployment.execution_reason
    assert run(service.engine, request(PROMPT, 6))[0]["ids"] == expected


def test_the_plan_counts_a_head_only_if_the_checkpoint_has_it(tmp_path):
    def planned():
        (launch,) = plan([ModelSettings(model=str(tmp_path), devices="cpu", dtype="float32")], alone=True)
        return estimate(launch).placement.uses["cpu"], (tmp_path / "model.safetensors").stat().st_size

    save(tmp_path, "DeepSeek-V3")  # whose config states one
    before, small = planned()
    add_head(tmp_path, "deepseek")
    after, large = planned()
    assert after.weights - before.weights == pytest.approx(large - small, rel=0.05)
    real = start_service(tmp_path, **SMALL).handshake.deployment
    assert real.kv_bytes == real.kv_tokens * after.token_bytes
