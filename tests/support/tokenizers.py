"""A small SentencePiece-style tokenizer: a BOS, "▁" for spaces, and bytes for all that its vocabulary lacks."""

import string

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BOS, EOS = 1, 2
VOCAB_SIZE = 384  # more than the tokenizer has, as with many real models
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %} {{ call.function.name }}({{ call.function.arguments | tojson }})"
    "{% endfor %}{{ eos_token }}{% endfor %}{{ reasoning_effort }}{{ mood }}assistant:"
)


def sentencepiece_tokenizer(chat_template=TEMPLATE, as_gpt2=False):
    """`as_gpt2` spells the bytes for a family whose tokenizer transformers rebuilds in that style."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("i", "n"), ("e", "r"), ("o", "n"), ("▁", "w")]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += ["▁", *string.ascii_letters, *string.digits, *".,:!?", *map("".join, merges)]
    if as_gpt2:
        for byte, letter in bytes_to_unicode().items():
            tokens[3 + byte] = tokens[3 + byte] if letter in tokens else letter
    vocabulary = {token: index for index, token in enumerate(tokens)}
    backend = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", unk_token="<unk>", chat_template=chat_template
    )
