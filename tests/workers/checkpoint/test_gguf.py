"""Finding, refusing and describing GGUF files. Their weights are tested in `loading/test_packed.py`."""

import json
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from tokenizers import pre_tokenizers
from transformers import AutoTokenizer

from benchmarks.to_gguf import add_tokenizer
from tests.support.engines import request, run, start_service
from tests.support.samples import SAMPLES
from tests.support.servers import environment
from tests.support.tokenizers import SMOL, sentencepiece_tokenizer
from workers.checkpoint import hub
from workers.checkpoint.gguf import header, index, names, vocabulary
from workers.checkpoint.tokenizer import load_tokenizer
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings

LLAMA = SAMPLES / "llama3.gguf"
SPLIT = sorted(SAMPLES.glob("llama-split-*.gguf"))
LISTING = [
    "README.md", "config.json", "m-BF16.gguf", "m-F16.gguf", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf",
    "m.Q8_0.gguf", "m-UD-Q8_0.gguf", "mmproj-F16.gguf", "imatrix_unsloth.gguf", "small-Q2_K.gguf", "large-Q2_K.gguf",
    "Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf", "m-Q5_0-00001-of-00002.gguf",
]  # fmt: skip
TEXTS = [
    "Hello, world! It's 12345 or 3.14.",
    "  two spaces\n\n\tand a tab ",
    "naïve 日本語 🙂",
    "def f(x):\n    return x",
]


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("q4_k", ["m-Q4_K.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("Q8_0", ["m.Q8_0.gguf"]),
        ("small-Q2_K.gguf", ["small-Q2_K.gguf"]),
        ("Q6_K", LISTING[-3:-1]),
        ("m-Q6_K-00002-of-00002.gguf", LISTING[-3:-1]),
    ],
)
def test_a_tag_names_one_model(tag, files):
    assert names.choose("owner/m", LISTING, tag) == files


@pytest.mark.parametrize(
    ("tag", "said"),
    [
        (None, "has 11 GGUF models. Name one, as in owner/m:Q6_K. It has Q6_K, large-Q2_K.gguf, BF16, F16, "),
        ("Q3_K_S", "has no GGUF model for :Q3_K_S.* Q4_K_M, "),
        ("Q2_K", "has 2 GGUF models for :Q2_K.* It has large-Q2_K.gguf, small-Q2_K.gguf"),
        ("Q5_0", "lacks m-Q5_0-00002-of-00002.gguf"),
    ],
)
def test_a_tag_that_does_not_is_answered_with_the_choices(tag, said):
    with pytest.raises(StartupError, match=said):
        names.choose("owner/m", LISTING, tag)


def test_a_head_that_guesses_is_no_model_and_fp16_is_a_kind():
    files = ["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "m-fp16.gguf"]
    assert [names.choose("owner/m", files, tag) for tag in ("Q8_0", "FP16")] == [files[:1], files[-1:]]


def test_the_header_is_read_as_the_gguf_package_reads_it():
    theirs = gguf.GGUFReader(LLAMA)
    with LLAMA.open("rb") as file:
        ours = header.read([lambda size: file.read(100)])
    assert ours.values == {key: each.contents() for key, each in theirs.fields.items() if not key.startswith("GGUF.")}
    assert {name: (each.kind, each.shape, each.offset, each.nbytes) for name, each in ours.tensors.items()} == {
        each.name: (each.tensor_type.name, tuple(each.shape[::-1]), each.data_offset, each.n_bytes)
        for each in theirs.tensors
    }


def rewritten(path, values=None, tensors=None):
    """LLAMA with other values, of which None takes one out, and more tensors."""
    source, values = gguf.GGUFReader(LLAMA), values or {}
    writer = gguf.GGUFWriter(path, values.get("general.architecture", "llama"))
    for key, field in source.fields.items():
        if not key.startswith("GGUF.") and key not in (*values, "general.architecture"):
            writer.add_key_value(key, field.contents(), field.types[0])
    for key, value in values.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    own = {each.name: (each.data, each.tensor_type) for each in source.tensors}
    for name, (data, kind) in (own | (tensors or {})).items():
        writer.add_tensor(name, data, raw_dtype=kind)
    return finished(writer, path)


def finished(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


IQ2 = {"blk.0.ffn_up.weight": (np.zeros((32, 66), np.uint8), gguf.GGMLQuantizationType.IQ2_XXS)}
F32 = gguf.GGMLQuantizationType.F32


@pytest.mark.parametrize(
    ("values", "tensors", "said"),
    [
        ({"general.architecture": "rwkv7"}, None, "with the architecture rwkv7, which Baton can't run"),
        (None, IQ2, "with weights of the type IQ2_XXS, which Baton can't run"),
        ({"general.type": "adapter"}, None, "no model, but weights of the type adapter"),
        ({"llama.pooling_type": 3}, None, "an embedding model"),
        ({"llama.attention.head_count": None}, None, "lacks llama.attention.head_count"),
        (None, {"rope_freqs.weight": (np.arange(1, 9, dtype=np.float32), F32)}, "not scaled as Llama 3's"),
        (None, {"blk.0.attn_q_norm.weight": (np.ones(16, np.float32), F32)}, "the tensor blk.0.attn_q_norm.weight"),
        (None, {"output_norm.weight": (np.ones(16, np.float32), F32)}, "no weights of the right shape .* model.norm"),
        ({"tokenizer.ggml.pre": "new"}, None, "with the pre-tokenizer new, .* --tokenizer"),
    ],
)
def test_what_would_give_wrong_answers_is_refused_by_name(tmp_path, values, tensors, said):
    with pytest.raises(StartupError, match=said):
        start_service(rewritten(tmp_path / "model.gguf", values, tensors))


@pytest.mark.parametrize("keep", [0, 3, 30, 3000, -1000])
def test_a_file_that_is_cut_short_is_named(tmp_path, keep):
    (tmp_path / "model.gguf").write_bytes(LLAMA.read_bytes()[:keep])
    with pytest.raises(StartupError, match=r"model.gguf can't be read as GGUF: .* Download it again"):
        hub.fetch(str(tmp_path / "model.gguf"))


def test_a_split_model_needs_all_its_parts(tmp_path):
    shutil.copy(SPLIT[0], tmp_path)
    with pytest.raises(StartupError, match=f"Put {SPLIT[1].name} in the same folder"):
        hub.fetch(str(tmp_path / SPLIT[0].name))
    with pytest.raises(StartupError, match="it is split, and these parts have 10 of its"):
        hub.fetch(str((tmp_path / SPLIT[0].name).rename(tmp_path / "renamed.gguf")))


def test_a_file_is_one_model_by_any_name_and_another_once_its_weights_change(tmp_path):
    (tmp_path / "folder").mkdir()
    copies = [shutil.copy(LLAMA, tmp_path / each) for each in ("sha256-0123", "folder/m-Q8_0.gguf")]
    (tmp_path / "folder/config.json").write_text("{}")
    models = [*copies, tmp_path / "folder", f"{tmp_path}/folder:q8_0"]
    (fingerprint,) = {start_service(each, eager=True).handshake.fingerprint for each in models}
    data = bytearray(LLAMA.read_bytes())
    data[-64] ^= 1
    copies[0].write_bytes(data)
    assert start_service(copies[0], eager=True).handshake.fingerprint != fingerprint


def test_another_tokenizer_can_be_named_from_the_same_folder(tmp_path):
    rewritten(tmp_path / "model.gguf", {"tokenizer.ggml.pre": None, "general.sampling.temp": 0.6})
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    service = start_service(tmp_path, tokenizer=str(tmp_path), eager=True)
    assert len(run(service.engine, request([5, 6], 3))[0]["ids"]) == 3
    assert (service.handshake.stop_ids, service.handshake.sampling.temperature) == ([2], 0.6)


def test_a_real_tokenizer_and_template_come_back_as_they_were(tmp_path):
    original, writer = AutoTokenizer.from_pretrained(SMOL), gguf.GGUFWriter(tmp_path / "model.gguf", "llama")
    add_tokenizer(writer, original)
    with finished(writer, tmp_path / "model.gguf").open("rb") as file:
        values = header.read([file.read]).values
    vocabulary.tokenizer_of(values).save_pretrained(tmp_path)
    ours, chat = AutoTokenizer.from_pretrained(tmp_path), [{"role": "user", "content": each} for each in TEXTS]
    assert ours(TEXTS).input_ids == original(TEXTS).input_ids
    assert ours.apply_chat_template(chat).input_ids == original.apply_chat_template(chat).input_ids
    assert ours.batch_decode(ours(TEXTS).input_ids) == TEXTS
    assert vocabulary.generation_config_of(values)["eos_token_id"] == original.encode("<|endoftext|><|im_end|>")


def saved_tokenizer(folder, architecture, kind, words, marks, **more):
    """Of single characters and then `marks`, which has their types, as a worker loads it."""
    letters = (
        sorted(pre_tokenizers.ByteLevel.alphabet()) if kind == "gpt2" else ["<unk>", "<s>", "</s>", *"▁\nHi", "▁H"]
    )
    own = {"model": kind, "pre": words, "tokens": [*letters, *marks], **more}
    own |= {"token_type": [1] * len(letters) + list(marks.values())}
    own |= {"merges": []} if kind == "gpt2" else {"scores": [0.0] * len(own["tokens"])}
    values = {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": each for key, each in own.items()}
    vocabulary.tokenizer_of(values).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps({"model_type": architecture.replace("gemma3", "gemma3_text")}))
    (folder / index.NAME).write_text(index.Index(architecture=architecture, files=[], tensors={}).model_dump_json())
    launch = SimpleNamespace(settings=ModelSettings(model="tiny"), folder=folder, tokenizer_folder=None)
    return load_tokenizer(launch), values


def test_deepseeks_marks_are_tokens_and_none_is_made_up(tmp_path):
    marks = {"<｜begin▁of▁sentence｜>": 3, "<｜User｜>": 3, "<｜tool▁sep｜>": 4, "<think>": 4}
    tokenizer, _ = saved_tokenizer(tmp_path, "qwen2", "gpt2", "deepseek-r1-qwen", marks, bos_token_id=256)
    assert tokenizer.encode("".join(marks)) == [256, 257, 258, 259]
    assert tokenizer.decode([256, 257, 258, 259], skip_special_tokens=True) == "".join(list(marks)[2:])
    assert len(tokenizer) == 260 and max(tokenizer.encode("<|endoftext|>")) < 256
    assert tokenizer.encode("e\u0301") == tokenizer.encode("é")


def test_phi_3s_marks_take_the_line_break_after_them(tmp_path):
    tokenizer, _ = saved_tokenizer(tmp_path, "phi3", "llama", "default", {"<|user|>": 3})
    assert tokenizer.tokenize("<|user|>\nHi")[1:] == ["▁H", "i"]


def test_gemmas_turns_are_marks_even_where_the_file_says_otherwise(tmp_path):
    marks = {"<start_of_turn>": 1, "<end_of_turn>": 1, "<eos>": 3, "<|tool_call>": 4}
    tokenizer, values = saved_tokenizer(tmp_path, "gemma3", "llama", "default", marks)
    assert tokenizer.encode("".join(marks), add_special_tokens=False) == [8, 9, 10, 11]
    assert tokenizer.decode([8, 9, 10, 11], skip_special_tokens=True) == ""
    assert vocabulary.generation_config_of(values)["eos_token_id"] == [9, 10]


FETCH = """
import json, sys
from workers.checkpoint import hub, hub_timeout
from workers.common.errors import StartupError

hub_timeout.TIMEOUT = 3
for line in sys.stdin:
    try:
        snapshot = hub.fetch(*json.loads(line))
        print(json.dumps([snapshot.weight_bytes, snapshot.revision]), flush=True)
    except StartupError as error:
        print(json.dumps(str(error)), flush=True)
"""


@pytest.mark.slow
def test_only_the_chosen_files_are_downloaded_and_only_if_they_can_run(hub, tmp_path):
    parts = {f"Q8_0/{each.name.replace('split', 'Q8_0')}": each.read_bytes() for each in SPLIT}
    strange = rewritten(tmp_path / "strange.gguf", tensors=IQ2).read_bytes()
    hub.files = {"config.json": b"{}", "llama-F16.gguf": b"unread", "llama-IQ2_XXS.gguf": strange, **parts}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", FETCH], env=environment(hub.env), **pipes) as child:

        def fetch(name, weights=True):
            print(json.dumps([name, None, weights]), file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline())
            return answer, sorted(each.name for each in (tmp_path / "cache").glob("*/snapshots/**/*.*"))

        assert fetch("owner/model") == (
            "owner/model has 3 GGUF models. Name one, as in owner/model:Q8_0. It has Q8_0, F16, IQ2_XXS.",
            [],
        )
        refusal, files = fetch("owner/model:IQ2_XXS")
        assert "weights of the type IQ2_XXS" in refusal and files == []
        assert fetch("owner/model:Q8_0", weights=False) == ([0, hub.commit], [])
        whole = [sum(map(len, parts.values())), hub.commit], [each.partition("/")[2] for each in parts]
        assert fetch("owner/model:Q8_0") == whole

        gguf_files, config = hub.files, {"quantization_config": {"quant_method": "exl2"}}
        hub.files = {"config.json": json.dumps(config).encode(), "model.safetensors": b"unread"}
        refusal, files = fetch("owner/other")
        assert "can't read 'exl2'" in refusal and "model.safetensors" not in files

        modelopt = json.dumps({"quantization": {"quant_algo": "FP8"}}).encode()
        hub.files |= {"config.json": b"{}", "hf_quant_config.json": modelopt}
        refusal, files = fetch("owner/third")
        assert "ModelOpt's FP8" in refusal and "model.safetensors" not in files

        hub.files, hub.faults["all"] = gguf_files, "busy"
        assert fetch("owner/model:Q8_0")[0] == whole[0]
