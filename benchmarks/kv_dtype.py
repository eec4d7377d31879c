"""What a KV cache in 8 bits costs in perplexity, on the text of `benchmarks.quantization`.

python -m benchmarks.kv_dtype [MODEL] [--tokens N] [--devices cpu]
"""

import argparse

from transformers import AutoTokenizer

from benchmarks.quantization import measure, reference_text
from workers.common.logs import configure_logging


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--devices", default="cpu")
    args = parser.parse_args()
    configure_logging()
    ids = AutoTokenizer.from_pretrained(args.model).encode(reference_text())[: args.tokens + 1]
    print("| KV cache | Perplexity |\n|---|--:|")
    for kv_dtype in ("auto", "int8"):
        print(f"| {kv_dtype} | {measure(args.model, ids, devices=args.devices, kv_dtype=kv_dtype)[1]:.3f} |")


if __name__ == "__main__":
    main()
