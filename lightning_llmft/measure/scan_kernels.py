"""The scan's Triton kernels: one program for each chunk of a tensor, then one for each tensor to add those up."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lightning_llmft.measure import scan_native, scan_reference, scan_triton

COUNT, ADDRESS = map(tl.constexpr, (scan_native.COUNT, scan_native.ADDRESS))
DIMENSIONS, SHAPE = map(tl.constexpr, (scan_native.DIMENSIONS, scan_native.SHAPE))
FIRST, END, ORIGIN = map(tl.constexpr, (scan_triton.FIRST, scan_triton.END, scan_triton.ORIGIN))
FLOAT16, BFLOAT16, FLOAT32, FLOAT64, FLOAT8 = (tl.constexpr(scan_native.FIRST_MEASURABLE + at) for at in range(5))
SPREAD, MIX, REMIX = map(tl.constexpr, scan_reference.MULTIPLIERS)
BLOCK_BYTES = tl.constexpr(scan_reference.BLOCK_BYTES)
BLOCKS = tl.constexpr(scan_triton.CHUNK_BYTES // scan_reference.BLOCK_BYTES)
# A block is read as lanes of 16 bytes, each of which stays within one thread.
LANES = tl.constexpr(scan_reference.BLOCK_BYTES // 16)


@triton.jit
def _key(number):
    mixed = (number + 1).to(tl.uint64) * SPREAD
    mixed = (mixed ^ (mixed >> 32)) * MIX
    return (mixed ^ (mixed >> 32)) * REMIX


@triton.jit
def _load(entry, index, inside, SIDE: tl.constexpr, SIZE: tl.constexpr, DENSE: tl.constexpr):
    """The bits of the elements at these logical places, in the tensor (side 0) or its partner."""
    BITS: tl.constexpr = tl.uint8 if SIZE == 1 else tl.uint16 if SIZE == 2 else tl.uint32 if SIZE == 4 else tl.uint64
    start = tl.load(entry + ADDRESS + SIDE).to(tl.pointer_type(BITS))
    if DENSE:
        start = tl.multiple_of(start, 16)
        offset = index
    else:
        offset, rest, at = tl.zeros_like(index), index, tl.full((), SHAPE, tl.int64)
        outermost = (tl.load(entry + DIMENSIONS) - 1) * 3 + SHAPE
        while at < outermost:
            size = tl.load(entry + at)
            quotient = rest // size
            offset += (rest - quotient * size) * tl.load(entry + at + 1 + SIDE)
            rest = quotient
            at += 3
        offset += rest * tl.load(entry + outermost + 1 + SIDE)
    return tl.load(start + offset, inside, 0)


@triton.jit
def _values(bits, float8s, KIND: tl.constexpr):
    if KIND == FLOAT16:
        values = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == BFLOAT16:
        values = (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    elif KIND == FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif KIND == FLOAT64:
        values = bits.to(tl.float64, bitcast=True)
    else:
        values = tl.load(float8s + 256 * (KIND - FLOAT8) + bits.to(tl.int32))
    return values


@triton.jit
def _keyed_sum(bits, SIZE: tl.constexpr):
    """Of each lane's four words. The compiler takes the keys out of the loop over blocks."""
    lane = tl.arange(0, LANES)[:, None]
    if SIZE == 8:
        even = 4 * lane + 2 * tl.arange(0, 2)[None, :]
        keyed = (bits & 0xFFFFFFFF) * (_key(even) >> 32 | 1) + (bits >> 32) * (_key(even + 1) >> 32 | 1)
    else:
        shifts = (tl.arange(0, 16 // SIZE) * (8 * SIZE) % 32).to(tl.uint32)
        words = tl.sum(tl.reshape(bits.to(tl.uint32) << shifts[None, :], (LANES, 4, 4 // SIZE)), 2)
        keyed = words.to(tl.uint64) * (_key(4 * lane + tl.arange(0, 4)[None, :]) >> 32 | 1)
    return tl.sum(keyed, 1)


@triton.jit(do_not_specialize=["width", "low", "high"])
def scan_chunks(
    table, partials, float8s, width, low, high,
    KIND: tl.constexpr, SIZE: tl.constexpr, PARTNER_KIND: tl.constexpr, PARTNER_SIZE: tl.constexpr,
    DENSE: tl.constexpr, CHECKSUMS: tl.constexpr, PEAKS: tl.constexpr, MOMENTS: tl.constexpr,
):  # fmt: skip
    """For the table's entries from ``low`` to before ``high``, which are all of one sort."""
    chunk = tl.load(table + low * width + FIRST) + tl.program_id(0)
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * width + FIRST) <= chunk
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    entry = table + low * width
    count = tl.load(entry + COUNT)
    if DENSE:
        count = tl.multiple_of(count, 16)
    block = (chunk - tl.load(entry + FIRST)) * BLOCKS
    end = tl.minimum(block + BLOCKS, tl.cdiv(count * SIZE, BLOCK_BYTES))
    within = tl.arange(0, LANES)[:, None] * (16 // SIZE) + tl.arange(0, 16 // SIZE)[None, :]

    # As integers, magnitudes keep their order, with NaN on top.
    peak = tl.zeros((LANES,), tl.int64 if KIND == FLOAT64 else tl.int32)
    checksum = tl.zeros((LANES,), tl.uint64)
    total = tl.zeros((LANES,), tl.float64)
    squares, dot = total, total
    while block < end:
        index = block * (BLOCK_BYTES // SIZE) + within
        inside = index < count
        bits = _load(entry, index, inside, 0, SIZE, DENSE)
        if CHECKSUMS:
            checksum += _keyed_sum(bits, SIZE) * (_key(block + BLOCK_BYTES // 4) | 1)
        if KIND >= FLOAT16:
            values = _values(bits, float8s, KIND)
            if KIND >= FLOAT8:  # one of these has no zero
                values = tl.where(inside, values, 0.0)
            if PEAKS:
                peak = tl.maximum(peak, tl.max(values.to(peak.dtype, bitcast=True) & peak.dtype.get_int_max_value(), 1))
            if MOMENTS:
                wide = values.to(tl.float64)
                total += tl.sum(wide, 1)
                squares += tl.sum(wide * wide, 1)
                if PARTNER_KIND >= FLOAT16:
                    others = _values(_load(entry, index, inside, 1, PARTNER_SIZE, DENSE), float8s, PARTNER_KIND)
                    dot += tl.sum(wide * others.to(tl.float64), 1)
        block += 1

    largest = tl.max(peak, 0).to(tl.float64 if KIND == FLOAT64 else tl.float32, bitcast=True).to(tl.float64)
    summed = tl.sum(checksum, 0)
    if CHECKSUMS:
        length = tl.where(chunk == tl.load(entry + FIRST), count * SIZE, 0)
        summed += length.to(tl.uint64) * (_key(length * 0) | 1)
    out = partials + 5 * chunk
    tl.store(out, summed.to(tl.int64, bitcast=True))
    tl.store(out + 1, tl.sum(total, 0).to(tl.int64, bitcast=True))
    tl.store(out + 2, tl.sum(squares, 0).to(tl.int64, bitcast=True))
    tl.store(out + 3, largest.to(tl.int64, bitcast=True) & 0x7FFFFFFFFFFFFFFF)
    tl.store(out + 4, tl.sum(dot, 0).to(tl.int64, bitcast=True))


@triton.jit(do_not_specialize=["width"])
def add_chunks(table, partials, results, width):
    """No atomic additions, whose order would vary. Each column is combined in all three ways, and one is kept."""
    entry = table + tl.program_id(0) * width
    start, end = tl.load(entry + FIRST), tl.load(entry + END)
    column = tl.arange(0, 8)
    integers = tl.zeros((128, 8), tl.int64)
    largest, floats = integers, tl.zeros((128, 8), tl.float64)
    while start < end:
        chunk = start + tl.arange(0, 128)[:, None]
        bits = tl.load(partials + 5 * chunk + column[None, :], (chunk < end) & (column[None, :] < 5), 0)
        integers += bits
        largest = tl.maximum(largest, bits)
        floats += tl.where(column[None, :] == 0, 0, bits).to(tl.float64, bitcast=True)
        start += 128
    combined = tl.where(column == 3, tl.max(largest, 0), tl.sum(floats, 0).to(tl.int64, bitcast=True))
    combined = tl.where(column == 0, tl.sum(integers, 0), combined)
    tl.store(results + column * tl.num_programs(0) + tl.load(entry + ORIGIN), combined, column < 5)
