// The CPU's float32 kernels. compiled.py calls them, and reference.py says what each computes.
//
// Every sum runs in an order that no other row or thread affects. A `team_` function is called by every thread of a
// parallel region, shares its work among them, and returns when all of it is done.

#include "compiled_tile.c"

#include "compiled_attention.c"
#include "compiled_matmul.c"

enum { SHARED = 8192 };  // Fewer floats than this are not worth waking other threads for.

INLINE void rms_norm(float *out, const float *x, const float *weight, i64 width, float eps) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < width; i++) squares += x[i] * x[i];
    float scale = 1 / sqrtf(squares / width + eps);
#pragma omp simd
    for (i64 i = 0; i < width; i++) out[i] = x[i] * scale * weight[i];
}

// `x`, if given, is first added to `total`.
static void team_add_norm(float *out, float *total, const float *x, const float *weight, i64 rows, i64 width,
                          float eps) {
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
        if (x)
#pragma omp simd
            for (i64 i = row * width; i < (row + 1) * width; i++) total[i] += x[i];
        rms_norm(out + row * width, total + row * width, weight, width, eps);
    }
}

static void team_silu_mul(float *out, const float *gate_up, i64 rows, i64 width) {
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
        const float *gate = gate_up + 2 * row * width, *up = gate + width;
#pragma omp simd
        for (i64 i = 0; i < width; i++) out[row * width + i] = gate[i] / (1 + exponential(-gate[i])) * up[i];
    }
}

// `_HeadNorms` in compiled.py mirrors it. Both weights are null if there are none.
typedef struct { const float *query, *key; float eps; } HeadNorms;

static void team_rope_store(float *query, float *qkv, const Paging *p, i64 layer, i64 heads, const float *cos,
                            const float *sin, HeadNorms norms) {
    i64 rows = p->row_starts[p->sequences], dim = p->dim, half = dim / 2, all_heads = heads + 2 * p->kv_heads;
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
        i64 slot = p->slots[row];
        for (i64 head = 0; head < (slot < 0 ? heads : all_heads); head++) {
            float *x = qkv + (row * all_heads + head) * dim, *out = query + (row * heads + head) * dim;
            int is_value = head >= heads + p->kv_heads;
            if (head >= heads)
                out = key_at(p, slot / p->block_size, (head - heads) % p->kv_heads, layer,
                             slot % p->block_size + is_value * p->block_size);
            if (norms.query && !is_value) rms_norm(x, x, head < heads ? norms.query : norms.key, dim, norms.eps);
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

void matmul(float *out, const float *x, const Linear *w, i64 rows) {
#pragma omp parallel
    team_matmul(out, x, *w, rows);
}

void add_norm(float *out, float *total, const float *x, const float *weight, i64 rows, i64 width, float eps) {
#pragma omp parallel if (rows * width > SHARED)
    team_add_norm(out, total, x, weight, rows, width, eps);
}

void silu_mul(float *out, const float *gate_up, i64 rows, i64 width) {
#pragma omp parallel if (rows * width > SHARED)
    team_silu_mul(out, gate_up, rows, width);
}

void rope_store(float *query, float *qkv, const Paging *p, i64 layer, i64 heads, const float *cos, const float *sin,
                const HeadNorms *norms) {
#pragma omp parallel if (p->row_starts[p->sequences] * (heads + 2 * p->kv_heads) * p->dim > SHARED)
    team_rope_store(query, qkv, p, layer, heads, cos, sin, *norms);
}

void attend(float *out, const float *query, const Paging *p, i64 layer, i64 heads, const Attention *a) {
#pragma omp parallel
    team_attend(out, query, p, layer, heads, *a);
}

// Each row's first largest score, or -1 if that is not finite or any score is NaN.
void greedy(int32_t *ids, const float *scores, i64 rows, i64 width) {
#pragma omp parallel for if (rows > 1)
    for (i64 row = 0; row < rows; row++) {
        enum { PIECE = 1024 };  // Only the best piece is searched one score at a time.
        const float *score = scores + row * width;
        float best = -INFINITY;
        int32_t id = 0, unordered = 0;
        for (i64 first = 0; first < width; first += PIECE) {
            float top = best;
            i64 end = min(first + PIECE, width);
#pragma omp simd reduction(max : top) reduction(| : unordered)
            for (i64 i = first; i < end; i++) top = score[i] > top ? score[i] : top, unordered |= score[i] != score[i];
            if (top > best) best = top, id = first;
        }
        if (unordered || isinf(best)) id = -1;
        while (id >= 0 && score[id] != best) id++;
        ids[row] = id;
    }
}

// `_Layer` in compiled.py mirrors it.
typedef struct {
    const float *attention_norm, *mlp_norm;
    Linear qkv, out, gate_up, down;
    HeadNorms head_norms;
    Attention attention;
    i64 rope;
} Layer;

// A dense model's first `count` layers. `total` comes with the embeddings and leaves as the residual, and `x` leaves
// with what is still to be added to it. `a` and `b` are room for any matmul's output.
void dense_layers(float *x, float *total, float *a, float *b, const Layer *layers, i64 count, const Paging *p,
                  const float *cos, const float *sin, float eps) {
    i64 rows = p->row_starts[p->sequences], hidden = layers->qkv.depth, heads = layers->out.depth / p->dim;
#pragma omp parallel
    for (i64 index = 0; index < count; index++) {
        const Layer *l = layers + index;
        team_add_norm(b, total, index ? x : NULL, l->attention_norm, rows, hidden, eps);
        team_matmul(a, b, l->qkv, rows);
        team_rope_store(b, a, p, index, heads, l->rope ? cos : NULL, sin, l->head_norms);
        team_attend(a, b, p, index, heads, l->attention);
        team_matmul(x, a, l->out, rows);
        team_add_norm(b, total, x, l->mlp_norm, rows, hidden, eps);
        team_matmul(a, b, l->gate_up, rows);
        team_silu_mul(b, a, rows, l->down.depth);
        team_matmul(x, b, l->down, rows);
    }
}
