/* pack: the codes' error, a host's pack through its events, the archive, and the store. The kernels
 * are in check_kernels.c. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include "api/store.h"
#include "common/system.h"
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

static void close_scene(scene *self) {
    kvs_pack_free(self->view.pack);
    scene_free(self);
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
        const int key_bits = 4 + i % 3, value_bits = 2 + i % 5, width = widths[i / 3];
        const shape wanted = {.key_width = width, .lengths = {ROWS}, .seed = i};
        scene *self = scene_new(wanted), *original = scene_new(wanted);
        char policy[64];
        snprintf(policy, sizeof policy, "pack,key_bits=%d,value_bits=%d", key_bits, value_bits);
        scene_pack(self, policy);
        for (int token = 0; token < ROWS; token++)
            assert_int_equal(holds(self, token), token >= PAGE && token < 13 * PAGE);
        read_back(self);
        /* Keys span 2. The peak of n numbers is expected within sqrt(2 ln 2n) deviations. */
        const double key_step = 2.0 / ((1 << key_bits) - 1);
        const double value_step = 2 * sqrt(2 * log(2 * width) / 3) / ((1 << value_bits) - 1);
        assert_true(compare(KVS_F32, self->view.keys, original->view.keys, width).worst <=
                    key_step / 2 + 0x1p-10);
        assert_true(compare(KVS_F32, self->view.values, original->view.values, width).mean_square <=
                    value_step * value_step / 12);
        scene_free(original);
        close_scene(self);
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
    /* Turned into one channel, it would come back with an error of 2.6. */
    assert_true(sqrt(squares / 64) < 1);
    close_scene(self);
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
    for (kvs_type type = KVS_F16; type <= KVS_BF16; type++) {
        const shape wanted = {.key_type = type, .value_type = type, .lengths = {ROWS}};
        scene *self = scene_new(wanted), *original = scene_new(wanted);
        scene_pack(self, "pack");
        read_back(self);
        const errors keys = compare(type, self->view.keys, original->view.keys, 64);
        const errors values = compare(type, self->view.values, original->view.values, 64);
        for (int i = 0; i < 20; i++) pack_again(self, 0);
        assert_true(compare(type, self->view.keys, original->view.keys, 64).mean_square <
                    1.05 * keys.mean_square);
        /* Among other neighbours, a row takes one more grid, of up to twice the step. */
        for (int i = 0; i < 60; i++) pack_again(self, random_below(&self->random, PAGE));
        assert_true(compare(type, self->view.keys, original->view.keys, 64).mean_square <
                    8 * keys.mean_square);
        assert_true(compare(type, self->view.values, original->view.values, 64).mean_square <
                    1.05 * values.mean_square);
        scene_free(original);
        close_scene(self);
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
    scene_pack(self, "pack");
    for (int token = PAGE; token < 13 * PAGE; token++)
        assert_int_equal(holds(self, token), !(token >= 100 && token < 105) &&
                                                 !(token >= 200 && token < 204) &&
                                                 token / PAGE != 5);
    scene_attend(self, "pack");
    scene_unpack(self);
    assert_matches_oracle(self);
    close_scene(self);
}

static void scattered_tokens_get_what_ordered_ones_do(void **state) {
    (void)state;
    static const char *const policies[] = {"pack", "pack,gamma=0.8", "pack,archive=."};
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
        assert_ok(kvs_pack_age(self->context, &self->view, NULL, ROWS, NULL));
        scene_attend(self, policies[i % 3]);
        assert_memory_equal(self->out, ordered->out, sizeof(float) * wanted.queries[0] * 4 * 64);

        /* In the order of the cells, each of a page's rows is an item of its own. */
        self->view.slot_map = NULL;
        self->batch.bidirectional = true;
        scene_attend(self, "dense");
        scene_unpack(self);
        assert_matches_oracle(self);
        close_scene(ordered);
        close_scene(self);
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
    close_scene(self);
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
    static const char *const policies[] = {"pack", "pack,gamma=0.9999999", "pack,archive=."};
    float frequencies[16];
    for (int i = 0; i < 16; i++) frequencies[i] = powf(1e4F, -(float)i / 16);
    for (int i = 0; i < 6; i++) {
        const bool latent = i % 2, archived = i % 3 == 2;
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
        if (archived) { /* what it does not recall has 5 and 4 bits */
            self->logit_slack = self->value_slack = 0.1;
        } else {
            scene_unpack(self);
        }
        assert_matches_oracle(self);
        close_scene(self);
        close_scene(model);
    }
}

/* ---- gamma ---- */

/* One key in each of these pages draws each query head. */
static void plant_needles(scene *self, int first, int count) {
    for (int i = 0; i < self->batch.query_heads * self->view.key_width; i++)
        self->queries[i] = 1 + self->queries[i] / 4;
    for (int i = 0; i < count * self->shape.heads; i++)
        scene_fill_key(self, 0, first + i / self->shape.heads * PAGE, i % self->shape.heads, 1.7F);
}

static void keys_that_are_scanned_and_then_attended_count_twice(void **state) {
    (void)state;
    static const char *const policies[] = {"pack,key_bits=6,value_bits=6", "pack,gamma=0.9999999",
                                           "pack,key_bits=6,value_bits=6,archive=."};
    uint64_t bytes[3];
    for (int i = 0; i < 3; i++) {
        scene *self = scene_new((shape){.heads = 2, .group = 2, .lengths = {ROWS}});
        scene_pack(self, policies[i]);
        bytes[i] = scene_attend(self, policies[i]).bytes_read;
        const uint64_t high_bits = (uint64_t)info_of(self).tokens * 2 * self->view.key_width / 2;
        assert_true(!i || bytes[i] >= bytes[0] + high_bits);
        close_scene(self);
    }
}

static void gamma_reads_the_pages_that_hold_the_mass(void **state) {
    (void)state;
    for (int page = 1; page < 13; page++) {
        scene *self = scene_new((shape){.heads = 2, .group = 1 + page % 6, .lengths = {ROWS}});
        int32_t rows_read[2];
        self->batch.rows_read = rows_read;
        plant_needles(self, page * PAGE + 5 * page, 1);
        scene_pack(self, "pack,gamma=0.9");
        const kvs_counters counters = scene_attend(self, "pack,gamma=0.9");
        assert_int_equal(rows_read[0], ROWS - 11 * PAGE);
        assert_int_equal(rows_read[1], ROWS - 11 * PAGE);
        assert_true(counters.sparse_steps == 1 && counters.bytes_read < counters.bytes_dense / 3);
        scene_unpack(self);
        double left_out = 0;
        for (int head = 0; head < self->batch.query_heads; head++)
            left_out -= expm1(self->lse[head] - oracle_weights(self, 0, head, (double[ROWS]){0}));
        left_out /= self->batch.query_heads;
        if (left_out < -self->logit_slack || left_out > 0.1) fail_msg("it left out %g", left_out);
        close_scene(self);
    }
}

static void unread_pages_count_as_their_mean(void **state) {
    (void)state;
    scene *self = scene_new((shape){.group = 2, .lengths = {ROWS}});
    scene_fill_queries(self, 0);
    for (int token = 0; token < ROWS; token++)
        scene_fill_value(self, 0, token, 0, token >= PAGE && token < 13 * PAGE ? 1 : 0);
    scene_pack(self, "pack,gamma=0.01");
    int32_t rows_read;
    self->batch.rows_read = &rows_read;
    scene_attend(self, "pack,gamma=0.01");
    assert_int_equal(rows_read, ROWS - 12 * PAGE);
    assert_true(fabs(self->out[0] - 12.0 * PAGE / ROWS) < 0.02);
    close_scene(self);
}

/* ---- The archive ---- */

static double distance(const scene *a, const scene *b) {
    double sum = 0;
    for (int i = 0; i < a->batch.query_heads * a->view.value_width; i++)
        sum += pow(a->out[i] - b->out[i], 2);
    return sqrt(sum);
}

static size_t resident_bytes(const void *start, size_t bytes) {
    const size_t page = kvs_whole_pages(1), pages = kvs_whole_pages(bytes) / page;
    unsigned char *present = calloc(pages + 1, 1);
    size_t total = 0;
    assert_true(!bytes || mincore((void *)start, bytes, present) == 0);
    for (size_t i = 0; i < pages; i++) total += present[i] & 1 ? page : 0;
    free(present);
    return total;
}

static void heavy_rows_are_recalled_exactly(void **state) {
    (void)state;
    const shape wanted = {KVS_F16, KVS_F16, .heads = 2, .group = 2, .lengths = {ROWS}};
    scene *exact = scene_new(wanted), *plain = scene_new(wanted), *self = scene_new(wanted);
    for (int i = 0; i < 3; i++) plant_needles((scene *[]){exact, plain, self}[i], 70, 3);
    scene_attend(exact, "dense");
    scene_pack(plain, "pack,key_bits=5,value_bits=4");
    scene_attend(plain, "pack,key_bits=5,value_bits=4");
    scene_pack(self, "pack,archive=.");
    assert_int_equal(scene_attend(self, "pack,archive=.").rows_recalled, 2 * 3);
    assert_true(distance(self, exact) < distance(plain, exact) / 20);
    assert_int_equal(info_of(self).bytes_archived, 12 * PAGE * 2 * 256);

    const kvs_pack *pack = self->view.pack;
    void *mapped = kvs_map_file(pack->file, pack->filed, NULL);
    assert_true(kvs_file_is_in_memory(pack->file) || !resident_bytes(mapped, pack->filed));
    kvs_unmap(mapped, pack->filed);
    read_back(self);
    assert_memory_equal(self->view.keys, exact->view.keys, self->view.key_block_stride);
    assert_memory_equal(self->view.values, exact->view.values, self->view.value_block_stride);

    /* With the file gone, the cache still has those rows. Without that, the packed ones serve. */
    assert_int_equal(ftruncate(pack->file, 0), 0);
    assert_int_equal(scene_attend(self, "pack,archive=.").rows_recalled, 2 * 3);
    for (int head = 0; head < 2; head++)
        memset(pack->layers[LAYER].caches[head].homes, 0, KVS_PAGE * sizeof(kvs_home));
    assert_int_equal(scene_attend(self, "pack,archive=.").rows_recalled, 0);
    assert_true(distance(self, plain) < 1e-4);
    scene_free(exact);
    close_scene(plain);
    close_scene(self);
}

static void a_full_disk_packs_nothing_and_loses_nothing(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {ROWS}}, "pack,archive=.", 1);
    struct rlimit usual;
    stored_append(self, ROWS - 1);
    stored_feed(self, 1);
    assert_int_equal(getrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &(struct rlimit){100000, usual.rlim_max}), 0);
    const kvs_status status = kvs_store_evict(self->context, self->store, 0, NULL);
    assert_int_equal(setrlimit(RLIMIT_FSIZE, &usual), 0);
    assert_int_equal(status, KVS_ERR_FILE);
    assert_error_mentions(self->context, "cannot write the archive");
    assert_int_equal(stored_info(self, 0).lengths[0], ROWS);
    stored_evict(self, NULL);
    assert_int_equal(stored_info(self, 0).lengths[0], ROWS - 12 * PAGE);
    stored_free(self);
}

/* ---- The store ---- */

/* As the system sees it. */
static size_t store_bytes(const stored *self) {
    const kvs_pack *pack = self->store->sequence.pack;
    const kvs_view *rows = stored_info(self, 0).rows;
    const size_t row_bytes = rows->key_token_stride + rows->value_token_stride + 8;
    return resident_bytes(rows->keys, row_bytes * rows->heads * rows->block_tokens) +
           resident_bytes(pack->segments[0].memory, pack->segments[0].bytes) +
           resident_bytes(pack->layers[0].homes, pack->layers[0].tokens * sizeof(kvs_home));
}

static void a_store_never_holds_a_full_cache_and_gives_memory_back(void **state) {
    (void)state;
    enum { TOKENS = 8192, CHUNK = 256, FULL = TOKENS * 4 * 256 };
    stored *self = stored_new((shape){KVS_F16, KVS_F16, .heads = 4, .lengths = {TOKENS}},
                              "pack,value_bits=4", 1);
    while (self->tokens < TOKENS) { /* with no call to evict */
        stored_append(self, CHUNK - 1);
        stored_feed(self, 1);
        assert_true(store_bytes(self) < 0.42 * FULL);
    }
    stored_evict(self, NULL);
    assert_true(store_bytes(self) < 0.38 * FULL);
    const double reported = (double)stored_info(self, 0).bytes_resident;
    assert_true(fabs(reported / (double)store_bytes(self) - 1) < 0.02);
    stored_truncate(self, TOKENS / 8);
    assert_true(store_bytes(self) < 0.07 * FULL);
    stored_free(self);
}

static void a_sliding_window_is_not_packed(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {ROWS}, .sliding_window = 400}, "pack", 1);
    stored_append(self, ROWS - 2);
    stored_feed(self, 1);
    stored_evict(self, NULL);
    stored_feed(self, 1);
    assert_true(stored_info(self, 0).bytes_packed == 0 && stored_info(self, 0).lengths[0] < 600);
    self->scene->reads = NULL;
    assert_matches_oracle(self->scene);
    stored_free(self);
}

static void a_keeper_keeps_the_rows_that_cannot_be_packed(void **state) {
    (void)state;
    stored *self =
        stored_new((shape){.heads = 2, .lengths = {ROWS}}, "streaming,budget=64,recall=skim", 1);
    scene_fill_value(self->scene, 0, 500, 1, 1e6F);
    stored_append(self, ROWS);
    stored_evict(self, NULL);
    assert_true(stored_holds(self, 0, 0, 500) && stored_holds(self, 0, 1, 500));
    const kvs_store_info info = stored_info(self, 0);
    assert_int_equal(info.lengths[0], 65);
    const double share = 6.0 / 32 + 0.128; /* the codes; then the kept rows, grids and homes */
    assert_true(info.bytes_resident < share * ROWS * 2 * 512 && !info.bytes_archived);
    stored_free(self);
}

static void assert_refused(kvs_context *context, kvs_status status, const char *words) {
    assert_int_not_equal(status, KVS_OK);
    assert_error_mentions(context, words);
}

static void what_has_no_kernel_is_refused_by_name(void **state) {
    (void)state;
    static const char *const policies[][2] = {
        {"pack,key_bits=3", "key_bits is '3'; it must be a whole number from 4 to 6"},
        {"pack,value_bits=8", "value_bits is '8'; it must be a whole number from 2 to 6"},
        {"knorm,key_bits=4", "need recall=skim"},
        {"pack", "needs a kvs_store, or a view that has a kvs_pack"}};
    scene *self = scene_new((shape){.lengths = {ROWS}});
    kvs_context *context = self->context;
    for (int i = 0; i < 4; i++)
        assert_refused(context, scene_try(self, policies[i][0]), policies[i][1]);
    assert_refused(context, kvs_pack_create(context, NULL, 1, &self->view.pack),
                   "not the policy pack");
    scene_pack(self, "pack");
    assert_refused(context, scene_try(self, "skim"), "takes pack or dense");
    assert_refused(context, scene_try(self, "pack,gamma=0.9"), "other settings");
    assert_refused(context, kvs_pack_age(context, &self->view, NULL, ROWS + 1, NULL), "1000 slots");
    assert_refused(context,
                   kvs_pack_age(context, &self->view, (int64_t[ROWS]){[800] = -1}, ROWS, NULL),
                   "token 800 of the sequence lies outside");
    assert_refused(context, kvs_pack_read(context, self->view.pack, 2, 0, 1, NULL, NULL),
                   "layer is 2");
    self->view.key_width = 32;
    assert_refused(context, scene_try(self, "pack"), "differ in heads, width or type");
    close_scene(self);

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
        cmocka_unit_test(keys_that_are_scanned_and_then_attended_count_twice),
        cmocka_unit_test(gamma_reads_the_pages_that_hold_the_mass),
        cmocka_unit_test(unread_pages_count_as_their_mean),
        cmocka_unit_test(heavy_rows_are_recalled_exactly),
        cmocka_unit_test(a_full_disk_packs_nothing_and_loses_nothing),
        cmocka_unit_test(a_store_never_holds_a_full_cache_and_gives_memory_back),
        cmocka_unit_test(a_sliding_window_is_not_packed),
        cmocka_unit_test(a_keeper_keeps_the_rows_that_cannot_be_packed),
        cmocka_unit_test(what_has_no_kernel_is_refused_by_name)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
