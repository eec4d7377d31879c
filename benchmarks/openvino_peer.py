"""OpenVINO GenAI's continuous batching, with no HTTP. Arguments: a model's name, its folder, and fp16, int8 or int4.

Its exporter pins an older transformers, so this runs in an environment of its own, and imports nothing of Baton's.
Each line of input is a workload as JSON, and each line of output a result.
"""

import json
import subprocess
import sys
import time
from collections import deque
from itertools import count
from pathlib import Path

import openvino_genai as genai

SEEDS = count()


def start(name: str, source: str, weights: str) -> genai.ContinuousBatchingPipeline:
    folder = Path(sys.prefix) / "models" / f"{name.replace('/', '--')}-{weights}"  # kept, since exporting is slow
    if not (folder / "openvino_tokenizer.xml").exists():
        options = ["--model", source, "--task", "text-generation-with-past", "--weight-format", weights]
        options += ["--group-size", "64", "--ratio", "1"] * (weights == "int4")
        exporter = Path(sys.executable).with_name("optimum-cli")
        subprocess.run([exporter, "export", "openvino", *options, folder], check=True, stdout=sys.stderr)
    config = genai.SchedulerConfig()
    config.cache_size = 3  # GB
    config.enable_prefix_caching = True
    config.max_num_batched_tokens = 256
    return genai.ContinuousBatchingPipeline(str(folder), config, "CPU")


def measure(pipeline: genai.ContinuousBatchingPipeline, chats: list, clients: int, max_tokens: int) -> dict:
    tokenizer = pipeline.get_tokenizer()
    texts = (tokenizer.apply_chat_template(chat, add_generation_prompt=True) for chat in chats)
    prompts = deque(tokenizer.encode(text, add_special_tokens=False).input_ids for text in texts)
    # With a top-k it sorts 40 tokens, where Baton samples from the whole vocabulary.
    settings = {"do_sample": True, "temperature": 0.8, "top_p": 0.95, "top_k": 40}
    sampling = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True, **settings)
    answers, began = [], time.perf_counter()
    while prompts or pipeline.has_non_finished_requests():
        busy = sum(each.get_status() == genai.GenerationStatus.RUNNING for each in answers)
        for _ in range(min(clients - busy, len(prompts))):
            answers.append(pipeline.add_request(next(SEEDS), prompts.popleft(), sampling))
        pipeline.step()
    seconds = time.perf_counter() - began
    tokens = sum(len(output.generated_ids) for each in answers for output in each.read_all())
    return {"tokens": tokens, "seconds": round(seconds, 3), "tokens_per_s": round(tokens / seconds, 1)}


if __name__ == "__main__":
    peer = start(*sys.argv[1:])
    for line in sys.stdin:
        print(json.dumps(measure(peer, **json.loads(line))), flush=True)
