// Part of kernels.c: the recurrent layers, on their state in the pool. ../../recurrence.py has its layout.
//
// A prompt takes the same steps as its tokens would one at a time, so it gets the same bits. A head's state stays in
// the cache meanwhile. The first token reads the state that the chunk resumes from, and the rest work in place.

enum { READ, WRITE };

// A step's batch and the pool, [block, unit, row, width]. `States` in bindings.py mirrors it.
typedef struct {
    float *pool;
    const int32_t *seq_lens, *row_starts, *block_starts, *block_ids;
    i64 sequences, block_stride, units, block_rows, width;
} States;

// `Scan` in bindings.py mirrors it. The delta net has no `skip`.
typedef struct {
    const float *rate, *bias, *skip;
    i64 heads, key_dim, value_dim;
    float least_step, most_step;
} Scan;

// Where `count` rows of a state are read and written. A chunk that starts a sequence reads zeros, and nothing older.
static void find_rows(float *from[], float *to[], const States *s, i64 sequence, i64 unit, i64 first, i64 count) {
    int is_new = s->seq_lens[sequence] == s->row_starts[sequence + 1] - s->row_starts[sequence];
    const int32_t *blocks = s->block_ids + s->block_starts[sequence] + first / s->block_rows * 2;
    for (i64 i = 0, row = first % s->block_rows; i < count; i++) {
        float *within = s->pool + (unit * s->block_rows + row) * s->width;
        to[i] = within + blocks[WRITE] * s->block_stride;
        from[i] = is_new ? memset(to[i], 0, s->width * sizeof(float)) : within + blocks[READ] * s->block_stride;
        if (++row == s->block_rows) row = 0, blocks += 2;
    }
}

static void convolve_unit(float *out, const float *x, const float *weight, const float *bias, i64 channels, i64 taps,
                          const States *s, i64 sequence, i64 unit, i64 first_row) {
    i64 kept = taps - 1, count = ceil_div(kept * channels, s->width), stride = s->units * channels;
    i64 first = s->row_starts[sequence], tokens = s->row_starts[sequence + 1] - first;
    float *from[count + 1], *to[count + 1], earlier[count * s->width + 1], by_tap[taps][channels];
    find_rows(from, to, s, sequence, unit, first_row, count);
    for (i64 i = 0; i < count; i++) memcpy(earlier + i * s->width, from[i], s->width * sizeof *x);
    for (i64 tap = 0; tap < taps; tap++)
        for (i64 c = 0; c < channels; c++) by_tap[tap][c] = weight[(unit * channels + c) * taps + tap];
    x += first * stride + unit * channels, out += first * stride + unit * channels;
#define INPUT(token) ((token) < 0 ? earlier + (kept + (token)) * channels : x + (token) * stride)
    for (i64 token = 0; token < tokens; token++, out += stride) {
        if (bias) memcpy(out, bias + unit * channels, channels * sizeof *x);
        else memset(out, 0, channels * sizeof *x);
        for (i64 tap = 0; tap < taps; tap++) {
            const float *input = INPUT(token - kept + tap);
#pragma omp simd
            for (i64 c = 0; c < channels; c++) out[c] += by_tap[tap][c] * input[c];
        }
#pragma omp simd
        for (i64 c = 0; c < channels; c++) out[c] = silu(out[c]);
    }
    for (i64 i = 0; i < kept; i++) memcpy(earlier + i * channels, INPUT(tokens - kept + i), channels * sizeof *x);
    for (i64 i = 0; i < count; i++) memcpy(to[i], earlier + i * s->width, s->width * sizeof *x);
}

void convolve(float *out, const float *x, const float *weight, const float *bias, i64 channels, i64 taps,
              const States *s, i64 first_row) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 sequence = 0; sequence < s->sequences; sequence++)
        for (i64 unit = 0; unit < s->units; unit++)
            convolve_unit(out, x, weight, bias, channels, taps, s, sequence, unit, first_row);
}

INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

INLINE void normalise(float *out, const float *x, i64 count, float scale) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (i64 i = 0; i < count; i++) squares += x[i] * x[i];
    scale /= sqrtf(squares + 1e-6f);
#pragma omp simd
    for (i64 i = 0; i < count; i++) out[i] = x[i] * scale;
}

// One token of one head, whose state is [key, value].
typedef struct { float *out, **from, **to; const float *query, *key, *value; i64 key_dim; float decay, beta; } Delta;

// Columns do not affect each other. This takes `count` of `type` at a time from `column` on, while so many are left.
#define DELTA_COLUMNS(type, count)                                                                                     \
    for (const i64 step = count * sizeof(type) / sizeof(float); column + step <= value_dim; column += step) {          \
        type change[count] = {0}, out[count] = {0};                                                                    \
        for (i64 i = 0; i < d.key_dim; i++)                                                                            \
            UNROLLED for (int v = 0; v < count; v++) change[v] += d.key[i] * ((type *)(d.from[i] + column))[v];        \
        UNROLLED for (int v = 0; v < count; v++)                                                                       \
            change[v] = d.beta * (((const type *)(d.value + column))[v] - d.decay * change[v]);                        \
        for (i64 i = 0; i < d.key_dim; i++) {                                                                          \
            type *from = (type *)(d.from[i] + column), *to = (type *)(d.to[i] + column);                               \
            float key = d.key[i], query = d.query[i];                                                                  \
            UNROLLED for (int v = 0; v < count; v++) out[v] += query * (to[v] = from[v] * d.decay + key * change[v]);  \
        }                                                                                                              \
        UNROLLED for (int v = 0; v < count; v++) ((type *)(d.out + column))[v] = out[v];                               \
    }

APART void delta_token(Delta d, i64 value_dim) {
    enum { MANY = LANES == 16 ? 8 : 4 };
    i64 column = 0;
    DELTA_COLUMNS(vec, MANY)
    DELTA_COLUMNS(vec, 1)
    DELTA_COLUMNS(float, 1)
}

// Its state is [value, key].
APART void mamba_token(float *out, float **from, float **to, const float *x, const float *b, const float *c,
                       const Scan *scan, float step, float decay, float skip) {
    const i64 key_dim = scan->key_dim;
    for (i64 row = 0; row < scan->value_dim; row++) {
        float input = step * x[row], *old = from[row], *new = to[row];
        vec sums = {0};
        i64 i = 0;
        for (; i + LANES <= key_dim; i += LANES) {
            vec state = *(vec *)(new + i) = *(vec *)(old + i) * decay + input * *(const vec *)(b + i);
            sums += *(const vec *)(c + i) * state;
        }
        float sum = sum_of_lanes(sums);
        for (; i < key_dim; i++) sum += c[i] * (new[i] = old[i] * decay + input * b[i]);
        out[row] = sum + skip * x[row];
    }
}

// A unit's inputs are a query, a key and its heads' values in the delta net, and its heads' values, B and C in Mamba.
static void scan_head(float *out, const float *inputs, const float *steps, const float *betas, const Scan *scan,
                      const States *s, i64 sequence, i64 head, i64 first_row) {
    i64 members = scan->heads / s->units, unit = head / members, member = head % members;
    i64 key_dim = scan->key_dim, value_dim = scan->value_dim, height = betas ? key_dim : value_dim;
    float *first_from[height], *to[height], **from = first_from, query[key_dim], key[key_dim];
    find_rows(from, to, s, sequence, unit, first_row + member * height, height);
    for (i64 token = s->row_starts[sequence]; token < s->row_starts[sequence + 1]; token++, from = to) {
        const float *input = inputs + (token * s->units + unit) * (2 * key_dim + members * value_dim);
        i64 at = token * scan->heads + head;
        float step = softplus(steps[at] + scan->bias[head]);
        if (betas) {
            normalise(query, input, key_dim, 1 / sqrtf(key_dim));
            normalise(key, input + key_dim, key_dim, 1);
            Delta d = {out + at * value_dim, from, to, query, key, input + 2 * key_dim + member * value_dim, key_dim,
                       exponential(-scan->rate[head] * step), 1 / (1 + expf(-betas[at]))};
            delta_token(d, value_dim);
        } else {
            const float *b = input + members * value_dim;
            step = clamp(step, scan->least_step, scan->most_step);
            mamba_token(out + at * value_dim, from, to, input + member * value_dim, b, b + key_dim, scan, step,
                        exponential(-scan->rate[head] * step), scan->skip[head]);
        }
    }
}

// The delta net if there are `betas`, and otherwise Mamba.
void scan(float *out, const float *inputs, const float *steps, const float *betas, const Scan *scan, const States *s,
          i64 first_row) {
#pragma omp parallel for collapse(2) schedule(dynamic)
    for (i64 sequence = 0; sequence < s->sequences; sequence++)
        for (i64 head = 0; head < scan->heads; head++)
            scan_head(out, inputs, steps, betas, scan, s, sequence, head, first_row);
}
