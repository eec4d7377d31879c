"""Hides from a worker every GPU but its own."""

import re
from collections.abc import Mapping

from workers.common.device_groups import gpu_indexes

# Not empty strings, which Windows takes for unset.
NO_GPUS = {"CUDA_VISIBLE_DEVICES": "-1", "HIP_VISIBLE_DEVICES": "-1", "ONEAPI_DEVICE_SELECTOR": "*:cpu"}
VARIABLES = (*NO_GPUS, "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")


def environment(group: list[str], backend: str, inherited: Mapping[str, str]) -> dict[str, str]:
    """The variables that show a worker only `group`. Ids (numbers, UUIDs, MIG slices) come from those inherited."""
    indexes = gpu_indexes(group)
    if not indexes:
        return {} if "mps" in group else dict(NO_GPUS)

    def own(ids: list[str]) -> str:
        return ",".join(ids[index] if ids else str(index) for index in indexes)

    if backend == "xpu":
        # Intel's lists filter and don't reorder, and the selector counts within what the mask leaves.
        selector = re.fullmatch(r"level_zero:([\d,]+)", inherited.get("ONEAPI_DEVICE_SELECTOR", ""))
        if selector:
            return {"ONEAPI_DEVICE_SELECTOR": "level_zero:" + own(sorted(_ids(selector[1]), key=int))}
        return {"ZE_AFFINITY_MASK": own(sorted(_ids(inherited.get("ZE_AFFINITY_MASK", "")), key=float))}
    visible = inherited.get("CUDA_VISIBLE_DEVICES", "")
    if backend == "rocm":  # HIP reads either variable, and counts within ROCR_VISIBLE_DEVICES, which stays
        ids = own(_ids(inherited.get("HIP_VISIBLE_DEVICES", visible)))
        return {"HIP_VISIBLE_DEVICES": ids, "CUDA_VISIBLE_DEVICES": ids}
    return {"CUDA_VISIBLE_DEVICES": own(_ids(visible))}


def unseen(gpus: list[str], backend: str, inherited: Mapping[str, str]) -> list[str]:
    """A warning if CUDA_VISIBLE_DEVICES lists more than torch sees. CUDA stops silently at an id that it can't use."""
    ids = _ids(inherited.get("CUDA_VISIBLE_DEVICES", ""))
    if backend != "cuda" or not 0 < len(gpus) < len(ids) or ids[len(gpus)] == "-1":
        return []
    fix = "Correct that id."
    if any(each.startswith("MIG-") for each in ids):
        fix = "Its driver may show a process only one MIG slice: start a `baton worker` for each, with only its own id."
    return [f"CUDA_VISIBLE_DEVICES lists {len(ids)} GPUs, but torch sees none from {ids[len(gpus)]} on. {fix}"]


def _ids(text: str) -> list[str]:
    return [each.strip() for each in text.split(",") if each.strip()]
