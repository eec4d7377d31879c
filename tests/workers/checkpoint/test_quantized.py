"""The readers of quantised weights, on random bytes against the `gguf` package, and what is done with their results."""

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.testing import assert_close

from tests.support.quantized import FP4, SCHEMES, random_weight
from workers.checkpoint.quantized import StoredWeight, Unsupported, formats, ggml
from workers.checkpoint.quantized.files import FileTensor
from workers.checkpoint.quantized.reshaping import joined, with_inputs, with_outputs
from workers.common.errors import StartupError

# Where each type's blocks have their 16-bit scales.
HALVES = {
    "Q4_1": [0, 2],
    "Q5_1": [0, 2],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


@pytest.mark.parametrize("kind", ggml.TYPES)
def test_every_gguf_type_has_the_values_that_the_gguf_package_finds(kind, tmp_path):
    theirs, random = gguf.GGMLQuantizationType[kind], np.random.default_rng(0)
    weights, size = gguf.GGML_QUANT_SIZES[theirs]
    blocks = random.integers(0, 256, (70, 512 // weights, size), np.uint8)
    if kind == "MXFP4":
        blocks[..., 0] = random.integers(110, 130, blocks.shape[:2])
    for at in () if kind == "MXFP4" else HALVES.get(kind, [0]):
        blocks[..., at : at + 2] = random.normal(0, 0.01, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint8)
    (tmp_path / "file").write_bytes(bytes(32) + blocks.tobytes())
    expected = torch.from_numpy(gguf.dequantize(blocks.reshape(70, -1), theirs))
    weight = ggml.matrix(kind, FileTensor(tmp_path / "file", 32, torch.uint8, (70, blocks[0].size)))
    # Scales that are products, and offsets, are rounded to 16 bits.
    rounding = 0 if kind in ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "MXFP4") else 2**-10
    errors = (weight.values() - expected).unflatten(1, (-1, 32)).abs().amax(2)
    assert (errors <= rounding * expected.unflatten(1, (-1, 32)).abs().amax(2)).all()


def read(tmp_path, config, **tensors):
    save_file({f"layer.{name}": each.contiguous() for name, each in tensors.items()}, tmp_path / "model.safetensors")
    return formats.read([tmp_path / "model.safetensors"], config)


def nibbles(numbers, dtype):
    return (numbers[..., ::2] | numbers[..., 1::2] << 4).to(torch.uint8).contiguous().view(dtype)


def compressed(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}


def test_gpt_oss_experts_have_the_values_that_transformers_finds(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (3, 40, 2, 16), dtype=torch.uint8)
    scales = torch.randint(110, 130, (3, 40, 2), dtype=torch.uint8)
    (stack,) = read(tmp_path, {"quant_method": "mxfp4"}, down_blocks=blocks, down_scales=scales).values()
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    assert torch.equal(torch.stack([each.values().T for each in stack]), expected)


def test_zero_points_act_order_and_a_group_that_is_no_power_of_two(tmp_path):
    numbers, zeros, scales = torch.randint(16, (200, 192)), torch.randint(16, (200, 4)), torch.rand(200, 4)
    group_of = torch.randperm(192) // 48
    tensors = {"weight_packed": nibbles(numbers, torch.int32), "weight_zero_point": nibbles(zeros.T, torch.int32).T}
    tensors |= {"weight_scale": scales, "weight_shape": torch.tensor([200, 192]), "weight_g_idx": group_of.int()}
    (weight,) = read(tmp_path, compressed(num_bits=4, group_size=48, symmetric=False), **tensors).values()
    expected = (numbers - zeros[:, group_of]) * scales[:, group_of]
    assert_close(weight.values(), expected)
    assert_close(weight.read(67, 131).values(), expected[67:131])


def test_integer_experts_in_one_tensor(tmp_path):
    numbers, scales = torch.randint(16, (3, 70, 64)), torch.rand(3, 70, 2)
    tensors = {"down_proj_packed": nibbles(numbers, torch.int32), "down_proj_scale": scales}
    (stack,) = read(tmp_path, compressed(num_bits=4, group_size=32), **tensors).values()
    assert torch.equal(torch.stack([each.values() for each in stack]), (numbers - 8) * scales.repeat_interleave(32, 2))


@pytest.mark.parametrize(
    "config",
    [
        {"dynamic": {"-:.*layers.0.*attn.*": {}, "+:.*mlp.*": {"bits": 8}}},
        {"modules_to_not_convert": ["model.layers.0."]},
        {"ignore": ["model.language_model.layers.0.self_attn.q_proj"]},
    ],
)
def test_each_tools_way_to_leave_a_layer_alone(config):
    names = ["model.layers.0.self_attn.q_proj", "model.layers.10.self_attn.q_proj", "model.layers.1.mlp.up_proj"]
    assert list(filter(formats.left_alone(config).search, names)) == names[:1]


def test_nvfp4(tmp_path):
    numbers, scales = torch.randint(16, (8, 64)), (torch.rand(8, 4) * 400).to(torch.float8_e4m3fn)
    tensors = {"weight_packed": nibbles(numbers, torch.uint8), "weight_scale": scales}
    tensors |= {"weight_global_scale": torch.tensor([9000.0]), "input_global_scale": torch.ones(1)}
    (weight,) = read(tmp_path, compressed(num_bits=4, type="float", group_size=16), **tensors).values()
    expected = torch.tensor(FP4)[numbers] / 2 * scales.float().repeat_interleave(16, 1) / 9000
    assert_close(weight.values(), expected, rtol=2**-10, atol=0)


@pytest.mark.parametrize("shape", [(), (1,), (200,), (200, 1), (2, 3)])
def test_fp8_with_a_scale_for_the_matrix_each_output_or_each_block(tmp_path, shape):
    levels, scales = torch.randn(200, 300).to(torch.float8_e4m3fn), torch.rand(shape)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128] if shape == (2, 3) else None}
    (weight,) = read(tmp_path, config, weight=levels, weight_scale=scales, input_scale=torch.ones(())).values()
    each = torch.kron(scales, torch.ones(128, 128))[:200, :300] if shape == (2, 3) else scales.reshape(-1, 1)
    assert torch.equal(weight.values(), levels.float() * each)


@pytest.mark.parametrize(("layout", "stored"), [("gptq", 7), ("gptq", 8), ("gptq_v2", 8), ("gptq_v2", 7)])
def test_a_symmetric_gptq_file_is_read_alike_under_either_label(tmp_path, layout, stored):
    numbers, scales = torch.randint(16, (16, 64)), torch.rand(2, 16)
    tensors = {"qweight": nibbles(numbers, torch.int32).T, "qzeros": nibbles(torch.full((2, 16), stored), torch.int32)}
    config = {"quant_method": "gptq", "sym": True, "group_size": 32, "checkpoint_format": layout}
    (weight,) = read(tmp_path, config, **tensors, scales=scales).values()
    assert torch.equal(weight.values(), (numbers - 8) * scales.T.repeat_interleave(32, 1))


def test_levels_that_no_reader_takes_are_never_loaded_as_weights(tmp_path):
    with pytest.raises(Unsupported, match=r"layer\.stack"):
        read(tmp_path, {"quant_method": "fp8"}, stack=torch.ones(2, 4, 4).to(torch.float8_e4m3fn))


@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"quant_method": "exl2"}, "can't read 'exl2' quantisation"),
        (
            {"quant_method": "awq", "version": "GEMV"},
            "'awq' quantisation with the layout gemv, which Baton leaves to transformers",
        ),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "with the layout marlin"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 8}, "with groups of 8 weights"),
        (compressed(num_bits=4) | {"transform_config": {"a": 1}}, "with transforms"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "'bitsandbytes' quantisation, which .* install"),
    ],
)
def test_a_kind_that_nothing_here_reads_is_refused_by_name(config, said):
    with pytest.raises(StartupError, match=said):
        formats.check("model", config)


def stored(scheme, outputs=96):
    weight, values = random_weight(scheme, outputs, 256)
    return StoredWeight(scheme, (outputs, 256), lambda *rows: weight.rows(slice(*rows))), values.float()


@pytest.mark.parametrize("scheme", SCHEMES, ids=str)
def test_cutting_changes_no_value(scheme):
    (weight, values), runs = stored(scheme), (range(16, 48), range(64, 96))
    kept = [at for run in runs for at in run]
    assert_close(with_outputs(weight, runs).values(), values[kept])
    assert_close(with_inputs(weight, runs).values(), values[:, kept])


@pytest.mark.parametrize("schemes", [SCHEMES[:2], SCHEMES[2:4], SCHEMES[5:7], SCHEMES[8:10]], ids=str)
def test_matrices_of_different_schemes_are_joined_without_loss(schemes):
    weights, values = zip(*map(stored, schemes), strict=True)
    assert_close(joined(weights).read(5, 101).values(), torch.cat(values)[5:101])
    assert_close(joined(weights, interleaved=True).read(5, 101).values(), torch.stack(values, 1).flatten(0, 1)[5:101])
