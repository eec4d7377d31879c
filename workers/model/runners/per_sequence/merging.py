"""Joins several sequences' states into one for a decode step, and parts them again.

A decoder's keys are padded on the left, so that all end together, and an encoder's on the right. Both functions
work a layer at a time and let go of their sources as they do, so that the cache is never held twice.
"""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, EncoderDecoderCache
from transformers import cache_utils as caches

from workers.model.runners.per_sequence.steps import State

# Exact types: a subclass may hold more than is merged here.
MERGEABLE = {
    caches.DummyLayer,
    caches.DynamicLayer,
    caches.DynamicSlidingWindowLayer,
    caches.LinearAttentionLayer,
    caches.LinearAttentionAndFullAttentionLayer,
    caches.LinearAttentionAndSlidingWindowAttentionLayer,
}
KEYS_AND_VALUES = ("keys", "values")  # each [sequences, heads, tokens, head size]
RECURRENT = ("conv_states", "recurrent_states")  # each a dict of [sequences, ...]


def can_merge(state: State) -> bool:
    return all(
        type(part) is DynamicCache and all(type(layer) in MERGEABLE for layer in part.layers)
        for part in _parts(state.cache)
    )


def merge(states: list[State]) -> State:
    """The states are of no use until `split` has given them their tensors back."""
    longest = max(states, key=lambda state: state.seen)
    merged = State(_hollow_copy(longest.cache), longest.seen)
    merged.ids = _stack([state.ids for state in states if state.ids is not None], 1, left=True)
    for whole, layers, cross in _layers(merged, states):
        for name in KEYS_AND_VALUES:
            if _has(whole, name):
                setattr(whole, name, _stack([getattr(layer, name) for layer in layers], 2, left=not cross))
                for layer in layers:
                    setattr(layer, name, None)
        for name in RECURRENT:
            for index in _filled(whole, name):
                getattr(whole, name)[index] = torch.cat([getattr(layer, name).pop(index) for layer in layers])
    if encoded := [state.encoded for state in states if state.encoded is not None]:
        merged.encoded = _stack(encoded, 1, left=False)
        masks = [state.encoded_mask for state in states if state.encoded_mask is not None]
        merged.encoded_mask = _stack(masks, 1, left=False)
    return merged


def split(merged: State, states: list[State]) -> None:
    """Give each state its row of the merged one, which is now a token longer."""
    assert merged.ids is not None
    for state, ids in zip(states, merged.ids.split(1), strict=True):
        state.seen += 1
        state.ids = ids[:, -state.seen :]
    for whole, layers, cross in _layers(merged, states):
        for row, (layer, state) in enumerate(zip(layers, states, strict=True)):
            own = slice(state.encoded.shape[1]) if cross and state.encoded is not None else slice(-state.seen, None)
            for name in KEYS_AND_VALUES:
                if _has(whole, name):
                    setattr(layer, name, getattr(whole, name)[row : row + 1, :, own])
            for name in RECURRENT:
                for index in _filled(whole, name):
                    getattr(layer, name)[index] = getattr(whole, name)[index][row : row + 1]
            if not cross and hasattr(layer, "cumulative_length"):
                layer.cumulative_length += 1
            if hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear += 1


def _parts(cache: Any) -> list[Any]:
    return [cache.self_attention_cache, cache.cross_attention_cache] if type(cache) is EncoderDecoderCache else [cache]


def _layers(merged: State, states: list[State]) -> Iterator[tuple[Any, list[Any], bool]]:
    """Each layer of the merged cache, the same layer of every state, and whether it is cross-attention."""
    for number, (whole, *parts) in enumerate(zip(*(_parts(each.cache) for each in (merged, *states)), strict=True)):
        for index, layer in enumerate(whole.layers):
            yield layer, [part.layers[index] for part in parts], number == 1


def _hollow_copy(cache: Any) -> Any:
    """A copy with its own layers and counters, which shares the large tensors."""
    if type(cache) is EncoderDecoderCache:
        twin = copy.copy(cache)
        twin.self_attention_cache, twin.cross_attention_cache = map(_hollow_copy, _parts(cache))
        return twin
    twin = copy.copy(cache)
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        if hasattr(layer, "cumulative_length_linear"):
            layer.cumulative_length_linear = layer.cumulative_length_linear.clone()
            layer.conv_states, layer.recurrent_states = dict(layer.conv_states), dict(layer.recurrent_states)
    return twin


def _has(layer: Any, name: str) -> bool:
    return getattr(layer, name, None) is not None


def _filled(layer: Any, name: str) -> list[int]:
    return [index for index, tensor in getattr(layer, name, {}).items() if tensor is not None]


def _stack(tensors: list[Tensor], axis: int, left: bool) -> Tensor:
    """Join along the first axis, padding `axis` with zeros."""
    shape = [len(tensors), *tensors[0].shape[1:]]
    shape[axis] = max(tensor.shape[axis] for tensor in tensors)
    result = tensors[0].new_zeros(shape)
    for row, tensor in zip(result.split(1), tensors, strict=True):
        length = tensor.shape[axis]
        row.narrow(axis, shape[axis] - length if left else 0, length).copy_(tensor)
    return result
