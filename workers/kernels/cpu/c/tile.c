// Part of kernels.c: vectors, and the register tile that does the arithmetic of matmuls and of attention.

#include <math.h>
#include <omp.h>
#include <stdint.h>
#include <string.h>

// A tile's sums, one row of its panel and one number of x fill the registers: 32 with AVX-512, else 16.
#if defined(__AVX512F__)
#pragma GCC target("prefer-vector-width=512")  // GCC would give plain loops 256 bits on Intel's processors.
enum { LANES = 16, VECTORS = 3, TILE_ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, VECTORS = 2, TILE_ROWS = 6 };
#else
enum { LANES = 4, VECTORS = 2, TILE_ROWS = 6 };
#endif
enum {
    PANEL = VECTORS * LANES,  // A tile's columns.
    LINE = 16,                // Floats in a cache line.
    TURN = 2,                 // Terms that each turn of a tile's loop adds.
    FAR = 512,                // Words of a panel that one row fetches ahead from memory.
};

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef uint32_t words __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t picks __attribute__((vector_size(4 * LANES)));
typedef int64_t i64;
#define INLINE static inline __attribute__((always_inline))
#define APART static __attribute__((noinline, noclone))  // Built once, so every caller gets the same bits.
#define ALIGNED __attribute__((aligned(64)))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }
INLINE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }  // NaN stays.

// Within 2e-7 of expf, and vectorisable. It gives 0 below -60, which keeps slow subnormals out of later sums.
INLINE float exponential(float x) {
    float clamped = x > 88 ? 88 : x;
    union { float value; uint32_t bits; } shifted = {clamped * 1.44269504f + 0x1.8p23f}, power;
    float n = shifted.value - 0x1.8p23f, r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    power.bits = (shifted.bits + 127) << 23;
    return x < -60 ? 0 : (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)))) * power.value;
}

INLINE float silu(float x) { return x / (1 + exponential(-x)); }

INLINE float sum_of_lanes(vec x) {
    picks lane;
    UNROLLED for (int l = 0; l < LANES; l++) lane[l] = l;
    UNROLLED for (int stage = 0; stage < __builtin_ctz(LANES); stage++) x += __builtin_shuffle(x, lane ^ 1 << stage);
    return x[0];
}

INLINE void transpose(vec rows[LANES]) {
    picks lane;
    UNROLLED for (int l = 0; l < LANES; l++) lane[l] = l;
    UNROLLED for (int stage = 0; stage < __builtin_ctz(LANES); stage++) {
        int far = LANES / 2 >> stage;  // Squares of this size change places across the diagonal.
        picks upper = lane + (((lane & far) != 0) & (LANES - far));
        UNROLLED for (int r = 0; r < LANES; r++)
            if (!(r & far)) {
                vec above = rows[r], below = rows[r + far];
                rows[r] = __builtin_shuffle(above, below, upper);
                rows[r + far] = __builtin_shuffle(above, below, upper + far);
            }
    }
}

// out[row][:] = start[row][:] + sum over k of x[row][k] * panel[k][:]. Strides count floats.
typedef struct {
    float *out;
    const float *start, *x, *panel;
    i64 out_stride, start_stride, row_stride, k_stride, panel_stride, depth;
} Tile;

// Memory to fetch while tiles compute. Each turn fetches `lines` cache lines, and moves on by `share` floats for each
// of the tile's rows. With a `lead`, it also fetches the panel so many rows ahead. `lines` and `lead` are constants.
typedef struct { const float *at; i64 share; int lines, lead; } Ahead;

INLINE void add_term(int rows, int vectors, vec sums[][VECTORS], Tile t, i64 k) {
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] += t.x[r * t.row_stride + k * t.k_stride] * ((const vec *)(t.panel + k * t.panel_stride))[v];
}

// `rows` and `vectors` must be constants where it is called, so that the sums stay in registers.
INLINE void multiply(int rows, int vectors, Tile t, i64 first, Ahead *ahead) {
    vec sums[8][VECTORS];
    const float *next = ahead->at;
    t.x += first * t.row_stride;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = ((const vec *)(t.start + (first + r) * t.start_stride))[v];
    i64 k = 0, step = rows * ahead->share;
    if (t.depth % TURN) add_term(rows, vectors, sums, t, k++);  // After the loop, it would cost GCC registers.
    for (; k < t.depth; k += TURN, next += step) {
        UNROLLED for (int line = 0; line < ahead->lines; line++) __builtin_prefetch(next + line * LINE);
        UNROLLED for (int at = 0; at < TURN * PANEL; at += LINE)
            if (ahead->lead) __builtin_prefetch(t.panel + (k + ahead->lead) * t.panel_stride + at);
        UNROLLED for (int term = 0; term < TURN; term++) add_term(rows, vectors, sums, t, k + term);
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) ((vec *)(t.out + (first + r) * t.out_stride))[v] = sums[r][v];
    ahead->at = next;
}

// The same for any number of rows. A tile needs eight sums or more to keep the multipliers busy.
INLINE void multiply_rows(i64 rows, int vectors, Tile t, Ahead *ahead) {
    i64 r = 0;
#define TILES(n, condition) for (; (condition) && rows - r >= n; r += n) multiply(n, vectors, t, r, ahead)
    TILES(8, vectors == 1 || TILE_ROWS == 8);
    TILES(6, TILE_ROWS == 6 && rows - r != 8);
    TILES(4, 1);
    TILES(2, 1);
    TILES(1, 1);
}
