"""A real worker around a model that recites the alphabet. It needs no torch and no tokenizer, so it starts at once.

Its models write in lower case, in upper case and backwards. So an answer shows any token that was lost, repeated or
written by another model. One more is an encoder with slow steps. Prompts must be token ids.
"""

import json
import os
import string
import sys
import threading
import time

from workers.app import Service, WorkerApp
from workers.devices.host import memory
from workers.engine.cache import KVCache
from workers.engine.encoder import Batcher, EncoderEngine
from workers.engine.loop import Engine
from workers.engine.scheduler import Scheduler
from workers.engine.sequence import Result
from workers.main import drop_dead_peers
from workers.protocol.deployment import Deployment, Share
from workers.protocol.draining import ABANDON_SECONDS
from workers.protocol.errors import StartupError
from workers.protocol.messages import EncoderInfo, Frame, Handshake, TokenizerInfo
from workers.protocol.settings import ModelSettings, SamplingDefaults
from workers.protocol.transport import http_server, listen, run_loop

LETTERS = {"lower": string.ascii_lowercase, "upper": string.ascii_uppercase, "backwards": string.ascii_lowercase[::-1]}
ENDLESS = 50_000  # tokens, which take minutes


def recital(count, model="lower"):
    return (LETTERS[model] * (count // 26 + 1))[:count]


class Reciter:
    def __init__(self, letters, step):
        self.letters, self.step = letters, step

    def run(self, batch):
        time.sleep(self.step)
        letters = [self.letters[chunk.sequence.generated % 26] for chunk in batch]
        return [
            Result([ord(letter)]) if chunk.samples else Result() for chunk, letter in zip(batch, letters, strict=True)
        ]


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


def start(launch):
    """Stands in for `workers.model.startup.start` under `baton serve`. The folder's name says which model it is.

    It loads for as long as the folder has a file named `slow`, and fails if it has one named `broken`. It says
    that it holds 1 GiB or, with a file named `greedy`, all that it may, as on a GPU.
    """
    while (launch.folder / "slow").exists():
        time.sleep(0.02)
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
