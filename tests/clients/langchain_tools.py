"""LangChain's tool calls and structured output, over Chat Completions and over Responses."""

import os
from typing import Literal

from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def get_weather(city: Literal["Paris", "Rome"]) -> str:
    """The weather in a city now."""
    return f"It is 23 degrees and sunny in {city}."


class Place(BaseModel):
    city: Literal["Paris", "Rome"]
    is_capital: bool


for responses in (False, True):
    model = ChatOpenAI(model=os.environ["MODEL"], temperature=0, max_tokens=80, use_responses_api=responses)
    question = HumanMessage("What is the weather in Paris?")
    forced = model.bind_tools([get_weather], tool_choice="required", parallel_tool_calls=False)

    reply = forced.invoke([question])
    (call,) = reply.tool_calls
    assert (call["name"], call["args"]) == ("get_weather", {"city": "Paris"}), reply

    first, *rest = forced.stream([question])
    assert [each["args"] for each in sum(rest, first).tool_calls] == [call["args"]]

    answer = model.bind_tools([get_weather], tool_choice="none").invoke([question, reply, get_weather.invoke(call)])
    assert "23" in answer.text, answer
    assert answer.usage_metadata["input_tokens"] > 0

    assert isinstance(model.with_structured_output(Place).invoke("What is the capital of France?"), Place)
    print(answer.text)
