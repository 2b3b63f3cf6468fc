"""Triton kernels for the bounds on Adam updates, with one program for each chunk of a weight."""
# mypy: allow-untyped-defs

import triton
import triton.language as tl

from lightning_llmft.measure.update import bounds_native as native
from lightning_llmft.measure.update import bounds_reference as reference

COUNT, FIRST_CHUNK, SORT, GROUP = map(tl.constexpr, (native.COUNT, native.FIRST_CHUNK, native.SORT, native.GROUP))
STEPS_DONE, ADDRESS, WIDTH = map(tl.constexpr, (native.STEPS_DONE, native.ADDRESS, native.WIDTH))
WEIGHT, FIRST_MOMENT, SECOND_MOMENT, LARGEST, GRADIENT, STEP = map(tl.constexpr, range(native.STEP + 1))
IS_BFLOAT16, HAS_LARGEST = map(tl.constexpr, (native.IS_BFLOAT16, native.HAS_LARGEST))
IS_UNALIGNED, CHUNK, PARTS = map(tl.constexpr, (native.IS_UNALIGNED, reference.CHUNK, reference.PARTS))
MARGIN, ALLOWANCE, ANY_RANK = map(tl.constexpr, (reference.MARGIN, reference.ALLOWANCE, reference.ANY_RANK))
ROUND_OFF, TINY = map(tl.constexpr, (reference.ROUND_OFF, reference.TINY))
TINY_ROOT, HUGE = map(tl.constexpr, (reference.TINY_ROOT, reference.HUGE))
SETTINGS, BLOCK = tl.constexpr(len(reference.Settings._fields)), tl.constexpr(1024)


@triton.jit
def _find(table, count):
    """The number of the update that this program's chunk belongs to."""
    low, high = count * 0, count
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = tl.load(table + middle * WIDTH + FIRST_CHUNK) <= tl.program_id(0)
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low


@triton.jit
def _span(update):
    start = (tl.program_id(0) - tl.load(update + FIRST_CHUNK)) * CHUNK
    return start, tl.minimum(start + CHUNK, tl.load(update + COUNT))


@triton.jit
def _load(update, start, end, ROLE: tl.constexpr, OWN_SORT: tl.constexpr):
    """Zeros for state that does not exist yet, and past the end."""
    address = tl.load(update + ADDRESS + ROLE)
    data = address.to(tl.pointer_type(tl.uint16 if IS_BFLOAT16 & OWN_SORT else tl.uint32))
    left = tl.where(address == 0, 0, end - start)
    data += start
    if not IS_UNALIGNED & OWN_SORT:
        data, left = tl.multiple_of(data, 16), tl.multiple_of(left, 16)
    bits = tl.load(data + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < left, 0).to(tl.uint32)
    if IS_BFLOAT16 & OWN_SORT:
        bits = bits << 16
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _ranks(values, margin):
    bits = values.to(tl.int32, bitcast=True)
    return ((bits ^ (bits >> 31 & 0x7FFFFFFF)) + 0x8000 + margin) >> 16


@triton.jit
def _widen(low, high, value, error, is_known, inside):
    low += tl.where(inside, tl.where(is_known, _ranks(value - error, -MARGIN), -ANY_RANK), 0)
    high += tl.where(inside, tl.where(is_known, _ranks(value + error, MARGIN), ANY_RANK), 0)
    return low, high


@triton.jit
def _store(bounds, low, high, PART: tl.constexpr):
    out = bounds + (tl.program_id(0) * PARTS + PART) * 2
    tl.store(out, tl.sum(low, 0))
    tl.store(out + 1, tl.sum(high, 0))


@triton.jit
def _power(base, exponent):
    return tl.exp(exponent * tl.log(tl.maximum(base, TINY)))


@triton.jit(do_not_specialize=["count"])
def predict_chunks(table, settings, bounds, count, OWN_SORT: tl.constexpr):
    update = table + _find(table, count) * WIDTH
    if tl.load(update + SORT) == OWN_SORT:
        given = settings + tl.load(update + GROUP) * SETTINGS
        lr, wide_beta1, wide_beta2, decay = tl.load(given), tl.load(given + 1), tl.load(given + 2), tl.load(given + 4)
        eps, penalty = tl.load(given + 3).to(tl.float32), tl.load(given + 5).to(tl.float32)
        factor = (tl.load(given + 6) / tl.load(given + 7)).to(tl.float32)
        ceiling = tl.where(tl.load(given + 8) == 0, HUGE, 0.0)  # nothing is known of an update that is skipped
        single, flushed = tl.load(given + 9).to(tl.float32), tl.load(given + 10).to(tl.float32)
        counter = tl.load(update + ADDRESS + STEP)
        steps = tl.load(counter.to(tl.pointer_type(tl.float32)), counter != 0, 0).to(tl.float64)
        steps += tl.load(update + STEPS_DONE).to(tl.float64) + 1
        power1, power2 = _power(wide_beta1, steps), _power(wide_beta2, steps)
        rounded = (steps * power1 + 4) / (1 - power1) + (steps * power2 + 4) / (2 - 2 * power2)
        rate, correction = (lr / (1 - power1)).to(tl.float32), (1 / tl.sqrt(1 - power2)).to(tl.float32)
        share = (12 + single * rounded.to(tl.float32)) * ROUND_OFF
        beta1, rest1 = wide_beta1.to(tl.float32), (1 - wide_beta1).to(tl.float32)
        beta2, rest2 = wide_beta2.to(tl.float32), (1 - wide_beta2).to(tl.float32)
        kept, speed = (1 - lr * decay).to(tl.float32), tl.abs(rate)
        weight_share = 6 * ROUND_OFF * (1 + tl.abs(lr * decay).to(tl.float32))
        share1, share2 = ROUND_OFF * (10 * rest1 + single), ROUND_OFF * (16 * rest2 + single)

        zeros = tl.zeros((BLOCK,), tl.int32)
        low0, low1, low2, low3, high0, high1, high2, high3 = zeros, zeros, zeros, zeros, zeros, zeros, zeros, zeros
        start, end = _span(update)
        while start < end:
            weight = _load(update, start, end, WEIGHT, OWN_SORT)
            first = _load(update, start, end, FIRST_MOMENT, OWN_SORT)
            second = _load(update, start, end, SECOND_MOMENT, OWN_SORT)
            grad = _load(update, start, end, GRADIENT, OWN_SORT) * factor
            size = tl.abs(grad) + penalty * tl.abs(weight)
            grad += penalty * weight
            first_error = 6 * ROUND_OFF * tl.abs(first) + share1 * size + flushed
            second_error = 6 * ROUND_OFF * tl.abs(second) + share2 * (size * size) + flushed
            underflow = tl.minimum(tl.abs(first) + size, TINY) + flushed
            first, second = beta1 * first + rest1 * grad, beta2 * second + rest2 * (grad * grad)
            largest = second
            if HAS_LARGEST & OWN_SORT:
                largest = tl.maximum(_load(update, start, end, LARGEST, OWN_SORT), second)
            root = tl.sqrt_rn(largest)
            inverse = tl.div_rn(tl.full((BLOCK,), 1, tl.float32), root * correction + eps)
            change = rate * first * inverse
            root_error = second_error / (root + TINY_ROOT) + TINY_ROOT
            weight_error = weight_share * tl.abs(weight) + flushed
            weight_error += tl.abs(change) * (share + 2 * correction * root_error * inverse)
            weight_error += (speed * first_error + (1 + speed) * underflow) * inverse
            is_known = weight_error + first_error + second_error < ceiling
            inside = tl.arange(0, BLOCK) < end - start
            low0, high0 = _widen(low0, high0, kept * weight - change, weight_error, is_known, inside)
            low1, high1 = _widen(low1, high1, first, first_error, is_known, inside)
            low2, high2 = _widen(low2, high2, second, second_error, is_known, inside)
            if HAS_LARGEST & OWN_SORT:
                low3, high3 = _widen(low3, high3, largest, second_error, is_known, inside)
            start += BLOCK
        _store(bounds, low0, high0, WEIGHT)
        _store(bounds, low1, high1, FIRST_MOMENT)
        _store(bounds, low2, high2, SECOND_MOMENT)
        _store(bounds, low3, high3, LARGEST)


@triton.jit(do_not_specialize=["count"])
def compare_chunks(table, bounds, wrong, count, OWN_SORT: tl.constexpr):
    """Programs that find one part wrong all write the same value, so they need no atomic operation."""
    number = _find(table, count)
    update = table + number * WIDTH
    if tl.load(update + SORT) == OWN_SORT:
        for part in tl.static_range(PARTS if HAS_LARGEST & OWN_SORT else LARGEST):
            ranks = tl.zeros((BLOCK,), tl.int32)
            start, end = _span(update)
            while start < end:
                ranks += _ranks(_load(update, start, end, part, OWN_SORT), 0)
                start += BLOCK
            total, own = tl.sum(ranks, 0), bounds + (tl.program_id(0) * PARTS + part) * 2
            is_out = (total < tl.load(own) - ALLOWANCE) | (total > tl.load(own + 1) + ALLOWANCE)
            tl.store(wrong + number * PARTS + part, 1, is_out & (tl.load(update + ADDRESS + part) != 0))
