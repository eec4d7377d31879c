"""Retrieval and tools through the OpenAI SDK: the model searches a handbook, and answers from what it finds.

Start `baton serve --config examples/baton.toml`. Once it is ready, in another terminal:

    pip install openai
    python examples/ask_the_handbook.py "When is the bakery open on Sundays?"
"""

import os
import sys

import openai
from pydantic import BaseModel

HANDBOOK = [
    "The bakery opens at 7 and closes at 18 on weekdays. On Sundays it is open from 9 to 13.",
    "Cakes must be ordered three days ahead, with a deposit of 20 euros.",
    "We deliver within five kilometres. Delivery is free for orders over 40 euros.",
    "The rye bread and the oat biscuits contain no eggs or milk, so they suit vegans.",
    "Bread that is left at closing time goes to the food bank.",
]

client = openai.OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)


class Search(BaseModel):
    """Search the bakery's handbook."""

    query: str


def embed(texts: list[str]) -> list[list[float]]:
    return [each.embedding for each in client.embeddings.create(model="embed", input=texts).data]


def search(query: str) -> str:
    wanted, *passages = embed([query, *HANDBOOK])
    likeness = [sum(a * b for a, b in zip(wanted, each, strict=True)) for each in passages]  # they are unit vectors
    return HANDBOOK[likeness.index(max(likeness))]


def ask(question: str) -> None:
    messages = [{"role": "user", "content": question}]
    chat = {"model": "chat", "tools": [openai.pydantic_function_tool(Search, name="search")], "temperature": 0}

    reply = client.chat.completions.parse(messages=messages, tool_choice="required", max_tokens=200, **chat)
    messages.append(reply.choices[0].message)
    for call in reply.choices[0].message.tool_calls:
        query = call.function.parsed_arguments.query
        found = search(query)
        print(f"search({query!r}): {found}")
        messages.append({"role": "tool", "tool_call_id": call.id, "content": found})

    for chunk in client.chat.completions.create(
        messages=messages, tool_choice="none", max_tokens=200, stream=True, **chat
    ):
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    try:
        ask(" ".join(sys.argv[1:]) or "When is the bakery open on Sundays?")
    except openai.APIError as error:
        sys.exit(f"{error}\nIs `baton serve --config examples/baton.toml` ready at {client.base_url}?")
