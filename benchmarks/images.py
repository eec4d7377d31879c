"""Time to the first token of a question about a new picture, and of a second question about the same one."""

import base64
import io
import random
import statistics
import time

import click
import httpx
from PIL import Image

from benchmarks.servers import BATON, machine, running

QUESTIONS = ("What is in this picture?", "Which colour does it have most of?")
SIZE = (640, 480)


def new_picture() -> str:
    file = io.BytesIO()
    Image.frombytes("RGB", (8, 6), random.randbytes(8 * 6 * 3)).resize(SIZE).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def first_token_seconds(url: str, picture: str, question: str) -> float:
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    began = time.perf_counter()
    httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600, trust_env=False).raise_for_status()
    return time.perf_counter() - began


@click.command(help=__doc__)
@click.argument("model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
@click.option("--rounds", default=3, show_default=True)
def main(model: str, rounds: int) -> None:
    with running([*BATON, "serve", model]) as server:
        pictures = [new_picture() for _ in range(rounds)]
        times = [[first_token_seconds(server.url, each, question) for question in QUESTIONS] for each in pictures]
    first, second = map(statistics.median, zip(*times, strict=True))
    print(f"{model} on {machine()}: {first:.2f} s, then {second:.2f} s, which is {first / second:.0f} times sooner")


if __name__ == "__main__":
    main()
