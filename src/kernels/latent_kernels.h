/* PV on packed MLA pages, over the vector operations of the including tier.
 *
 * The values are the front of the keys, whose words run along channels. PV sums along rows, so
 * their codes are transposed once for all lanes, into half of a byte tile. */

enum { PAGE_WORDS = KVS_PAGE / KVS_CODE_WORD };

/* The highest KVS_MOST_VALUE_BITS of a vector of channels, which starts at `word` of a block of
 * planes that hold `bits`. They are taken from the codes nearest to their means, which it returns.
 */
KVS_INLINE vec transpose_channels(int bits, planes keys, size_t blocks, int word, float *to,
                                  size_t stride) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(vec))));
    const int dropped = kvs_max(bits - KVS_MOST_VALUE_BITS, 0);
    integers codes[PAGE_WORDS], sum = {0};
    FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += VECTOR) {
        const planes block = planes_at(bits, keys, row / KVS_CODE_STRIP * blocks,
                                       row % KVS_CODE_STRIP * KVS_CODE_WORD);
        integers *own = codes + row / KVS_CODE_WORD;
        FOR_UNROLLED (int i = 0; i < QUADS; i++) {
            const words whole = load_planes(bits, block, word + i);
            own[i] = (integers)(dropped ? whole >> dropped & (uint16_t)kvs_each_byte(bits - dropped)
                                        : whole);
        }
        transpose_bytes(own);
        FOR_UNROLLED (int i = 0; i < QUADS; i++)
            sum = add_byte_products(sum, own[i], (integers)((ints){0} + 0x01010101));
    }
    const ints mean = ((ints)finish_byte_products(sum) + KVS_PAGE / 2) / KVS_PAGE;
    FOR_UNROLLED (size_t i = 0; i < PAGE_WORDS; i++)
        store(to + i * stride, (vec)((bytes)codes[i] - (bytes)(mean * 0x01010101)));
    return to_floats(mean);
}

KVS_INLINE void transpose_planes(int bits, kvs_entry entry, kvs_byte_tile tile) {
    const kvs_matrix keys = entry.shape->keys;
    const uint8_t *codes = entry.front + kvs_grid_bytes(&keys);
    const planes all = {codes, codes + kvs_plane_bytes(&keys, KVS_CODE_BITS)};
    const int dropped = kvs_max(keys.bits - KVS_MOST_VALUE_BITS, 0);
    const vec coarser = splat((float)(1 << dropped)), middle = splat(kvs_middle_code(dropped));
    for (size_t block = 0; block < (size_t)tile.value_dim / KVS_CHUNK; block++) {
        FOR_UNROLLED (int part = 0; part < CHUNK_VECTORS; part++) {
            const size_t i = block * CHUNK_VECTORS + part;
            const vec mean =
                transpose_channels(bits, planes_at(bits, all, block, 0), keys.depth / KVS_CHUNK,
                                   part * QUADS, (float *)tile.values + i * VECTOR, tile.value_dim);
            const vec step = load_stored(KVS_F16, entry.front, keys.depth / VECTOR + i);
            store(tile.value_units + i * VECTOR, step * coarser);
            store(tile.value_mean + i * VECTOR,
                  fused(fused(mean, coarser, middle), step, load_stored(KVS_F16, entry.front, i)));
        }
    }
}

static void transpose_latent(kvs_entry entry, const kvs_byte_tile *tile) {
    /* Those of the first two planes. */
    const int bits = KVS_CODE_BITS + kvs_plane_bits(entry.shape->keys.bits - KVS_CODE_BITS);
    if (bits == KVS_MOST_VALUE_BITS) {
        transpose_planes(KVS_MOST_VALUE_BITS, entry, *tile);
    } else {
        transpose_planes(bits, entry, *tile);
    }
}

static void pv_latent(const kvs_page_lanes *page, const kvs_byte_tile *tile, float *sums) {
    lane_batch batch;
    uint32_t heavy = 0;
    for (int run = 0; run < KVS_RUNS; run++)
        heavy |= (page->runs >> run & 1) * ((1U << RUN_WORDS) - 1) << run * RUN_WORDS;
    FOR_UNROLLED (size_t lane = 0; lane < KVS_QUAD; lane++) {
        const vec inverse = splat(page->inverses[lane]);
        FOR_UNROLLED (size_t row = 0; row < KVS_PAGE; row += (size_t)KVS_QUAD * VECTOR) {
            vec own[KVS_QUAD];
            FOR_UNROLLED (size_t i = 0; i < KVS_QUAD; i++)
                own[i] = load(page->scores[lane] + row + i * VECTOR) * inverse;
            store((float *)(batch.weights[lane] + row),
                  (vec)pack_bytes(own[0], own[1], own[2], own[3]));
        }
    }
    store_quad(batch.keeps, splat(1));
    store_quad(batch.masses, splat_quad(page->masses));
    store_quad(batch.weight_units, splat_quad(page->peaks) * splat(1.0F / INT8_MAX));
    pv_quad(tile, &batch, 0, heavy, sums);
}
