// The CPU's float32 kernels. compiled.py calls them, and reference.py says what each computes.
//
// One register tile, `multiply`, does the arithmetic of attention and of products of several rows. The rest is
// plain loops. Every sum runs in an order that no other row or thread affects.

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
enum { LANES = 16 };
#elif defined(__AVX__)
enum { LANES = 8 };
#else
enum { LANES = 4 };
#endif
enum {
    PANEL = 2 * LANES,  // A tile's columns.
    TILE_ROWS = 6,      // With two vectors each, their sums and the operands fill 16 registers.
    FEW = 4,            // Up to so many queries would leave most lanes idle, if each had one.
    RUN = 16,           // Keys between two updates of the softmax.
    LINE = 16,          // Floats in a cache line.
    SHARED = 8192,      // Fewer floats than this are not worth waking other threads for.
};

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t picks __attribute__((vector_size(4 * LANES)));
typedef int64_t i64;
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE i64 min(i64 a, i64 b) { return a < b ? a : b; }

// Within 2e-7 of expf, and vectorisable. It gives 0 below -60, which keeps slow subnormals out of later sums.
INLINE float exponential(float x) {
    float clamped = x > 88 ? 88 : x;
    union { float value; uint32_t bits; } shifted = {clamped * 1.44269504f + 0x1.8p23f}, power;
    float n = shifted.value - 0x1.8p23f, r = clamped - n * 0.693359375f + n * 2.12194440e-4f;
    float tail = 1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)));
    power.bits = (shifted.bits + 127) << 23;
    return x < -60 ? 0 : (1 + r * (1 + r * (1 / 2.f + r * (1 / 6.f + r * tail)))) * power.value;
}

// Memory to fetch while a tile computes: `step` more floats of it at each turn of the loop.
typedef struct { const float *at; i64 step; } Ahead;

// out[row][:] += sum over k of x[row * row_stride + k * k_stride] * panel[k * panel_stride + :]
// `rows` and `vectors` must be constants where it is called, so that the sums stay in registers.
INLINE void multiply(int rows, int vectors, float out[][PANEL], const float *x, i64 row_stride, i64 k_stride,
                     const float *panel, i64 panel_stride, i64 depth, Ahead *ahead) {
    vec sums[8][2];
    const float *next = ahead->at;
    i64 step = ahead->step;
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = ((vec *)out[r])[v];
    for (i64 k = 0; k < depth; k++, next += step) {
        UNROLLED for (int line = 0; line < PANEL; line += LINE) __builtin_prefetch(next + line, 0, 2);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] += x[r * row_stride + k * k_stride] * ((const vec *)(panel + k * panel_stride))[v];
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) ((vec *)out[r])[v] = sums[r][v];
    ahead->at = next;
}

// The same for any number of rows. A tile needs eight sums or more to keep the multipliers busy.
INLINE void multiply_rows(i64 rows, int vectors, float out[][PANEL], const float *x, i64 row_stride, i64 k_stride,
                          const float panel[][PANEL], i64 depth, Ahead *ahead) {
    i64 r = 0;
#define TILES(n, condition) \
    for (; rows - r >= n && (condition); r += n) \
        multiply(n, vectors, out + r, x + r * row_stride, row_stride, k_stride, panel[0], PANEL, depth, ahead)
    TILES(8, vectors == 1);
    TILES(TILE_ROWS, rows - r != 8);
    TILES(4, 1);
    TILES(2, 1);
    TILES(1, 1);
}

int panel_width(void) { return PANEL; }

// One row waits only for memory, which gives a core more when it reads in several places at once.
static void product_of_row(float *out, const float *x, const float *weight, const float *bias, i64 depth, i64 width) {
    enum { STREAMS = 3 };
    i64 panels = (width + PANEL - 1) / PANEL, stride = (panels + STREAMS - 1) / STREAMS;
#pragma omp parallel for schedule(static)
    for (i64 first = 0; first < stride; first++) {
        float rows[STREAMS][PANEL] = {0};
        i64 columns[STREAMS];
        vec sums[STREAMS][2];
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            i64 panel = first + s * stride;
            columns[s] = (panel < panels ? panel : first) * PANEL;  // A spare stream repeats the first.
            if (bias) memcpy(rows[s], bias + columns[s], min(PANEL, width - columns[s]) * sizeof *out);
            UNROLLED for (int v = 0; v < 2; v++) sums[s][v] = ((vec *)rows[s])[v];
        }
        for (i64 k = 0; k < depth; k++)
            UNROLLED for (int s = 0; s < STREAMS; s++)
                UNROLLED for (int v = 0; v < 2; v++)
                    sums[s][v] += x[k] * ((const vec *)(weight + columns[s] * depth + k * PANEL))[v];
        UNROLLED for (int s = 0; s < STREAMS; s++) {
            UNROLLED for (int v = 0; v < 2; v++) ((vec *)rows[s])[v] = sums[s][v];
            memcpy(out + columns[s], rows[s], min(PANEL, width - columns[s]) * sizeof *out);
        }
    }
}

// out = x @ weight.T + bias, with the weight as [panel, depth, PANEL], padded with zeros.
void product(float *out, const float *x, const float *weight, const float *bias, i64 rows, i64 depth, i64 width) {
    enum { BAND = 16 * TILE_ROWS };  // Rows of x that stay in the cache while the weight passes by.
    if (rows == 1) {
        product_of_row(out, x, weight, bias, depth, width);
        return;
    }
#pragma omp parallel
    for (i64 first = 0; first < rows; first += BAND) {
        i64 count = min(BAND, rows - first), tiles = (count + TILE_ROWS - 1) / TILE_ROWS;
        // Guided, so that a thread which another process has interrupted is left less to do.
#pragma omp for schedule(guided, 3) nowait
        for (i64 column = 0; column < width; column += PANEL) {
            float sums[BAND][PANEL] __attribute__((aligned(64)));
            const float *panel = weight + column * depth;
            // The tiles share the fetching of the next panel, so that memory and arithmetic overlap throughout.
            Ahead ahead = {panel + PANEL * (tiles > 1 ? depth : 64), (PANEL + tiles - 1) / tiles};
            i64 bytes = min(PANEL, width - column) * sizeof *out;
            memset(sums, 0, count * sizeof *sums);
            for (i64 r = 0; bias && r < count; r++) memcpy(sums[r], bias + column, bytes);
            multiply_rows(count, 2, sums, x + first * depth, depth, 1, (const void *)panel, depth, &ahead);
            for (i64 r = 0; r < count; r++) memcpy(out + (first + r) * width + column, sums[r], bytes);
        }
    }
}

INLINE void rms_norm(float *out, const float *x, const float *weight, i64 width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (i64 i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// `x`, if given, is first added to `total`.
void add_norm(float *out, float *total, const float *x, const float *weight, i64 rows, i64 width, float eps) {
#pragma omp parallel for if (rows * width > SHARED)
    for (i64 row = 0; row < rows; row++) {
        if (x)
#pragma omp simd
            for (i64 i = row * width; i < (row + 1) * width; i++) total[i] += x[i];
        rms_norm(out + row * width, total + row * width, weight, width, eps);
    }
}

void silu_mul(float *out, const float *gate_up, i64 rows, i64 width) {
#pragma omp parallel for if (rows * width > SHARED)
    for (i64 row = 0; row < rows; row++) {
        const float *gate = gate_up + 2 * row * width, *up = gate + width;
#pragma omp simd
        for (i64 i = 0; i < width; i++) out[row * width + i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
    }
}

// A step's batch and the pool, [block, kv_head, layer, k/v, token, dim]. `_Paging` in compiled.py mirrors it.
typedef struct {
    float *pool;
    const int32_t *slots, *seq_lens, *row_starts, *block_starts, *block_ids;
    i64 sequences, kv_heads, layers, block_size, dim;
} Paging;

// A token's key. Its value is `block_size` rows further.
INLINE float *key_at(const Paging *p, i64 block, i64 kv_head, i64 layer, i64 token) {
    return p->pool + (((block * p->kv_heads + kv_head) * p->layers + layer) * 2 * p->block_size + token) * p->dim;
}

void rope_store(float *query, float *qkv, const Paging *p, i64 layer, i64 heads, const float *cos, const float *sin,
                const float *query_norm, const float *key_norm, float eps) {
    i64 rows = p->row_starts[p->sequences], dim = p->dim, half = dim / 2, all_heads = heads + 2 * p->kv_heads;
#pragma omp parallel for if (rows * all_heads * dim > SHARED)
    for (i64 row = 0; row < rows; row++) {
        i64 slot = p->slots[row];
        for (i64 head = 0; head < (slot < 0 ? heads : all_heads); head++) {
            float *x = qkv + (row * all_heads + head) * dim, *out = query + (row * heads + head) * dim;
            int is_value = head >= heads + p->kv_heads;
            if (head >= heads)
                out = key_at(p, slot / p->block_size, (head - heads) % p->kv_heads, layer,
                             slot % p->block_size + is_value * p->block_size);
            if (query_norm && !is_value) rms_norm(x, x, head < heads ? query_norm : key_norm, dim, eps);
            if (!cos || is_value) {
                memcpy(out, x, dim * sizeof *x);
                continue;
            }
            const float *c = cos + row * dim, *s = sin + row * dim;
#pragma omp simd
            for (i64 i = 0; i < half; i++) {
                out[i] = x[i] * c[i] + x[i + half] * s[i];
                out[i + half] = x[i + half] * c[i + half] + x[i] * s[i + half];
            }
        }
    }
}

typedef struct {
    float *out;
    const float *query, *sinks;
    i64 layer, group, window;
    float scale, softcap;
} Attention;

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

// scores[key][query] for FEW queries, with a lane for each key.
INLINE void score_few(float scores[][PANEL], const float *keys, i64 run, const float queries[][PANEL], i64 dim,
                      const float *ahead) {
    for (i64 first = 0; first < run; first += LANES) {
        vec sums[FEW] = {0};
        for (i64 d = 0; d < dim; d += LANES) {
            vec square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++)
                square[l] = *(const vec *)(keys + min(first + l, run - 1) * dim + d);
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) {
                if (l * LANES % LINE == 0) __builtin_prefetch(ahead, 0, 2), ahead += LINE;
                UNROLLED for (int q = 0; q < FEW; q++) sums[q] += queries[d + l][q] * square[l];
            }
        }
        UNROLLED for (int l = 0; l < LANES; l++)
            UNROLLED for (int q = 0; q < FEW; q++) scores[first + l][q] = sums[q][l];
    }
}

// An online softmax for up to PANEL of a KV head's queries, numbered row * group + head, from `first` on.
// Each query has a lane, so keys and values are read where they lie, and nothing is summed across lanes.
// With no `vectors` there are FEW queries, and the two products run across keys and across a value. Each sum keeps
// its order, so a token gets the same bits in a decode step as in a prompt.
INLINE void attend_lanes(int vectors, const Paging *p, Attention a, i64 sequence, i64 kv_head, i64 first, i64 count) {
    const int lanes = vectors ? vectors * LANES : FEW;
    i64 dim = p->dim, size = p->block_size, offsets[PANEL];
    i64 first_row = p->row_starts[sequence], context = p->seq_lens[sequence] - p->row_starts[sequence + 1] + first_row;
    const int32_t *blocks = p->block_ids + p->block_starts[sequence];
    float queries[dim][PANEL] __attribute__((aligned(64))), sums[dim][PANEL] __attribute__((aligned(64)));
    float scores[RUN][PANEL] __attribute__((aligned(64))), top[PANEL], total[PANEL], new_top[PANEL], decay[PANEL];
    int32_t positions[PANEL], window = a.window ? min(a.window, INT32_MAX) : INT32_MAX;
    for (int lane = 0; lane < lanes; lane++) {
        i64 index = first + min(lane, count - 1), head = kv_head * a.group + index % a.group;  // Spare lanes repeat.
        offsets[lane] = ((first_row + index / a.group) * p->kv_heads * a.group + head) * dim;
        positions[lane] = context + index / a.group;
        new_top[lane] = top[lane] = a.sinks ? a.sinks[head] : -1e30f;  // Finite, or a run with no visible key is NaN.
        total[lane] = a.sinks ? 1 : 0;
        for (i64 d = 0; d < dim; d++) queries[d][lane] = a.query[offsets[lane] + d] * a.scale;
    }
    memset(sums, 0, sizeof sums);

    i64 end = positions[count - 1] + 1;
    for (i64 at = positions[0] < window ? 0 : positions[0] - window + 1, run; at < end; at += run) {
        run = min(min(RUN - at % size % RUN, size - at % size), end - at);
        const float *keys = key_at(p, blocks[at / size], kv_head, a.layer, at % size);
        i64 next = min(at + run, end - 1);
        Ahead next_keys = {key_at(p, blocks[next / size], kv_head, a.layer, next % size),
                           vectors == 2 ? 6 : vectors ? 8 : PANEL};
        Ahead next_values = {next_keys.at + size * dim, next_keys.step};

        if (vectors) {
            memset(scores, 0, sizeof scores);
            multiply_rows(run, vectors, scores, keys, dim, 1, queries, dim, &next_keys);
        } else {
            score_few(scores, keys, run, queries, dim, next_keys.at);
        }
        for (int key = 0; key < run; key++) {
            float *score = scores[key];
            if (a.softcap)
#pragma omp simd
                for (int l = 0; l < lanes; l++)  // tanh
                    score[l] = a.softcap * (1 - 2 / (1 + exponential(2 / a.softcap * score[l])));
#pragma omp simd
            for (int l = 0; l < lanes; l++) {
                uint32_t distance = positions[l] - (int32_t)(at + key);  // A later key wraps round to a large one.
                score[l] = distance < (uint32_t)window ? score[l] : -INFINITY;
                new_top[l] = score[l] > new_top[l] ? score[l] : new_top[l];
            }
        }
#pragma omp simd
        for (int l = 0; l < lanes; l++) {
            decay[l] = exponential(top[l] - new_top[l]);
            total[l] *= decay[l];
            top[l] = new_top[l];
        }
        for (int key = 0; key < run; key++)
#pragma omp simd
            for (int l = 0; l < lanes; l++) total[l] += scores[key][l] = exponential(scores[key][l] - top[l]);
        const float *values = keys + size * dim;
        if (vectors) {
            for (i64 d = 0; d < dim; d++)
                UNROLLED for (int v = 0; v < vectors; v++) ((vec *)sums[d])[v] *= ((vec *)decay)[v];
            multiply_rows(dim, vectors, sums, values, 1, dim, scores, run, &next_values);
        } else {
            for (i64 d = 0; d < dim; d += PANEL) {  // sums[d + query] has PANEL numbers, from d on.
                UNROLLED for (int q = 0; q < FEW; q++)
                    UNROLLED for (int v = 0; v < 2; v++) ((vec *)sums[d + q])[v] *= decay[q];
                multiply(FEW, 2, sums + d, scores[0], 1, PANEL, values + d, dim, run, &next_values);
            }
        }
    }
    for (int lane = 0; lane < count; lane++) {
        float share = 1 / total[lane];
        for (i64 d = 0; d < dim; d++)
            a.out[offsets[lane] + d] = (vectors ? sums[d][lane] : sums[d - d % PANEL + lane][d % PANEL]) * share;
    }
}

void attend(float *out, const float *query, const Paging *p, i64 layer, i64 heads, float scale, i64 window,
            float softcap, const float *sinks) {
    Attention a = {out, query, sinks, layer, heads / p->kv_heads, window, scale, softcap};
    i64 few = FEW < LANES && p->dim % PANEL == 0 ? FEW : 0;
#pragma omp parallel
    for (i64 sequence = 0; sequence < p->sequences; sequence++) {
        i64 queries = (p->row_starts[sequence + 1] - p->row_starts[sequence]) * a.group;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 kv_head = 0; kv_head < p->kv_heads; kv_head++)
            for (i64 first = 0; first < queries; first += PANEL) {
                i64 count = min(PANEL, queries - first);
                if (count <= few) attend_lanes(0, p, a, sequence, kv_head, first, count);
                else if (count <= LANES) attend_lanes(1, p, a, sequence, kv_head, first, count);
                else attend_lanes(2, p, a, sequence, kv_head, first, count);
            }
    }
}
