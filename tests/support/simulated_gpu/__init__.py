"""NVIDIA GPUs, simulated on a CPU well enough that Baton, torch and transformers take their CUDA paths.

It holds code to CUDA's rules: an operation's tensors share a device, Triton launches on the current device, a download
is of no use until it is waited for, and a graph replays its kernels with no Python. It tells nothing of speed, memory
or CUDA's own rounding. `install` can't be undone, so it needs a process of its own.
"""

import ctypes
import os
import sys
import threading
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import torch

from tests.support.simulated_gpu.tensors import CudaTensor, Mode, inner, machine

__all__ = ["install", "machine"]

CUDA, META = 1, 14  # in c10's DeviceType


def install():
    """Call it before transformers or Triton is imported."""
    os.environ["TRITON_INTERPRET"] = "1"
    for name in ("HF_HUB_OFFLINE", "USE_HUB_KERNELS", "CUDA_VISIBLE_DEVICES"):  # these would hide a fault
        os.environ.pop(name, None)
    sys.addaudithook(_forbid_network)
    _dispatch_in_every_thread()
    _replace_runtime()
    _replace_triton_launcher()

    from workers.devices import inventory

    inventory._is_cpu_build = lambda: False


def _forbid_network(event, arguments):
    if event in ("socket.getaddrinfo", "socket.connect"):
        machine.fault(f"call to the hub: {event}")


def _dispatch_in_every_thread():
    def enter():
        torch._C._set_only_lift_cpu_tensors(True)  # `torch.tensor` then goes by way of the CPU, where it can be seen
        Mode().__enter__()

    # Indexing and copying switch to a tensor's device first. CUDA borrows the meta device's guard, which does nothing.
    c10 = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libc10.so"))
    guards = (ctypes.c_void_p * (META + 1)).in_dll(c10, "_ZN3c104impl26device_guard_impl_registryE")
    guards[CUDA] = guards[META]
    enter()
    run = threading.Thread.run
    threading.Thread.run = lambda thread: (enter(), run(thread))


class Stream:
    """Work is done as it is queued, so streams only have to be counted as waited for."""

    def __init__(self, device=None):
        pass

    def wait_stream(self, other):
        pass

    def synchronize(self):
        machine.sync("synchronize")

    def record_event(self):
        return Event()


class Event:
    def synchronize(self):
        machine.waits += 1
        machine.finish_downloads()


class Graph:
    def capture_begin(self, pool, capture_error_mode):
        machine.thread.recording = self.kernels = []

    def capture_end(self):
        machine.thread.recording = None

    def replay(self):
        machine.launches["graph"] += 1
        with machine.playing(), torch.inference_mode():
            for name, kernel in self.kernels:
                machine.replayed[name] += 1
                kernel()


@contextmanager
def _on_device(device):
    before = machine.thread.device
    _set_device(device)
    try:
        yield
    finally:
        machine.thread.device = before


def _set_device(device):
    machine.thread.device = machine.device(device).index


def _properties(device=None):
    major, minor = machine.capability
    sizes = {"total_memory": machine.memory, "memory_clock_rate": 2_619_000, "memory_bus_width": 5120}  # an H100's
    return SimpleNamespace(name="Simulated GPU", major=major, minor=minor, multi_processor_count=2, **sizes)


def _pinned(tensor):
    copy = tensor.clone()
    copy.pinned = True
    return copy


def _replace_runtime():
    def nothing(*arguments, **options):
        return 0

    shared = {
        "is_available": lambda: True,
        "device_count": lambda: machine.gpus,
        "synchronize": lambda device=None: machine.sync("synchronize"),
        "current_stream": Stream,
        **dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "max_memory_reserved"], nothing),
        **dict.fromkeys(["memory_reserved", "memory_allocated"], nothing),
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda"),
        "current_device_index": lambda: machine.thread.device,
        "set_device_index": _set_device,
        "get_memory_info": lambda device=None: (machine.memory, machine.memory),
    }
    cuda = {
        "_lazy_init": nothing,
        "current_device": accelerator["current_device_index"],
        "set_device": _set_device,
        "mem_get_info": accelerator["get_memory_info"],
        "get_device_properties": _properties,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"],
        "device": _on_device,
        "device_of": lambda tensor: _on_device(tensor.device) if tensor.is_cuda else nullcontext(),
        "Stream": Stream,
        "stream": nullcontext,
        "CUDAGraph": Graph,
        "graph_pool_handle": nothing,
        "is_current_stream_capturing": lambda: machine.thread.recording is not None,
        "set_sync_debug_mode": lambda mode: setattr(machine, "forbids_sync", mode == "error"),
    }
    import torch._dynamo  # first, since it subclasses and looks up what is replaced here

    vars(torch.accelerator).update(shared | accelerator)
    vars(torch.cuda).update(shared | cuda)
    torch._C._get_accelerator = accelerator["current_accelerator"]
    torch.version.cuda = "13.0"
    torch.Tensor.pin_memory = _pinned
    torch.__future__.set_overwrite_module_params_on_conversion(True)  # `.data = ` can't change a tensor's class


def _replace_triton_launcher():
    from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder

    from tests.support.interpreter import mend_interpreter

    mend_interpreter()
    interpret, turn = InterpretedFunction.run, threading.Lock()  # the interpreter's state is global

    def run(kernel, *arguments, **options):
        tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
        if strays := {each.device for each in tensors} - {machine.device()}:
            machine.fault(f"wrong device: Triton launches on {machine.device()}, and got a tensor on {strays.pop()}")

        def launch():
            if any(inner(each).is_meta for each in tensors):
                return
            # The interpreter gets bfloat16 wrong, so it works on copies in float32.
            wide = {id(each): inner(each).float() for each in tensors if each.dtype == torch.bfloat16}
            plain = [wide.get(id(each), each.inner) if isinstance(each, CudaTensor) else each for each in arguments]
            with turn:
                interpret(kernel, *plain, **options)
            for each in tensors:
                if id(each) in wide:
                    each.inner.copy_(wide[id(each)])

        machine.launch(f"triton {kernel.fn.__name__}", launch)

    def counted(usual, mask_at):
        def access(builder, pointers, *others):
            machine.moved += int(others[mask_at].data.sum()) * max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            return usual(builder, pointers, *others)

        return access

    InterpretedFunction.run = run
    InterpreterBuilder.create_masked_load = counted(InterpreterBuilder.create_masked_load, 0)
    InterpreterBuilder.create_masked_store = counted(InterpreterBuilder.create_masked_store, 1)
