"""Weight memory and perplexity in bfloat16, int8 and int4, from the logprobs that a worker gives a prompt.

On a CPU each is measured again without the dot products, which shows what rounding the activations costs.

python -m benchmarks.quantization [MODEL] [--text FILE] [--tokens N] [--devices cpu]
"""

import argparse
import gc
import math
import os
from pathlib import Path
from statistics import fmean

from transformers import AutoTokenizer

from tests.support.engines import request, run, start_service
from workers.common.logs import configure_logging

WINDOW = 512


def measure(model: str, ids: list[int], **settings) -> tuple[int, float]:
    """The weights' bytes, and the perplexity over windows that don't overlap."""
    gc.collect()
    service = start_service(model, dtype="bfloat16", max_context=2 * WINDOW, kv_memory="1GiB", **settings)
    windows = [ids[start : start + WINDOW + 1] for start in range(0, len(ids) - 1, WINDOW)]
    events = run(service.engine, *(request(each, 1, score_prompt=True) for each in windows))
    logprobs = [own for event in events for own, _ in event["prompt_logprobs"]]
    return service.handshake.deployment.weight_bytes, math.exp(-fmean(logprobs))


def reference_text() -> str:
    from pydoc_data.topics import topics

    return " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="Default: Python's language reference, as `help()` shows it.")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--devices", default="cpu")
    args = parser.parse_args()
    configure_logging()
    text = args.text.read_text(encoding="utf-8") if args.text else reference_text()
    ids = AutoTokenizer.from_pretrained(args.model).encode(text)[: args.tokens + 1]
    flags = os.environ.get("BATON_NATIVE_FLAGS", "-march=native")
    builds = [flags, f"{flags} -DNO_DOTS"] if args.devices == "cpu" else [flags]
    print("| Weights | MiB | Perplexity | In float32 arithmetic |\n|---|--:|--:|--:|")
    for method in (None, "int8", "int4"):
        results = []
        for build in builds:
            os.environ["BATON_NATIVE_FLAGS"] = build
            results.append(measure(args.model, ids, devices=args.devices, quantize=method))
        perplexities = " | ".join(f"{each:.3f}" for _, each in results)
        print(f"| {method or 'bfloat16'} | {results[0][0] / 2**20:.0f} | {perplexities} |", flush=True)
    print(f"\n{len(ids) - 1:,} tokens in windows of {WINDOW}")


if __name__ == "__main__":
    main()
