"""/tokenize, /detokenize and /tokenizer_info, against transformers' tokenizers."""

import pytest
from transformers import AutoTokenizer

from gateway.access.admission import may_generate
from gateway.access.keys import Key
from gateway.fleet.fleet import Fleet
from gateway.fleet.worker import Worker
from tests.support.tokenizers import SMOL, sentencepiece_tokenizer
from workers.protocol.messages import Handshake

TEXTS = ["Hello there, world", "你好 🦙\n\n  the end ", ""]


@pytest.fixture(scope="module", params=["scripted", pytest.param("smol", marks=pytest.mark.slow)])
def pair(request):
    tokenizer = AutoTokenizer.from_pretrained(SMOL) if request.param == "smol" else sentencepiece_tokenizer()
    return request.getfixturevalue(request.param), tokenizer


@pytest.mark.parametrize("text", TEXTS)
def test_a_text_there_and_back(pair, text):
    server, tokenizer = pair
    assert server.post("/tokenize", prompt=text)["tokens"] == tokenizer.encode(text)
    reply = server.post("/tokenize", prompt=text, add_special_tokens=False, return_token_strs=True)
    assert reply["tokens"] == tokenizer.encode(text, add_special_tokens=False)
    assert (reply["token_strs"], reply["count"]) == (tokenizer.tokenize(text), len(reply["tokens"]))
    assert server.post("/detokenize", tokens=reply["tokens"])["prompt"] == text
    assert server.post("/detokenize", tokens=tokenizer.encode(text))["prompt"] == tokenizer.decode(
        tokenizer.encode(text)
    )


def test_a_chat_gets_the_prompt_that_it_would_run_with(pair):
    server, tokenizer = pair
    messages = [{"role": "user", "content": "Hi"}]
    expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert server.post("/tokenize", messages=messages)["tokens"] == expected


def test_the_info_leads_to_the_special_ids_as_lm_eval_finds_them(pair):
    server, tokenizer = pair
    info = server.http.get("/tokenizer_info").json()
    assert info["chat_template"] == tokenizer.chat_template
    assert server.http.get(f"/tokenizer_info/{info['model']}").json() == info
    for name in ("bos_token", "eos_token"):
        ids = server.post("/tokenize", prompt=info[name], add_special_tokens=False)["tokens"]
        assert ids == [getattr(tokenizer, f"{name}_id")]


def test_a_text_may_be_longer_than_the_context(scripted):
    reply = scripted.post("/tokenize", prompt="b" * 50_000)
    assert reply["count"] == 50_002 > reply["max_model_len"]


@pytest.mark.parametrize(("models", "expected"), [(None, True), ({"generate"}, True), ({"embed"}, False)])
def test_a_generator_is_the_default_only_for_a_key_that_may_use_it(models, expected):
    fleet = Fleet(1)
    for task in ("embed", "generate"):
        fleet.workers.append(Worker(task, [task]))
        fleet.workers[-1].handshake = Handshake.model_construct(task=task)
    assert may_generate(fleet, Key("ann", models=models)) == expected
