/* Each type's blocks to the one form of weights.h, over the vector operations of the including
 * tier.
 *
 * A vector's lanes are rows. Their bytes are transposed first, a word at a time, so that a format's
 * shifts and masks then work on all those rows at once. */

typedef uint32_t lanes __attribute__((vector_size(sizeof(vec))));

enum { NIBBLES = 0x0F0F0F0F, EACH_BYTE = 0x01010101, PIECE = 16 /* bytes of a row in one load */ };

/* Two products with codes of 8 bits overflow a sum of 16, unless the codes' signs move to the
 * inputs. */
KVS_INLINE bool moves_signs(kvs_weight_format format) {
    return !WIDE_BYTE_SUMS && format.bits == 8;
}

KVS_INLINE integers unzip(integers a, integers b, bool odd) {
    return (integers)(odd ? odds((vec)a, (vec)b) : evens((vec)a, (vec)b));
}

typedef struct panel {
    lanes codes[KVS_STEP / KVS_CODE_WORD][WEIGHT_VECTORS];
    lanes signs[WIDE_BYTE_SUMS ? 1 : KVS_STEP / KVS_CODE_WORD][WEIGHT_VECTORS];
    vec scales[KVS_STEP / 16][WEIGHT_VECTORS], minimums[KVS_STEP / 32][WEIGHT_VECTORS];
} panel;

/* One block of a vector of rows, and its place in a panel. */
typedef struct block {
    const uint8_t *const *rows; /* interleaved ones share an address */
    size_t at;
    bool interleaved, moves_signs;
    panel *to;
    int vector, channel;
} block;

/* Word i of each row's piece at `byte`, or `skew` further for each interleaved row before it. */
KVS_INLINE void load_words(block own, size_t byte, size_t skew, lanes out[4]) {
    integers x[4];
    FOR_UNROLLED (int i = 0; i < 4; i++) {
        const uint8_t *rows[QUADS];
        FOR_UNROLLED (int quad = 0; quad < QUADS; quad++) {
            const int row = own.vector * VECTOR + 4 * quad + i;
            rows[quad] = own.rows[row] + (own.interleaved ? skew * (row % KVS_INTERLEAVE) : 0);
        }
        x[i] = load_quads(rows, own.at + byte);
    }
    FOR_UNROLLED (int i = 0; i < 4; i++)
        out[i] = (lanes)unzip(unzip(x[0], x[1], i % 2), unzip(x[2], x[3], i % 2), i / 2);
}

/* The same for codes, which start at `byte` of a plain block. Interleaved, rows take turns at them
 * 8 bytes at a time, so one load serves two rows. */
KVS_INLINE void load_piece(block own, size_t byte, lanes out[4]) {
    if (!own.interleaved) {
        load_words(own, byte, 0, out);
        return;
    }
    FOR_UNROLLED (size_t turn = 0; turn < 2; turn++) {
        integers x[2];
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            const uint8_t *rows[QUADS];
            FOR_UNROLLED (int quad = 0; quad < QUADS; quad++) {
                const int row = own.vector * VECTOR + 4 * quad;
                rows[quad] = own.rows[row & -KVS_INTERLEAVE] + (row % KVS_INTERLEAVE + 2 * i) * 8;
            }
            x[i] = load_quads(rows, own.at + (byte + turn * 8) * KVS_INTERLEAVE);
        }
        FOR_UNROLLED (int i = 0; i < 2; i++) out[2 * turn + i] = (lanes)unzip(x[0], x[1], i);
    }
}

KVS_INLINE void put_codes(block own, int channel, lanes codes) {
    const int word = (own.channel + channel) / KVS_CODE_WORD;
    if (own.moves_signs) own.to->signs[word][own.vector] = codes;
    own.to->codes[word][own.vector] =
        own.moves_signs ? (lanes)times_signs((integers)codes, (integers)codes) : codes;
}

/* A piece whose low nibbles are 16 channels and whose high ones are the next 16. */
KVS_INLINE void put_nibbles(block own, size_t byte, int channel, const int8_t *levels,
                            uint32_t flip) {
    lanes piece[4];
    load_piece(own, byte, piece);
    FOR_UNROLLED (int i = 0; i < 8; i++) {
        const lanes nibbles = piece[i % 4] >> 4 * (i / 4) & NIBBLES;
        put_codes(own, channel + 4 * i,
                  (levels ? (lanes)look_up(levels, (integers)nibbles) : nibbles) ^ flip);
    }
}

KVS_INLINE lanes load_word_at(block own, size_t byte, size_t skew) {
    lanes piece[4];
    load_words(own, byte, skew, piece);
    return piece[0];
}

KVS_INLINE vec load_half(block own, size_t byte) {
    return low_halves((integers)load_word_at(own, byte, sizeof(uint16_t)));
}

/* ---- The types ---- */

KVS_INLINE void unpack_q8_0(block own) {
    own.to->scales[own.channel / 32][own.vector] = load_half(own, 0);
    FOR_UNROLLED (int half = 0; half < 2; half++) {
        lanes piece[4];
        load_piece(own, 2 + half * PIECE, piece);
        FOR_UNROLLED (int i = 0; i < 4; i++)
            put_codes(own, half * PIECE + 4 * i, piece[i] ^ (uint32_t)BYTE_ZERO * EACH_BYTE);
    }
}

/* llama.cpp's interleaving also makes the nibbles signed. */
KVS_INLINE void unpack_q4_0(block own) {
    own.to->scales[own.channel / 32][own.vector] = load_half(own, 0);
    put_nibbles(own, 2, 0, NULL, own.interleaved ? 8 * EACH_BYTE : 0);
}

/* The levels are twice E2M1's, from a zero of 12, and the scale is 2 ^ (its byte - 128). */
KVS_INLINE void unpack_mxfp4(block own) {
    static const int8_t levels[] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
    const lanes power = load_word_at(own, 0, 1) & UINT8_MAX, tiny = (lanes)(power < 2);
    own.to->scales[own.channel / 32][own.vector] =
        (vec)((tiny & (power + 1) << 21) | (~tiny & (power - 1) << 23));
    put_nibbles(own, 1, 0, levels, 0);
}

/* Three words hold 8 scales and 8 minimums of 6 bits: a row's for all its groups, or if
 * interleaved, a group's for all its rows. */
KVS_INLINE void unpack_k_scales(block own) {
    static const uint32_t turns[] = {0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 2, 3, 4, 5, 6, 7};
    const int sharing = own.interleaved ? KVS_INTERLEAVE : 1;
    const vec scale = load_half(own, 0), minimum = -load_half(own, 2 * sharing);
    FOR_UNROLLED (int group = 0; group < 8; group++) {
        lanes packed[4], place = (lanes){0} + group;
        load_words(own, 4 * sharing + (own.interleaved ? 12 * group : 0), 0, packed);
        if (own.interleaved)
            memcpy(&place, turns + own.vector * VECTOR % KVS_INTERLEAVE, sizeof place);
        const lanes shift = place % 4 * 8, late = (lanes)(place >= 4);
        FOR_UNROLLED (int i = 0; i < 2; i++) {
            const lanes byte = packed[i] >> shift, nibble = packed[2] >> shift >> 4 * i & 15;
            const lanes bits = (~late & byte & 63) | (late & (nibble | (byte >> 2 & 48)));
            (i ? own.to->minimums : own.to->scales)[group][own.vector] =
                to_floats((ints)bits) * (i ? minimum : scale);
        }
    }
}

/* Q4_K, and Q5_K, whose fifth bits come first. */
KVS_INLINE void unpack_k(block own, bool five_bits) {
    unpack_k_scales(own);
    for (int half = 0; half < 2; half++) {
        lanes fifths[4] = {0}, piece[4];
        if (five_bits) load_piece(own, 16 + half * PIECE, fifths);
        for (int group = 0; group < 8; group += 2) {
            load_piece(own, (five_bits ? 48 : 16) + group * 16 + half * PIECE, piece);
            FOR_UNROLLED (int i = 0; i < 8; i++) {
                const int own_group = group + i / 4;
                put_codes(own, own_group * 32 + half * PIECE + i % 4 * 4,
                          (piece[i % 4] >> 4 * (i / 4) & NIBBLES) |
                              (fifths[i % 4] >> own_group & EACH_BYTE) << 4);
            }
        }
    }
}

/* Each 128 channels have 64 bytes of nibbles, and after all those, 32 bytes of two more bits. */
KVS_INLINE void unpack_q6_k(block own) {
    lanes scales[4], last[4], high[4], low[4];
    load_words(own, 192, 0, scales);
    load_words(own, 194, 0, last);
    const vec scale = low_halves((integers)(last[3] >> 16));
    FOR_UNROLLED (int group = 0; group < 16; group++)
        own.to->scales[group][own.vector] =
            scale * to_floats((ints)(scales[group / 4] << (24 - group % 4 * 8)) >> 24);
    for (int piece = 0; piece < 4; piece++) {
        const int first = piece / 2 * 128 + piece % 2 * PIECE;
        load_piece(own, 128 + piece * PIECE, high);
        FOR_UNROLLED (int run = 0; run < 2; run++) {
            load_piece(own, piece / 2 * 64 + run * 32 + piece % 2 * PIECE, low);
            FOR_UNROLLED (int i = 0; i < 8; i++) {
                const int quarter = run + i / 4 * 2;
                put_codes(own, first + quarter * 32 + i % 4 * 4,
                          (low[i % 4] >> 4 * (i / 4) & NIBBLES) |
                              (high[i % 4] >> 2 * quarter & 3 * EACH_BYTE) << 4);
            }
        }
    }
}

KVS_INLINE void unpack_iq4_xs(block own) {
    static const int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                    1,    13,   25,  38,  53,  69,  89,  113};
    lanes head[4];
    load_words(own, 0, 0, head);
    const vec scale = low_halves((integers)head[0]);
    for (int group = 0; group < 8; group++) {
        const lanes bits = (head[1] >> 4 * group & 15) | (head[0] >> (16 + 2 * group) & 3) << 4;
        own.to->scales[group][own.vector] = scale * to_floats((ints)bits - 32);
        put_nibbles(own, 8 + group * PIECE, group * 32, levels, (uint32_t)BYTE_ZERO * EACH_BYTE);
    }
}

/* `channels` of the panel's rows, from their byte `at`. */
KVS_INLINE void unpack_step(kvs_weight_type type, bool interleaved, const uint8_t *const *rows,
                            size_t at, int channels, panel *to) {
    const kvs_weight_format format = kvs_weight_formats[type];
    FOR_UNROLLED (int vector = 0; vector < WEIGHT_VECTORS; vector++) {
        for (block own = {rows, at, interleaved, moves_signs(format), to, vector, 0};
             own.channel < channels; own.channel += format.block,
                   own.at += format.bytes * (interleaved ? KVS_INTERLEAVE : 1)) {
            switch (type) {
            case KVS_WEIGHTS_Q8_0: unpack_q8_0(own); break;
            case KVS_WEIGHTS_Q4_0: unpack_q4_0(own); break;
            case KVS_WEIGHTS_MXFP4: unpack_mxfp4(own); break;
            case KVS_WEIGHTS_Q4_K:
            case KVS_WEIGHTS_Q5_K: unpack_k(own, type == KVS_WEIGHTS_Q5_K); break;
            case KVS_WEIGHTS_Q6_K: unpack_q6_k(own); break;
            case KVS_WEIGHTS_IQ4_XS: unpack_iq4_xs(own); break;
            }
        }
    }
}
