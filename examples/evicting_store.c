/* Keeps a sequence in a kvs_store, which evicts all but 256 rows of each head.
 *
 *     cc evicting_store.c $(pkg-config --cflags --libs kvskim) -lm
 */
#include <kvskim.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { HEADS = 2, WIDTH = 32, CHUNK = 100, PROMPT = 4000, PASSAGE = 1500 };

static float keys[CHUNK][HEADS][WIDTH], values[CHUNK][HEADS][WIDTH];
static float queries[CHUNK][HEADS][WIDTH], out[CHUNK][HEADS][WIDTH];
static kvs_context *context;
static kvs_store *store;

static void check(kvs_status status) {
    if (status == KVS_OK) return;
    fprintf(stderr, "%s: %s\n", kvs_status_text(status), kvs_context_error(context));
    exit(EXIT_FAILURE);
}

static kvs_store_info describe(void) {
    kvs_store_info info = {.size = sizeof info};
    check(kvs_store_describe(context, store, 0, &info));
    return info;
}

/* Stands in for a model's layer. One passage has keys that match every query, and carries a 7. */
static void feed(int32_t count) {
    for (int token = 0, position = describe().tokens; token < count; token++, position++) {
        const int inside = position >= PASSAGE && position < PASSAGE + 10;
        for (int i = 0; i < HEADS * WIDTH; i++) {
            keys[token][i / WIDTH][i % WIDTH] = inside ? 6 : sinf((float)(position * i));
            values[token][i / WIDTH][i % WIDTH] = inside ? 7 : 0;
            queries[token][i / WIDTH][i % WIDTH] = 1;
        }
    }
    const kvs_view rows = {.size = sizeof rows,
                           .keys = keys,
                           .values = values,
                           .key_token_stride = sizeof keys[0],
                           .key_head_stride = sizeof keys[0][0],
                           .value_token_stride = sizeof values[0],
                           .value_head_stride = sizeof values[0][0],
                           .key_type = KVS_F32,
                           .value_type = KVS_F32,
                           .key_width = WIDTH,
                           .value_width = WIDTH,
                           .blocks = 1,
                           .block_tokens = CHUNK,
                           .heads = HEADS};
    const kvs_batch batch = {.size = sizeof batch,
                             .queries = &queries[0][0][0],
                             .query_stride = sizeof queries[0],
                             .query_head_stride = sizeof queries[0][0],
                             .query_counts = &count,
                             .query_heads = HEADS,
                             .sequences = 1,
                             .scale = 1 / sqrtf(WIDTH)};
    check(kvs_store_append(context, store, 0, &rows, NULL, count));
    check(kvs_store_attend(context, store, 0, &batch, &out[0][0][0], NULL));
}

static void report(const char *when) {
    const kvs_store_info info = describe();
    printf("%-9s %5d tokens: found %.1f, %d kB of rows\n", when, info.tokens, out[0][0][0],
           (int)(info.bytes_rows / 1000));
}

int main(void) {
    kvs_policy *policy;
    check(kvs_context_create(NULL, &context));
    check(kvs_policy_parse(context, "snapkv,budget=256", &policy));
    check(kvs_store_create(context, policy, 1, &store));

    for (int done = 0; done < PROMPT; done += CHUNK) feed(CHUNK);
    report("read");
    check(kvs_store_evict(context, store, 0, NULL));
    feed(1);
    check(kvs_store_truncate(context, store, PROMPT)); /* takes that token back */
    report("evicted");
    for (int i = 0; i < 5000; i++) {
        feed(1);
        if (describe().eviction_due) check(kvs_store_evict(context, store, 0, NULL));
    }
    report("generated");

    kvs_store_free(store);
    kvs_policy_free(policy);
    kvs_context_free(context);
    return EXIT_SUCCESS;
}
