"""Any history reaches any template whole, in order, and in a way that keeps the cached prefix."""

import json
import random
import re
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest

from gateway.api.openai.messages import Message
from gateway.api.openai.tools import Function
from gateway.text.tokenizer import Tokenizer
from gateway.text.turns.history import fit
from tests.support.families import FAMILIES, family_tokenizer
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.checkpoint.tokenizer import describe, load_tokenizer, warn_of_plain_template
from workers.common.settings import ModelSettings

FOLDER = Path(__file__).parents[2] / "support/templates"
TEMPLATES = {path.stem: path.read_text(encoding="utf-8") for path in FOLDER.glob("*.jinja")} | {
    "parts only": "{% for m in messages %}{{ m.role }}:{% for p in m.content %}{{ p.text }}{% endfor %};{% endfor %}",
    "strict turns": "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.role }}:{{ m.content }};{% endfor %}",
}
TOOLS = [Function(name="ping").spec.for_template()]
every_template = pytest.mark.parametrize("name", sorted(TEMPLATES))


@cache
def model(name):
    tokenizer = family_tokenizer(name) if name in FAMILIES else sentencepiece_tokenizer(TEMPLATES[name])
    served = Tokenizer(describe(tokenizer, ModelSettings()), len(tokenizer), None)
    return served.local, served.style


def prompt(name, messages, tools=()):
    tokenizer, style = model(name)
    fitted, arguments = fit(style, [Message.model_validate(each).for_template() for each in messages], list(tools))
    return tokenizer.apply_chat_template(fitted, tokenize=False, add_generation_prompt=True, **arguments)


def history(seed):
    """Messages of every role in any order. Their texts are numbered, and so are the calls' arguments."""
    rng, numbers, messages = random.Random(seed), iter(range(1000)), []

    def text(kind="text"):
        return f"{kind}{next(numbers)}."

    for _ in range(rng.randint(1, 7)):
        kind = rng.choice(["system", "developer", "user", "user", "assistant", "silence", "calls", "calls", "tool"])
        if kind == "calls":
            ids = [text("id") for _ in range(rng.randint(1, 2))]
            calls = [
                {"id": each, "function": {"name": "ping", "arguments": json.dumps({"x": text("arg")})}} for each in ids
            ]
            messages.append({"role": "assistant", "content": rng.choice([None, text()]), "tool_calls": calls})
            messages += [{"role": "system", "content": text()}] if rng.random() < 0.1 else []
            messages += [{"role": "tool", "tool_call_id": each, "content": text()} for each in ids]
        elif kind == "silence":
            messages.append({"role": "assistant", "content": ""})
        else:
            messages.append({"role": kind, "content": rng.choice([str, as_part])(text())})
    return messages, rng.choice([TOOLS, []])


def as_part(text):
    return [{"type": "text", "text": text}]


@every_template
def test_every_text_of_any_history_is_in_the_prompt_in_order(name):
    for seed in range(150):
        messages, tools = history(seed)
        written, sent = prompt(name, messages, tools), json.dumps(messages)
        for pattern in (r"text\d+\.", r"arg\d+\."):
            assert re.findall(pattern, written) == re.findall(pattern, sent), (seed, written)


@every_template
def test_a_later_turn_begins_with_the_earlier_ones_prompt(name):
    for seed in range(100):
        messages, tools = history(seed)
        messages = [{"role": "user", "content": "text1000."}, *messages, {"role": "user", "content": "text1001."}]
        if name.startswith("mistral-"):  # their templates move the tools to the user's last message
            tools = []
        if name == "gpt-oss":  # its template takes text beside a call for reasoning, which it prints until the answer
            messages = [each | {"content": None} if "tool_calls" in each else each for each in messages]
        more = [{"role": role, "content": "more"} for role in ("assistant", "system", "user", "system")]
        earlier, later = prompt(name, messages, tools), prompt(name, messages + more, tools)
        assert later.startswith(earlier[: earlier.index("text1001.")] + "text1001."), seed


@pytest.mark.parametrize("name", sorted(TEMPLATES.keys() - {"parts only", "strict turns", "mistral-nemo"}))
def test_a_history_that_the_template_takes_is_left_alone(name):
    messages = [{"role": role, "content": f"{role} text"} for role in ("system", "user", "assistant", "user")]
    assert prompt(name, messages) == model(name)[0].apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True
    )


def test_a_system_message_after_a_result_does_not_end_the_reasoning():
    call = {"role": "assistant", "reasoning": "Hm, Oslo.", "tool_calls": [{"id": "a", "function": {"name": "ping"}}]}
    result = {"role": "tool", "tool_call_id": "a", "content": "pong"}
    messages = [{"role": "user", "content": "Hi"}, call, result, {"role": "system", "content": "Hurry."}]
    assert "Hm, Oslo." in prompt("gpt-oss", messages, TOOLS)


@pytest.mark.parametrize("file", ["chat_template.json", "processor_config.json", None])
def test_a_template_is_found_in_a_processors_files_or_its_lack_is_told(tmp_path, caplog, file):
    sentencepiece_tokenizer(None).save_pretrained(tmp_path)
    if file:
        (tmp_path / file).write_text(json.dumps({"chat_template": TEMPLATES["smolvlm2"]}))
    tokenizer = load_tokenizer(SimpleNamespace(settings=ModelSettings(), folder=tmp_path, tokenizer_folder=None))
    assert (tokenizer.chat_template == TEMPLATES["smolvlm2"]) == bool(file)
    warn_of_plain_template(tokenizer)
    assert ("no chat template" in caplog.text) == (not file)
