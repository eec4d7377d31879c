"""A real worker around a model that recites the alphabet. It needs no torch and no tokenizer, so it starts at once.

Its models write in lower case, in upper case and backwards. So an answer shows any token that was lost, repeated or
written by another model. One more is an encoder with slow steps. Prompts must be token ids.
"""

import ctypes
import json
import multiprocessing
import os
import string
import sys
import threading
import time

from workers.common.errors import StartupError
from workers.common.settings import ModelSettings, SamplingDefaults
from workers.common.transport import http_server, listen, run_loop
from workers.devices.host import memory
from workers.engine.encoder import Batcher, EncoderEngine
from workers.engine.kv_cache import KVCache
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.service import Service
from workers.engine.step import Result, Runner
from workers.protocol.deployment import Deployment, Share
from workers.protocol.messages import ABANDON_SECONDS, EncoderInfo, Frame, Handshake, TokenizerInfo
from workers.server.app import WorkerApp
from workers.server.main import drop_dead_peers

LETTERS = {"lower": string.ascii_lowercase, "upper": string.ascii_uppercase, "backwards": string.ascii_lowercase[::-1]}
ENDLESS = 50_000  # tokens, which take minutes
NATIVE_HANG = [127]  # a prompt whose step never returns to Python


def recital(count, model="lower"):
    return (LETTERS[model] * (count // 26 + 1))[:count]


def hang_natively():
    """A deadlock in C, which no signal interrupts."""
    mutex = ctypes.create_string_buffer(64)
    ctypes.CDLL(None).pthread_mutex_init(mutex, None)
    while True:
        ctypes.CDLL(None).pthread_mutex_lock(mutex)


class Reciter(Runner):
    def __init__(self, letters, step):
        super().__init__()
        self.letters, self.step = letters, step

    def launch(self, step, work):
        time.sleep(self.step)
        if any(slot.request.prompt == NATIVE_HANG for slot, _ in work):
            hang_natively()
        results = [self.result(slot) if entry.sampled else Result() for slot, entry in work]
        return lambda: results

    def result(self, slot):
        return Result([ord(self.letters[(len(slot.tokens) - len(slot.request.prompt)) % 26])])


class SlowEncoder:
    def run(self, batch):
        time.sleep(2)
        return [b"done"] * len(batch)


def service(model, context=ENDLESS + 9, size=0):
    extra = {}
    if model == "encoder":
        engine = EncoderEngine(Batcher(8, 1024, 64), SlowEncoder())
        info = EncoderInfo(frame=Frame(ids=[Frame.FIRST]), prompt="", width=1, labels=[], activation="none")
        extra = {"task": "embed", "encoder": info}
    else:
        engine = Engine(Scheduler(KVCache(1 << 14), 256, 1 << 16), Reciter(LETTERS[model], 0.01))
    share = Share(device="cpu", modules="all", weight_bytes=size)
    handshake = Handshake(
        fingerprint=model,
        vocab_size=128,
        max_context=context,
        stop_ids=[0],
        sampling=SamplingDefaults(),
        deployment=Deployment(device_map={"": "cpu"}, dtype="float32", weight_bytes=size, placement=[share]),
        **extra,
    )
    plain = {"backend": None, "options": {}, "prefix_ids": [], "suffix_ids": [], "turn_end": None, "special_ids": [0]}
    tokenizer = TokenizerInfo(pieces=list(map(chr, range(128))), strips_space=False, **plain)
    return Service(engine, handshake, None, tokenizer.model_dump_json())


def start(launch, ranks):
    """Stands in for `workers.model.startup.start` under `baton serve`. The folder's name says which model it is.

    Files in the folder decide the rest. It reads for as long as there is one named `slow`, and spins while there is
    `spins`. With `hangs` it deadlocks, with `broken` it fails, and with `forks` it has two, like a data loader.
    It says that it holds 1 GiB or, with `greedy`, all that it may, as on a GPU.
    """
    while (launch.folder / "slow").exists():
        for _ in range(20):
            (launch.folder / "model.safetensors").read_bytes()
        time.sleep(0.02)
    while (launch.folder / "spins").exists():
        time.sleep(0.001)
    if (launch.folder / "hangs").exists():
        hang_natively()
    if (launch.folder / "forks").exists():
        for _ in range(2):
            multiprocessing.get_context("fork").Process(target=time.sleep, args=[600]).start()
    if (launch.folder / "broken").exists():
        raise StartupError(f"The weights in {launch.folder.name} are broken.")
    size = launch.memory.get("cpu", memory()[1]) if (launch.folder / "greedy").exists() else 2**30
    return service(launch.folder.name, launch.settings.max_context or ENDLESS + 9, size)


def main(model="lower", host="127.0.0.1", port=0, grace=300, abandon=ABANDON_SECONDS):
    app = WorkerApp(ModelSettings(model="abc"), os.environ.get("BATON_WORKER_SECRET"))
    app.service = service(model)
    app.drain.on_signals(grace)
    listener = listen(host, port)
    drop_dead_peers(listener, abandon)
    threading.Thread(target=run_loop, args=[http_server(app).serve([listener])], daemon=True).start()
    print(f"http://{host}:{listener.getsockname()[1]}", flush=True)
    app.service.engine.run()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
