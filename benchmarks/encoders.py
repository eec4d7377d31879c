"""An embedder's speed through a running server, and the gateway's memory and delay under the largest requests.

baton serve sentence-transformers/all-MiniLM-L6-v2
python -m benchmarks.encoders http://127.0.0.1:8000
"""

import argparse
import random
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import orjson
from prometheus_client.parser import text_string_to_metric_families

WORDS = ["the", "river", "city", "people", "measured", "quickly", "under", "a", "government", "of", "small", "boats"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("url")
    parser.add_argument("--texts", type=int, default=1024, help="how many texts each speed run embeds")
    options = parser.parse_args()
    http = httpx.Client(base_url=options.url, timeout=None, trust_env=False)
    chance = random.Random(0)
    texts = [" ".join(chance.choices(WORDS, k=chance.randint(8, 120))) for _ in range(options.texts)]

    def embed(input: str | list[str]) -> None:
        http.post("/v1/embeddings", json={"input": input, "encoding_format": "base64"}).raise_for_status()

    for name, clients, inputs in [("1 client", 1, texts), ("16 clients", 16, texts), ("one request", 1, [texts])]:
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            list(pool.map(embed, inputs))
        print(f"{name}: {len(texts) / (time.perf_counter() - began):.1f} texts/s")

    large = {
        "2,048 texts as floats": {"input": ["a few words"] * 2048},
        "one text of 8 MB": {"input": "!" * 8_000_000, "truncate": True},
        "2,048 texts of 4 kB": {"input": ["word " * 800] * 2048, "truncate_prompt_tokens": 4},
        "295,000 token ids": {"input": [[2000] * 144] * 2048, "truncate_prompt_tokens": 4},
    }
    print(f"idle: gateway {_memory(http):.0f} MB")
    for name, body in large.items():
        memory, delay = 0.0, 0.0
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(http.post, "/v1/embeddings", content=orjson.dumps(body))
            while not memory or not reply.done():
                began = time.perf_counter()
                http.get("/health")
                delay = max(delay, time.perf_counter() - began)
                memory = max(memory, _memory(http))
                time.sleep(0.05)
        reply.result().raise_for_status()
        print(f"{name}: gateway at most {memory:.0f} MB when sampled, /health within {delay * 1000:.0f} ms")


def _memory(http: httpx.Client) -> float:
    """Prometheus' client reports it on Linux only."""
    families = text_string_to_metric_families(http.get("/metrics").text)
    return next(each.samples[0].value for each in families if each.name == "process_resident_memory_bytes") / 1e6


if __name__ == "__main__":
    main()
