"""Config files as people really save them, and several models behind one gateway."""

import json
import re

import pytest

from gateway.cli.config import load_config
from tests.support.models import greedy, save_tiny
from tests.support.servers import Server, baton
from tests.support.tokenizers import sentencepiece_tokenizer
from workers.common.errors import StartupError

CONFIG = """# Zoë's server
port = 9000
dtype = "BF16"
[sampling]
top_k = 5

[[models]]
model = "owner/chat"
aliases = ["gpt-4o"]
devices = "CUDA:0 + cuda:1, cuda:2"
kv-memory = "8 GiB"
sampling = { temperature = 0.5 }

[[models]]
model = "owner/small"
dtype = "float32"
devices = ["cpu", "cpu"]
kv_memory = "8GB"
"""


def load(tmp_path, text, encoding="utf-8", **flags):
    (tmp_path / "baton.toml").write_bytes(text.encode(encoding))
    return load_config(tmp_path / "baton.toml", flags)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_config_as_it_is_really_saved(tmp_path, encoding, newline):
    config = load(tmp_path, CONFIG.replace("\n", newline), encoding)
    chat, small = config.models
    assert config.server.port == 9000
    assert (chat.dtype, chat.kv_memory, chat.aliases) == ("bfloat16", 8 * 2**30, ["gpt-4o"])
    assert chat.device_groups == [["cuda:0", "cuda:1"], ["cuda:2"]]
    assert (chat.sampling.temperature, chat.sampling.top_k) == (0.5, 5)
    assert (small.dtype, small.kv_memory, small.device_groups) == ("float32", 8 * 10**9, [["cpu"], ["cpu"]])


def test_sampling_defaults_merge_value_by_value_however_they_are_spelt(tmp_path):
    text = 'sampling = { top_k = 5, min_p = 0.1 }\n[[models]]\nmodel = "a"\nsampling = { top-k = 9, top_p = 0.5 }'
    (model,) = load(tmp_path, text, sampling={"top_p": 0.8}).models
    assert model.sampling.model_dump(exclude_none=True) == {"top_k": 9, "min_p": 0.1, "top_p": 0.8}


def test_flags_go_before_the_file_and_a_model_can_be_picked(tmp_path):
    config = load(tmp_path, CONFIG, port="1234", dtype="fp16", model="owner/small", host=None)
    assert (config.server.port, config.server.host) == (1234, "127.0.0.1")
    assert [(each.model, each.dtype) for each in config.models] == [("owner/small", "float16")]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("prot = 1", ["'prot'", "Did you mean 'port'", "max_context"]),
        ('[[models]]\nmodel = "a"\ndevice = "cpu"', ["model 1", "Did you mean 'devices'"]),
        ('[[models]]\nmodel = "a"\nsampling = { temp = 1 }', ["'temp'", "temperature"]),
        ('[[models]]\nname = "a"', ["model 1", "which model"]),
        ('[models]\nmodel = "a"', ["[[models]]"]),
        ('[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"\naliases = ["a"]', ["'a' is used twice"]),
        ('devices = "gpu0"', ["'gpu0'", "cuda:N"]),
        ('dtype = "float8"', ["dtype", "bfloat16", "'float8'"]),
        ("kv_memory = 8", ["kv_memory", "8GB"]),
        ("kv_memory = 8GB", ["line 1", "quotes"]),
        ("port = 99999", ["port", "65535"]),
        ("max_batch = true", ["max_batch"]),
        ("sampling = { temperature = false }", ["temperature", "number"]),
        ('[[models]]\nmodel = "a"\nport = 1', ["'port'", "Move it above"]),
        ('[[keys]]\nname = "a"\nkey = "b"\nmax-queue = 1', ["'max-queue'", "Move it above"]),
        ('[[keys]]\nname = "a"\napi_key = "b"', ["write the secret as `key`"]),
        ("```toml\nport = 1\n```", ["Remove the ```"]),
        (" \n", ["is empty"]),
        ("port =\xa08000", ["line 1", "no-break spaces"]),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    with pytest.raises(StartupError) as caught:
        load(tmp_path, text)
    assert all(word in str(caught.value) for word in words), caught.value


def test_a_mistake_keeps_its_models_number_when_that_model_is_picked(tmp_path):
    with pytest.raises(StartupError, match="model 2: dtype"):
        load(tmp_path, '[[models]]\nmodel = "a"\n[[models]]\nmodel = "b"\ndtype = "wide"', model="b")


@pytest.mark.parametrize("value", ["many", True])
def test_a_mistake_outside_the_file_names_the_flag_and_the_variable(value):
    with pytest.raises(StartupError, match=r"^--max-batch \(BATON_MAX_BATCH\)"):
        load_config(None, {"max_batch": value})


def test_a_misspelt_variable_is_named_and_other_programs_variables_are_not():
    names = ["MAX_CONTXT", "WORKER_SECRETS", "MAX_CONTEXT", "SERVICE_HOST", "TEAM_KEY"]
    result = baton("compose", "--gpus", 0, env={f"BATON_{name}": "64" for name in names})
    assert re.findall(r"BATON_(\w+) is not a setting. Did you mean BATON_(\w+)", result.stderr) == [
        ("MAX_CONTXT", "MAX_CONTEXT"),
        ("WORKER_SECRETS", "WORKER_SECRET"),
    ]


def test_a_missing_device_is_named_before_any_model_is_looked_for(tmp_path):
    (tmp_path / "baton.toml").write_text('[[models]]\nmodel = "./absent"\n[[models]]\nmodel = "b"\ndevices = "cuda:99"')
    result = baton("serve", "--port", 0, env={"BATON_CONFIG": str(tmp_path / "baton.toml")})
    assert result.returncode == 1 and "cuda:99" in result.stderr and "cpu" in result.stderr.partition("Error")[2]


def test_two_models_each_with_its_own_names_and_defaults(tmp_path):
    first, second = save_tiny(tmp_path / "a", seed=1), save_tiny(tmp_path / "b", seed=2)
    stated = {"do_sample": True, "temperature": 1.9, "top_k": 1, "repetition_penalty": 1.7}
    for name in "ab":
        (tmp_path / name / "generation_config.json").write_text(json.dumps(stated))
    (tmp_path / "baton.toml").write_text(f"""
        devices = "cpu"
        dtype = "float32"
        [[models]]
        model = '{tmp_path / "a"}'
        name = "first"
        aliases = ["gpt-4o"]
        [[models]]
        model = '{tmp_path / "b"}'
        name = "second"
        sampling = {{ repetition_penalty = 1.2 }}
    """)
    prompt = sentencepiece_tokenizer().encode("the water in the well, the water on the wall")
    pieces = sentencepiece_tokenizer().convert_ids_to_tokens(list(range(330)))
    letters = {index: 100 for index, piece in enumerate(pieces) if piece.isascii() and piece.isalpha()}

    with Server("serve", "--config", tmp_path / "baton.toml", fork_workers=True) as server:

        def tokens(**options):
            reply = server.post("/v1/completions", prompt=prompt, max_tokens=30, logit_bias=letters, **options)
            return reply["choices"][0]["text"]

        def expected(model, penalty):
            bias = [[[index], 100.0] for index in letters]
            return "".join(
                pieces[index] for index in greedy(model, prompt, 30, sequence_bias=bias, repetition_penalty=penalty)
            )

        assert [model.id for model in server.client.models.list()] == ["first", "gpt-4o", "second"]
        assert tokens(model="first") == tokens(model="gpt-4o") == expected(first, 1.7)
        assert tokens(model="second") == expected(second, 1.2)
        assert tokens(model="second", repetition_penalty=1) == expected(second, 1.0) != expected(second, 1.2)
        assert server.http.post("/v1/completions", json={"prompt": "a"}).json()["error"]["param"] == "model"
