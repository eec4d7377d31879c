"""Folders as people publish and edit them, which `save_pretrained` alone never writes."""

import json

import pytest
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.architectures import save
from tests.support.devices import load_model
from tests.support.encoders import post, save_encoder, wordpiece_tokenizer
from tests.support.engines import request, run, start_service
from tests.support.models import greedy, random_prompt, save_tiny
from tests.support.tokenizers import EOS, sentencepiece_tokenizer
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.capacity import context_limit

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}


def edit(path, change):
    stated = json.loads(path.read_text())
    change(stated)
    path.write_text(json.dumps(stated))


@pytest.mark.parametrize("runner", ["paged", "per-sequence"])
def test_yarn_added_as_qwens_card_says(tmp_path, runner):
    unscaled = save_tiny(tmp_path, "qwen3", head_dim=16, max_position_embeddings=64)
    edit(tmp_path / "config.json", lambda config: config.update(rope_scaling=YARN))
    prompt = random_prompt(240)
    expected = greedy(AutoModelForCausalLM.from_pretrained(tmp_path), prompt, 16)
    assert expected != greedy(unscaled, prompt, 16)
    service = start_service(tmp_path, max_context=256, runner=runner)
    assert run(service.engine, request(prompt, 16))[0]["ids"] == expected
    assert not any("rope_theta" in warning for warning in service.handshake.deployment.warnings)


def test_a_base_that_added_scaling_overrides_is_reported(tmp_path):
    save_tiny(tmp_path, "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    edit(tmp_path / "config.json", lambda config: config.update(rope_scaling=YARN))
    (warning,) = load_model(tmp_path).deployment.warnings
    assert "`rope_theta` is 10000 instead of 500000" in warning


@pytest.mark.parametrize(
    ("positions", "scaling", "usual", "most"),
    [
        (64, YARN, 256, 256),
        (80, YARN, 256, 256),  # Qwen3 states more than its original length
        (256, YARN, 256, 256),  # DeepSeek has counted it in
        (32, YARN, 32, 256),
        (64, {"type": "yarn", "factor": 4.0}, 256, 256),
        (64, {"rope_type": "linear", "factor": 2.0}, 64, 128),
        (64, {"rope_type": "dynamic", "factor": 2.0}, 64, 64),
        (64, None, 64, 64),
    ],
)
def test_scaled_rope_sets_the_context(positions, scaling, usual, most):
    config = AutoConfig.for_model("qwen2", max_position_embeddings=positions, rope_scaling=scaling and dict(scaling))
    assert context_limit(config, ModelSettings()) == usual
    assert context_limit(config, ModelSettings(max_context=most)) == most
    with pytest.raises(StartupError, match=f"allows at most {most}"):
        context_limit(config, ModelSettings(max_context=most + 1))


def test_an_end_of_turn_that_only_the_config_lists_ends_the_answer(tmp_path):
    prompt = random_prompt(9)
    ids = greedy(save_tiny(tmp_path), prompt, 8)
    edit(tmp_path / "config.json", lambda config: config.update(eos_token_id=[EOS, ids[4]]))
    reply = post(start_service(tmp_path), "/v1/completions", prompt=prompt, max_tokens=8, temperature=0).json()
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert reply["usage"]["completion_tokens"] == ids.index(ids[4]) + 1


def test_every_files_stop_ids_count(tmp_path):
    save(tmp_path, "Gemma 3 with vision")
    edit(tmp_path / "generation_config.json", lambda config: config.update(eos_token_id=10))
    edit(tmp_path / "config.json", lambda config: config.update(eos_token_id=[11, 5000]))
    edit(tmp_path / "config.json", lambda config: config["text_config"].update(eos_token_id=12))
    edit(tmp_path / "tokenizer_config.json", lambda config: config.update(eot_token="<0x0A>"))
    assert start_service(tmp_path).handshake.stop_ids == [EOS, 10, 11, 12, 13]


def test_stop_ids_that_earlier_releases_missed_stay_out_of_their_fingerprint(tmp_path):
    """Or no answer could move in an upgrade."""
    save_tiny(tmp_path)
    edit(tmp_path / "config.json", lambda config: config.update(eos_token_id=[EOS, 11]))
    usual, as_released = (start_service(tmp_path, stop_ids=ids).handshake for ids in (None, [EOS]))
    assert usual.legacy_fingerprint == as_released.legacy_fingerprint
    assert usual.fingerprint != as_released.fingerprint


def test_an_id_that_only_the_configs_class_has_ends_nothing(tmp_path):
    save_tiny(tmp_path, "gemma", head_dim=16)  # whose default is 1
    edit(tmp_path / "config.json", lambda config: config.pop("eos_token_id"))
    assert start_service(tmp_path).handshake.stop_ids == [EOS]


def outgrown(tokenizer):
    size = len(tokenizer)
    tokenizer.add_tokens(["<late>"])
    return tokenizer, size


def assert_named(response, name, size):
    assert response.status_code == 400
    assert f'`{name}` has the token id {size}, "<late>"' in response.json()["error"]["message"]


def test_a_prompts_token_beyond_the_embeddings_is_named(tmp_path):
    tokenizer, size = outgrown(sentencepiece_tokenizer())
    save_tiny(tmp_path, vocab_size=size)
    tokenizer.save_pretrained(tmp_path)
    service = start_service(tmp_path)
    assert_named(post(service, "/v1/completions", prompt=["a", "b <late>"]), "prompt[1]", size)
    chat = [{"role": "user", "content": "<late>"}]
    assert_named(post(service, "/v1/chat/completions", messages=chat), "messages", size)


@pytest.mark.parametrize(
    ("head", "path", "body", "name"),
    [
        ("", "/v1/embeddings", {"input": ["a", "b <late>"]}, "input[1]"),
        ("ForTokenClassification", "/classify", {"input": ["a", "b <late>"]}, "input[1]"),
        ("ForSequenceClassification", "/v1/rerank", {"query": "a", "documents": ["a", "<late>"]}, "documents[1]"),
        ("ForSequenceClassification", "/v1/rerank", {"query": "<late>", "documents": ["a"]}, "query"),
    ],
)
def test_an_encoders_token_beyond_the_embeddings_is_named(tmp_path, head, path, body, name):
    tokenizer, size = outgrown(wordpiece_tokenizer())
    save_encoder(tmp_path, head, tokenizer=tokenizer, vocab_size=size, num_labels=2 if "Token" in head else 1)
    assert_named(post(start_service(tmp_path), path, **body), name, size)
