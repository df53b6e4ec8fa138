// Part of kernels.c: where keys and values lie, and how an FP8 pool holds them.

// A step's batch and the pool, [block, kv_head, layer, part, token, dim]. A latent has one part, and otherwise the
// parts are the key and the value. `Paging` in bindings.py mirrors it.
typedef struct {
    char *pool;
    const int32_t *slots, *last_seen, *seq_lens, *row_starts, *block_starts, *block_ids;  // `last_seen` may be null.
    i64 sequences, block_stride, kv_heads, layers, parts, block_size, dim, item_bytes;
} Paging;

// `KVScales` in bindings.py mirrors it.
typedef struct { float key, value; } KVScales;

INLINE int is_fp8(const Paging *p) { return p->item_bytes == 1; }

// A token's key. Its value is `block_size` rows further.
INLINE void *key_at(const Paging *p, i64 block, i64 kv_head, i64 layer, i64 token) {
    i64 row = (kv_head * p->layers + layer) * p->parts * p->block_size + token;
    return p->pool + (block * p->block_stride + row * p->dim) * p->item_bytes;
}

typedef union { float value; uint32_t bits; } Number;

// To the nearest e4m3, and to the even one of two.
INLINE uint8_t to_fp8(float x) {
    Number size = {fabsf(clamp(x, -448, 448))}, small = {size.value + 0x1p14f};  // That sum counts in units of 2 ** -9.
    uint32_t normal = (size.bits - (120 << 23) + 0x7FFFF + (size.bits >> 20 & 1)) >> 20;
    return (x != x ? 0x7F : size.value < 0x1p-6f ? small.bits & 15 : normal) | ((Number){x}.bits >> 24 & 0x80);
}

INLINE float from_fp8(uint32_t code) {
    Number size = {.bits = ((code & 0x7F) << 20) + (120 << 23)};
    float subnormal = 2 * size.value - 0x1p-6f;
    size.value = subnormal < size.value ? subnormal : size.value;
    size.bits |= size.value > 448 ? 0x7FC00000 : code >> 7 << 31;
    return size.value;
}

static void store(const Paging *p, i64 slot, i64 kv_head, i64 layer, int is_value, const float *x, KVScales scales) {
    uint8_t *to = key_at(p, slot / p->block_size, kv_head, layer, slot % p->block_size + is_value * p->block_size);
    float scale = is_value ? scales.value : scales.key;
    i64 dim = p->dim;
    if (!is_fp8(p)) memcpy(to, x, dim * sizeof *x);
    else
#pragma omp simd
        for (i64 i = 0; i < dim; i++) to[i] = to_fp8(x[i] / scale);
}

// Also fetches as many bytes from `next`.
APART void widen(float *out, const void *from, const void *next, i64 count, float scale) {
    const uint8_t *codes = from;
    for (i64 i = 0; i < count; i += 4 * LINE) __builtin_prefetch((const char *)next + i);
#pragma omp simd
    for (i64 i = 0; i < count; i++) out[i] = from_fp8(codes[i]) * scale;
}
