"""Throughput of each runner under many clients, in the engine itself, with no HTTP.

python -m benchmarks.runners [MODEL] [--clients 16] [--prompt 232] [--answer 128]
"""

import argparse
import gc
import random
import time

from workers.common.settings import DEFAULT_MODEL, ModelSettings
from workers.engine.sequence import Sequence
from workers.model import startup
from workers.plan import plan
from workers.protocol.messages import GenerateRequest, Sampling


def measure(runner: str, options: argparse.Namespace) -> str:
    settings = ModelSettings(model=options.model, runner=runner, devices=options.devices, dtype=options.dtype)
    service = startup.start(plan([settings], alone=True)[0])
    engine, draw = service.engine, random.Random(0)
    for _ in range(options.clients):
        # Unlike prompts of unlike lengths, so that neither the prefix cache nor a lack of padding flatters a runner.
        length = round(options.prompt * draw.uniform(0.5, 1.5))
        prompt = draw.choices(range(100, min(10_000, service.handshake.vocab_size)), k=length)
        request = GenerateRequest(prompt=prompt, max_tokens=options.answer, sampling=Sampling(temperature=0))
        engine.submit(Sequence(request))
    began = time.perf_counter()
    while engine.step():
        pass
    seconds = time.perf_counter() - began
    if (tokens := engine.stats.generation_tokens) != options.clients * options.answer:
        raise SystemExit(f"Some requests failed: only {tokens} tokens were made.")
    return f"{runner}: {tokens / seconds:.1f} tokens/s ({service.handshake.deployment.runner_reason})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--runners", nargs="+", default=["paged", "per-sequence"])
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--prompt", type=int, default=232, help="mean tokens in a prompt")
    parser.add_argument("--answer", type=int, default=128, help="tokens in each answer")
    parser.add_argument("--devices", default="auto")
    parser.add_argument("--dtype", default="auto")
    options = parser.parse_args()
    for runner in options.runners:
        print(measure(runner, options), flush=True)
        gc.collect()


if __name__ == "__main__":
    main()
