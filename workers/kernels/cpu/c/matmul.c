// Part of kernels.c: out = x @ weight.T + bias, for one weight or for each row's expert.

enum {
    BAND = 96,             // Rows of x that stay in the cache while the weight passes by.
    FEW_TILES = 6,         // With fewer tiles than this, the matmul is bound by memory.
    THIN = 32,             // A slice: rows of a panel that stay in the first-level cache while few tiles pass by,
    DEEP = 30720 / PANEL,  // or in the second-level cache while many do.
    LEAD = 8,              // Rows of a panel that many tiles fetch ahead from that cache.
};

INLINE void add_plain_products(int streams, float out[][PANEL], const float *x, const Linear *w, i64 column,
                               i64 apart) {
    vec sums[2][VECTORS];
    UNROLLED for (int s = 0; s < streams; s++)
        UNROLLED for (int v = 0; v < VECTORS; v++) sums[s][v] = ((const vec *)out[s])[v];
    for (i64 k = 0; k < w->depth; k++)
        UNROLLED for (int s = 0; s < streams; s++) {
            const float *row = panel_at(w, WEIGHT, column + s * apart) + k * PANEL;
            UNROLLED for (int at = 0; at < PANEL; at += LINE) __builtin_prefetch(fetched_for(w, row + FAR + at));
            UNROLLED for (int v = 0; v < VECTORS; v++) sums[s][v] += x[k] * ((const vec *)row)[v];
        }
    UNROLLED for (int s = 0; s < streams; s++)
        UNROLLED for (int v = 0; v < VECTORS; v++) ((vec *)out[s])[v] = sums[s][v];
}

// One row times a panel, and times the one `apart` columns further if there is one.
APART void row_times_panels(float *out, const float *x, const Linear *w, i64 column, i64 apart) {
    float sums[2][PANEL] ALIGNED;
    if (column + apart >= w->width) apart = 0;
    for (int s = 0; s < 2; s++) memcpy(sums[s], bias_at(w, column + s * apart), sizeof sums[s]);
    if (w->element != FLOAT32) add_packed_products(sums, x, w, column, apart);
    else if (apart) add_plain_products(2, sums, x, w, column, apart);
    else add_plain_products(1, sums, x, w, column, 0);
    for (int s = 0; s < (apart ? 2 : 1); s++, column += apart)
        memcpy(out + column, sums[s], min(PANEL, w->width - column) * sizeof *out);
}

// The tiles share the fetching of the next slice, so that memory and arithmetic overlap throughout.
INLINE void multiply_slice(int least_tiles, i64 rows, Tile t, const float *next, int bits) {
    Ahead ahead = {next, ceil_div(TURN * PANEL * bits / 32, rows), ceil_div(TURN * PANEL, least_tiles * LINE),
                   .lead = least_tiles < FEW_TILES ? 0 : LEAD};
    multiply_rows(rows, VECTORS, t, &ahead);
}

// For more than a few rows, a packed slice is unpacked once and then multiplied as a plain one.
APART void band_times_panel(float *out, i64 out_stride, const float *x, const Linear *w, i64 rows, i64 column) {
    float sums[BAND][PANEL] ALIGNED, room[DEEP][PANEL] ALIGNED;
    i64 columns = min(PANEL, w->width - column), tiles = rows / TILE_ROWS;
    int bits = bits_of(w->element), slice = tiles >= FEW_TILES ? DEEP : bits == 32 ? THIN : 4 * THIN;
    if (w->element != FLOAT32 && rows <= FEW_ROWS) {
        for (int r = 0; r < FEW_ROWS; r++) memcpy(sums[r], bias_at(w, column), sizeof sums[r]);
        add_packed_products_of_few(sums, x, rows, w, column);
        for (i64 r = 0; r < rows; r++) memcpy(out + r * out_stride + column, sums[r], columns * sizeof *out);
        return;
    }
    Tile t = {.out = sums[0], .out_stride = PANEL, .start = bias_at(w, column), .x = x, .row_stride = w->depth,
              .k_stride = 1, .panel_stride = PANEL};
    for (i64 k = 0; k < w->depth; k += slice) {
        t.depth = min(slice, w->depth - k);
        t.panel = slice_of(room[0], w, column, k, t.depth);
        const float *next = fetched_for(w, panel_at(w, WEIGHT, column) + (k + t.depth) * bits / 32 * PANEL);
        if (k + slice >= w->depth && columns == PANEL) t.out = out + column, t.out_stride = out_stride;
        if (tiles < 2) multiply_slice(1, rows, t, next, bits);
        else if (tiles < FEW_TILES) multiply_slice(2, rows, t, next, bits);
        else multiply_slice(FEW_TILES, rows, t, next, bits);
        t.start = sums[0], t.start_stride = PANEL, t.x += slice;
    }
    if (columns < PANEL)
        for (i64 r = 0; r < rows; r++) memcpy(out + r * out_stride + column, sums[r], columns * sizeof *out);
}

// Bands are of equal height, since a last one of a few rows would wait for a whole pass over the weight.
INLINE i64 band_start(i64 rows, i64 band) {
    return min(rows, ceil_div(rows, TILE_ROWS) * band / ceil_div(rows, BAND) * TILE_ROWS);
}

// OpenMP's guided schedule leaves less work to a thread that another process has interrupted.
static void team_matmul(float *out, const float *x, const Linear *w, i64 rows) {
    if (rows == 1) {
        // One row is bound by memory, and a core gets more bandwidth when it reads in two places at once.
        i64 half = ceil_div(w->width, 2 * PANEL) * PANEL;
#pragma omp for schedule(guided) nowait
        for (i64 column = 0; column < half; column += PANEL) row_times_panels(out, x, w, column, half);
    } else
        for (i64 band = 0; band * BAND < rows; band++) {
            i64 first = band_start(rows, band), count = band_start(rows, band + 1) - first;
#pragma omp for schedule(guided) nowait
            for (i64 column = 0; column < w->width; column += PANEL)
                band_times_panel(out + first * w->width, w->width, x + first * w->depth, w, count, column);
        }
#pragma omp barrier
}

void matmul(float *out, const float *x, const Linear *w, i64 rows) {
#pragma omp parallel
    team_matmul(out, x, w, rows);
}

// An embedding's lookup.
void weight_rows(float *out, const Linear *w, const i64 *indices, i64 count) {
#pragma omp parallel for if (count > 16)
    for (i64 row = 0; row < count; row++)
        for (i64 k = 0, lane = indices[row] % PANEL; k < w->depth; k += THIN) {
            float room[THIN][PANEL] ALIGNED;
            i64 depth = min(THIN, w->depth - k);
            const float *slice = slice_of(room[0], w, indices[row] - lane, k, depth);
            for (i64 i = 0; i < depth; i++) out[row * w->depth + k + i] = slice[i * PANEL + lane];
        }
}

// Rows `starts[i]` to `starts[i + 1]` of x times expert `experts[i]`, for `count` experts of `width` outputs each.
//
// `stack` has all the experts' rows as a checkpoint has them, and they are never in memory twice. Each thread makes
// two panels at a time in its share of `room`, and fetches the rows for its next two while it multiplies.
void expert_matmul(float *out, const float *x, const Linear *stack, i64 width, const i64 *experts, const i64 *starts,
                   i64 count, float *room, i64 threads) {
    i64 pairs = ceil_div(width, 2 * PANEL), words = 0;
    for (int part = 0; part < PARTS; part++) words += 2 * PANEL * row_words(stack, part);
#pragma omp parallel num_threads(threads)
    {
        Linear pair = *stack;
        float *own = room + omp_get_thread_num() * words;
        for (int part = 0; part < PARTS; own += 2 * PANEL * row_words(stack, part++))
            if (pair.parts[part]) pair.parts[part] = own;
#pragma omp for schedule(dynamic, ceil_div(count * pairs + 1, 8 * threads))
        for (i64 item = 0; item < count * pairs; item++) {
            i64 index = item / pairs, column = item % pairs * 2 * PANEL, source = experts[index] * width + column;
            i64 rows = starts[index + 1] - starts[index];
            pair.width = min(2 * PANEL, width - column);
            pair.ahead = (intptr_t)stack->parts[WEIGHT] + (source + pair.width) * stack->row_bytes[WEIGHT] -
                         (intptr_t)pair.parts[WEIGHT];
            for (i64 at = 0; at < pair.width; at += PANEL) fill_panel(&pair, at, stack, source + at);
            for (i64 band = 0; band * BAND < rows; band++) {
                i64 first = starts[index] + band_start(rows, band), end = starts[index] + band_start(rows, band + 1);
                float *results = out + first * width + column;
                if (rows == 1) row_times_panels(results, x + first * pair.depth, &pair, 0, PANEL);
                else
                    for (i64 at = 0; at < pair.width; at += PANEL)
                        band_times_panel(results, width, x + first * pair.depth, &pair, end - first, at);
            }
        }
    }
}
