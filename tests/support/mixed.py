"""One seeded request of each kind that failover must carry, and replies in a form that can be compared."""

from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "minLength": 8, "maxLength": 16},
        "days": {"type": "array", "items": {"enum": ["Mon", "星期二", "🙂"]}, "minItems": 3, "maxItems": 5},
    },
    "required": ["city", "days"],
    "additionalProperties": False,
}
TOOL = {"type": "function", "function": {"name": "forecast", "parameters": SCHEMA, "strict": True}}
LONG = {"max_tokens": 60, "ignore_eos": True}
KINDS = {
    "greedy": LONG | {"temperature": 0},
    "sampling": LONG | {"temperature": 0.9, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "logit_bias": {"300": 2}},
    "penalties": LONG | {"frequency_penalty": 0.8, "presence_penalty": 0.5, "repetition_penalty": 1.3},
    "choices": LONG | {"n": 3},
    "logprobs": LONG | {"logprobs": True, "top_logprobs": 3},
    "minimum": {"max_tokens": 60, "min_tokens": 30, "logit_bias": {"2": 100}},  # 2 is the EOS
    # The tiny models then write only 1s and 2s, so that a part of the stop string is held back most of the time.
    "stop": {
        "max_tokens": 400,
        "min_tokens": 21,
        "logit_bias": {"313": 99, "314": 99},
        "temperature": 2,
        "stop": "11221",
    },
    "characters": {"max_tokens": 200, "structured_outputs": {"regex": "[一-龥😀-🙏]{16}"}},
    "schema": {
        "max_tokens": 300,
        "response_format": {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}},
    },
    "tools": {"max_tokens": 300, "tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False},
}


def body(kind, seed):
    messages = [{"role": "user", "content": f"Plan trip number {seed} to Beijing, and say what the weather will be."}]
    return {"messages": messages, "seed": seed, "temperature": 1, **KINDS[kind]}


def from_chunks(chunks):
    """The reply that the official SDK makes of a stream."""
    state = ChatCompletionStreamState()
    for chunk in chunks:
        assert "error" not in chunk, chunk
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk))
    return state.current_completion_snapshot.model_dump()


def essence(reply):
    """The text, calls and counts, and apart from them the logprobs, which on a GPU vary in their last digits."""
    choices, logprobs = [], []
    for choice in reply["choices"]:
        message, scored = choice["message"], (choice["logprobs"] or {}).get("content") or []
        calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls") or []]
        choices.append((message["content"] or "", calls, [each["bytes"] for each in scored], choice["finish_reason"]))
        logprobs += [entry["logprob"] for each in scored for entry in (each, *each["top_logprobs"])]
    return (choices, reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]), logprobs
