/* PV on packed MLA pages, over the vector operations of the including tier.
 *
 * The values are the front of the keys, whose words run along channels. PV sums along rows, so
 * their codes are transposed once for all lanes, into half of a byte tile. */

enum { PAGE_WORDS = KVS_PAGE / KVS_CODE_WORD };

/* Each quad of `codes` is the words of four rows, and goes to `to` as the words of four channels.
 */
KVS_INLINE void store_transposed(words codes, int8_t *to, size_t stride) {
    typedef int8_t quad __attribute__((vector_size(KVS_QUAD * KVS_CODE_WORD)));
    const union {
        words all;
        quad quads[QUADS];
    } from = {codes};
    FOR_UNROLLED (size_t i = 0; i < QUADS; i++) {
        const quad x = from.quads[i];
        *(quad *)(to + i * stride) = (quad){x[0], x[4], x[8],  x[12], x[1], x[5], x[9],  x[13],
                                            x[2], x[6], x[10], x[14], x[3], x[7], x[11], x[15]};
    }
}

/* The highest KVS_MOST_VALUE_BITS of a chunk of channels, from planes that hold `bits`. */
KVS_INLINE void transpose_chunk(int bits, planes keys, size_t blocks, int8_t *to, size_t stride) {
    for (size_t row = 0; row < KVS_PAGE; row += VECTOR) {
        const planes block = planes_at(bits, keys, row / KVS_CODE_STRIP * blocks,
                                       row % KVS_CODE_STRIP * KVS_CODE_WORD);
        FOR_UNROLLED (size_t word = 0; word < BLOCK_WORDS; word++) {
            words codes = load_planes(bits, block, (int)word);
            if (bits > KVS_MOST_VALUE_BITS)
                codes = codes >> (bits - KVS_MOST_VALUE_BITS) &
                        (uint16_t)kvs_each_byte(KVS_MOST_VALUE_BITS);
            store_transposed(codes, to + row / KVS_CODE_WORD * stride + word * FACTOR_WORD, stride);
        }
    }
}

/* Takes a vector of channels from the codes nearest to their means, and returns those. */
KVS_INLINE vec centre_codes(float *codes, size_t stride) {
    typedef int8_t bytes __attribute__((vector_size(sizeof(vec))));
    integers sum = {0};
    FOR_UNROLLED (size_t word = 0; word < PAGE_WORDS; word++)
        sum = add_byte_products(sum, (integers)load(codes + word * stride),
                                (integers)((ints){0} + 0x01010101));
    const ints mean = ((ints)finish_byte_products(sum) + KVS_PAGE / 2) / KVS_PAGE;
    const bytes each = (bytes)(mean * 0x01010101);
    FOR_UNROLLED (size_t word = 0; word < PAGE_WORDS; word++)
        store(codes + word * stride, (vec)((bytes)load(codes + word * stride) - each));
    return to_floats(mean);
}

static void transpose_latent(kvs_entry entry, const kvs_byte_tile *given) {
    const kvs_byte_tile tile = *given;
    const kvs_matrix keys = entry.shape->keys;
    const size_t dim = tile.value_dim, blocks = keys.depth / KVS_CHUNK;
    const uint8_t *codes = entry.front + kvs_grid_bytes(&keys);
    const planes all = {codes, codes + kvs_plane_bytes(&keys, KVS_CODE_BITS)};
    const int bits = KVS_CODE_BITS + kvs_plane_bits(keys.bits - KVS_CODE_BITS); /* of two planes */
    const int dropped = kvs_max(keys.bits - KVS_MOST_VALUE_BITS, 0);
    const vec coarser = splat((float)(1 << dropped)), middle = splat(kvs_middle_code(dropped));
    for (size_t block = 0; block < dim / KVS_CHUNK; block++) {
        const planes own = planes_at(bits, all, block, 0);
        int8_t *to = tile.values + block * KVS_CHUNK * KVS_CODE_WORD;
        if (bits == KVS_MOST_VALUE_BITS) {
            transpose_chunk(KVS_MOST_VALUE_BITS, own, blocks, to, dim * KVS_CODE_WORD);
        } else {
            transpose_chunk(bits, own, blocks, to, dim * KVS_CODE_WORD);
        }
        for (size_t i = block * CHUNK_VECTORS; i < (block + 1) * CHUNK_VECTORS; i++) {
            const vec step = load_stored(KVS_F16, entry.front, keys.depth / VECTOR + i);
            const vec mean =
                fused(centre_codes((float *)tile.values + i * VECTOR, dim), coarser, middle);
            store(tile.value_units + i * VECTOR, step * coarser);
            store(tile.value_mean + i * VECTOR,
                  fused(mean, step, load_stored(KVS_F16, entry.front, i)));
        }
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
