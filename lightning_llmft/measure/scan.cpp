// Describes tensors in a table, and scans those in host memory. scan_reference.py defines the results.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>
#if defined(__SSE2__)
#include <immintrin.h>
#endif

// The rest of this section is mirrored in scan_native.py.
enum Kind { RAW8, RAW16, RAW32, RAW64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64, FLOAT8 };  // then the other 8-bit floats
enum Wanted { CHECKSUMS = 1, PEAKS = 2, MOMENTS = 4 };
constexpr int64_t HOST = -1;

struct Dimension {
    int64_t size, stride[2];  // in elements, of the tensor and of its partner
};
struct Entry {  // followed by its dimensions, innermost first
    int64_t device, count, address[2], kind[2], dimensions;
    Dimension *dimension() const { return (Dimension *)(this + 1); }
};
struct Summary {
    int32_t dimensions;
    bool is_usual, is_on_host;
};

// PyTorch's stable C interface, which needs no headers. A handle points to what Python shows as `tensor._cdata`.
using Handle = void *const *;
template <class T> using Getter = int32_t (*)(Handle, T *);
struct Torch {
    Getter<int32_t> layout, dtype, device_type, device_index;
    Getter<int64_t> dim, storage_offset, storage_size;
    Getter<int64_t *> sizes, strides;
    Getter<void *> data_ptr;
};

namespace {

constexpr int32_t STRIDED = 0, CPU = 0, CUDA = 1, DTYPE_CODES = 128;
constexpr int64_t BLOCK = 4096, CHUNK = 64 * BLOCK;  // in bytes: what shares a key, and what a thread takes at a time
constexpr int64_t PREFETCH = 2048, PARALLEL_FROM = 2 * CHUNK, AHEAD = 6, IMPL_BYTES = 192, STREAMS = 4;

Torch torch;
int8_t kind_of_code[DTYPE_CODES];
const float *float8_values;
alignas(64) uint64_t word_keys[2][BLOCK / 8];  // of the even words of a block, and of the odd ones

inline int64_t size_of(int64_t kind) { return kind < FLOAT16 ? 1 << kind : kind < FLOAT32 ? 2 : kind == FLOAT32 ? 4 : kind == FLOAT64 ? 8 : 1; }

inline uint64_t key(uint64_t number) {
    uint64_t mixed = (number + 1) * 0x1E3779B97F4A7C15;
    mixed = (mixed ^ mixed >> 32) * 0x2545F4914F6CDD1D;
    return (mixed ^ mixed >> 32) * 0x3F58476D1CE4E5B9;
}

inline void prefetch(const void *from, int64_t bytes) {
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch((const char *)from + at);
}

// A line of the next few pages, which take turns. Memory serves several streams faster than one.
inline const char *further(const char *line) {
    constexpr uintptr_t GROUP = STREAMS * BLOCK;
    uintptr_t address = (uintptr_t)line, number = address % GROUP / 64;
    return (const char *)(address - address % GROUP + GROUP + number % STREAMS * BLOCK + number / STREAMS * 64);
}

template <class To> inline To read(const void *from) {
    To to;
    std::memcpy(&to, from, sizeof to);
    return to;
}

// ---- Describing

struct View {
    int64_t device = HOST, count = 0, address = 0, kind = RAW8, dim = 0, *sizes = nullptr, *strides = nullptr;
};

// False for what is not an array in the memory of the host or of a CUDA device. One without memory stays empty.
bool look_at(Handle tensor, View &view) {
    int32_t layout = STRIDED, code, type, index = HOST;
    int64_t dim, offset, bytes, count = 1;
    void *address;
    if (torch.layout && torch.layout(tensor, &layout)) return false;  // without that getter, the caller has asked
    if (layout != STRIDED || torch.dtype(tensor, &code) || code >= DTYPE_CODES ||
        kind_of_code[code] < 0 || torch.device_type(tensor, &type) ||
        (type != CPU && (type != CUDA || torch.device_index(tensor, &index))) || torch.dim(tensor, &dim) ||
        torch.sizes(tensor, &view.sizes) || torch.strides(tensor, &view.strides) ||
        torch.storage_offset(tensor, &offset) || torch.storage_size(tensor, &bytes))
        return false;
    int64_t kind = kind_of_code[code], last = offset;
    for (int64_t d = 0; d < dim; d++) count *= view.sizes[d], last += (view.sizes[d] - 1) * view.strides[d];
    if (!count) view.kind = kind;
    if (!count || (last + 1) * size_of(kind) > bytes) return true;
    if (torch.data_ptr(tensor, &address)) return false;
    if ((int64_t)address != offset * size_of(kind))
        view = {index, count, (int64_t)address, kind, dim, view.sizes, view.strides};
    return true;
}

// Merges the dimensions that are contiguous in both, and writes as many as there is room for.
void enter(const View &own, const View &other, Entry &entry, int64_t room) {
    bool paired = own.kind >= FLOAT16 && other.kind >= FLOAT16 && other.address && own.device == other.device &&
                  own.dim == other.dim && std::equal(own.sizes, own.sizes + own.dim, other.sizes);
    entry = {own.device, own.count, {own.address, paired ? other.address : 0}, {own.kind, paired ? other.kind : RAW8}, 0};
    const int64_t *strides = paired ? other.strides : own.strides;
    Dimension open = {1, {1, 1}};
    auto close = [&] {
        if (entry.dimensions < room) entry.dimension()[entry.dimensions] = open;
        entry.dimensions++;
    };
    for (int64_t d = own.dim - 1; d >= 0; d--) {
        if (own.sizes[d] == 1) continue;
        if (own.strides[d] == open.size * open.stride[0] && strides[d] == open.size * open.stride[1]) {
            open.size *= own.sizes[d];
            continue;
        }
        if (open.size > 1) close();
        open = {own.sizes[d], {own.strides[d], strides[d]}};
    }
    close();
}

// ---- One block. Vectors are the compiler's own, so one source serves AVX-512, AVX2 and NEON.

#if defined(__AVX512BW__)
constexpr int64_t VECTOR = 64;
#define X86(name) _mm512_##name
typedef __m512i Register;
typedef __m256i HalfRegister;
#elif defined(__AVX2__) && defined(__F16C__)
constexpr int64_t VECTOR = 32;
#define X86(name) _mm256_##name
typedef __m256i Register;
typedef __m128i HalfRegister;
#else
constexpr int64_t VECTOR = 16;
#endif
constexpr int64_t STEP = 2 * VECTOR;
typedef float Floats __attribute__((vector_size(VECTOR)));
typedef uint64_t Longs __attribute__((vector_size(VECTOR)));
typedef int32_t Words __attribute__((vector_size(VECTOR)));
typedef int16_t Halves __attribute__((vector_size(VECTOR)));

struct Totals {
    uint64_t checksum = 0;
    double sum = 0, squares = 0, peak = 0, dot = 0;

    void add(const Totals &more) {
        checksum += more.checksum, sum += more.sum, squares += more.squares, dot += more.dot;
        if (more.peak > peak || std::isnan(more.peak)) peak = more.peak;
    }
};

inline float from_bits(uint32_t bits) { return read<float>(&bits); }

inline float from_float16(uint32_t bits) {
    uint32_t rest = bits & 0x7FFF;
    float size = rest < 0x400 ? rest * 0x1p-24f : from_bits((rest << 13) + ((rest < 0x7C00 ? 112 : 224) << 23));
    return bits & 0x8000 ? -size : size;
}

inline double value(const char *data, int64_t kind, int64_t at) {
    switch (kind) {
        case FLOAT16: return from_float16(read<uint16_t>(data + 2 * at));
        case BFLOAT16: return from_bits(uint32_t(read<uint16_t>(data + 2 * at)) << 16);
        case FLOAT32: return read<float>(data + 4 * at);
        case FLOAT64: return read<double>(data + 8 * at);
        default: return float8_values[256 * (kind - FLOAT8) + uint8_t(data[at])];
    }
}

// The products of the low halves.
inline Longs widening_product(Longs words, Longs keys) {
#if defined(X86)
    return (Longs)X86(mul_epu32)((Register)words, (Register)keys);
#elif defined(__SSE2__)
    return (Longs)_mm_mul_epu32((__m128i)words, (__m128i)keys);
#else
    return (words & 0xFFFFFFFF) * keys;
#endif
}

// Either half of a vector's worth of 16-bit floats.
template <int kind> inline Floats widened(const char *data, int half) {
    if (kind == BFLOAT16) return (Floats)(half ? read<Words>(data) & -0x10000 : read<Words>(data) << 16);
    data += half * VECTOR / 2;
#if defined(X86)
    return (Floats)X86(cvtph_ps)(read<HalfRegister>(data));
#else
    Floats values;
    for (int lane = 0; lane < VECTOR / 4; lane++) values[lane] = value(data, FLOAT16, lane);
    return values;
#endif
}

template <class Vector> inline Vector larger(Vector a, Vector b) { return a > b ? a : b; }

// By halves, which a compiler may not do to a loop over floats.
template <int bytes, class Lane, class Combine> inline Lane fold(const void *lanes, Combine combine) {
    if constexpr (bytes == sizeof(Lane)) return read<Lane>(lanes);
    else {
        typedef Lane Half __attribute__((vector_size(bytes / 2)));
        Half half = combine(read<Half>(lanes), read<Half>((const char *)lanes + bytes / 2));
        return fold<bytes / 2, Lane>(&half, combine);
    }
}
template <class Lane, class Vector> inline Lane total(Vector lanes) {
    return fold<VECTOR, Lane>(&lanes, [](auto a, auto b) { return a + b; });
}
template <class Lane, class Vector> inline Lane largest(Vector lanes) {
    return fold<VECTOR, Lane>(&lanes, [](auto a, auto b) { return a > b ? a : b; });
}

// Whole steps, in single precision. As integers, magnitudes keep their order, with NaN on top.
template <int kind, bool checksums, bool moments, bool dots> Totals quickly(const char *data, const char *partner, int64_t bytes, bool is_long) {
    Longs checksum = {};
    Words peak32 = {};
    Halves peak16 = {};
    Floats sum[2] = {}, squares[2][2] = {}, dot[2] = {};
    for (int64_t start = 0; start < bytes; start += STEP) {
#pragma GCC unroll 2
        for (int turn = 0; turn < 2; turn++) {
            int64_t at = start + turn * VECTOR;
            if (turn * VECTOR % 64 == 0) {
                __builtin_prefetch(is_long ? further(data + at) : data + at + PREFETCH);
                if (dots) __builtin_prefetch(is_long ? further(partner + at) : partner + at + PREFETCH);
            }
            if (checksums) {
                Longs words = read<Longs>(data + at);
                checksum += widening_product(words, read<Longs>(word_keys[0] + at / 8u)) +
                            widening_product(words >> 32, read<Longs>(word_keys[1] + at / 8u));
            }
            if constexpr (kind == FLOAT32) {
                peak32 = larger(peak32, read<Words>(data + at) & 0x7FFFFFFF);
                Floats values = read<Floats>(data + at);
                if (moments) sum[turn] += values, squares[turn][0] += values * values;
                if (dots) dot[turn] += values * read<Floats>(partner + at);
            } else if constexpr (kind != RAW8) {
                peak16 = larger(peak16, read<Halves>(data + at) & 0x7FFF);
                Floats low = widened<kind>(data + at, 0), high = widened<kind>(data + at, 1);
                if (moments) sum[turn] += low + high, squares[turn][0] += low * low, squares[turn][1] += high * high;
                if (dots) dot[turn] += low * widened<kind>(partner + at, 0) + high * widened<kind>(partner + at, 1);
            }
        }
    }
    Totals found;
    if (checksums) found.checksum = total<uint64_t>(checksum);
    if (kind == FLOAT32) found.peak = from_bits(largest<int32_t>(peak32));
    if (kind == BFLOAT16) found.peak = from_bits(largest<int16_t>(peak16) << 16);
    if (kind == FLOAT16) found.peak = from_float16(largest<int16_t>(peak16));
    if (moments) found.sum = total<float>(sum[0] + sum[1]);
    if (moments) found.squares = total<float>(squares[0][0] + squares[0][1] + squares[1][0] + squares[1][1]);
    if (dots) found.dot = total<float>(dot[0] + dot[1]);
    return found;
}

using Kernel = Totals (*)(const char *, const char *, int64_t, bool);

template <int kind, bool checksums> Kernel kernel_for(bool moments, bool dots) {
    return dots ? quickly<kind, checksums, true, true> : moments ? quickly<kind, checksums, true, false> : quickly<kind, checksums, false, false>;
}
template <bool checksums> Kernel kernel_for(int64_t kind, bool moments, bool dots) {
    return kind == FLOAT32    ? kernel_for<FLOAT32, checksums>(moments, dots)
           : kind == BFLOAT16 ? kernel_for<BFLOAT16, checksums>(moments, dots)
           : kind == FLOAT16  ? kernel_for<FLOAT16, checksums>(moments, dots)
                              : quickly<RAW8, checksums, false, false>;
}

// In double precision, for any kinds.
Totals carefully(const Entry &entry, const char *data, const char *partner, int64_t count) {
    Totals found;
    for (int64_t at = 0; at < count; at++) {
        double own = value(data, entry.kind[0], at);
        found.add({0, own, own * own, std::fabs(own), partner ? own * value(partner, entry.kind[1], at) : 0});
    }
    return found;
}

// ---- Walking tensors

template <class Element> void gather(const Entry &entry, int side, int64_t first, int64_t count, char *into) {
    const Dimension *dimension = entry.dimension();
    while (count) {
        int64_t offset = 0, rest = first, stride = dimension[0].stride[side];
        for (int64_t d = 0; d < entry.dimensions; d++)
            offset += rest % dimension[d].size * dimension[d].stride[side], rest /= dimension[d].size;
        int64_t run = std::min(count, dimension[0].size - first % dimension[0].size);
        const char *from = (const char *)entry.address[side] + offset * sizeof(Element);
        if (stride == 1) std::memcpy(into, from, run * sizeof(Element));
        else
            for (int64_t at = 0; at < run; at++)
                std::memcpy(into + at * sizeof(Element), from + at * stride * sizeof(Element), sizeof(Element));
        first += run, count -= run, into += run * sizeof(Element);
    }
}

// Elements in logical order, with zeros up to a whole step: where they lie if possible, or else in the buffer.
inline const char *elements(const Entry &entry, int side, int64_t first, int64_t count, char *buffer) {
    int64_t size = size_of(entry.kind[side]), bytes = count * size;
    if (entry.dimensions == 1 && entry.dimension()->stride[side] == 1 && bytes % STEP == 0)
        return (const char *)entry.address[side] + first * size;
    std::memset(buffer + bytes, 0, STEP);
    (size == 1 ? gather<uint8_t> : size == 2 ? gather<uint16_t> : size == 4 ? gather<uint32_t> : gather<uint64_t>)(entry, side, first, count, buffer);
    return buffer;
}

Totals scan_chunk(const Entry &entry, int64_t chunk, int wanted) {
    alignas(64) char buffer[BLOCK + STEP], partner_buffer[8 * BLOCK + STEP];
    int64_t kind = entry.kind[0], size = size_of(kind), end = std::min(entry.count * size, (chunk + 1) * CHUNK);
    bool measured = wanted & (PEAKS | MOMENTS) && kind >= FLOAT16, paired = wanted & MOMENTS && entry.address[1];
    bool quick = measured && kind <= FLOAT32 && (!paired || entry.kind[1] == kind);
    Kernel kernel = (wanted & CHECKSUMS ? kernel_for<true> : kernel_for<false>)(quick ? kind : RAW8, wanted & MOMENTS, paired);
    Totals totals;
    if (!measured && !(wanted & CHECKSUMS)) return totals;
    for (int64_t start = chunk * CHUNK, shift = __builtin_ctz(size); start < end; start += BLOCK) {
        int64_t bytes = std::min(BLOCK, end - start), first = start >> shift, count = bytes >> shift;
        const char *data = elements(entry, 0, first, count, buffer);
        const char *partner = paired ? elements(entry, 1, first, count, partner_buffer) : nullptr;
        Totals found = kernel(data, partner, bytes, start + 2 * STREAMS * BLOCK <= entry.count * size);
        uint64_t checksum = found.checksum * (key(BLOCK / 4 + start / BLOCK) | 1);
        // Beyond these sizes, squares overflow or vanish in single precision. A NaN needs no second look.
        bool is_extreme = found.peak > 0x1p56 || (found.peak > 0 && found.peak < 0x1p-50) ||
                          (!std::isfinite(found.dot) && !std::isnan(found.peak));
        if (measured && (!quick || (wanted & MOMENTS && is_extreme))) found = carefully(entry, data, partner, count);
        found.checksum = checksum;
        totals.add(found);
    }
    return totals;
}

inline Entry &entry_at(char *table, int64_t room, int64_t index) {
    return *(Entry *)(table + index * (sizeof(Entry) + room * sizeof(Dimension)));
}

}  // namespace

extern "C" void llmft_start(const Torch *functions, const int8_t *kinds, const float *values) {
    torch = *functions, float8_values = values;
    std::memcpy(kind_of_code, kinds, DTYPE_CODES);
    for (int word = 0; word < BLOCK / 4; word++) word_keys[word % 2][word / 2] = key(word) >> 32 | 1;
}

// Reads one word from within each of these Python objects, such as `tensor._cdata`, or 0 for `none`.
extern "C" void llmft_fields(const char *const *objects, int64_t count, int64_t offset, const char *none, void **words) {
    for (int64_t index = 0; index < count; index++)
        words[index] = objects[index] == none ? nullptr : read<void *>(objects[index] + offset);
}

extern "C" void llmft_versions(int64_t (*version_of)(Handle), Handle tensors, int64_t count, int64_t *versions) {
    for (int64_t index = 0; index < count; index++) {
        if (index + AHEAD < count) prefetch(tensors[index + AHEAD], IMPL_BYTES);
        try {
            versions[index] = version_of(tensors + index);
        } catch (...) {  // a tensor from inference mode has none
            versions[index] = 0;
        }
    }
}

extern "C" Summary llmft_describe(Handle tensors, Handle partners, int64_t count, char *table, int64_t room) {
    Summary summary = {0, true, true};
    for (int64_t index = 0; index < count; index++) {
        // After a pass these are cold, and waiting for each in turn would take longer than all the rest.
        if (index + AHEAD < count) {
            prefetch(tensors[index + AHEAD], IMPL_BYTES);
            if (partners) prefetch(partners[index + AHEAD], IMPL_BYTES);
        }
        View own, other;
        summary.is_usual = tensors[index] && look_at(tensors + index, own) && (!partners || !partners[index] || look_at(partners + index, other));
        if (!summary.is_usual) break;
        Entry &entry = entry_at(table, room, index);
        enter(own, other, entry, room);
        summary.dimensions = std::max<int32_t>(summary.dimensions, entry.dimensions);
        summary.is_on_host &= entry.device == HOST;
    }
    return summary;
}

// Writes five rows of `count` results. Chunks are added up in order, so the threads have no say in the sums.
extern "C" void llmft_scan(char *table, int64_t count, int64_t room, int wanted, int threads, double *results) {
    struct Job {
        int64_t index, chunk;
        Totals totals;
    };
    std::vector<Job> jobs;
    jobs.reserve(count);
    int64_t all_bytes = 0;
    for (int64_t index = 0; index < count; index++) {
        const Entry &entry = entry_at(table, room, index);
        int64_t bytes = entry.count * size_of(entry.kind[0]);
        for (int64_t chunk = 0; chunk * CHUNK < bytes; chunk++) jobs.push_back({index, chunk, {}});
        all_bytes += bytes;
    }
    auto run = [&](Job &job) { job.totals = scan_chunk(entry_at(table, room, job.index), job.chunk, wanted); };
    if (threads > 1 && all_bytes >= PARALLEL_FROM) {
#pragma omp parallel for schedule(dynamic) num_threads(threads)
        for (size_t at = 0; at < jobs.size(); at++) run(jobs[at]);
    } else {
        for (Job &job : jobs) {
            if (job.index + 1 < count) {  // a small tensor has ended before the processor thinks of fetching ahead
                const Entry &next = entry_at(table, room, job.index + 1);
                for (int64_t address : next.address)
                    if (address) prefetch((const void *)address, std::min(PREFETCH, next.count * size_of(next.kind[0])));
            }
            run(job);
        }
    }
    auto job = jobs.begin();
    for (int64_t index = 0; index < count; index++) {
        const Entry &entry = entry_at(table, room, index);
        Totals totals;
        if (wanted & CHECKSUMS) totals.checksum = entry.count * size_of(entry.kind[0]) * (key(0) | 1);
        for (; job != jobs.end() && job->index == index; job++) totals.add(job->totals);
        std::memcpy(results + index, &totals.checksum, 8);
        results[count + index] = wanted & MOMENTS ? totals.sum : 0;
        results[2 * count + index] = wanted & MOMENTS ? totals.squares : 0;
        results[3 * count + index] = wanted & PEAKS ? totals.peak : 0;
        results[4 * count + index] = totals.dot;
    }
}

// Of one tensor. Negative unless it is an array of floats in host memory.
extern "C" double llmft_peak(void *tensor, int threads) {
    constexpr int64_t ROOM = 8;
    alignas(Entry) char table[sizeof(Entry) + ROOM * sizeof(Dimension)];
    Summary summary = llmft_describe(&tensor, nullptr, 1, table, ROOM);
    if (!summary.is_usual || !summary.is_on_host || summary.dimensions > ROOM || entry_at(table, ROOM, 0).kind[0] < FLOAT16)
        return -1;
    double results[5];
    llmft_scan(table, 1, ROOM, PEAKS, threads, results);
    return results[3];
}
