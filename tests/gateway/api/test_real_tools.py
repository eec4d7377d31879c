"""OpenAI's SDK calls tools on SmolLM2, whose template has none: through the built-in prompt and the grammar."""

import json
from typing import Literal

import openai
from pydantic import BaseModel

from tests.support.schemas import conforming
from tests.support.tokenizers import SMOL

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {
    "type": "function",
    "function": {"name": "get_weather", "description": "Get the current weather in a city", "parameters": CITY},
}
PING = {"type": "function", "function": {"name": "ping"}}


class Forecast(BaseModel):
    day: Literal["today", "tomorrow"]
    hourly: bool


class Mood(BaseModel):
    mood: Literal["happy", "sad"]


def asking(question, **options):
    messages = [{"role": "user", "content": question}]
    return {"model": SMOL, "messages": messages, "temperature": 0, "max_tokens": 40, **options}


def test_a_tool_loop_under_auto(smol):
    body = asking("What's the weather in Paris?", tools=[WEATHER])
    reply = smol.client.chat.completions.with_raw_response.create(**body)
    conforming("CreateChatCompletionResponse", reply.http_response.json())
    (choice,) = reply.parse().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "get_weather")
    assert json.loads(call.function.arguments) == {"city": "Paris"}

    body["messages"] += [choice.message, {"role": "tool", "tool_call_id": call.id, "content": "21 degrees"}]
    for mode in ("auto", "none"):
        (choice,) = smol.client.chat.completions.create(**body, tool_choice=mode).choices
        assert choice.finish_reason == "stop" and "21" in choice.message.content


def test_auto_may_answer_and_none_must(smol):
    for body in (asking("Hello!"), asking("What's the weather in Paris?", tool_choice="none")):
        message = smol.client.chat.completions.create(**body | {"max_tokens": 6}, tools=[WEATHER]).choices[0].message
        assert message.content and "<tool" not in message.content and not message.tool_calls


def test_a_required_call_streams_into_a_pydantic_type(smol):
    tools = [openai.pydantic_function_tool(Forecast)]
    body = asking("Hello!", tools=tools, tool_choice="required", parallel_tool_calls=False)
    with smol.client.chat.completions.stream(**body) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (call,) = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 1 and Forecast.model_validate_json("".join(pieces)) == call.function.parsed_arguments


def test_a_forced_call_of_a_function_with_no_parameters(smol):
    ping = {"type": "function", "function": {"name": "ping"}}
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [ping]}}
    for options in ({"tool_choice": ping}, {"tool_choice": allowed, "parallel_tool_calls": False}):
        body = asking("What's the weather in Paris?", tools=[WEATHER, PING], **options)
        (call,) = smol.client.chat.completions.create(**body).choices[0].message.tool_calls
        assert (call.function.name, call.function.arguments) == ("ping", "{}")


def test_parse_gives_a_format_or_a_call(smol):
    message = smol.client.chat.completions.parse(**asking("I won!", response_format=Mood)).choices[0].message
    assert isinstance(message.parsed, Mood)
    tools = [openai.pydantic_function_tool(Forecast, name="get_forecast")]
    body = asking("What's the forecast for tomorrow?", response_format=Mood, tools=tools)
    message = smol.client.chat.completions.parse(**body).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Forecast) and message.parsed is None
