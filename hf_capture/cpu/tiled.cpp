// out[m][n] = the dot product of rows[m] and weight[n], plus bias[n]. Built for the processor that runs it.
//
// Sums are in float32. The weight is read once, and its next part is fetched while this one is multiplied.
// No header of torch's is included, so that a build takes seconds.

#include <omp.h>

#include <algorithm>
#include <cstring>
#include <memory>
#include <type_traits>

#if defined(__AVX512F__)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif
// A tile's sums, its three vectors of weights and one input all stay in registers.
constexpr int TILE_VECTORS = 3, TILE_ROWS = REGISTERS / 4;
// Up to this many rows do not repay packing the weight.
constexpr int FEW_ROWS = 16;
// A panel of packed weights, and the rows that it is multiplied with, stay in a core's cache.
constexpr int PANEL_OUTPUTS = TILE_VECTORS * LANES, PANEL_WORDS = 256, BLOCK_ROWS = 256;

using Size = long long;
using BFloat16 = unsigned short;
typedef float Vector __attribute__((vector_size(4 * LANES)));
// A word holds one float32 or two bfloat16.
typedef unsigned Words __attribute__((vector_size(4 * LANES)));
typedef BFloat16 Halves __attribute__((vector_size(2 * LANES)));
typedef float Quad __attribute__((vector_size(16), may_alias));
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

// `Given` is the type that is multiplied, and `Stored` the type of the tensors.
template <typename Given, typename Stored>
struct Product {
    const Given* rows;
    const Stored *weight, *bias;
    Stored* out;
    Size count, width, outputs;
};

template <typename Given>
constexpr int PER_WORD = 4 / sizeof(Given);

// Only `count` numbers are read. The rest are zero.
template <typename Loaded, typename Stored>
INLINE Loaded read(const Stored* from, Size count) {
    Loaded loaded = {};
    if (count >= Size(sizeof loaded / sizeof *from))
        std::memcpy(&loaded, from, sizeof loaded);
    else if (count > 0)
        std::memcpy(&loaded, from, count * sizeof *from);
    return loaded;
}

template <typename Given, typename Stored>
INLINE Words load(const Stored* from, Size count) {
    if constexpr (std::is_same_v<Given, Stored>)
        return read<Words>(from, count);
    else
        return __builtin_convertvector(read<Halves>(from, count), Words) << 16;
}

template <typename Given>
INLINE Vector multiply_add(Vector sums, Words left, Words right) {
    if constexpr (std::is_same_v<Given, float>) return sums + Vector(left) * Vector(right);
#ifdef __AVX512BF16__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(left), "v"(right));
#endif
    return sums;
}

// Adds the bias to `count` sums of row `m`, and stores them from output `n` on.
template <typename Given, typename Stored>
INLINE void finish(const Product<Given, Stored>& product, Vector sums, Size m, Size n, Size count) {
    if (product.bias) sums += Vector(load<float>(product.bias + n, count));
    Stored* out = product.out + m * product.outputs + n;
    const auto write = [&](auto values) {
        count >= LANES ? std::memcpy(out, &values, sizeof values) : std::memcpy(out, &values, count * sizeof *out);
    };
    if constexpr (std::is_same_v<Stored, float>) {
        write(sums);
    } else {
        // To the nearest, and a tie to even. Rounding could turn a NaN into a number.
        const Words bits = Words(sums), rounded = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
        write(__builtin_convertvector(sums == sums ? rounded : 0x7FC0, Halves));
    }
}

// Calls `tile(rows, first)` for as many full tiles as fit, and then for smaller ones.
template <int ROWS = TILE_ROWS, typename Tile>
INLINE void for_tiles(Size first, Size end, Tile tile) {
    for (; first + ROWS <= end; first += ROWS) tile(std::integral_constant<int, ROWS>(), first);
    if constexpr (ROWS > 1) for_tiles<ROWS / 2>(first, end, tile);
}

// A few rows: dot products with the weight where it lies.

INLINE float total(Vector sums) {
    Quad quad = {};
    UNROLLED for (int part = 0; part < LANES / 4; part++) quad += ((Quad*)&sums)[part];
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

template <int ROWS, typename Given, typename Stored>
static void dot_tile(const Product<Given, Stored>& product, Size m, Size n, Vector* totals, int lane) {
    constexpr int STEP = LANES * PER_WORD<Given>;
    const Size width = product.width;
    const Given* rows = product.rows + m * width;
    const Stored *weights[TILE_VECTORS], *next = product.weight + (n + TILE_VECTORS) * width;
    for (int j = 0; j < TILE_VECTORS; j++) weights[j] = product.weight + std::min(n + j, product.outputs - 1) * width;
    Vector sums[ROWS][TILE_VECTORS] = {};
    const auto step = [&](Size k, Size count) __attribute__((always_inline)) {
        Words held[TILE_VECTORS];
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            __builtin_prefetch(next + TILE_VECTORS * k + j * STEP);
            held[j] = load<Given>(weights[j] + k, count);
        }
        UNROLLED for (int i = 0; i < ROWS; i++) {
            Words row = load<Given>(rows + i * width + k, count);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = multiply_add<Given>(sums[i][j], row, held[j]);
        }
    };
    const Size whole = width - width % STEP;
    if (whole < width) step(whole, width - whole);
    for (Size k = 0; k < whole; k += STEP) step(k, STEP);
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) totals[m + i][lane + j] = total(sums[i][j]);
}

template <typename Given, typename Stored>
static void by_dots(const Product<Given, Stored>& product) {
    constexpr int GROUP = LANES - LANES % TILE_VECTORS;
    Vector totals[FEW_ROWS] = {};
#pragma omp for schedule(static) nowait
    for (Size n = 0; n < product.outputs; n += GROUP) {
        const Size outputs = std::min<Size>(GROUP, product.outputs - n);
        for (int lane = 0; lane < outputs; lane += TILE_VECTORS)
            for_tiles(0, product.count, [&](auto rows, Size m) { dot_tile<rows>(product, m, n + lane, totals, lane); });
        for (Size m = 0; m < product.count; m++) finish(product, totals[m], m, n, outputs);
    }
}

// Many rows: a panel of the weight is packed with outputs along the lanes.

using Line = Words[TILE_VECTORS];

INLINE void transpose(Words (&square)[LANES]) {
    Words first_halves;
    UNROLLED for (int lane = 0; lane < LANES; lane++) first_halves[lane] = lane / 2 + lane % 2 * LANES;
    UNROLLED for (int round = 1; round < LANES; round *= 2) {
        Words zipped[LANES];
        UNROLLED for (int i = 0; i < LANES; i++)
            zipped[i] = __builtin_shuffle(square[i / 2], square[i / 2 + LANES / 2], first_halves + i % 2 * LANES / 2);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = zipped[i];
    }
}

template <typename Given, typename Stored>
static void pack_rows(const Product<Given, Stored>& product, Size n, Size k, Size words, Line* panel) {
    constexpr int STEP = LANES * PER_WORD<Given>;
    for (int j = 0; j < TILE_VECTORS; j++, n += LANES)
        for (Size word = 0, at = k; word < words; word += LANES, at += STEP) {
            const Stored* corner = product.weight + n * product.width + at;
            Words square[LANES];
            if (n + LANES <= product.outputs && at + STEP <= product.width) {
                UNROLLED for (int i = 0; i < LANES; i++) square[i] = load<Given>(corner + i * product.width, STEP);
            } else {
                for (int i = 0; i < LANES; i++)
                    square[i] = load<Given>(corner + i * product.width, n + i < product.outputs ? product.width - at : 0);
            }
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) panel[word + i][j] = square[i];
        }
}

template <typename Given, typename Stored>
static void pack_columns(const Product<Given, Stored>& product, Size n, Size k, Size words, Line* panel, Size ahead = 0) {
    for (Size word = 0; word < words; word++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) {
            const Stored* from = product.weight + (k + word * PER_WORD<Given>) * product.outputs + n + j * LANES;
            const Size count = product.outputs - n - j * LANES;
            for (int half = 0; ahead && half < PER_WORD<Given>; half++)
                __builtin_prefetch(from + ahead + half * product.outputs, 0, 2);
            panel[word][j] = load<float>(from, count);
            if (PER_WORD<Given> == 2) panel[word][j] = panel[word][j] >> 16 | load<float>(from + product.outputs, count);
        }
}

template <int ROWS, typename Given>
static void panel_tile(const Given* rows, Size width, const Line* panel, Size words, bool is_first, Vector* totals,
                       const char* next = nullptr, Size next_step = 0) {
    Vector sums[ROWS][TILE_VECTORS] = {};
    for (Size word = 0; word < words; word++, next += next_step) {
        if (next_step) __builtin_prefetch(next, 0, 2);
        UNROLLED for (int i = 0; i < ROWS; i++) {
            const Words row = Words{} + read<unsigned>(rows + i * width + word * PER_WORD<Given>, 2);
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++)
                sums[i][j] = multiply_add<Given>(sums[i][j], row, panel[word][j]);
        }
    }
    UNROLLED for (int i = 0; i < ROWS; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++, totals++) *totals = is_first ? sums[i][j] : *totals + sums[i][j];
}

template <typename Given, typename Stored>
static void finish_panel(const Product<Given, Stored>& product, const Vector* totals, Size first, Size rows, Size n) {
    for (Size m = 0; m < rows; m++)
        for (Size j = 0, at = n; j < TILE_VECTORS && at < product.outputs; j++, at += LANES)
            finish(product, totals[m * TILE_VECTORS + j], first + m, at, product.outputs - at);
}

template <typename Given, typename Stored>
static void by_panels(const Product<Given, Stored>& product, bool is_transposed) {
    constexpr int DEPTH = PANEL_WORDS * PER_WORD<Given>;
    const Size width = product.width, outputs = product.outputs;
    Line panel[PANEL_WORDS];
    Vector totals[BLOCK_ROWS * TILE_VECTORS];
#pragma omp for schedule(static) collapse(2) nowait
    for (Size first = 0; first < product.count; first += BLOCK_ROWS)
        for (Size n = 0; n < outputs; n += PANEL_OUTPUTS) {
            const Size rows = std::min<Size>(BLOCK_ROWS, product.count - first);
            for (Size k = 0; k < width; k += DEPTH) {
                const Size words = std::min<Size>(DEPTH, width - k) / PER_WORD<Given>, after = n + PANEL_OUTPUTS;
                is_transposed ? pack_columns(product, n, k, words, panel) : pack_rows(product, n, k, words, panel);
                for_tiles(0, rows, [&](auto tile_rows, Size m) {
                    // Each of the first tiles fetches a share of the next outputs' weights.
                    const Size share = m / TILE_ROWS % TILE_VECTORS;
                    const Size next = is_transposed
                        ? k * outputs + after + share * LANES
                        : after * width + k * PANEL_OUTPUTS + share * words * PER_WORD<Given> * LANES;
                    const Size step = (is_transposed ? outputs : LANES) * PER_WORD<Given> * sizeof(Stored);
                    panel_tile<tile_rows>(product.rows + (first + m) * width + k, width, panel, words, k == 0,
                                          totals + m * TILE_VECTORS, (const char*)(product.weight + next), step);
                });
            }
            finish_panel(product, totals, first, rows, n);
        }
}

// A few rows, and a weight that is stored as [inputs, outputs]: shallow panels side by side read it nearly in order.
template <typename Given, typename Stored>
static void by_bands(const Product<Given, Stored>& product) {
    constexpr int WORDS = 8, DEPTH = WORDS * PER_WORD<Given>;
    const Size width = product.width, outputs = product.outputs, count = product.count;
    const Size panels = (outputs + PANEL_OUTPUTS - 1) / PANEL_OUTPUTS, threads = omp_get_num_threads();
    const Size start = panels * omp_get_thread_num() / threads, end = panels * (omp_get_thread_num() + 1) / threads;
    const std::unique_ptr<Vector[]> totals(new Vector[(end - start) * count * TILE_VECTORS]);
    Line panel[WORDS];
    for (Size k = 0; k < width; k += DEPTH)
        for (Size at = start; at < end; at++) {
            const Size words = std::min<Size>(DEPTH, width - k) / PER_WORD<Given>, n = at * PANEL_OUTPUTS;
            Vector* sums = &totals[(at - start) * count * TILE_VECTORS];
            pack_columns(product, n, k, words, panel, DEPTH * outputs);
            for_tiles(0, count, [&](auto rows, Size m) {
                panel_tile<rows>(product.rows + m * width + k, width, panel, words, k == 0, sums + m * TILE_VECTORS);
            });
            if (k + DEPTH >= width) finish_panel(product, sums, 0, count, n);
        }
}

template <typename Given, typename Stored>
static void run(const Product<Given, Stored>& product, bool is_transposed, Size threads) {
#pragma omp parallel num_threads(threads)
    product.count > FEW_ROWS ? by_panels(product, is_transposed) : is_transposed ? by_bands(product) : by_dots(product);
}

extern "C" void tiled_product(const void* rows, const void* weight, const void* bias, void* out, Size threads, Size count,
                              Size width, Size outputs, Size is_bfloat16, Size is_transposed) {
    const auto run_on = [&](auto* given, auto* stored) {
        using Given = std::remove_const_t<std::remove_pointer_t<decltype(given)>>;
        using Stored = std::remove_pointer_t<decltype(stored)>;
        run<Given, Stored>({given, (const Stored*)weight, (const Stored*)bias, stored, count, width, outputs},
                           is_transposed, threads);
    };
    if (!is_bfloat16) return run_on((const float*)rows, (float*)out);
#ifdef __AVX512BF16__
    if (width % 2 == 0) return run_on((const BFloat16*)rows, (BFloat16*)out);
#endif
    const std::unique_ptr<float[]> widened(new float[count * width]);
    for (Size index = 0; index < count * width; index++) {
        const unsigned bits = unsigned(((const BFloat16*)rows)[index]) << 16;
        std::memcpy(&widened[index], &bits, 4);
    }
    run_on(widened.get(), (BFloat16*)out);
}
