// Part of kernels.c: how a weight lies in memory.
//
// A weight has up to five parts, and each has a row of bytes for each output. A checkpoint has one row after another.
// A matmul takes panels, [panel, word, PANEL], in which each row is cut into 32-bit words and has a lane of its own.

enum { WEIGHT, BIAS, SCALES, ZEROS, ROW_SCALES, PARTS };
enum { FLOAT32, FLOAT16, BFLOAT16, E8M0, INT8, FP8, INT4, FP4 };

// `Linear` in bindings.py mirrors it.
typedef struct {
    void *parts[PARTS];  // Null where it has none.
    i64 row_bytes[PARTS], depth, width, element, scale_type, group;
    i64 ahead;  // Added to the address of the weight's bytes that are fetched early.
} Linear;

INLINE int bits_of(int type) { return type == FLOAT32 ? 32 : type <= BFLOAT16 ? 16 : type <= FP8 ? 8 : 4; }
INLINE i64 row_words(const Linear *w, int part) { return (w->row_bytes[part] + 3) >> 2; }

// The panel that begins at that column.
INLINE float *panel_at(const Linear *w, int part, i64 column) {
    return (float *)w->parts[part] + column * row_words(w, part);
}

static const float NOTHING[PANEL] ALIGNED;

INLINE const float *bias_at(const Linear *w, i64 column) {
    return w->parts[BIAS] ? panel_at(w, BIAS, column) : NOTHING;
}

INLINE const float *fetched_for(const Linear *w, const float *at) { return (const float *)((intptr_t)at + w->ahead); }

// Fills the panel at `column` of `to` from the rows of `from` that begin at `first`. Lanes past the end of `to` repeat
// its last row, and a row's last word may end in bytes of the next row. No result depends on either.
static void fill_panel(const Linear *to, i64 column, const Linear *from, i64 first) {
    typedef float unaligned __attribute__((vector_size(4 * LANES), aligned(1), may_alias));
    i64 last = min(PANEL, to->width - column) - 1;
    for (int part = 0; part < PARTS; part++) {
        if (!from->parts[part]) continue;
        i64 bytes = from->row_bytes[part], count = row_words(from, part), left = (from->width - first) * bytes;
        const char *rows = (const char *)from->parts[part] + first * bytes;
        float *panel = panel_at(to, part, column);
        for (int lane = 0; lane < PANEL; lane += LANES)
            for (i64 word = 0; word < count; word += LANES) {
                vec square[LANES];
                if (lane + LANES - 1 <= last && (lane + LANES - 1) * bytes + 4 * (word + LANES) <= left) {
                    const char *row = rows + lane * bytes + 4 * word;
                    UNROLLED for (int l = 0; l < LANES; l++, row += bytes) square[l] = *(const unaligned *)row;
                } else {
                    vec edge[LANES] = {0};
                    i64 size = min(4 * LANES, bytes - 4 * word);
                    for (int l = 0; l < LANES; l++)
                        memcpy(edge + l, rows + min(lane + l, last) * bytes + 4 * word, size);
                    UNROLLED for (int l = 0; l < LANES; l++) square[l] = edge[l];
                }
                transpose(square);
                UNROLLED for (int l = 0; l < LANES; l++)
                    if (word + l < count) *(vec *)(panel + (word + l) * PANEL + lane) = square[l];
            }
    }
}

int panel_width(void) { return PANEL; }

void fill_panels(const Linear *to, const Linear *from) {
#pragma omp parallel for
    for (i64 column = 0; column < to->width; column += PANEL) fill_panel(to, column, from, column);
}
