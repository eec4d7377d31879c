"""Loads and lets go of a running worker's LoRA adapters, for a reload."""

import asyncio
from functools import partial

from workers.checkpoint.lora import read_lora
from workers.engine.loop import Engine
from workers.engine.service import Service
from workers.protocol.messages import AdapterInfo, AdaptersRequest


async def change_adapters(service: Service, request: AdaptersRequest) -> dict[str, AdapterInfo]:
    """Raises StartupError, with none of them loaded. Steps go on while the files are fetched and read."""
    from workers.checkpoint.hub import fetch_loras  # late, since a worker answers health checks before its imports

    adapters, engine = service.adapters, service.engine
    for digest in request.release:
        adapters.held.pop(digest, None)
    before, loaded = set(adapters.held), {}
    try:
        for name, folder in (await asyncio.to_thread(fetch_loras, request.load)).items():
            add = partial(adapters.add, await asyncio.to_thread(read_lora, name, folder))
            loaded[name] = await asyncio.wrap_future(engine.between_steps(add)) if isinstance(engine, Engine) else add()
    except BaseException:
        for digest in adapters.held.keys() - before:
            del adapters.held[digest]
        raise
    return loaded
