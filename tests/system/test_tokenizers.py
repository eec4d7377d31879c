"""Tokenizers and templates that aren't the usual kind, and the flags that override them."""

import json

import pytest
from transformers import AutoTokenizer

from gateway.text.tokenizer import Tokenizer
from tests.support.engines import start_service
from tests.support.models import greedy, save_tiny
from tests.support.servers import Server
from tests.support.tokenizers import BOS, SMOL, VOCAB_SIZE, sentencepiece_tokenizer
from workers.common.errors import StartupError
from workers.common.transport import run_loop
from workers.protocol.messages import TokenizerInfo

pytestmark = pytest.mark.slow

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "你好，今天天气怎么样"}]
PYTHON_TOKENIZER = f"""
from transformers import PreTrainedTokenizer

TOKENS = ["<unk>", "<s>", "</s>", "▁", *map(chr, range(33, 127)), *"你好，今天气怎么样"]
TOKENS += [chr(0x6C34 + index) for index in range({VOCAB_SIZE} - len(TOKENS))]

class HanTokenizer(PreTrainedTokenizer):
    vocab_size = len(TOKENS)

    def get_vocab(self):
        return {{token: index for index, token in enumerate(TOKENS)}}

    def _tokenize(self, text):
        return list(text.replace(" ", "▁"))

    def _convert_token_to_id(self, token):
        return TOKENS.index(token) if token in TOKENS else 0

    def _convert_id_to_token(self, index):
        return TOKENS[index]

    def convert_tokens_to_string(self, tokens):
        return "".join(tokens).replace("▁", " ")

    def build_inputs_with_special_tokens(self, first, second=None):
        return [1, *first]
"""


def chat_prompt(service, messages=CHAT):
    """The ids that the gateway makes of a chat, given this worker's description of its tokenizer."""
    tokenizer = Tokenizer(TokenizerInfo.model_validate_json(service.tokenizer_json), VOCAB_SIZE, remote=None)
    return run_loop(tokenizer.encode_chat(messages, {}))


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """A model with no chat template."""
    folder = tmp_path_factory.mktemp("bare")
    save_tiny(folder)
    (folder / "chat_template.jinja").unlink()
    return folder


def test_a_tokenizer_that_is_only_python_code_runs_in_the_worker(tmp_path):
    model = save_tiny(tmp_path)
    for name in ("tokenizer.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    (tmp_path / "tokenization_han.py").write_text(PYTHON_TOKENIZER, encoding="utf-8")
    config = {"tokenizer_class": "HanTokenizer", "auto_map": {"AutoTokenizer": ["tokenization_han.HanTokenizer", None]}}
    config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    config["chat_template"] = "<s>{% for each in messages %}{{ each.content }}</s>{% endfor %}"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match="--trust-remote-code"):
        start_service(tmp_path)

    tokenizer = AutoTokenizer.from_pretrained(tmp_path, trust_remote_code=True)
    prompt = tokenizer.apply_chat_template(CHAT, return_dict=False)
    expected = tokenizer.decode(greedy(model, prompt, 20), skip_special_tokens=True)
    assert not expected.isascii()
    with Server("serve", tmp_path, "--devices", "cpu", "--dtype", "float32", "--trust-remote-code") as server:
        options = {"max_tokens": 20, "temperature": 0, "ignore_eos": True}
        chunks = server.stream("/v1/chat/completions", messages=CHAT, **options)
        assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == expected
        assert server.post("/v1/completions", prompt="你好", **options)["usage"]["prompt_tokens"] == 3
        bad = {"messages": CHAT, "chat_template_kwargs": {"tokenize": False}}
        assert server.http.post("/v1/chat/completions", json=bad).json()["error"]["param"] == "chat_template_kwargs"


def test_a_model_with_no_template_gets_a_plain_one_after_its_bos(bare):
    text = "System: Be brief.\nUser: 你好，今天天气怎么样\nAssistant:"
    assert chat_prompt(start_service(bare)) == sentencepiece_tokenizer().encode(text)


@pytest.mark.parametrize("in_file", [False, True])
def test_a_template_can_be_given(bare, tmp_path, in_file):
    template = "{{ bos_token }}Q: {{ messages[0].content }}"
    (tmp_path / "mine.jinja").write_text(template, encoding="utf-8-sig")
    service = start_service(bare, chat_template=str(tmp_path / "mine.jinja") if in_file else template)
    assert chat_prompt(service) == sentencepiece_tokenizer().encode("<s>Q: Be brief.", add_special_tokens=False)


@pytest.mark.parametrize("text", ["", "\ufeff \n", "{# to do #}"])
def test_an_empty_template_is_refused(bare, tmp_path, text):
    (tmp_path / "mine.jinja").write_text(text, encoding="utf-8")
    with pytest.raises(StartupError, match=r"--chat-template .*empty"):
        start_service(bare, chat_template=str(tmp_path / "mine.jinja"))


def test_an_empty_template_in_the_models_folder_is_refused_unless_another_is_given(tmp_path):
    save_tiny(tmp_path)
    (tmp_path / "chat_template.jinja").write_text("")
    with pytest.raises(StartupError, match=r"chat_template\.jinja is empty"):
        start_service(tmp_path)
    assert chat_prompt(start_service(tmp_path, chat_template="{{ bos_token }}")) == [BOS]


def test_stop_bos_and_pad_ids_can_be_given(bare):
    usual, changed = start_service(bare), start_service(bare, stop_ids=[7, 8], bos_id=2, pad_id=1)
    assert (usual.handshake.stop_ids, changed.handshake.stop_ids) == ([2], [7, 8])
    assert (chat_prompt(usual)[0], chat_prompt(changed)) == (BOS, [2, *chat_prompt(usual)[1:]])
    assert changed.tokenizer.pad_token_id == 1
    assert usual.handshake.fingerprint != changed.handshake.fingerprint


def test_another_models_tokenizer_can_be_given(tmp_path):
    save_tiny(tmp_path, vocab_size=49152)
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(CHAT, add_generation_prompt=True)
    assert chat_prompt(start_service(tmp_path, tokenizer=SMOL)) == expected["input_ids"]


@pytest.mark.parametrize(
    "setting", [{"chat_template": "absent.jinja"}, {"chat_template": "{% if"}, {"stop_ids": [999]}, {"bos_id": 999}]
)
def test_a_bad_override_is_named(bare, setting):
    with pytest.raises(StartupError, match="--" + next(iter(setting)).replace("_", "-")):
        start_service(bare, **setting)
