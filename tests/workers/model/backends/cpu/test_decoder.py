from typing import Any

import pytest
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

from workers.engine.step import Span
from workers.model.backends.cpu.backend import CpuBackend
from workers.model.backends.cpu.decoder import FusedDecoder
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.backend import NoKernel
from workers.model.backends.plain.recognise import recognise
from workers.model.decoder import Unrecognised
from workers.model.runners.survey import survey

CPU = torch.device("cpu")
VOCABULARY = 101
SIZES = {"hidden_size": 40, "intermediate_size": 75, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
EXPERTS = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 20}
MIXED = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
SCALES = {"embedding_multiplier": 3.0, "residual_multiplier": 0.3, "logits_scaling": 7.0, "attention_multiplier": 0.4}
RECURRENT = "linear_attention"
DELTA_NET = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 16}
DELTA_NET |= {"linear_value_head_dim": 32, "layer_types": [RECURRENT, "full_attention", RECURRENT]}
DELTA_NET |= {"rope_parameters": {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases and yarn": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", SOME_WINDOWS),
    "qwen3": ("qwen3", SOME_WINDOWS),
    "mixtral": ("mixtral", {"num_local_experts": 5, "intermediate_size": 76}),
    "qwen3 with experts": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"layer_types": [RECURRENT, RECURRENT, "full_attention"]}),
    "qwen3.5 with experts": ("qwen3_5_moe_text", DELTA_NET | EXPERTS | {"shared_expert_intermediate_size": 27}),
    "gemma2": ("gemma2", MIXED | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 1.5}),
    "gemma3": ("gemma3_text", MIXED | {"query_pre_attn_scalar": 7}),
    "phi3": ("phi3", {"rope_parameters": {"partial_rotary_factor": 0.75}, "pad_token_id": 0, "eos_token_id": 0}),
    "glm4": ("glm4", {"pad_token_id": 0, "eos_token_id": 0}),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0, 1], "pad_token_id": 0, "bos_token_id": 0, "eos_token_id": 0}),
    "olmo2": ("olmo2", {"eos_token_id": 0}),
    "granite with experts": ("granitemoe", SCALES | {"num_local_experts": 5, "intermediate_size": 76}),
}


def make(kind: str = "llama", **settings: Any) -> Any:
    settings = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "max_position_embeddings": 256} | settings
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")  # which has soft caps
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        # By default, biases and norms would do nothing.
        parameter.normal_(parameter.mean() if "norm" in name else 0, 0.15)
    return model


def fuse(model: Any, **options: Any) -> FusedDecoder:
    windows = [layer.window for layer in survey(model, CPU)]
    CpuBackend(CPU).pack(model, keep=())
    return FusedDecoder(recognise(model, 256), windows, **options)


def caches(dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.full((2, 2, 24, 16, 16), torch.nan, dtype=dtype) for _ in range(3)]


def caches_of(model: Any) -> list[Tensor]:
    return [torch.full(each.pool_shape(23), 0.0 if each.has_state else torch.nan) for each in survey(model, CPU)]


def step(decoder: FusedDecoder, texts: Tensor, store: list[Tensor], ranges: list[range], rows: list[int]) -> Tensor:
    """Feeds positions `ranges[i]` of `texts[i]`."""
    spans = [Span(each.start, each.stop, range(i, 24, 2)) for i, each in enumerate(ranges)]
    ids = torch.cat([text[each.start : each.stop] for text, each in zip(texts, ranges, strict=False)])
    return decoder(ids, BatchLayout.build(spans, 16, CPU, rows=rows, has_states=True), store)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("name", MODELS)
def test_matches_the_models_own_forward(name: str) -> None:
    kind, settings = MODELS[name]
    model, texts = make(kind, **settings), torch.randint(VOCABULARY, (2, 180))
    store = caches_of(model)
    first, second = expected = model(texts).logits
    decoder = fuse(model, max_tokens=8)

    def check(actual: Tensor, *wanted: Tensor) -> None:
        assert_close(actual, torch.cat(wanted), atol=3e-5, rtol=1e-5)

    check(step(decoder, texts, store, [range(7)], []), first[:0])
    check(step(decoder, texts, store, [range(7, 170), range(5)], list(range(168))), first[7:170], second[:5])
    check(step(decoder, texts, store, [range(170, 171), range(5, 90)], [0, 30, 85]), first[[170]], second[[34, 89]])
    check(
        step(decoder, texts, store, [range(171, 172), range(90, 91)], [1, 0, 1]),
        second[[90]],
        first[[171]],
        second[[90]],
    )
    check(model(texts).logits, expected)  # its own forward still works, on the packed weights


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_is_close_to_float32(dtype: torch.dtype) -> None:
    model, texts = make(tie_word_embeddings=True).to(dtype), torch.randint(VOCABULARY, (1, 30))
    expected = model.float()(texts).logits[0]
    actual = step(fuse(model.to(dtype)), texts, caches(dtype), [range(30)], list(range(30)))
    assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


def test_an_int8_model_matches_torchao() -> None:
    quantization = pytest.importorskip("torchao.quantization")
    model, texts = make(tie_word_embeddings=True), torch.randint(VOCABULARY, (1, 30))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = model(texts).logits[0]
    assert_close(step(fuse(model), texts, caches(), [range(30)], list(range(30))), expected)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("name", ["llama", "qwen3 with experts", "qwen3.5 with experts", "gemma2", "phi3"])
def test_neither_batching_nor_threads_change_a_bit(name: str) -> None:
    model, texts = make(MODELS[name][0], **MODELS[name][1]), torch.randint(VOCABULARY, (2, 160))
    store, fresh, decoder = caches_of(model), caches_of(model), fuse(model)
    one_by_one = torch.cat([step(decoder, texts, store, [range(at, at + 1)], [0]) for at in range(70)])
    torch.set_num_threads(3)
    assert torch.equal(step(decoder, texts, fresh, [range(70), range(160)], list(range(70))), one_by_one)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("cohere", {"bos_token_id": 0, "eos_token_id": 0}, "other norms"),
        ("llama", {"hidden_act": "gelu"}, "not gated with SiLU or tanh GELU"),
        ("llama", {"head_dim": 8}, "head size"),
        # A probe of a few tokens would pass these: a limit that they don't reach, and a scale that starts later.
        (
            "olmoe",
            {"clip_qkv": 50.0, "intermediate_size": 76, "head_dim": 16, "hidden_size": 64, "eos_token_id": 0},
            "its attention",
        ),
        ("ministral3", {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.1}}, "queries and keys"),
    ],
)
def test_other_models_are_refused(kind: str, settings: dict[str, Any], reason: str) -> None:
    with pytest.raises((Unrecognised, NoKernel), match=reason):
        fuse(make(kind, **settings))


@pytest.mark.parametrize("part", ["input_layernorm", "self_attn", "mlp", ""])
def test_a_difference_of_3_percent_is_seen_in_a_bfloat16_model(part: str) -> None:
    model = make().bfloat16()
    module = model.model.layers[1].get_submodule(part)

    class Other(type(module)):
        def forward(self, *inputs: Any, **named: Any) -> Any:
            result = super().forward(*inputs, **named)
            return (1.03 * result[0], None) if part == "self_attn" else 1.03 * result

    assert recognise(model, 256).layers
    module.__class__ = Other
    with pytest.raises(Unrecognised, match=r"not of a form|no RMS norm"):
        recognise(model, 256)


def test_a_token_that_the_router_cannot_score_spoils_only_itself() -> None:
    model, texts = make("qwen3_moe", **EXPERTS), torch.tensor([[1, 2], [3, 4]])
    model.model.embed_tokens.weight[1] = torch.nan
    logits = step(fuse(model), texts, caches(), [range(2), range(2)], [1, 3])
    assert logits[0].isnan().all()
    assert logits[1].isfinite().all()


def test_an_altered_model_is_refused() -> None:
    wrapped, hooked = make(), make()
    mlp = wrapped.model.layers[1].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    hooked.model.norm.register_forward_hook(lambda *_: None)
    with pytest.raises(Unrecognised, match="projections is a Sequential"):
        fuse(wrapped)
    with pytest.raises(Unrecognised, match=r"model\.norm"):
        fuse(hooked)


def test_states_of_another_shape_never_reach_the_kernel() -> None:
    model, texts = make("qwen3_5_text", **DELTA_NET), torch.randint(VOCABULARY, (1, 4))
    store, decoder = caches_of(model), fuse(model)
    with pytest.raises(ValueError, match="do not fit the model's"):
        step(decoder, texts, [store[1], store[0], *store[2:]], [range(4)], [0])
    with pytest.raises(ValueError, match="slots do not fit"):
        step(decoder, texts, [*store[:-1], store[-1][:1]], [range(4)], [0])


def test_bad_arguments_never_reach_the_kernel() -> None:
    decoder, texts, store = fuse(make(tie_word_embeddings=True)), torch.randint(VOCABULARY, (1, 4)), caches()
    step(decoder, texts, store, [range(4)], [3])
    with pytest.raises(ValueError, match="pages do not fit"):
        decoder(texts[0], BatchLayout.build([Span(0, 4, [24])], 16, CPU), store)
    with pytest.raises(ValueError, match="logit rows"):
        step(decoder, texts, store, [range(4)], [4])
    with pytest.raises(ValueError, match="the ids"):
        step(decoder, texts, store, [range(5)], [0])
    with pytest.raises(ValueError, match="3 caches"):
        step(decoder, texts, store[:2], [range(4)], [0])
    with pytest.raises(ValueError, match="model's heads"):
        step(decoder, texts, [torch.zeros(2, 1, 24, 16, 16)] * 3, [range(4)], [0])
    with pytest.raises(IndexError):
        step(decoder, texts + VOCABULARY, store, [range(4)], [0])
