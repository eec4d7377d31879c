"""Custom tools, whose input is free text. To the model, each is a function with that text as its one argument."""

import json
import re

PARAMETERS = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}

_OPENING = re.compile(r'[^:]*:\s*"')
_WHOLE_CHARACTERS = re.compile(r'(?:[^"\\]+|\\[^u]|\\u....)*')


def as_arguments(text: str) -> str:
    return json.dumps({"input": text}, ensure_ascii=False)


class InputDecoder:
    """The reader of a custom tool's input from its call's arguments, wherever they are cut."""

    def __init__(self) -> None:
        self._held = ""
        self._inside = False

    def push(self, arguments: str) -> str:
        self._held += arguments
        if not self._inside and (opening := _OPENING.match(self._held)):
            self._held, self._inside = self._held[opening.end() :], True
        if not self._inside or not (whole := _WHOLE_CHARACTERS.match(self._held)):
            return ""
        self._held = self._held[whole.end() :]
        return str(json.loads(f'"{whole[0]}"', strict=False))
