"""A GGUF file's tokenizer, chat template, stop tokens and sampling defaults, as transformers would have them."""

import json
from typing import Any

from gguf import TokenType
from tokenizers import Tokenizer, normalizers, pre_tokenizers
from transformers import TokenizersBackend
from transformers.integrations.gguf import gguf_tokenizer_mapping as tables

from workers.checkpoint.quantized.weight import Unsupported

# Ways to cut a text into words that are beyond transformers' table. Each is GPT-2's, and some first part the digits.
AS_GPT2 = ("gpt-2", "phi-2", "olmo", "mpt", "granite-docling")
DIGITS_APART = ("smollm", "starcoder", "refact", "command-r", "codeshell", "exaone")
# These take a word that is in the vocabulary whole, and start a text with BOS unless the file says otherwise.
AS_LLAMA3 = ("llama3", "llama-v3", "llama-bpe", "falcon3", "pixtral", "lfm2", "tekken")
WHOLE_WORDS = (*AS_LLAMA3, "smaug-bpe", "gpt-4o")  # SmolLM3's and gpt-oss's do only the first
COMPOSING = ("qwen2", "qwen35", "deepseek-r1-qwen")  # which normalise to NFC
MARKS = (TokenType.CONTROL, TokenType.USER_DEFINED)
# Gemma's special tokens, which files may have as text. llama.cpp's converter does that so that its parser sees them.
GEMMA_MARKS = {"<start_of_turn>", "<end_of_turn>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>",
               "<|tool_response>", "<tool_response|>", '<|"|>'}  # fmt: skip
# A file names two or three of the tokens that end an answer, so the others are known by their text.
ENDS = {"<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>", "<end_of_turn>",
        "<eos>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"}  # fmt: skip
SAMPLING = {"temperature": "temp", "top_k": "top_k", "top_p": "top_p", "min_p": "min_p",
            "repetition_penalty": "penalty_repeat"}  # fmt: skip
SPECIAL = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}


def tokenizer_of(values: dict[str, Any]) -> Any:
    """Raises Unsupported where a wrong guess would only show as worse answers."""
    names = tables.GGUF_TOKENIZER_MAPPING["tokenizer"].items()
    own = {name: values[f"tokenizer.{key}"] for key, name in names if f"tokenizer.{key}" in values}
    kind, words = own.get("tokenizer_type"), own.get("pre_tokenizer_type")
    if kind not in tables.GGUF_TOKENIZER_TYPES or "tokens" not in own:
        raise Unsupported(f"a tokenizer of the kind {kind}")
    if kind == "gpt2" and words not in (*tables.GGUF_PRE_TOKENIZER_SPLITS, *AS_GPT2, *DIGITS_APART):
        raise Unsupported(f"the pre-tokenizer {words}" if words else "no name for its pre-tokenizer")
    own["token_type"], architecture = _kinds(values), values["general.architecture"]
    backend, _ = tables.convert_gguf_tokenizer(architecture, own)
    backend = _with_own_marks(backend, own, strips=(architecture, kind) == ("phi3", "llama"))
    if words in COMPOSING:
        backend.normalizer = normalizers.NFC()
    if words in DIGITS_APART:
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    if words in WHOLE_WORDS:
        backend.model.ignore_merges = True
    if own.get("add_prefix_space") is False and isinstance(backend.pre_tokenizer, pre_tokenizers.Metaspace):
        backend.pre_tokenizer.prepend_scheme = "never"
    ids = {name: values.get(f"tokenizer.ggml.{key}_token_id") for name, key in SPECIAL.items()}
    return TokenizersBackend(
        tokenizer_object=backend,
        add_bos_token=values.get("tokenizer.ggml.add_bos_token", kind == "llama" or words in AS_LLAMA3),
        add_eos_token=values.get("tokenizer.ggml.add_eos_token", False),
        chat_template=_template(values),
        **{name: own["tokens"][index] for name, index in ids.items() if index in range(len(own["tokens"]))},
    )


def _kinds(values: dict[str, Any]) -> list[int]:
    tokens, kinds = values.get("tokenizer.ggml.tokens", []), values.get("tokenizer.ggml.token_type", [])
    return [TokenType.CONTROL if token in GEMMA_MARKS else kind for token, kind in zip(tokens, kinds, strict=False)]


def _with_own_marks(backend: Tokenizer, own: dict[str, Any], strips: bool) -> Tokenizer:
    """transformers adds marks that the model has no row for, and drops those that aren't ASCII, as DeepSeek's.

    With `strips`, as in Phi-3, a mark takes the white space after it.
    """
    state, tokens = json.loads(backend.to_str()), own["tokens"]
    added = {each["id"]: each for each in state["added_tokens"] if each["id"] < len(tokens)}
    lost = {
        at: token
        for at, (token, kind) in enumerate(zip(tokens, own["token_type"], strict=False))
        if kind in MARKS and at not in added and token.startswith("<") and own["tokenizer_type"] == "gpt2"
    }
    if lost:
        state["model"]["vocab"] = {lost.get(at, token): at for token, at in state["model"]["vocab"].items()}
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    for at, token in lost.items():
        added[at] = plain | {"id": at, "content": token, "special": own["token_type"][at] == TokenType.CONTROL}
    for each in added.values() if strips else ():
        each["rstrip"] = each["content"] not in ("<unk>", "<s>", "<|endoftext|>")
    return Tokenizer.from_str(json.dumps(state | {"added_tokens": [added[at] for at in sorted(added)]}))


def _template(values: dict[str, Any]) -> str | dict[str, str] | None:
    usual = values.get("tokenizer.chat_template")
    named = {name: values[f"tokenizer.chat_template.{name}"] for name in values.get("tokenizer.chat_templates", ())}
    return named | ({"default": usual} if usual else {}) if named else usual


def generation_config_of(values: dict[str, Any]) -> dict[str, Any]:
    tokens = enumerate(zip(values.get("tokenizer.ggml.tokens", []), _kinds(values), strict=False))
    ends = {token: at for at, (token, kind) in tokens if token in ENDS and kind in MARKS}
    if "<|return|>" in ends:  # in gpt-oss's turns the other only ends a message
        ends.pop("<|end|>", None)
    named = {values[key] for each in ("eos", "eot", "eom") if (key := f"tokenizer.ggml.{each}_token_id") in values}
    sampling = {name: values.get(f"general.sampling.{key}") for name, key in SAMPLING.items()}
    stated = {name: round(value, 6) for name, value in sampling.items() if value is not None}  # they were float32
    return {"eos_token_id": sorted({*ends.values(), *named}), **stated} | ({"do_sample": True} if stated else {})
