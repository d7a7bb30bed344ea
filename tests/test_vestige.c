/* VestigeKV: salience, the tiers, the triggers, calibration and the offload. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "api/store.h"
#include "numbers.h"
#include "random.h"
#include "select/vestige.h"
#include "stored.h"

enum { MOST_WIDTH = 160, CALIBRATION_STEPS = 13 };

static const kvs_vestige *state_of(const stored *self) { return self->store->layers[0].state; }

static bool has(const uint64_t *bits, int token) { return bits[token / 64] >> token % 64 & 1; }

static bool is_attended(const scene *source, int head, int position) {
    (void)head;
    const kvs_store_info info = stored_info(source->user, 0);
    return position >= info.closed || has(info.kept, position) || has(info.recalled, position);
}

static stored *latent(kvs_type type, int content, int branch, int heads, int length,
                      const char *policy) {
    stored *self = stored_new((shape){.key_type = type,
                                      .value_type = type,
                                      .key_width = content + branch,
                                      .value_width = content,
                                      .values_in_keys = true,
                                      .group = heads,
                                      .lengths = {length},
                                      .queries = {5}},
                              policy, 2);
    self->scene->reads = is_attended;
    return self;
}

/* Nearly so. */
static float normal(stored *self) {
    uint64_t *random = &self->scene->random;
    return random_signed(random) + random_signed(random) + random_signed(random);
}

static float *query_of(const stored *self, int head) {
    return self->scene->queries + head * self->scene->batch.query_head_stride / sizeof(float);
}

static void draw_queries(stored *self, float size) {
    for (int head = 0; head < self->scene->shape.group; head++) {
        for (int i = 0; i < self->scene->shape.key_width; i++)
            query_of(self, head)[i] = size * normal(self);
    }
}

static double logit(const stored *self, int head, int token) {
    double sum = 0;
    for (int i = 0; i < self->scene->shape.key_width; i++)
        sum += query_of(self, head)[i] * scene_key(self->scene, 0, token, 0, i);
    return sum * self->scene->batch.scale;
}

static kvs_counters take_counters(const stored *self) {
    kvs_counters counters = {.size = sizeof counters};
    assert_ok(kvs_context_take_counters(self->context, &counters));
    return counters;
}

static void use_tier(stored *self, int number) {
    int tiers = 1; /* plain C */
    while (kvs_kernels_name(tiers)) tiers++;
    assert_ok(kvs_context_set_kernels(self->context, kvs_kernels_name(number % tiers)));
}

/* Adds the square of what a direct DFT's 16 lowest bins leave of one channel. */
static void add_high_pass(const stored *self, int first, int block, int channel, double *squares) {
    double *left = calloc(block, sizeof *left);
    for (int t = 0; t < block; t++) left[t] = scene_key(self->scene, 0, first + t, 0, channel);
    for (int bin = -15; bin <= 15; bin++) {
        const double step = 2 * M_PI * bin / block;
        double real = 0, imaginary = 0;
        for (int t = 0; t < block; t++) {
            const double x = scene_key(self->scene, 0, first + t, 0, channel);
            real += x * cos(step * t);
            imaginary -= x * sin(step * t);
        }
        for (int t = 0; t < block; t++)
            left[t] -= (real * cos(step * t) - imaginary * sin(step * t)) / block;
    }
    for (int t = 0; t < block; t++) squares[first + t] += left[t] * left[t];
    free(left);
}

static void salience_equals_a_direct_dft(void **state) {
    (void)state;
    enum { BLOCK = 192, CLOSED = 2 * BLOCK };
    for (int round = 0; round < 6; round++) {
        const kvs_type type = (kvs_type)(round % 5);
        const int branch = is_quantised(type) ? 32 : 21;
        stored *self = latent(type, 32, branch, 4, CLOSED + 9, "vestige,block=192");
        use_tier(self, round);
        for (int token = 0; token < CLOSED; token++) { /* waves on both sides of the cut-off */
            float row[MOST_WIDTH];
            for (int i = 0; i < 32 + branch; i++)
                row[i] = normal(self) + 3 + 5 * cosf((float)(2 * M_PI * (i % 20) * token / BLOCK));
            scene_set_key(self->scene, 0, token, 0, row);
        }
        stored_append(self, CLOSED + 9);
        stored_evict(self, NULL);
        double squares[CLOSED] = {0};
        for (int i = 0; i < 2 * branch; i++)
            add_high_pass(self, i % 2 * BLOCK, BLOCK, 32 + i / 2, squares);
        const float *salience = state_of(self)->salience;
        for (int token = 0; token < CLOSED; token++)
            assert_true(fabs(salience[token] - sqrt(squares[token])) < 1e-4);
        stored_free(self);
    }
}

static void assert_keeps_the_most_salient(const stored *self, int wanted) {
    const kvs_store_info info = stored_info(self, 0);
    const float *salience = state_of(self)->salience;
    for (int token = 0; token < info.closed; token++) {
        int above = 0;
        for (int other = 0; other < info.closed; other++)
            above += salience[other] > salience[token];
        assert_int_equal(has(info.kept, token), token < 4 || above < wanted);
    }
}

static void assert_rows_are_unaltered(const stored *self) {
    const kvs_store_info info = stored_info(self, 1);
    const kvs_view *source = &self->scene->view;
    for (int row = 0; row < info.lengths[0]; row++)
        assert_memory_equal((const uint8_t *)info.rows->keys + row * info.rows->key_token_stride,
                            (const uint8_t *)source->keys +
                                scene_slot(self->scene, 0, info.positions[row]) *
                                    source->key_token_stride,
                            info.rows->key_token_stride);
}

static void rows_move_both_ways_as_blocks_close_and_never_change(void **state) {
    (void)state;
    stored *self = latent(KVS_BF16, 64, 16, 4, 800, "vestige,block=256,keep=1/16,archive=.");
    for (int token = 256; token < 768; token++) { /* a calm block, then a wild one */
        float row[MOST_WIDTH];
        for (int i = 0; i < 80; i++) row[i] = normal(self) * (token < 512 ? 0.1F : 9);
        scene_set_key(self->scene, 0, token, 0, row);
    }
    const int of_first_block[] = {16, 32, 0};
    for (int block = 0; block < 3; block++) {
        while (!stored_info(self, 0).eviction_due) stored_append(self, 1);
        assert_int_equal(self->tokens, 256 * (block + 1));
        stored_evict(self, NULL);
        assert_keeps_the_most_salient(self, 16 * (block + 1));
        const kvs_store_info info = stored_info(self, 0);
        int count = 0;
        for (int token = 0; token < self->tokens; token++) {
            assert_int_equal(stored_holds(self, 0, 0, token), has(info.kept, token));
            count += token < 256 && has(info.kept, token);
        }
        assert_in_range(count, of_first_block[block], of_first_block[block] + 4);
        assert_rows_are_unaltered(self);
    }
    stored_append(self, 2);
    assert_int_equal(stored_info(self, 1).lengths[0], 770);
    assert_rows_are_unaltered(self);
    stored_free(self);
}

static void converse(stored *self, int length) {
    uint64_t *random = &self->scene->random;
    for (int turn = 0; turn < 14 && self->tokens < length - 500; turn++) {
        if (turn % 4 == 3) stored_truncate(self, self->tokens - random_below(random, 150));
        if (turn % 3 == 1) stored_swap_for_copy(self);
        stored_append(self, 150 + random_below(random, 300));
        self->scene->reads = NULL;
        stored_feed(self, 5);
        assert_matches_oracle(self->scene);
        self->scene->reads = is_attended;
        for (int step = random_below(random, 12); step >= 0; step--) {
            stored_evict(self, NULL);
            draw_queries(self, 1);
            stored_feed(self, 1);
            if (step < 2) assert_matches_oracle(self->scene);
        }
        assert_rows_are_unaltered(self);
    }
}

static void any_conversation_equals_attention_over_the_kept_and_recalled_rows(void **state) {
    (void)state;
    static const char *const policies[] = {
        "vestige,block=128,tau=0.1",
        "vestige,block=192,rank=13,archive=.",
        "vestige,block=64,recall=none",
        "vestige,block=128,keep=0,sinks=0,archive=.",
        "vestige,block=256,limit=9,archive=.",
        "vestige,block=128,recall=sound,rank=4096",
        "vestige,block=128,calibrate=both,min_tokens=700,margin=0.5,refit=1,limit=900,archive=."};
    static const int heads[] = {3, 16, 5, 1, 40, 8, 6};
    for (int i = 0; i < 7; i++) {
        const kvs_type type = (kvs_type)(i % 5);
        const bool odd = !is_quantised(type);
        /* f32 rows of 160 fill more than one of the archive's blocks. */
        stored *self = latent(i == 1 ? KVS_F32 : type, i == 1 ? 128 : 64 - 7 * odd,
                              i == 1 ? 32 : 32 - 21 * odd, heads[i], 2600, policies[i]);
        use_tier(self, i + 1);
        converse(self, 2600);
        const kvs_counters counters = take_counters(self);
        assert_true(counters.sparse_steps + counters.fallbacks[KVS_FALLBACK_OVERFLOW] > 0);
        assert_int_equal(counters.rows_recalled == 0, i == 2 || i == 4);
        stored_free(self);
    }
}

typedef struct tally {
    int beating, missed; /* archived rows that beat some head's best attended one */
} tally;

static void count_misses(const stored *self, double margin, tally *sum) {
    const kvs_store_info info = stored_info(self, 0);
    for (int head = 0; head < self->scene->shape.group; head++) {
        double best = -INFINITY;
        for (int token = 0; token < self->tokens; token++) {
            if (token >= info.closed || has(info.kept, token))
                best = fmax(best, logit(self, head, token));
        }
        for (int token = 0; token < info.closed; token++) {
            if (has(info.kept, token) || !(logit(self, head, token) > best - margin)) continue;
            sum->beating++;
            sum->missed += !has(info.recalled, token);
        }
    }
}

typedef enum hardship { RANDOM, ALIGNED, NEAR_TIES, HUGE_AND_TINY, HARDSHIPS } hardship;

/* Under ALIGNED every row and query lies along one direction, so Cauchy-Schwarz is tight. Under
 * NEAR_TIES the sketch sees everything, and rows differ by less than f16 can tell. */
static void draw_hard(stored *self, hardship kind, int number, bool is_query, float *out) {
    for (int i = 0; i < 48; i++) {
        const float size = is_query ? 1 : number % 97 == 5 ? 1e5F : number % 2 ? 1e-7F : 1;
        if (kind == RANDOM) out[i] = normal(self);
        if (kind == ALIGNED) out[i] = i < 8 || i >= 40 ? 0 : 1 + (float)(number % 61) * 1e-3F;
        if (kind == NEAR_TIES) out[i] = i < 40 ? 0 : 1.0002F + 1e-4F * normal(self);
        if (kind == HUGE_AND_TINY) out[i] = size * normal(self);
    }
}

static tally misses_of(const char *policy, double margin, int steps, hardship kind, int tier) {
    enum { CLOSED = 512 };
    stored *self = latent(KVS_F32, 40, 8, 3, CLOSED + steps, policy);
    use_tier(self, tier);
    for (int token = 0; token < CLOSED + steps; token++) {
        float row[MOST_WIDTH] = {0};
        if (token < CLOSED) draw_hard(self, kind, token, false, row);
        scene_set_key(self->scene, 0, token, 0, row);
    }
    stored_append(self, CLOSED);
    stored_evict(self, NULL);
    tally sum = {0};
    for (int step = 0; step < steps; step++) {
        for (int head = 0; head < 3; head++) draw_hard(self, kind, 0, true, query_of(self, head));
        stored_feed(self, 1);
        count_misses(self, margin, &sum);
    }
    assert_true(state_of(self)->calibrated);
    assert_int_equal(take_counters(self).fallbacks[KVS_FALLBACK_OVERFLOW], 0);
    stored_free(self);
    return sum;
}

static void the_sound_trigger_misses_no_row_that_beats_the_kept_ones(void **state) {
    (void)state;
    for (hardship kind = RANDOM; kind < HARDSHIPS; kind++) {
        for (int tier = 0; kvs_kernels_name(tier); tier++) {
            const tally sum = misses_of("vestige,block=256,keep=0,recall=sound", 0, 22, kind, tier);
            assert_true(sum.beating > 0);
            assert_int_equal(sum.missed, 0);
        }
    }
    /* The calibrated trigger does miss some. */
    assert_true(misses_of("vestige,block=256,keep=0,tau=0.2", 0, 22, RANDOM, 0).missed > 0);
}

/* At full rank the bound is tight, so that only the margin can recall these rows. */
static void a_margin_recalls_the_rows_that_come_near_the_best(void **state) {
    (void)state;
    static const char *const policies[] = {"vestige,block=256,recall=sound,rank=40,margin=1.5",
                                           "vestige,block=256,recall=sound,rank=40,margin=1.4"};
    for (int i = 0; i < 2; i++)
        assert_int_equal(misses_of(policies[i], 1.5, 41, RANDOM, 0).missed > 0, i);
}

enum { CONTENT = 96, BRANCH = 8, SPAN = 12, HEADS = 32 };

/* Queries that lie mostly in SPAN directions, none of them an axis. */
static void draw_structured(stored *self) {
    draw_queries(self, 0.3F);
    for (int head = 0; head < HEADS; head++) {
        for (int direction = 1; direction <= SPAN; direction++) {
            const float size = normal(self);
            for (int i = 0; i < CONTENT; i++)
                query_of(self, head)[i] += size * cosf((float)(2 * M_PI * direction * i / CONTENT));
        }
    }
}

/* Whether the trigger's bound on the head's best archived row reaches that row's logit. */
static bool covers_best_row(const stored *self, int head) {
    const kvs_vestige *state = state_of(self);
    int best = -1;
    double top = -INFINITY, bound = 0, gap = 0, residual = 0;
    for (int token = 0; token < state->closed; token++) {
        const double own = has(state->kept, token) ? -INFINITY : logit(self, head, token);
        if (own > top) best = token;
        top = fmax(top, own);
    }
    const float *query = query_of(self, head);
    for (int i = 0; i < CONTENT + BRANCH; i++) {
        const double key = scene_key(self->scene, 0, best, 0, i);
        gap += i < CONTENT ? query[i] * query[i] : 0;
        residual += i < CONTENT ? key * key : 0;
        bound += i < CONTENT ? 0 : query[i] * key;
    }
    for (int j = 0; j < state->sketch.rank; j++) {
        double probe = 0, code = 0;
        for (int i = 0; i < CONTENT; i++) {
            probe += state->sketch.basis[j * CONTENT + i] * query[i];
            code += state->sketch.basis[j * CONTENT + i] * scene_key(self->scene, 0, best, 0, i);
        }
        bound += probe * code;
        gap -= probe * probe;
        residual -= code * code;
    }
    return (bound + state->sketch.trust * sqrt(gap * residual)) * self->scene->batch.scale >= top;
}

static void calibration_is_gradual_and_reaches_its_nominal_rate(void **state) {
    (void)state;
    enum { CLOSED = 1024, STEPS = 20 };
    static const double taus[] = {0.9, 0.4};
    for (int i = 0; i < 2; i++) {
        char policy[64];
        snprintf(policy, sizeof policy, "vestige,block=1024,keep=1/4,tau=%g", taus[i]);
        stored *self = latent(KVS_F16, CONTENT, BRANCH, HEADS, CLOSED + 64, policy);
        stored_append(self, CLOSED);
        stored_evict(self, NULL);
        take_counters(self);
        uint64_t provisional = 0, covered = 0;
        for (int step = 0; step < CALIBRATION_STEPS; step++) {
            assert_false(state_of(self)->calibrated);
            draw_structured(self);
            stored_feed(self, 1);
            const kvs_counters counters = take_counters(self);
            assert_true(counters.bytes_summarized <= counters.bytes_dense);
            provisional += counters.rows_recalled;
        }
        assert_true(state_of(self)->calibrated);
        for (int step = 0; step < STEPS; step++) {
            draw_structured(self);
            stored_feed(self, 1);
            for (int head = 0; head < HEADS; head++) covered += covers_best_row(self, head);
        }
        const double rate = (double)covered / (STEPS * HEADS),
                     nominal = 2 * taus[i] / (1 + taus[i]);
        assert_true(fabs(rate - nominal) < 0.15 * (1.3 - nominal));
        assert_true(take_counters(self).rows_recalled / STEPS <
                    provisional / CALIBRATION_STEPS / 3);
        stored_free(self);
    }
}

/* A prompt of 1,024 tokens, whose last `queries` are attended, and its eviction. */
static stored *prompted(const char *policy, int queries) {
    stored *self = latent(KVS_F16, CONTENT, BRANCH, HEADS, 1500, policy);
    stored_append(self, 1024 - queries);
    for (int i = 0; i < queries; i++) {
        draw_structured(self);
        stored_feed(self, 1);
    }
    stored_evict(self, NULL);
    return self;
}

static kvs_counters talk(stored *self, int steps) {
    take_counters(self);
    for (int step = 0; step < steps; step++) {
        draw_structured(self);
        stored_feed(self, 1);
    }
    return take_counters(self);
}

static void below_min_tokens_it_is_dense_also_after_a_rollback(void **state) {
    (void)state;
    stored *self =
        latent(KVS_F32, 32, 8, 4, 400, "vestige,block=128,min_tokens=300,recall=none,archive=.");
    kvs_policy_info info = {.size = sizeof info};
    assert_ok(kvs_policy_describe(self->context, &self->store->policy, &info));
    assert_int_equal(info.whole_tokens, 383);
    for (int round = 0; round < 2; round++) {
        stored_append(self, 383 - self->tokens);
        stored_evict(self, NULL);
        assert_int_equal(stored_info(self, 0).lengths[0], 383);
        assert_int_equal(stored_info(self, 0).closed, 0);
        stored_feed(self, 1);
        stored_evict(self, NULL);
        assert_int_equal(stored_info(self, 0).closed, 384);
        assert_keeps_the_most_salient(self, 12);
        stored_truncate(self, 380);
    }
    stored_free(self);
}

static void a_refit_ends_the_overflows_of_a_stale_basis(void **state) {
    (void)state;
    static const char *const policies[] = {"vestige,block=1024,keep=1/4,limit=400",
                                           "vestige,block=1024,keep=1/4,limit=400,refit=3"};
    for (int refits = 0; refits < 2; refits++) {
        stored *self = prompted(policies[refits], 0);
        for (int step = 0; step < CALIBRATION_STEPS; step++) {
            draw_queries(self, 1);
            stored_feed(self, 1);
        }
        talk(self, 3 + CALIBRATION_STEPS);
        assert_int_equal(talk(self, 5).fallbacks[KVS_FALLBACK_OVERFLOW],
                         refits ? 0 : 5 * self->layers);
        assert_false(stored_info(self, 0).calibrating);
        stored_free(self);
    }
}

static void refits_that_do_not_help_become_rare_also_after_an_export(void **state) {
    (void)state;
    static const int waits[] = {3, 3, 6, 12};
    const char *policy = "vestige,block=1024,limit=0,refit=3";
    stored *self = prompted(policy, 0);
    for (int i = 0; i < 4; i++) {
        talk(self, CALIBRATION_STEPS + waits[i] - 1);
        stored_swap_for_import(self, policy);
        assert_false(stored_info(self, 0).calibrating);
        talk(self, 1);
        assert_true(stored_info(self, 0).calibrating);
    }
    stored_free(self);
}

static void a_prompts_queries_calibrate_as_the_same_steps_would(void **state) {
    (void)state;
    enum { QUERIES = 8 };
    static const char *const policies[] = {"vestige,block=1024,calibrate=prompt",
                                           "vestige,block=1024,calibrate=both"};
    stored *stepped = prompted("vestige,block=1024", 0);
    talk(stepped, CALIBRATION_STEPS);
    const kvs_sketch *expected = &state_of(stepped)->sketch;
    for (int both = 0; both < 2; both++) {
        stored *self = prompted(policies[both], QUERIES);
        const kvs_sketch *got = &state_of(self)->sketch;
        assert_true(got->trust == expected->trust);
        assert_memory_equal(got->basis, expected->basis, kvs_basis_floats(got) * sizeof(float));
        assert_memory_equal(got->codes, expected->codes,
                            sizeof *got->codes * 1024 * kvs_code_dim(got));
        assert_int_equal(stored_info(self, 0).calibrating, both);
        stored_free(self);
    }
    stored_free(stepped);

    stored *self = prompted(policies[0], QUERIES - 1);
    assert_true(stored_info(self, 0).calibrating);
    stored_free(self);
}

static void an_overflow_reads_every_row_and_rows_not_recalled_are_not_read(void **state) {
    (void)state;
    stored *self = latent(KVS_F32, 32, 8, 4, 600, "vestige,block=512,limit=0");
    stored_append(self, 520);
    stored_evict(self, NULL);
    stored_feed(self, 1);
    self->scene->reads = NULL;
    assert_matches_oracle(self->scene);
    assert_int_equal(take_counters(self).fallbacks[KVS_FALLBACK_OVERFLOW], 2);

    stored_restart(self, "vestige,block=512,recall=none");
    stored_append(self, 520);
    stored_evict(self, NULL);
    const kvs_store_info info = stored_info(self, 0);
    size_t kept = 0;
    for (int token = 0; token < 512; token++) {
        kept += has(info.kept, token);
        if (!has(info.kept, token)) memset((uint8_t *)info.rows->keys + 160L * token, 0xFF, 160);
    }
    take_counters(self);
    stored_feed(self, 1);
    self->scene->reads = is_attended;
    assert_matches_oracle(self->scene);
    assert_int_equal(take_counters(self).bytes_read, (kept + 9) * 2 * 160);
    stored_free(self);
}

static void with_an_archive_only_kept_rows_and_the_index_stay(void **state) {
    (void)state;
    stored *self = latent(KVS_BF16, 128, 16, 32, 8300, "vestige,archive=.");
    stored_append(self, 8192);
    const uint64_t whole = stored_info(self, 0).bytes_rows;
    stored_evict(self, NULL);
    for (int step = 0; step < CALIBRATION_STEPS; step++) stored_feed(self, 1);
    assert_true(stored_info(self, 0).bytes_resident < whole * 3 / 10);
    assert_int_equal(stored_info(self, 0).bytes_archived, whole);
    stored_free(self);
}

static void what_it_cannot_serve_is_refused(void **state) {
    (void)state;
    stored *self = stored_new((shape){.lengths = {9}}, "vestige", 1);
    kvs_context *context = self->context;
    assert_int_equal(kvs_store_append(context, self->store, 0, &self->scene->view, NULL, 9),
                     KVS_ERR_UNSUPPORTED);
    assert_error_mentions(context, "vestige needs an MLA cache");
    assert_int_equal(scene_try(self->scene, "vestige"), KVS_ERR_UNSUPPORTED);
    static const char *const wrong[][2] = {{"vestige,block=100", "multiple of 64"},
                                           {"vestige,keep=0,recall=none", "both tiers"},
                                           {"vestige,keep=1/0", "at least 0 and at most 1"},
                                           {"vestige,keep=1/", "at least 0 and at most 1"},
                                           {"vestige,recall=all", "sketch, sound, none"},
                                           {"vestige,margin=-1", "a number from 0 to 100"},
                                           {"vestige,margin=nan", "a number from 0 to 100"},
                                           {"vestige,calibrate=1", "steps, prompt, both"},
                                           {"vestige,budget=5", "no key 'budget'"},
                                           {"graphkv,base=vestige", "unknown base"}};
    kvs_policy *policy;
    for (size_t i = 0; i < sizeof wrong / sizeof *wrong; i++) {
        assert_int_equal(kvs_policy_parse(context, wrong[i][0], &policy), KVS_ERR_ARGUMENT);
        assert_error_mentions(context, wrong[i][1]);
    }
    assert_ok(kvs_policy_parse(context, "Vestige, recall=SOUND, keep=0/8", &policy));
    assert_string_equal(kvs_policy_text(policy), "vestige,keep=0,recall=sound");
    kvs_policy_free(policy);
    stored_free(self);

    self = latent(KVS_F32, 8, 8, 1, 9, "vestige");
    stored_append(self, 9);
    scene *source = self->scene;
    source->batch.softcap = 5;
    assert_int_equal(
        kvs_store_attend(self->context, self->store, 0, &source->batch, source->out, NULL),
        KVS_ERR_UNSUPPORTED);
    const kvs_ranking ranking = {.size = sizeof ranking, .scores = source->out};
    assert_int_equal(kvs_store_evict(self->context, self->store, 0, &ranking), KVS_ERR_ARGUMENT);
    stored_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(salience_equals_a_direct_dft),
        cmocka_unit_test(rows_move_both_ways_as_blocks_close_and_never_change),
        cmocka_unit_test(any_conversation_equals_attention_over_the_kept_and_recalled_rows),
        cmocka_unit_test(the_sound_trigger_misses_no_row_that_beats_the_kept_ones),
        cmocka_unit_test(calibration_is_gradual_and_reaches_its_nominal_rate),
        cmocka_unit_test(below_min_tokens_it_is_dense_also_after_a_rollback),
        cmocka_unit_test(a_margin_recalls_the_rows_that_come_near_the_best),
        cmocka_unit_test(a_refit_ends_the_overflows_of_a_stale_basis),
        cmocka_unit_test(refits_that_do_not_help_become_rare_also_after_an_export),
        cmocka_unit_test(a_prompts_queries_calibrate_as_the_same_steps_would),
        cmocka_unit_test(an_overflow_reads_every_row_and_rows_not_recalled_are_not_read),
        cmocka_unit_test(with_an_archive_only_kept_rows_and_the_index_stay),
        cmocka_unit_test(what_it_cannot_serve_is_refused)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
