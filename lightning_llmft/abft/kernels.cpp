// The CPU's checks, as tables.py derives them: `tabulate` and `check` for a finished product, `fused` for one with few
// rows, and `convolve` for a convolution under either scheme.
// Vectors are the compiler's own, so one source serves AVX-512, AVX2 and NEON.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

struct Plan {  // mirrored in cpu.py
    const void *weight, *bias;
    const float *signs;  // null if `fused` and `convolve` only multiply, as a benchmark's baseline
    float *sums, *norms, *bias_sums, *bias_norms;
    int64_t count, depth, width, is_transposed, is_bf16;
    float accumulation, output, floor, smallest_norm;
};

struct Window {  // as convolution.py orders it
    struct {
        int64_t down, across;
    } input, output, filter, stride, padding, dilation;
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

inline float excess(const Plan &plan, int64_t tile, Sums input, Sums found) {
    float expected = input.dot + plan.bias_sums[tile], bias = plan.bias_norms[tile];
    float bound = std::max(std::sqrt(input.squares), plan.smallest_norm) * plan.norms[tile] + bias;
    float size = std::fmin(std::sqrt(found.squares), bound);
    float allowed = plan.accumulation * bound + plan.output * (size + bias) + plan.floor;
    if (!std::isfinite(expected + allowed)) return 0;
    float ratio = std::fabs(found.dot - expected) / allowed;
    return std::isnan(ratio) ? INFINITY : ratio;
}

template <class T> struct Matrix {  // one of the strides is 1
    const T *values;
    int64_t down, across;
};

// A matrix that is stored by columns is read in pieces of this many rows.
constexpr int64_t MOST_ROWS = 1024;

struct RowSums {
    float dots[MOST_ROWS], squares[MOST_ROWS];

    Sums operator[](int64_t row) const { return {dots[row], squares[row]}; }

    template <int COLUMNS, class T> void add(const T *__restrict at, int64_t across, int64_t rows, const float *other) {
        float factors[COLUMNS];
        std::copy(other, other + COLUMNS, factors);
        for (int64_t row = 0; row < rows; row++) {
            float dot = 0, square = 0;
            for (int column = 0; column < COLUMNS; column++) {
                float value = widen(at[column * across + row]);
                dot += value * factors[column];
                square += value * value;
            }
            dots[row] += dot;
            squares[row] += square;
        }
    }

    // `sums_of` for each row of a block.
    template <class T>
    void take(Matrix<T> matrix, int64_t top, int64_t rows, int64_t left, int64_t columns, const float *other) {
        const T *corner = matrix.values + top * matrix.down + left * matrix.across;
        for (int64_t row = 0; row < rows; row++) {
            Sums sums = matrix.across == 1 ? sums_of(corner + row * matrix.down, other, columns) : Sums{};
            dots[row] = sums.dot, squares[row] = sums.squares;
        }
        if (matrix.across == 1) return;
        int64_t at = 0;
        for (; at + 8 <= columns; at += 8) add<8>(corner + at * matrix.across, matrix.across, rows, other + at);
        for (; at < columns; at++) add<1>(corner + at * matrix.across, matrix.across, rows, other + at);
    }
};

inline int64_t share_of(int64_t rows, int threads) { return std::clamp<int64_t>((rows - 1) / threads + 1, 1, MOST_ROWS); }

template <class T> void tabulate(const Plan &plan, Matrix<T> transposed, int threads) {
    int64_t depth = plan.depth, block = share_of(depth, threads);
    for (int64_t start = 0, tile = 0; start < plan.count; start += plan.width, tile++) {
        int64_t width = std::min(plan.width, plan.count - start);
        float squares = 0;
#pragma omp parallel for reduction(+ : squares) schedule(static) num_threads(threads) if (width * depth >= PARALLEL_FROM)
        for (int64_t top = 0; top < depth; top += block) {
            RowSums sums;
            int64_t rows = std::min(block, depth - top);
            sums.take(transposed, top, rows, start, width, plan.signs + start);
            std::copy(sums.dots, sums.dots + rows, plan.sums + tile * depth + top);
            squares += std::accumulate(sums.squares, sums.squares + rows, 0.0f);
        }
        Sums bias = plan.bias ? sums_of((const T *)plan.bias + start, plan.signs + start, width) : Sums{};
        plan.norms[tile] = std::max(std::sqrt(squares), plan.smallest_norm);
        plan.bias_sums[tile] = bias.dot, plan.bias_norms[tile] = std::sqrt(bias.squares);
    }
}

template <class T> float check(const Plan &plan, Matrix<T> x, Matrix<T> y, int64_t rows, int threads) {
    float worst = 0;
    bool wide = rows > 1 && rows * (plan.count + plan.depth) >= PARALLEL_FROM;
    int64_t block = x.across == 1 && y.across == 1 ? 1 : share_of(rows, threads);
#pragma omp parallel for reduction(max : worst) schedule(static) num_threads(threads) if (wide)
    for (int64_t top = 0; top < rows; top += block)
        for (int64_t start = 0, tile = 0; start < plan.count; start += plan.width, tile++) {
            RowSums inputs, outputs;
            int64_t height = std::min(block, rows - top);
            inputs.take(x, top, height, 0, plan.depth, plan.sums + tile * plan.depth);
            outputs.take(y, top, height, start, std::min(plan.width, plan.count - start), plan.signs + start);
            for (int64_t row = 0; row < height; row++)
                worst = std::max(worst, excess(plan, tile, inputs[row], outputs[row]));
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
                if (!plan.signs) continue;
                Sums stored = sums_of(y + first, plan.signs + start, width);
                Sums &sums = found[(part * rows + row) * tiles + tile];
                sums.dot += stored.dot;
                sums.squares += stored.squares;
            }
        }
    }
    float worst = 0;
    for (int64_t row = 0; plan.signs && row < rows; row++)
        for (int64_t tile = 0; tile < tiles; tile++) {
            Sums sums;
            for (int64_t part = 0; part < parts; part++) {
                sums.dot += found[(part * rows + row) * tiles + tile].dot;
                sums.squares += found[(part * rows + row) * tiles + tile].squares;
            }
            Sums input = sums_of(x + row * plan.depth, plan.sums + tile * plan.depth, plan.depth);
            worst = std::max(worst, excess(plan, tile, input, sums));
        }
    return worst;
}

// A convolution is a product whose rows are its patches. A panel holds those of neighbouring positions, side by side.
constexpr int64_t PANEL = 2 * LANES;

struct PanelSums {
    Floats dots[2] = {}, squares[2] = {};

    void add(int half, Floats values, float factor) { dots[half] += values * factor, squares[half] += values * values; }
    Sums operator[](int64_t at) const { return {dots[at / LANES][at % LANES], squares[at / LANES][at % LANES]}; }
};

// Calls `take(k, half, values)` for each element of the patches from `first` on. `x` is one sample.
template <class T, class Take> inline void patches(const Plan &plan, const Window &window, const T *x, int64_t first, Take take) {
    int64_t taps = window.filter.down * window.filter.across, channels = plan.depth / taps;
    int64_t plane = window.input.down * window.input.across, tops[PANEL], lefts[PANEL];
    for (int64_t at = 0; at < PANEL; at++) {
        tops[at] = (first + at) / window.output.across * window.stride.down - window.padding.down;
        lefts[at] = (first + at) % window.output.across * window.stride.across - window.padding.across;
    }
    for (int64_t tap = 0; tap < taps; tap++) {
        int64_t down = tap / window.filter.across * window.dilation.down;
        int64_t across = tap % window.filter.across * window.dilation.across;
        int64_t places[PANEL], start = (tops[0] + down) * window.input.across + lefts[0] + across;
        Words exists[2];
        bool in_line = true;
        for (int64_t at = 0; at < PANEL; at++) {
            int64_t row = tops[at] + down, column = lefts[at] + across;
            bool inside = row >= 0 && row < window.input.down && column >= 0 && column < window.input.across;
            exists[at / LANES][at % LANES] = inside ? ~0u : 0u;
            places[at] = inside ? row * window.input.across + column : 0;
            in_line &= !inside || places[at] == start + at;
        }
        for (int64_t channel = 0, base = 0; channel < channels; channel++, base += plane) {
            bool is_whole = in_line && base + start >= 0 && base + start + PANEL <= channels * plane;
            for (int half = 0; half < 2; half++) {
                Floats values;
                if (is_whole)
                    values = load(x + base + start + half * LANES);
                else
                    for (int64_t lane = 0; lane < LANES; lane++) values[lane] = widen(x[base + places[half * LANES + lane]]);
                take(channel * taps + tap, half, (Floats)((Words)values & exists[half]));
            }
        }
    }
}

template <int FILTERS, class T> inline void filter(const T *weight, int64_t depth, const Floats *panel, Floats *out) {
    Floats sums[FILTERS][2] = {};
    for (int64_t k = 0; k < depth; k++)
        for (int one = 0; one < FILTERS; one++)
            for (int half = 0; half < 2; half++) sums[one][half] += widen(weight[one * depth + k]) * panel[2 * k + half];
    std::memcpy(out, sums, sizeof sums);
}

// Adds up one channel's outputs at `count` positions.
template <class T> inline void add_outputs(PanelSums &sums, const T *y, int64_t count, float sign) {
    T padded[PANEL] = {};
    if (count < PANEL) y = (const T *)std::memcpy(padded, y, count * sizeof(T));
    for (int half = 0; half < 2; half++) sums.add(half, load(y + half * LANES), sign);
}

// Computes the outputs at `count` positions from their panel, and adds them up as they are stored.
template <class T>
inline void multiply_panel(const Plan &plan, const Floats *panel, T *y, int64_t plane, int64_t count, const T *flips, PanelSums &sums) {
    for (int64_t channel = 0, filters; channel < plan.count; channel += filters) {
        Floats out[6][2];
        const T *weight = (const T *)plan.weight + channel * plan.depth;
        filters = plan.count - channel >= 6 ? 6 : plan.count - channel >= 2 ? 2 : 1;
        (filters == 6 ? filter<6, T> : filters == 2 ? filter<2, T> : filter<1, T>)(weight, plan.depth, panel, out[0]);
        for (int64_t one = channel; one < channel + filters; one++) {
            float bias = plan.bias ? widen(((const T *)plan.bias)[one]) : 0.0f, values[PANEL];
            std::memcpy(values, out[one - channel], sizeof values);
            for (int64_t at = 0; at < count; at++)
                store(y + one * plane + at, values[at] + bias, flips ? flips + one * plane + at : nullptr);
            if (plan.signs) add_outputs(sums, y + one * plane, count, plan.signs[one]);
        }
    }
}

// Then a sample is a matrix with a row for each position, and can be read in the order of memory.
inline bool is_pointwise(const Window &window) {
    return window.filter.down * window.filter.across * window.stride.down * window.stride.across == 1 &&
           window.padding.down + window.padding.across == 0;
}

template <class T>
float convolve(const Plan &plan, const Window &window, const T *x, T *y, int64_t samples, int threads, const T *flips, bool multiplies) {
    int64_t plane = window.output.down * window.output.across, panels = (plane + PANEL - 1) / PANEL;
    int64_t size = plan.depth / (window.filter.down * window.filter.across) * window.input.down * window.input.across;
    float worst = 0;
    if (!multiplies && is_pointwise(window)) {
        for (int64_t at = 0; at < samples; at++)
            worst = std::max(worst, check<T>(plan, {x + at * size, 1, plane}, {y + at * plan.count * plane, 1, plane}, plane, threads));
        return worst;
    }
    std::vector<PanelSums> inputs(samples * panels), outputs(samples * panels);
#pragma omp parallel for schedule(static) num_threads(threads) if (samples * plane * plan.depth >= PARALLEL_FROM)
    for (int64_t job = 0; job < samples * panels; job++) {
        static thread_local std::vector<Floats> scratch;
        scratch.resize(2 * plan.depth);
        Floats *panel = scratch.data();
        int64_t sample = job / panels, first = job % panels * PANEL, count = std::min(PANEL, plane - first);
        int64_t corner = sample * plan.count * plane + first;
        PanelSums read, found;
        patches(plan, window, x + sample * size, first, [&](int64_t k, int half, Floats values) {
            if (multiplies) panel[2 * k + half] = values;
            if (plan.signs) read.add(half, values, plan.sums[k]);
        });
        if (multiplies)
            multiply_panel(plan, panel, y + corner, plane, count, flips ? flips + corner : nullptr, found);
        else
            for (int64_t channel = 0; channel < plan.count; channel++)
                add_outputs(found, y + corner + channel * plane, count, plan.signs[channel]);
        inputs[job] = read, outputs[job] = found;
    }
    for (int64_t sample = 0; plan.signs && sample < samples; sample++) {
        auto sums = [&](std::vector<PanelSums> &all, int64_t at) { return all[sample * panels + at / PANEL][at % PANEL]; };
        // The library may spread round-off among a sample's patches, as Winograd's method does.
        float longest = 0;
        for (int64_t at = 0; at < plane; at++) {
            float squares = sums(inputs, at).squares;
            longest = std::isnan(squares) ? INFINITY : std::max(longest, squares);
        }
        for (int64_t at = 0; at < plane; at++)
            worst = std::max(worst, excess(plan, 0, {sums(inputs, at).dot, longest}, sums(outputs, at)));
    }
    return worst;
}

}  // namespace

extern "C" void llmft_tabulate(const Plan *plan, int64_t down, int64_t across, int threads) {
    if (plan->is_bf16) return tabulate<bf16>(*plan, {(const bf16 *)plan->weight, across, down}, threads);
    return tabulate<float>(*plan, {(const float *)plan->weight, across, down}, threads);
}

// The others return the largest discrepancy over its allowance. `flips`, if given, is XORed into y before the check.
extern "C" float llmft_check(const Plan *plan, const void *x, const void *y, int64_t rows, int threads, int64_t x_down,
                             int64_t x_across, int64_t y_down, int64_t y_across) {
    if (plan->is_bf16)
        return check<bf16>(*plan, {(const bf16 *)x, x_down, x_across}, {(const bf16 *)y, y_down, y_across}, rows, threads);
    return check<float>(*plan, {(const float *)x, x_down, x_across}, {(const float *)y, y_down, y_across}, rows, threads);
}

extern "C" float llmft_convolve(const Plan *plan, const void *x, void *y, int64_t samples, int threads, const void *flips,
                                const Window *window, bool multiplies) {
    if (plan->is_bf16)
        return convolve(*plan, *window, (const bf16 *)x, (bf16 *)y, samples, threads, (const bf16 *)flips, multiplies);
    return convolve(*plan, *window, (const float *)x, (float *)y, samples, threads, (const float *)flips, multiplies);
}

extern "C" float llmft_fused(const Plan *plan, const void *x, void *y, int64_t rows, int threads, const void *flips) {
    if (plan->is_bf16) return fused(*plan, (const bf16 *)x, (bf16 *)y, rows, threads, (const bf16 *)flips);
    return fused(*plan, (const float *)x, (float *)y, rows, threads, (const float *)flips);
}
