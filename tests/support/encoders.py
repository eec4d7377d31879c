"""Tiny random encoders, and a gateway with one worker inside the test's own process."""

import asyncio
import string

import httpx
import torch
import transformers

from gateway.app import App
from gateway.config import ServerSettings
from gateway.fleet.client import WorkerClient
from gateway.fleet.worker import Worker
from gateway.services import Services
from tests.support.models import TINY
from workers.app import WorkerApp
from workers.protocol.settings import ModelSettings

TEXTS = ["a cat", "The quick brown fox, they say, jumps.", "x", "Over [SEP] the </s> lazy dog", "two cats"]


def wordpiece_tokenizer(**options):
    """Each character is a token."""
    characters = string.ascii_letters + string.digits
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *characters, *".,", *(f"##{each}" for each in characters)]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, do_lower_case=False, **options)


def save_encoder(folder, head="", model_type="bert", tokenizer=None, **config):
    """Write a random `AutoModel<head>` and a tokenizer to `folder`, and return the model."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY | {"max_position_embeddings": 64} | config)
    model = getattr(transformers, f"AutoModel{head}").from_config(config).eval()
    model.save_pretrained(folder)
    (tokenizer or wordpiece_tokenizer()).save_pretrained(folder)
    return model


def post(service, path, **body):
    """One request through the real gateway and worker apps, with no sockets between them."""
    return asyncio.run(_post(service, path, body))


async def _post(service, path, body):
    worker_app = WorkerApp(ModelSettings(model="tiny"), None)
    worker_app.service = service
    client = WorkerClient("http://worker", None)
    client._http = httpx.AsyncClient(transport=httpx.ASGITransport(worker_app), base_url="http://worker")
    services = Services(ServerSettings(worker_timeout=60))
    fleet, monitor = services.fleet, services.monitor
    fleet.workers.append(Worker("worker-0"))
    app = App(services)

    async def step():
        while True:
            service.engine.step()
            await asyncio.sleep(0.001)

    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(step()), group.create_task(monitor.watch(fleet.workers[0], client))]
        await fleet.changed()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            response = await http.post(path, json=body)
        for task in tasks:
            task.cancel()
    return response
