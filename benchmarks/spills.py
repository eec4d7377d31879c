"""Compiles the Triton kernels at real models' sizes, and prints their registers and spills. It needs no GPU."""

from functools import partial
from unittest.mock import patch

import click
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.launches import QWEN3_8B
from tests.support.attention_cases import Case, Step
from tests.support.compiling import compiling
from tests.support.engines import request
from tests.support.quantized import FORMATS, random_weight
from workers.checkpoint.quantized import INT4, INT8, Scheme
from workers.engine.step import Span
from workers.model.backends.cuda import attention, experts
from workers.model.backends.cuda.layer import FusedLayer
from workers.model.backends.cuda.recurrence import TritonRecurrence
from workers.model.backends.cuda.sampling import TritonSampler
from workers.model.backends.layout import BatchLayout
from workers.model.backends.plain.recurrence import Scan
from workers.model.decoder import describe_layer
from workers.model.experts import replace_stacks
from workers.model.quantized import QuantizedStack
from workers.model.sampling.penalties import SampleRow

QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128}


def first_layer(model_type: str, **config) -> nn.Module:
    """Nothing runs, so the large weights stay on the meta device."""
    with torch.device("meta"):
        config = AutoConfig.for_model(model_type, **config, num_hidden_layers=1)
        layer = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model.layers[0]
    for name, module in layer.named_modules():
        if "norm" in name:
            module.weight = nn.Parameter(torch.ones_like(module.weight, device="cpu"))
    return layer


def attend(size: int):
    return lambda: Step(Case(((0, 17),), heads=32, kv_heads=8, size=size), torch.bfloat16).run(attention.attend)


def attend_latent():
    Step(Case(((0, 17),), heads=128, kv_heads=1, size=576, rank=512), torch.bfloat16).run(attention.attend)


def fused_layer():
    module = first_layer("qwen3", **QWEN3_8B)
    layer = FusedLayer(module, describe_layer(module))
    with torch.device("meta"), torch.inference_mode():
        hidden, table = torch.empty(1, 4096, dtype=torch.bfloat16), torch.empty(1, 1, 128, dtype=torch.bfloat16)
        cache = torch.empty(2, 8, 1, 16, 128, dtype=torch.bfloat16)
        layer.finish(hidden, layer.project(hidden, (table, table), cache, torch.empty(1, dtype=torch.int64)))


def grouped_experts(scheme: Scheme | None = None):
    module = first_layer("qwen3_moe", **QWEN3_30B).mlp.experts
    if scheme:
        replace_stacks(module, lambda stack: QuantizedStack.rounded(stack, scheme, stack.device))
    for tokens in (1, 64, 2048):
        with torch.device("meta"):
            hidden, shares = (torch.empty(tokens, width, dtype=torch.bfloat16) for width in (2048, 8))
            experts.forward(module, hidden, torch.empty(tokens, 8, dtype=torch.int64), shares)


def products(scheme: Scheme):
    from workers.model.backends.cuda.products import product

    stack = QuantizedStack([random_weight(scheme, 64, 4096, torch.bfloat16)[0]], torch.device("cpu"))
    stack.shape = (1, 12288, 4096)  # only its kernels are wanted
    for rows in (1, 64, 2048):
        product(stack, torch.empty(rows, 4096, dtype=torch.bfloat16), None)


def recurrence():
    kernel, cpu = TritonRecurrence(), torch.device("cpu")
    layout = BatchLayout.build([Span(0, 2, [1])], 16, cpu, has_states=True)
    inputs, weight = torch.zeros(2, 8192, dtype=torch.bfloat16), torch.zeros(8192, 4, dtype=torch.bfloat16)
    kernel.convolve(inputs, weight, None, True, torch.zeros(2, 1, 3, 8192), layout)
    for delta, groups, heads, size in (True, 16, 32, 128), (False, 8, 64, 64):
        key, value = inputs[:, : groups * 128].view(2, groups, 128), inputs[:, : heads * size].view(2, heads, size)
        kernel.scan(Scan(key, key, value, *torch.zeros(2, 2, heads), delta), torch.zeros(2, heads, 128, size), layout)


def sample():
    TritonSampler().sample(torch.zeros(1, 151936, dtype=torch.bfloat16), [SampleRow(request([1], 1), 1)])


PARTS = {
    "Attention, heads of 128": attend(128),
    "Qwen3-8B's layer": fused_layer,
    "Qwen3's sampler": sample,
    "Qwen3.5's and Mamba-2's recurrence": recurrence,
    "Qwen3-30B-A3B's experts": grouped_experts,
    **{f"Those experts in int{each.bits}": partial(grouped_experts, each) for each in (INT8, INT4)},
    **{f"Products in {name}": partial(products, scheme) for name, scheme in FORMATS.items()},
    **{f"Attention, heads of {size}": attend(size) for size in (64, 256, 512)},
    "DeepSeek-V3's latent attention": attend_latent,
}


@click.command(help=__doc__)
@click.option("--arch", "archs", multiple=True, default=(80, 89, 90, 100), show_default=True)
@click.option("--only", default="", help="A word in the names of the parts to compile.")
def main(archs: tuple[int, ...], only: str) -> None:
    print("| Part | GPU | Each kernel's registers | Most shared memory, KiB | Spilled bytes |\n|---|---|---|--:|--:|")
    spilled = 0
    for name, part in PARTS.items():
        for arch in archs if only in name else ():
            capability = patch.object(torch.cuda, "get_device_capability", return_value=divmod(arch, 10))
            with compiling(arch) as launches, capability:
                part()
            registers, spills = zip(*(launch.resources for launch in launches), strict=True)
            shared = max(launch.kernel.metadata.shared for launch in launches) // 1024
            print(f"| {name} | sm_{arch} | {' '.join(map(str, registers))} | {shared} | {sum(spills)} |", flush=True)
            spilled += sum(spills)
    if spilled:
        raise click.ClickException(f"The kernels spill {spilled} bytes of registers.")


if __name__ == "__main__":
    main()
