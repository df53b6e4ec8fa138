// Part of kernels.c: a quantised weight's values, worked out in registers.
//
// They have the bits that `unpack` in packed.py gives, so a product has the bits of the dequantised weight's. The
// exceptions are NaN and infinity in FP8 and float16, which read as large numbers, and a scale of 2 ** -127, read as 0.

enum { TWO_TO_23 = 0x4B000000 };  // As a float's bits. With a small integer in the low ones, it is their sum.
enum { FEW_ROWS = 4 };            // Their sums stay in registers, so the values need not be written down for them.

// Floats that are not negative have the order of their bits, and GCC has one instruction for this only for integers.
INLINE words smaller(picks a, picks b) {
    int32_t low[LANES];
#pragma omp simd
    for (int l = 0; l < LANES; l++) low[l] = a[l] < b[l] ? a[l] : b[l];
    return *(words *)low;
}

// The small floats that begin at bit `low`, as if their exponents had float16's bias of 15. It makes no subnormal
// float32 on the way, as Intel's processors take a hundred times as long for those.
INLINE vec small_float(words packed, int low, int exponent, int mantissa) {
    int up = 23 - mantissa - low, size = exponent + mantissa;
    words moved = (up >= 0 ? packed << up : packed >> -up) & ((1 << size) - 1) << (23 - mantissa);
    vec normal = (vec)(exponent < 5 ? moved | 112 << 23 : moved + (112 << 23));
    words magnitude = smaller((picks)normal, (picks)(2 * normal - 0x1p-14f));  // The second if the exponent is 0.
    return (vec)(magnitude | (packed << (31 - size - low) & 1u << 31));
}

#ifdef __AVX2__
enum { LOOKS_UP = 1 };  // One instruction picks each lane from a vector, by the low bits of an index.
#else
enum { LOOKS_UP = 0 };
#endif

INLINE vec fp4(words packed, int low) {
    static const float values[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    if (!LOOKS_UP) return small_float(packed, low, 2, 1);
    words codes = packed >> low, table = *(const words *)values;
    if (LANES == 16) return (vec)__builtin_shuffle(table, codes);
    // Eight lanes hold only the magnitudes. The whole code is laid over the sign, and the table undoes the rest of it.
    UNROLLED for (uint32_t l = 0; l < LANES; l++) table[l] ^= l << 28;
    return (vec)(__builtin_shuffle(table, codes) ^ codes << 28);
}

// What `field` leaves for the scale to multiply by.
INLINE float shortfall(int type) { return type == FP8 ? 0x1p8f : type == FP4 && !LOOKS_UP ? 0x1p14f : 1; }

// The numbers that begin at bit `low` of each word. An integer comes with 2 ** 23 added.
INLINE vec field(int type, words packed, int low) {
    switch (type) {
    case FLOAT32: return (vec)packed;
    case FLOAT16: return small_float(packed, low, 5, 10);
    case BFLOAT16: return (vec)(packed >> low << 16);
    case E8M0: return (vec)((packed >> low & 255) << 23);
    case INT8: return (vec)((packed >> low & 255) | TWO_TO_23);
    case INT4: return (vec)((packed >> low & 15) | TWO_TO_23);
    case FP8: return small_float(packed, low, 4, 3);
    default: return fp4(packed, low);
    }
}

// One group's, for one panel.
typedef struct { vec scales[VECTORS], zeros[VECTORS]; } Group;

INLINE void read_fields(vec out[VECTORS], int type, const float *panel, i64 index) {
    uint64_t bit = index * bits_of(type);
    const float *row = panel + bit / 32 * PANEL;
    UNROLLED for (int at = 0; at < PANEL; at += LINE) __builtin_prefetch(row + 2 * PANEL + at);
    UNROLLED for (int v = 0; v < VECTORS; v++) out[v] = field(type, ((const words *)row)[v] >> (int)(bit % 32), 0);
    UNROLLED for (int v = 0; v < VECTORS; v++) out[v] *= shortfall(type);
}

INLINE Group group_at(int element, const Linear *w, i64 column, i64 index) {
    Group g;
    const float *scales = panel_at(w, SCALES, column);
    switch (w->scale_type) {
    case FLOAT32: read_fields(g.scales, FLOAT32, scales, index); break;
    case FLOAT16: read_fields(g.scales, FLOAT16, scales, index); break;
    case BFLOAT16: read_fields(g.scales, BFLOAT16, scales, index); break;
    case E8M0: read_fields(g.scales, E8M0, scales, index); break;
    default: read_fields(g.scales, FP8, scales, index);
    }
    UNROLLED for (int v = 0; v < VECTORS; v++) {
        if (w->parts[ROW_SCALES]) g.scales[v] *= ((const vec *)panel_at(w, ROW_SCALES, column))[v];
        g.scales[v] *= shortfall(element);
        g.zeros[v] = (vec){0} + (0x1p23f + (1 << (bits_of(element) - 1)));
    }
    if (w->parts[ZEROS]) read_fields(g.zeros, INT8, panel_at(w, ZEROS, column), index);
    return g;
}

INLINE vec value_of(int element, words packed, int low, const Group *g, int v) {
    vec number = field(element, packed, low);
    if (element == INT8 || element == INT4) number -= g->zeros[v];
    return number * g->scales[v];
}

// Inputs `k` to `end` of one panel or two, and what to do with their values.
typedef struct {
    float *out;
    const float *x[FEW_ROWS];
    i64 columns[2];
    uint64_t k, end;
} Walk;

// With no `rows`, it writes the values to `out`. Otherwise it adds their products with each row of `x` to `out`, which
// is [streams * rows, PANEL]. The first three arguments must be constants.
INLINE void walk_as(int element, int streams, int rows, const Linear *w, Walk t) {
    const int bits = bits_of(element), per_word = 32 / bits;
    const float *panels[2] = {panel_at(w, WEIGHT, t.columns[0]), panel_at(w, WEIGHT, t.columns[1])};
    uint64_t k = t.k, end = t.end;
    vec sums[FEW_ROWS * VECTORS];
    UNROLLED for (int v = 0; v < streams * rows * VECTORS; v++) sums[v] = ((vec *)t.out)[v];
    for (i64 index = k / w->group; k < end; index++) {
        Group groups[2];
        UNROLLED for (int s = 0; s < streams; s++) groups[s] = group_at(element, w, t.columns[s], index);
#define TERM(packed, low, input)                                                                                       \
    UNROLLED for (int s = 0; s < streams; s++) UNROLLED for (int v = 0; v < VECTORS; v++) {                            \
        vec value = value_of(element, packed, low, groups + s, v);                                                     \
        if (!rows) *(vec *)t.out = value, t.out += LANES;                                                              \
        UNROLLED for (int r = 0; r < rows; r++)                                                                        \
            sums[(s * rows + r) * VECTORS + v] += t.x[r][input] * value;                                               \
    }
        for (uint64_t stop = min(end, (index + 1) * w->group); k < stop;) {
            for (; k % per_word == 0 && k + per_word <= stop; k += per_word) {
                words row[2][VECTORS];
                UNROLLED for (int s = 0; s < streams; s++) {
                    const float *at = panels[s] + k / per_word * PANEL;
                    UNROLLED for (int v = 0; v < VECTORS; v++) row[s][v] = ((const words *)at)[v];
                    UNROLLED for (int line = 0; line < PANEL; line += LINE)
                        if (rows) __builtin_prefetch(fetched_for(w, at + FAR + line));
                }
                UNROLLED for (int place = 0; place < per_word; place++) TERM(row[s][v], place * bits, k + place)
            }
            if (k == stop) break;
            int low = k % per_word * bits;  // A group may begin or end inside a word.
            TERM(((const words *)(panels[s] + k / per_word * PANEL))[v] >> low, 0, k)
            k++;
        }
    }
    UNROLLED for (int v = 0; v < streams * rows * VECTORS; v++) ((vec *)t.out)[v] = sums[v];
}

INLINE void walk(int streams, int rows, const Linear *w, Walk t) {
    const Linear own = *w;  // No store can change a copy, so its fields are read once.
    switch (own.element) {
    case INT8: walk_as(INT8, streams, rows, &own, t); break;
    case FP8: walk_as(FP8, streams, rows, &own, t); break;
    case INT4: walk_as(INT4, streams, rows, &own, t); break;
    default: walk_as(FP4, streams, rows, &own, t);
    }
}

// `count` inputs of a panel, from `first` on, as float32 [count, PANEL]. A packed weight's are written to `room`.
APART const float *slice_of(float *room, const Linear *w, i64 column, i64 first, i64 count) {
    if (w->element == FLOAT32) return panel_at(w, WEIGHT, column) + first * PANEL;
    walk(1, 0, w, (Walk){room, .columns = {column}, first, first + count});
    return room;
}

APART void add_packed_products(float sums[2][PANEL], const float *x, const Linear *w, i64 column, i64 apart) {
    walk(2, 1, w, (Walk){sums[0], {x}, {column, column + apart}, 0, w->depth});
}

// Spare places repeat the last row.
APART void add_packed_products_of_few(float sums[][PANEL], const float *x, i64 rows, const Linear *w, i64 column) {
    Walk t = {sums[0], .columns = {column}, 0, w->depth};
    for (int r = 0; r < FEW_ROWS; r++) t.x[r] = x + min(r, rows - 1) * w->depth;
    walk(1, FEW_ROWS, w, t);
}
