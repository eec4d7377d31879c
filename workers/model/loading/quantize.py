"""`--quantize`: weight-only int8 and int4, through torchao. A mixture's stacks of experts get the same schemes."""

import importlib.util
import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workers.checkpoint.quantized import INT4, INT8, scheme_of
from workers.common.errors import StartupError
from workers.model import experts
from workers.model.quantized import HalfInt8Linear, QuantizedStack

GROUP = INT4.group or 0
# Routers and classifiers are tiny and decide much; state-space layers multiply by their projections' weights directly.
KEPT = re.compile(r"(^|\.)(gate|router|classifier|score|dt_proj|x_proj)(\.|$)")


def check(method: str, dtype: str, kinds: set[str]) -> None:
    """Refuse, before any weights are read, what can't work on these kinds of device."""
    if importlib.util.find_spec("torchao") is None:
        raise StartupError("--quantize needs torchao. Install it with: pip install torchao")
    if "disk" in kinds:
        raise StartupError("--quantize can't be used with modules on disk. Leave out one of the two.")
    if method == "int4" and "mps" in kinds:
        raise StartupError("torchao has no int4 for Apple GPUs. Use --quantize int8.")
    if method == "int4" and (("cuda" in kinds and dtype != "bfloat16") or ("xpu" in kinds and dtype == "float32")):
        raise StartupError(
            f"int4 on this GPU needs bfloat16, not {dtype}. Use --quantize int8, or --dtype bfloat16 if the GPU has "
            "that natively, as `baton doctor` shows."
        )


def targets(model: Any, method: str) -> dict[str, str]:
    """The layers to quantise, and how. The output head gets int8 either way, since int4 there costs perplexity."""
    head = model.get_output_embeddings()
    chosen = {}
    for name, module in model.named_modules():
        if type(module) in (nn.Linear, Conv1D) and not KEPT.search(name):
            chosen[name] = method if module is not head and _suits_int4(*_matrix(module).shape) else "int8"
    for name, module in experts.find(model).items():
        if experts.is_plain(module):
            shapes = [experts.matrices(module, each).shape for each in experts.stack_names(module)]
            chosen[name] = method if all(_suits_int4(*shape[1:]) for shape in shapes) else "int8"
    return chosen


def _suits_int4(rows: int, columns: int) -> bool:
    return columns % GROUP == 0 and rows % 16 == 0


def sizes(model: Any, method: str, kind: str, itemsize: int) -> dict[str, int]:
    """The bytes that each quantised weight will take."""

    def row(how: str, columns: int) -> int:
        return columns + itemsize if how == "int8" else columns // 2 + columns // GROUP * 2 * itemsize

    result, mixtures = {}, experts.find(model)
    for name, how in targets(model, method).items():
        if name in mixtures:
            for stack in experts.stack_names(mixtures[name]):
                count, rows, columns = experts.matrices(mixtures[name], stack).shape
                result[f"{name}.{stack}"] = count * rows * row(how, columns)
            continue
        rows, columns = _matrix(model.get_submodule(name)).shape
        if how == "int4" and kind == "cuda":
            columns = -(-columns // 1024) * 1024  # its kernel pads them
        result[f"{name}.weight"] = rows * row(how, columns)
    return result


def quantize_layer(model: nn.Module, name: str, how: str, device: torch.device) -> None:
    """Replace one layer by a quantised one on `device`, which so never holds more than one at full size."""
    from torchao.quantization import quantize_

    old: Any = model.get_submodule(name)
    if type(old) not in (nn.Linear, Conv1D):
        experts.replace_stacks(
            old, lambda stack: QuantizedStack.rounded(stack, INT8 if how == "int8" else INT4, device)
        )
        return
    weight = _matrix(old).detach().to(device).contiguous()
    kind = HalfInt8Linear if how == "int8" and weight.dtype == torch.float16 else nn.Linear
    layer = kind(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight, layer.bias = nn.Parameter(weight, requires_grad=False), old.bias
    quantize_(layer, _config(how, device))
    if not is_quantized(layer.weight):  # torchao skips, without a word, what it can't do
        raise StartupError(f"torchao did not quantise {name} to {how}. Try the other --quantize, or leave it out.")
    model.set_submodule(name, layer.eval())


def guard_float16(model: nn.Module) -> None:
    """Give a ready-quantised checkpoint's int8 layers the product that doesn't overflow."""
    for layer in model.modules():
        if type(layer) is nn.Linear and layer.weight.dtype == torch.float16 and scheme_of(layer.weight) == INT8:
            layer.__class__ = HalfInt8Linear


def is_quantized(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__") or not tensor.is_floating_point() or tensor.itemsize == 1


def stored_bytes(tensor: Any) -> int:
    """torchao's tensors report the size that they stand for, not the size that they have."""
    if hasattr(tensor, "__tensor_flatten__"):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return int(tensor.numel() * tensor.element_size())


def _matrix(module: Any) -> Tensor:
    """[outputs, inputs]. GPT-2's layers hold it transposed."""
    weight: Tensor = module.weight
    return weight.T if isinstance(module, Conv1D) else weight


def _config(how: str, device: torch.device) -> Any:
    from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig

    if how == "int8":
        return Int8WeightOnlyConfig(set_inductor_config=False)
    if device.type == "cpu":
        from torchao.prototype.quantization.int4.inference_workflow import PrototypeInt4WeightOnlyConfig

        return PrototypeInt4WeightOnlyConfig(group_size=GROUP, set_inductor_config=False)
    return Int4WeightOnlyConfig(
        group_size=GROUP,
        set_inductor_config=False,
        int4_packing_format="plain_int32" if device.type == "xpu" else "tile_packed_to_4d",
        int4_tile_packed_ntile=16 if torch.version.hip else 8,
    )
