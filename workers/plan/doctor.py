"""`baton doctor`: what this machine has, and where a model would go. It reads no weights."""

import importlib.metadata
import importlib.util
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate, permutations
from pathlib import Path

import torch

from workers.checkpoint import hub, spacy_files
from workers.common.device_groups import check_devices, gpu_indexes
from workers.common.errors import StartupError
from workers.common.settings import ModelSettings
from workers.common.units import format_size
from workers.devices import drivers, host, inventory, visibility
from workers.devices.inventory import Machine
from workers.devices.placement import UNLIMITED, MemoryUse, summarise, weight_bytes
from workers.plan import plan_workers
from workers.protocol.launch import Launch, Plan, PlanRequest

Say = Callable[[str], None]


def examine(models: list[ModelSettings], say: Say) -> bool:
    """Print the report, and return whether every model fits."""
    _machine(say)
    plan = plan_workers(PlanRequest(models=models), alone=True, weights=False)
    fits = [_worker(launch, say) for launch in plan.launches]
    _sleepers(plan, say)
    return all(fits)


def _sleepers(plan: Plan, say: Say) -> None:
    """The models that sleep, and which of them can be awake together."""
    if not (sleepers := [launch for launch in plan.launches if launch.settings.idle_timeout]):
        return
    say("\nOn demand")
    for launch in sleepers:
        shares = "".join(f", with {format_size(size)} of {name}" for name, size in launch.shares.items())
        awake = f"wakes on {launch.label}{shares}"
        say(f"  {launch.settings.served_name} sleeps after {launch.settings.idle_timeout:g} s idle, and {awake}")
    for name, pool in sorted(plan.pools.items()):
        sizes = sorted(launch.shares[name] for launch in sleepers if name in launch.shares)
        least, most = (sum(total <= pool for total in accumulate(each)) for each in (reversed(sizes), sizes))
        count = least if least == most else f"{least} to {most}"
        how = (
            "all can be awake at once" if least == len(sizes) else f"they take turns, {count} of {len(sizes)} at a time"
        )
        say(f"  {name} has {format_size(pool)} for them: {how}")


def _machine(say: Say) -> None:
    machine, backend = Machine(), inventory.backend()
    version = torch.version.hip or torch.version.cuda or getattr(torch.version, "xpu", None)
    say(f"System: {platform.platform()}, Python {platform.python_version()}")
    say(f"transformers: {importlib.metadata.version('transformers')}")
    say(f"torch: {torch.__version__}, a {backend.upper()}{f' {version}' if version else ''} build")
    for card in machine.cards:
        say(f"{drivers.MAKERS[card.backend]} driver: {card.driver or 'not found'}")
        for gpu in card.gpus:
            say(f"  {gpu}")
        # Where torch sees no GPU, the machine's warnings say why. Where it does, its driver is good enough.
        if machine.gpus and (build := inventory.cuda_build()):
            for mismatch in drivers.mismatches(replace(card, driver=None), build):
                say(f"  WARNING: {mismatch} {drivers.advice(card)}")
    if not machine.cards:
        say("GPU driver: none found")
    _triton(say, needed=any(card.backend == "cuda" for card in machine.cards))
    for name in visibility.VARIABLES:
        if name in os.environ:
            say(f"{name}={os.environ[name]}")

    say("\nDevices")
    for device in map(machine.describe, [*machine.gpus, "cpu"]):
        if device.problem:
            say(f"  {device.name}: WARNING: torch sees it but can't use it: {device.problem}")
            say("    If it is not full or busy, install a build of torch that supports it, or update the driver.")
            continue
        facts = [device.product, f"{format_size(device.free)} free of {format_size(device.total)}"]
        if device.kind == "cpu":
            facts.append(f"{host.usable_cores()} cores")
        say(f"  {device.name}: {', '.join(facts)}, {'native' if device.bfloat16 else 'no native'} bfloat16")
    for warning in machine.warnings:
        say(f"  WARNING: {warning}")


def _triton(say: Say, needed: bool) -> None:
    """Say whether Triton can run. It compiles a Python extension at its first launch, with CC, gcc or clang."""
    compiler = os.environ.get("CC", shutil.which("gcc") or shutil.which("clang"))
    installed = importlib.util.find_spec("triton") is not None
    say(f"Triton: {importlib.import_module('triton').__version__ if installed else 'not installed'}")
    problem = _compiler_problem(compiler)
    say(f"C compiler: {problem or f'{compiler}, with the Python headers'}")
    if needed and (problem or not installed):
        say("  WARNING: Triton can't run, so an NVIDIA GPU gets slower attention and no CUDA graphs.")


def _compiler_problem(compiler: str | None) -> str | None:
    if compiler is None:
        return "none found. Install gcc, or name one in CC."
    # Debian's own scheme points into /usr/local, where its headers are not.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    headers = Path(sysconfig.get_path("include", scheme))
    if not (headers / "Python.h").is_file():
        return f"{compiler}, but {headers} has no Python.h. Install Python's headers: python3-dev on Debian and Ubuntu."
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.c").write_text("#include <Python.h>\n")
        command = [compiler, f"{folder}/probe.c", "-shared", "-fPIC", f"-I{headers}", "-o", f"{folder}/probe.so"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
        except (OSError, subprocess.TimeoutExpired) as error:
            return f"{compiler!r} did not run ({error}). Install gcc, or name one program in CC."
    if done.returncode == 0:
        return None
    lines = done.stderr.splitlines() or [f"exit status {done.returncode}"]
    reason = next((line for line in lines if "error" in line), lines[-1])
    return f"{compiler} can't build a Python extension ({reason}). Install gcc and libc6-dev, or correct CC."


def _spacy_worker(launch: Launch, say: Say) -> bool:
    from workers.model import spacy_pipeline

    nlp, refusal = spacy_pipeline.load(launch, weights=False), spacy_pipeline.shortage(launch)
    say(f"\n{launch.settings.served_name} {'does not fit' if refusal else 'fits'} on {launch.label}, with spaCy")
    size = format_size(hub.files_of(launch).model.weight_bytes)
    say(f"  {launch.label}: {size} of weights: {', '.join(nlp.pipe_names)}")
    if refusal:
        say(f"  {refusal}")
    for warning in launch.warnings:
        say(f"  WARNING: {warning}")
    return refusal is None


def _worker(launch: Launch, say: Say) -> bool:
    if spacy_files.is_pipeline(launch.folder):
        return _spacy_worker(launch, say)
    from workers.plan.estimate import estimate  # takes seconds

    settings, found = launch.settings, estimate(launch)
    dtype, placement, fits = found.dtype, found.placement, found.refusal is None
    form = f"{settings.quantize} with {dtype}" if settings.quantize else dtype
    say(f"\n{settings.served_name} {'fits' if fits else 'does not fit'} on {launch.label}, in {form}")
    for rank, own in enumerate(placement.ranks):
        for place, held in own.uses.items():
            say(f"  rank {rank} on {place}: {format_size(held.weights)} of weights: a part of every layer")
            say(_budget(held))
    for place in () if placement.ranks else dict.fromkeys(placement.places.values()):
        parts = [part for part in found.shape.parts if placement.places[part.name] == place]
        say(f"  {place}: {format_size(weight_bytes(parts))} of weights: {summarise(part.name for part in parts)}")
        if use := placement.uses.get(place):
            say(_budget(use))
    if (guesser := found.shape.guesser) and (settings.draft or "+" not in launch.label):
        say(f"  {launch.label.partition('+')[0]}: {format_size(guesser.size)} of weights for {guesser.name}, to guess")
    if 0 <= placement.tokens < UNLIMITED:
        taken = "; on a CPU, --kv-memory says how much of it to take" if "cpu" in launch.label else ""
        kind = "" if settings.kv_dtype == "auto" else f" in {settings.kv_dtype}"
        say(f"  KV cache{kind}: room for {placement.tokens:,} tokens{taken}")
    if "+" in launch.label:
        say(f"  Split by {settings.split}. {_split_advice(settings, found.split_obstacle)}")
    if found.refusal:
        say(f"  {found.refusal}")
    for warning in found.warnings:
        say(f"  WARNING: {warning}")
    return fits


def _budget(use: MemoryUse) -> str:
    left = f"{format_size(max(0, use.room))} left"
    return f"    of {format_size(use.budget)}, {format_size(use.working)} is kept to work in, with {left}"


def _split_advice(settings: ModelSettings, obstacle: str | None) -> str:
    """Which split suits a worker's devices. Ranks meet twice in every layer, so they must be alike and close."""
    names = settings.device_groups[0]
    try:
        check_devices(settings.model_copy(update={"split": "tensor"}), lambda name, flag: None)
    except StartupError as clash:
        return f"--split layers suits: {clash}"
    if obstacle:
        return f"--split layers suits, since the model can't be split by tensor: {obstacle}."
    if "cpu" in names:
        return "--split layers suits, since ranks on a CPU only share its cores."
    if len({inventory.describe(name).product for name in names}) > 1:
        return "--split layers suits, since the GPUs differ, and ranks wait for the slowest in every layer."
    pairs = permutations(gpu_indexes(names), 2)
    if not (torch.cuda.is_available() and all(torch.cuda.can_device_access_peer(*pair) for pair in pairs)):
        return "--split layers suits many clients, since no direct link joins these GPUs; tensor may speed up one."
    return "--split tensor suits, since the GPUs are alike and reach each other directly: each answer should be faster."
