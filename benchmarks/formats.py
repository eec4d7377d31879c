"""For each quantised MODEL: the memory that loading takes, `baton doctor`'s estimate, and the perplexity.

It needs Linux. Each model is loaded in a process of its own, which is idle once it has imported all that a worker does.
"""

import multiprocessing
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click

from benchmarks.quantization import measure, reference_text
from workers.checkpoint import hub
from workers.checkpoint.tokenizer import load_tokenizer
from workers.common.settings import ModelSettings
from workers.devices.placement import weight_bytes
from workers.model.backends.cpu.build import library
from workers.model.loading import load
from workers.plan import plan
from workers.plan.estimate import estimate

MIB = 2**20


def _status(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def row(launch, tokens: int) -> str:
    planned, size = weight_bytes(estimate(launch).shape.parts), hub.files_of(launch).model.weight_bytes
    ids = load_tokenizer(launch).encode(reference_text())[: tokens + 1]
    library()
    Path("/proc/self/clear_refs").write_text("5")  # which resets the peak
    idle, began = _status("VmRSS"), time.perf_counter()
    held = load(launch).deployment.weight_bytes
    seconds, peak = time.perf_counter() - began, _status("VmHWM") - idle
    perplexity = f"{measure(launch.settings.model, ids)[1]:.2f}" if tokens else ""
    return (
        f"{size / MIB:.0f} | {peak / size:.2f} | {held / MIB:.0f} | {planned / MIB:.0f} | {seconds:.1f} | {perplexity}"
    )


@click.command(help=__doc__)
@click.argument("models", nargs=-1, required=True, metavar="MODEL...")
@click.option("--tokens", default=2048, show_default=True, help="For the perplexity; 0 leaves it out.")
def main(models: tuple[str, ...], tokens: int) -> None:
    print("| Model | File, MiB | Peak, in files | Weights, MiB | Estimate | Seconds | Perplexity |\n|---|" + "--:|" * 6)
    for model in models:
        (launch,) = plan([ModelSettings(model=model, devices="cpu")], alone=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            print(f"| {Path(model).name} | {pool.submit(row, launch, tokens).result()} |", flush=True)


if __name__ == "__main__":
    main()
