/* Which rows each policy keeps, against scores worked out here from the methods' definitions. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "random.h"
#include "stored.h"

enum { TOKENS = 1100, HEADS = 2, GROUP = 3, WIDTH = 32, WINDOW = 20, BUDGET = 120 };
enum { OLD = TOKENS - WINDOW };

typedef void reference(const scene *source, int head, double *scores);

static kvs_ranking by_scores(const float *scores, size_t head_scores) {
    return (kvs_ranking){.size = sizeof(kvs_ranking), .scores = scores, .head_scores = head_scores};
}

static double key_dot(const scene *source, int head, int a, int b) {
    double sum = 0;
    for (int i = 0; i < source->view.key_width; i++)
        sum += scene_key(source, 0, a, head, i) * scene_key(source, 0, b, head, i);
    return sum;
}

static double cosine(const scene *source, int head, int a, int b) {
    return key_dot(source, head, a, b) /
           sqrt(key_dot(source, head, a, a) * key_dot(source, head, b, b));
}

static void add_window(const scene *source, int head, double variance_weight, int pool,
                       double *scores) {
    for (int member = 0; member < GROUP; member++) {
        double weights[TOKENS], sums[TOKENS] = {0}, squares[TOKENS] = {0};
        for (int query = OLD; query < TOKENS; query++) {
            oracle_weights(source, query, head * GROUP + member, weights);
            for (int i = 0; i < OLD; i++) sums[i] += weights[i], squares[i] += pow(weights[i], 2);
        }
        for (int i = 0; i < OLD; i++) {
            const double variance = (squares[i] - sums[i] * sums[i] / WINDOW) / (WINDOW - 1);
            for (int near = i - pool / 2; near <= i + pool / 2; near++) {
                if (near >= 0) scores[near] += sums[i] / WINDOW + variance_weight * variance;
            }
        }
    }
}

static void snapkv(const scene *source, int head, double *scores) {
    add_window(source, head, 0, 7, scores);
}
static void cake(const scene *source, int head, double *scores) {
    add_window(source, head, 200, 5, scores);
}

static void h2o(const scene *source, int head, double *scores) {
    for (int i = 0; i < TOKENS * GROUP; i++) {
        double weights[TOKENS];
        oracle_weights(source, i / GROUP, head * GROUP + i % GROUP, weights);
        for (int row = 0; row < OLD; row++) scores[row] += weights[row];
    }
}

static void knorm(const scene *source, int head, double *scores) {
    for (int i = 0; i < OLD; i++) scores[i] = 1 / sqrt(key_dot(source, head, i, i));
}

static void keydiff(const scene *source, int head, double *scores) {
    double mean[WIDTH] = {0};
    for (int pass = 0; pass < 2; pass++) {
        for (int i = 0; i < TOKENS; i++) {
            const double norm = sqrt(key_dot(source, head, i, i));
            for (int column = 0; column < WIDTH; column++) {
                const double unit = scene_key(source, 0, i, head, column) / norm;
                if (pass) scores[i] -= unit * mean[column];
                if (!pass) mean[column] += unit;
            }
        }
    }
}

static int take_highest(double *values, int count) {
    int best = 0;
    for (int i = 1; i < count; i++) best = values[i] > values[best] ? i : best;
    values[best] = -INFINITY;
    return best;
}

/* sources=0.3,neighbours=4,rounds=2 */
static void graph_over_knorm(const scene *source, int head, double *scores) {
    enum { SOURCES = 30 };
    double others[TOKENS];
    int sources[SOURCES];
    knorm(source, head, scores);
    memcpy(others, scores, sizeof others);
    for (int i = 0; i < SOURCES; i++) sources[i] = take_highest(others, OLD);
    for (int i = 0; i < SOURCES; i++) {
        double edges[OLD];
        for (int row = 0; row < OLD; row++)
            edges[row] = isinf(others[row]) ? -1 : cosine(source, head, sources[i], row);
        for (int edge = 0; edge < 4; edge++) {
            const int row = take_highest(edges, OLD);
            scores[row] *= pow(1 - cosine(source, head, sources[i], row), 2);
        }
    }
}

static void assert_kept_the_highest(const stored *self, int head, const double *scores,
                                    const char *policy) {
    double least_kept = INFINITY, most_dropped = -INFINITY;
    assert_int_equal(stored_info(self, 0).lengths[head], BUDGET);
    for (int i = 0; i < TOKENS; i++) {
        const bool held = stored_holds(self, 0, head, i);
        assert_true(held || i < OLD);
        if (held && i < OLD) least_kept = fmin(least_kept, scores[i]);
        if (!held) most_dropped = fmax(most_dropped, scores[i]);
    }
    if (!(most_dropped <= least_kept + 1e-4 * fabs(least_kept)))
        fail_msg("%s on %s dropped a score of %g and kept %g", policy,
                 kvs_context_kernels(self->context), most_dropped, least_kept);
}

static void each_scorer_keeps_the_rows_that_its_definition_ranks_highest(void **state) {
    (void)state;
    static const struct {
        const char *policy;
        reference *score;
        kvs_type type;
        float softcap;
    } cases[] = {
        {"snapkv", snapkv, KVS_F16, 0},
        {"snapkv", snapkv, KVS_Q8_0, 2},
        {"pyramidkv", snapkv, KVS_BF16, 0},
        {"cake", cake, KVS_F32, 0},
        {"h2o", h2o, KVS_F32, 0},
        {"knorm", knorm, KVS_Q4_0, 0},
        {"keydiff", keydiff, KVS_F16, 0},
        {"graphkv,base=knorm,sources=0.3,neighbours=4,rounds=2", graph_over_knorm, KVS_F16, 0}};
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        char policy[120];
        snprintf(policy, sizeof policy, "%s,budget=%d,window=%d", cases[i].policy, BUDGET, WINDOW);
        stored *self = stored_new((shape){.key_type = cases[i].type,
                                          .key_width = WIDTH,
                                          .heads = HEADS,
                                          .group = GROUP,
                                          .lengths = {TOKENS},
                                          .queries = {TOKENS},
                                          .softcap = cases[i].softcap,
                                          .seed = i},
                                  policy, 1);
        double scores[HEADS][TOKENS] = {0};
        self->scene->reads = NULL;
        for (int head = 0; head < HEADS; head++) cases[i].score(self->scene, head, scores[head]);
        for (int tier = 0; kvs_kernels_name(tier); tier++) {
            assert_ok(kvs_context_set_kernels(self->context, kvs_kernels_name(tier)));
            assert_ok(kvs_context_set_threads(self->context, 1 + tier));
            stored_restart(self, policy);
            stored_feed(self, TOKENS);
            stored_evict(self, NULL);
            for (int head = 0; head < HEADS; head++)
                assert_kept_the_highest(self, head, scores[head], policy);
        }
        stored_free(self);
    }
}

/* The figure in GraphKV's paper, with keys that have its cosines to the two sources. */
static void the_papers_worked_example(void **state) {
    (void)state;
    static const float scores[] = {0.1F, 0.6F, 0.3F, 1.2F, 0.3F, 0.7F, 1.1F};
    static const float edges[][2] = {{0.10F, 0.05F}, {0.21F, 0.03F}, {0.16F, 0.70F}, {1, 0},
                                     {0.40F, 0.23F}, {0.50F, 0.60F}, {0, 1}};
    const kvs_ranking ranking = by_scores(scores, 7);
    stored *self = stored_new((shape){.key_width = 9, .lengths = {7}}, "knorm,budget=3", 1);
    for (int i = 0; i < 7; i++) {
        float key[9] = {edges[i][0], edges[i][1]};
        key[2 + i] = sqrtf(1 - key[0] * key[0] - key[1] * key[1]);
        scene_set_key(self->scene, 0, i, 0, key);
    }
    stored_append(self, 7);
    stored_evict(self, &ranking);
    assert_holds_just(self, 0, (int[]){3, 5, 6, -1});
    stored_restart(self, "graphkv,base=knorm,budget=3,sources=0.67,neighbours=2");
    stored_append(self, 7);
    stored_evict(self, &ranking);
    assert_holds_just(self, 0, (int[]){1, 3, 6, -1});

    /* Negative scores fall too, however low the lowest is. */
    const kvs_ranking negative =
        by_scores((float[]){-1e9F, -1.4F, -1.7F, -0.8F, -1.7F, -1.3F, -0.9F}, 7);
    stored_restart(self, "graphkv,base=knorm,budget=3,sources=0.67,neighbours=2");
    stored_append(self, 7);
    stored_evict(self, &negative);
    assert_holds_just(self, 0, (int[]){1, 3, 6, -1});
    stored_free(self);
}

enum { PASSAGES = 40, COPIES = 4, PASSAGE_ROWS = 3, PLANTED = PASSAGES * COPIES * PASSAGE_ROWS };

static int distinct_passages_kept(const char *policy) {
    stored *self = stored_new((shape){.lengths = {PLANTED}}, policy, 1);
    uint64_t noise = 1;
    for (int row = 0; row < PLANTED; row++) {
        /* Earlier passages have shorter keys, so knorm prefers every copy of them. */
        uint64_t seed = row % (PASSAGES * PASSAGE_ROWS);
        const float size = 1 + (float)seed / 200;
        float key[64];
        for (int i = 0; i < 64; i++)
            key[i] = (random_signed(&seed) > 0 ? size : -size) + 0.02F * random_signed(&noise);
        scene_set_key(self->scene, 0, row, 0, key);
    }
    stored_append(self, PLANTED);
    stored_evict(self, NULL);
    bool kept[PASSAGES] = {0};
    int count = 0;
    for (int row = 0; row < PLANTED; row++)
        kept[row / PASSAGE_ROWS % PASSAGES] |= stored_holds(self, 0, 0, row);
    for (int i = 0; i < PASSAGES; i++) count += kept[i];
    stored_free(self);
    return count;
}

static void the_graph_keeps_more_distinct_passages_than_its_base(void **state) {
    (void)state;
    const int base = distinct_passages_kept("knorm,budget=96");
    const int graph = distinct_passages_kept("graphkv,base=knorm,budget=96");
    assert_in_range(base, 8, 9);
    assert_in_range(graph, base + 1, PASSAGES);
}

static void protected_rows_stay_whatever_the_scores(void **state) {
    (void)state;
    static const char *const policies[] = {"snapkv,budget=2,window=2",
                                           "graphkv,base=knorm,budget=2,window=2", "knorm,budget=2",
                                           "graphkv,base=keydiff,budget=2,window=2,heads=adaptive"};
    stored *self = stored_new((shape){.lengths = {8}, .queries = {8}}, "dense", 1);
    for (int i = 0; i < 8; i++) scene_fill_key(self->scene, 0, i, 0, 1);
    for (int i = 0; i < 12; i++) {
        assert_ok(kvs_context_set_threads(self->context, 1 + i / 4));
        stored_restart(self, policies[i % 4]);
        stored_feed(self, 8);
        stored_evict(self, NULL);
        assert_holds_just(self, 0, (int[]){6, 7, -1});
    }
    const kvs_ranking hostile = by_scores((float[]){-9, 5, 3e38F, 5, 5, 5, 5, -3e38F}, 8);
    stored_restart(self, "knorm,budget=3,sinks=1,window=1");
    stored_append(self, 8);
    stored_evict(self, &hostile);
    assert_holds_just(self, 0, (int[]){0, 2, 7, -1});
    stored_restart(self, "streaming,budget=5,sinks=2");
    stored_append(self, 8);
    stored_evict(self, NULL);
    assert_holds_just(self, 0, (int[]){0, 1, 5, 6, 7, -1});
    stored_free(self);
}

static int count_shared(const stored *a, int layer, int head, const stored *b, int first, int end) {
    int count = 0;
    for (int i = first; i < end; i++)
        count += stored_holds(a, layer, head, i) && stored_holds(b, 0, 0, i);
    return count;
}

/* Two uniform samples of 400 in 2,000 share 80 rows, give or take 7. So does one with a fifth. */
static void random_keeps_a_uniform_sample_that_follows_its_seed(void **state) {
    (void)state;
    enum { ROWS = 2000, KEPT = 400, FIFTH = ROWS / 5, LEAST = 52, MOST = 108 };
    const shape wanted = {.heads = 2, .lengths = {ROWS}};
    stored *once = stored_new(wanted, "random,budget=400", 2),
           *often = stored_new(wanted, "random,budget=400,seed=0", 2),
           *other = stored_new(wanted, "random,budget=400,seed=1", 2);
    stored_append(once, ROWS);
    stored_evict(once, NULL);
    stored_append(other, ROWS);
    stored_evict(other, NULL);
    for (int first = 0; first < ROWS; first += FIFTH) {
        stored_append(often, FIFTH);
        stored_evict(often, NULL);
        assert_in_range(count_shared(once, 0, 0, once, first, first + FIFTH), LEAST, MOST);
    }
    assert_int_equal(count_shared(often, 0, 0, once, 0, ROWS), KEPT);
    assert_in_range(count_shared(other, 0, 0, once, 0, ROWS), LEAST, MOST);
    assert_in_range(count_shared(once, 1, 0, once, 0, ROWS), LEAST, MOST);
    assert_in_range(count_shared(once, 0, 1, once, 0, ROWS), LEAST, MOST);
    stored_free(once);
    stored_free(often);
    stored_free(other);
}

static void budgets_give_the_rows_that_they_say(void **state) {
    (void)state;
    static const struct {
        const char *policy;
        int tokens, kept;
    } cases[] = {{"knorm,keep=0.5", 1, 1},          {"knorm,keep=0.1", 2, 1},
                 {"knorm,keep=0.29", 100, 29},      {"snapkv,keep=0.1", 100, 32},
                 {"snapkv,keep=0.1", 2, 2},         {"graphkv,budget=128", 100, 100},
                 {"graphkv,budget=128", 128, 128},  {"graphkv,budget=128", 129, 128},
                 {"graphkv,budget=128", 4096, 128}, {"graphkv,base=h2o,budget=128", 513, 128}};
    stored *self =
        stored_new((shape){.key_width = 8, .lengths = {4096}, .queries = {512}}, "dense", 1);
    for (size_t i = 0; i < sizeof cases / sizeof *cases; i++) {
        stored_restart(self, cases[i].policy);
        for (int left = cases[i].tokens; left > 0; left -= 512)
            stored_feed(self, left < 512 ? left : 512);
        stored_evict(self, NULL);
        assert_int_equal(stored_info(self, 0).lengths[0], cases[i].kept);
    }
    stored_free(self);
}

static void a_pyramid_falls_evenly_and_keeps_the_mean(void **state) {
    (void)state;
    stored *self = stored_new((shape){.key_width = 8, .lengths = {2500}, .queries = {40}},
                              "pyramidkv,budget=1000", 5);
    stored_append(self, 2460);
    stored_feed(self, 40);
    stored_evict(self, NULL);
    for (int layer = 0; layer < 5; layer++)
        assert_int_equal(stored_info(self, layer).lengths[0], 1950 - 475 * layer);
    stored_free(self);
}

/* The layers get the same keys and ever sharper queries, and so differ in entropy and variance. */
static void cake_splits_the_budget_by_each_layers_preference(void **state) {
    (void)state;
    enum { LAYERS = 3, LENGTH = 900, SEEN = LENGTH - 32 };
    stored *self = stored_new((shape){.key_width = 8, .lengths = {LENGTH}, .queries = {32}},
                              "cake,budget=232", LAYERS);
    scene *source = self->scene;
    double preferences[LAYERS], total = 0;
    source->reads = NULL;
    stored_append(self, LENGTH);
    for (int layer = 0; layer < LAYERS; layer++) {
        source->batch.scale *= 1.2F;
        double weights[LENGTH], sums[SEEN] = {0}, entropy = 0, variance = 0;
        for (int query = 0; query < 32; query++) {
            oracle_weights(source, query, 0, weights);
            for (int i = 0; i < SEEN; i++) {
                entropy -= weights[i] * log(weights[i]);
                variance += weights[i] * weights[i] / 31;
                sums[i] += weights[i];
            }
        }
        for (int i = 0; i < SEEN; i++) variance -= sums[i] * sums[i] / 32 / 31;
        total += preferences[layer] = entropy * variance;
        assert_ok(
            kvs_store_attend(self->context, self->store, layer, &source->batch, source->out, NULL));
    }
    stored_evict(self, NULL);
    assert_true(preferences[2] > 1.5 * preferences[0]);
    for (int layer = 0; layer < LAYERS; layer++)
        assert_float_equal(stored_info(self, layer).lengths[0],
                           32 + 600 * preferences[layer] / total - 0.5, 0.6);
    stored_free(self);
}

static void adaptive_heads_differ_in_length_and_attend_their_own_rows(void **state) {
    (void)state;
    static float scores[3][300];
    const kvs_ranking ranking = by_scores(*scores, 300);
    for (int i = 0; i < 300; i++) {
        scores[0][i] = 2000 + (float)(i * 7 % 300);
        scores[1][i] = i < 30 ? 9000 : 0;
    }
    stored *self = stored_new(
        (shape){.key_type = KVS_F16, .heads = 3, .group = 2, .lengths = {400}, .queries = {70}},
        "knorm,budget=100,heads=adaptive", 1);
    stored_append(self, 300);
    stored_evict(self, &ranking);
    const kvs_store_info info = stored_info(self, 0);
    assert_memory_equal(info.lengths, ((int32_t[]){250, 30, 20}), 3 * sizeof(int32_t));
    assert_int_equal(info.bytes_rows, 300 * 64 * (2 + 4));
    for (int count = 1; count <= 70; count += 23) {
        stored_feed(self, count);
        assert_matches_oracle(self->scene);
        stored_truncate(self, 300);
    }
    stored_free(self);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_scorer_keeps_the_rows_that_its_definition_ranks_highest),
        cmocka_unit_test(the_papers_worked_example),
        cmocka_unit_test(the_graph_keeps_more_distinct_passages_than_its_base),
        cmocka_unit_test(protected_rows_stay_whatever_the_scores),
        cmocka_unit_test(random_keeps_a_uniform_sample_that_follows_its_seed),
        cmocka_unit_test(budgets_give_the_rows_that_they_say),
        cmocka_unit_test(a_pyramid_falls_evenly_and_keeps_the_mean),
        cmocka_unit_test(cake_splits_the_budget_by_each_layers_preference),
        cmocka_unit_test(adaptive_heads_differ_in_length_and_attend_their_own_rows)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
