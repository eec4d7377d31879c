"""Tensors that claim to be on CUDA and are computed on the CPU, under CUDA's rules."""

import functools
import threading
import time
from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
CPU = torch.device("cpu")
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
ONE_KERNEL = {aten.scaled_dot_product_attention, aten.rms_norm}  # a CPU build would take these apart
NO_KERNEL = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten._unsafe_view}
SYNCING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CudaTensor(torch.Tensor):
    """`inner` holds the values. A hollow tensor has none: its `inner` is on the meta device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner, device):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device=device, **layout)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return machine.dispatch(func, args, kwargs or {})

    def __repr__(self):
        return f"CudaTensor({self.inner}, {self.device})"

    def data_ptr(self):
        return self.inner.data_ptr() or self.untyped_storage()._cdata  # or all hollow tensors would seem to be one

    def untyped_storage(self):
        return self.inner.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()


class Mode(TorchDispatchMode):
    """Catches the operations that make a tensor on a GPU out of none that is there."""

    _should_skip_dynamo = classmethod(lambda cls: False)  # nothing is compiled, and keeping it out is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return machine.dispatch(func, args, kwargs or {})


class PerThread(threading.local):
    device = 0
    recording = None  # the launches of the graph that is being captured
    depth = 0


class Machine:
    """The GPUs, and a record of what was asked of them."""

    def __init__(self):
        self.thread = PerThread()
        self.reset()

    def reset(self, gpus=1, capability=(9, 0), memory=80 * 2**30, hollow_from=None):
        """A tensor of `hollow_from` bytes or more has no values, nor has anything computed from it."""
        self.gpus, self.capability, self.memory, self.hollow_from = gpus, capability, memory, hollow_from
        self.thread.device = 0
        self.faults = []  # kept as well as raised, since a start-up check would catch the error and fall back
        self.forbids_sync = False
        self._downloads = []
        self.clear_counts()

    def clear_counts(self):
        self.launches = Counter()
        self.replayed = Counter()  # the launches inside graphs
        self.syncs = []  # each read-back, and anything else that makes the host wait for all queued work
        self.waits = 0  # for an event, which lets later work go on
        self.uploaded = 0  # bytes
        self.moved = 0  # the bytes that kernels have read and written, outside graphs
        self.calls = 0  # from torch to here
        self.seconds = 0  # spent here, playing the device

    def fault(self, message):
        self.faults.append(message)
        raise RuntimeError(message)

    def device(self, device=None):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device or "cuda")
        if device.type == "cuda" and device.index is None:
            return torch.device("cuda", self.thread.device)
        if device.type == "cuda" and device.index >= self.gpus:
            self.fault(f"wrong device: there is no {device}")
        return device

    def sync(self, cause):
        if self.forbids_sync or self.thread.recording is not None:
            raise RuntimeError(f"called a synchronizing CUDA operation: {cause}")
        self.syncs.append(str(cause))
        self.finish_downloads()

    def finish_downloads(self):
        with self.playing(), torch.inference_mode():
            while self._downloads:
                target, values = self._downloads.pop()
                target.copy_(values)

    def launch(self, name, kernel):
        """Run `kernel`, or note it in the graph that is being captured."""
        self.launches[name] += 1
        if self.thread.recording is not None:
            self.thread.recording.append((name, kernel))
            return
        with self.playing():
            kernel()

    @contextmanager
    def playing(self):
        with self._timed(), torch._C._DisableTorchDispatch():
            yield

    @contextmanager
    def _timed(self):
        began = time.thread_time()
        self.thread.depth += 1
        try:
            yield
        finally:
            self.thread.depth -= 1
            self.seconds += 0 if self.thread.depth else time.thread_time() - began

    def dispatch(self, func, args, kwargs):
        self.calls += not self.thread.depth
        with self._timed():
            return self._dispatch(func, args, kwargs)

    def _dispatch(self, func, args, kwargs):
        leaves = [leaf for each in (*args, *kwargs.values()) for leaf in (each if type(each) is list else [each])]
        tensors = [each for each in leaves if isinstance(each, torch.Tensor)]
        named = [each for each in leaves if isinstance(each, torch.device)]
        if not any(each.type == "cuda" for each in (*named, *(tensor.device for tensor in tensors))):
            return func(*args, **kwargs)
        if _is_composite(func):
            with Mode():
                return func.decompose(*args, **kwargs)
        if lazy := [each for each in tensors if type(each).__name__ == "LazyWeight"]:  # it comes before any device
            with Mode():
                return lazy[0].__torch_dispatch__(func, (), args, kwargs)
        if func is aten._to_copy.default:
            return self._moved(*args, **kwargs)
        if func is aten.copy_.default:
            return self._copy(*args, **kwargs)
        self._check_syncs(func, args, kwargs)
        device = self._common_device(func, args, tensors)
        return self._compute(func, args, kwargs, self.device(named[0]) if named else device, tensors)

    def _common_device(self, func, args, tensors):
        if func.overloadpacket in INDEXING:  # indexes may be on the CPU
            tensors = [each for each in tensors if not (each.is_cpu and any(each is index for index in args[1]))]
        written = args[0] if func._schema.is_mutable else None
        devices = {each.device for each in tensors if each.dim() or not each.is_cpu or each is written}
        if len(devices) > 1:
            self.fault(f"wrong device: {func} got tensors on {' and '.join(sorted(map(str, devices)))}")
        return next(iter(devices), None)

    def _check_syncs(self, func, args, kwargs):
        if func.overloadpacket in INDEXING:
            syncs = any(each is not None and (each.is_cpu or each.dtype == torch.bool) for each in args[1])
        elif func.overloadpacket is aten._grouped_mm:  # elsewhere torch reads the offsets back, and loops
            syncs = self.capability[0] not in (9, 10) or args[0].dtype != torch.bfloat16
        else:
            syncs = SYNCING_TAGS & set(func.tags) and kwargs.get("output_size") is None
        if syncs:
            self.sync(func)

    def _compute(self, func, args, kwargs, device, tensors):
        hollow = any(_is_hollow(each) for each in tensors)
        if kwargs.get("device") is not None:  # it makes a tensor, and reads no values
            hollow = device.type == "meta"
            if device.type == "cuda" and self.hollow_from:
                shapes = _plain(args, True), _plain(kwargs, True)
                hollow = func(*shapes[0], **shapes[1]).nbytes >= self.hollow_from
        if hollow and func is aten._local_scalar_dense.default:
            return torch.zeros((), dtype=args[0].dtype).item()
        plain, options = _plain(args, hollow), _plain(kwargs, hollow)
        if func.overloadpacket is aten.histc:  # only CUDA's takes integers
            result_of = lambda: func(plain[0].float(), *plain[1:], **options).to(args[0].dtype)  # noqa: E731
        else:
            result_of = lambda: func(*plain, **options)  # noqa: E731
        result = result_of()

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(result_of()), strict=True):
                if old is not new:
                    old.copy_(new)

        if not (func.is_view or func.overloadpacket in NO_KERNEL or torch.Tag.inplace_view in func.tags):
            self.launches[func.overloadpacket.__name__] += 1
            self.moved += sum(
                each.nbytes for each in (*tensors, *tree_leaves(result)) if isinstance(each, torch.Tensor)
            )
            if self.thread.recording is not None:
                if device != self.device():
                    self.fault(f"wrong device: {func} runs on {device}, and a graph is captured on {self.device()}")
                self.thread.recording.append((func.overloadpacket.__name__, (lambda: None) if hollow else again))
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            if torch.Tag.inplace_view in func.tags:  # the wrapper must take the new shape too
                with torch._C._DisableTorchDispatch(), torch._C._PreserveDispatchKeyGuard():
                    torch._C._set_meta_in_tls_dispatch_include(True)
                    target.as_strided_(result.shape, result.stride(), result.storage_offset())
            return target
        if device.type != "cuda":
            return result
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(args[0].is_inference() if func.is_view else torch.is_inference_mode_enabled()):
            return tree_map_only(torch.Tensor, lambda each: CudaTensor(each, device), result)

    def _moved(self, source, device=None, non_blocking=False, pin_memory=None, **options):
        with Mode():
            target = torch.empty_like(source, device=self.device(device or source.device), **options)
        if _is_hollow(source) and target.is_cuda:
            target.inner = target.inner.to("meta")
        return target if target.is_meta else self._copy(target, source, non_blocking)

    def _copy(self, target, source, non_blocking=False):
        values = inner(source)
        if source.is_cpu:
            self.uploaded += source.nbytes
            if not (non_blocking and getattr(source, "pinned", False)):
                self.sync("a blocking copy to the device")
        if target.is_cpu:
            if values.is_meta:  # what a healthy model could have given
                values = torch.full(values.shape, values.dtype == torch.bool, dtype=values.dtype)
            if non_blocking:  # until the host has waited for it, it holds anything
                self.launches["copy_"] += 1
                self._downloads.append((target, values.clone()))
                return target.zero_()
            self.sync("a blocking copy to the host")
        destination = inner(target)
        self.launch("copy_", lambda: destination.is_meta or values.is_meta or destination.copy_(values))
        return target


def inner(tensor):
    return tensor.inner if isinstance(tensor, CudaTensor) else tensor


def _is_hollow(tensor):
    return isinstance(tensor, CudaTensor) and tensor.inner.is_meta


@functools.cache
def _is_composite(func):
    return func.overloadpacket not in ONE_KERNEL and func._can_decompose()


def _plain(value, hollow):
    """An operation's arguments, as the CPU or the meta device takes them."""
    if type(value) in (list, tuple):
        return [_plain(each, hollow) for each in value]
    if type(value) is dict:
        return {name: _plain(each, hollow) for name, each in value.items()}
    if isinstance(value, torch.device):
        return torch.device("meta") if hollow else CPU
    if isinstance(value, torch.Tensor):
        return inner(value).to("meta") if hollow else inner(value)
    return value


machine = Machine()
