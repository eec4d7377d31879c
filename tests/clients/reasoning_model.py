"""Checks tools, reasoning and formats with a model that was trained for them, through OpenAI's SDK. Run it by hand:

baton serve HuggingFaceTB/SmolLM3-3B
python -m tests.clients.reasoning_model http://127.0.0.1:8000/v1
"""

import json
import sys

import openai

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "A city's weather now", "parameters": CITY}}
]
CELSIUS = {"type": "object", "properties": {"celsius": {"type": "integer"}}, "required": ["celsius"]}
FORMAT = {"type": "json_schema", "json_schema": {"name": "weather", "schema": CELSIUS}}
BRIEF = {"role": "system", "content": "Be brief."}
# Offered tools and told only to be brief, SmolLM3 leaves its thought empty.
THOUGHTFUL = {"role": "system", "content": "Always begin with your reasoning, in a few sentences in <think> tags."}


def ask(client, messages, **options):
    model = client.models.list().data[0].id
    options = {"model": model, "temperature": 0, "max_tokens": 300, "stream_options": {"include_usage": True}} | options
    with client.chat.completions.stream(messages=messages, **options) as stream:
        for _ in stream:
            pass
        reply = stream.current_completion_snapshot
    print(
        reply.choices[0].finish_reason, reply.choices[0].message.to_json(indent=None), reply.usage.to_json(indent=None)
    )
    return reply.choices[0].message, reply.usage


def round_trip(client, system=BRIEF, **options):
    """The model's call, and its answer to the result."""
    messages = [system, {"role": "user", "content": "How warm is it in Norway's capital now?"}]
    first, _ = ask(client, messages, tools=TOOLS, **options)
    (call,) = first.tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}
    messages += [first.to_dict(), {"role": "tool", "tool_call_id": call.id, "content": "17C"}]
    second, _ = ask(client, messages, tools=TOOLS, **options)
    assert not second.tool_calls
    return first, second


def tools_with_reasoning(client):
    first, second = round_trip(client, THOUGHTFUL)
    assert first.reasoning and "17" in second.content


def tools_with_a_format(client):
    _, second = round_trip(client, response_format=FORMAT, reasoning_effort="none")
    assert json.loads(second.content) == {"celsius": 17}


def tools_with_a_format_and_reasoning(client):
    _, second = round_trip(client, THOUGHTFUL, response_format=FORMAT)
    assert json.loads(second.content) == {"celsius": 17}


def thinking_budget(client):
    question = {"role": "user", "content": "What is 12 times 12?"}
    message, usage = ask(client, [BRIEF, question], max_tokens=48, extra_body={"thinking_token_budget": 12})
    assert 12 <= usage.completion_tokens_details.reasoning_tokens <= 15 and "144" in message.content


CHECKS = [thinking_budget, tools_with_a_format, tools_with_reasoning, tools_with_a_format_and_reasoning]


def main(url, *names):
    failed = 0
    with openai.OpenAI(base_url=url, api_key="none", timeout=3600, max_retries=0) as client:
        for check in (each for each in CHECKS if each.__name__ in names or not names):
            try:
                check(client)
                print(f"{check.__name__}: passed\n", flush=True)
            except (AssertionError, AttributeError, TypeError, ValueError) as error:
                failed += 1
                print(f"{check.__name__}: FAILED {error!r}\n", flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
