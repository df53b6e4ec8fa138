// Part of kernels.c: out += x @ a.T @ b, with the `a` and `b` of each row's own adapter.
//
// `shrink` takes the rows down to their adapter's rank, and `expand` takes them up again. The weights are read as they
// lie in their slots. A decode step has few rows for each adapter and is bound by memory, so a tile that is not full
// fetches the weights that come next, in the order of their addresses.

enum {
    LORA_ROWS = 4,                     // Of a tile.
    LORA_RANKS = LANES == 16 ? 4 : 2,  // Of a tile of `shrink`, whose sums then fill half of the registers.
    LORA_COLUMNS = 768,                // Of `b`, which stay in the cache while a group's rows pass by.
};

// `Lora` in bindings.py mirrors it.
typedef struct {
    const char *a, *b;  // [slot, part, most_rank, depth] and [slot, most_rank, width]
    const int32_t *ranks;
    const i64 *edges;
    i64 parts, most_rank, depth, width, type;
} Lora;

// Group g has the adapter in `slots[g]`, and the rows `rows[starts[g]]` up to `rows[starts[g + 1]]`. `RowGroups` in
// bindings.py mirrors it.
typedef struct { const i64 *slots, *starts, *rows; i64 count; } RowGroups;

// What a group's tiles multiply by, and the weights to fetch meanwhile.
typedef struct { const char *at, *next; i64 rank; } Factor;

// Numbers `index` to `index + count` as float32, and zeros in the other lanes.
INLINE vec load(int type, const void *numbers, i64 index, i64 count) {
    typedef uint16_t half __attribute__((may_alias));
    const char *at = (const char *)numbers + index * (bits_of(type) / 8);
    vec padded = {0};
    if (count < LANES) at = memcpy(&padded, at, count * (bits_of(type) / 8));
    if (type == FLOAT32) return *(const vec *)at;
    words wide;
    UNROLLED for (int l = 0; l < LANES; l++) wide[l] = ((const half *)at)[l];
    return field(type, wide, 0);
}

// GCC would load a vector anew for each of its products, and a full tile would be bound by those loads.
INLINE void keep_in_register(int rows, vec *value) {
#ifdef __AVX__
    if (rows == LORA_ROWS) __asm__("" : "+v"(*value));
#endif
}

// `count` must be a constant.
INLINE void fetch(int type, const void *numbers, i64 index, int count) {
    const char *first = (const char *)numbers + index * (bits_of(type) / 8);
    UNROLLED for (int at = 0; at < count * bits_of(type) / 8; at += 4 * LINE) __builtin_prefetch(first + at);
}

INLINE void add_dot_terms(int type, int rows, vec sums[][LORA_RANKS], const float *x[], const char *a[], i64 k,
                          i64 count) {
    vec weights[LORA_RANKS];
    UNROLLED for (int j = 0; j < LORA_RANKS; j++) {
        weights[j] = load(type, a[j], k, count);
        keep_in_register(rows, weights + j);
    }
    UNROLLED for (int r = 0; r < rows; r++) {
        vec input = load(FLOAT32, x[r], k, count);
        keep_in_register(rows, &input);
        UNROLLED for (int j = 0; j < LORA_RANKS; j++) sums[r][j] += input * weights[j];
    }
}

// A tile of rows times one part's `a`. Spare places repeat its last row. The first two arguments must be constants.
INLINE void shrink_tile(int type, int rows, float *low, const float *inputs, const i64 *indices, const Lora *w,
                        Factor part) {
    const i64 depth = w->depth, row_bytes = depth * (bits_of(type) / 8), stride = w->parts * w->most_rank;
    const float *x[LORA_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) x[r] = inputs + indices[r] * depth;
    for (i64 first = 0, end = LORA_RANKS; first < part.rank; first = end, end += LORA_RANKS) {
        const char *a[LORA_RANKS], *next = end < part.rank ? part.at + end * row_bytes : part.next;
        vec sums[LORA_ROWS][LORA_RANKS];
        UNROLLED for (int j = 0; j < LORA_RANKS; j++) {
            a[j] = part.at + min(first + j, part.rank - 1) * row_bytes;
            UNROLLED for (int r = 0; r < rows; r++) sums[r][j] = (vec){0};
        }
        i64 k = 0;
        for (; k + LANES <= depth; k += LANES) {
            if (rows < LORA_ROWS) fetch(type, next, k * LORA_RANKS, LORA_RANKS * LANES);
            add_dot_terms(type, rows, sums, x, a, k, LANES);
        }
        if (k < depth) add_dot_terms(type, rows, sums, x, a, k, depth - k);
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int j = 0; j < LORA_RANKS; j++)
                low[r * stride + min(first + j, part.rank - 1)] = sum_of_lanes(sums[r][j]);
    }
}

// `vectors` vectors of each of a tile's rows, of which each has `count` columns.
INLINE void expand_columns(int type, int rows, int vectors, float *out[], const float *low, const Lora *w, Factor b,
                           i64 column, i64 count) {
    const i64 stride = w->parts * w->most_rank, width = w->width;
    vec sums[LORA_ROWS][VECTORS];
    UNROLLED for (int r = 0; r < rows; r++) {
        fetch(FLOAT32, out[r], column + 3 * PANEL, vectors * LANES);  // A prompt's have left this core's cache.
        UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] = (vec){0};
    }
    for (i64 j = 0; j < b.rank; j++) {
        if (rows < LORA_ROWS) fetch(type, b.next, column * b.rank + j * vectors * LANES, vectors * LANES);
        vec weights[VECTORS];
        UNROLLED for (int v = 0; v < vectors; v++) {
            weights[v] = load(type, b.at, j * width + column + v * LANES, count);
            keep_in_register(rows, weights + v);
        }
        UNROLLED for (int r = 0; r < rows; r++)
            UNROLLED for (int v = 0; v < vectors; v++) sums[r][v] += low[r * stride + j] * weights[v];
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            vec total = load(FLOAT32, out[r], column + v * LANES, count) + sums[r][v];
            memcpy(out[r] + column + v * LANES, &total, count * sizeof(float));
        }
}

// A tile of rows of `low` times some columns of one part's `b`. The first two arguments must be constants.
INLINE void expand_tile(int type, int rows, float *outputs, const float *low, const i64 *indices, const Lora *w,
                        Factor b, i64 column, i64 end) {
    float *out[LORA_ROWS];
    UNROLLED for (int r = 0; r < rows; r++) out[r] = outputs + indices[r] * w->width;
    for (; column + PANEL <= end; column += PANEL) expand_columns(type, rows, VECTORS, out, low, w, b, column, LANES);
    for (; column < end; column += LANES)
        expand_columns(type, rows, 1, out, low, w, b, column, min(LANES, end - column));
}

// Runs `tile` over a group's rows, with the weights' type and the tile's height as constants. `at` is its first row.
#define TILES_OF(tile, type, ...)                                                                                      \
    for (i64 at = g->starts[group], left; (left = g->starts[group + 1] - at);)                                         \
        if (left >= LORA_ROWS) tile(type, LORA_ROWS, __VA_ARGS__), at += LORA_ROWS;                                    \
        else if (left >= 2) tile(type, 2, __VA_ARGS__), at += 2;                                                       \
        else tile(type, 1, __VA_ARGS__), at++
#define EACH_TILE(tile, ...)                                                                                           \
    switch (w->type) {                                                                                                 \
    case FLOAT32: TILES_OF(tile, FLOAT32, __VA_ARGS__); break;                                                         \
    case FLOAT16: TILES_OF(tile, FLOAT16, __VA_ARGS__); break;                                                         \
    default: TILES_OF(tile, BFLOAT16, __VA_ARGS__);                                                                    \
    }

// Past the last group, the last.
INLINE i64 slot_of(const RowGroups *g, i64 group) { return g->slots[min(group, g->count - 1)]; }

INLINE const char *a_of(const Lora *w, i64 slot, i64 part) {
    return w->a + (slot * w->parts + part) * w->most_rank * w->depth * bits_of(w->type) / 8;
}

INLINE const char *b_of(const Lora *w, i64 slot) {
    return w->b + slot * w->most_rank * w->width * bits_of(w->type) / 8;
}

APART void shrink(float *low, const float *x, const Lora *w, const RowGroups *g, i64 group, i64 part) {
    i64 slot = g->slots[group];
    const char *next = part + 1 < w->parts ? a_of(w, slot, part + 1) : a_of(w, slot_of(g, group + 1), 0);
    Factor a = {a_of(w, slot, part), next, w->ranks[slot]};
    EACH_TILE(shrink_tile, low + (at * w->parts + part) * w->most_rank, x, g->rows + at, w, a)
}

APART void expand(float *out, const float *low, const Lora *w, const RowGroups *g, i64 group, i64 column) {
    Factor b = {b_of(w, g->slots[group]), b_of(w, slot_of(g, group + 1)), w->ranks[g->slots[group]]};
    for (i64 part = 0; b.rank && part < w->parts; part++) {
        i64 first = column > w->edges[part] ? column : w->edges[part];
        i64 end = min(column + LORA_COLUMNS, w->edges[part + 1]);
        EACH_TILE(expand_tile, out, low + (at * w->parts + part) * w->most_rank, g->rows + at, w, b, first, end)
    }
}

// With a `base` weight, `out` is first set to its product with `x`, which a thread begins without waiting for the
// others to shrink. `low` is room for [the groups' rows, parts, most_rank].
static void team_add_lora(float *out, const float *x, const Linear *base, i64 rows, const Lora *w, const RowGroups *g,
                          float *low) {
#pragma omp for collapse(2) schedule(guided) nowait
    for (i64 group = 0; group < g->count; group++)
        for (i64 part = 0; part < w->parts; part++) shrink(low, x, w, g, group, part);
    if (base) team_matmul(out, x, base, rows);
    else {
#pragma omp barrier
    }
#pragma omp for collapse(2) schedule(guided)
    for (i64 group = 0; group < g->count; group++)
        for (i64 column = 0; column < w->width; column += LORA_COLUMNS) expand(out, low, w, g, group, column);
}

void add_lora(float *out, const float *x, const Lora *w, const RowGroups *g, float *low) {
#pragma omp parallel
    team_add_lora(out, x, NULL, 0, w, g, low);
}
