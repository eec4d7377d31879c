"""The log's form, the same in the gateway and the workers.

An error's message may quote a prompt or a schema, so a logged traceback leaves it out. Code that catches errors only
from work on token ids, or from start-up, says so with `log.exception(..., extra=NO_USER_TEXT)`.
"""

import logging
import os
import re
import time
import traceback
from typing import Any

import orjson

from workers.common.errors import StartupError

log = logging.getLogger("baton")

LEVELS = ("debug", "info", "warning", "error")
NO_USER_TEXT = {"no_user_text": True}

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_NEEDS_QUOTES = re.compile(r'[\s"=]')


class TextFormatter(logging.Formatter):
    """A record as a line for people, with its fields as name=value."""

    def format(self, record: logging.LogRecord) -> str:
        text = record.getMessage()
        if fields := getattr(record, "fields", None):
            text += "".join([f" {name}={_word(value)}" for name, value in fields.items() if value is not None])
        if trace := _traceback(record):
            text += "\n" + trace
        # Only the first line of a record starts at the margin, so no text in it can pass for another record.
        text = _escape(text).replace("\n", "\n    ")
        return f"{time.strftime('%H:%M:%S', time.localtime(record.created))} {record.levelname:<7} {text}"


class JsonFormatter(logging.Formatter):
    """A record as one JSON object on one line."""

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(record.created))}.{int(record.msecs):03}Z",
            "level": record.levelname.lower(),
            "pid": record.process,
            "message": _escape(record.getMessage()),
            **getattr(record, "fields", {}),
        }
        if trace := _traceback(record):
            entry["traceback"] = _escape(trace)
        return orjson.dumps(entry).decode()


FORMATS = {"text": TextFormatter(), "json": JsonFormatter()}


def configure_logging() -> None:
    level = _choice("BATON_LOG_LEVEL", "info", LEVELS)
    handler = logging.StreamHandler()
    handler.setFormatter(FORMATS["text"])
    for name in ("baton", "uvicorn", "asyncio", "py.warnings"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [handler], False
    set_log_format(_choice("BATON_LOG_FORMAT", "text", tuple(FORMATS)))
    logging.captureWarnings(True)
    log.setLevel(level.upper())
    if level != "debug":
        # transformers imports torchao wherever it is installed, and that complains of kernels that we never use.
        logging.getLogger("torchao").addFilter(lambda record: "Failed to load" not in record.getMessage())
        logging.getLogger("torch.utils._pytree").addFilter(lambda record: "Enum subclass" not in record.getMessage())


def set_log_format(name: str) -> None:
    """Choose the log's format for this process, and for the workers that it starts from now on."""
    if os.environ.get("BATON_LOG_FORMAT", "text") != name:
        os.environ["BATON_LOG_FORMAT"] = name
    if name == "json":
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    for handler in log.handlers:
        if handler.formatter in FORMATS.values():
            handler.setFormatter(FORMATS[name])


def log_fields(level: int, message: str, fields: dict[str, Any]) -> None:
    """As `log.log`, without its search of the stack for the caller."""
    if log.isEnabledFor(level):
        log.handle(log.makeRecord(log.name, level, "", 0, message, (), None, extra={"fields": fields}))


def _choice(variable: str, default: str, choices: tuple[str, ...]) -> str:
    value = (os.environ.get(variable) or default).strip().lower()
    if value not in choices:
        raise StartupError(f"{variable} is {value!r}. Choose from: {', '.join(choices)}.")
    return value


def _word(value: object) -> object:
    return orjson.dumps(value).decode() if isinstance(value, str) and _NEEDS_QUOTES.search(value) else value


def _escape(text: str) -> str:
    return text if text.isprintable() else _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


def _traceback(record: logging.LogRecord) -> str | None:
    if not record.exc_info or record.exc_info[1] is None:
        return None
    return _describe(record.exc_info[1], public=getattr(record, "no_user_text", False))


def _describe(error: BaseException, public: bool, depth: int = 0) -> str:
    """Where an error and its causes happened, and their types. Their messages are added only if they are `public`."""
    frames = traceback.extract_tb(error.__traceback__)
    text = f"Traceback (most recent call last):\n{''.join(frames.format())}{type(error).__name__}"
    shown = public or isinstance(error, MemoryError | ImportError)
    text += f": {error}" if shown else " (its message is left out, since it may quote a request)"
    cause = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    causes = error.exceptions if isinstance(error, BaseExceptionGroup) else [cause] if cause else []
    return "\nwhich led to:\n".join([*(_describe(each, public, depth + 1) for each in causes if depth < 4), text])
