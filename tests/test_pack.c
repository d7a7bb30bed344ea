/* pack: the codes' error, a host's pack through its events, and one-pass decode. The kernels are
 * in check_kernels.c, and a store's life in test_pack_store.c. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "api/store.h"
#include "common/system.h"
#include "conversation.h"
#include "numbers.h"
#include "packed.h"
#include "random.h"

enum { ROWS = 1000, WIDEST = 576, LAYER = 1 };

static kvs_pack_info info_of(const scene *self) {
    kvs_pack_info info = {.size = sizeof info};
    assert_ok(kvs_pack_describe(self->context, self->view.pack, LAYER, &info));
    return info;
}

static bool holds(const scene *self, int token) {
    return kvs_pack_holds(self->view.pack, LAYER, token);
}

static void read_back(scene *self) {
    assert_ok(kvs_pack_read(self->context, self->view.pack, LAYER, 0, self->positions,
                            (void *)self->view.keys,
                            self->shape.values_in_keys ? NULL : (void *)self->view.values));
}

typedef struct errors {
    double worst, mean_square;
} errors;

/* Of the rows from 64 up to 768, which are packed. */
static errors compare(kvs_type type, const void *a, const void *b, int width) {
    errors found = {0};
    for (int i = PAGE * width; i < 12 * PAGE * width; i++) {
        const double error = decode_number(type, a, i) - decode_number(type, b, i);
        found.worst = fabs(error) <= found.worst ? found.worst : fabs(error);
        found.mean_square += error * error / (11 * PAGE * width);
    }
    return found;
}

static void rows_come_back_within_half_a_step(void **state) {
    (void)state;
    static const int widths[] = {7, 40, 64, 80, 256};
    for (int i = 0; i < 15; i++) {
        const int key_bits = 4 + i % 5, value_bits = 2 + (i + i / 5) % 5, width = widths[i / 3];
        const shape wanted = {.key_width = width, .lengths = {ROWS}, .seed = i};
        scene *self = scene_new(wanted), *original = scene_new(wanted);
        char policy[64];
        snprintf(policy, sizeof policy, "pack,key_bits=%d,value_bits=%d", key_bits, value_bits);
        scene_pack(self, policy);
        for (int token = 0; token < ROWS; token++)
            assert_int_equal(holds(self, token), token >= PAGE && token < 13 * PAGE);
        read_back(self);
        /* Keys span 2. Values have a variance of 1 / 3, and lose what a Gaussian does on its best
         * even grid, over what it keeps. */
        static const double lost[] = {[2] = 0.1188, 0.03744, 0.01154, 0.003495, 0.00104};
        const double key_step = 2.0 / ((1 << key_bits) - 1);
        assert_true(compare(KVS_F32, self->view.keys, original->view.keys, width).worst <=
                    key_step / 2 + 0x1p-10);
        assert_true(compare(KVS_F32, self->view.values, original->view.values, width).mean_square <=
                    lost[value_bits] / (1 - lost[value_bits]) / 3);
        scene_free(original);
        scene_free_packed(self);
    }
}

static void a_value_that_is_the_same_in_all_channels_is_coded_as_well(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {ROWS}});
    scene_fill_value(self, 0, 100, 0, 7);
    scene_pack(self, "pack,value_bits=4");
    read_back(self);
    double squares = 0;
    for (int i = 0; i < 64; i++)
        squares += pow(decode_number(KVS_F32, self->view.values, 100 * 64 + i) - 7, 2);
    /* Rotated into one channel, it would come back with an error of 2.6. */
    assert_true(sqrt(squares / 64) < 1);
    scene_free_packed(self);
}

static void what_a_page_of_values_shares_costs_no_precision(void **state) {
    (void)state;
    scene *self = scene_new((shape){.lengths = {ROWS}}), *original = scene_new(self->shape);
    for (int i = 0; i < ROWS * 64; i++)
        ((float *)self->view.values)[i] = ((float *)original->view.values)[i] += (float)(i % 64);
    scene_pack(self, "pack");
    read_back(self);
    /* As above, and the mean's rounding to bf16 adds under 2% to what is coded. */
    assert_true(compare(KVS_F32, self->view.values, original->view.values, 64).mean_square <
                1.02 * 0.0117 / 3);
    scene_free(original);
    scene_free_packed(self);
}

static int bits_of(const kvs_packed *layer, int token, int head) {
    return kvs_place_in(layer, kvs_page_of_home(kvs_home_of(layer, token)), head)->form.key_bits;
}

/* With keys that span 2, scaled queries of this length have a logit's error at 0.9 of the limit. */
static float length_for(int bits) {
    return 0.9F * 0.22F * sqrtf(12) * (float)((1 << bits) - 1) / 2;
}

static void set_query(scene *self, int query, int head, float length) {
    for (int i = 0; i < 64; i++)
        self->queries[(query * self->batch.query_heads + head) * 64 + i] =
            (i % 3 ? length : -length) / 8 / self->batch.scale;
}

static void each_head_gets_the_bits_that_its_own_sequence_needs(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "pack,key_bits=5"};
    for (int named = 0; named < 2; named++) {
        scene *self = scene_new((shape){.heads = 6, .sequences = 2, .lengths = {ROWS, ROWS}});
        for (int i = 0; i < 2 * 6; i++)
            set_query(self, i / 6, i % 6, length_for(i < 6 ? 4 + i : 15 - i));
        scene_pack(self, policies[named]);
        for (int i = 0; i < 2 * 6; i++) {
            for (int token = PAGE; token < 13 * PAGE; token += PAGE)
                assert_int_equal(bits_of(&self->view.pack->layers[LAYER],
                                         (int)scene_slot(self, i / 6, token), i % 6),
                                 named   ? 5
                                 : i < 6 ? 4 + i
                                         : 15 - i);
        }
        assert_ok(kvs_pack_forget(self->context, self->view.pack, LAYER, 0, 2 * ROWS, false));
        scene_free_packed(self);
    }
    scene *self = scene_new((shape){.lengths = {ROWS}});
    self->shape.lengths[0] = 0;
    scene_pack(self, "pack");
    assert_ok(kvs_pack_age(self->context, &self->view, NULL, ROWS, NULL));
    assert_int_equal(bits_of(&self->view.pack->layers[LAYER], PAGE, 0), 6);
    scene_free_packed(self);
}

static void a_store_keeps_the_keys_that_no_bits_serve(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "streaming,budget=64,recall=skim"};
    for (int i = 0; i < 2; i++) {
        stored *self =
            stored_new((shape){KVS_F16, KVS_F16, .heads = 2, .lengths = {ROWS}}, policies[i], 1);
        stored_append(self, ROWS - 1);
        stored_feed(self, 1);
        set_query(self->scene, 0, 1, 3000);
        assert_ok(kvs_store_attend(self->context, self->store, 0, &self->scene->batch,
                                   self->scene->out, NULL));
        stored_swap_for_copy(self);
        stored_evict(self, NULL);
        kvs_pack *pack = self->store->sequence.pack;
        assert_int_equal(bits_of(pack->layers, 500, 0), 4);
        assert_int_equal(bits_of(pack->layers, 500, 1), KVS_EXACT_KEYS);
        uint16_t keys[2][64];
        assert_ok(kvs_pack_read(self->context, pack, 0, 500, 1, keys, NULL));
        for (int j = 0; j < 64; j++)
            assert_true(decode_number(KVS_F16, (const uint8_t *)keys[1], j) ==
                        scene_key(self->scene, 0, 500, 1, j));
        stored_free(self);
    }
}

/* As a host that saves its state and restores it. The sequence starts at `first`. */
static void pack_again(scene *self, int first) {
    int64_t slots[ROWS];
    for (int i = first; i < ROWS; i++) slots[i - first] = i;
    assert_ok(kvs_pack_forget(self->context, self->view.pack, LAYER, 0, ROWS, true));
    assert_int_equal(info_of(self).tokens, 0);
    assert_ok(kvs_pack_age(self->context, &self->view, slots, ROWS - first, NULL));
    read_back(self);
}

static void packing_again_and_again_adds_no_error_that_grows(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "pack,key_bits=6,value_bits=6",
                                           "pack,key_bits=5,value_bits=2"};
    for (int turn = 0; turn < 6; turn++) {
        const kvs_type type = turn % 2 ? KVS_BF16 : KVS_F16;
        const shape wanted = {.key_type = type, .value_type = type, .lengths = {ROWS}};
        scene *self = scene_new(wanted), *original = scene_new(wanted);
        scene_pack(self, policies[turn / 2]);
        read_back(self);
        const uint64_t bytes = info_of(self).bytes_resident;
        const errors keys = compare(type, self->view.keys, original->view.keys, 64);
        const errors values = compare(type, self->view.values, original->view.values, 64);
        for (int i = 0; i < 20; i++) pack_again(self, 0);
        assert_true(compare(type, self->view.keys, original->view.keys, 64).mean_square <
                    1.05 * keys.mean_square);
        assert_true(compare(type, self->view.values, original->view.values, 64).mean_square <
                    1.05 * values.mean_square);
        assert_int_equal(info_of(self).bytes_resident, bytes);
        /* Among other neighbours, a key takes one more grid, of up to twice the step. A value takes
         * one more too, and then no others. */
        pack_again(self, 1);
        const errors moved = compare(type, self->view.values, original->view.values, 64);
        assert_true(moved.mean_square < 4 * values.mean_square);
        for (int i = 0; i < 60; i++) pack_again(self, random_below(&self->random, PAGE));
        assert_true(compare(type, self->view.keys, original->view.keys, 64).mean_square <
                    8 * keys.mean_square);
        assert_true(compare(type, self->view.values, original->view.values, 64).mean_square <
                    1.05 * moved.mean_square);
        scene_free(original);
        scene_free_packed(self);
    }
}

static void rows_that_cannot_be_coded_stay_exact(void **state) {
    (void)state;
    scene *self = scene_new((shape){.heads = 2, .lengths = {ROWS}, .masked = true});
    static const float numbers[] = {NAN, INFINITY, -INFINITY, 1e6F, 20};
    for (int i = 0; i < 5; i++) {
        scene_fill_key(self, 0, 100 + i, i % 2, numbers[i]);
        scene_fill_value(self, 0, 200 + i, i % 2, numbers[i]);
        if (i < 4) scene_set_mask(self, 0, 100 + i, -INFINITY);
        scene_set_mask(self, 0, 200 + i, -INFINITY);
    }
    for (int token = 5 * PAGE; token < 6 * PAGE; token++) scene_fill_key(self, 0, token, 0, 1e-6F);
    scene_fill_value(self, 0, 204 + PAGE, 0, 40);
    scene_pack(self, "pack");
    for (int token = PAGE; token < 13 * PAGE; token++)
        assert_int_equal(holds(self, token),
                         token != 204 + PAGE && !(token >= 100 && token < 105) &&
                             !(token >= 200 && token < 204) && token / PAGE != 5);
    scene_attend(self, "pack,skip=0");
    scene_unpack(self);
    assert_matches_oracle(self);
    scene_free_packed(self);
}

static void scattered_tokens_get_what_ordered_ones_do(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "pack,gamma=0.8", "pack,key_bits=7"};
    for (int i = 0; i < 6; i++) {
        const shape wanted = {
            .heads = 2, .group = 2, .lengths = {ROWS}, .queries = {i < 3 ? 1 : 20}};
        scene *ordered = scene_new(wanted), *self = scene_new(wanted);
        int32_t map[ROWS];
        for (int slot = 0; slot < ROWS; slot++) {
            const size_t bytes = self->view.key_token_stride, token = map[slot] = slot * 7 % ROWS;
            memcpy((uint8_t *)self->view.keys + token * bytes,
                   (const uint8_t *)ordered->view.keys + slot * bytes, bytes);
            memcpy((uint8_t *)self->view.values + token * bytes,
                   (const uint8_t *)ordered->view.values + slot * bytes, bytes);
        }
        scene_pack(ordered, policies[i % 3]);
        scene_attend(ordered, policies[i % 3]);
        self->shape.lengths[0] = 0;
        scene_pack(self, policies[i % 3]);
        self->shape.lengths[0] = ROWS;
        self->view.slot_map = map;
        assert_ok(kvs_pack_age_for(self->context, &self->view, &self->batch, NULL, ROWS, NULL));
        scene_attend(self, policies[i % 3]);
        assert_memory_equal(self->out, ordered->out, sizeof(float) * wanted.queries[0] * 4 * 64);

        /* In the order of the cells, each of a page's rows is an item of its own. */
        self->view.slot_map = NULL;
        self->batch.bidirectional = true;
        scene_attend(self, "dense");
        scene_unpack(self);
        assert_matches_oracle(self);
        scene_free_packed(ordered);
        scene_free_packed(self);
    }
}

static void an_export_comes_back_whole_or_is_refused(void **state) {
    (void)state;
    scene *self = scene_new((shape){.heads = 2, .lengths = {ROWS}});
    kvs_context *context = self->context;
    int32_t tokens[ROWS];
    for (int i = 0; i < ROWS; i++) tokens[i] = i;
    scene_pack(self, "pack,gamma=0.5");
    scene_attend(self, "pack,gamma=0.5");
    kvs_pack *pack = self->view.pack;
    float before[2 * 64];
    memcpy(before, self->out, sizeof before);
    size_t size;
    assert_ok(kvs_pack_export(context, pack, LAYER, tokens, ROWS, NULL, &size));
    uint8_t *bytes = malloc(size);
    assert_ok(kvs_pack_export(context, pack, LAYER, tokens, ROWS, bytes, &size));
    assert_ok(kvs_pack_forget(context, pack, LAYER, 0, ROWS, false));
    assert_int_equal(kvs_pack_import(context, pack, 0, tokens, ROWS, bytes, size),
                     KVS_ERR_ARGUMENT);
    assert_int_equal(kvs_pack_import(context, pack, LAYER, tokens, ROWS, bytes, size - 1),
                     KVS_ERR_ARGUMENT);
    bytes[402] ^= 1;
    assert_int_equal(kvs_pack_import(context, pack, LAYER, tokens, ROWS, bytes, size),
                     KVS_ERR_ARGUMENT);
    assert_int_equal(info_of(self).tokens, 0);
    bytes[402] ^= 1;
    assert_ok(kvs_pack_import(context, pack, LAYER, tokens, ROWS, bytes, size));
    scene_attend(self, "pack,gamma=0.5");
    assert_memory_equal(before, self->out, sizeof before);
    free(bytes);
    scene_free_packed(self);
}

/* ---- Shifts ---- */

static void turn_key(scene *self, const kvs_rotation *rotation, int token, int head, int shift) {
    float key[WIDEST];
    for (int i = 0; i < self->view.key_width; i++)
        key[i] = (float)scene_key(self, 0, token, head, i);
    for (int i = 0; i < rotation->pairs; i++) {
        float *x = key + rotation->first_channel + (rotation->interleaved ? 2 * i : i);
        float *y = x + (rotation->interleaved ? 1 : rotation->pairs);
        const double angle = (double)shift * rotation->frequencies[i], old = *x;
        *x = (float)(old * cos(angle) - *y * sin(angle));
        *y = (float)(old * sin(angle) + *y * cos(angle));
    }
    scene_set_key(self, 0, token, head, key);
}

static void shifts_lose_nothing(void **state) {
    (void)state;
    static const char *const policies[] = {"pack,skip=0", "pack,gamma=0.9999999",
                                           "pack,key_bits=8,skip=0"};
    float frequencies[16];
    for (int i = 0; i < 16; i++) frequencies[i] = powf(1e4F, -(float)i / 16);
    for (int i = 0; i < 6; i++) {
        const bool latent = i % 2;
        const kvs_rotation rotation = {sizeof rotation, frequencies, latent ? 64 : 0, 16, latent};
        const shape wanted = {.key_width = latent ? 96 : 64,
                              .value_width = 64,
                              .group = 5,
                              .heads = 2 - latent,
                              .values_in_keys = latent,
                              .lengths = {ROWS}};
        scene *self = scene_new(wanted), *model = scene_new(wanted);
        scene_pack(self, policies[i % 3]);
        scene_pack(model, policies[i % 3]);
        read_back(model);
        int32_t shifts[ROWS] = {0};
        for (int round = 0; round < 30; round++) {
            for (int token = 300; token < ROWS; token++) shifts[token] = round * 7 - 100;
            assert_ok(kvs_pack_shift(self->context, &self->view, &rotation, shifts, ROWS));
            for (int row = 0; row < ROWS * wanted.heads; row++) {
                const int token = row / wanted.heads, head = row % wanted.heads;
                turn_key(model, &rotation, token, head, shifts[token]);
                if (!holds(self, token)) turn_key(self, &rotation, token, head, shifts[token]);
            }
        }
        for (int token = PAGE; token < 13 * PAGE; token++)
            assert_int_equal(holds(self, token), token < 4 * PAGE || token >= 300);
        scene_attend(self, policies[i % 3]);
        read_back(self);
        assert_true(compare(KVS_F32, self->view.keys, model->view.keys, wanted.key_width).worst <
                    1e-4);
        scene_unpack(self);
        assert_matches_oracle(self);
        scene_free_packed(self);
        scene_free_packed(model);
    }
}

/* Each round shifts and scales all keys, and saves and restores them among other neighbours. */
static void shifts_between_restores_add_no_error_that_grows(void **state) {
    (void)state;
    float frequencies[32];
    for (int i = 0; i < 32; i++) frequencies[i] = powf(1e4F, -(float)i / 32);
    const kvs_rotation rotation = {sizeof rotation, frequencies, .pairs = 32};
    scene *self = scene_new((shape){.lengths = {ROWS}}), *model = scene_new(self->shape);
    int32_t shifts[ROWS];
    scene_pack(self, "pack,key_bits=5");
    assert_int_equal(kvs_pack_scale(self->context, self->view.pack, LAYER, 2), KVS_ERR_ARGUMENT);
    read_back(self);
    const errors first = compare(KVS_F32, self->view.keys, model->view.keys, 64);
    for (int round = 0; round < 30; round++) {
        const float factor = round % 2 ? 0.8F : 1.25F;
        for (int token = 0; token < ROWS; token++) shifts[token] = -3 - round;
        assert_ok(kvs_pack_shift(self->context, &self->view, &rotation, shifts, ROWS));
        assert_ok(kvs_pack_scale(self->context, self->view.pack, LAYER, factor));
        for (int i = 0; i < 2 * ROWS; i++) {
            scene *own = i % 2 ? self : model;
            turn_key(own, &rotation, i / 2, 0, shifts[0]);
            for (int j = 0; j < 64; j++) ((float *)own->view.keys)[i / 2 * 64 + j] *= factor;
        }
        read_back(self);
        pack_again(self, random_below(&self->random, PAGE));
    }
    /* As with no shift. One new error in each round would make it about 100 times. */
    assert_true(compare(KVS_F32, self->view.keys, model->view.keys, 64).mean_square <
                8 * first.mean_square);
    scene_attend(self, "pack,key_bits=5,skip=0");
    scene_unpack(self);
    assert_matches_oracle(self);
    scene_free(model);
    scene_free_packed(self);
}

/* ---- One pass ---- */

static void keys_are_read_once_and_values_in_the_runs_that_matter(void **state) {
    (void)state;
    for (int page = 1; page < 13; page++) {
        const int queries = page % 3 ? 1 : 5;
        scene *self = scene_new(
            (shape){.heads = 2, .group = 1 + page % 6, .lengths = {ROWS}, .queries = {queries}});
        int32_t rows_read[2];
        self->batch.rows_read = rows_read;
        scene_fill_queries(self, 1);
        for (int head = 0; head < 2; head++) { /* a sink, and a needle */
            scene_fill_key(self, 0, 0, head, 1.7F);
            scene_fill_key(self, 0, page * PAGE + 5 * page, head, 1.7F);
        }
        scene_pack(self, "pack,key_bits=4");
        const kvs_counters counters = scene_attend(self, "pack,key_bits=4");
        const int exact = ROWS - 12 * PAGE, front = 2 * 128 + 2048 + 2 * 128;
        assert_true(rows_read[0] == exact + KVS_RUN && rows_read[1] == exact + KVS_RUN);
        assert_true(counters.sparse_steps == (uint64_t)queries && !counters.prompt_queries);
        assert_int_equal(counters.bytes_read, 2 * (exact * 512 + 12 * front + 512));
        scene_unpack(self);
        assert_matches_oracle(self);
        scene_free_packed(self);
    }
}

static void unread_runs_hold_no_more_than_is_allowed_on_any_threads(void **state) {
    (void)state;
    static const char *const policies[] = {"pack,value_bits=6", "pack,value_bits=6,gamma=0.9"};
    for (int i = 0; i < 18; i++) {
        scene *self = scene_new(
            (shape){.group = 1 + i % 3, .values_in_keys = i >= 12, .lengths = {ROWS}, .seed = i});
        for (int at = 0; at < self->batch.query_heads * 64; at++) self->queries[at] *= 12;
        scene_pack(self, policies[i % 2]);
        int32_t rows_read[2];
        float first[3 * 64];
        for (int turn = 0; turn < 2; turn++) {
            assert_ok(kvs_context_set_threads(self->context, turn ? 2 + i : 1));
            self->batch.rows_read = &rows_read[turn];
            scene_attend(self, policies[i % 2]);
            if (!turn) memcpy(first, self->out, sizeof(float) * self->batch.query_heads * 64);
        }
        assert_true(rows_read[0] == rows_read[1] && rows_read[0] < ROWS);
        for (int at = 0; at < self->batch.query_heads * 64; at++)
            assert_true(fabsf(first[at] - self->out[at]) < 1e-5F);
        /* A value is within 1.5 of its page's mean. */
        scene_unpack(self);
        self->value_slack += 1.5 * (i % 2 ? 0.1 : 0.25);
        assert_matches_oracle(self);
        scene_free_packed(self);
    }
}

static void unread_runs_count_as_their_pages_mean(void **state) {
    (void)state;
    scene *self = scene_new((shape){.group = 2, .lengths = {ROWS}, .masked = true});
    scene_fill_queries(self, 0);
    for (int token = 0; token < ROWS; token++) {
        scene_fill_value(self, 0, token, 0, token >= PAGE && token < 13 * PAGE ? 1 + token % 2 : 0);
        if (!token) scene_set_mask(self, 0, token, logf(1 + 2 * ROWS));
    }
    scene_pack(self, "pack,gamma=0.5");
    int32_t rows_read;
    self->batch.rows_read = &rows_read;
    scene_attend(self, "pack,gamma=0.5");
    assert_int_equal(rows_read, ROWS - 12 * PAGE);
    assert_true(fabs(self->out[0] - 1.5 * 12 * PAGE / (3 * ROWS)) < 0x1p-7);

    /* The mean of a page that is partly hidden would tell of the hidden rows. */
    scene_set_mask(self, 0, 3 * PAGE, -INFINITY);
    scene_attend(self, "pack,gamma=0.5");
    assert_int_equal(rows_read, ROWS - 11 * PAGE - 1);
    scene_free_packed(self);
}

/* One row in four is high, so a page's mean lies far from the middle of its grid. */
static void unread_mla_runs_count_as_their_pages_mean(void **state) {
    (void)state;
    scene *self = scene_new((shape){
        .value_width = 32, .values_in_keys = true, .group = 6, .lengths = {ROWS}, .masked = true});
    scene_fill_queries(self, 0);
    for (int token = 0; token < ROWS; token++)
        scene_fill_key(self, 0, token, 0,
                       token >= PAGE && token < 13 * PAGE ? 1 + !(token % 4) : 0);
    scene_set_mask(self, 0, 0, logf(1 + 2 * ROWS));
    scene_pack(self, "pack,gamma=0.5");
    int32_t rows_read;
    self->batch.rows_read = &rows_read;
    scene_attend(self, "pack,gamma=0.5");
    assert_int_equal(rows_read, ROWS - 12 * PAGE);
    const double share = 12.0 * PAGE / (3 * ROWS), half_step = 0.5 / 63;
    for (int i = 0; i < 6 * 32; i++) assert_true(fabs(self->out[i] / share - 1.25) < half_step);

    scene_set_mask(self, 0, 3 * PAGE, -INFINITY);
    scene_attend(self, "pack,gamma=0.5");
    assert_int_equal(rows_read, ROWS - 11 * PAGE - 1);
    scene_free_packed(self);
}

/* ---- Memory ---- */

/* Short sequences come and go at random, with other widths each time, over more than a segment. */
static void pages_of_any_widths_share_their_memory_and_give_it_back(void **state) {
    (void)state;
    enum { SEQUENCES = 40, TOKENS = 10 * PAGE, BYTES = TOKENS * 2 * 64 * 2 };
    scene *self = scene_new((shape){KVS_F16, KVS_F16, .heads = 2, .lengths = {SEQUENCES * TOKENS}});
    uint8_t *got = calloc(2, BYTES);
    uint64_t hashes[SEQUENCES] = {0};
    self->shape.lengths[0] = 0;
    scene_pack(self, "pack,window=0");
    const kvs_packed *layer = &self->view.pack->layers[LAYER];
    for (int turn = 0; turn < 10 * SEQUENCES; turn++) {
        const int own = turn < SEQUENCES ? turn : random_below(&self->random, SEQUENCES);
        int64_t slots[TOKENS];
        for (int i = 0; i < TOKENS; i++) slots[i] = own * TOKENS + i;
        for (int head = 0; head < 2; head++)
            set_query(self, 0, head, length_for(4 + random_below(&self->random, 6)));
        for (int again = !hashes[own]; again < 2; again++) {
            if (again) {
                assert_ok(kvs_pack_forget(self->context, self->view.pack, LAYER, own * TOKENS,
                                          TOKENS, false));
                assert_ok(kvs_pack_age_for(self->context, &self->view, &self->batch, slots, TOKENS,
                                           NULL));
            }
            assert_ok(kvs_pack_read(self->context, self->view.pack, LAYER, own * TOKENS, TOKENS,
                                    got, got + BYTES));
            const uint64_t hash = mix_bytes(1, got, (size_t)2 * BYTES);
            assert_true(again || hash == hashes[own]);
            hashes[own] = hash;
        }
    }
    /* Each end of a sequence's stretch may share a page of the system's, in each head and side. */
    assert_true(segment_bytes(layer) <=
                layer->entry_bytes + SEQUENCES * kvs_whole_pages(1) * 2 * 2 * 2);
    assert_in_range(layer->page_count, KVS_SEGMENT_PAGES, 2 * layer->pages_held);
    assert_ok(kvs_pack_forget(self->context, self->view.pack, LAYER, 0, SEQUENCES * TOKENS, false));
    assert_true(!segment_bytes(layer) && !layer->entry_bytes && !layer->page_count);
    free(got);
    scene_free_packed(self);
}

/* ---- Refusals ---- */

static void assert_refused(kvs_context *context, kvs_status status, const char *words) {
    assert_int_not_equal(status, KVS_OK);
    assert_error_mentions(context, words);
}

static void what_has_no_kernel_is_refused_by_name(void **state) {
    (void)state;
    static const char *const policies[][2] = {
        {"pack,key_bits=3", "key_bits is '3'; it must be a whole number from 4 to 8"},
        {"pack,value_bits=8", "value_bits is '8'; it must be a whole number from 2 to 6"},
        {"pack,archive=.", "pack has no key 'archive'"},
        {"knorm,key_bits=4", "need recall=skim"},
        {"pack", "needs a kvs_store, or a view that has a kvs_pack"}};
    scene *self = scene_new((shape){.lengths = {ROWS}});
    kvs_context *context = self->context;
    for (int i = 0; i < 5; i++)
        assert_refused(context, scene_try(self, policies[i][0]), policies[i][1]);
    assert_refused(context, kvs_pack_create(context, NULL, 1, &self->view.pack),
                   "not the policy pack");
    scene_pack(self, "pack");
    assert_refused(context, scene_try(self, "skim"), "takes auto, pack or dense");
    assert_refused(context, scene_try(self, "pack,key_bits=4"), "other settings");
    kvs_batch two = self->batch;
    two.sequences = 2;
    assert_refused(context, kvs_pack_age_for(context, &self->view, &two, NULL, ROWS, NULL),
                   "a call packs one");
    assert_refused(context, kvs_pack_age(context, &self->view, NULL, ROWS + 1, NULL), "1000 slots");
    assert_refused(context,
                   kvs_pack_age(context, &self->view, (int64_t[ROWS]){[800] = -1}, ROWS, NULL),
                   "token 800 of the sequence lies outside");
    assert_refused(context, kvs_pack_read(context, self->view.pack, 2, 0, 1, NULL, NULL),
                   "layer is 2");
    self->view.key_width = 32;
    assert_refused(context, scene_try(self, "pack"), "differ in heads, width or type");
    scene_free_packed(self);

    static const struct {
        shape rows;
        const char *words;
    } stores[] = {{{.key_type = KVS_Q8_0, .lengths = {1}}, "quantised already"},
                  {{.key_width = 1056, .lengths = {1}}, "at most 1024 wide, and these are 1056"},
                  {{.alibi = true, .lengths = {1}}, "no mask, ALiBi"}};
    for (int i = 0; i < 3; i++) {
        stored *own = stored_new(stores[i].rows, "pack", 1);
        kvs_status status =
            kvs_store_append(own->context, own->store, 0, &own->scene->view, NULL, 1);
        if (!status)
            status = kvs_store_attend(own->context, own->store, 0, &own->scene->batch,
                                      own->scene->out, NULL);
        assert_refused(own->context, status, stores[i].words);
        stored_free(own);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_come_back_within_half_a_step),
        cmocka_unit_test(a_value_that_is_the_same_in_all_channels_is_coded_as_well),
        cmocka_unit_test(packing_again_and_again_adds_no_error_that_grows),
        cmocka_unit_test(rows_that_cannot_be_coded_stay_exact),
        cmocka_unit_test(scattered_tokens_get_what_ordered_ones_do),
        cmocka_unit_test(an_export_comes_back_whole_or_is_refused),
        cmocka_unit_test(shifts_lose_nothing),
        cmocka_unit_test(what_a_page_of_values_shares_costs_no_precision),
        cmocka_unit_test(each_head_gets_the_bits_that_its_own_sequence_needs),
        cmocka_unit_test(a_store_keeps_the_keys_that_no_bits_serve),
        cmocka_unit_test(keys_are_read_once_and_values_in_the_runs_that_matter),
        cmocka_unit_test(unread_runs_hold_no_more_than_is_allowed_on_any_threads),
        cmocka_unit_test(unread_runs_count_as_their_pages_mean),
        cmocka_unit_test(unread_mla_runs_count_as_their_pages_mean),
        cmocka_unit_test(pages_of_any_widths_share_their_memory_and_give_it_back),
        cmocka_unit_test(shifts_between_restores_add_no_error_that_grows),
        cmocka_unit_test(what_has_no_kernel_is_refused_by_name)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
