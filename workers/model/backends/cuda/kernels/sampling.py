"""`workers.model.sampling.sampler` in two kernels. That module explains the race, and gives the same tokens.

`score` reads the logits once, and notes the peak of each block of the vocabulary. `draw` then reads only the blocks
whose peak could pass the cut-offs, so it needs neither a sort nor an atomic add.
"""

import triton
import triton.language as tl

# A row's settings, as `cuda.sampling.SETTINGS` packs them: eight float32, and then two uint64.
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE, PENALISED = map(tl.constexpr, range(8))
SEED, CHOICE = map(tl.constexpr, (4, 5))
FLOATS, WORDS = tl.constexpr(12), tl.constexpr(6)
# And its place in the step, in int64.
POSITION, SLOT, KEPT, FIRST_DRAFT, DRAFTS = map(tl.constexpr, range(5))
PLACE = tl.constexpr(5)

JUST_PAST_ONE = tl.constexpr(0x3F800001)  # floats from 0 to 1 order as their bits do
LOWEST = tl.constexpr(-3e38)


@triton.jit(do_not_specialize=["logits_row"])
def score(
    logits,  # [R, vocabulary]
    counts,  # [slots, vocabulary], as `Penalties` keeps them
    settings,  # [R, FLOATS]
    places,  # [R, PLACE], and then the rows' drafts
    scores,  # [R, blocks, BLOCK]: takes the logits, penalised
    peaks,  # [R, blocks]: the largest of each block
    masses,  # [R, blocks]: and the block's weight, where that peak weighs 1
    logits_row: tl.int64,  # a stride
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    GREEDY_BELOW: tl.constexpr,
):
    """Grid: [R, tiles of blocks]."""
    row = tl.program_id(0).to(tl.int64)
    settings, place = settings + row * FLOATS, places + row * PLACE
    block = tl.program_id(1) * TILE + tl.arange(0, TILE)
    token = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    values = tl.load(logits + row * logits_row + token, token < VOCABULARY, other=float("-inf")).to(tl.float32)

    if tl.load(settings + PENALISED) != 0:
        seen = tl.load(counts + tl.load(place + SLOT) * VOCABULARY + token, token < VOCABULARY, other=0)
        for index in range(tl.load(place + DRAFTS).to(tl.int32)):
            seen += tl.where(token == tl.load(places + tl.load(place + FIRST_DRAFT) + index), 2, 0)
        factor = tl.where(seen > 0, tl.load(settings + REPETITION), 1.0)
        values = tl.where(values > 0, tl.div_rn(values, factor), values * factor)
        said = (seen >> 1).to(tl.float32)
        values -= said * tl.load(settings + FREQUENCY) + tl.where(said > 0, tl.load(settings + PRESENCE), 0.0)

    # A broken row fails later, alone; here it must only stay in bounds.
    values = tl.where(values == values, tl.minimum(values, -LOWEST), float("-inf"))
    peak = tl.max(values, 1)
    temperature = tl.maximum(tl.load(settings + TEMPERATURE), GREEDY_BELOW)
    mass = tl.sum(_weight(values, tl.maximum(peak, LOWEST)[:, None], temperature), 1)
    tl.store(scores + row * BLOCKS * BLOCK + token, values, (block < BLOCKS)[:, None])
    tl.store(peaks + row * BLOCKS + block, peak, block < BLOCKS)
    tl.store(masses + row * BLOCKS + block, mass, block < BLOCKS)


@triton.jit
def draw(
    scores,  # all as in `score`
    peaks,
    masses,
    counts,
    settings,
    words,  # the settings again, as uint64
    places,
    shortlists,  # [R, blocks * BLOCK]: scratch
    tokens,  # [R]: takes the result
    VOCABULARY: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
    BLOCK: tl.constexpr,
    TILE: tl.constexpr,
    GREEDY_BELOW: tl.constexpr,
):
    """Choose one row's token, and count it for the penalties of later steps. Grid: [R]."""
    row = tl.program_id(0).to(tl.int64)
    settings, words, place = settings + row * FLOATS, words + row * WORDS, places + row * PLACE
    scores, shortlist, peaks = scores + row * BLOCKS * BLOCK, shortlists + row * BLOCKS * BLOCK, peaks + row * BLOCKS
    block, within = tl.arange(0, PADDED_BLOCKS), tl.arange(0, BLOCK)
    peak = tl.load(peaks + block, block < BLOCKS, other=float("-inf"))
    best, winner = tl.maximum(tl.max(peak, 0), LOWEST), tl.argmax(peak, 0)
    token = winner * BLOCK + tl.argmax(tl.load(scores + winner * BLOCK + within), 0)

    temperature, top_k, top_p = tl.load(settings + TEMPERATURE), tl.load(settings + TOP_K), tl.load(settings + TOP_P)
    if (temperature >= GREEDY_BELOW) & (top_k != 1):
        peak_weight = _weight(peak, best, temperature)
        total = tl.sum(peak_weight * tl.load(masses + row * BLOCKS + block, block < BLOCKS, other=0.0), 0)
        floor = 0.0
        if (top_k > 0) | (top_p < 1):
            # First a bound that is easy to find. The k largest peaks are k tokens, and without a top-k, those below
            # the bound can't add up to what top-p leaves out.
            floor = _kth_largest(peak_weight, top_k) if top_k > 0 else (1 - top_p) * total / (2 * VOCABULARY)
            size = _shortlist(scores, peaks, shortlist, best, temperature, floor, BLOCKS, BLOCK, TILE)
            tl.debug_barrier()
            if top_k > 0:
                floor = tl.maximum(floor, _bisect(shortlist, size, top_k, BY_COUNT=True))
                total = _measure(shortlist, size, floor, BY_COUNT=False)
            if top_p < 1:
                floor = tl.maximum(floor, _bisect(shortlist, size, top_p * total, BY_COUNT=False))
        floor = tl.maximum(floor, tl.load(settings + MIN_P))
        if (top_p >= 1) | (top_p * total > 1):  # or the cut leaves room for only the likeliest
            where = (tl.load(words + CHOICE) << 32) | tl.load(place + POSITION).to(tl.uint64)
            key = _mix(_mix(tl.load(words + SEED)) ^ where)
            winner = _race(scores, peaks, best, temperature, floor, key, BLOCKS, BLOCK, TILE)
            weights = _weight(tl.load(scores + winner * BLOCK + within), best, temperature)
            token = winner * BLOCK + tl.argmax(
                tl.where(weights >= floor, weights, 0.0) / _noise(key, BLOCKS + within), 0
            )

    token = tl.minimum(token, VOCABULARY - 1)
    tl.store(tokens + row, token)
    if (tl.load(settings + PENALISED) != 0) & (tl.load(place + KEPT) != 0):
        cell = counts + tl.load(place + SLOT) * VOCABULARY + token
        tl.atomic_add(cell, 2)


@triton.jit
def _weight(scores, best, temperature):
    return tl.exp((scores - best) / temperature)


@triton.jit
def _kth_largest(weights, k):
    """0 if there are fewer than k."""
    low, high = 0, JUST_PAST_ONE
    while high - low > 1:
        middle = (low + high) // 2
        if tl.sum((weights.to(tl.int32, bitcast=True) >= middle).to(tl.float32), 0) >= k:
            low = middle
        else:
            high = middle
    return tl.cast(low, tl.float32, bitcast=True)


@triton.jit
def _blocks_from(scores, peaks, first, best, temperature, floor, BLOCKS, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """A tile of blocks' weights, with 0 for those below the floor. A block with no others is not read."""
    block = first + tl.arange(0, TILE)
    peak = _weight(tl.load(peaks + block, block < BLOCKS, other=float("-inf")), best, temperature)
    wanted = ((peak >= floor) & (peak > 0))[:, None]
    at = block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    weights = _weight(tl.load(scores + at, wanted, other=float("-inf")), best, temperature)
    return tl.where(weights >= floor, weights, 0.0)


@triton.jit
def _shortlist(scores, peaks, shortlist, best, temperature, floor, BLOCKS, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """Copy out the weights that reach the floor, and return how many they are."""
    size = 0
    for first in range(0, BLOCKS, TILE):
        weights = _blocks_from(scores, peaks, first, best, temperature, floor, BLOCKS, BLOCK, TILE)
        weights = tl.reshape(weights, [TILE * BLOCK])
        taken = (weights > 0).to(tl.int32)
        tl.store(shortlist + size + tl.cumsum(taken, 0) - 1, weights, weights > 0)
        size += tl.sum(taken, 0)
    return size


@triton.jit
def _measure(shortlist, size, floor, BY_COUNT: tl.constexpr):
    """How many of the weights reach the floor, or what those add up to."""
    total = tl.zeros([1024], tl.float32)
    for first in range(0, size, 1024):
        at = first + tl.arange(0, 1024)
        weights = tl.load(shortlist + at, at < size, other=-1.0)
        total += tl.where(weights >= floor, 1.0 if BY_COUNT else weights, 0.0)
    return tl.sum(total, 0)


@triton.jit
def _bisect(shortlist, size, target, BY_COUNT: tl.constexpr):
    """The largest floor whose `_measure` reaches the target."""
    low, high = 0, JUST_PAST_ONE
    while high - low > 1:
        middle = (low + high) // 2
        if _measure(shortlist, size, tl.cast(middle, tl.float32, bitcast=True), BY_COUNT) >= target:
            low = middle
        else:
            high = middle
    return tl.cast(low, tl.float32, bitcast=True)


@triton.jit
def _race(scores, peaks, best, temperature, floor, key, BLOCKS, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The block that wins the first round."""
    winner, fastest = 0, 0.0
    for first in range(0, BLOCKS, TILE):
        weights = _blocks_from(scores, peaks, first, best, temperature, floor, BLOCKS, BLOCK, TILE)
        speeds = tl.sum(weights, 1) / _noise(key, first + tl.arange(0, TILE))
        if tl.max(speeds, 0) > fastest:
            winner, fastest = first + tl.argmax(speeds, 0), tl.max(speeds, 0)
    return winner


@triton.jit
def _noise(key, index):
    bits = _mix(key + index.to(tl.uint64) * 0x9E3779B97F4A7C15)
    return (-tl.log(((bits >> 12).to(tl.float64) + 0.5) / 4503599627370496.0)).to(tl.float32)


@triton.jit
def _mix(x):
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)
