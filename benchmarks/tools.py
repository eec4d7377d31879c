"""How often a served model picks the right tool, or none, under `tool_choice: auto`. Answers are greedy.

python -m benchmarks.tools [URL]
"""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {key: {"type": kind} for key, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


TOOLS = [
    _tool("get_weather", "Get the current weather in a city", city="string"),
    _tool("order_status", "Look up the status of an order", order_id="integer"),
    _tool("find_restaurant", "Find a restaurant that serves a cuisine", cuisine="string"),
]
# A question, the tool that it needs, a word of the arguments, the tool's result, and a word of the final answer.
NEEDS_TOOL = [
    ("How warm is it in Madrid today?", "get_weather", "madrid", "31 degrees and sunny", "31"),
    ("What's the weather like in Cairo?", "get_weather", "cairo", "38 degrees and dry", "38"),
    ("Check the weather for Toronto.", "get_weather", "toronto", "4 degrees and snowing", "snow"),
    ("Where is my order 5521?", "order_status", "5521", "shipped on Monday", "monday"),
    ("What is the status of order 90?", "order_status", "90", "cancelled", "cancel"),
    ("Has order 314 been sent yet?", "order_status", "314", "sent on Friday", "friday"),
    ("Find me a Thai restaurant.", "find_restaurant", "thai", "Golden Lotus", "lotus"),
    ("Where can I eat Italian food tonight?", "find_restaurant", "italian", "Casa Bruno", "bruno"),
]
NEEDS_NONE = [
    "Good morning!",
    "Who wrote Hamlet?",
    "Tell me a joke.",
    "Explain photosynthesis in one sentence.",
    "How many legs does a spider have?",
    "Translate 'thank you' into French.",
    "Write a haiku about the sea.",
    "What is Python?",
]


def main(url: str = "http://127.0.0.1:8000") -> None:
    with httpx.Client(base_url=url, timeout=600, trust_env=False) as client, ThreadPoolExecutor(8) as pool:

        def ask(*messages: dict[str, Any]) -> dict[str, Any]:
            body = {"messages": messages, "tools": TOOLS, "temperature": 0, "max_tokens": 48}
            reply = client.post("/v1/chat/completions", json=body).raise_for_status()
            return dict(reply.json()["choices"][0]["message"])

        def loop(question: str, name: str, argument: str, result: str, word: str) -> tuple[bool, bool, bool]:
            turn = ask(user := {"role": "user", "content": question})
            if not (calls := turn.get("tool_calls")):
                return False, False, False
            right = calls[0]["function"]["name"] == name and argument in calls[0]["function"]["arguments"].lower()
            last = ask(user, turn, *({"role": "tool", "tool_call_id": each["id"], "content": result} for each in calls))
            return True, right, right and "tool_calls" not in last and word in last["content"].lower()

        called, right, answered = map(sum, zip(*pool.map(lambda case: loop(*case), NEEDS_TOOL), strict=True))
        plain = sum(pool.map(lambda text: "tool_calls" not in ask({"role": "user", "content": text}), NEEDS_NONE))
    scores = {"called": called, "right tool and argument": right, "answered from the result": answered}
    scores = {name: f"{count}/{len(NEEDS_TOOL)}" for name, count in scores.items()}
    print(json.dumps(scores | {"no call where none is needed": f"{plain}/{len(NEEDS_NONE)}"}, indent=2))


if __name__ == "__main__":
    main(*sys.argv[1:])
