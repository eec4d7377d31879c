"""Many adapters in one batch, against PEFT's unmerged model with each."""

import copy
import gc
import json
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig, quantize_
from transformers import AutoModelForCausalLM

from tests.support.architectures import save
from tests.support.encoders import save_encoder
from tests.support.engines import request, start_service
from tests.support.loras import answers, asking, error, save_lora
from tests.support.models import random_prompt, save_tiny
from tests.support.same_bits import bits, save_wide
from tests.support.samples import PROMPT, sample, unpacked
from workers.checkpoint.lora import read_lora
from workers.common.errors import StartupError
from workers.engine.sequence import Sequence
from workers.protocol.messages import merge

SMALL = {"step_tokens": 40, "kv_memory": 2**22, "max_context": 128}
VARIANTS = {
    "all": {"r": 16},
    "rs": {"r": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "rank_pattern": {"up_proj": 20, "^model.layers.0.*k_proj": 3},
        "alpha_pattern": {"1.mlp.down_proj": 40},
    },
    "subset": {"target_modules": ["gate_proj", "o_proj"], "layers_to_transform": [1]},
    "head": {"target_modules": ["lm_head", "k_proj"]},
}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """A folder with a base and an adapter of each variant, and the models by name."""
    folder = tmp_path_factory.mktemp("loras")
    base = save_tiny(folder / "base", intermediate_size=90)
    models = {name: save_lora(base, folder / name, seed, **VARIANTS[name]) for seed, name in enumerate(VARIANTS)}
    return folder, {None: base, **models}


def serve(folder, names, **settings):
    return start_service(folder / "base", lora={name: str(folder / name) for name in names if name}, **SMALL | settings)


def check_mixed(service, models, tolerance=2e-3):
    """Two requests for each model, all together. Each must be its own model's answer, and far from the base's."""
    names = list(models) * 2
    asked = [
        asking(service, name, random_prompt(3 + 4 * at, at), 6, logprobs=0, score_prompt=at % 3 == 0)
        for at, name in enumerate(names)
    ]
    for name, each, event in zip(names, asked, answers(service, *asked), strict=True):
        assert error(models[name], each, event) < tolerance, name
        assert name is None or error(models[None], each, event) > max(0.02, tolerance), name


@pytest.mark.parametrize(
    ("settings", "execution"),
    [
        ({}, "compiled"),
        ({"eager": True}, "eager"),
        ({"devices": "cpu+cpu"}, "eager"),
        ({"device_map": "model.layers.1=disk"}, "eager"),
    ],
)
def test_every_variant_matches_peft_in_one_batch(site, settings, execution):
    service = serve(*site, **settings)
    assert service.handshake.deployment.execution == execution
    check_mixed(service, site[1])


@pytest.mark.parametrize(
    ("family", "targets", "execution"),
    [
        ("Phi-3", "all-linear", "compiled"),  # merged projections
        ("Gemma 2", "all-linear", "compiled"),
        ("Qwen2-MoE", ["v_proj", "shared_expert.up_proj", "shared_expert.down_proj", "shared_expert_gate"], "compiled"),
        ("Qwen3-Next", r".*(self_attn\.._proj|in_proj_\w+|out_proj)", None),
        ("Qwen3.5", r".*layers.*(_proj|in_proj_\w+)", "compiled"),
        ("GPT-2", "all-linear", "eager"),
        ("LLaVA", r".*language_model.*_proj", None),
        ("DeepSeek-V3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"], "eager"),
    ],
)
def test_other_families_match_peft(tmp_path, family, targets, execution):
    base = save(tmp_path / "base", family)
    models = {None: base, "a": save_lora(base, tmp_path / "a", target_modules=targets)}
    service = serve(tmp_path, models)
    assert execution in (None, service.handshake.deployment.execution)
    check_mixed(service, models)


def test_adapters_run_over_quantised_weights(site):
    folder, models = site
    models = {name: copy.deepcopy(models[name]) for name in (None, "all", "rs")}
    for model in models.values():
        quantize_(
            model,
            Int8WeightOnlyConfig(set_inductor_config=False),
            lambda module, name: type(module) is torch.nn.Linear and "lora_" not in name,
        )
    service = serve(folder, models, quantize="int8")
    assert service.handshake.deployment.execution == "compiled"
    check_mixed(service, models)


@pytest.mark.parametrize(
    "settings", [{}, {"dtype": "bfloat16"}, {"dtype": "bfloat16", "quantize": "int4"}, {"devices": "cpu+cpu"}], ids=str
)
def test_an_answer_has_the_same_bits_whatever_shares_its_batch(tmp_path, settings):
    base = AutoModelForCausalLM.from_pretrained(save_wide(tmp_path / "base", "Llama"))
    save_lora(base, tmp_path / "a", r=20)
    save_lora(base, tmp_path / "b", seed=1, target_modules=["q_proj", "down_proj"])
    service, names = serve(tmp_path, "ab", **settings), [None, "a", "b", "a", "a", None]

    def asked(salt):
        options = {"temperature": 1, "logprobs": 3, "cache_salt": salt}
        return [asking(service, name, random_prompt(5 + 9 * at, at), 8, **options) for at, name in enumerate(names)]

    alone = [bits(answers(service, each)[0]) for each in asked("alone")]
    assert list(map(bits, answers(service, *asked("together")))) == alone
    torch.set_num_threads(3)
    try:
        assert list(map(bits, answers(service, *asked("threads")))) == alone
    finally:
        torch.set_num_threads(1)
    assert bits(answers(serve(tmp_path, (), **settings), asked("")[0])[0]) == alone[0]


@pytest.mark.parametrize("name", ["act-order-4", "awq", "llama3", "qwen3.5"])
def test_adapters_run_over_gptq_awq_and_gguf_files(tmp_path, name):
    base = unpacked(name, path := sample(name, tmp_path))
    adapted = save_lora(base, tmp_path / "a")
    service = start_service(path, lora={"a": str(tmp_path / "a")}, max_context=64)
    assert service.handshake.deployment.execution == "compiled"
    (event,) = answers(service, asked := asking(service, "a", PROMPT, 6, logprobs=0, score_prompt=True))
    assert error(adapted, asked, event) < 2e-3 < 0.02 < error(base, asked, event)


def test_a_draft_model_guesses_for_adapters_too(site):
    folder, models = site
    service = serve(folder, ["subset"], draft=str(folder / "base"))
    check_mixed(service, {name: models[name] for name in (None, "subset")})
    (event,) = answers(service, asked := asking(service, "subset", random_prompt(9), 30, logprobs=0))
    assert error(models["subset"], asked, event) < 2e-3 and service.engine.stats.model_guessed_tokens


def test_a_prefix_on_disk_comes_back_only_for_the_same_weights(site, tmp_path):
    folder, models = site
    for source, cached in (("all", 0), ("rs", 0), ("all", 48)):
        service = start_service(folder / "base", lora={"a": str(folder / source)}, kv_dir=str(tmp_path / "kv"), **SMALL)
        (event,) = answers(service, asked := asking(service, "a", random_prompt(50), 3, logprobs=0))
        assert event["cached_tokens"] == cached and error(models[source], asked, event) < 2e-3


def test_adapters_share_no_cached_pages(site):
    folder, models = site
    service, prompt = serve(folder, ["all", "rs"]), random_prompt(50)
    for cached in (0, 48):
        for name in (None, "all", "rs"):
            (event,) = answers(service, asked := asking(service, name, prompt, 3, logprobs=0))
            assert (event["cached_tokens"], error(models[name], asked, event) < 2e-3) == (cached, True)


@pytest.mark.parametrize("devices", ["cpu", "cpu+cpu"])
def test_adapters_come_and_go_between_steps_and_one_is_freed_with_its_last_answer(site, devices):
    folder, models = site
    service = serve(folder, ["rs"], devices=devices)
    engine, adapters, event = service.engine, service.adapters, {}
    asked = asking(service, "rs", random_prompt(9), 12, logprobs=0)
    old = weakref.ref(adapters.held[asked.adapter])
    engine.publish = lambda events: merge(event, events[0][1])
    engine.submit(Sequence(asked, adapter=adapters.held.pop(asked.adapter)))
    engine.step()
    adding = engine.between_steps(lambda: adapters.add(read_lora("new", folder / "patterns")))
    while engine.step():
        assert old() or "finish" in event
    gc.collect()
    assert error(models["rs"], asked, event) < 2e-3 and old() is None

    for name, digest in (
        ("patterns", adding.result(0).digest),
        ("head", adapters.add(read_lora("", folder / "head")).digest),
    ):
        asked = request(random_prompt(9), 4, logprobs=0, adapter=digest)  # the second takes the old one's number
        assert error(models[name], asked, *answers(service, asked)) < 2e-3


@pytest.fixture(scope="module")
def bare(site):
    return serve(site[0], ())


def refusal(service, folder):
    with pytest.raises(StartupError) as caught:
        service.adapters.add(read_lora("bad", folder))
    assert "bad" in str(caught.value) and not service.adapters.held
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens", "q_proj"]}, "adapts the embeddings"),
        ({"bias": "all"}, "biases"),
        ({"lora_bias": True}, "biases"),
        ({"trainable_token_indices": [3]}, "trained embeddings"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"size": float("inf")}, "not finite"),
    ],
)
def test_other_variants_are_refused_by_name(site, bare, tmp_path, config, words):
    save_lora(site[1][None], tmp_path, **config)
    assert words in refusal(bare, tmp_path)


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ({"hidden_size": 32}, "takes 90 numbers to 64"),
        ({"num_hidden_layers": 3}, "has no model.layers.2"),
        ({"num_hidden_layers": 1}, "nothing for model.layers.1"),
    ],
)
def test_an_adapter_for_another_base_is_refused(bare, tmp_path, other, words):
    save_lora(save_tiny(tmp_path / "other", intermediate_size=90, **other), tmp_path, target_modules=["down_proj"])
    assert "does not fit" in (message := refusal(bare, tmp_path)) and words in message


@pytest.mark.parametrize("settings", [{"quantize": "int8"}, {"quantize": "int4"}, {"quantize": "int8", "eager": True}])
def test_a_quantised_head_is_known_by_the_copy_that_peft_saves(tmp_path, settings):
    adapted = save_lora(save_tiny(tmp_path / "base"), tmp_path, size=1, target_modules=["lm_head"])
    service = start_service(tmp_path / "base", lora={"a": str(tmp_path)}, **settings)
    own, base = (asking(service, name, PROMPT, 1, prompt_logprobs=0, logprobs=0) for name in ("a", None))
    first, second = answers(service, own, base)
    assert error(adapted, own, first) < error(adapted, base, second) / 2

    tensors = load_file(weights := tmp_path / "adapter_model.safetensors")
    head = tensors["base_model.model.lm_head.base_layer.weight"]
    head[5] = head[6]  # as for a token that was added
    save_file(tensors, weights)
    with pytest.raises(StartupError, match="weights of its own for lm_head"):
        service.adapters.add(read_lora("b", tmp_path))


def test_broken_files_are_refused(site, bare, tmp_path):
    assert "not a PEFT adapter" in refusal(bare, tmp_path)
    save_lora(site[1][None], tmp_path, target_modules=["lm_head"])
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    save_file({key: tensor + ("base_layer" in key) for key, tensor in load_file(weights).items()}, weights)
    assert "weights of its own for lm_head" in refusal(bare, tmp_path)
    weights.write_bytes(weights.read_bytes()[:-9])
    assert "can't be read" in refusal(bare, tmp_path)
    weights.unlink()
    assert "has no adapter_model" in refusal(bare, tmp_path)
    for text, words in (("[1", "not a JSON object"), ('{"peft_type": "IA3"}', "IA3")):
        config.write_text(text)
        assert words in refusal(bare, tmp_path)
    config.write_text(json.dumps({"peft_type": "LORA", "rank_pattern": {"(": 1}}))
    assert "rank_pattern" in refusal(bare, tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "settings", "words"),
    [
        ("Qwen3-MoE", {"target_modules": [], "target_parameters": ["experts.down_proj"]}, {}, "experts"),
        ("DeepSeek-V3", {"target_modules": ["kv_b_proj"]}, {}, "kv_b_proj, which is no linear layer that each token"),
        ("Llama", {}, {"runner": "per-sequence"}, "needs the paged runner"),
        ("Llama", {}, {"split": "tensor", "devices": "cpu+cpu"}, "--split tensor can't be used with --lora"),
    ],
)
def test_what_cannot_run_is_refused_at_start_up(tmp_path, family, config, settings, words):
    save_lora(save(tmp_path / "base", family), tmp_path / "a", **config)
    with pytest.raises(StartupError, match=words):
        serve(tmp_path, "a", **settings)


def test_an_encoder_takes_no_adapters(site, tmp_path):
    save_encoder(tmp_path)
    with pytest.raises(StartupError, match="--lora is for models that generate text"):
        start_service(tmp_path, lora={"a": str(site[0] / "all")})


def test_a_pickled_adapter_loads_and_one_made_for_another_name_is_warned_of(site, tmp_path):
    folder, models = site
    torch.save(load_file(folder / "rs/adapter_model.safetensors"), tmp_path / "adapter_model.bin")
    config = json.loads((folder / "rs/adapter_config.json").read_text()) | {"base_model_name_or_path": "org/other"}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    service = start_service(folder / "base", lora={"rs": str(tmp_path)}, **SMALL)
    check_mixed(service, {name: models[name] for name in (None, "rs")})
    made_for, template = service.handshake.adapters["rs"].warnings
    assert "org/other" in made_for and "chat template" in template


def test_the_digest_follows_the_scale_and_not_the_folder(site, tmp_path):
    for name, alpha in (("a", 12), ("b", 12), ("c", 13)):
        save_lora(site[1][None], tmp_path / name, lora_alpha=alpha)
    a, b, c = (read_lora(name, tmp_path / name).digest for name in "abc")
    assert a == b != c


def test_memory_is_kept_for_adapters_and_one_that_exceeds_it_is_refused(site):
    folder, _ = site
    limit = {"max_memory": "2GiB"}
    with pytest.raises(StartupError, match="memory"):
        serve(folder, ["all"], lora_memory="2GiB", **limit)
    bank = serve(folder, (), **limit).engine.runner.paged.adapted
    with pytest.raises(StartupError, match="Raise --lora-memory"):
        bank.load(read_lora("all", folder / "all"), room=lambda held: 1000)
