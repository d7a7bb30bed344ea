/* Random conversations under every policy, against a model that is only the list of all rows. */
#include <string.h>

#include "conversation.h"
#include "numbers.h"

enum { MOST_FLOATS = 12 * 4 * 32, MOST_TOKENS = 1200 };

static const char *policy;
static bool indexed;
static uint64_t lossy_steps;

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
        const int newer = self->tokens - info.evicted_at, length = info.lengths[head];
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

/* A store that is given the model's rows and evicted to the same ones must recall the same. */
static void assert_recalls_as_if_new(const stored *self) {
    static float scores[2 * MOST_TOKENS];
    const scene *source = self->scene;
    const kvs_store_info info = stored_info(self, 0);
    for (int i = 0; i < 2 * info.evicted_at; i++)
        scores[i] = stored_holds(self, 0, i / info.evicted_at, i % info.evicted_at);
    stored fresh = {.scene = self->scene, .context = self->context, .layers = 1};
    stored_restart(&fresh, policy);
    stored_append(&fresh, info.evicted_at);
    stored_evict(&fresh, &(kvs_ranking){.size = sizeof(kvs_ranking),
                                        .scores = scores,
                                        .head_scores = info.evicted_at});
    while (fresh.tokens < self->tokens) stored_append(&fresh, 1);
    float out[MOST_FLOATS];
    assert_ok(kvs_store_attend(self->context, fresh.store, 0, &source->batch, out, NULL));
    assert_memory_equal(out, source->out, out_bytes(source));
    kvs_store_free(fresh.store);
}

static void check(stored *self) {
    scene *source = self->scene;
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(self->context, &counters));
    lossy_steps += counters.sparse_steps;
    for (int layer = 0; layer < self->layers; layer++) assert_holds_rows_of_the_model(self, layer);

    if (indexed) assert_index_is_as_new(source);
    const bool recalls =
        strstr(policy, "recall=skim") && stored_info(self, 0).evicted_at && counters.decode_steps;
    if (recalls) assert_recalls_as_if_new(self);
    assert_ok(kvs_context_take_counters(self->context, &(kvs_counters){.size = sizeof counters}));
    /* Which rows those two choose is checked against their definitions elsewhere. */
    if ((indexed || recalls) && counters.sparse_steps) return;
    source->reads = recalls ? NULL : is_attended;
    assert_matches_oracle(source);
}

static bool keeps_every_row(kvs_context *context) {
    kvs_policy *parsed;
    kvs_policy_info info = {.size = sizeof info};
    assert_ok(kvs_policy_parse(context, policy, &parsed));
    assert_ok(kvs_policy_describe(context, parsed, &info));
    kvs_policy_free(parsed);
    return !info.evicts;
}

static void any_conversation_matches_the_model(void **state) {
    (void)state;
    for (int i = 0; (policy = every_policy[i]); i++) {
        lossy_steps = 0;
        stored *self = conversation_new(policy, 2 * i, MOST_TOKENS);
        indexed = keeps_every_row(self->context);
        converse(self, 100, check);
        stored_free(self);
        const bool exact = strcmp(policy, "dense") == 0 || strcmp(policy, "auto") == 0;
        if (exact != !lossy_steps) fail_msg("%s took %d lossy steps", policy, (int)lossy_steps);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(any_conversation_matches_the_model)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
