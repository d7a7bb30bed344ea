/* Drives kvskim from a paged cache of the program's own, with a rollback.
 *
 *     cc paged_cache.c $(pkg-config --cflags --libs kvskim) -lm
 */
#include <kvskim.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

enum { BLOCKS = 64, BLOCK_TOKENS = 64, HEADS = 2, QUERY_HEADS = 8, WIDTH = 32, TOKENS = 4000 };

static float keys[BLOCKS][BLOCK_TOKENS][HEADS][WIDTH], values[BLOCKS][BLOCK_TOKENS][HEADS][WIDTH];
static int32_t block_table[BLOCKS], length;
static kvs_context *context;
static kvs_policy *policy;
static kvs_index *row_index;

static void check(kvs_status status) {
    if (status == KVS_OK) return;
    fprintf(stderr, "%s: %s\n", kvs_status_text(status), kvs_context_error(context));
    exit(EXIT_FAILURE);
}

/* Fills the cache up to TOKENS. One passage has keys that match the query, and carries `value`. */
static void append_tokens(int passage, float value) {
    for (; length < TOKENS; length++) {
        const int block = block_table[length / BLOCK_TOKENS], token = length % BLOCK_TOKENS;
        const int inside = length >= passage && length < passage + 40;
        for (int head = 0; head < HEADS; head++) {
            for (int i = 0; i < WIDTH; i++) {
                keys[block][token][head][i] = inside ? 3 : sinf((float)(length * i + head));
                values[block][token][head][i] = inside ? value : 0;
            }
        }
        const int64_t slot = (int64_t)block * BLOCK_TOKENS + token;
        check(kvs_index_update(context, row_index, &slot, 1)); /* every write must be reported */
    }
}

static void decode_step(void) {
    const kvs_view view = {.size = sizeof view,
                           .keys = keys,
                           .values = values,
                           .key_block_stride = sizeof keys[0],
                           .key_token_stride = sizeof keys[0][0],
                           .key_head_stride = sizeof keys[0][0][0],
                           .value_block_stride = sizeof values[0],
                           .value_token_stride = sizeof values[0][0],
                           .value_head_stride = sizeof values[0][0][0],
                           .key_type = KVS_F32,
                           .value_type = KVS_F32,
                           .key_width = WIDTH,
                           .value_width = WIDTH,
                           .blocks = BLOCKS,
                           .block_tokens = BLOCK_TOKENS,
                           .heads = HEADS};
    float query[QUERY_HEADS * WIDTH], out[QUERY_HEADS * WIDTH];
    for (int i = 0; i < QUERY_HEADS * WIDTH; i++) query[i] = 1;
    const kvs_batch batch = {.size = sizeof batch,
                             .queries = query,
                             .query_head_stride = WIDTH * sizeof(float),
                             .query_heads = QUERY_HEADS,
                             .sequences = 1,
                             .lengths = &length,
                             .block_table = block_table,
                             .table_width = BLOCKS,
                             .scale = 1 / sqrtf(WIDTH)};
    check(kvs_attend(context, policy, row_index, &view, &batch, out, NULL));

    kvs_counters counters = {.size = sizeof counters};
    check(kvs_context_take_counters(context, &counters));
    printf("found %.1f, reading %.0f%% of the cache\n", out[0],
           100.0 * (double)counters.bytes_read / (double)counters.bytes_dense);
}

int main(void) {
    check(kvs_context_create(NULL, &context));
    check(kvs_policy_parse(context, "moira,gamma=0.99", &policy));
    check(kvs_index_create(context, BLOCKS, BLOCK_TOKENS, &row_index));
    for (int i = 0; i < BLOCKS; i++) block_table[i] = i * 37 % BLOCKS; /* blocks in any order */

    append_tokens(3850, 7);
    decode_step(); /* the first step also reads the keys, to summarise them */
    decode_step();

    length = 3700; /* a rollback is only a shorter length */
    append_tokens(3720, 9);
    decode_step();

    kvs_index_free(row_index);
    kvs_policy_free(policy);
    kvs_context_free(context);
    return EXIT_SUCCESS;
}
