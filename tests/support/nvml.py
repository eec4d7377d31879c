"""A stand-in for NVIDIA's libnvidia-ml.so.1, which the real nvidia-ml-py loads in a child process."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.programs import program

DRIVER_MISMATCH = 18  # NVML_ERROR_LIB_RM_VERSION_MISMATCH
SOURCE = """
#include <stdint.h>
#include <string.h>
static const struct { const char *name; int architecture; } gpus[] = {GPUS};
int nvmlInitWithFlags(unsigned flags) { return STATUS; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int status) { return "Driver/library version mismatch"; }
int nvmlSystemGetDriverVersion(char *text, unsigned size) { strncpy(text, DRIVER, size); return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = sizeof gpus / sizeof *gpus; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, intptr_t *handle) { *handle = index + 1; return 0; }
int nvmlDeviceGetName(intptr_t handle, char *text, unsigned size) {
    strncpy(text, gpus[handle - 1].name, size);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(intptr_t handle, int *major, int *minor) {
    *major = gpus[handle - 1].architecture / 10;
    *minor = gpus[handle - 1].architecture % 10;
    return 0;
}
"""


def nvidia_driver(folder, version, *gpus, status=0):
    """The variables with which a process finds this driver. Each GPU is a name and an architecture."""
    if sys.platform != "linux":
        pytest.skip("the stand-in is a Linux library")
    listed = ",".join(f"{{{json.dumps(name)},{architecture}}}" for name, architecture in gpus)
    macros = [f"-DGPUS={listed}", f"-DSTATUS={status}", f"-DDRIVER={json.dumps(version)}"]
    command = [program("gcc"), "-shared", "-fPIC", *macros, "-x", "c", "-", "-o", folder / "libnvidia-ml.so.1"]
    subprocess.run(command, input=SOURCE, text=True, check=True)
    return {"LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")]))}
