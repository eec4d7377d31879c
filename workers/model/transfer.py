"""Copies between host and device that don't make the host wait. A plain `.to()` waits for all queued work."""

from typing import Any

import numpy as np
import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: type[np.generic] | None = None) -> Tensor:
    """From a list or an array."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)  # torch keeps pinned memory until it has been read
    return tensor.to(device)


class Download:
    """Waits for the work queued before it was made, and not for what is queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
        self._done = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait(self) -> list[Any]:
        if self._done is not None:
            self._done.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
