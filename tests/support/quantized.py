"""Random quantised weights of every kind, and their values worked out the long way."""

import torch

from workers.checkpoint.quantized import QuantizedWeight, Scheme, ggml

SCHEMES = [
    Scheme(4, 128, False),
    Scheme(4, 32, True),
    Scheme(4, None, False),
    Scheme(4, 16, True, "e2m1"),
    Scheme(4, 32, True, "e2m1"),
    Scheme(4, 32, True, "iq4"),
    Scheme(2, 16, False),
    Scheme(3, 64, True),
    Scheme(5, 32, False),
    Scheme(6, 16, True),
    Scheme(8, 32, True),
    Scheme(8, None, True),
    Scheme(8, 128, True, "e4m3"),
    Scheme(8, None, True, "e4m3"),
]
FORMATS = {
    "AWQ": Scheme(4, 128, False),
    "GPTQ, W4A16": Scheme(4, 128, True),
    "W8A8": Scheme(8, None, True),
    "FP8": Scheme(8, 128, True, "e4m3"),
    "MXFP4": Scheme(4, 32, True, "e2m1"),
    **{kind: ggml.TYPES[kind][0] for kind in ("Q8_0", "Q4_0", "Q3_K", "Q4_K", "Q5_K", "Q6_K")},
}
FP4 = [sign * 2 * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def random_weight(scheme, outputs, inputs, dtype=torch.float32, ordered=False):
    """The weight, and its values in float64, which are near 1 / sqrt(inputs)."""
    from gguf.quants import IQ4_NL

    half = 2 ** (scheme.bits - 1)
    levels = torch.randint(-half, half, (outputs, inputs), dtype=torch.int8)
    if scheme.code == "e4m3":
        levels[levels & 127 == 127] = 1  # NaN
        numbers = levels.view(torch.float8_e4m3fn).double()
    elif scheme.code == "integer":
        numbers = levels.double()
    else:
        numbers = torch.tensor(FP4 if scheme.code == "e2m1" else IQ4_NL.kvalues).double()[levels.long() + 8]
    scale_type = {"e4m3": torch.float32, "e2m1": torch.bfloat16}.get(scheme.code, torch.float16)
    group, size = torch.arange(inputs) // (scheme.group or inputs), inputs**-0.5
    scales = (torch.randn(outputs, int(group[-1]) + 1) * size / numbers.abs().max()).to(scale_type)
    offsets = None if scheme.symmetric else (torch.randn(scales.shape) * size / 3).to(scale_type)
    values = numbers * scales.double()[:, group] + (0 if offsets is None else offsets.double()[:, group])
    order = torch.randperm(inputs) if ordered else None
    weight = QuantizedWeight(scheme, dtype, levels, scales, offsets, order)
    return weight, values[:, order.argsort()] if ordered else values
