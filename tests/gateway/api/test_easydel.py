"""/chat and /instruct are chats."""

import json

import pytest

from tests.support.tokenizers import sentencepiece_tokenizer


@pytest.mark.parametrize(
    ("path", "body", "turns"),
    [
        ("/instruct", {"instruction": "IDS?", "system": None, "temperature": None}, []),
        ("/instruct", {"instruction": "IDS?", "system": "Be kind."}, [("system", "Be kind.")]),
        ("/chat", {"prompt": "IDS?", "history": None}, []),
        (
            "/chat",
            {"prompt": "IDS?", "system": "s", "history": [["a", "b"], ["c", ""]]},
            [("system", "s"), ("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "")],
        ),
    ],
)
def test_the_prompt_is_that_of_the_chat(quick, path, body, turns):
    messages = [{"role": role, "content": text} for role, text in [*turns, ("user", "IDS?")]]
    expected = sentencepiece_tokenizer().apply_chat_template(messages, return_dict=False)
    assert json.loads(quick.post(path, **body)["response"]) == expected


def test_the_temperature_reaches_the_worker(quick):
    for path, name in (("/chat", "prompt"), ("/instruct", "instruction")):
        assert json.loads(quick.post(path, temperature=0.3, **{name: "SAMPLING?"})["response"])["temperature"] == 0.3
