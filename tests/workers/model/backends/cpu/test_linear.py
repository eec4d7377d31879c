import os
import sys
import weakref
from pathlib import Path
from typing import Any

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

from tests.support.quantized import SCHEMES, random_weight
from workers.checkpoint.quantized import INT4, INT8, QuantizedWeight, Scheme, round_to
from workers.model.backends.cpu.abi import Format
from workers.model.backends.cpu.linear import PackedEmbedding, PackedLinear, pack_linears, packed_bytes
from workers.model.backends.cpu.packing import PackedMatrix

ROWS = (*range(14), 17, 37, 150)  # every height of tile, then the paths for many rows


def as_multiplied(x: torch.Tensor, stored: Format) -> torch.Tensor:
    """The activations that a kernel really takes."""
    if stored == Format.BFLOAT16_DOT:
        return x.bfloat16()
    if not stored.name.endswith("_DOT"):
        return x
    groups = F.pad(x, (0, -x.shape[1] % 32)).unflatten(1, (-1, 32))
    top = groups.abs().amax(2, keepdim=True)
    return ((groups.double() * (torch.tensor(127.0) / top)).round() * (top / 127)).flatten(1)[:, : x.shape[1]]


def check(
    matrix: PackedMatrix, weight: torch.Tensor, bias: torch.Tensor | None, order: Any = None, atol: float = 1e-5
) -> None:
    x = torch.randn(max(ROWS), weight.shape[1])
    x = x.lerp(as_multiplied(x, matrix.format).float(), 0.01)  # off the ties, which builds may break either way
    taken = as_multiplied(x, matrix.format).double()
    if order is not None:  # groups are of the columns
        x, taken = x[:, order.argsort()], taken[:, order.argsort()]
    expected = F.linear(taken, weight.double(), None if bias is None else bias.double()).float()
    whole = matrix.multiply(x)
    assert_close(whole, expected, atol=atol, rtol=1e-5)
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
    assert matrix.format == (Format.INT8 if stored == "INT8" else Format.GROUPS)
    check(matrix, weight, layer.bias)


@pytest.mark.usefixtures("every_dot_product")
@pytest.mark.parametrize(("scheme", "inputs", "outputs"), [(INT8, 2601, 275), (INT8, 5, 3), (INT4, 2592, 277)], ids=str)
def test_quantised_bfloat16_layers_match_torch_on_rounded_activations(scheme: Any, inputs: int, outputs: int) -> None:
    layer = nn.Linear(inputs, outputs, dtype=torch.bfloat16).requires_grad_(False)
    weight = round_to(scheme, layer.weight)
    matrix = PackedMatrix(weight, layer.bias)
    assert matrix.format.name.endswith("_DOT") or os.environ["BATON_NATIVE_FLAGS"] in ("-march=native", "-march=x86-64")
    check(matrix, weight.values(), layer.bias)


@pytest.mark.usefixtures("every_dot_product")
@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_every_scheme_matches_its_values(scheme: Any) -> None:
    for dtype, outputs, inputs, ordered in [
        (torch.bfloat16, 70, 2200, False),
        (torch.bfloat16, 35, 80, True),
        (torch.float32, 35, 840, True),
    ]:
        weight, values = random_weight(scheme, outputs, inputs, dtype, ordered)
        bias = torch.randn(outputs)
        matrix = PackedMatrix(weight, bias)
        # VNNI counts each level as 128 more, which beside 2-bit ones costs float32 six of its bits.
        check(matrix, values, bias, weight.order, atol=3e-5 if scheme.bits == 2 else 1e-5)
    whole, _ = random_weight(scheme, 64, 1024)
    assert PackedMatrix(whole).nbytes == pytest.approx(scheme.nbytes(64, 1024), rel=0.02)


@pytest.mark.usefixtures("every_dot_product")
@pytest.mark.parametrize("scheme", [INT8, INT4, Scheme(8, 32, False), Scheme(6, 16, True)], ids=str)
def test_extreme_levels_dont_overflow_and_only_a_broken_row_is_nan(scheme: Any) -> None:
    highest, scales = 2 ** (scheme.bits - 1) - 1, torch.ones(2, 64 // (scheme.group or 64))
    levels = torch.tensor([[highest], [-highest - 1]], dtype=torch.int8).expand(2, 64)
    matrix = PackedMatrix(
        QuantizedWeight(scheme, torch.bfloat16, levels, scales, None if scheme.symmetric else 0 * scales)
    )
    x = torch.tensor([127.0, -127, 0, 1e-40, 1, 1])[:, None].repeat(1, 64)
    x[4, 40], x[5, 3] = torch.nan, torch.inf
    products = matrix.multiply(x)
    assert_close(products[:4], x[:4] @ levels.T.float())
    assert not products[4:].isfinite().any()


@pytest.mark.parametrize("scheme", [None, INT8, INT4], ids=str)
def test_only_bfloat16_layers_round_their_activations(scheme: Any) -> None:
    flags = Path("/proc/cpuinfo").read_text().split() if sys.platform == "linux" else pytest.skip("needs Linux")
    has_integers = "avx512_vnni" in flags if "avx512f" in flags else "avx2" in flags
    has_dots = has_integers if scheme else "avx512_bf16" in flags and ("amx_bf16" not in flags or torch.cpu._init_amx())
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        weight = torch.randn(8, 32).bfloat16().to(dtype)
        stored = PackedMatrix(round_to(scheme, weight) if scheme else weight).format
        assert stored.name.endswith("_DOT") == (has_dots and dtype == torch.bfloat16)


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
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16, INT8, INT4], ids=str)
def test_the_number_of_threads_changes_no_bit(rows: int, kind: Any) -> None:
    weight, x = torch.randn(330, 96), torch.randn(rows, 96)
    matrix = PackedMatrix(weight.to(kind) if isinstance(kind, torch.dtype) else round_to(kind, weight.bfloat16()))
    alone = matrix.multiply(x)
    torch.set_num_threads(5)
    assert torch.equal(matrix.multiply(x), alone)


def test_torchs_own_products_on_the_same_thread_change_no_bit() -> None:
    weight, x = torch.randn(64, 96).bfloat16(), torch.randn(35, 96)
    matrix, theirs = PackedMatrix(weight), torch.randn(2, 77, 128).bfloat16()
    expected = matrix.multiply(x), F.linear(*theirs)
    for rows in (35, 1, 17):  # with AMX, each gives the registers other shapes
        assert torch.equal(matrix.multiply(x[:rows]), expected[0][:rows])
        assert torch.equal(F.linear(*theirs), expected[1])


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
