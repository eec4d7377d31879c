"""A decoder's description as the structs that `kernels/decoder.c` reads."""

import ctypes
from collections.abc import Callable
from dataclasses import astuple

from torch import Tensor, nn

from workers.model.backends.cpu import abi
from workers.model.backends.cpu.abi import pointer
from workers.model.backends.cpu.linear import PackedLinear
from workers.model.backends.cpu.packing import PackedMatrix, can_pack
from workers.model.backends.cpu.stacks import PackedStack
from workers.model.backends.plain.backend import NoKernel
from workers.model.decoder import DecoderLayer, DeltaNet, GatedMLP, Mixture, RMSNorm, is_hooked


class Structs:
    """Makes the structs, and keeps alive whatever they point into. Its methods raise NoKernel."""

    def __init__(self) -> None:
        self._held: list[object] = []
        self.expert_width = 0  # of the widest expert's gate and up, side by side

    def layer(self, layer: DecoderLayer) -> abi.CLayer:
        mixer, mlp = layer.attention, layer.mlp
        struct = abi.CLayer(output=self.matrix(mixer.output), update_scale=layer.update_scale)
        for name in ("attention_norm", "attention_out_norm", "mlp_norm", "mlp_out_norm"):
            setattr(struct, name, self.norm(getattr(layer, name)))
        if isinstance(mixer, DeltaNet):
            struct.delta_net, struct.gated = self._delta_net(mixer), True
        else:
            struct.qkv, struct.gated = tuple(map(self.matrix, mixer.qkv)), mixer.gated
            struct.query_norm, struct.key_norm = map(self.norm, (mixer.query_norm, mixer.key_norm))
            struct.rotation = astuple(mixer.rotation) if mixer.rotation else ()
        if isinstance(mlp, Mixture):
            struct.mixture = self._mixture(mlp)
            if (shared := mlp.shared) is None:
                return struct
            mlp, struct.shared_gate = shared.mlp, self.matrix(shared.gate)
        assert isinstance(mlp, GatedMLP)
        struct.gate_up, struct.down = tuple(map(self.matrix, mlp.gate_up)), self.matrix(mlp.down)
        struct.gelu = mlp.activation == "gelu"
        return struct

    def norm(self, norm: RMSNorm | None) -> abi.CNorm:
        if norm is None:
            return abi.CNorm()
        return abi.CNorm(self._floats(norm.weight.float() + norm.offset), len(norm.weight), norm.epsilon)

    def matrix(self, linear: nn.Module) -> abi.CMatrix:
        if type(linear) is not PackedLinear or is_hooked(linear):
            raise NoKernel(f"one of its projections is a {type(linear).__name__} that is altered or cannot be packed")
        self._held.append(linear.matrix)
        return linear.matrix.struct

    def _delta_net(self, mixer: DeltaNet) -> abi.CDeltaNet:
        channels, width = mixer.taps.shape
        return abi.CDeltaNet(
            *map(self.matrix, (mixer.qkv, mixer.gate, mixer.rate, mixer.decay)),
            *map(self._floats, (mixer.decay_scale, mixer.decay_bias)),
            self.norm(mixer.norm),
            abi.CConvolution(self._floats(mixer.taps.T), channels=channels, width=width, silu=True),
            abi.CRecurrence(None, mixer.groups, len(mixer.decay_bias), mixer.key_size, len(mixer.norm.weight), True),
        )

    def _mixture(self, mixture: Mixture) -> abi.CMixture:
        gate_up, down, weight = mixture.experts.gate_up_proj, mixture.experts.down_proj, mixture.router.weight
        if not (isinstance(gate_up, PackedStack) and isinstance(down, PackedStack) and can_pack(weight)):
            raise NoKernel("its experts cannot be packed")
        router = PackedMatrix(weight)
        self._held += [router, gate_up, down]
        self.expert_width = max(self.expert_width, gate_up.shape[1])
        stacks = map(ctypes.addressof, (gate_up.structs, down.structs))
        return abi.CMixture(router.struct, *stacks, mixture.top_k, mixture.normalises)

    def _floats(self, tensor: Tensor) -> ctypes.c_void_p:
        self._held.append(floats := tensor.detach().float().contiguous())
        return pointer(floats)


def targets(layer: DecoderLayer, number: Callable[[nn.Module], int]) -> abi.CTargets:
    """What adapters call each of its matrices."""
    mixer, mlp = layer.attention, layer.mlp
    struct = abi.CTargets(output=number(mixer.output))
    if isinstance(mixer, DeltaNet):
        struct.delta_net = tuple(map(number, (mixer.qkv, mixer.gate, mixer.rate, mixer.decay)))
    else:
        struct.qkv = tuple(map(number, mixer.qkv))
    if isinstance(mlp, Mixture) and (shared := mlp.shared):
        mlp, struct.shared_gate = shared.mlp, number(shared.gate)
    if isinstance(mlp, GatedMLP):
        struct.gate_up, struct.down = tuple(map(number, mlp.gate_up)), number(mlp.down)
    return struct
