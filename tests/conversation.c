#include "conversation.h"

#include <string.h>

#include "kernels/kernels.h"
#include "random.h"

enum { MOST_QUERIES = 12, MOST_PROMPT = 200 };

const char *const every_policy[] = {"auto",
                                    "dense",
                                    "moira,gamma=0.6",
                                    "quest,budget=192",
                                    "skim,gamma=0.8",
                                    "skim,certify=0.5",
                                    "snapkv,budget=60",
                                    "pyramidkv,keep=0.2,archive=.",
                                    "cake,keep=0.3",
                                    "h2o,budget=50,archive=.",
                                    "knorm,budget=40,recall=skim",
                                    "keydiff,budget=40,recall=skim,archive=.",
                                    "streaming,budget=20",
                                    "random,budget=30,seed=5,heads=adaptive",
                                    "graphkv,budget=70,heads=adaptive",
                                    "vestige,block=128,tau=0.1",
                                    "vestige,block=64,recall=sound,archive=.",
                                    "vestige,block=64,calibrate=prompt,refit=1,limit=60",
                                    "pack,window=16,skip=0",
                                    "pack,key_bits=5,value_bits=3,gamma=0.8,window=0",
                                    "pack,window=16",
                                    "expected,keep=0.4,archive=.",
                                    "graphkv,base=kvzip,budget=30",
                                    NULL};

stored *conversation_new(const char *policy, uint64_t seed, int most_tokens) {
    const bool latent = strstr(policy, "vestige");
    static const float frequencies[] = {1, 0.1F, 0.01F};
    static const kvs_rotation rotation = {sizeof rotation, frequencies, .first_channel = 4,
                                          .pairs = 3};
    stored *self = stored_new((shape){.key_type = KVS_F16,
                                      .value_type = KVS_F16,
                                      .key_width = latent ? 40 : 32,
                                      .value_width = 32,
                                      .values_in_keys = latent,
                                      .heads = latent ? 1 : 2,
                                      .group = 2,
                                      .lengths = {most_tokens},
                                      .queries = {MOST_QUERIES},
                                      .seed = seed},
                              policy, 2);
    self->scene->batch.rotation = &rotation;
    return self;
}

uint64_t mix_bytes(uint64_t hash, const void *bytes, size_t count) {
    for (size_t i = 0; i < count; i++)
        hash = (hash ^ ((const uint8_t *)bytes)[i]) * UINT64_C(0x100000001B3);
    return hash;
}

/* New tokens, whose last few are attended. After a rollback they take the slots of others. */
static void say(stored *self, int count) {
    scene *source = self->scene;
    for (int64_t slot = self->tokens; slot < self->tokens + count; slot++) {
        scene_redraw(source, 0, (int)slot);
        assert_ok(kvs_index_update(self->context, source->index, &slot, 1));
    }
    for (int i = 0; i < source->batch.query_heads * source->view.key_width; i++)
        source->queries[i] = 9 * random_signed(&source->random);
    const int queries = kvs_min(count, MOST_QUERIES);
    stored_append(self, count - queries);
    stored_feed(self, queries);
}

/* A host changes rows in place. A store can only take them again. */
static void overwrite(stored *self) {
    scene *source = self->scene;
    const int tokens = self->tokens, first = random_below(&source->random, tokens);
    const int count = 1 + random_below(&source->random, kvs_min(tokens - first, 90));
    for (int i = 0; i < count; i++) scene_redraw(source, 0, first + i);
    assert_ok(kvs_index_invalidate(self->context, source->index, first, count));
    stored_truncate(self, first);
    stored_append(self, tokens - first);
}

uint64_t converse(stored *self, int turns, void (*check)(stored *self)) {
    scene *source = self->scene;
    uint64_t *random = &source->random, hash = 0;
    for (int turn = 0; turn < turns; turn++) {
        const int event = random_below(random, 16);
        if (event == 0 && self->tokens) overwrite(self);
        if (event == 1) stored_truncate(self, random_below(random, self->tokens + 1));
        if (event == 2) stored_truncate(self, kvs_max(self->tokens - random_below(random, 4), 0));
        if (event == 3) stored_swap_for_copy(self);
        if (self->tokens + MOST_PROMPT > source->positions) stored_truncate(self, self->tokens / 2);

        const int kind = random_below(random, 6);
        say(self, 1 + random_below(random, kind == 0 || !turn ? MOST_PROMPT : kind == 1 ? 5 : 1));
        hash = mix_bytes(hash, source->out,
                         sizeof(float) * source->total_queries * source->batch.query_heads *
                             source->view.value_width);
        if (check) check(self);
        if (random_below(random, 3)) stored_evict(self, NULL);
    }
    return hash;
}
