"""The Triton kernels of paged attention. `triton.py` chooses their tiles and launches them.

Triton compiles a kernel again when an integer argument becomes 1, a multiple of 16 or too big for 32 bits, and when
a pointer's alignment changes. So whatever can vary between steps is typed, and listed in `do_not_specialize`.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, as the hardware's exponential is
LOWEST = tl.constexpr(-1e30)  # the peak of no scores at all; -inf would give NaN when subtracted from itself


@triton.jit(do_not_specialize=["key", "value", "slots", "key_row", "key_head", "value_row", "value_head", "capacity"])
def store(
    key,  # [T, KV heads, size]
    value,
    cache,  # [2, KV heads, capacity, size]
    slots,  # [T]
    key_row: tl.int64,  # strides
    key_head: tl.int64,
    value_row: tl.int64,
    value_head: tl.int64,
    capacity: tl.int64,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_HEADS: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
):
    """Copy one token's keys and values to its slot. Grid: [T]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, PADDED_HEADS).to(tl.int64)[:, None]
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    real = (head < KV_HEADS) & (dim < SIZE)
    slot = tl.load(slots + token)
    keys = tl.load(key + token * key_row + head * key_head + dim, real)
    values = tl.load(value + token * value_row + head * value_head + dim, real)
    tl.store(cache + (head * capacity + slot) * SIZE + dim, keys, real)
    tl.store(cache + ((KV_HEADS + head) * capacity + slot) * SIZE + dim, values, real)


@triton.jit(
    do_not_specialize=[
        *("query", "sinks", "query_starts", "lengths", "page_table"),
        *("query_row", "query_head", "table_row", "capacity", "sequences", "short", "window"),
    ]
)
def attention(
    query,  # [T, heads, size]
    cache,  # [2, KV heads, capacity, size]
    sinks,  # [heads], or None
    result,  # [T, heads, size], contiguous
    parts,  # [S, short, heads, splits, size]: each split's own result, written instead if there are several
    log_totals,  # [S, short, heads, splits]: log2 of each split's softmax denominator
    query_starts,  # [S + 1]
    lengths,  # [S]
    page_table,  # [S, most pages]
    query_row: tl.int64,  # strides
    query_head: tl.int64,
    table_row: tl.int64,
    capacity: tl.int64,
    sequences: tl.int32,
    short: tl.int32,  # the most queries that a short run has
    window: tl.int32,
    scale,
    softcap,  # or None
    LONG: tl.constexpr,  # whether this launch serves the long runs or the short ones
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend one tile of rows over one split of their keys, by online softmax. Grid: [tiles, KV heads, splits].

    A sequence has a row for each query and each head of the group, so one read of a key serves the whole group, and
    a group of any size fills tiles without gaps.
    """
    kv_head = tl.program_id(1).to(tl.int64)
    split, splits = tl.program_id(2), tl.num_programs(2)
    if LONG:
        # Backwards, since late queries have the most keys and should not be left to run alone at the end.
        sequence, tile = _find_tile(query_starts, sequences, tl.num_programs(0) - 1 - tl.program_id(0), GROUP, ROWS)
    else:
        sequence, tile = tl.program_id(0) % sequences, tl.program_id(0) // sequences
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if ((count > short) != LONG) | (tile * ROWS >= count * GROUP):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    step, head = row // GROUP, kv_head * GROUP + row % GROUP  # [ROWS]
    token = (first_token + step).to(tl.int64)
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    real = (step < count)[:, None] & (dim < SIZE)
    queries = tl.load(query + (token * query_row + head * query_head)[:, None] + dim, real, other=0.0)

    # Only positions that some row sees are read. Others may hold NaN, which a weight of zero would not remove.
    past = tl.load(lengths + sequence) - count
    start = tl.maximum(past + tile * ROWS // GROUP - window + 1, 0)
    stop = past + tl.minimum((tile * ROWS + ROWS - 1) // GROUP + 1, count)
    share = tl.cdiv(stop - start, splits * KEYS) * KEYS
    start += split * share
    stop = tl.minimum(stop, start + share)

    peak = tl.full([ROWS], LOWEST, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    seen = tl.zeros([ROWS, PADDED_SIZE], tl.float32)
    if sinks is not None:
        sink = tl.load(sinks + head).to(tl.float32) * LOG2_E + tl.where(split == 0, 0.0, float("-inf"))  # counted once
        peak = tl.maximum(peak, sink)
        total = tl.exp2(sink - peak)

    pages = page_table + sequence * table_row
    key_store = cache + kv_head * capacity * SIZE
    value_store = cache + (KV_HEADS + kv_head) * capacity * SIZE
    for at in range(start, stop, KEYS):
        position = at + tl.arange(0, KEYS)
        page = tl.load(pages + position // PAGE_SIZE, position < stop, other=0).to(tl.int64)
        offset = (page * PAGE_SIZE + position % PAGE_SIZE)[:, None] * SIZE + dim  # [KEYS, size]
        written = (position < stop)[:, None] & (dim < SIZE)
        keys = tl.load(key_store + offset, written, other=0.0)
        values = tl.load(value_store + offset, written, other=0.0)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")  # [ROWS, KEYS]
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            scores = _tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
        # Unsigned, a key in the future is very far behind, so one comparison covers causality and the window.
        distance = ((past + step)[:, None] - position[None, :]).to(tl.uint32)
        scores = tl.where(distance < window.to(tl.uint32), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp2(scores - new_peak[:, None])
        fade = tl.exp2(peak - new_peak)
        total = total * fade + tl.sum(weights, 1)
        seen = tl.dot(weights.to(values.dtype), values, seen * fade[:, None], input_precision="ieee")
        peak = new_peak

    total = tl.where(total == 0, 1.0, total)  # a row that saw nothing keeps the lowest peak, so it merges as nothing
    seen /= total[:, None]
    if LONG or splits == 1:
        tl.store(result + (token * KV_HEADS * GROUP + head)[:, None] * SIZE + dim, seen, real)
    else:
        part = ((sequence * short + step) * KV_HEADS * GROUP + head) * splits + split
        tl.store(parts + part[:, None] * SIZE + dim, seen, real)
        tl.store(log_totals + part, peak + tl.log2(total), step < count)


@triton.jit(do_not_specialize=["query_starts", "splits"])
def merge(
    result,  # all as in `attention`
    parts,
    log_totals,
    query_starts,
    splits: tl.int32,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Average one row's splits, each weighted by its share of the softmax. Grid: [S, short, heads]."""
    sequence, step, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    short, heads = tl.num_programs(1), tl.num_programs(2)
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if (count > short) | (step >= count):
        return

    split, dim = tl.arange(0, MAX_SPLITS), tl.arange(0, PADDED_SIZE)
    part = ((sequence * short + step) * heads + head) * splits + split
    logs = tl.load(log_totals + part, split < splits, other=LOWEST)
    seen = tl.load(parts + part[:, None] * SIZE + dim, (split < splits)[:, None] & (dim < SIZE), other=0.0)
    weights = tl.exp2(logs - tl.max(logs, 0))
    merged = tl.sum(seen * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(result + ((first_token + step).to(tl.int64) * heads + head) * SIZE + dim, merged, dim < SIZE)


@triton.jit
def _find_tile(query_starts, sequences, index, GROUP: tl.constexpr, ROWS: tl.constexpr):
    """The sequence that owns tile `index` of the batch, and which of its tiles that is.

    Sequence s starts at tile s + (rows before it) // ROWS. That leaves each a spare for its ragged end, and can be
    bisected here, so the host prepares no list of tiles.
    """
    low, high, first = 0, sequences, 0
    while high - low > 1:
        middle = (low + high) // 2
        its_first = middle + tl.load(query_starts + middle) * GROUP // ROWS
        if its_first <= index:
            low, first = middle, its_first
        else:
            high = middle
    return low, index - first


@triton.jit
def _tanh(x):
    """Triton's interpreter lacks libdevice's. The exponent is never positive, so it cannot overflow."""
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
