"""Weight memory and perplexity in bfloat16, int8 and int4, with the model loaded just as a worker loads it.

python -m benchmarks.quantization [MODEL] [--text FILE] [--tokens N] [--devices cpu]
"""

import argparse
import math
from pathlib import Path

import torch
from transformers import AutoTokenizer

from workers.model.loading import Loaded, load
from workers.plan import plan
from workers.protocol.logs import configure_logging
from workers.protocol.settings import ModelSettings

WINDOW = 512


@torch.inference_mode()
def perplexity(loaded: Loaded, ids: list[int]) -> float:
    """Over windows that don't overlap."""
    total, count = 0.0, 0
    for start in range(0, len(ids) - 1, WINDOW):
        window = torch.tensor(ids[start : start + WINDOW + 1], device=loaded.input_device)
        logits = loaded.model(window[None, :-1], use_cache=False).logits[0].float()
        total += torch.nn.functional.cross_entropy(logits, window[1:].to(logits.device), reduction="sum").item()
        count += len(logits)
    return math.exp(total / count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="Default: Python's language reference, as `help()` shows it.")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--devices", default="cpu")
    args = parser.parse_args()
    configure_logging()
    if args.text:
        text = args.text.read_text(encoding="utf-8")
    else:
        from pydoc_data.topics import topics

        text = " ".join(" ".join(topics[name] for name in ("objects", "execmodel")).split())

    print("| weights | memory | perplexity |\n|---|---|---|")
    for method in (None, "int8", "int4"):
        settings = ModelSettings(model=args.model, devices=args.devices, dtype="bfloat16", quantize=method)
        (launch,) = plan([settings], alone=True)
        ids = AutoTokenizer.from_pretrained(launch.folder).encode(text)[: args.tokens + 1]
        loaded = load(launch)
        size = loaded.deployment.weight_bytes / 2**20
        print(f"| {method or 'bfloat16'} | {size:.0f} MiB | {perplexity(loaded, ids):.2f} |", flush=True)
        del loaded
    print(f"\n{len(ids) - 1:,} tokens in windows of {WINDOW}")


if __name__ == "__main__":
    main()
