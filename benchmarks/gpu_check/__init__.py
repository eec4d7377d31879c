"""`scripts/gpu-check`. It starts before the wheels are installed, so it imports nothing of Baton's."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
REHEARSAL_VARIABLE = "GPU_CHECK_REHEARSAL"  # tells the GPU tests to run on the CPU, at smaller sizes


class CheckError(Exception):
    """A reason why the check can't start, with the fix."""
