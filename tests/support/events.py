"""Streams whose events are named, as those of Responses and Messages are, and an answer of every kind of block."""

import json

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "%s"}}\n</tool_call>'
THINK_SAY_CALL = f"«<think>\nTwo cities.\n</think>\n\nI'll look.\n{_CALL % '北京'}\n{_CALL % 'Oslo'}»"  # for Qwen3


def named_events(server, path, **body):
    response = server.http.post(path, json=body | {"stream": True})
    assert response.status_code == 200, response.text
    assert response.headers["content-type"].startswith("text/event-stream")
    lines = [line for line in response.text.splitlines() if line and not line.startswith(":")]  # at every Unicode break
    events = [json.loads(line.removeprefix("data: ")) for line in lines[1::2]]
    assert lines[::2] == [f"event: {event['type']}" for event in events]
    return events


def chat_length(server, last, **fields):
    """The prompt's length when a chat goes on from THINK_SAY_CALL's answer, as OpenAI's chat form tells it."""
    calls = [{"function": {"name": "weather", "arguments": json.dumps({"city": city})}} for city in ("北京", "Oslo")]
    messages = [
        {"role": "user", "content": THINK_SAY_CALL},
        {"role": "assistant", "reasoning": "Two cities.", "content": "I'll look.", "tool_calls": calls},
        *({"role": "tool", "tool_call_id": "a", "content": text} for text in last),
    ]
    tools = [{"type": "function", "function": {"name": "weather", "description": "Now", "parameters": CITY}}]
    return server.post("/tokenize", messages=messages, tools=tools, **fields)["count"]


def steps(events):
    """The events' types, with a run of the same one as one."""
    types = [event["type"].removeprefix("response.") for event in events]
    return [kind for kind, before in zip(types, [None, *types], strict=False) if kind != before]
