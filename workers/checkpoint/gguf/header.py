"""Reads the start of a GGUF file from any stream. The `gguf` package needs the whole file, and takes seconds."""

import hashlib
import math
import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gguf import GGML_QUANT_SIZES, GGUF_DEFAULT_ALIGNMENT, GGMLQuantizationType, GGUFValueType

from workers.checkpoint.gguf.index import TensorInfo
from workers.checkpoint.gguf.names import MAGIC

VERSIONS = (2, 3)
LONGEST = 1 << 27  # bytes. The largest vocabularies take a tenth of this
NUMBERS = {"UINT8": "B", "INT8": "b", "UINT16": "H", "INT16": "h", "UINT32": "I", "INT32": "i", "UINT64": "Q",
           "INT64": "q", "FLOAT32": "f", "FLOAT64": "d", "BOOL": "?"}  # fmt: skip
KINDS = {each.value: each for each in GGMLQuantizationType}


@dataclass
class Header:
    """Those of all the parts of a model together."""

    values: dict[str, Any] = field(default_factory=dict)
    tensors: dict[str, TensorInfo] = field(default_factory=dict)
    digest: Any = field(default_factory=hashlib.sha256)  # of all that was read


def read(streams: Iterable[Callable[[int], bytes]]) -> Header:
    """Each stream gives up to so many bytes. Raises ValueError for a file that is damaged."""
    header = Header()
    for part, stream in enumerate(streams):
        cursor = _Cursor(stream)
        if cursor.take(len(MAGIC)) != MAGIC:
            raise ValueError("it doesn't start as a GGUF file does")
        version, tensor_count, value_count = cursor.numbers("IQQ")
        if version not in VERSIONS:
            raise ValueError(f"it is of version {version}" if version < 1 << 16 else "it is big-endian")
        values = {cursor.text(): cursor.value(*cursor.numbers("I")) for _ in range(value_count)}
        tensors = dict(_tensor(cursor, part) for _ in range(tensor_count))
        start = cursor.at + -cursor.at % values.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        header.values = values | header.values
        header.tensors |= {name: each._replace(offset=start + each.offset) for name, each in tensors.items()}
        header.digest.update(cursor.data[: cursor.at])
    if (stated := header.values.get("split.tensors.count")) and stated != len(header.tensors):
        raise ValueError(f"it is split, and these parts have {len(header.tensors)} of its {stated} tensors")
    return header


class _Cursor:
    def __init__(self, stream: Callable[[int], bytes]) -> None:
        self._stream, self.data, self.at = stream, bytearray(), 0

    def take(self, size: int) -> bytearray:
        self.at += size
        while self.at > len(self.data):
            if self.at > LONGEST or not (more := self._stream(1 << 20)):
                raise ValueError("its header is cut short or damaged")
            self.data += more
        return self.data[self.at - size : self.at]

    def numbers(self, form: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{form}", self.take(struct.calcsize(f"<{form}")))

    def text(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if (name := GGUFValueType(kind).name) in NUMBERS:
            return self.numbers(NUMBERS[name])[0]
        if name == "STRING":
            return self.text()
        kind, count = self.numbers("IQ")
        if (name := GGUFValueType(kind).name) in NUMBERS:
            return list(self.numbers(f"{min(count, LONGEST)}{NUMBERS[name]}"))
        return [self.text() if name == "STRING" else self.value(kind) for _ in range(count)]


def _tensor(cursor: _Cursor, part: int) -> tuple[str, TensorInfo]:
    name, (dimensions,) = cursor.text(), cursor.numbers("I")
    *shape, number, offset = cursor.numbers(f"{dimensions}QIQ")
    if number not in KINDS:  # a fork's, or a newer one
        return name, TensorInfo(f"number {number}", tuple(shape[::-1]), offset, 0, part)
    weights, size = GGML_QUANT_SIZES[KINDS[number]]
    return name, TensorInfo(KINDS[number].name, tuple(shape[::-1]), offset, math.prod(shape) // weights * size, part)
