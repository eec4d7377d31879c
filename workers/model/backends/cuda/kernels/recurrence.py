"""Recurrent layers, a token at a time. `Recurrence` in plain/recurrence.py says what they compute.

A program keeps its part of one sequence's state in registers, and no other program reads or writes that part.
"""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["starts", "sources", "saves"])
def scan(
    query,  # [T, GROUPS, KEYS], like the keys
    key,
    value,  # [T, HEADS, VALUES]
    log_decay,  # [T, HEADS], like the rates
    rate,
    result,  # [T, HEADS, VALUES], contiguous
    states,  # [slots, HEADS, KEYS, VALUES]
    starts,
    sources,
    saves,
    query_stride,  # between tokens
    key_stride,
    value_stride,
    GROUPS: tl.constexpr,
    HEADS: tl.constexpr,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    PADDED_KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DELTA: tl.constexpr,
    EPSILON: tl.constexpr,
):
    """Grid: [sequences, heads, tiles of columns]."""
    sequence, head = tl.program_id(0), tl.program_id(1)
    first, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first >= stop:
        return
    row, column = tl.arange(0, PADDED_KEYS), tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)
    is_row, is_column = row < KEYS, column < VALUES
    cells, is_cell = states + (head * KEYS + row[:, None]) * VALUES + column[None, :], is_row[:, None] & is_column
    state = tl.load(cells + tl.load(sources + sequence).to(tl.int64) * (HEADS * KEYS * VALUES), is_cell, other=0.0)
    in_group = head // (HEADS // GROUPS) * KEYS + row
    for token in range(first, stop):
        q = tl.load(query + token * query_stride + in_group, is_row, other=0.0).to(tl.float32)
        k = tl.load(key + token * key_stride + in_group, is_row, other=0.0).to(tl.float32)
        update = tl.load(value + token * value_stride + head * VALUES + column, is_column, other=0.0).to(tl.float32)
        state *= tl.exp(tl.load(log_decay + token * HEADS + head).to(tl.float32))
        if DELTA:
            q *= tl.rsqrt((tl.sum(q * q) + EPSILON) * KEYS)
            k *= tl.rsqrt(tl.sum(k * k) + EPSILON)
            update -= tl.sum(state * k[:, None], 0)
        state += k[:, None] * (update * tl.load(rate + token * HEADS + head).to(tl.float32))[None, :]
        tl.store(result + (token * HEADS + head) * VALUES + column, tl.sum(state * q[:, None], 0), is_column)
        slot = tl.load(saves + token)
        if slot > 0:
            tl.store(cells + slot.to(tl.int64) * (HEADS * KEYS * VALUES), state, is_cell)


@triton.jit(do_not_specialize=["starts", "sources", "saves"])
def convolve(
    x,  # [T, CHANNELS]
    weight,  # [CHANNELS, WIDTH], with WIDTH from 2 to 4
    bias,  # [CHANNELS], or None
    result,  # [T, CHANNELS], contiguous
    states,  # [slots, WIDTH - 1, CHANNELS], the oldest input first
    starts,
    sources,
    saves,
    stride,  # between tokens
    CHANNELS: tl.constexpr,
    WIDTH: tl.constexpr,
    SILU: tl.constexpr,
    TILE: tl.constexpr,
):
    """Grid: [sequences, tiles of channels]. The names count tokens back; what lies beyond the width is 0."""
    sequence = tl.program_id(0)
    first, stop = tl.load(starts + sequence), tl.load(starts + sequence + 1)
    if first >= stop:
        return
    channel = tl.program_id(1) * TILE + tl.arange(0, TILE)
    has1 = channel < CHANNELS
    has2, has3 = has1 & (WIDTH > 2), has1 & (WIDTH > 3)
    newest = weight + channel * WIDTH + WIDTH - 1
    weight0, weight1 = tl.load(newest, has1).to(tl.float32), tl.load(newest - 1, has1).to(tl.float32)
    weight2 = tl.load(newest - 2, has2, other=0.0).to(tl.float32)
    weight3 = tl.load(newest - 3, has3, other=0.0).to(tl.float32)
    last = states + (WIDTH - 2) * CHANNELS + channel
    source = last + tl.load(sources + sequence).to(tl.int64) * ((WIDTH - 1) * CHANNELS)
    back1 = tl.load(source, has1)
    back2 = tl.load(source - CHANNELS, has2, other=0.0)
    back3 = tl.load(source - 2 * CHANNELS, has3, other=0.0)
    for token in range(first, stop):
        back0 = tl.load(x + token * stride + channel, has1).to(tl.float32)
        total = back0 * weight0 + back1 * weight1 + back2 * weight2 + back3 * weight3
        if bias is not None:
            total += tl.load(bias + channel, has1).to(tl.float32)
        tl.store(result + token * CHANNELS + channel, total * tl.sigmoid(total) if SILU else total, has1)
        back3, back2, back1 = back2, back1, back0
        slot = tl.load(saves + token)
        if slot > 0:
            target = last + slot.to(tl.int64) * ((WIDTH - 1) * CHANNELS)
            tl.store(target, back1, has1)
            tl.store(target - CHANNELS, back2, has2)
            tl.store(target - 2 * CHANNELS, back3, has3)
