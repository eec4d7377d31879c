"""A real worker around a model that does as it is told, for what a real model can't be made to do.

    python -m tests.support.scripted [STEP_SECONDS] [TOKENIZER]

It answers with whatever its prompt has between « and », and otherwise counts for ever. Some words have effects:
IDS? and SAMPLING? make it spell out those parts of its request, FAIL! fails the request, and CRASH! and HANG! do that
to the worker. It follows no grammar. TOKENIZER is a model's, or a family like "qwen3" from tests/support/families.py.
"""

import os
import re
import sys
import threading
import time
from functools import cache

if __name__ == "__main__":
    sys.modules["torch"] = None  # transformers would import it, which doubles the time to start

from transformers import AutoTokenizer

from tests.support.families import FAMILIES, family_tokenizer
from tests.support.servers import Process
from workers.checkpoint.tokenizer import describe
from workers.common.settings import ModelSettings, SamplingDefaults
from workers.common.transport import http_server, listen, run_loop
from workers.engine.kv_cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.service import Service
from workers.engine.step import Result, Runner
from workers.protocol.deployment import Deployment
from workers.protocol.messages import Handshake
from workers.server.app import WorkerApp

CONTEXT = 4096
COUNTING = " ".join(map(str, range(2000)))


class ScriptedWorker(Process):
    def __init__(self, step_seconds=0.0, tokenizer="", env=None):
        super().__init__("tests.support.scripted", step_seconds, tokenizer, env=env)

    @property
    def url(self):
        return self.wait_for(r"(http://\S+)\n")[1]


class ScriptedRunner(Runner):
    def __init__(self, tokenizer, step_seconds):
        super().__init__()
        self.tokenizer = tokenizer
        self.step_seconds = step_seconds
        self.encode = cache(lambda text: tokenizer.encode(text, add_special_tokens=False))

    def launch(self, step, work):
        time.sleep(self.step_seconds)
        results = [self.result(slot) if entry.sampled else Result() for slot, entry in work]
        return lambda: results

    def result(self, slot):
        if slot.state is None:
            slot.state = self.script(slot.request)
        if (generated := len(slot.tokens) - len(slot.request.prompt)) < len(slot.state):
            token = slot.state[generated]
            return Result([token], [(-0.5, [(token, -0.5)][: slot.request.logprobs])])
        return Result(error="The script ran out.")

    def script(self, request):
        prompt = request.prompt
        text = self.tokenizer.decode(prompt)
        if "CRASH!" in text:
            os._exit(1)
        if "HANG!" in text:
            threading.Event().wait()
        told = re.search("«(.*)»", text, re.DOTALL)
        asked = str(prompt) if "IDS?" in text else request.sampling.model_dump_json() if "SAMPLING?" in text else None
        answer = self.encode(asked or (told[1] if told else COUNTING))
        return answer if "FAIL!" in text else [*answer, self.tokenizer.eos_token_id]


def main(step_seconds="0", tokenizer_name=None):
    is_tiny = not tokenizer_name or tokenizer_name in FAMILIES
    tokenizer = family_tokenizer(tokenizer_name) if is_tiny else AutoTokenizer.from_pretrained(tokenizer_name)
    settings = ModelSettings(model="scripted", step_timeout=float(os.environ.get("BATON_STEP_TIMEOUT", 300)))
    engine = Engine(Scheduler(KVCache(1 << 16), 256, 1 << 16), ScriptedRunner(tokenizer, float(step_seconds)))
    handshake = Handshake(
        fingerprint="scripted",
        vocab_size=len(tokenizer),
        max_context=CONTEXT,
        stop_ids=[tokenizer.eos_token_id],
        sampling=SamplingDefaults(),
        deployment=Deployment(device_map={"": "cpu"}, dtype="float32", weight_bytes=0),
    )
    app = WorkerApp(settings, os.environ.get("BATON_WORKER_SECRET"))
    app.service = Service(engine, handshake, tokenizer, describe(tokenizer, settings).model_dump_json())
    listener = listen("127.0.0.1", 0)
    threading.Thread(target=run_loop, args=[http_server(app).serve([listener])], daemon=True).start()
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    engine.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
