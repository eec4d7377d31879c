"""How models write reasoning and tool calls. The grammar and the parser both follow these declarations.

To add a form, declare it and list it in `THOUGHTS` or `CALLS`. Special tokens are written as they are spelt.
"""

from dataclasses import dataclass

Spellings = tuple[str, ...]  # the model may write any one of them

ID = "%ID%"  # in a spelling, nine letters or digits
NAME_CHARACTERS = "A-Za-z0-9_.:/-"


@dataclass(frozen=True)
class ThoughtForm:
    open: str
    close: str
    gap: str = ""  # what the model writes between `close` and its answer


@dataclass(frozen=True)
class CallForm:
    """The calls of a turn are: opener, to_name, NAME, to_arguments, a JSON object, after, [to_next, NAME, ...], end."""

    name: str
    openers: Spellings  # at the start of the answer
    late_openers: Spellings  # after some text
    to_arguments: Spellings
    to_name: Spellings = ("",)
    after: Spellings = ("",)
    to_next: Spellings = ()  # none if a turn holds only one call
    end: Spellings = ("",)
    stops: Spellings = ()  # tokens that end a turn with calls, which generation configs sometimes leave out
    # For a model that writes its turn as several messages:
    text_openers: Spellings = ()  # what comes before the answer's text
    aside_openers: Spellings = ()  # what comes before text that another message follows
    aside_close: str = ""
    # What its template asks of a history:
    short_ids: bool = False
    text_is_thought: bool = False  # beside a call it takes text or reasoning, not both


HERMES = CallForm(
    "hermes",
    openers=("<tool_call>",),
    late_openers=("<tool_call>",),
    to_name=('\n{"name": "',),
    to_arguments=('", "arguments": ',),
    after=("}\n</tool_call>",),
    to_next=('\n<tool_call>\n{"name": "',),
)

LLAMA_3 = CallForm(
    "llama3",
    openers=('{"name": "', '{"type": "function", "name": "', '<|python_tag|>{"name": "'),
    late_openers=('<|python_tag|>{"name": "',),
    to_arguments=('", "parameters": ',),
    after=("}",),
    stops=("<|eom_id|>",),
)

MISTRAL_LIST = CallForm(
    "mistral-list",
    openers=("[TOOL_CALLS]",),
    late_openers=("[TOOL_CALLS]",),
    to_name=('[{"name": "', ' [{"name": "'),
    to_arguments=('", "arguments": ',),
    after=("}", f', "id": "{ID}"}}'),
    to_next=(', {"name": "',),
    end=("]",),
    short_ids=True,
)

MISTRAL = CallForm(
    "mistral",
    openers=("[TOOL_CALLS]",),
    late_openers=("[TOOL_CALLS]",),
    to_arguments=("[ARGS]", f"[CALL_ID]{ID}[ARGS]"),
    to_next=("[TOOL_CALLS]",),
    short_ids=True,
)

_NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY = CallForm(
    "harmony",
    openers=("<|channel|>commentary to=functions.", "<|channel|>analysis to=functions.", " to=functions."),
    late_openers=(),
    to_arguments=tuple(
        f"{channel}{kind}<|message|>"
        for channel in ("", "<|channel|>commentary")
        for kind in ("", " json", " <|constrain|>json", "<|constrain|>json")
    ),
    stops=("<|call|>",),
    text_openers=("<|channel|>final<|message|>", "<|channel|>final <|constrain|>json<|message|>"),
    aside_openers=("<|channel|>commentary<|message|>",),
    aside_close=_NEXT_MESSAGE,
    text_is_thought=True,
)

CALLS = [HERMES, LLAMA_3, MISTRAL_LIST, MISTRAL, HARMONY]

THOUGHTS = [
    ThoughtForm("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    ThoughtForm("<think>", "</think>", "\n\n"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<seed:think>", "</seed:think>"),
    ThoughtForm("<|channel>thought\n", "<channel|>"),
]
