// Lists the tensors of Adam updates in a table, and bounds those in host memory. bounds_reference.py defines the results.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

// Mirrored in bounds_native.py.
enum Role { WEIGHT, FIRST_MOMENT, SECOND_MOMENT, LARGEST, GRADIENT, STEP, PARTS = GRADIENT };
enum Sort { UNFIT = -1, IS_BFLOAT16 = 1, HAS_LARGEST = 2, IS_UNALIGNED = 4 };
struct Update {
    int64_t device, count, first_chunk, sort, group, steps_done, address[STEP + 1];
};
struct Settings {
    double lr, beta1, beta2, eps, decay, penalty, sign, scale, overflow, single, flushed;
};
struct Summary {
    int32_t chunks, unfit;
    bool is_on_host;
};

namespace {

// A row of the scan's table.
enum Kind { BFLOAT16 = 5, FLOAT32, FLOAT64 };
struct Described {
    int64_t device, count, address, partner, kind, partner_kind, dimensions;
    const int64_t *shape() const { return (const int64_t *)(this + 1); }
};

constexpr int64_t HOST = -1, CHUNK = 1 << 15, PARALLEL_FROM = 4 * CHUNK, PREFETCH = 1024;
constexpr int32_t MARGIN = 3, ALLOWANCE = 2, ANY_RANK = 1 << 15;
constexpr float ROUND_OFF = 0x1p-24f, TINY = 0x1p-125f, TINY_ROOT = 0x1p-62f, HUGE_ERROR = 0x1p100f;

// ---- Listing

bool has_no_gaps(const Described &tensor) {
    int64_t last = 0;
    for (int64_t d = 0; d < tensor.dimensions; d++) last += (tensor.shape()[3 * d] - 1) * tensor.shape()[3 * d + 1];
    return last + 1 == tensor.count;
}

bool are_alike(const Described &one, const Described &other) {
    return one.device == other.device && one.count == other.count && one.kind == other.kind &&
           one.dimensions == other.dimensions && std::equal(one.shape(), one.shape() + 3 * one.dimensions, other.shape());
}

// An update that is not fused counts its steps on the host, wherever its weights are.
bool note_step(const Described &step, Update &update) {
    if (step.count && step.device == HOST && step.kind == FLOAT32) update.steps_done = *(const float *)step.address;
    else if (step.count && step.device == HOST && step.kind == FLOAT64) update.steps_done = *(const double *)step.address;
    else if (step.count && step.device == update.device && step.kind == FLOAT32) update.address[STEP] = step.address;
    else return !step.count;
    return true;
}

// ---- Vectors are the compiler's own, as in scan.cpp.

#if defined(__AVX512F__)
constexpr int64_t LANES = 16;
#define X86(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int64_t LANES = 8;
#define X86(name) _mm256_##name
#else
constexpr int64_t LANES = 4;
#endif
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Words __attribute__((vector_size(4 * LANES)));
typedef uint32_t Unsigned __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

inline Floats magnitude(Floats values) { return (Floats)((Words)values & 0x7FFFFFFF); }

inline Floats square_root(Floats values) {
#if defined(X86)
    return X86(sqrt_ps)(values);
#else
    for (int lane = 0; lane < LANES; lane++) values[lane] = std::sqrt(values[lane]);
    return values;
#endif
}

// By an eighth at most, and far quicker than a division.
inline Floats reciprocal_or_more(Floats values) { return (Floats)(0x7F000000 - (Words)values); }

inline Words ranks(Floats values, int32_t margin) {
    Words bits = (Words)values, places = bits ^ (bits >> 31 & 0x7FFFFFFF);
    return (Words)((Unsigned)places + uint32_t(0x8000 + margin)) >> 16;
}

inline int32_t total(Words lanes) {
    int32_t sum = 0;
    for (int lane = 0; lane < LANES; lane++) sum += lanes[lane];
    return sum;
}

// Zeros for state that does not exist yet, and past the end.
template <bool is_bfloat16> inline Floats load(int64_t address, int64_t at, int64_t count) {
    if (!address) return Floats{};
    constexpr int64_t size = is_bfloat16 ? 2 : 4;
    const char *from = (const char *)address + at * size;
    char padded[LANES * size];
    __builtin_prefetch(from + PREFETCH);
    if (__builtin_expect(count < LANES, 0)) from = (const char *)std::memcpy(std::memset(padded, 0, sizeof padded), from, count * size);
    Halves halves;
    Floats values;
    std::memcpy(is_bfloat16 ? (void *)&halves : (void *)&values, from, LANES * size);
    return is_bfloat16 ? (Floats)(__builtin_convertvector(halves, Words) << 16) : values;
}

// ---- One chunk

using Bounds = int32_t[PARTS][2];

template <bool is_bfloat16, bool has_largest>
void predict(const Update &update, const Settings &given, int64_t start, int64_t end, Bounds &bounds) {
    double count = update.steps_done + 1, power1 = std::pow(given.beta1, count), power2 = std::pow(given.beta2, count);
    double rounded = (count * power1 + 4) / (1 - power1) + (count * power2 + 4) / (2 - 2 * power2);
    const float rate = given.lr / (1 - power1), correction = 1 / std::sqrt(1 - power2), eps = given.eps;
    const float share = given.overflow == 0 ? (12 + given.single * rounded) * ROUND_OFF : NAN;
    const float beta1 = given.beta1, beta2 = given.beta2, rest1 = 1 - given.beta1, rest2 = 1 - given.beta2;
    const float factor = given.sign / given.scale, penalty = given.penalty, flushed = given.flushed;
    const float kept = 1 - given.lr * given.decay, speed = std::fabs(rate);
    const float weight_share = 6 * ROUND_OFF * (1 + std::fabs(given.lr * given.decay));
    const float share1 = ROUND_OFF * (10 * rest1 + given.single), share2 = ROUND_OFF * (16 * rest2 + given.single);
    Words low[PARTS] = {}, high[PARTS] = {};
    for (int64_t at = start; at < end; at += LANES) {
        auto read = [&](Role role) { return load<is_bfloat16>(update.address[role], at, end - at); };
        Floats weight = read(WEIGHT), first = read(FIRST_MOMENT), second = read(SECOND_MOMENT), grad = read(GRADIENT) * factor;
        Floats size = magnitude(grad) + penalty * magnitude(weight);
        grad += penalty * weight;
        Floats first_error = 6 * ROUND_OFF * magnitude(first) + (share1 * size + flushed);
        Floats second_error = 6 * ROUND_OFF * magnitude(second) + (share2 * (size * size) + flushed);
        Floats underflow = magnitude(first) + size;
        underflow = (underflow < TINY ? underflow : Floats{} + TINY) + flushed;
        first = beta1 * first + rest1 * grad, second = beta2 * second + rest2 * (grad * grad);
        Floats largest = has_largest ? read(LARGEST) : second;
        largest = largest < second ? second : largest;
        Floats root = square_root(largest), inverse = 1 / (root * correction + eps), change = rate * first * inverse;
        Floats root_error = second_error * reciprocal_or_more(root + TINY_ROOT) + TINY_ROOT;
        Floats weight_error = weight_share * magnitude(weight) + flushed +
                              magnitude(change) * (share + 2 * correction * root_error * inverse) +
                              (speed * first_error + (1 + speed) * underflow) * inverse;
        auto is_known = weight_error + first_error + second_error < HUGE_ERROR;
        auto add = [&](Role part, Floats value, Floats error) {
            low[part] += is_known ? ranks(value - error, -MARGIN) : Words{} - ANY_RANK;
            high[part] += is_known ? ranks(value + error, MARGIN) : Words{} + ANY_RANK;
        };
        add(WEIGHT, kept * weight - change, weight_error);
        add(FIRST_MOMENT, first, first_error);
        add(SECOND_MOMENT, second, second_error);
        if (has_largest) add(LARGEST, largest, second_error);
    }
    for (int part = 0; part < PARTS; part++) bounds[part][0] = total(low[part]), bounds[part][1] = total(high[part]);
}

template <bool is_bfloat16> void compare(const Update &update, int64_t start, int64_t end, const Bounds &bounds, int32_t *wrong) {
    Words sums[PARTS] = {};
    for (int64_t at = start; at < end; at += LANES)
#pragma GCC unroll 4
        for (int part = 0; part < PARTS; part++) sums[part] += ranks(load<is_bfloat16>(update.address[part], at, end - at), 0);
    for (int part = 0; part < PARTS; part++) {
        int32_t sum = total(sums[part]);
        if (update.address[part] && (sum < bounds[part][0] - ALLOWANCE || sum > bounds[part][1] + ALLOWANCE))
            __atomic_store_n(wrong + part, 1, __ATOMIC_RELAXED);
    }
}

template <class Work> void for_each_chunk(const Update *table, int64_t count, int threads, Work work) {
    std::vector<std::pair<int64_t, int64_t>> jobs;
    int64_t elements = 0;
    for (int64_t index = 0; index < count; index++) {
        if (table[index].sort == UNFIT) continue;
        for (int64_t start = 0; start < table[index].count; start += CHUNK) jobs.push_back({index, start});
        elements += table[index].count;
    }
    auto run = [&](size_t at) {
        auto [index, start] = jobs[at];
        if (index + 1 < count)  // a small tensor has ended before the processor thinks of fetching ahead
            for (int64_t address : table[index + 1].address)
                for (int64_t line = 0; address && line < std::min(PREFETCH, 4 * table[index + 1].count); line += 64)
                    __builtin_prefetch((const char *)address + line);
        work(index, start, std::min(start + CHUNK, table[index].count), table[index].first_chunk + start / CHUNK);
    };
    if (threads > 1 && elements >= PARALLEL_FROM) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (size_t at = 0; at < jobs.size(); at++) run(at);
    } else {
        for (size_t at = 0; at < jobs.size(); at++) run(at);
    }
}

}  // namespace

// `described` holds `count` tensors for each of the `roles`. After the update, `earlier` is the table from before it.
extern "C" Summary llmft_list_updates(const int64_t *described, int64_t width, int64_t count, const int8_t *roles,
                                      int64_t role_count, const int64_t *groups, const Update *earlier, Update *table) {
    Summary summary = {0, 0, true};
    for (int64_t index = 0; index < count; index++) {
        auto tensor = [&](int64_t at) -> const Described & { return *(const Described *)(described + (at * count + index) * width); };
        const Described &weight = tensor(0);
        Update &update = table[index] = {weight.device, weight.count, summary.chunks, 0, groups[index], 0, {}};
        bool fits = (weight.kind == FLOAT32 || weight.kind == BFLOAT16) && has_no_gaps(weight);
        int64_t low_bits = weight.count;
        for (int64_t at = 0; at < role_count; at++) {
            const Described &one = tensor(at);
            if (roles[at] == STEP) fits &= note_step(one, update);
            else if (one.count || roles[at] == GRADIENT) fits &= are_alike(weight, one), low_bits |= update.address[roles[at]] = one.address;
        }
        update.sort = (weight.kind == BFLOAT16) * IS_BFLOAT16 | (low_bits % 16 != 0) * IS_UNALIGNED;
        // AMSGrad's tensor is missing before the first update, like the rest.
        if (std::count(roles, roles + role_count, LARGEST)) update.sort |= HAS_LARGEST;
        if (earlier) {
            fits &= earlier[index].sort != UNFIT && earlier[index].count == update.count && earlier[index].device == update.device;
            update.count = earlier[index].count, update.device = earlier[index].device;
        }
        if (!fits) update.sort = UNFIT, summary.unfit += update.count > 0;
        summary.chunks += (update.count + CHUNK - 1) / CHUNK;
        summary.is_on_host &= update.device == HOST;
    }
    return summary;
}

extern "C" void llmft_predict(const Update *table, int64_t count, const Settings *settings, int threads, Bounds *bounds) {
    for_each_chunk(table, count, threads, [&](int64_t index, int64_t start, int64_t end, int64_t chunk) {
        const Update &update = table[index];
        auto kernel = update.sort & IS_BFLOAT16 ? (update.sort & HAS_LARGEST ? predict<true, true> : predict<true, false>)
                                                : (update.sort & HAS_LARGEST ? predict<false, true> : predict<false, false>);
        kernel(update, settings[update.group], start, end, bounds[chunk]);
    });
}

extern "C" void llmft_compare(const Update *table, int64_t count, const Bounds *bounds, int threads, int32_t *wrong) {
    for_each_chunk(table, count, threads, [&](int64_t index, int64_t start, int64_t end, int64_t chunk) {
        auto kernel = table[index].sort & IS_BFLOAT16 ? compare<true> : compare<false>;
        kernel(table[index], start, end, bounds[chunk], wrong + index * PARTS);
    });
}
