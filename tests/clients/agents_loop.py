"""A tool loop in the OpenAI Agents SDK, which speaks Responses: the model calls, the tool runs, the model answers."""

import asyncio
import os
from typing import Literal

from agents import Agent, ModelSettings, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)
asked = []


@function_tool
def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city now."""
    asked.append(city)
    return f"It is 23 degrees and sunny in {city}."


# So small a model has to be told to call. After the call, the SDK sets the choice back to auto.
settings = ModelSettings(temperature=0, max_tokens=80, tool_choice="required", parallel_tool_calls=False)
model = f"openai/{os.environ['MODEL']}"  # the SDK takes what comes before a first slash for a provider
agent = Agent("Forecaster", model=model, model_settings=settings, tools=[get_weather])
QUESTION = "What is the weather in Paris?"


def check(result):
    assert asked == ["Paris"], asked
    assert "23" in result.final_output, result.final_output
    assert result.context_wrapper.usage.requests == 2 and result.context_wrapper.usage.output_tokens > 0
    asked.clear()
    print(result.final_output)


async def main():
    check(await Runner.run(agent, QUESTION))
    check(await Runner.run(agent, QUESTION, auto_previous_response_id=True))
    streamed = Runner.run_streamed(agent, QUESTION)
    steps = [event.name async for event in streamed.stream_events() if event.type == "run_item_stream_event"]
    assert steps == ["tool_called", "tool_output", "message_output_created"], steps
    check(streamed)


asyncio.run(main())
