"""Paged attention by online softmax."""

import triton
import triton.language as tl

from workers.model.backends.plain import int8_cache

LOG2_E = tl.constexpr(1.4426950408889634)  # scores are kept in base 2, as the hardware's exponential is
LOWEST = tl.constexpr(-1e30)  # the peak of no scores at all; -inf would give NaN when subtracted from itself
LEAST = tl.constexpr(int8_cache.LEAST)
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it leaves no fraction


@triton.jit(do_not_specialize=["key", "value", "slots", "key_row", "key_head", "value_row", "value_head", "capacity"])
def store(
    key,  # [T, KV heads, size]
    value,
    cache,  # [2, KV heads, capacity, WIDTH]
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
    WIDTH: tl.constexpr,  # SIZE, and in 8 bits a scale's bytes
    PAGE_SIZE: tl.constexpr,
):
    """Copy one token's keys and values to its slot. Grid: [T]."""
    token = tl.program_id(0).to(tl.int64)
    head = tl.arange(0, PADDED_HEADS).to(tl.int64)[:, None]
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    real = (head < KV_HEADS) & (dim < SIZE)
    slot = tl.load(slots + token)
    keys = tl.load(key + token * key_row + head * key_head + dim, real, other=0.0)
    values = tl.load(value + token * value_row + head * value_head + dim, real, other=0.0)
    put(cache + head * capacity * WIDTH, slot, keys, head < KV_HEADS, dim, 0, SIZE, SIZE, WIDTH, PAGE_SIZE)
    value_stores = cache + (KV_HEADS + head) * capacity * WIDTH
    put(value_stores, slot, values, head < KV_HEADS, dim, 0, SIZE, SIZE, WIDTH, PAGE_SIZE)


@triton.jit(do_not_specialize=["latent", "slots", "latent_row"])
def store_latent(
    latent,  # [T, 1, size]
    cache,  # [1, 1, capacity, WIDTH]
    slots,  # all as in `store`
    latent_row: tl.int64,
    RANK: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
):
    """Copy one token's latent to its slot, and then its rotated part. Grid: [T]."""
    token = tl.program_id(0).to(tl.int64)
    head, dim = tl.zeros([1, 1], tl.int64), tl.arange(0, PADDED_SIZE)[None, :]
    slot, latent = tl.load(slots + token), latent + token * latent_row
    first = tl.load(latent + dim, dim < RANK, other=0.0)
    put(cache + head, slot, first, head == 0, dim, 0, RANK, SIZE, WIDTH, PAGE_SIZE)
    if RANK < SIZE:
        rest = tl.load(latent + RANK + dim, RANK + dim < SIZE, other=0.0)
        put(cache + head, slot, rest, head == 0, RANK + dim, 1, SIZE, SIZE, WIDTH, PAGE_SIZE)


@triton.jit
def put(
    stores,  # [heads, 1]: where each head's slots begin
    slot,
    x,  # [heads, dims], with zeros for padding
    wanted,  # [heads, 1]
    dim,  # [1, dims]
    PART: tl.constexpr,  # which of a slot's scales is theirs
    STOP: tl.constexpr,  # the first dimension of the padding
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
):
    """Write some heads of one token. 8 bits are rounded and laid out as `plain.int8_cache` says."""
    page = slot // PAGE_SIZE
    if WIDTH > SIZE:
        x = x.to(tl.float32)
        scale = tl.div_rn(tl.maximum(tl.max(tl.abs(x), 1), LEAST), 127.0)[:, None]
        scales = scale_at(stores, page, slot, PART, SIZE, WIDTH, PAGE_SIZE)
        tl.store(scales, scale + tl.sum(x * 0, 1)[:, None], wanted)  # NaN if any number is not finite
        x = tl.div_rn(x, scale) + ROUNDER - ROUNDER
    tl.store(stores + page * (PAGE_SIZE * WIDTH) + slot % PAGE_SIZE * SIZE + dim, x, wanted & (dim < STOP))


@triton.jit
def scale_at(store, page, at, PART: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, PAGE_SIZE: tl.constexpr):
    scales = store + page * (PAGE_SIZE * WIDTH) + PAGE_SIZE * SIZE
    return scales.to(tl.pointer_type(tl.float32)) + PART * PAGE_SIZE + at % PAGE_SIZE


@triton.jit
def widen(levels, scales, written, like):
    """[keys, dims] of 8 bits, and where the scale of each row is."""
    return (levels.to(tl.float32) * tl.load(scales, written, other=0.0)[:, None]).to(like.dtype)


@triton.jit(
    do_not_specialize=[
        *("query", "sinks", "query_starts", "lengths", "page_table"),
        *(
            "query_row",
            "query_head",
            "table_row",
            "capacity",
            "sequences",
            "items",
            "fewest",
            "most",
            "short",
            "window",
        ),
    ]
)
def attention(
    query,  # [T, heads, size + rest]
    cache,  # [2, KV heads, capacity, size], or of latents [1, 1, capacity, size + rest]; and in 8 bits, scales
    sinks,  # [heads], or None
    result,  # [T, heads, size], contiguous
    parts,  # [items, short, heads, size]: each split's own result, written instead if its sequence has several
    log_totals,  # [items, short, heads]: log2 of each split's softmax denominator
    query_starts,  # [S + 1]
    lengths,  # [S]
    page_table,  # [S, most pages]
    item_starts,  # [S + 1]: each sequence's first item. An item is one split of one sequence's keys
    owners,  # [items]: each item's sequence, or S if it is spare
    query_row: tl.int64,  # strides
    query_head: tl.int64,
    table_row: tl.int64,
    capacity: tl.int64,
    sequences: tl.int32,
    items: tl.int32,
    fewest: tl.int32,  # this launch serves the sequences that have so many queries
    most: tl.int32,
    short: tl.int32,  # the most queries that a short run has
    window: tl.int32,
    scale,
    softcap,  # or None
    LONG: tl.constexpr,  # long runs have tiles enough, and are not split
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    LATENT: tl.constexpr,  # a key begins with its value
    REST: tl.constexpr,  # what such a key has beyond that, in a tile of its own: together they are no power of two
    PADDED_REST: tl.constexpr,
    WIDTH: tl.constexpr,  # the cache's last dimension
    PAGE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
):
    """Attend one tile of rows over one split of their keys, by online softmax. Grid: [tiles, KV heads].

    A sequence has a row for each query and each head of the group, so one read of a key serves the whole group, and
    a group of any size fills tiles without gaps.
    """
    kv_head = tl.program_id(1).to(tl.int64)
    if LONG:
        # Backwards, since late queries have the most keys and should not be left to run alone at the end.
        sequence, tile = find_tile(query_starts, sequences, tl.num_programs(0) - 1 - tl.program_id(0), GROUP, ROWS)
        item, split, splits = 0, 0, 1
    else:
        item, tile = tl.program_id(0) % items, tl.program_id(0) // items
        sequence = tl.load(owners + item)
        if sequence >= sequences:
            return
        split = item - tl.load(item_starts + sequence)
        splits = tl.load(item_starts + sequence + 1) - tl.load(item_starts + sequence)
    first_token = tl.load(query_starts + sequence)
    count = tl.load(query_starts + sequence + 1) - first_token
    if (count < fewest) | (count > most) | (tile * ROWS >= count * GROUP):
        return

    row = tile * ROWS + tl.arange(0, ROWS)
    step, head = row // GROUP, kv_head * GROUP + row % GROUP  # [ROWS]
    token = (first_token + step).to(tl.int64)
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    real = (step < count)[:, None] & (dim < SIZE)
    query += (token * query_row + head * query_head)[:, None]
    queries = tl.load(query + dim, real, other=0.0)
    if REST:
        rest = tl.arange(0, PADDED_REST)[None, :]
        query_rests = tl.load(query + SIZE + rest, (step < count)[:, None] & (rest < REST), other=0.0)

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
    key_store = cache + kv_head * capacity * WIDTH
    value_store = cache + (KV_HEADS + kv_head) * capacity * WIDTH
    FULL: tl.constexpr = SIZE + REST
    for at in range(start, stop, KEYS):
        position = at + tl.arange(0, KEYS)
        page = tl.load(pages + position // PAGE_SIZE, position < stop, other=0).to(tl.int64)
        offset = (page * (PAGE_SIZE * WIDTH) + position % PAGE_SIZE * FULL)[:, None]
        written = (position < stop)[:, None] & (dim < SIZE)
        keys = tl.load(key_store + (offset + dim), written, other=0.0)  # [KEYS, size]
        values = keys if LATENT else tl.load(value_store + (offset + dim), written, other=0.0)
        if WIDTH > FULL:
            keys = widen(keys, scale_at(key_store, page, position, 0, FULL, WIDTH, PAGE_SIZE), position < stop, queries)
            if LATENT:
                values = keys
            else:
                scales = scale_at(value_store, page, position, 0, FULL, WIDTH, PAGE_SIZE)
                values = widen(values, scales, position < stop, queries)

        scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")  # [ROWS, KEYS]
        if REST:
            key_rests = tl.load(
                key_store + (offset + SIZE + rest), (position < stop)[:, None] & (rest < REST), other=0.0
            )
            if WIDTH > FULL:
                scales = scale_at(key_store, page, position, 1, FULL, WIDTH, PAGE_SIZE)
                key_rests = widen(key_rests, scales, position < stop, queries)
            scores = tl.dot(query_rests, tl.trans(key_rests), scores, input_precision="ieee")
        if softcap is None:
            scores *= scale * LOG2_E
        else:
            scores = tanh(scores * (scale / softcap)) * (softcap * LOG2_E)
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
        part = (item * short + step) * KV_HEADS * GROUP + head
        tl.store(parts + part[:, None] * SIZE + dim, seen, real)
        tl.store(log_totals + part, peak + tl.log2(total), step < count)


@triton.jit(do_not_specialize=["query_starts", "short"])
def merge(
    result,  # all as in `attention`
    parts,
    log_totals,
    query_starts,
    item_starts,
    longest,  # the sequences that have the most splits, among which are all that have several
    short: tl.int32,
    SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
):
    """Average one head's splits, each weighted by its share of the softmax. Grid: [longest, heads, tiles of a head]."""
    sequence, head, heads = tl.load(longest + tl.program_id(0)), tl.program_id(1), tl.num_programs(1)
    first_item = tl.load(item_starts + sequence)
    splits = tl.load(item_starts + sequence + 1) - first_item
    if splits == 1:
        return

    first_token = tl.load(query_starts + sequence)
    split, dim = tl.arange(0, MAX_SPLITS), tl.program_id(2) * DIMS + tl.arange(0, DIMS)
    for step in range(tl.load(query_starts + sequence + 1) - first_token):
        part = ((first_item + split).to(tl.int64) * short + step) * heads + head
        logs = tl.load(log_totals + part, split < splits, other=LOWEST)
        seen = tl.load(parts + part[:, None] * SIZE + dim, (split < splits)[:, None] & (dim < SIZE), other=0.0)
        weights = tl.exp2(logs - tl.max(logs, 0))
        merged = tl.sum(seen * weights[:, None], 0) / tl.sum(weights, 0)
        tl.store(result + ((first_token + step).to(tl.int64) * heads + head) * SIZE + dim, merged, dim < SIZE)


@triton.jit
def find_tile(query_starts, sequences, index, GROUP: tl.constexpr, ROWS: tl.constexpr):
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
def tanh(x):
    """Triton's interpreter lacks libdevice's. The exponent is never positive, so it cannot overflow."""
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay)
