/* Checks every kernel tier against the oracle, for decode steps and prompt chunks. With --time, a
 * tier that passes is then timed on rows that sit in the CPU's caches; `kvskim bench` times them
 * against memory. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "numbers.h"
#include "pack/pack.h"
#include "packed.h"
#include "random.h"
#include "tiers.h"
#include "unrounded.h"

#define COUNT(array) ((int)(sizeof(array) / sizeof *(array)))
#define PICK(random, array) (array)[random_below(random, COUNT(array))]

static void check(scene *self) {
    scene_attend(self, "dense");
    const shape *s = &self->shape;
    if (!scene_matches(self, true))
        fail_msg("seed %d, types %d and %d, widths %d and %d, group %d, %d queries over %d rows",
                 (int)s->seed, s->key_type, s->value_type, s->key_width, s->value_width, s->group,
                 s->queries[0], s->lengths[0]);
    scene_free(self);
}

static void every_length_around_a_tile(void **state) {
    (void)state;
    for (int length = 0; length <= 2 * KVS_PAGE + 1; length++) {
        const kvs_type type = (kvs_type)(length % KVS_TYPES);
        const shape wanted = {.key_type = type,
                              .value_type = type,
                              .key_width = 32,
                              .group = 4,
                              .sequences = 2,
                              .lengths = {length, length},
                              .queries = {1, kvs_min(length, 4)},
                              .seed = length};
        check(open_scene(wanted, 2));
    }
}

static void every_type_width_and_group(void **state) {
    (void)state;
    static const int widths[] = {1, 7, 17, 32, 40, 64, 65, 80, 96, 128, 256};
    static const int groups[] = {1, 2, 3, 4, 5, 7, 16, 33, 64};
    for (kvs_type type = 0; type < (int)KVS_TYPES; type++) {
        for (int i = 0; i < COUNT(widths) * COUNT(groups); i++) {
            const int width = widths[i / COUNT(groups)];
            if (kvs_is_quantised(type) && width % KVS_CHUNK) continue;
            check(open_scene((shape){.key_type = type,
                                     .value_type = type,
                                     .key_width = width,
                                     .group = groups[i % COUNT(groups)],
                                     .lengths = {70},
                                     .seed = i},
                             1));
        }
    }
}

static void every_f8_number(void **state) {
    (void)state;
    if (!tier->runs_here()) skip();
    enum { NUMBERS = 256 };
    uint8_t row[NUMBERS];
    const uint8_t *at[KVS_STRIP];
    float got[KVS_STRIP][NUMBERS];
    for (int i = 0; i < NUMBERS; i++) row[i] = (uint8_t)i;
    for (int i = 0; i < KVS_STRIP; i++) at[i] = row;
    tier->of_type[KVS_F8_E4M3].dequantise(
        &(kvs_rows){.at = at, .count = 1, .dim = NUMBERS, .type = KVS_F8_E4M3}, *got);
    for (int i = 0; i < NUMBERS; i++) {
        const double wanted = decode_number(KVS_F8_E4M3, row, i);
        assert_true(isnan(wanted) ? isnan(got[0][i]) : got[0][i] == wanted);
    }
}

static int random_width(uint64_t *random, kvs_type type) {
    static const int any[] = {8, 24, 32, 40, 67}, whole[] = {32, 64, 96};
    return kvs_is_quantised(type) ? PICK(random, whole) : PICK(random, any);
}

static shape random_shape(uint64_t seed) {
    static const int groups[] = {1, 2, 3, 4, 7, 16}, blocks[] = {0, 0, 1, 16, 64, 100, 128};
    static const int queries[] = {-1, 1, 1, 1, 2, 3, 5, 13, 30};
    uint64_t random = seed;
    shape s = {.seed = seed};
    s.key_type = (kvs_type)random_below(&random, KVS_TYPES);
    s.value_type = (kvs_type)random_below(&random, KVS_TYPES);
    s.key_width = random_width(&random, s.key_type);
    s.value_width = random_width(&random, s.value_type);
    s.heads = 1 + random_below(&random, 3);
    s.group = PICK(&random, groups);
    s.block_tokens = PICK(&random, blocks);
    s.layout = (layout)random_below(&random, 3);
    s.masked = random_below(&random, 2);
    s.mask_type = (kvs_type)random_below(&random, 3);
    s.sinks = random_below(&random, 3) == 0;
    s.alibi = random_below(&random, 4) == 0;
    s.bidirectional = random_below(&random, 4) == 0;
    s.softcap = random_below(&random, 4) == 0 ? 3 : 0;
    s.sequences = 1 + random_below(&random, 3);
    for (int i = 0; i < s.sequences; i++) {
        s.lengths[i] = 1 + random_below(&random, 260);
        s.queries[i] = PICK(&random, queries);
        s.queries[i] = kvs_min(s.queries[i], s.lengths[i]);
    }
    if (!s.masked && !s.bidirectional && random_below(&random, 2))
        s.sliding_window = 1 + random_below(&random, 150);
    return s;
}

/* Runs of rows that are open, hidden from all, biased, or hidden from some. */
static void scatter_mask(scene *self) {
    for (int position = 0, kind = 0; position < self->positions; position++) {
        if (random_below(&self->random, 40) == 0) kind = random_below(&self->random, 4);
        for (int query = 0; kind && query < self->total_queries; query++) {
            const float draw = random_signed(&self->random);
            scene_set_mask(self, query, position,
                           kind == 2               ? draw
                           : kind == 1 || draw < 0 ? -INFINITY
                                                   : 0);
        }
        for (int i = 0; kind == 1 && i < self->shape.sequences; i++)
            scene_poison(self, i, position);
    }
}

static void random_batches(void **state) {
    (void)state;
    for (int seed = 0; seed < 150; seed++) {
        scene *self = open_scene(random_shape(seed), 1 + seed % 5);
        if (self->shape.masked) scatter_mask(self);
        check(self);
    }
}

static void long_chunks_and_long_contexts(void **state) {
    (void)state;
    static const shape shapes[] = {
        {.key_width = 8, .heads = 2, .group = 4, .lengths = {300}, .queries = {250}},
        {.key_width = 8, .lengths = {420}, .queries = {420}},
        {.key_width = 8,
         .heads = 3,
         .group = 4,
         .sequences = 2,
         .lengths = {3000, 40},
         .queries = {4, 2}},
        {.key_width = 8, .group = 400, .lengths = {70}, .queries = {3}},
        {.key_type = KVS_F16,
         .value_type = KVS_F16,
         .key_width = 128,
         .heads = 40,
         .lengths = {200}},
        {.key_type = KVS_F16,
         .key_width = 576,
         .value_width = 512,
         .group = 16,
         .values_in_keys = true,
         .lengths = {130}}};
    for (int i = 0; i < 2 * COUNT(shapes); i++) check(open_scene(shapes[i / 2], i % 2 ? 3 : 1));
}

/* Each case is run with few lanes and with many, which take different kernels. */
static scene *open_lanes(shape wanted, int many, int threads) {
    wanted.group = many ? 16 : 1;
    return open_scene(wanted, threads);
}

static void assert_all_outputs(scene *self, float want) {
    scene_attend(self, "dense");
    for (int i = 0; i < self->total_queries * self->batch.query_heads * self->view.value_width; i++)
        assert_true(fabsf(self->out[i] - want) <= 1e-6F * want);
}

static void hidden_rows_may_hold_nan(void **state) {
    (void)state;
    for (int many = 0; many < 2; many++) {
        scene *self = open_lanes((shape){.lengths = {32}, .masked = true}, many, 2);
        for (int row = 0; row < 32; row++) {
            scene_fill_value(self, 0, row, 0, 1);
            if (row % 8 < 5) continue;
            scene_poison(self, 0, row);
            scene_set_mask(self, 0, row, -INFINITY);
        }
        assert_all_outputs(self, 1);
        scene_free(self);
    }
}

static void one_live_row_over_eight_workers(void **state) {
    (void)state;
    for (int queries = 1; queries <= 2; queries++) {
        scene *self =
            open_scene((shape){.lengths = {5000}, .queries = {queries}, .masked = true}, 8);
        for (int i = 0; i < queries * 5000; i++)
            scene_set_mask(self, i / 5000, i % 5000, i % 5000 == 2777 ? 0 : -INFINITY);
        scene_fill_value(self, 0, 2777, 0, 5);
        assert_all_outputs(self, 5);
        for (int query = 0; query < queries; query++) scene_set_mask(self, query, 2777, -INFINITY);
        assert_all_outputs(self, 0);
        assert_true(self->lse[0] == -INFINITY);
        scene_free(self);
    }
}

static void huge_logits_keep_their_weights(void **state) {
    (void)state;
    for (int i = 0; i < 4; i++) {
        scene *self = open_lanes((shape){.key_width = 1, .lengths = {2048}}, i % 2, 4);
        scene_fill_queries(self, 1);
        for (int row = 0; row < 2048; row++) {
            scene_fill_key(self, 0, row, 0, i < 2 ? -60000 : 60000);
            scene_fill_value(self, 0, row, 0, row < 1024 ? 1 : 3);
        }
        assert_all_outputs(self, 2);
        scene_free(self);
    }
}

static void sums_are_wider_than_f16(void **state) {
    (void)state;
    for (int many = 0; many < 2; many++) {
        scene *self = open_lanes(
            (shape){.key_type = KVS_F16, .value_type = KVS_F16, .lengths = {4096}}, many, 1);
        for (int row = 0; row < 4096; row++) {
            scene_fill_key(self, 0, row, 0, 0);
            scene_fill_value(self, 0, row, 0, 100);
        }
        assert_all_outputs(self, 100);
        scene_free(self);
    }
}

static void layouts_give_identical_results(void **state) {
    (void)state;
    float first[2 * 64];
    for (layout order = TOKEN_MAJOR; order <= BLOCKS_INSIDE_HEADS; order++) {
        scene *self = open_scene(
            (shape){.heads = 2, .block_tokens = 64, .lengths = {128}, .layout = order}, 1);
        scene_attend(self, "dense");
        if (order == TOKEN_MAJOR) memcpy(first, self->out, sizeof first);
        assert_memory_equal(first, self->out, sizeof first);
        scene_free(self);
    }
}

static void assert_mass(const scene *self, const float *mass, const float *squares) {
    const size_t cells = (size_t)self->shape.sequences * self->shape.heads * self->positions;
    double *weights = calloc(self->positions + 2 * cells, sizeof *weights);
    double *want = weights + self->positions, *want_squares = want + cells;
    for (int sequence = 0, query = 0; sequence < self->shape.sequences; sequence++) {
        for (int i = 0; i < self->shape.queries[sequence]; i++, query++) {
            for (int head = 0; head < self->batch.query_heads; head++) {
                oracle_weights(self, query, head, weights);
                const size_t row = (size_t)sequence * self->shape.heads + head / self->shape.group;
                for (int position = 0; position < self->positions; position++) {
                    want[row * self->positions + position] += weights[position];
                    want_squares[row * self->positions + position] +=
                        weights[position] * weights[position];
                }
            }
        }
    }
    const double tolerance =
        (is_quantised(self->view.key_type) ? 5e-4 : 2e-5) + 2 * self->logit_slack;
    for (size_t i = 0; i < cells; i++) {
        assert_true(fabs(mass[i] - want[i]) <= tolerance * want[i] + 1e-12);
        assert_true(fabs(squares[i] - want_squares[i]) <= 2 * tolerance * want_squares[i] + 1e-12);
    }
    free(weights);
}

static void attention_mass(void **state) {
    (void)state;
    for (int seed = 200; seed < 240; seed++) {
        scene *self = open_scene(random_shape(seed), 1 + seed % 3);
        if (self->shape.masked) scatter_mask(self);
        scene_attend(self, "dense");
        const size_t cells = (size_t)self->shape.sequences * self->shape.heads * self->positions;
        float *mass = calloc(2 * cells, sizeof *mass);
        assert_int_equal(kvs_attention_mass(self->context, &self->view, &self->batch, self->lse,
                                            self->positions, mass, mass + cells),
                         KVS_OK);
        assert_mass(self, mass, mass + cells);
        free(mass);
        scene_free(self);
    }
}

static void assert_summary(const scene *self, kvs_statistic kind, const uint16_t *summary) {
    const int rows = self->positions, width = self->view.key_width;
    for (int column = 0; column < width; column++) {
        double sum = 0, squares = 0, high = -INFINITY, low = INFINITY;
        for (int row = 0; row < rows; row++) {
            const double key = scene_key(self, 0, row, 0, column);
            sum += key;
            squares += key * key;
            high = fmax(high, key);
            low = fmin(low, key);
        }
        const double mean = sum / rows;
        const double want[2][2] = {{mean, squares / rows - mean * mean}, {high, low}};
        for (int half = 0; half < 2; half++) {
            const double got =
                decode_number(KVS_F16, (const uint8_t *)summary, half * width + column);
            assert_true(fabs(got - want[kind][half]) <= 0x1p-11 * fabs(want[kind][half]) + 1e-6);
        }
    }
}

static void page_summaries(void **state) {
    (void)state;
    for (int i = 0; i < 6 * KVS_TYPES; i++) {
        const kvs_type type = (kvs_type)(i % KVS_TYPES);
        const kvs_statistic kind = (kvs_statistic)(i % 2);
        const int count = i < 2 * KVS_TYPES ? KVS_PAGE : i,
                  width = kvs_is_quantised(type) ? 96 : 43;
        scene *self = open_scene(
            (shape){.key_type = type, .key_width = width, .lengths = {count}, .seed = i}, 1);
        const uint8_t *at[KVS_PAGE];
        for (int row = 0; row < count; row++)
            at[row] = (const uint8_t *)self->view.keys + row * self->view.key_token_stride;
        const kvs_rows rows = {.at = at, .count = count, .dim = width, .type = type};
        uint16_t summary[2 * 96];
        assert_true(tier->of_type[type].summarize(&rows, kind, summary));
        assert_summary(self, kind, summary);
        scene_fill_key(self, 0, count / 2, 0, i % 3 ? NAN : 1e9F);
        assert_false(tier->of_type[type].summarize(&rows, kind, summary));
        scene_free(self);
    }
}

/* ---- Packed pages ---- */

/* Past the most key bits, each entry chooses its own. */
static void check_packed(scene *self, int key_bits, int value_bits) {
    char policy[64];
    const int end =
        snprintf(policy, sizeof policy, "pack,window=8,skip=0,value_bits=%d", value_bits);
    if (key_bits <= KVS_MOST_KEY_BITS)
        snprintf(policy + end, sizeof policy - end, ",key_bits=%d", key_bits);
    const size_t cells = (size_t)self->shape.sequences * self->shape.heads * self->positions;
    float *mass = calloc(2 * cells, sizeof *mass);
    scene_pack(self, policy);
    scene_attend(self, policy);
    assert_ok(kvs_attention_mass(self->context, &self->view, &self->batch, self->lse,
                                 self->positions, mass, mass + cells));
    scene_unpack(self);
    if (!scene_matches(self, true)) fail_msg("%s, seed %d", policy, (int)self->shape.seed);
    assert_mass(self, mass, mass + cells);
    free(mass);
    kvs_pack_free(self->view.pack);
    scene_free(self);
}

static void packed_bits_widths_and_groups(void **state) {
    (void)state;
    static const int widths[] = {7, 32, 40, 64, 96, 128, 256, 576},
                     groups[] = {1, 2, 3, 4, 7, 16, 40};
    for (int i = 0; i < 4 * 15; i++) {
        const int width = widths[i % COUNT(widths)];
        const bool latent = width == 576 || width == 40;
        check_packed(open_scene((shape){.key_width = width,
                                        .value_width = latent ? width * 8 / 9 : width,
                                        .values_in_keys = latent,
                                        .group = groups[i % COUNT(groups)],
                                        .lengths = {210},
                                        .seed = i},
                                2),
                     4 + i % 6, 2 + i % 5);
    }
}

static void packed_random_batches(void **state) {
    (void)state;
    for (int seed = 300; seed < 360; seed++) {
        shape wanted = random_shape(seed);
        wanted.key_type = (kvs_type)(seed % 2 ? KVS_F32 : seed / 2 % 3);
        wanted.value_type = (kvs_type)(seed % 2 ? KVS_F32 : seed / 6 % 3);
        wanted.lengths[0] += 140;
        scene *self = open_scene(wanted, 1 + seed % 4);
        if (wanted.masked) scatter_mask(self);
        check_packed(self, 4 + seed / 2 % 6, 2 + seed % 5);
    }
}

/* With every code and every factor at its largest nothing is rounded, and 16-bit sums are at their
 * limit. With any codes, factors of one size are not rounded either. */
static void packed_sums_are_exact(void **state) {
    (void)state;
    enum { DIM = 96 };
    if (!tier->runs_here()) skip();
    uint64_t random = 1;
    for (int i = 0; i < 2 * 4 * 25; i++) {
        const kvs_view view = {.values = "", .key_width = DIM, .value_width = DIM};
        const int key_bits = 4 + i % 5, lanes = 1 + i / 25 % 4;
        const kvs_packed_shape form = kvs_codec_of(&view, key_bits, 2 + i / 5 % 5).shapes[key_bits];
        _Alignas(KVS_CACHE_LINE) uint8_t bytes[2][8192];
        float queries[KVS_QUAD * DIM], sums[2][KVS_QUAD * DIM] = {0},
                                                          logits[2][KVS_QUAD * KVS_PAGE];
        const float zeros[KVS_QUAD] = {0}, limits[KVS_QUAD] = {9, 9, 9, 9};
        const bool largest = i < 4 * 25;
        for (size_t at = 0; at < sizeof *bytes * 2; at++)
            bytes[at % 2][at / 2] = largest ? 255 : (uint8_t)random_next(&random);
        for (int at = 0; at < 2 * DIM; at++) ((uint16_t *)bytes[0])[at] = 0x3C00;
        for (int at = 0; at < DIM + KVS_PAGE; at++)
            ((uint16_t *)(bytes[0] + form.mean_at))[at] = 0x3F80;
        for (int at = 0; at < KVS_QUAD * DIM; at++)
            queries[at] = largest || random_below(&random, 2) ? 1 : -1;
        const uint64_t rows = largest ? UINT64_MAX : random_next(&random);
        for (int j = 0; j < 2; j++) {
            const kvs_kernels *own = j ? tier : unrounded_tier();
            kvs_page_lanes page = {.entry = {&form, bytes[0], bytes[1]},
                                   .queries = queries,
                                   .lanes = lanes,
                                   .next = bytes[0],
                                   .end = bytes[0],
                                   .ahead = {bytes[1], bytes[1], bytes[1], bytes[1]}};
            own->fold_packed(&page);
            own->qk_packed(&page);
            memcpy(logits[j], page.scores, sizeof page.scores);
            if (largest) assert_false(own->weigh_packed(&page, zeros, limits));
            for (int at = 0; at < KVS_QUAD * KVS_PAGE; at++)
                page.scores[at / KVS_PAGE][at % KVS_PAGE] =
                    rows >> at % KVS_PAGE & 1 ? 0 : -INFINITY;
            assert_true(own->weigh_packed(&page, zeros, limits));
            for (int run = 0; run < KVS_RUNS; run++)
                assert_int_equal(page.runs >> run & 1,
                                 kvs_count_bits((uint16_t)(rows >> run * KVS_RUN)) > *limits);
            own->pv_packed(&page, sums[j]);
        }
        for (int at = 0; at < lanes * KVS_PAGE; at++)
            assert_true(fabsf(logits[0][at] - logits[1][at]) < 0.01F);
        for (int at = 0; at < lanes * DIM; at++)
            assert_true(fabsf(sums[0][at] - sums[1][at]) < 0.01F);
    }
}

/* Weights of 0 and 1 are not rounded. Half of the pages have only the least and the largest code,
 * with few rows of one kind, which then lie far from the mean. */
static void packed_latent_sums_are_exact(void **state) {
    (void)state;
    enum { DIM = 352, WIDTH = 288 };
    if (!tier->runs_here()) skip();
    uint64_t random = 1;
    _Alignas(KVS_CACHE_LINE) static uint8_t front[DIM * (4 + KVS_PAGE)], room[WIDTH * 2 * KVS_PAGE];
    const kvs_byte_tile tile = kvs_byte_tile_at(room, 0, WIDTH);
    for (int i = 0; i < 4 * 5; i++) {
        const kvs_view view = {
            .keys = front, .values = front, .key_width = DIM, .value_width = WIDTH};
        const int bits = 4 + i % 5, dropped = kvs_max(bits - KVS_MOST_VALUE_BITS, 0);
        const kvs_packed_shape form = kvs_codec_of(&view, bits, 4).shapes[bits];
        uint8_t *codes = front + kvs_grid_bytes(&form.keys);
        for (int at = 0; at < 2 * DIM; at++)
            ((uint16_t *)front)[at] = kvs_to_half((float)(1 + at % 3));
        for (size_t at = 0; at < kvs_plane_bytes(&form.keys, bits); at++)
            codes[at] = i < 10 ? (uint8_t)random_next(&random) : (at % 64 < 16) == i / 15 ? 255 : 0;
        kvs_page_lanes page = {
            .entry = {&form, .front = front}, .lanes = KVS_QUAD, .runs = i < 5 ? 1 + 3 * i : 15};
        for (int at = 0; at < KVS_QUAD * KVS_PAGE; at++) {
            const int lane = at / KVS_PAGE;
            page.masses[lane] += page.scores[lane][at % KVS_PAGE] =
                !lane || random_below(&random, 2);
            page.peaks[lane] = 1;
            page.inverses[lane] = INT8_MAX;
        }
        float sums[KVS_QUAD][WIDTH] = {0};
        tier->transpose_latent(page.entry, &tile);
        tier->pv_latent(&page, &tile, *sums);
        for (int column = 0; column < WIDTH; column++) {
            const double step = kvs_number_at(front, KVS_F16, DIM + column);
            double values[KVS_PAGE], mean = 0;
            for (int row = 0; row < KVS_PAGE; row++) {
                const int code = (int)kvs_code_at(&form.keys, codes, column, row) >> dropped
                                                                                         << dropped;
                values[row] = kvs_number_at(front, KVS_F16, column) +
                              step * (code + (double)kvs_middle_code(dropped));
                mean += values[row] / KVS_PAGE;
            }
            assert_true(fabs(tile.value_mean[column] - mean) <= step * (1 << dropped) / 2);
            for (int lane = 0; lane < KVS_QUAD; lane++) {
                double sum = 0;
                for (int row = 0; row < KVS_PAGE; row++)
                    sum += page.scores[lane][row] *
                           (page.runs >> row / KVS_RUN & 1 ? values[row] : tile.value_mean[column]);
                assert_true(fabs(sums[lane][column] - sum) < 0.02);
            }
        }
    }
}

/* Queries this long need 7 or 8 bits, or exact keys, and move each lane's highest logit by more
 * than a weight can hold. The oracle's slack would hide the bytes' errors, so they are measured
 * against the rule's limit. */
static void wide_and_exact_keys_keep_their_logits(void **state) {
    (void)state;
    for (int i = 0; i < 4 * 4; i++) {
        static const float lengths[] = {70, 140, 1000, 30000};
        const kvs_type type = (kvs_type)(i / 4 % 3);
        const bool latent = i >= 3 * 4;
        scene *self = open_scene((shape){type, type, .value_width = latent ? 24 : 64,
                                         .values_in_keys = latent, .heads = 2, .group = 1 + i % 5,
                                         .lengths = {900}, .seed = i},
                                 2);
        for (int at = 0; at < self->batch.query_heads * self->view.key_width; at++)
            self->queries[at] = lengths[i % 4] * random_signed(&self->random);
        scene_pack(self, "pack");
        assert_int_equal(kvs_place_in(&self->view.pack->layers[1], 3, 0)->form.key_bits,
                         kvs_min(7 + i % 4, KVS_EXACT_KEYS));
        scene_attend(self, "pack,skip=0");
        scene_unpack(self);
        for (int head = 0; type == KVS_F32 && head < self->batch.query_heads; head++) {
            const double lse = oracle_weights(self, 0, head, (double[900]){0});
            assert_true(fabs(self->lse[head] - lse) < 0.022 + 1e-6 * lse);
        }
        if (i % 4 >= 2) self->logit_slack = 0;
        assert_true(scene_matches(self, true));
        kvs_pack_free(self->view.pack);
        scene_free(self);
    }
}

static void time_tier(void) {
    static const char *const names[] = {"f32", "f16", "bf16", "q8_0", "q4_0", "f8"};
    enum { ROWS = 1024, WIDTH = 128, GROUP = 4 };
    for (int i = 0; i < 2 * KVS_TYPES; i++) {
        const kvs_type type = (kvs_type)(i % KVS_TYPES);
        const int queries = i < KVS_TYPES ? 1 : 96;
        scene *self = open_scene((shape){.key_type = type,
                                         .value_type = type,
                                         .key_width = WIDTH,
                                         .group = GROUP,
                                         .lengths = {ROWS},
                                         .queries = {queries},
                                         .bidirectional = true},
                                 1);
        const clock_t start = clock();
        int calls = 0;
        for (; clock() - start < CLOCKS_PER_SEC / 5; calls++) scene_attend(self, "dense");
        const double seconds = (double)(clock() - start) / CLOCKS_PER_SEC;
        printf("%-6s %-4s %2d queries: %6.1f GFLOP/s on one thread\n", tier->name, names[type],
               queries, calls * 4e-9 * ROWS * WIDTH * GROUP * queries / seconds);
        scene_free(self);
    }
}

int main(int argc, char **argv) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(every_length_around_a_tile),
                                       cmocka_unit_test(every_type_width_and_group),
                                       cmocka_unit_test(every_f8_number),
                                       cmocka_unit_test(random_batches),
                                       cmocka_unit_test(long_chunks_and_long_contexts),
                                       cmocka_unit_test(hidden_rows_may_hold_nan),
                                       cmocka_unit_test(one_live_row_over_eight_workers),
                                       cmocka_unit_test(huge_logits_keep_their_weights),
                                       cmocka_unit_test(sums_are_wider_than_f16),
                                       cmocka_unit_test(layouts_give_identical_results),
                                       cmocka_unit_test(attention_mass),
                                       cmocka_unit_test(page_summaries),
                                       cmocka_unit_test(packed_bits_widths_and_groups),
                                       cmocka_unit_test(packed_random_batches),
                                       cmocka_unit_test(packed_sums_are_exact),
                                       cmocka_unit_test(packed_latent_sums_are_exact),
                                       cmocka_unit_test(wide_and_exact_keys_keep_their_logits)};
    int failed = 0;
    while (next_tier()) {
        failed += cmocka_run_group_tests_name(tier->name, tests, NULL, NULL);
        if (!failed && tier->runs_here() && argc > 1 && strcmp(argv[1], "--time") == 0) time_tier();
    }
    const struct CMUnitTest packed[] = {cmocka_unit_test(packed_bits_widths_and_groups),
                                        cmocka_unit_test(packed_random_batches),
                                        cmocka_unit_test(wide_and_exact_keys_keep_their_logits)};
    tier = unrounded_tier();
    if (!getenv("TIER")) failed += cmocka_run_group_tests_name(tier->name, packed, NULL, NULL);
    return failed != 0;
}
