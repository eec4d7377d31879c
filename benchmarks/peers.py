"""Who is measured, and with what settings. Where a peer has several, each workload takes its best."""

import contextlib
import dataclasses
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import psutil

from benchmarks.servers import BATON, QUIET, WARM_UP, measure, running, warm
from gateway.bench.load import BenchError
from gateway.bench.workloads import WORKLOADS, Workload
from workers.checkpoint.hub import fetch

Measure = Callable[[str], dict[str, Any]]  # takes a workload's name
SLOTS = 16


@dataclasses.dataclass(frozen=True)
class Entrant:
    name: str
    settings: str
    start: Callable[[], AbstractContextManager[Measure]]
    workloads: tuple[str, ...] = ("single", "batch", "agent")


def entrants(
    model: str, scratch: Path, requests: int | None, llamas: list[str], openvino: str | None
) -> Iterator[Entrant]:
    """Those that are installed. `requests` shortens `single` and `batch` to that many for each client."""

    def served(command: list[str], ready: str, **fields: Any) -> Any:
        return partial(_served, command, ready, model, fields, requests)

    baton = [*BATON, "serve", model, "--devices", "cpu", "--no-speculate"]
    yield Entrant("Baton float32", "--dtype float32", served([*baton, "--dtype", "float32"], "/ready"))
    for weights in ("fp16", "int8", "int4"):  # each pair in turn, since a machine's speed drifts
        if weights == "fp16":
            yield Entrant("Baton", "defaults", served(baton, "/ready"))
        elif importlib.util.find_spec("torchao"):
            yield Entrant(f"Baton {weights}", "--quantize", served([*baton, "--quantize", weights], "/ready"))
        if openvino:
            yield Entrant(f"OpenVINO {weights}", "8-bit KV", partial(_openvino, openvino, model, weights, requests))

    yield Entrant("generate()", "float32", partial(_generate, model, "float32"))
    # Without bf16 instructions, batches in bfloat16 are several times slower than in float32.
    workloads = ("single", "batch", "agent") if _has_bf16() else ("single",)
    yield Entrant("generate()", "bfloat16", partial(_generate, model, "bfloat16"), workloads)

    if importlib.util.find_spec("gguf") and shutil.which("llama-quantize"):
        for program, kind, options in product(filter(shutil.which, llamas), ("F16", "Q8_0"), LLAMA_OPTIONS):
            start = partial(_llama, [program, *options.split()], model, scratch, kind, requests)
            yield Entrant(f"llama.cpp {kind}", f"{program} {options}", start, LLAMA_OPTIONS[options])

    if importlib.util.find_spec("fastapi"):
        command = [str(Path(sys.executable).with_name("transformers")), "serve", model, "--device", "cpu"]
        for options, workloads in TRANSFORMERS_OPTIONS.items():
            start = served(
                [*command, "--host", "127.0.0.1", *options.split()], "/health", generation_config=WITHOUT_EOS
            )
            yield Entrant("transformers serve", options, start, workloads)


# Each set of options, with the workloads on which it was best in short trials.
LLAMA_OPTIONS = {"--flash-attn on": ("single",), "--flash-attn on --kv-unified": ("batch", "agent")}
TRANSFORMERS_OPTIONS = {
    "--dtype bfloat16": ("single",),
    "--dtype float32 --continuous-batching --cb-block-size 32 --cb-num-blocks 1024 --cb-max-batch-tokens 256": (
        "batch",
        "agent",
    ),
}
# transformers serve has no `ignore_eos`, so the end of an answer becomes a token that chats never use.
WITHOUT_EOS = json.dumps({"do_sample": True, "top_k": 0, "eos_token_id": 16})


@contextlib.contextmanager
def _served(
    command: list[str], ready: str, model: str, fields: dict[str, Any], requests: int | None
) -> Iterator[Measure]:
    with running(command, ready) as server:
        warm(server.target(model, **fields))
        yield lambda name: measure(server.target(model, **fields), _workload(name, requests))


def _workload(name: str, requests: int | None) -> Workload:
    shape = WORKLOADS[name]
    if not requests or shape.shared_words:  # its later requests cost little, and only they meet a warm cache
        return shape
    return dataclasses.replace(shape, requests=requests * shape.clients)


@contextlib.contextmanager
def _openvino(python: str, model: str, weights: str, requests: int | None) -> Iterator[Measure]:
    folder = str(fetch(model).folder)
    command = [python, "-P", str(Path(__file__).with_name("openvino_peer.py")), model, folder, weights]
    # Its telemetry is off under CI.
    env = {name: os.environ[name] for name in ("HOME", "PATH")} | QUIET | {"CI": "true", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env) as peer:

        def run(shape: Workload) -> dict[str, Any]:
            asked = {"chats": shape.chats(secrets.randbits(32)), "clients": shape.clients}
            print(json.dumps(asked | {"max_tokens": shape.max_tokens}), file=peer.stdin, flush=True)
            result = json.loads(peer.stdout.readline() or "{}")
            if result.get("tokens") != shape.requests * shape.max_tokens:
                raise BenchError(f"OpenVINO did not make every token: {result}")
            return result

        run(WARM_UP)
        yield lambda name: run(_workload(name, requests))


def _llama(
    program: list[str], model: str, scratch: Path, kind: str, requests: int | None
) -> AbstractContextManager[Measure]:
    half, weights = scratch / "F16.gguf", scratch / f"{kind}.gguf"
    if not half.exists():
        subprocess.run([sys.executable, "-m", "benchmarks.to_gguf", model, half], check=True, capture_output=True)
    if not weights.exists():
        subprocess.run(["llama-quantize", half, weights, kind], check=True, capture_output=True)
    command = [*program, "--offline", "--host", "127.0.0.1", "--model", str(weights)]
    command += [
        "--threads",
        str(psutil.cpu_count(logical=False)),
        "--parallel",
        str(SLOTS),
        "--ctx-size",
        str(SLOTS * 2048),
    ]
    # It keeps its default top-k of 40, which spares it a sort; Baton samples from the whole vocabulary.
    return _served(command, "/health", model, {}, requests)


@contextlib.contextmanager
def _generate(model: str, dtype: str) -> Iterator[Measure]:
    command = [sys.executable, "-m", "benchmarks.generate", model, dtype]
    yield lambda name: json.loads(subprocess.run([*command, name], check=True, capture_output=True).stdout)


def _has_bf16() -> bool:
    check = "import sys, torch; sys.exit(not torch.cpu._is_avx512_bf16_supported())"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0
