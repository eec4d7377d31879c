from typing import Any

import pytest
import torch
import transformers
from torch import Tensor, nn
from torch.testing import assert_close

from workers.model.attention.layout import Layout, Span
from workers.model.native.decoder import FusedDecoder

CPU = torch.device("cpu")
VOCABULARY = 101
SIZES = {"hidden_size": 40, "intermediate_size": 75, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama with biases and yarn": ("llama", {"attention_bias": True, "mlp_bias": True, "rope_parameters": YARN}),
    "mistral": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", SOME_WINDOWS),
    "qwen3": ("qwen3", SOME_WINDOWS),
}


def make(kind: str = "llama", **settings: Any) -> Any:
    settings = SIZES | {"vocab_size": VOCABULARY, "num_hidden_layers": 3, "max_position_embeddings": 256} | settings
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **settings))
    for name, parameter in model.eval().requires_grad_(False).named_parameters():
        parameter.normal_(1 if "norm" in name else 0, 0.15)  # by default, biases and norms would do nothing
    return model


def caches(dtype: torch.dtype = torch.float32) -> list[Tensor]:
    return [torch.full((2, 2, 24, 16, 16), torch.nan, dtype=dtype) for _ in range(3)]


def step(decoder: FusedDecoder, texts: Tensor, store: list[Tensor], ranges: list[range], rows: list[int]) -> Tensor:
    """Feeds positions `ranges[i]` of `texts[i]`."""
    spans = [Span(each.start, each.stop, range(i, 24, 2)) for i, each in enumerate(ranges)]
    ids = torch.cat([text[each.start : each.stop] for text, each in zip(texts, ranges, strict=False)])
    return decoder(ids, Layout.build(spans, 16, CPU), store, torch.tensor(rows, dtype=torch.int64))


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("name", MODELS)
def test_matches_the_models_own_forward(name: str) -> None:
    kind, settings = MODELS[name]
    model, texts, store = make(kind, **settings), torch.randint(VOCABULARY, (2, 180)), caches()
    first, second = expected = model(texts).logits
    decoder = FusedDecoder(model, max_tokens=8)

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
    actual = step(FusedDecoder(model.to(dtype)), texts, caches(dtype), [range(30)], list(range(30)))
    assert_close(actual, expected, atol=8 * torch.finfo(dtype).eps, rtol=0)


def test_an_int8_model_matches_torchao() -> None:
    quantization = pytest.importorskip("torchao.quantization")
    model, texts = make(tie_word_embeddings=True), torch.randint(VOCABULARY, (1, 30))
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())
    expected = model(texts).logits[0]
    assert_close(step(FusedDecoder(model), texts, caches(), [range(30)], list(range(30))), expected)


@pytest.mark.usefixtures("every_target")
def test_neither_batching_nor_threads_change_a_bit() -> None:
    decoder, texts, store = FusedDecoder(make()), torch.randint(VOCABULARY, (2, 160)), caches()
    one_by_one = torch.cat([step(decoder, texts, store, [range(at, at + 1)], [0]) for at in range(70)])
    torch.set_num_threads(3)
    assert torch.equal(step(decoder, texts, caches(), [range(70), range(160)], list(range(70))), one_by_one)


@pytest.mark.parametrize(
    ("kind", "settings", "reason"),
    [
        ("gemma", {}, "not one of the fused families"),
        ("llama", {"hidden_act": "gelu"}, "gelu"),
        ("llama", {"head_dim": 8}, "head size"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic RoPE"),
    ],
)
def test_other_models_are_refused_untouched(kind: str, settings: dict[str, Any], reason: str) -> None:
    model = make(kind, **settings)
    with pytest.raises(ValueError, match=reason):
        FusedDecoder(model)
    assert type(model.lm_head) is nn.Linear


def test_an_altered_model_is_refused() -> None:
    wrapped, hooked = make(), make()
    mlp = wrapped.model.layers[1].mlp
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    hooked.model.norm.register_forward_hook(lambda *_: None)
    assert "layers.1.mlp.up_proj" in str(FusedDecoder.refusal(wrapped))
    assert "model.norm" in str(FusedDecoder.refusal(hooked))


def test_bad_arguments_never_reach_the_kernel() -> None:
    decoder, texts, store = FusedDecoder(make(tie_word_embeddings=True)), torch.randint(VOCABULARY, (1, 4)), caches()
    step(decoder, texts, store, [range(4)], [3])
    with pytest.raises(ValueError, match="pages do not fit"):
        decoder(texts[0], Layout.build([Span(0, 4, [24])], 16, CPU), store, torch.tensor([0]))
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
