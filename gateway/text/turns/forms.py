"""How models write reasoning and tool calls. The grammar and the parser both follow these declarations.

To add a form, declare it and list it in `THOUGHTS` or `CALLS`. Special tokens are written as they are spelt.
"""

from dataclasses import dataclass

Spellings = tuple[str, ...]  # the model may write any one of them

ID = "%ID%"  # in a spelling, nine letters or digits
NAME_CHARACTERS = "A-Za-z0-9_.:/-"


@dataclass(frozen=True)
class ThoughtForm:
    """How a model marks its reasoning."""

    open: str
    close: str
    gap: str = ""  # what the model writes between `close` and its answer
    lead: str = ""  # and before `close`; if a budget ends its thought without this, SmolLM3 begins the user's turn


@dataclass(frozen=True)
class Tags:
    """Arguments that are each: before_key, KEY, before_value, a bare string or else JSON, after_value, gap."""

    before_key: str
    before_value: str
    after_value: str
    gap: str = ""


@dataclass(frozen=True)
class Braces:
    """Arguments like JSON with no spaces, whose keys are bare and whose strings stand unescaped between quotes."""

    quote: str


@dataclass(frozen=True)
class CallForm:
    """How a model writes its calls.

    The calls of a turn are: opener, to_name, NAME, to_arguments, ARGUMENTS, after, [to_next, NAME, ...], end.
    """

    name: str
    openers: Spellings  # at the start of the answer
    late_openers: Spellings  # after some text
    to_arguments: Spellings
    to_name: Spellings = ("",)
    notation: Tags | Braces | None = None  # of the arguments, unless they are a JSON object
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

QWEN_XML = CallForm(
    "qwen-xml",
    openers=("<tool_call>",),
    late_openers=("<tool_call>",),
    to_name=("\n<function=",),
    to_arguments=(">\n",),
    notation=Tags("<parameter=", ">\n", "\n</parameter>", "\n"),
    after=("</function>\n</tool_call>",),
    to_next=("\n<tool_call>\n<function=",),
)

GLM_4_5, GLM_4_7 = (
    CallForm(
        name,
        openers=("<tool_call>",),
        late_openers=("<tool_call>",),
        to_arguments=(gap,),
        notation=Tags("<arg_key>", f"</arg_key>{gap}<arg_value>", "</arg_value>", gap),
        after=("</tool_call>",),
        to_next=(f"{gap}<tool_call>",),
        stops=("<|observation|>",),
    )
    for name, gap in (("glm4.5", "\n"), ("glm4.7", ""))
)

GEMMA_4 = CallForm(
    "gemma4",
    openers=("<|tool_call>",),
    late_openers=("<|tool_call>",),
    to_name=("call:",),
    to_arguments=("",),
    notation=Braces('<|"|>'),
    after=("<tool_call|>",),
    to_next=("<|tool_call>call:",),
    stops=("<|tool_response>",),
)

CALLS = [HERMES, LLAMA_3, MISTRAL_LIST, MISTRAL, HARMONY, QWEN_XML, GLM_4_5, GLM_4_7, GEMMA_4]

THOUGHTS = [
    ThoughtForm("<|channel|>analysis<|message|>", _NEXT_MESSAGE),
    ThoughtForm("<think>", "</think>", gap="\n\n", lead="\n"),
    ThoughtForm("[THINK]", "[/THINK]"),
    ThoughtForm("<seed:think>", "</seed:think>"),
    ThoughtForm("<|channel>thought\n", "<channel|>", lead="\n"),
]
