// Part of kernels.c: a quantised weight's values, worked out in registers.
//
// They have the bits that `unpack` in packed.py gives, so a product has the bits of the dequantised weight's. The
// exceptions are NaN and infinity in FP8 and float16, which read as large numbers, and a scale of 2 ** -127, read as 0.

enum { TWO_TO_23 = 0x4B000000 };  // As a float's bits. With a small integer in the low ones, it is their sum.

INLINE vec smaller(vec a, vec b) {
    picks is_first = a < b;
    return (vec)(((picks)a & is_first) | ((picks)b & ~is_first));
}

// The small floats that begin at bit `low`, as if their exponents had float16's bias of 15. It makes no subnormal
// float32 on the way, as Intel's processors take a hundred times as long for those.
INLINE vec small_float(words packed, int low, int exponent, int mantissa) {
    int up = 23 - mantissa - low, size = exponent + mantissa;
    words moved = (up >= 0 ? packed << up : packed >> -up) & ((1 << size) - 1) << (23 - mantissa);
    vec normal = (vec)(exponent < 5 ? moved | 112 << 23 : moved + (112 << 23));
    vec magnitude = smaller(normal, 2 * normal - 0x1p-14f);  // The second only where the exponent is 0.
    return (vec)((words)magnitude | (packed << (31 - size - low) & 1u << 31));
}

// What `field` leaves for the scale to multiply by.
INLINE float shortfall(int type) { return type == FP8 ? 0x1p8f : type == FP4 && LANES < 16 ? 0x1p14f : 1; }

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
    }
    static const float fp4[16] = {0, .5, 1, 1.5, 2, 3, 4, 6, -0., -.5, -1, -1.5, -2, -3, -4, -6};
    if (LANES < 16) return small_float(packed, low, 2, 1);
    return __builtin_shuffle(*(const vec *)fp4, packed >> low);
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

// Takes inputs `k` to `end` of the panel at `column`. With one stream, it writes their values to `out`. With two, it
// also takes the panel `apart` columns further, and adds their products with `x` to `out`, which is [2, PANEL].
INLINE void walk_as(int element, int streams, float *out, const float *x, const Linear *w, i64 column, i64 apart,
                    uint64_t k, uint64_t end) {
    const int bits = bits_of(element), per_word = 32 / bits;
    const float *panels[2] = {panel_at(w, WEIGHT, column), panel_at(w, WEIGHT, column + apart)};
    vec sums[2][VECTORS];
    if (streams == 2) UNROLLED for (int v = 0; v < 2 * VECTORS; v++) sums[v / VECTORS][v % VECTORS] = ((vec *)out)[v];
    for (i64 index = k / w->group; k < end; index++) {
        Group groups[2];
        UNROLLED for (int s = 0; s < streams; s++) groups[s] = group_at(element, w, column + s * apart, index);
#define TERM(packed, low, input)                                                              \
    UNROLLED for (int s = 0; s < streams; s++) UNROLLED for (int v = 0; v < VECTORS; v++) {   \
        vec value = value_of(element, packed, low, groups + s, v);                            \
        if (streams == 2) sums[s][v] += x[input] * value;                                     \
        else *(vec *)out = value, out += LANES;                                               \
    }
        for (uint64_t stop = min(end, (index + 1) * w->group); k < stop;) {
            for (; k % per_word == 0 && k + per_word <= stop; k += per_word) {
                words row[2][VECTORS];
                UNROLLED for (int s = 0; s < streams; s++) {
                    const float *at = panels[s] + k / per_word * PANEL;
                    UNROLLED for (int v = 0; v < VECTORS; v++) row[s][v] = ((const words *)at)[v];
                    UNROLLED for (int line = 0; line < PANEL; line += LINE)
                        if (streams == 2) __builtin_prefetch(fetched_for(w, at + FAR + line));
                }
                UNROLLED for (int place = 0; place < per_word; place++) TERM(row[s][v], place * bits, k + place)
            }
            if (k == stop) break;
            int low = k % per_word * bits;  // A group may begin or end inside a word.
            TERM(((const words *)(panels[s] + k / per_word * PANEL))[v] >> low, 0, k)
            k++;
        }
    }
    if (streams == 2) UNROLLED for (int v = 0; v < 2 * VECTORS; v++) ((vec *)out)[v] = sums[v / VECTORS][v % VECTORS];
}

INLINE void walk(int streams, float *out, const float *x, const Linear *w, i64 column, i64 apart, i64 k, i64 end) {
    const Linear own = *w;  // No store can change a copy, so its fields are read once.
    switch (own.element) {
    case INT8: walk_as(INT8, streams, out, x, &own, column, apart, k, end); break;
    case FP8: walk_as(FP8, streams, out, x, &own, column, apart, k, end); break;
    case INT4: walk_as(INT4, streams, out, x, &own, column, apart, k, end); break;
    default: walk_as(FP4, streams, out, x, &own, column, apart, k, end);
    }
}

// `count` inputs of a panel, from `first` on, as float32 [count, PANEL]. A packed weight's are written to `room`.
APART const float *slice_of(float *room, const Linear *w, i64 column, i64 first, i64 count) {
    if (w->element == FLOAT32) return panel_at(w, WEIGHT, column) + first * PANEL;
    walk(1, room, NULL, w, column, 0, first, first + count);
    return room;
}

APART void add_packed_products(float sums[2][PANEL], const float *x, const Linear *w, i64 column, i64 apart) {
    walk(2, sums[0], x, w, column, apart, 0, w->depth);
}
