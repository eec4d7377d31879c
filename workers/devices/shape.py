"""A model as placement sees it: a list of parts and their sizes."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Part:
    """A module that is never split: a layer, the embeddings, the output head."""

    name: str
    size: int  # bytes of weights that are its alone
    layer: bool = False
    token_bytes: int = 0  # KV for one token
    tied: tuple[tuple[str, int], ...] = ()  # the name and size of each tensor that it shares with other parts
    learnt: bool = True  # False if it has no parameters, and so nothing that could stay on disk


@dataclass(frozen=True)
class Shape:
    parts: tuple[Part, ...]  # in the order that they run
    working: int = 0  # kept free on each device that computes, for activations and the libraries
    sampling: int = 0  # and on the last part's device, for logits
    tokens: int = 0  # the KV that it takes to call this model well served


def weight_bytes(parts: Iterable[Part]) -> int:
    """On one device, where a tied tensor is held once."""
    parts = list(parts)
    return sum(part.size for part in parts) + sum(dict(each for part in parts for each in part.tied).values())


def within(name: str, module: str) -> bool:
    return not module or name == module or name.startswith(module + ".")


def summarise(names: Iterable[str]) -> str:
    """`model.layers.0`, `model.layers.1` and `lm_head` become `model.layers.0-1, lm_head`."""
    runs: list[list[str]] = []
    for name in names:
        parent, _, index = name.rpartition(".")
        if index.isdigit() and runs and runs[-1][-1] == f"{parent}.{int(index) - 1}":
            runs[-1].append(name)
        else:
            runs.append([name])
    return ", ".join(run[0] + (f"-{run[-1].rpartition('.')[2]}" if len(run) > 1 else "") for run in runs)
