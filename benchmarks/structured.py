"""Tokens/s with a JSON schema against tokens/s without, taking turns on one server.

python -m benchmarks.structured [MODEL] [--clients 1 16] [--answer 128] [--rounds 5]

Both sides make the same number of tokens from short prompts, so that prefill hides little. Speculation is off, since
JSON repeats itself and would gain from it. Each round has a new schema, so compiling is counted.
"""

import argparse
import statistics
from typing import Any

from benchmarks.servers import BATON, SMOL, machine, measure, running, warm
from gateway.bench.workloads import Workload


def response_format(least: int) -> dict[str, Any]:
    """A list that is too long to end, so that every token is masked."""
    fields = {
        "title": {"type": "string", "maxLength": 40},
        "year": {"type": "integer", "minimum": 1900, "maximum": 2100},
        "genre": {"enum": ["fable", "mystery", "romance"]},
        "tags": {"type": "array", "items": {"type": "string", "pattern": "^[a-z]{3,12}$"}, "maxItems": 3},
        "summary": {"type": "string"},
    }
    story = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": story, "minItems": least}
    return {"type": "json_schema", "json_schema": {"name": "stories", "schema": schema}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOL)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--answer", type=int, default=128, help="tokens in each answer")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(machine())
    with running([*BATON, "serve", options.model, "--no-speculate"]) as server:
        warm(server.target(response_format=response_format(1)))
        least = options.answer
        for clients in options.clients:
            shape = Workload(clients, requests=max(2, clients), shared_words=0, own_words=8, max_tokens=options.answer)
            rates: dict[str, list[float]] = {"free": [], "constrained": []}
            for turn in range(options.rounds):
                least += 1
                for side in sorted(rates, reverse=turn % 2 == 0):
                    fields = {"response_format": response_format(least)} if side == "constrained" else {}
                    result = measure(server.target(ignore_eos=True, **fields), shape)
                    if result["tokens"] != shape.requests * options.answer:
                        raise SystemExit(f"The {side} answers ended early, after {result['tokens']} tokens in all.")
                    rates[side].append(result["tokens_per_s"])
            free, constrained = map(statistics.median, rates.values())
            shares = [bound / plain for plain, bound in zip(*rates.values(), strict=True)]
            print(
                f"{clients} at once: {free:.1f} tokens/s free, {constrained:.1f} constrained, "
                f"{constrained / free:.0%} (rounds from {min(shares):.0%} to {max(shares):.0%})",
                flush=True,
            )


if __name__ == "__main__":
    main()
