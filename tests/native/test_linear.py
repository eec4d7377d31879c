import weakref
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from workers.model.native.abi import Format
from workers.model.native.linear import PackedEmbedding, PackedLinear, pack_linears, packed_bytes
from workers.model.native.packing import PackedMatrix

ROWS = (*range(14), 37, 150)  # every height of tile, then the paths for many rows


def check(matrix: PackedMatrix, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
    x = torch.randn(max(ROWS), weight.shape[1])
    expected = F.linear(x.double(), weight.double(), None if bias is None else bias.double()).float()
    whole = matrix.multiply(x)
    assert_close(whole, expected, atol=1e-5, rtol=1e-5)
    for rows in ROWS:
        assert torch.equal(matrix.multiply(x[:rows]), whole[:rows]), f"{rows} rows differ from a larger batch"
    assert_close(matrix.unpack(torch.arange(len(weight))), weight.float(), atol=1e-7, rtol=0)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (7, 45), (64, 256), (33, 209), (1601, 161)])
def test_products_match_torch(dtype: torch.dtype, inputs: int, outputs: int) -> None:
    layer = nn.Linear(inputs, outputs, bias=inputs != 64, dtype=dtype).requires_grad_(False)
    check(PackedMatrix(layer.weight, layer.bias), layer.weight, layer.bias)


@pytest.mark.usefixtures("every_target")
@pytest.mark.parametrize(("stored", "inputs", "outputs"), [("INT8", 801, 75), ("INT4", 832, 80), ("INT4", 64, 176)])
def test_quantised_products_match_torchao(stored: str, inputs: int, outputs: int) -> None:
    quantization = pytest.importorskip("torchao.quantization")
    int4 = pytest.importorskip("torchao.prototype.quantization.int4")
    config = quantization.Int8WeightOnlyConfig() if stored == "INT8" else int4.PrototypeInt4WeightOnlyConfig(32)
    layer = nn.Linear(inputs, outputs).requires_grad_(False)
    quantization.quantize_(layer, config)
    weight = F.linear(torch.eye(inputs), layer.weight).T
    matrix = PackedMatrix(layer.weight, layer.bias)
    assert matrix.format.name == stored
    check(matrix, weight, layer.bias)


def test_layers_that_quantise_activations_are_left_alone() -> None:
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(32, 32))
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    assert pack_linears(model) == 0


def test_float32_is_stored_narrow_only_when_nothing_is_lost() -> None:
    weight, x = torch.randn(2048, 8).bfloat16().float(), torch.randn(3, 8)
    narrow = PackedMatrix(weight)
    weight[-1, -1] += 1e-5
    wide = PackedMatrix(weight)
    assert (narrow.format, wide.format) == (Format.BFLOAT16, Format.FLOAT32)
    assert narrow.nbytes * 2 == wide.nbytes
    assert torch.equal(narrow.multiply(x)[:, :-1], wide.multiply(x)[:, :-1])


@pytest.mark.parametrize("rows", [1, 16, 300])
def test_the_number_of_threads_changes_no_bit(rows: int) -> None:
    matrix, x = PackedMatrix(torch.randn(330, 40)), torch.randn(rows, 40)
    alone = matrix.multiply(x)
    torch.set_num_threads(5)
    assert torch.equal(matrix.multiply(x), alone)


def test_a_packed_layer_stands_in_for_the_original() -> None:
    layer = nn.Linear(24, 10, dtype=torch.bfloat16).requires_grad_(False)
    x = torch.randn(24, 2, 3, dtype=torch.bfloat16).permute(1, 2, 0)
    packed = PackedLinear(layer)
    assert_close(packed(x), F.linear(x.float(), layer.weight.float(), layer.bias.float()).bfloat16())
    assert (packed.weight.shape, packed.weight.dtype) == (layer.weight.shape, torch.bfloat16)
    with torch.inference_mode():
        assert torch.equal(x @ packed.weight.T, x @ layer.weight.T)


def test_gpt2_is_packed_whole_and_its_originals_are_freed() -> None:
    config = transformers.GPT2Config(vocab_size=99, n_embd=32, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0)
    model: Any = transformers.GPT2LMHeadModel(config).eval().requires_grad_(False)
    ids = torch.randint(99, (2, 9))
    expected = model(ids).logits
    originals = [weakref.ref(model.lm_head.weight), weakref.ref(model.transformer.h[0].mlp.c_fc.weight)]
    assert pack_linears(model) == 9
    assert isinstance(model.transformer.wte, PackedEmbedding)
    assert [original() for original in originals] == [None, None]
    assert packed_bytes(model) > 4 * 2 * 12 * 32 * 32
    assert_close(model(ids).logits, expected)


def test_a_shared_layer_is_packed_once_and_a_hooked_one_never() -> None:
    shared, hooked = nn.Linear(4, 4), nn.Linear(4, 4)
    hooked.register_forward_hook(lambda *_: None)
    model = nn.Sequential(shared, hooked, shared)
    assert pack_linears(model) == 1
    assert isinstance(model[0], PackedLinear)
    assert list(model) == [model[0], hooked, model[0]]


def test_bad_arguments_never_reach_the_kernels() -> None:
    matrix = PackedMatrix(torch.randn(5, 4))
    for x in (torch.randn(2, 5), torch.ones(2, 4, dtype=torch.int64), torch.empty(2, 4, device="meta")):
        with pytest.raises(ValueError, match="expected floats"):
            matrix.multiply(x)
    for index in (-1, 5):
        with pytest.raises(IndexError):
            matrix.unpack(torch.tensor([index]))
    with pytest.raises(ValueError, match="bias"):
        PackedMatrix(torch.randn(5, 4), torch.randn(4))
    with pytest.raises(ValueError, match="cannot pack"):
        PackedMatrix(torch.randn(5, 4, dtype=torch.float64))
