"""SmolLM2 through the official SDKs, against transformers' own answers in float32."""

import math
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pytest
import torch
from pydantic import BaseModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.models import greedy
from tests.support.schemas import conforming
from tests.support.tokenizers import SMOL

CONTEXT = 384
QUESTION = "What is the capital of France? Answer in one sentence."
STORY = "The keeper of the lighthouse counted the ships every night and wrote their names in a book. "


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).eval()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(SMOL)


def chat(server, text, **options):
    return server.client.chat.completions.create(model=SMOL, messages=[{"role": "user", "content": text}], **options)


def said(reply):
    return reply.choices[0].message.content


@torch.no_grad()
def likeliest(model, prompt, draft):
    """The model's choice at each of the draft's positions, and the next. Only its greedy answer is repeated so.

    That takes one pass, and `generate()` one for each token.
    """
    return model(torch.tensor([prompt + draft]), logits_to_keep=len(draft) + 1).logits[0].argmax(-1).tolist()


@pytest.fixture(scope="module")
def check(smol, model, tokenizer):
    """Sends the prompts together, and compares each answer with the model's greedy one, token for token."""

    def check(texts, count):
        def ask(text):
            return chat(smol, text, temperature=0, max_tokens=count, logprobs=True)

        with ThreadPoolExecutor(len(texts)) as pool:
            replies = list(pool.map(ask, texts))
        for text, reply in zip(texts, replies, strict=True):
            prompt = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
            draft = [index for entry in reply.choices[0].logprobs.content for index in tokenizer.encode(entry.token)]
            ids = likeliest(model, prompt["input_ids"], draft)[:count]
            words = [tokenizer.decode([index]) for index in ids if index != tokenizer.eos_token_id]
            assert [entry.token for entry in reply.choices[0].logprobs.content] == words
            assert said(reply) == tokenizer.decode(ids, skip_special_tokens=True)
            assert reply.choices[0].finish_reason == ("stop" if len(words) < len(ids) else "length")
            assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt["input_ids"]), len(ids))
        return replies

    return check


def test_greedy_alone_to_its_natural_end(check):
    (reply,) = check([QUESTION], 60)
    assert reply.choices[0].finish_reason == "stop"


def test_greedy_in_a_mixed_batch(smol, check):
    steps = smol.metric("engine_steps_total")
    check(["Tell me a story.", "Explain gravity in detail.", STORY * 3 + "Go on.", "List ten fruits."], 16)
    assert smol.metric("engine_steps_total") - steps < 3 * 16


def test_greedy_across_prefill_chunks_and_after_a_prefix_hit(check):
    (first,) = check(["Read this. " + STORY * 10 + "Who counted?"], 12)
    (second,) = check(["Read this. " + STORY * 10 + "What was written?"], 12)
    assert first.usage.prompt_tokens - first.usage.prompt_tokens_details.cached_tokens > 2 * 64
    assert second.usage.prompt_tokens - second.usage.prompt_tokens_details.cached_tokens < 32


def test_greedy_after_preemption(smol, check):
    before = smol.metric("num_preemptions_total")
    check([f"{name} said: {STORY * 4} Write a long story about that." for name in ("Ann", "Bob", "Cy", "Di")], 40)
    assert smol.metric("num_preemptions_total") > before


@pytest.mark.parametrize("extreme", [{"temperature": 1e-8}, {"temperature": 1, "top_p": 0.0001}])
def test_extreme_sampling_values_give_the_greedy_text(smol, extreme):
    assert said(chat(smol, "Invent a name.", max_tokens=10, **extreme)) == said(
        chat(smol, "Invent a name.", max_tokens=10, temperature=0)
    )


def test_a_seed_repeats_every_choice_and_the_choices_differ(smol):
    def texts(**options):
        reply = chat(smol, "Invent a name.", max_tokens=8, temperature=1.5, **options)
        return [choice.message.content for choice in reply.choices]

    three = texts(seed=1, n=3)
    assert len(set(three)) == 3
    assert texts(seed=1) == three[:1] != texts(seed=2)
    assert texts() != texts()


def test_logprobs_are_finite_and_the_same_streamed_and_plain(smol):
    options = {"temperature": 0.02, "top_p": 0.1, "logprobs": True, "top_logprobs": 20, "max_tokens": 6, "seed": 0}
    plain = chat(smol, "Hello!", **options).choices[0].logprobs.content
    chunks = chat(smol, "Hello!", stream=True, **options)
    streamed = [entry for chunk in chunks for entry in chunk.choices[0].logprobs.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in plain]
    numbers = [[top.logprob for entry in side for top in (entry, *entry.top_logprobs)] for side in (plain, streamed)]
    assert len(numbers[0]) == 6 * 21 and all(map(math.isfinite, numbers[0]))
    assert numbers[1] == pytest.approx(numbers[0], abs=1e-3)


def test_echo_scores_a_batch_of_prompts_as_the_model_does(smol, model, tokenizer):
    prompts = [tokenizer.encode(text) for text in (STORY * 5, "你好, world")]
    reply = smol.post("/v1/completions", prompt=prompts, echo=True, logprobs=1, max_tokens=0)
    for prompt, choice in zip(prompts, conforming("CreateCompletionResponse", reply)["choices"], strict=True):
        with torch.no_grad():
            truth = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
        first, *rest = choice["logprobs"]["token_logprobs"]
        assert first is None
        assert rest == pytest.approx([truth[at, token].item() for at, token in enumerate(prompt[1:])], abs=1e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(truth.amax(-1).tolist(), abs=1e-3)
        assert choice["text"] == tokenizer.decode(prompt)
    assert reply["usage"]["completion_tokens"] == 0


def test_an_echo_reads_its_prompt_once_for_all_its_choices(smol, tokenizer):
    prompts = [tokenizer.encode(text + STORY * 9)[:100] for text in ("Echo. ", "And again. ")]
    options = {"prompt": prompts, "echo": True, "logprobs": 2, "max_tokens": 2, "temperature": 0}
    before = smol.metric("prefix_cache_hits_total")
    choices = smol.post("/v1/completions", n=4, **options)["choices"]
    assert smol.metric("prefix_cache_hits_total") - before == 2 * 3 * 96  # every whole page, for all but the first
    alone = smol.post("/v1/completions", **options)["choices"]
    for index, choice in enumerate(choices):
        own, expected = choice["logprobs"], alone[index // 4]["logprobs"]
        assert (own["tokens"], own["text_offset"]) == (expected["tokens"], expected["text_offset"])
        assert own["token_logprobs"][1:] == pytest.approx(expected["token_logprobs"][1:], abs=1e-3)


def test_an_echo_scores_the_token_that_ends_the_answer_too(smol, tokenizer):
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {tokenizer.eos_token_id: 100}}
    (choice,) = smol.post("/v1/completions", prompt=[100, 101], **options)["choices"]
    assert (choice["finish_reason"], choice["logprobs"]["tokens"][2:]) == ("stop", [tokenizer.eos_token])


def test_a_text_completion_equals_generate(smol, model, tokenizer):
    chunks = smol.client.completions.create(model=SMOL, prompt="Once upon a", temperature=0, stream=True)
    expected = tokenizer.decode(greedy(model, tokenizer.encode("Once upon a"), 16))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_bias_penalties_and_token_limits_reach_the_sampler(smol, tokenizer):
    (cat,), (dog,) = tokenizer.encode(" cat"), tokenizer.encode(" dog")

    def text(**options):
        return smol.post("/v1/completions", prompt="I like my", temperature=0, max_tokens=4, **options)["choices"][0][
            "text"
        ]

    assert text(logit_bias={cat: 100}) == " cat" * 4
    assert text(logit_bias={cat: 100}, stop_token_ids=[cat]) == ""
    assert text(logit_bias={cat: 100, dog: 50}, stop_token_ids=[cat], min_tokens=2) == " dog dog"
    assert text(logit_bias={cat: 100, dog: 50}, repetition_penalty=100).startswith(" cat dog")
    assert text(logit_bias={tokenizer.eos_token_id: 100, dog: 50}, min_tokens=1) == " dog"


def test_the_context_can_be_filled_to_its_last_token(smol):
    reply = smol.client.completions.create(model=SMOL, prompt=[100] * (CONTEXT - 1), max_tokens=1)
    assert reply.usage.total_tokens == CONTEXT


def test_the_sdk_raises_its_own_error_classes(smol):
    with pytest.raises(openai.BadRequestError, match=r"maximum context length is 384 .* has 5\d\d tokens") as caught:
        chat(smol, " word" * 500, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert caught.value.request_id
    with pytest.raises(openai.NotFoundError, match=SMOL):
        smol.client.models.retrieve("gpt-4")
    assert [each.id for each in smol.client.models.list()] == [smol.client.models.retrieve(SMOL).id] == [SMOL]


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


class Trip(BaseModel):
    to: Place
    back: Place | None


@pytest.fixture(scope="module")
def answer(check):
    """The model's answer to the question, and so every dialect's."""
    return said(check([QUESTION], 30)[0])


def test_the_sdks_helpers_for_chats(smol, answer):
    ask = {"model": SMOL, "messages": [{"role": "user", "content": QUESTION}], "temperature": 0, "max_tokens": 80}
    with smol.client.chat.completions.stream(**ask) as stream:
        assert said(stream.get_final_completion()) == answer
    assert isinstance(smol.client.chat.completions.parse(**ask, response_format=Trip).choices[0].message.parsed, Trip)


def test_responses_through_the_sdk(smol, answer):
    responses, ask = smol.client.responses, {"model": SMOL, "temperature": 0, "max_output_tokens": 80}
    first = responses.create(**ask, input=QUESTION)
    assert first.output_text == responses.retrieve(first.id).output_text == answer
    with responses.stream(**ask, input=QUESTION) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == answer
        assert stream.get_final_response().output_text == answer
    follow = responses.parse(**ask, input="Again, as JSON.", previous_response_id=first.id, text_format=Place)
    assert follow.output_parsed.city == "Paris"
    assert follow.usage.input_tokens > first.usage.total_tokens and follow.usage.input_tokens_details.cached_tokens
    tools = {"tools": [openai.pydantic_function_tool(Place)], "tool_choice": {"type": "function", "name": "Place"}}
    with responses.stream(**ask, input=QUESTION, **tools, parallel_tool_calls=False) as stream:
        assert isinstance(stream.get_final_response().output[-1].parsed_arguments, Place)


def test_messages_through_anthropics_sdk(smol, answer):
    ask = {"model": SMOL, "max_tokens": 80, "extra_body": {"temperature": 0}}
    question = [{"role": "user", "content": QUESTION}]
    with anthropic.Anthropic(base_url=smol.url, api_key="none", max_retries=0) as client:
        assert client.messages.create(**ask, messages=question).content[0].text == answer
        assert isinstance(client.messages.parse(**ask, messages=question, output_format=Place).parsed_output, Place)
        ask["tools"] = [{"name": "look_up", "input_schema": Place.model_json_schema()}]
        forced = {"type": "any", "disable_parallel_tool_use": True}
        with client.messages.stream(**ask, messages=question, tool_choice=forced) as stream:
            reply = stream.get_final_message()
        (call,) = reply.content
        assert reply.stop_reason == "tool_use" and Place.model_validate(call.input)
        result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "Paris"}]}
        history = [*question, reply.to_param(), result]
        assert "Paris" in client.messages.create(**ask, messages=history, tool_choice={"type": "none"}).content[0].text


def test_easydels_routes(smol, answer):
    assert smol.post("/instruct", instruction=QUESTION, temperature=0) == {"response": answer}
    assert smol.post("/chat", prompt=QUESTION, history=[], temperature=0) == {"response": answer}


def test_the_gateway_has_not_loaded_torch(smol):
    psutil = pytest.importorskip("psutil")
    if not psutil.LINUX:
        pytest.skip("needs /proc")

    def has_torch(pid):
        return any("libtorch" in mapping.path for mapping in psutil.Process(pid).memory_maps())

    chat(smol, "Hi", max_tokens=1)
    assert has_torch(smol.workers[0]["pid"])
    assert not has_torch(smol.process.pid)


def test_echoed_offsets_index_the_prompt_that_was_sent(smol):
    prompt = "<|im_start|>user\nHi there<|im_end|>\n"
    (choice,) = smol.post("/v1/completions", prompt=prompt, echo=True, logprobs=0, max_tokens=0)["choices"]
    assert choice["text"] == "".join(choice["logprobs"]["tokens"]) == prompt
    assert all(map(prompt.startswith, choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]))


def test_a_prefilled_answer_goes_on_as_in_transformers(smol, model, tokenizer):
    messages = [
        {"role": "user", "content": "List the days of the week."},
        {"role": "assistant", "content": "Monday, Tuesday,"},
    ]
    prompt = tokenizer.apply_chat_template(messages, continue_final_message=True, return_dict=False)
    ids = model.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0, len(prompt) :]
    body = {"messages": messages, "max_tokens": 4, "temperature": 0}
    chat_reply = smol.post("/v1/chat/completions", **body, continue_final_message=True, add_generation_prompt=False)
    texts = [smol.post("/v1/messages", **body)["content"][0]["text"], chat_reply["choices"][0]["message"]["content"]]
    assert texts == [tokenizer.decode(ids)] * 2 == [" Wednesday, Thursday,"] * 2
