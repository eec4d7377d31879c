"""Tiny byte-level tokenizers with the chat templates and control tokens of real model families."""

from functools import cache
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.tokenizers import sentencepiece_tokenizer

_QWEN = ("<|im_end|>", "<|im_start|>", "<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>")
_MISTRAL = (
    "</s>",
    "[INST] [/INST] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_CALLS] [ARGS] "
    "[CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CONTENT] [THINK] [/THINK]",
    "",
)
_GLM = (
    "<|user|>",
    "[gMASK] <sop> <|system|> <|assistant|> <|observation|>",
    f"{_QWEN[2]} <arg_key> </arg_key> <arg_value> </arg_value>",
)
_GEMMA = (
    '<|turn> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|tool_response> <tool_response|> <|"|>'
)
# Each family's end of a turn, its other special tokens, and its added tokens that aren't special.
FAMILIES = {
    "qwen3": _QWEN,
    "qwen3.5": _QWEN,
    "qwen3-coder": _QWEN,
    "smollm3": _QWEN,
    "glm4.5": _GLM,
    "glm4.7": (_GLM[0], f"{_GLM[1]} {_GLM[2]}", ""),  # its tags are special here, so that both kinds are tried
    "gemma4": ("<turn|>", _GEMMA, ""),
    "llama3.1": ("<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|eom_id|> <|python_tag|>", ""),
    "mistral-nemo": _MISTRAL,
    "mistral-small": _MISTRAL,
    "ministral": _MISTRAL,
    "gpt-oss": ("<|return|>", "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>", ""),
}
# Tokens that straddle the places where a form's parts meet.
_STRADDLING = ['{"', '":', '",', '"}', "}}", "}Ċ", "ĊĊ", ">Ċ", ">{", "Ġ{", "}]", "},", ".<", "Ċ<", '\\"', "Ġt"]


@cache
def family_tokenizer(name):
    """Any other name gives the SentencePiece-style tokenizer, whose template has no tools."""
    if name not in FAMILIES:
        return sentencepiece_tokenizer()
    end, special, added = FAMILIES[name]
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *_STRADDLING]
    backend = Tokenizer(models.BPE({token: at for at, token in enumerate(tokens)}, list(map(tuple, _STRADDLING))))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special.split())
    backend.add_tokens(added.split())
    template = (Path(__file__).parent / "templates" / f"{name}.jinja").read_text(encoding="utf-8")
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token=end, chat_template=template)
