"""What the gateway is compared with: `bare` relays one event a token, from an `upstream` that sends one a step."""

import asyncio
from collections.abc import AsyncIterator

import click
import httpx
import orjson
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

CHUNK = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": "scripted"}


def _event(**fields: object) -> bytes:
    return b"data: " + orjson.dumps(CHUNK | fields) + b"\n\n"


def _upstream(step_seconds: float) -> Route:
    token = _event(choices=[{"index": 0, "delta": {"content": " word"}, "finish_reason": None}])

    async def chat(request: Request) -> Response:
        count = (await request.json())["max_tokens"]

        async def events() -> AsyncIterator[bytes]:
            for _ in range(count):
                await asyncio.sleep(step_seconds)
                yield token
            yield _event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
            yield _event(choices=[], usage={"prompt_tokens": 1, "completion_tokens": count, "total_tokens": count + 1})
            yield b"data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return Route("/v1/chat/completions", chat, methods=["POST"])


def _bare(url: str) -> Route:
    limits = httpx.Limits(max_connections=None, max_keepalive_connections=8)
    client = httpx.AsyncClient(base_url=url, timeout=None, limits=limits, trust_env=False)

    async def chat(request: Request) -> Response:
        body = await request.body()

        async def events() -> AsyncIterator[bytes]:
            async with client.stream("POST", "/v1/chat/completions", content=body) as response:
                async for line in response.aiter_lines():
                    if line.startswith("data: {"):
                        yield _event(**orjson.loads(line[6:]))
            yield b"data: [DONE]\n\n"

        return StreamingResponse(events(), media_type="text/event-stream")

    return Route("/v1/chat/completions", chat, methods=["POST"])


@click.command()
@click.argument("role", type=click.Choice(["upstream", "bare"]))
@click.argument("argument")
@click.option("--port", type=int, required=True)
def main(role: str, argument: str, port: int) -> None:
    """ARGUMENT is the upstream's seconds a step, or the bare relay's upstream URL."""
    route = _upstream(float(argument)) if role == "upstream" else _bare(argument)
    app = Starlette(routes=[route, Route("/ready", lambda request: Response())])
    uvicorn.run(app, port=port, log_level="warning", timeout_keep_alive=75)


if __name__ == "__main__":
    main()
