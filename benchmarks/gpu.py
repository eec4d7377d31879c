"""Baton on one GPU, with random weights in the shape of Llama 3 8B. It needs no network, and 16 GB of disk.

A decode step has to read the weights and its sequences' KV once, so the device's read bandwidth bounds its speed.
"""

import dataclasses
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import click
import httpx
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from benchmarks.servers import BATON, measure, running, warm
from gateway.bench.workloads import WORDS, WORKLOADS

SHAPES = {  # vocabulary, width, MLP width, layers, heads, KV heads
    "8b": (128256, 4096, 14336, 32, 32, 8),
    "small": (8192, 512, 1536, 8, 8, 2),
}


def prepare(folder: str, shape: str, device: str) -> tuple[float, int]:
    """Writes the model. Returns the bytes a second that the device reads, and the weights' bytes that a step reads."""
    vocabulary, width, mlp, layers, heads, kv_heads = SHAPES[shape]
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    config = LlamaConfig(num_attention_heads=heads, num_key_value_heads=kv_heads, max_position_embeddings=8192, **sizes)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    read = sum(each.nbytes for each in model.parameters()) - model.get_input_embeddings().weight.nbytes
    del model

    words = ["<unk>", "<s>", "</s>", "a", *WORDS]
    words += [f"w{index}" for index in range(vocabulary - len(words))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", unk_token="<unk>").save_pretrained(folder)

    block, times = torch.ones(2**27 if device == "cpu" else 2**30, device=device), []
    for _ in range(10):
        began = time.perf_counter()
        block.sum().item()
        times.append(time.perf_counter() - began)
    return block.nbytes / min(times), read


@click.command(help=__doc__)
@click.option("--device", default="cuda:0", show_default=True)
@click.option("--shape", type=click.Choice(list(SHAPES)), default="8b", show_default=True)
def main(device: str, shape: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # whose end frees the device
            bandwidth, weights = pool.submit(prepare, folder, shape, device).result()
        print(f"{device} reads {bandwidth / 1e9:.0f} GB/s, and a step reads {weights / 1e9:.2f} GB of weights")
        with running([*BATON, "serve", folder, "--devices", device, "--no-speculate"]) as server:  # a token a step
            (status,) = httpx.get(f"{server.url}/status", trust_env=False).json()["workers"]
            print(f"{status['execution']}: {status['execution_reason']}", *status["warnings"], sep="\n")
            warm(server.target())
            loads = {name: WORKLOADS[name] for name in ("single", "batch", "agent")}
            loads["batch of 64"] = dataclasses.replace(loads["batch"], clients=64, requests=128)
            for name, load in loads.items():
                result = measure(server.target(), load)
                own = result["prompt_tokens"] / result["requests"] - load.shared_words + load.max_tokens / 2
                kv = (load.shared_words + load.clients * own) * status["kv_bytes"] / status["kv_tokens"]
                step_ms = result["between_tokens_ms"]["p50"]
                print(
                    f"{name}: {result['tokens_per_s']} tokens/s, {step_ms} ms between tokens, "
                    f"{1000 * (weights + kv) / bandwidth / step_ms:.0%} of the bandwidth bound"
                )


if __name__ == "__main__":
    main()
