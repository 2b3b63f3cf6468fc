// The CPU's checks, as tables.py derives them: `check` for a finished product, and `fused` for one with few rows.
// Vectors are the compiler's own, so one source serves AVX-512, AVX2 and NEON.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

struct Plan {  // mirrored in cpu.py
    const void *weight, *bias;
    const float *signs, *sums, *norms, *bias_sums, *bias_norms;
    int64_t count, depth, width, is_transposed, is_bf16;
    float accumulation, output, floor, smallest_norm;
};

namespace {

#if defined(__AVX512F__)
constexpr int64_t LANES = 16;
#elif defined(__AVX__)
constexpr int64_t LANES = 8;
#else
constexpr int64_t LANES = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));
using bf16 = uint16_t;

// Less work than this is done before a second thread has woken.
constexpr int64_t PARALLEL_FROM = 1 << 15;

template <class To, class From> inline To as(const From *from) {
    To to;
    std::memcpy(&to, from, sizeof to);
    return to;
}
inline Floats load(const float *at) { return as<Floats>(at); }
inline Floats load(const bf16 *at) { return (Floats)(__builtin_convertvector(as<Halves>(at), Words) << 16); }
inline float widen(float value) { return value; }
inline float widen(bf16 value) {
    uint32_t word = uint32_t(value) << 16;
    return as<float>(&word);
}
inline void store(float *at, float value, const float *flips) {
    uint32_t word = as<uint32_t>(&value) ^ (flips ? as<uint32_t>(flips) : 0);
    std::memcpy(at, &word, sizeof word);
}
inline void store(bf16 *at, float value, const bf16 *flips) {
    uint32_t word = as<uint32_t>(&value);
    *at = (std::isnan(value) ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16) ^ (flips ? *flips : 0);
}
inline float total(Floats lanes) {
    typedef float Four __attribute__((vector_size(16)));
    Four sum = {};
    for (int64_t part = 0; part < LANES; part += 4) sum += as<Four>((const float *)&lanes + part);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

struct Sums {
    float dot = 0, squares = 0;
};

// values·other and values·values, in one pass.
template <class T> inline Sums sums_of(const T *values, const float *other, int64_t count) {
    Floats dot[4] = {}, squares[4] = {};
    int64_t at = 0;
    for (; at + 4 * LANES <= count; at += 4 * LANES)
        for (int part = 0; part < 4; part++) {
            Floats value = load(values + at + part * LANES);
            dot[part] += value * load(other + at + part * LANES);
            squares[part] += value * value;
        }
    for (; at + LANES <= count; at += LANES) {
        Floats value = load(values + at);
        dot[0] += value * load(other + at);
        squares[0] += value * value;
    }
    Sums sums{total(dot[0] + dot[1] + dot[2] + dot[3]), total(squares[0] + squares[1] + squares[2] + squares[3])};
    for (; at < count; at++) {
        sums.dot += widen(values[at]) * other[at];
        sums.squares += widen(values[at]) * widen(values[at]);
    }
    return sums;
}

template <class T> inline float excess(const Plan &plan, const T *row, int64_t tile, Sums found) {
    Sums input = sums_of(row, plan.sums + tile * plan.depth, plan.depth);
    float expected = input.dot + plan.bias_sums[tile], bias = plan.bias_norms[tile];
    float bound = std::max(std::sqrt(input.squares), plan.smallest_norm) * plan.norms[tile] + bias;
    float size = std::fmin(std::sqrt(found.squares), bound);
    float allowed = plan.accumulation * bound + plan.output * (size + bias) + plan.floor;
    if (!std::isfinite(expected + allowed)) return 0;
    float ratio = std::fabs(found.dot - expected) / allowed;
    return std::isnan(ratio) ? INFINITY : ratio;
}

template <class T> float check(const Plan &plan, const T *x, const T *y, int64_t rows, int threads) {
    float worst = 0;
    bool wide = rows > 1 && rows * (plan.count + plan.depth) >= PARALLEL_FROM;
#pragma omp parallel for reduction(max : worst) schedule(static) num_threads(threads) if (wide)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t start = 0; start < plan.count; start += plan.width) {
            int64_t width = std::min(plan.width, plan.count - start);
            Sums found = sums_of(y + row * plan.count + start, plan.signs + start, width);
            worst = std::max(worst, excess(plan, x + row * plan.depth, start / plan.width, found));
        }
    return worst;
}

// ROWS rows of x against COLUMNS rows of a weight that is stored as outputs by inputs.
template <int ROWS, int COLUMNS, class T>
inline void dots(const T *x, const T *weight, int64_t depth, float *out, int64_t out_stride) {
    Floats sums[ROWS][COLUMNS] = {};
    int64_t at = 0;
    for (; at + LANES <= depth; at += LANES) {
        Floats weights[COLUMNS];
        for (int column = 0; column < COLUMNS; column++) {
            weights[column] = load(weight + column * depth + at);
            // The hardware's own prefetch stops at each page, and a row is about that long.
            __builtin_prefetch(weight + (column + COLUMNS) * depth + at, 0, 2);
        }
        for (int row = 0; row < ROWS; row++) {
            Floats input = load(x + row * depth + at);
            for (int column = 0; column < COLUMNS; column++) sums[row][column] += input * weights[column];
        }
    }
    for (int row = 0; row < ROWS; row++)
        for (int column = 0; column < COLUMNS; column++) {
            float sum = total(sums[row][column]);
            for (int64_t k = at; k < depth; k++) sum += widen(x[row * depth + k]) * widen(weight[column * depth + k]);
            out[row * out_stride + column] = sum;
        }
}

template <int COLUMNS, class T>
inline void all_rows(const T *x, int64_t rows, const T *weight, int64_t depth, float *out, int64_t stride) {
    int64_t row = 0;
    for (; row + 4 <= rows; row += 4) dots<4, COLUMNS>(x + row * depth, weight, depth, out + row * stride, stride);
    for (; row < rows; row++) dots<1, COLUMNS>(x + row * depth, weight, depth, out + row * stride, stride);
}

// Adds DEEP rows of a weight that is stored as inputs by outputs.
template <int DEEP, class T>
inline void add_rows(const Plan &plan, const T *x, int64_t rows, const T *weight, int64_t width, float *out) {
    for (int64_t row = 0; row < rows; row++) {
        float inputs[DEEP], *sums = out + row * width;
        for (int k = 0; k < DEEP; k++) inputs[k] = widen(x[row * plan.depth + k]);
        int64_t at = 0;
        for (; at + LANES <= width; at += LANES) {
            Floats sum = load(sums + at);
            for (int k = 0; k < DEEP; k++) {
                sum += inputs[k] * load(weight + k * plan.count + at);
                if (row == 0) __builtin_prefetch(weight + (k + DEEP) * plan.count + at, 0, 2);
            }
            std::memcpy(sums + at, &sum, sizeof sum);
        }
        for (; at < width; at++)
            for (int k = 0; k < DEEP; k++) sums[at] += inputs[k] * widen(weight[k * plan.count + at]);
    }
}

// Columns `start` to `start + width` of the product, into rows of `width` floats.
template <class T>
inline void multiply(const Plan &plan, const T *x, int64_t rows, int64_t start, int64_t width, float *out) {
    const T *weight = (const T *)plan.weight;
    int64_t depth = plan.depth, at = 0;
    if (plan.is_transposed) {
        std::fill(out, out + rows * width, 0.0f);
        for (; at + 8 <= depth; at += 8) add_rows<8>(plan, x + at, rows, weight + at * plan.count + start, width, out);
        for (; at < depth; at++) add_rows<1>(plan, x + at, rows, weight + at * plan.count + start, width, out);
    } else {
        for (; at + 4 <= width; at += 4) all_rows<4>(x, rows, weight + (start + at) * depth, depth, out + at, width);
        for (; at < width; at++) all_rows<1>(x, rows, weight + (start + at) * depth, depth, out + at, width);
    }
}

// Each thread takes an equal range of columns, in strips that stay within a tile and within the first cache.
template <class T> float fused(const Plan &plan, const T *x, T *y, int64_t rows, int threads, const T *flips) {
    int64_t count = plan.count, tiles = (count + plan.width - 1) / plan.width;
    int64_t parts = count * plan.depth >= PARALLEL_FROM ? threads : 1;
    int64_t share = (count + 16 * parts - 1) / (16 * parts) * 16, strip = std::max<int64_t>(6144 / rows / 16, 4) * 16;
    std::vector<Sums> found(parts * rows * tiles);
#pragma omp parallel for schedule(static) num_threads(threads) if (parts > 1)
    for (int64_t part = 0; part < parts; part++) {
        static thread_local std::vector<float> scratch;
        scratch.resize(rows * strip);
        float *out = scratch.data();
        for (int64_t start = part * share, end = std::min(count, start + share), width; start < end; start += width) {
            int64_t tile = start / plan.width;
            width = std::min({strip, end - start, (tile + 1) * plan.width - start});
            multiply(plan, x, rows, start, width, out);
            const T *bias = plan.bias ? (const T *)plan.bias + start : nullptr;
            for (int64_t row = 0; row < rows; row++) {
                int64_t first = row * count + start;
                for (int64_t at = 0; at < width; at++) {
                    float value = out[row * width + at] + (bias ? widen(bias[at]) : 0.0f);
                    store(y + first + at, value, flips ? flips + first + at : nullptr);
                }
                Sums stored = sums_of(y + first, plan.signs + start, width);
                Sums &sums = found[(part * rows + row) * tiles + tile];
                sums.dot += stored.dot;
                sums.squares += stored.squares;
            }
        }
    }
    float worst = 0;
    for (int64_t row = 0; row < rows; row++)
        for (int64_t tile = 0; tile < tiles; tile++) {
            Sums sums;
            for (int64_t part = 0; part < parts; part++) {
                sums.dot += found[(part * rows + row) * tiles + tile].dot;
                sums.squares += found[(part * rows + row) * tiles + tile].squares;
            }
            worst = std::max(worst, excess(plan, x + row * plan.depth, tile, sums));
        }
    return worst;
}

}  // namespace

// Both return the largest discrepancy over its allowance. `flips`, if given, is XORed into y before the check.
extern "C" float llmft_check(const Plan *plan, const void *x, const void *y, int64_t rows, int threads) {
    if (plan->is_bf16) return check(*plan, (const bf16 *)x, (const bf16 *)y, rows, threads);
    return check(*plan, (const float *)x, (const float *)y, rows, threads);
}

extern "C" float llmft_fused(const Plan *plan, const void *x, void *y, int64_t rows, int threads, const void *flips) {
    if (plan->is_bf16) return fused(*plan, (const bf16 *)x, (bf16 *)y, rows, threads, (const bf16 *)flips);
    return fused(*plan, (const float *)x, (float *)y, rows, threads, (const float *)flips);
}
