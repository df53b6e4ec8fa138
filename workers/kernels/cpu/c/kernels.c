// The CPU's float32 kernels. bindings.py declares them, and reference.py says what each computes.
//
// Every sum runs in an order that no other row or thread affects. A `team_` function is called by every thread of a
// parallel region, shares its work among them, and returns when all of it is done.

#include "tile.c"

#include "linear.c"
#include "packed.c"
#include "matmul.c"
#include "lora.c"

#include "pool.c"
#include "attention.c"

#include "recurrence.c"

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

enum { SILU, GELU, CLAMPED, RELU2 };

// `Activation` in bindings.py mirrors it.
typedef struct { i64 kind; float alpha, limit; } Activation;

// 1 + tanh(y) is twice the sigmoid of 2y.
INLINE float gelu(float x) { return x / (1 + exponential(-1.59576912f * x * (1 + 0.044715f * x * x))); }

INLINE float clamped(float gate, float up, Activation a) {
    gate = gate > a.limit ? a.limit : gate;
    return gate / (1 + exponential(-a.alpha * gate)) * (clamp(up, -a.limit, a.limit) + 1);
}

static void team_activate(float *out, const float *gate_up, i64 rows, i64 width, Activation a) {
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
        const float *gate = gate_up + (a.kind == RELU2 ? 1 : 2) * row * width, *up = gate + width;
#define EACH(value) _Pragma("omp simd") for (i64 i = 0; i < width; i++) out[row * width + i] = value
        if (a.kind == SILU) EACH(silu(gate[i]) * up[i]);
        else if (a.kind == GELU) EACH(gelu(gate[i]) * up[i]);
        else if (a.kind == CLAMPED) EACH(clamped(gate[i], up[i], a));
        else EACH(gate[i] < 0 ? 0 : gate[i] * gate[i]);
    }
}

INLINE void rotate(float *out, const float *x, const float *cos, const float *sin, i64 dim) {
    i64 half = dim / 2;
#pragma omp simd
    for (i64 i = 0; i < half; i++) {
        out[i] = x[i] * cos[i] + x[i + half] * sin[i];
        out[i + half] = x[i + half] * cos[i + half] + x[i] * sin[i + half];
    }
}

// `HeadNorms` in bindings.py mirrors it. Both weights are null if there are none.
typedef struct { const float *query, *key; float eps; } HeadNorms;

static void team_rope_store(float *query, float *qkv, const Paging *p, i64 layer, i64 heads, const float *cos,
                            const float *sin, HeadNorms norms, KVScales scales) {
    i64 rows = p->row_starts[p->sequences], dim = p->dim, all_heads = heads + 2 * p->kv_heads;
#pragma omp for
    for (i64 row = 0; row < rows; row++) {
        i64 slot = p->slots[row];
        for (i64 head = 0; head < (slot < 0 ? heads : all_heads); head++) {
            float *x = qkv + (row * all_heads + head) * dim, rotated[dim];
            int is_value = head >= heads + p->kv_heads;
            if (norms.query && !is_value) rms_norm(x, x, head < heads ? norms.query : norms.key, dim, norms.eps);
            float *out = head < heads ? query + (row * heads + head) * dim : rotated;
            if (cos && !is_value) rotate(out, x, cos + row * dim, sin + row * dim, dim), x = out;
            if (head >= heads) store(p, slot, (head - heads) % p->kv_heads, layer, is_value, x, scales);
            else if (x != out) memcpy(out, x, dim * sizeof *x);
        }
    }
}

void add_norm(float *out, float *total, const float *x, const float *weight, i64 rows, i64 width, float eps) {
#pragma omp parallel if (rows * width > SHARED)
    team_add_norm(out, total, x, weight, rows, width, eps);
}

// `rows` counts each of a token's `parts`.
void gated_norm(float *out, const float *x, const float *gate, const float *weight, i64 rows, i64 parts, i64 width,
                float eps, i64 gate_first) {
#pragma omp parallel for if (rows * width > SHARED)
    for (i64 row = 0; row < rows; row++) {
        float *own = out + row * width;
        const float *input = x + row * width, *scale = weight + row % parts * width;
        if (!gate_first) rms_norm(own, input, scale, width, eps), input = own;
#pragma omp simd
        for (i64 i = 0; i < width; i++) own[i] = input[i] * silu(gate[row * width + i]);
        if (gate_first) rms_norm(own, own, scale, width, eps);
    }
}

void activate(float *out, const float *gate_up, i64 rows, i64 width, const Activation *a) {
#pragma omp parallel if (rows * width > SHARED)
    team_activate(out, gate_up, rows, width, *a);
}

void rope_store(float *query, float *qkv, const Paging *p, i64 layer, i64 heads, const float *cos, const float *sin,
                const HeadNorms *norms, const KVScales *scales) {
#pragma omp parallel if (p->row_starts[p->sequences] * (heads + 2 * p->kv_heads) * p->dim > SHARED)
    team_rope_store(query, qkv, p, layer, heads, cos, sin, *norms, *scales);
}

// A latent's first `rank` values are normed, and the rest are rotated, as are the queries.
void latent_store(float *out, const float *query, const float *latents, const Paging *p, i64 layer, i64 heads,
                  const float *cos, const float *sin, const float *norm, i64 rank, float eps, const KVScales *scales) {
    i64 rows = p->row_starts[p->sequences], dim = p->dim - rank;
#pragma omp parallel for if (rows * (heads * dim + p->dim) > SHARED)
    for (i64 row = 0; row < rows; row++) {
        const float *c = cos + row * dim, *s = sin + row * dim, *latent = latents + row * p->dim;
        for (i64 at = row * heads * dim; at < (row + 1) * heads * dim; at += dim)
            rotate(out + at, query + at, c, s, dim);
        float stored[p->dim];
        rms_norm(stored, latent, norm, rank, eps);
        rotate(stored + rank, latent + rank, c, s, dim);
        if (p->slots[row] >= 0) store(p, p->slots[row], 0, layer, 0, stored, *scales);
    }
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

// `Layer` in bindings.py mirrors it.
typedef struct {
    const float *attention_norm, *mlp_norm;
    Linear qkv, out, gate_up, down;
    Lora loras[4];  // One for each of those, in a worker that has slots.
    HeadNorms head_norms;
    Attention attention;
    i64 rope;
} Layer;

INLINE void team_project(float *out, const float *x, const Linear *w, i64 rows, const Lora *lora, const RowGroups *g,
                         float *low) {
    if (g) team_add_lora(out, x, w, rows, lora, g, low);
    else team_matmul(out, x, w, rows);
}

// A dense model's first `count` layers. `total` comes with the embeddings and leaves as the residual, and `x` leaves
// with what is still to be added to it. `a` and `b` are room for any matmul's output, and `low` for any `shrink`'s.
// `groups` is null in a step with no adapter.
void dense_layers(float *x, float *total, float *a, float *b, const Layer *layers, i64 count, const Paging *p,
                  const float *cos, const float *sin, float eps, const RowGroups *groups, float *low) {
    i64 rows = p->row_starts[p->sequences], hidden = layers->qkv.depth, heads = layers->out.depth / p->dim;
#pragma omp parallel
    for (i64 index = 0; index < count; index++) {
        const Layer *l = layers + index;
        team_add_norm(b, total, index ? x : NULL, l->attention_norm, rows, hidden, eps);
        team_project(a, b, &l->qkv, rows, l->loras, groups, low);
        team_rope_store(b, a, p, index, heads, l->rope ? cos : NULL, sin, l->head_norms, l->attention.kv_scales);
        team_attend(a, b, p, index, heads, l->attention);
        team_project(x, a, &l->out, rows, l->loras + 1, groups, low);
        team_add_norm(b, total, x, l->mlp_norm, rows, hidden, eps);
        team_project(a, b, &l->gate_up, rows, l->loras + 2, groups, low);
        team_activate(b, a, rows, l->down.depth, (Activation){SILU});
        team_project(x, b, &l->down, rows, l->loras + 3, groups, low);
    }
}
