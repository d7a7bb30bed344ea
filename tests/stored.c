#include "stored.h"

#include <stdlib.h>

static bool must_repeat(stored *self, kvs_status status) {
    if (self->after) return self->after(self, status);
    if (status) fail_msg("%s", kvs_context_error(self->context));
    return false;
}

#define CALL(call)                                                                                 \
    do {                                                                                           \
        if (self->before) self->before(self);                                                      \
    } while (must_repeat(self, call))

static bool reads_held(const scene *source, int head, int position) {
    return stored_holds(source->user, 0, head, position);
}

stored *stored_new(shape wanted, const char *policy, int layers) {
    stored *self = calloc(1, sizeof *self);
    self->scene = scene_new(wanted);
    self->scene->user = self;
    self->scene->reads = reads_held;
    self->context = self->scene->context;
    self->layers = layers;
    stored_restart(self, policy);
    return self;
}

void stored_restart(stored *self, const char *policy) {
    kvs_policy *parsed;
    kvs_store_free(self->store);
    self->store = NULL;
    self->tokens = 0;
    CALL(kvs_policy_parse(self->context, policy, &parsed));
    CALL(kvs_store_create(self->context, parsed, self->layers, &self->store));
    kvs_policy_info info = {.size = sizeof info};
    assert_ok(kvs_policy_describe(self->context, parsed, &info));
    self->replays = info.replays;
    kvs_policy_free(parsed);
}

void stored_free(stored *self) {
    kvs_store_free(self->store);
    scene_free(self->scene);
    free(self);
}

void stored_append(stored *self, int count) {
    int64_t *slots = calloc(count, sizeof *slots);
    for (int i = 0; i < count; i++) slots[i] = scene_slot(self->scene, 0, self->tokens + i);
    for (int layer = 0; layer < self->layers; layer++)
        CALL(kvs_store_append(self->context, self->store, layer, &self->scene->view, slots, count));
    self->tokens += count;
    free(slots);
}

void stored_feed(stored *self, int count) {
    scene *source = self->scene;
    stored_append(self, count);
    source->shape.lengths[0] = self->tokens;
    source->total_queries = source->shape.queries[0] = count;
    for (int layer = self->layers - 1; layer >= 0; layer--)
        CALL(kvs_store_attend(self->context, self->store, layer, &source->batch, source->out,
                              source->lse));
}

/* The latest batch stands in for the replay's, with the first rows again as its own. */
static void replay(stored *self) {
    const scene *source = self->scene;
    const int half = self->tokens / 2;
    for (int layer = 0; layer < self->layers; layer++) {
        CALL(kvs_store_append(self->context, self->store, layer, &source->view, NULL,
                              source->total_queries));
        CALL(kvs_store_replay(self->context, self->store, layer, &source->batch, 0, half));
        CALL(kvs_store_replay(self->context, self->store, layer, &source->batch, half,
                              self->tokens - half));
    }
    stored_truncate(self, self->tokens);
}

void stored_evict(stored *self, const kvs_ranking *ranking) {
    if (self->replays && stored_info(self, 0).eviction_due) replay(self);
    for (int layer = 0; layer < self->layers; layer++)
        CALL(kvs_store_evict(self->context, self->store, layer, ranking));
}

void stored_truncate(stored *self, int tokens) {
    CALL(kvs_store_truncate(self->context, self->store, tokens));
    self->tokens = tokens;
}

void stored_swap_for_copy(stored *self) {
    kvs_store *copy;
    CALL(kvs_store_copy(self->context, self->store, &copy));
    kvs_store_free(self->store);
    self->store = copy;
}

uint8_t *stored_export(stored *self, size_t *size) {
    uint8_t *bytes = NULL;
    *size = 0;
    for (int layer = 0; layer < self->layers; layer++) {
        size_t own = 0;
        CALL(kvs_store_export(self->context, self->store, layer, NULL, &own));
        uint8_t *grown = realloc(bytes, *size + own);
        assert_non_null(grown);
        bytes = grown;
        CALL(kvs_store_export(self->context, self->store, layer, bytes + *size, &own));
        *size += own;
    }
    return bytes;
}

void stored_swap_for_import(stored *self, const char *policy) {
    kvs_policy *parsed;
    kvs_store *made;
    size_t size;
    uint8_t *bytes = stored_export(self, &size);
    CALL(kvs_policy_parse(self->context, policy, &parsed));
    CALL(kvs_store_import(self->context, parsed, self->layers, bytes, size, &made));
    kvs_store_free(self->store);
    self->store = made;
    kvs_policy_free(parsed);
    free(bytes);
}

kvs_store_info stored_info(const stored *self, int layer) {
    kvs_store_info info = {.size = sizeof info};
    assert_ok(kvs_store_describe(self->context, self->store, layer, &info));
    return info;
}

static int by_value(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

bool stored_holds(const stored *self, int layer, int head, int position) {
    const kvs_store_info info = stored_info(self, layer);
    return bsearch(&position, info.positions + (size_t)head * info.rows->block_tokens,
                   info.lengths[head], sizeof position, by_value);
}

void assert_holds_just(const stored *self, int head, const int *positions) {
    int count = 0;
    for (; positions[count] >= 0; count++) {
        if (!stored_holds(self, 0, head, positions[count]))
            fail_msg("head %d lost token %d", head, positions[count]);
    }
    assert_int_equal(stored_info(self, 0).lengths[head], count);
}
