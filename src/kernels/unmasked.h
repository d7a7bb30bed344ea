/* The vector operations of every tier that has no mask registers, over its others. */

KVS_INLINE vec zero_where_below(vec x, vec test, float limit) {
    return (vec)((__typeof__(x < test))x & ~(test < splat(limit)));
}

KVS_INLINE vec times_power_of_two(vec x, vec n, vec rounded) {
    typedef uint32_t bits __attribute__((vector_size(sizeof(vec))));
    (void)n;
    return x * (vec)((bits)rounded << 23);
}

KVS_INLINE vec load_few(kvs_type type, const uint8_t *at, int count) {
    if (count >= VECTOR) return load_stored(type, at, 0);
    _Alignas(vec) uint8_t padded[sizeof(vec)] = {0};
    memcpy(padded, at, kvs_row_bytes(type, count));
    return load_stored(type, padded, 0);
}

KVS_INLINE void load_quad_pairs(const uint8_t *const *row, size_t byte, integers quads[2]) {
    quads[0] = load_quads(row, byte);
    quads[1] = load_quads(row, byte + KVS_QUAD * sizeof(float));
}
