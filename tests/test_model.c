/* Random conversations under every policy, against a model that is only the list of all rows. */
#include <math.h>
#include <string.h>

#include "conversation.h"
#include "numbers.h"
#include "packed.h"

enum { MOST_FLOATS = 12 * 4 * 32, MOST_TOKENS = 1200 };

static const char *policy;
static bool indexed;
static uint64_t lossy_steps, packed_checks;
static uint8_t model_keys[MOST_TOKENS * 2 * 32 * 2];

static void assert_row(const void *rows, size_t at, const void *model, size_t model_at,
                       size_t bytes) {
    assert_memory_equal((const uint8_t *)rows + at, (const uint8_t *)model + model_at, bytes);
}

static void assert_holds_rows_of_the_model(const stored *self, int layer) {
    const kvs_store_info info = stored_info(self, layer);
    const kvs_view *own = info.rows, *model = &self->scene->view;
    assert_int_equal(info.tokens, self->tokens);
    for (size_t head = 0; head < (size_t)own->heads; head++) {
        const int32_t *tokens = info.positions + head * own->block_tokens;
        int newer = self->tokens - info.evicted_at;
        const int length = info.lengths[head];
        for (int token = 0; info.bytes_packed && token < self->tokens; token++) {
            const bool packed = stored_packs(self, layer, token);
            assert_true(packed || stored_holds(self, layer, (int)head, token));
            if (packed && !strstr(policy, "recall=skim")) newer = self->tokens - token - 1;
        }
        assert_in_range(length, newer, self->tokens);
        for (int row = 0; row < length; row++) {
            assert_in_range(tokens[row], row ? tokens[row - 1] + 1 : 0, self->tokens - 1);
            if (row >= length - newer) assert_int_equal(tokens[row], self->tokens - length + row);
            assert_row(own->keys, head * own->key_head_stride + row * own->key_token_stride,
                       model->keys,
                       head * model->key_head_stride + tokens[row] * model->key_token_stride,
                       row_bytes(own->key_type, own->key_width));
            assert_row(own->values, head * own->value_head_stride + row * own->value_token_stride,
                       model->values,
                       head * model->value_head_stride + tokens[row] * model->value_token_stride,
                       row_bytes(own->value_type, own->value_width));
        }
    }
}

static bool is_attended(const scene *source, int head, int token) {
    const kvs_store_info info = stored_info(source->user, 0);
    if (token >= info.closed) return stored_holds(source->user, 0, head, token);
    return source->total_queries > 1 ||
           (info.kept[token / 64] | info.recalled[token / 64]) >> token % 64 & 1;
}

static size_t out_bytes(const scene *source) {
    return sizeof(float) * source->total_queries * source->batch.query_heads * 32;
}

/* The store's index, a host's that has followed every change, and a new one must all agree. */
static void assert_index_is_as_new(scene *source) {
    float from_store[MOST_FLOATS];
    memcpy(from_store, source->out, out_bytes(source));
    scene_attend(source, policy);
    assert_memory_equal(from_store, source->out, out_bytes(source));
    kvs_index *followed = source->index;
    assert_ok(kvs_index_create(source->context, 1, source->positions, &source->index));
    scene_attend(source, policy);
    assert_memory_equal(from_store, source->out, out_bytes(source));
    kvs_index_free(source->index);
    source->index = followed;
}

static void assert_matches_every_row(stored *self) {
    self->scene->reads = NULL;
    assert_matches_oracle(self->scene);
}

/* Codes that outlived their rows, or went to other tokens, would be off by the rows' whole range,
 * and not by half a step of 4 bits and, after a rollback, one step of a nested grid. */
static void assert_codes_are_of_the_model(stored *self) {
    const scene *source = self->scene;
    for (int i = 0; i < self->tokens * 2 * 32; i++)
        assert_true(fabs(decode_number(KVS_F16, source->view.keys, i) -
                         decode_number(KVS_F16, model_keys, i)) < 1.0 / 15 + 0.25);
}

static void check_packed(stored *self, const kvs_counters *counters, const int32_t *rows_read) {
    const scene *source = self->scene;
    memcpy(model_keys, source->view.keys, sizeof model_keys);
    stored_with_packed_rows(self, assert_codes_are_of_the_model);
    const bool whole = !counters->decode_steps || (source->total_queries == 1 &&
                                                   rows_read[0] + rows_read[1] == 2 * self->tokens);
    if (!whole) return;
    stored_with_packed_rows(self, assert_matches_every_row);
    packed_checks++;
}

static void check(stored *self) {
    scene *source = self->scene;
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(self->context, &counters));
    lossy_steps += counters.sparse_steps;
    for (int layer = 0; layer < self->layers; layer++) assert_holds_rows_of_the_model(self, layer);

    if (stored_info(self, 0).bytes_packed) {
        check_packed(self, &counters, source->batch.rows_read);
        return;
    }
    if (indexed) assert_index_is_as_new(source);
    assert_ok(kvs_context_take_counters(self->context, &(kvs_counters){.size = sizeof counters}));
    /* Which rows a selector chooses is checked against its definition elsewhere. */
    if (indexed && counters.sparse_steps) return;
    source->reads = is_attended;
    assert_matches_oracle(source);
}

static bool keeps_every_row(kvs_context *context) {
    kvs_policy *parsed;
    kvs_policy_info info = {.size = sizeof info};
    assert_ok(kvs_policy_parse(context, policy, &parsed));
    assert_ok(kvs_policy_describe(context, parsed, &info));
    kvs_policy_free(parsed);
    return !info.evicts && !info.may_pack;
}

static void any_conversation_matches_the_model(void **state) {
    (void)state;
    for (int i = 0; (policy = every_policy[i]); i++) {
        lossy_steps = packed_checks = 0;
        stored *self = conversation_new(policy, 2 * i, MOST_TOKENS);
        indexed = keeps_every_row(self->context);
        self->scene->batch.rows_read = (int32_t[2]){0};
        converse(self, 100, check);
        assert_int_equal(packed_checks > 5, strstr(policy, "pack") || strstr(policy, "auto") ||
                                                strstr(policy, "recall=skim"));
        stored_free(self);
        const bool exact = strcmp(policy, "dense") == 0;
        if (exact != !lossy_steps) fail_msg("%s took %d lossy steps", policy, (int)lossy_steps);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_conversation_matches_the_model)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
