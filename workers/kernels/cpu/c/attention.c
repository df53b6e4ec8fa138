// Part of kernels.c: an online softmax over the keys and values where they lie in the pool.
//
// A KV head's queries are numbered row * group + head. Many queries take a lane each, and a few share the lanes among
// their keys. Each sum has the same order in both, so a token gets the same bits in a decode step as in a prompt.

enum {
    FEW = 4,           // With at most this many queries, a vector lane for each would leave most lanes idle.
    RUN = 16,          // Keys between two updates of the softmax.
    PAIR = 2 * LANES,  // Floats of a value vector that `attend_few` takes at once.
};

// `Attention` in bindings.py mirrors it.
typedef struct {
    const float *sinks;
    i64 window, is_chunked, sees_whole_images, value_dim;  // With a `value_dim` of 0, a value is as long as a key.
    float scale, softcap;
    KVScales kv_scales;
} Attention;

// Up to PANEL queries of one sequence and KV head, and their softmax so far. Spare places repeat the last query.
typedef struct {
    const Paging *paging;
    const int32_t *blocks;
    i64 kv_head, layer, count, start, end;  // The queries see no key outside of [start, end).
    i64 value_dim, indices[PANEL];          // Of each query, and of its result.
    uint32_t last[PANEL], reach[PANEL];     // A query sees so many keys, which end with that one.
    float top[PANEL], total[PANEL], scale, softcap;
    KVScales kv_scales;
} Queries;

INLINE void find_queries(Queries *q, const Paging *p, Attention a, i64 layer, i64 heads, i64 sequence, i64 kv_head,
                         i64 first, i64 most) {
    i64 group = heads / p->kv_heads, first_row = p->row_starts[sequence];
    i64 rows = p->row_starts[sequence + 1] - first_row;
    q->paging = p, q->blocks = p->block_ids + p->block_starts[sequence], q->kv_head = kv_head, q->layer = layer;
    q->count = min(most, rows * group - first), q->scale = a.scale, q->softcap = a.softcap;
    q->value_dim = a.value_dim, q->kv_scales = a.kv_scales;
    int32_t window = a.window ? min(a.window, INT32_MAX) : INT32_MAX;
    const int32_t *last_seen = a.sees_whole_images ? p->last_seen : NULL;
    q->end = 0;
    for (i64 place = 0, row = first / group, member = first % group; place < PANEL; place++) {
        i64 head = kv_head * group + member;
        q->indices[place] = (first_row + row) * heads + head;
        int32_t position = p->seq_lens[sequence] - rows + row;
        q->last[place] = last_seen ? min(last_seen[first_row + row], p->seq_lens[sequence] - 1) : position;
        q->reach[place] = q->last[place] - position + (a.is_chunked ? position % window + 1 : window);
        if (q->last[place] >= q->end) q->end = q->last[place] + 1;
        q->top[place] = a.sinks ? a.sinks[head] : -1e30f;  // Finite, or a run with no visible key is NaN.
        q->total[place] = a.sinks ? 1 : 0;
        if (place + 1 < q->count && ++member == group) member = 0, row++;
    }
    q->start = q->last[0] < q->reach[0] ? 0 : q->last[0] - q->reach[0] + 1;
}

// Keys that are adjacent in memory. Where a run ends depends only on the block size, and on the last query. In an FP8
// pool they are bytes until `prepare` has seen them.
typedef struct { const float *keys, *values; int32_t at, length; } Run;

// Past the end, an empty run whose memory may be fetched.
INLINE Run run_at(const Queries *q, int32_t at) {
    const Paging *p = q->paging;
    uint32_t size = p->block_size, within = min(at, q->end - 1), token = within % size;
    const char *keys = key_at(p, q->blocks[within / size], q->kv_head, q->layer, token);
    const char *values = keys + (p->parts - 1) * size * p->dim * p->item_bytes;
    int32_t length = min(min(RUN - token % RUN, size - token), q->end - at);
    return (Run){(const float *)keys, (const float *)values, at, length};
}

INLINE Run run_after(const Queries *q, Run run) { return run_at(q, run.at + run.length); }

// Points `run` at float32, which for an FP8 pool it writes to `room`, [2, RUN, dim]. Returns what is left to fetch.
INLINE Run prepare(const Queries *q, Run *run, Run next, float *room) {
    const Paging *p = q->paging;
    if (!is_fp8(p)) return next;
    float *values = room + (p->parts - 1) * RUN * p->dim;
    i64 count = run->length * p->dim;
    widen(room, run->keys, next.keys, count, q->kv_scales.key);
    if (values != room) widen(values, run->values, next.values, count, q->kv_scales.value);
    run->keys = room, run->values = values;
    return *run;
}

INLINE float capped(float score, float cap) { return cap * (1 - 2 / (1 + exponential(2 / cap * score))); }  // tanh

// A key after the last one wraps round to a large distance.
INLINE float masked(float score, uint32_t distance, uint32_t reach) { return distance < reach ? score : -INFINITY; }

// columns[d][first + l] = query l * scale, for LANES queries.
static void into_lanes(float columns[][PANEL], const float *query, const Queries *q, i64 first) {
    i64 dim = q->paging->dim, d = 0;
    const i64 *indices = q->indices + first;
    for (vec square[LANES]; d + LANES <= dim; d += LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) square[l] = *(const vec *)(query + indices[l] * dim + d);
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) *(vec *)(columns[d + l] + first) = square[l] * q->scale;
    }
    for (; d < dim; d++)
        for (int l = 0; l < LANES; l++) columns[d][first + l] = query[indices[l] * dim + d] * q->scale;
}

// The inverse of `into_lanes`, with each result divided by its softmax total. A spare lane repeats the last query.
static void out_of_lanes(float *out, const float columns[][PANEL], const Queries *q, i64 first) {
    i64 dim = q->value_dim, d = 0;
    const i64 *indices = q->indices + first;
    vec shares = 1 / *(const vec *)(q->total + first);
    for (vec square[LANES]; d + LANES <= dim; d += LANES) {
        UNROLLED for (int l = 0; l < LANES; l++) square[l] = *(const vec *)(columns[d + l] + first) * shares;
        transpose(square);
        UNROLLED for (int l = 0; l < LANES; l++) *(vec *)(out + indices[l] * dim + d) = square[l];
    }
    for (; d < dim; d++)
        for (int l = 0; l < LANES; l++) out[indices[l] * dim + d] = columns[d][first + l] * shares[l];
}

// A lane for each query, so nothing is summed across lanes.
INLINE void attend_many(int vectors, float *out, const float *query, Queries *q) {
    const int lanes = vectors * LANES;
    const i64 dim = q->paging->dim, value_dim = q->value_dim;
    float queries[dim][PANEL] ALIGNED, sums[value_dim][PANEL] ALIGNED, scores[RUN][PANEL] ALIGNED;
    float top[PANEL] ALIGNED, decay[PANEL] ALIGNED, room[2 * RUN * dim] ALIGNED;
    for (int first = 0; first < lanes; first += LANES) into_lanes(queries, query, q, first);
    memcpy(top, q->top, sizeof top);
    memset(sums, 0, sizeof sums);

    for (Run run = run_at(q, q->start), next; run.length; run = next) {
        next = run_after(q, run);
        Run ahead = prepare(q, &run, next, room);
        Tile keys = {.out = scores[0], .out_stride = PANEL, .start = NOTHING, .x = run.keys, .row_stride = dim,
                     .k_stride = 1, .panel = queries[0], .panel_stride = PANEL, .depth = dim};
        multiply_rows(run.length, vectors, keys, &(Ahead){ahead.keys, TURN, .lines = 1});
        for (int key = 0; key < run.length; key++) {
            float *score = scores[key];
            if (q->softcap)
#pragma omp simd
                for (int l = 0; l < lanes; l++) score[l] = capped(score[l], q->softcap);
#pragma omp simd
            for (int l = 0; l < lanes; l++) {
                score[l] = masked(score[l], q->last[l] - (run.at + key), q->reach[l]);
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
        for (i64 d = 0; d < value_dim; d++)
            UNROLLED for (int v = 0; v < vectors; v++) ((vec *)sums[d])[v] *= ((vec *)decay)[v];
        Tile values = {.out = sums[0], .out_stride = PANEL, .start = sums[0], .start_stride = PANEL, .x = run.values,
                       .row_stride = 1, .k_stride = dim, .panel = scores[0], .panel_stride = PANEL,
                       .depth = run.length};
        multiply_rows(value_dim, vectors, values, &(Ahead){ahead.values, TURN, .lines = 1});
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

// The scores take a lane for each key, and the sums a lane for each float of a value. PAIR must divide both dims.
static void attend_few(float *out, const float *query, Queries *q) {
    const i64 dim = q->paging->dim, value_dim = q->value_dim;
    float queries[FEW][dim] ALIGNED, sums[FEW][dim] ALIGNED, scores[FEW][RUN] ALIGNED, room[2 * RUN * dim] ALIGNED;
    for (int i = 0; i < FEW; i++)
#pragma omp simd
        for (i64 d = 0; d < dim; d++) queries[i][d] = query[q->indices[i] * dim + d] * q->scale, sums[i][d] = 0;

    for (Run run = run_at(q, q->start), next; run.length; run = next) {
        next = run_after(q, run);
        Run ahead = prepare(q, &run, next, room);
        score_few(scores, queries[0], run, ahead, dim);
        float top[FEW], decay[FEW];
        for (int i = 0; i < FEW; i++) {
            float *score = scores[i];
            if (q->softcap)
#pragma omp simd
                for (int key = 0; key < RUN; key++) score[key] = capped(score[key], q->softcap);
#pragma omp simd
            for (int key = 0; key < RUN; key++)
                score[key] = masked(score[key], q->last[i] - (run.at + key), q->reach[i]);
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
            for (i64 d = 0; d < value_dim; d += LANES) *(vec *)(sums[i] + d) *= decay[i];
        }
        for (int key = 0; key < run.length; key++)
            UNROLLED for (int i = 0; i < FEW; i++) q->total[i] += scores[i][key];
        for (i64 d = 0, piece = 0; d < value_dim; d += PAIR, piece++) {
            const float *rest = (piece % 2 ? ahead.values : ahead.keys) + RUN * (dim / 2 + piece / 2 * PAIR);
            Tile values = {.out = sums[0] + d, .out_stride = dim, .start = sums[0] + d, .start_stride = dim,
                           .x = scores[0], .row_stride = RUN, .k_stride = 1, .panel = run.values + d,
                           .panel_stride = dim, .depth = run.length};
            multiply(FEW, 2, values, 0, &(Ahead){rest, TURN * PAIR / FEW, ceil_div(TURN * PAIR, LINE)});
        }
    }
    for (int i = 0; i < q->count; i++) {
        float share = 1 / q->total[i];
#pragma omp simd
        for (i64 d = 0; d < value_dim; d++) out[q->indices[i] * value_dim + d] = sums[i][d] * share;
    }
}

static void team_attend(float *out, const float *query, const Paging *p, i64 layer, i64 heads, Attention a) {
    if (!a.value_dim) a.value_dim = p->dim;
    i64 few = FEW < LANES && p->dim % PAIR == 0 && a.value_dim % PAIR == 0 ? FEW : 0;
    for (i64 sequence = 0; sequence < p->sequences; sequence++) {
        if (!p->seq_lens[sequence]) continue;  // Padding.
        i64 queries = (p->row_starts[sequence + 1] - p->row_starts[sequence]) * (heads / p->kv_heads);
        // A latent is one KV head, so a decode's queries are shared among the threads a vector at a time.
        i64 most = p->parts == 1 && queries == heads ? LANES : PANEL;
#pragma omp for collapse(2) schedule(dynamic) nowait
        for (i64 kv_head = 0; kv_head < p->kv_heads; kv_head++)
            for (i64 first = 0; first < queries; first += most) {
                Queries q;
                find_queries(&q, p, a, layer, heads, sequence, kv_head, first, most);
                if (q.count <= few) attend_few(out, query, &q);
                else if (q.count <= LANES) attend_many(1, out, query, &q);
                else attend_many(VECTORS, out, query, &q);
            }
    }
#pragma omp barrier
}
