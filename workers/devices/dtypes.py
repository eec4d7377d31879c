"""What `--dtype auto` means."""

from workers.devices.inventory import Device

# Families whose activations pass 65,504, the largest float16.
OVERFLOW_FLOAT16 = ("gemma", "t5", "mt5", "umt5", "longt5", "glm4", "gpt_oss", "plamo")


def auto_dtypes(
    devices: list[Device], saved: str | None, model_type: str, quantized: bool, fused: bool = False
) -> list[str]:
    """The types to try, fastest first, until one fits. `saved` is the checkpoint's own.

    `fused` says that a CPU would run it in the native kernels, which read bfloat16 at full speed on any CPU.
    """
    native = all(device.bfloat16 for device in devices)
    if all(device.kind == "cpu" for device in devices):
        # Emulated bfloat16 is several times slower on a batch, and rounding a float32 checkpoint changes its answers.
        return ["bfloat16"] if quantized or ((native or fused) and saved == "bfloat16") else ["float32", "bfloat16"]
    overflows = model_type.startswith(OVERFLOW_FLOAT16)
    if not native:
        return ["float32", "bfloat16"] if overflows else ["float16"]
    return ["float16"] if saved == "float16" and not overflows and not quantized else ["bfloat16"]
