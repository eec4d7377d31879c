"""Tiny random encoders, and a gateway with one worker inside the test's own process."""

import asyncio
import random
import string

import httpx
import torch
import transformers

from gateway.config import ServerSettings
from gateway.fleet.client import WorkerClient
from gateway.fleet.worker import Worker
from gateway.requests.services import Services
from gateway.server.app import App
from tests.support.models import TINY
from workers.common.settings import ModelSettings
from workers.common.transport import http_server, listen
from workers.server.app import WorkerApp

TEXTS = ["a cat", "The quick brown fox, they say, jumps.", "x", "Over [SEP] the </s> lazy dog", "two cats"]
PEOPLE = ["Angela Merkel", "Nelson Mandela", "Barack Obama", "Margaret Thatcher", "Vladimir Putin", "Tony Blair"]
PLACES = ["Paris", "New York", "Buenos Aires", "Tokyo", "South Africa", "Cairo"]


def news(words):
    """A text of at least so many words, in which people fly to places."""
    choose, text = random.Random(0).choice, ""
    fillers = ["The talks went on for most of the day.", "Nobody would say what had been agreed.", "It rained."]
    while len(text.split()) < words:
        text += f"On the next morning {choose(PEOPLE)} flew to {choose(PLACES)} for a meeting. {choose(fillers)} "
    return text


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
    """One request through the real gateway and worker apps, which take turns with the engine on one event loop."""
    return asyncio.run(_post(service, path, body))


async def _post(service, path, body):
    worker_app = WorkerApp(ModelSettings(model="tiny"), None)
    worker_app.service = service
    listener, server = listen("127.0.0.1", 0), http_server(worker_app)
    client = WorkerClient(f"http://127.0.0.1:{listener.getsockname()[1]}", None)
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
        group.create_task(server.serve([listener]))
        await fleet.changed()
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost") as http:
            response = await http.post(path, json=body)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        client.close()
        server.should_exit = True
    return response
