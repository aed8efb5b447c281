// out[m][n] = the dot product of rows[m] and weight[n], in float32. Built for the processor that runs it.
//
// BLAS first copies the weight into a layout of its own, which a few rows do not repay. This reads it once, in place.
// It includes no header of torch's, so it builds in about a second.

#if defined(__AVX512F__)
constexpr int LANES = 16;
#elif defined(__AVX__)
constexpr int LANES = 8;
#else
constexpr int LANES = 4;
#endif
// A tile's 12 sums, its 3 weights and one input fill the 16 registers that every vector unit has.
constexpr int TILE_OUTPUTS = 3, TILE_ROWS = 4;
// This many rows stay in a core's cache while the weight goes by.
constexpr int BLOCK_ROWS = 64;

using Size = long long;
using BFloat16 = unsigned short;
typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

static inline float total(Vector sums) {
    Quad quad = {};
    for (int part = 0; part < LANES / 4; part++) quad += ((Quad*)&sums)[part];
    return (quad[0] + quad[2]) + (quad[1] + quad[3]);
}

template <int ROWS, int OUTPUTS, typename Stored>
static inline void tile(const float* rows, const float* weight, const Stored* next, float* out, Size width, Size outputs) {
    Vector sums[ROWS][OUTPUTS] = {};
    const Size whole = width - width % LANES;
    for (Size k = 0; k < whole; k += LANES) {
        __builtin_prefetch(next + OUTPUTS * k, 0, 2);
        __builtin_prefetch(next + OUTPUTS * k + 2 * LANES, 0, 2);
        Vector held[OUTPUTS];
        for (int n = 0; n < OUTPUTS; n++) held[n] = *(const Vector*)(weight + n * width + k);
        for (int m = 0; m < ROWS; m++) {
            const Vector row = *(const Vector*)(rows + m * width + k);
            for (int n = 0; n < OUTPUTS; n++) sums[m][n] += row * held[n];
        }
    }
#pragma GCC unroll 4
    for (int m = 0; m < ROWS; m++)
#pragma GCC unroll 4
        for (int n = 0; n < OUTPUTS; n++) out[m * outputs + n] = total(sums[m][n]);
    for (Size k = whole; k < width; k++)
        for (int m = 0; m < ROWS; m++)
            for (int n = 0; n < OUTPUTS; n++) out[m * outputs + n] += rows[m * width + k] * weight[n * width + k];
}

static inline const float* widened(const float* stored, Size, float*) { return stored; }

static inline const float* widened(const BFloat16* stored, Size count, float* scratch) {
    for (Size index = 0; index < count; index++) {
        const unsigned bits = unsigned(stored[index]) << 16;
        __builtin_memcpy(scratch + index, &bits, 4);
    }
    return scratch;
}

template <int OUTPUTS, typename Stored>
static void strip(const float* rows, const Stored* stored, float* out, Size count, Size width, Size outputs, float* scratch) {
    const float* weight = widened(stored, OUTPUTS * width, scratch);
    const Stored* next = stored + OUTPUTS * width;
    Size m = 0;
    for (; m + TILE_ROWS <= count; m += TILE_ROWS)
        tile<TILE_ROWS, OUTPUTS>(rows + m * width, weight, next, out + m * outputs, width, outputs);
    for (; m < count; m++) tile<1, OUTPUTS>(rows + m * width, weight, next, out + m * outputs, width, outputs);
}

template <typename Stored>
static void product(const float* rows, const Stored* weight, float* out, Size count, Size width, Size outputs, Size threads) {
#pragma omp parallel num_threads(threads)
    {
        Vector* scratch = new Vector[TILE_OUTPUTS * width / LANES + 1];
        for (Size m = 0; m < count; m += BLOCK_ROWS) {
            const Size block = count - m < BLOCK_ROWS ? count - m : BLOCK_ROWS;
            const float* given = rows + m * width;
#pragma omp for schedule(static) nowait
            for (Size n = 0; n < outputs; n += TILE_OUTPUTS) {
                float* corner = out + m * outputs + n;
                if (n + TILE_OUTPUTS <= outputs)
                    strip<TILE_OUTPUTS>(given, weight + n * width, corner, block, width, outputs, (float*)scratch);
                else
                    for (Size last = 0; n + last < outputs; last++)
                        strip<1>(given, weight + (n + last) * width, corner + last, block, width, outputs, (float*)scratch);
            }
        }
        delete[] scratch;
    }
}

extern "C" void tiled_product(
    const float* rows, const void* weight, float* out, Size count, Size width, Size outputs, Size threads, Size is_bfloat16
) {
    if (is_bfloat16)
        product(rows, (const BFloat16*)weight, out, count, width, outputs, threads);
    else
        product(rows, (const float*)weight, out, count, width, outputs, threads);
}
