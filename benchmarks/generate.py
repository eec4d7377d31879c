"""The baseline: transformers' `generate()` on one static batch of a workload's prompts. Prints JSON."""

import json
import time
from typing import Any

import click
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from gateway.bench.workloads import SAMPLING, WORKLOADS


@click.command()
@click.argument("name")
@click.argument("dtype")
@click.argument("workload", type=click.Choice(list(WORKLOADS)))
def main(name: str, dtype: str, workload: str) -> None:
    shape = WORKLOADS[workload]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=getattr(torch, dtype)).eval()
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = shape.chats(0)[: shape.clients]
    batch = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")

    def generate(inputs: Any, count: int) -> None:
        model.generate(**inputs, do_sample=True, top_k=0, min_new_tokens=count, max_new_tokens=count, **SAMPLING)

    generate({key: value[:, -8:] for key, value in batch.items()}, 4)
    began = time.perf_counter()
    generate(batch, shape.max_tokens)
    seconds = time.perf_counter() - began
    print(json.dumps({"tokens_per_s": round(len(chats) * shape.max_tokens / seconds, 1), "seconds": round(seconds, 3)}))


if __name__ == "__main__":
    main()
