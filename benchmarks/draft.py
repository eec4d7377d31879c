"""A model with --draft against itself with no speculation. They take turns on one copy of the weights, without HTTP."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import click
import torch

from benchmarks.servers import SMOL, machine
from gateway.bench.workloads import SAMPLING, WORKLOADS, Messages
from tests.support.engines import request, run, start_service
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.speculation import Speculator
from workers.protocol.messages import GenerateRequest

QUESTIONS = (
    "Why is the sky blue?",
    "How do I make a good omelette?",
    "Write a Python function that checks whether a number is prime.",
    "What were the main causes of the First World War?",
    "Give me some tips for a job interview.",
    "What is the difference between a virus and a bacterium?",
)
ANSWER = 64  # tokens
PARTS = ("questions", "sampled", "batch")

Turn = list[GenerateRequest]  # which arrive together


def turns(service: Any, part: str, rounds: int) -> list[Turn]:
    def ids(chat: Messages) -> list[int]:
        return list(service.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    if part == "batch":  # one request for each client
        shape = WORKLOADS[part]
        chats = [shape.chats(seed)[: shape.clients] for seed in range(rounds)]
        return [[request(ids(chat), shape.max_tokens, **SAMPLING) for chat in each] for each in chats]
    fields = {"stop_ids": service.handshake.stop_ids, **(SAMPLING if part == "sampled" else {})}
    return [[request(ids([{"role": "user", "content": each}]), ANSWER, **fields)] for each in QUESTIONS]


def compare(service: Any, part: str, rounds: int, clock: Callable[[], float]) -> None:
    real, totals, ratios = service.engine.scheduler, Counter[str](), []
    drafter = real.speculator.drafter
    model = drafter.model

    def timed_pass(rows: Any) -> Any:
        began = clock()
        guesses = model(rows)
        totals.update(passes=1, guessing=clock() - began)
        return guesses

    drafter.model = timed_pass
    sides = {"plain": (), "drafted": (real.draft_budget, real.fewest_drafts, Speculator(drafter, clock))}
    for number, requests in enumerate(turns(service, part, rounds)):
        seconds, answers = {}, {}
        for side in sorted(sides, reverse=number % 2 == 0):
            scheduler = Scheduler(real.cache.blank(), real.max_batch, real.step_tokens, real.stages, *sides[side])
            engine, began = Engine(scheduler, service.engine.runner, service.engine.ahead), clock()
            answers[side] = [event["ids"] for event in run(engine, *requests)]
            seconds[side] = clock() - began
            totals.update({f"{side} steps": engine.stats.steps})
            totals.update(checked=engine.stats.guessed_tokens, stood=engine.stats.accepted_tokens)
        totals.update(seconds, tokens=sum(map(len, answers["plain"])), differ=answers["plain"] != answers["drafted"])
        ratios.append(seconds["plain"] / seconds["drafted"])
        print(f"  {seconds['plain']:.1f} s, and {seconds['drafted']:.1f} s with the draft", flush=True)
    drafter.model = model
    print(
        f"{part}: {totals['plain'] / totals['drafted']:.2f} times ({min(ratios):.2f} to {max(ratios):.2f}), from "
        f"{totals['tokens'] / totals['plain']:.1f} tokens/s; {totals['drafted steps']} steps for "
        f"{totals['plain steps']}; {totals['stood']} of {totals['checked']} guesses stood; the draft's "
        f"{totals['passes']} passes took {totals['guessing'] / totals['drafted']:.1%} of the time; "
        f"answers differed in {totals['differ']:d} turns",
        flush=True,
    )


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(PARTS))
@click.option("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", show_default=True)
@click.option("--draft", default=SMOL, show_default=True)
@click.option("--draft-quantize", type=click.Choice(["int8", "int4"]))
@click.option("--devices", default="cpu", show_default=True)
@click.option("--rounds", default=2, show_default=True, help="Of batch.")
@click.option("--cpu-time", is_flag=True, help="For a busy machine: use one thread, and count only its own time.")
def main(parts: list[str], model: str, rounds: int, cpu_time: bool, **settings: Any) -> None:
    if cpu_time:
        torch.set_num_threads(1)
    service = start_service(model, dtype="auto", kv_memory="2GiB", **settings)
    print(machine(), flush=True)
    for part in parts or PARTS:
        compare(service, part, rounds, time.thread_time if cpu_time else time.perf_counter)


if __name__ == "__main__":
    main()
