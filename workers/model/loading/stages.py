"""Runs a model that is split over devices as a pipeline, with a thread for each batch in flight.

accelerate's hooks would stall it. They copy a pass's shared inputs from the first device again for every layer, and
send the logits back there, so each batch waits on the one behind it. These hooks copy a tensor once a stage, leave
the output where it is, and keep their state per thread.
"""

import threading
from collections import UserDict
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workers.model.backends.layout import capturing


class _Pass(threading.local):
    """Where one thread's forward pass has got to."""

    def __init__(self) -> None:
        self.depth = 0
        self.stage: int | None = None
        self.copies: dict[int, tuple[Tensor, Tensor]] = {}  # by id: the original, kept alive, and its latest copy


class Pipeline:
    """Hooks that let one batch at a time into each stage. Otherwise all would want the same device at once."""

    def __init__(self, model: nn.Module, devices: Mapping[str, torch.device], stages: Mapping[str, int]) -> None:
        """`devices` has each part's device, and `stages` each layer's stage."""
        self._turns = {stage: threading.Lock() for stage in stages.values()}
        self._pass = _Pass()
        self._left_alone = getattr(model, "_skip_keys_device_placement", None) or ()  # caches, which layers update
        parts = devices if len(set(devices.values())) > 1 else stages
        for name, module in model.named_modules(remove_duplicate=False):
            if name in parts:
                module.register_forward_pre_hook(
                    partial(self._enter, devices[name], stages.get(name)), with_kwargs=True
                )
            if name in parts or not name or any(part.startswith(name + ".") for part in parts):
                # A runner may call any of these, such as the encoder alone, and the outermost call ends the pass.
                module.register_forward_pre_hook(self._begin, prepend=True)
                module.register_forward_hook(self._end, always_call=True)

    def _begin(self, module: nn.Module, args: Any) -> None:
        self._pass.depth += 1

    def _end(self, module: nn.Module, args: Any, output: Any) -> None:
        self._pass.depth -= 1
        if not self._pass.depth:
            self._pass.copies.clear()
            self._switch(None)

    def _enter(
        self, device: torch.device, stage: int | None, module: nn.Module, args: Any, kwargs: dict[str, Any]
    ) -> tuple[Any, dict[str, Any]]:
        # The copies are queued before the old stage is given up, and so ahead of the next batch's work there.
        args = self._move(args, device)
        kwargs = {key: each if key in self._left_alone else self._move(each, device) for key, each in kwargs.items()}
        if capturer := capturing.get():
            capturer.move_to(device)
        if stage is not None and stage != self._pass.stage:
            self._switch(stage)
            if device.type in ("cuda", "xpu"):
                torch.accelerator.set_device_index(device.index)  # Triton launches on the thread's current device
        return args, kwargs

    def _switch(self, stage: int | None) -> None:
        """A thread never waits for one stage while it holds another, so none can deadlock."""
        held, self._pass.stage = self._pass.stage, None
        if held is not None:
            self._turns[held].release()
        if stage is not None:
            self._turns[stage].acquire()
            self._pass.stage = stage

    def _move(self, value: Any, device: torch.device) -> Any:
        if isinstance(value, Tensor) and value.device != device:
            _, latest = self._pass.copies.get(id(value), (value, value))
            if latest.device != device:
                latest = capturer.copy(latest, device) if (capturer := capturing.get()) else latest.to(device)
            self._pass.copies[id(value)] = value, latest
            return latest
        if type(value) in (tuple, list):
            return type(value)(self._move(each, device) for each in value)
        if isinstance(value, UserDict):  # the keys and values that layers share, which they add to in place
            value.update({key: self._move(each, device) for key, each in value.items()})
        if type(value) is dict:
            changed = {key: new for key, each in value.items() if (new := self._move(each, device)) is not each}
            return value | changed if changed else value
        return value
