// Part of compiled.c: an online softmax over the keys and values where they lie in the pool.
//
// A KV head's queries are numbered row * group + head. Many queries take a lane each, and a few share the lanes among
// their keys. Each sum has the same order in both, so a token gets the same bits in a decode step as in a prompt.

enum {
    FEW = 4,           // With at most this many queries, a vector lane for each would leave most lanes idle.
    RUN = 16,          // Keys between two updates of the softmax.
    PAIR = 2 * LANES,  // Floats of a value vector that `attend_few` takes at once.
};

// A step's batch and the pool, [block, kv_head, layer, k/v, token, dim]. `_Paging` in compiled.py mirrors it.
typedef struct {
    float *pool;
    const int32_t *slots, *seq_lens, *row_starts, *block_starts, *block_ids;
    i64 sequences, block_stride, kv_heads, layers, block_size, dim;
} Paging;

// A token's key. Its value is `block_size` rows further.
INLINE float *key_at(const Paging *p, i64 block, i64 kv_head, i64 layer, i64 token) {
    return p->pool + block * p->block_stride + ((kv_head * p->layers + layer) * 2 * p->block_size + token) * p->dim;
}

// `_Attention` in compiled.py mirrors it.
typedef struct {
    const float *sinks;
    i64 window;
    float scale, softcap;
} Attention;

// Up to PANEL queries of one sequence and KV head, and their softmax so far. Spare places repeat the last query.
typedef struct {
    const Paging *paging;
    const int32_t *blocks;
    i64 kv_head, layer, count, start, end;  // The queries see no key outside of [start, end).
    i64 offsets[PANEL];                     // Of each query, and of its result.
    int32_t positions[PANEL], window;
    float top[PANEL], total[PANEL], scale, softcap;
} Queries;

INLINE void find_queries(Queries *q, const Paging *p, Attention a, i64 layer, i64 heads, i64 sequence, i64 kv_head,
                         i64 first) {
    i64 group = heads / p->kv_heads, first_row = p->row_starts[sequence];
    i64 rows = p->row_starts[sequence + 1] - first_row;
    q->paging = p, q->blocks = p->block_ids + p->block_starts[sequence], q->kv_head = kv_head, q->layer = layer;
    q->count = min(PANEL, rows * group - first), q->scale = a.scale, q->softcap = a.softcap;
    q->window = a.window ? min(a.window, INT32_MAX) : INT32_MAX;
    for (i64 place = 0, row = first / group, member = first % group; place < PANEL; place++) {
        i64 head = kv_head * group + member;
        q->offsets[place] = ((first_row + row) * heads + head) * p->dim;
        q->positions[place] = p->seq_lens[sequence] - rows + row;
        q->top[place] = a.sinks ? a.sinks[head] : -1e30f;  // Finite, or a run with no visible key is NaN.
        q->total[place] = a.sinks ? 1 : 0;
        if (place + 1 < q->count && ++member == group) member = 0, row++;
    }
    q->start = q->positions[0] < q->window ? 0 : q->positions[0] - q->window + 1;
    q->end = q->positions[PANEL - 1] + 1;
}

// Keys that are adjacent in memory. Where a run ends depends only on the block size, and on the last query.
typedef struct { const float *keys, *values; int32_t at, length; } Run;

// Past the end, an empty run whose memory may be fetched.
INLINE Run run_at(const Queries *q, int32_t at) {
    const Paging *p = q->paging;
    uint32_t size = p->block_size, within = min(at, q->end - 1), token = within % size;
    const float *keys = key_at(p, q->blocks[within / size], q->kv_head, q->layer, token);
    return (Run){keys, keys + size * p->dim, at, min(min(RUN - token % RUN, size - token), q->end - at)};
}

INLINE Run run_after(const Queries *q, Run run) { return run_at(q, run.at + run.length); }

INLINE float capped(float score, float cap) { return cap * (1 - 2 / (1 + exponential(2 / cap * score))); }  // tanh

// A key after the query wraps round to a large distance.
INLINE float masked(float score, uint32_t distance, uint32_t window) { return distance < window ? score : -INFINITY; }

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

// columns[d][first + l] = query l * scale, for LANES queries.
static void into_lanes(float columns[][PANEL], const float *query, const Queries *q, i64 first) {
    i64 dim = q->paging->dim, d = 0;
    const i64 *offsets = q->offsets + first;
    for (vec square[LANES]; d + LANES <= dim; d += LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) square[l] = *(const vec *)(query + offsets[l] + d);
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) *(vec *)(columns[d + l] + first) = square[l] * q->scale;
    }
    for (; d < dim; d++)
        for (int l = 0; l < LANES; l++) columns[d][first + l] = query[offsets[l] + d] * q->scale;
}

// The inverse of `into_lanes`, with each result divided by its softmax total. A spare lane repeats the last query.
static void out_of_lanes(float *out, const float columns[][PANEL], const Queries *q, i64 first) {
    i64 dim = q->paging->dim, d = 0;
    const i64 *offsets = q->offsets + first;
    vec shares = 1 / *(const vec *)(q->total + first);
    for (vec square[LANES]; d + LANES <= dim; d += LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) square[l] = *(const vec *)(columns[d + l] + first) * shares;
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) *(vec *)(out + offsets[l] + d) = square[l];
    }
    for (; d < dim; d++)
        for (int l = 0; l < LANES; l++) out[offsets[l] + d] = columns[d][first + l] * shares[l];
}

// A lane for each query, so nothing is summed across lanes.
INLINE void attend_many(int vectors, float *out, const float *query, Queries *q) {
    const int lanes = vectors * LANES;
    const i64 dim = q->paging->dim;
    static const float zeros[PANEL];
    float queries[dim][PANEL] ALIGNED, sums[dim][PANEL] ALIGNED, scores[RUN][PANEL] ALIGNED;
    float top[PANEL] ALIGNED, decay[PANEL] ALIGNED;
    for (int first = 0; first < lanes; first += LANES) into_lanes(queries, query, q, first);
    memcpy(top, q->top, sizeof top);
    memset(sums, 0, sizeof sums);

    for (Run run = run_at(q, q->start), next; run.length; run = next) {
        next = run_after(q, run);
        Tile keys = {.out = scores[0], .out_stride = PANEL, .start = zeros, .x = run.keys, .row_stride = dim,
                     .k_stride = 1, .panel = queries[0], .panel_stride = PANEL, .depth = dim};
        multiply_rows(run.length, vectors, keys, &(Ahead){next.keys, TURN, .lines = 1});
        for (int key = 0; key < run.length; key++) {
            float *score = scores[key];
            if (q->softcap)
#pragma omp simd
                for (int l = 0; l < lanes; l++) score[l] = capped(score[l], q->softcap);
#pragma omp simd
            for (int l = 0; l < lanes; l++) {
                score[l] = masked(score[l], q->positions[l] - (run.at + key), q->window);
                top[l] = score[l] > top[l] ? score[l] : top[l];
            }
        }
#pragma omp simd
        for (int l = 0; l < lanes; l++) {
            decay[l] = exponential(q->top[l] - top[l]);
            q->total[l] *= decay[l];
            q->top[l] = top[l];
        }
        for (int key = 0; key < run.length; key++)
#pragma omp simd
            for (int l = 0; l < lanes; l++) q->total[l] += scores[key][l] = exponential(scores[key][l] - top[l]);
        for (i64 d = 0; d < dim; d++)
            UNROLLED for (int v = 0; v < vectors; v++) ((vec *)sums[d])[v] *= ((vec *)decay)[v];
        Tile values = {.out = sums[0], .out_stride = PANEL, .start = sums[0], .start_stride = PANEL, .x = run.values,
                       .row_stride = 1, .k_stride = dim, .panel = scores[0], .panel_stride = PANEL,
                       .depth = run.length};
        multiply_rows(dim, vectors, values, &(Ahead){next.values, TURN, .lines = 1});
    }
    for (int first = 0; first < q->count; first += LANES) out_of_lanes(out, sums, q, first);
}

// scores[query][key], with a lane for each key. `queries` is [FEW, dim]. It fetches the first halves of the next
// keys and values, since memory gives more to two streams than to one.
INLINE void score_few(float scores[FEW][RUN], const float *queries, Run run, Run next, i64 dim) {
    for (int first = 0; first < RUN; first += LANES) {
        vec sums[FEW] = {0};
        for (i64 d = 0; d < dim; d += LANES) {
            vec square[LANES];
            UNROLLED for (int l = 0; l < LANES; l++)
                square[l] = *(const vec *)(run.keys + min(first + l, run.length - 1) * dim + d);
            transpose(square);
            UNROLLED for (int l = 0; l < LANES; l++) {
                const float *half = l * LANES / LINE % 2 ? next.values : next.keys;
                if (l * LANES % LINE == 0) __builtin_prefetch(half + (first * dim + (d + l) * LANES) / 2);
                UNROLLED for (int i = 0; i < FEW; i++) sums[i] += queries[i * dim + d + l] * square[l];
            }
        }
        UNROLLED for (int i = 0; i < FEW; i++) *(vec *)(scores[i] + first) = sums[i];
    }
}

// The scores take a lane for each key, and the sums a lane for each float of a value. PAIR must divide `dim`.
static void attend_few(float *out, const float *query, Queries *q) {
    const i64 dim = q->paging->dim;
    float queries[FEW][dim] ALIGNED, sums[FEW][dim] ALIGNED, scores[FEW][RUN] ALIGNED;
    for (int i = 0; i < FEW; i++)
#pragma omp simd
        for (i64 d = 0; d < dim; d++) queries[i][d] = query[q->offsets[i] + d] * q->scale, sums[i][d] = 0;

    for (Run run = run_at(q, q->start), next; run.length; run = next) {
        next = run_after(q, run);
        score_few(scores, queries[0], run, next, dim);
        float top[FEW], decay[FEW];
        for (int i = 0; i < FEW; i++) {
            float *score = scores[i];
            if (q->softcap)
#pragma omp simd
                for (int key = 0; key < RUN; key++) score[key] = capped(score[key], q->softcap);
#pragma omp simd
            for (int key = 0; key < RUN; key++)
                score[key] = masked(score[key], q->positions[i] - (run.at + key), q->window);
        }
        UNROLLED for (int i = 0; i < FEW; i++) top[i] = q->top[i];
        for (int key = 0; key < run.length; key++)
            UNROLLED for (int i = 0; i < FEW; i++) top[i] = scores[i][key] > top[i] ? scores[i][key] : top[i];
#pragma omp simd
        for (int i = 0; i < FEW; i++) {
            decay[i] = exponential(q->top[i] - top[i]);
            q->total[i] *= decay[i];
            q->top[i] = top[i];
        }
        for (int i = 0; i < FEW; i++) {
#pragma omp simd
            for (int key = 0; key < RUN; key++) scores[i][key] = exponential(scores[i][key] - top[i]);
            for (i64 d = 0; d < dim; d += LANES) *(vec *)(sums[i] + d) *= decay[i];
        }
        for (int key = 0; key < run.length; key++)
            UNROLLED for (int i = 0; i < FEW; i++) q->total[i] += scores[i][key];
        for (i64 d = 0, piece = 0; d < dim; d += PAIR, piece++) {
            const float *rest = (piece % 2 ? next.values : next.keys) + RUN * (dim / 2 + piece / 2 * PAIR);
            Tile values = {.out = sums[0] + d, .out_stride = dim, .start = sums[0] + d, .start_stride = dim,
                           .x = scores[0], .row_stride = RUN, .k_stride = 1, .panel = run.values + d,
                           .panel_stride = dim, .depth = run.length};
            multiply(FEW, 2, values, 0, &(Ahead){rest, TURN * PAIR / FEW, ceil_div(TURN * PAIR, LINE)});
        }
    }
    for (int i = 0; i < q->count; i++) {
        float share = 1 / q->total[i];
#pragma omp simd
        for (i64 d = 0; d < dim; d++) out[q->offsets[i] + d] = sums[i][d] * share;
    }
}

static void team_attend(float *out, const float *query, const Paging *p, i64 layer, i64 heads, Attention a) {
    i64 few = FEW < LANES && p->dim % PAIR == 0 ? FEW : 0;
    for (i64 sequence = 0; sequence < p->sequences; sequence++) {
        if (!p->seq_lens[sequence]) continue;  // Padding.
        i64 queries = (p->row_starts[sequence + 1] - p->row_starts[sequence]) * (heads / p->kv_heads);
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 kv_head = 0; kv_head < p->kv_heads; kv_head++)
            for (i64 first = 0; first < queries; first += PANEL) {
                Queries q;
                find_queries(&q, p, a, layer, heads, sequence, kv_head, first);
                if (q.count <= few) attend_few(out, query, &q);
                else if (q.count <= LANES) attend_many(1, out, query, &q);
                else attend_many(VECTORS, out, query, &q);
            }
    }
#pragma omp barrier
}
