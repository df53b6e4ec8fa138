// Part of compiled.c: out = x @ weight.T + bias.

enum {
    BAND = 96,             // Rows of x that stay in the cache while the weight passes by.
    FEW_TILES = 6,         // With fewer tiles than this, the matmul is bound by memory.
    THIN = 32,             // A slice: rows of a panel that stay in the first-level cache while few tiles pass by,
    DEEP = 30720 / PANEL,  // or in the second-level cache while many do.
    LEAD = 8,              // Rows of a panel that many tiles fetch ahead from that cache.
    FAR = 512,             // Floats of a panel that one row fetches ahead from memory.
};

// `_Linear` in compiled.py mirrors it.
typedef struct {
    const float *weight, *bias;  // [panel, depth, PANEL] and [panel, PANEL], padded with zeros.
    i64 depth, width;
} Linear;

int panel_width(void) { return PANEL; }

// One row times one panel, or two that lie `apart` columns apart.
INLINE void row_times_panels(int streams, float *out, const float *x, Linear w, i64 column, i64 apart) {
    vec sums[2][VECTORS];
    UNROLLED for (int s = 0; s < streams; s++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[s][v] = ((const vec *)(w.bias + column + s * apart))[v];
    for (i64 k = 0; k < w.depth; k++)
        UNROLLED for (int s = 0; s < streams; s++) {
            const float *row = w.weight + (column + s * apart) * w.depth + k * PANEL;
            UNROLLED for (int at = 0; at < PANEL; at += LINE) __builtin_prefetch(row + FAR + at);
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[s][v] += x[k] * ((const vec *)row)[v];
        }
    UNROLLED for (int s = 0; s < streams; s++) {
        float row[PANEL];
        UNROLLED for (int v = 0; v < VECTORS; v++) ((vec *)row)[v] = sums[s][v];
        memcpy(out + column + s * apart, row, min(PANEL, w.width - column - s * apart) * sizeof *out);
    }
}

// The tiles share the fetching of the next slice, so that memory and arithmetic overlap throughout.
INLINE void multiply_slice(int least_tiles, i64 rows, Tile t) {
    Ahead next = {t.panel + t.depth * PANEL, ceil_div(TURN * PANEL, rows), ceil_div(TURN * PANEL, least_tiles * LINE),
                  .lead = least_tiles < FEW_TILES ? 0 : LEAD};
    multiply_rows(rows, VECTORS, t, &next);
}

static void band_times_panel(float *out, const float *x, Linear w, i64 rows, i64 column) {
    float sums[BAND][PANEL] ALIGNED;
    i64 columns = min(PANEL, w.width - column), tiles = rows / TILE_ROWS, slice = tiles < FEW_TILES ? THIN : DEEP;
    Tile t = {.out = sums[0], .out_stride = PANEL, .start = w.bias + column, .x = x, .row_stride = w.depth,
              .k_stride = 1, .panel = w.weight + column * w.depth, .panel_stride = PANEL};
    for (i64 left = w.depth; left > 0; left -= slice) {
        t.depth = min(slice, left);
        if (left <= slice && columns == PANEL) t.out = out + column, t.out_stride = w.width;
        if (tiles < 2) multiply_slice(1, rows, t);
        else if (tiles < FEW_TILES) multiply_slice(2, rows, t);
        else multiply_slice(FEW_TILES, rows, t);
        t.start = sums[0], t.start_stride = PANEL, t.x += slice, t.panel += slice * PANEL;
    }
    if (columns < PANEL)
        for (i64 r = 0; r < rows; r++) memcpy(out + r * w.width + column, sums[r], columns * sizeof *out);
}

// OpenMP's guided schedule leaves less work to a thread that another process has interrupted.
static void team_matmul(float *out, const float *x, Linear w, i64 rows) {
    if (rows == 1) {
        // One row is bound by memory, and a core gets more bandwidth when it reads in two places at once.
        i64 half = ceil_div(w.width, 2 * PANEL) * PANEL;
#pragma omp for schedule(guided) nowait
        for (i64 column = 0; column < half; column += PANEL)
            if (column + half < w.width) row_times_panels(2, out, x, w, column, half);
            else row_times_panels(1, out, x, w, column, 0);
    } else {
        // Bands of equal height, since a last one of a few rows would wait for a whole pass over the weight.
        i64 tiles = ceil_div(rows, TILE_ROWS), bands = ceil_div(rows, BAND);
        for (i64 band = 0; band < bands; band++) {
            i64 first = tiles * band / bands * TILE_ROWS, end = min(rows, tiles * (band + 1) / bands * TILE_ROWS);
#pragma omp for schedule(guided) nowait
            for (i64 column = 0; column < w.width; column += PANEL)
                band_times_panel(out + first * w.width, x + first * w.depth, w, end - first, column);
        }
    }
#pragma omp barrier
}
