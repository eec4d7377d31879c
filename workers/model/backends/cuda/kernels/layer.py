"""What a decoder layer does between its matrix products. All arithmetic is float32."""

import triton
import triton.language as tl

from workers.model.backends.cuda.kernels.attention import put, tanh


@triton.jit
def norm(
    x,  # [T, width]
    addend,  # [T, width], or None
    total,  # [T, width]: takes x + addend
    weight,  # [width]
    result,  # [T, width]
    epsilon,
    offset,  # added to the weight, as in Gemma
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    """RMS norm of one token, after a residual add if there is an addend. Grid: [T]."""
    dim = tl.arange(0, PADDED_WIDTH)
    at, real = tl.program_id(0).to(tl.int64) * WIDTH + dim, dim < WIDTH
    values = tl.load(x + at, real, other=0.0)
    if addend is not None:
        values = (values.to(tl.float32) + tl.load(addend + at, real, other=0.0).to(tl.float32)).to(values.dtype)
        tl.store(total + at, values, real)
    wide = values.to(tl.float32)
    scale = tl.rsqrt(tl.sum(wide * wide, 0) / WIDTH + epsilon)
    tl.store(result + at, wide * scale * (tl.load(weight + dim, real, other=0.0).to(tl.float32) + offset), real)


@triton.jit(do_not_specialize=["slots", "capacity"])
def rotate_and_store(
    qkv,  # [T, heads + 2 * KV heads, size]
    query_weight,  # [size] each, or both None: the heads' norms
    key_weight,
    cos,  # [T, TABLE] each, or both None
    sin,
    query,  # [T, heads, size]: takes the queries
    cache,  # [2, KV heads, capacity, WIDTH]: takes the keys and values
    slots,  # [T]
    capacity: tl.int64,
    epsilon,
    offset,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, and in 8 bits a scale's bytes
    PAGE_SIZE: tl.constexpr,
    TURNED: tl.constexpr,  # how many of a head's leading dimensions rotate, each with the one half of them away
    TABLE: tl.constexpr,  # TURNED, or half of it where the tables don't repeat themselves
    TILE: tl.constexpr,
):
    """Normalise and rotate some of one token's heads, and put each where attention reads it. Grid: [T, tiles]."""
    token = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * TILE + tl.arange(0, TILE))[:, None]
    dim = tl.arange(0, PADDED_SIZE)[None, :]
    real = (head < HEADS + 2 * KV_HEADS) & (dim < SIZE)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + dim, real, other=0.0).to(tl.float32)

    y = x
    if query_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        y = x * scale * (_head_weight(query_weight, key_weight, is_query, dim, dim < SIZE) + offset)
    if cos is not None:
        turns, is_low = dim < TURNED, dim < TURNED // 2
        across = tl.where(is_low, dim + TURNED // 2, dim - TURNED // 2)
        other = tl.load(source + across, real & turns, other=0.0).to(tl.float32)
        if query_weight is not None:
            other *= scale * (_head_weight(query_weight, key_weight, is_query, across, turns) + offset)
        cosine = tl.load(cos + token * TABLE + dim % TABLE, turns, other=1.0).to(tl.float32)
        sine = tl.load(sin + token * TABLE + dim % TABLE, turns, other=0.0).to(tl.float32)
        y = y * cosine + tl.where(is_low, -other, other) * sine
    y = tl.where(is_value, x, y)

    tl.store(query + (token * HEADS + head) * SIZE + dim, y, real & is_query)
    stores = cache + (head - HEADS).to(tl.int64) * capacity * WIDTH
    is_cached = ~is_query & (head < HEADS + 2 * KV_HEADS)
    put(stores, tl.load(slots + token), y, is_cached, dim, 0, SIZE, SIZE, WIDTH, PAGE_SIZE)


@triton.jit
def activate(
    gate_up,  # [T, 2 * width]
    result,  # [T, width]
    WIDTH: tl.constexpr,
    GELU: tl.constexpr,  # its tanh form; otherwise SiLU
    TILE: tl.constexpr,
):
    """activation(gate) * up. Grid: [T, tiles]."""
    token = tl.program_id(0).to(tl.int64)
    dim = tl.program_id(1) * TILE + tl.arange(0, TILE)
    gate = tl.load(gate_up + token * 2 * WIDTH + dim, dim < WIDTH, other=0.0).to(tl.float32)
    up = tl.load(gate_up + (token * 2 + 1) * WIDTH + dim, dim < WIDTH, other=0.0).to(tl.float32)
    # Both are x * (1 + tanh(...)) / 2, since sigmoid(x) is (1 + tanh(x / 2)) / 2.
    angle = 0.7978845608028654 * (gate + 0.044715 * gate * gate * gate) if GELU else gate / 2
    tl.store(result + token * WIDTH + dim, gate * (1 + tanh(angle)) / 2 * up, dim < WIDTH)


@triton.jit
def _head_weight(query_weight, key_weight, is_query, dim, mask):
    queries, keys = tl.load(query_weight + dim, mask, other=0.0), tl.load(key_weight + dim, mask, other=0.0)
    return tl.where(is_query, queries.to(tl.float32), keys.to(tl.float32))
