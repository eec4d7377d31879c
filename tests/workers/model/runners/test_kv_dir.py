"""--kv-dir on real pools: what comes back has the same bits, and what was computed otherwise never does."""

import pytest
from transformers import MambaConfig

from tests.support.architectures import save
from tests.support.encoders import save_encoder
from tests.support.engines import request, run, start_service
from tests.support.models import random_prompt
from tests.support.ranks import on_ranks
from tests.support.same_bits import bits
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.model.backends.cpu import build
from workers.model.loading.skeleton import Skeleton
from workers.model.runners import kv_dir

pytestmark = pytest.mark.skipif(not build.can_build(), reason="needs a C compiler with OpenMP")

SMALL = {"kv_memory": 2**21, "step_tokens": 32, "max_batch": 2, "max_context": 256, "dtype": "bfloat16"}


def ask(service):
    (event,) = run(service.engine, request(random_prompt(101), 8, temperature=1, seed=1, logprobs=5))
    return event["cached_tokens"], bits(event)


def ask_second(service):
    """After another prompt, so that the pages have other numbers than at the first start."""
    run(service.engine, request(random_prompt(50, 7), 1))
    return ask(service)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Llama", {}),
        ("Llama", {"kv_dtype": "int8"}),
        ("Llama", {"devices": "cpu+cpu", "dtype": "float32"}),
        ("Mistral", {}),
        ("Gemma 4", {}),
        ("GLM-4.7-Flash", {}),
        ("Qwen3-Next", {}),
    ],
    ids=str,
)
def test_a_restart_gives_the_same_bits(tmp_path, name, settings):
    save(model := tmp_path / "model", name)
    settings = SMALL | settings | {"kv_dir": str(tmp_path / "kv")}
    cached, expected = ask(start_service(model, **settings))
    assert cached == 0
    assert ask_second(start_service(model, **settings | {"max_batch": 3, "kv_memory": 2**22})) == (96, expected)


@pytest.mark.slow
def test_split_by_tensor(tmp_path):
    save(model := tmp_path / "model", "Llama")
    settings = SMALL | {"kv_dir": str(tmp_path / "kv")}
    assert ask(start_service(model, **settings))[0] == 0
    cached, expected = on_ranks(ask, model, **settings)
    assert cached == 0 and on_ranks(ask_second, model, **settings) == (96, expected)


def test_pages_that_were_computed_otherwise_are_misses(tmp_path, monkeypatch):
    save(model := tmp_path / "model", "Llama")

    def cached(folder=model, **settings):
        return ask(start_service(folder, **SMALL | settings, kv_dir=str(tmp_path / "kv")))[0]

    save(other := tmp_path / "other", "Llama", initializer_range=0.3)
    changes = [{}, {"dtype": "float16"}, {"kv_dtype": "int8"}, {"quantize": "int8"}, {"eager": True}, {"folder": other}]
    assert [cached(**each) for each in changes] == [0] * len(changes)
    model = model.rename(tmp_path / "moved")
    assert cached(model) == cached(model, draft=str(other)) == 96
    for module, name, value in (build, "kernels_name", lambda: "other kernels"), (kv_dir, "CODE", "an upgrade"):
        monkeypatch.setattr(module, name, value)
        assert cached(model) == 0


def test_what_cannot_work_is_refused(tmp_path):
    save(model := tmp_path / "model", "Llama")
    folder = {"kv_dir": str(tmp_path / "kv")}
    with pytest.raises(StartupError, match=r"--kv-dir needs the paged runner.*--runner asks"):
        start_service(model, **folder, runner="per-sequence")
    with pytest.raises(StartupError, match="--kv-dir-size is too small"):
        start_service(model, **folder, kv_dir_size="2KiB")
    with pytest.raises(ValueError, match="limits --kv-dir"):
        start_service(model, kv_dir_size="2GiB")


@pytest.mark.parametrize("setting", [{"kv_dir": "kv"}, {"lora": {"a": "folder"}}], ids=str)
def test_a_model_without_pages_is_refused_from_its_config_alone(tmp_path, setting):
    MambaConfig(hidden_size=8, num_hidden_layers=1, architectures=["MambaForCausalLM"]).save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"--(kv-dir|lora) needs the paged runner.*no attention"):
        Skeleton(ModelSettings(model=str(tmp_path), **setting), tmp_path)


def test_an_encoder_says_that_it_has_no_cache(tmp_path):
    save_encoder(tmp_path)
    warnings = start_service(tmp_path, kv_dir=str(tmp_path / "kv")).handshake.deployment.warnings
    assert any("--kv-dir has no effect" in each for each in warnings)
