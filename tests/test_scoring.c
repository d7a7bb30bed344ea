/* The arithmetic of `kvskim eval`: judging replies, the gate, intervals and the oracle. */
#include <math.h>
#include <stdlib.h>

#include "gate.h"
#include "judge.h"
#include "oracle.h"
#include "scene_asserts.h"

static judgement judged(judge_rule rule, const char *answers, const char *lead, const char *reply,
                        bool ended) {
    cJSON *list = cJSON_Parse(answers);
    const judgement result = judge(rule, list, lead, reply, ended);
    cJSON_Delete(list);
    return result;
}

static void answers_are_found_as_whole_words(void **state) {
    (void)state;
    assert_int_equal(judged(HAS_ALL, "[\"123\"]", "", " **123**", false), RIGHT);
    assert_int_equal(judged(HAS_ALL, "[\"123\"]", "", " 123", false), UNDECIDED);
    assert_int_equal(judged(HAS_ALL, "[\"123\"]", "", " 123", true), RIGHT);
    assert_int_equal(judged(HAS_ALL, "[\"123\"]", "", " 1234 or 0123.", true), WRONG);
    assert_int_equal(judged(HAS_ALL, "[\"123\"]", "It is 123 or", " 5.", true), WRONG);
    assert_int_equal(judged(HAS_ALL, "[\"oak\", \"elm\"]", "", "Elm, then OAK.", false), RIGHT);
    assert_int_equal(judged(HAS_ALL, "[\"oak\", \"elm\"]", "", "Elm, then ash.", true), WRONG);
    assert_int_equal(judged(HAS_ANY, "[\"oak\", \"elm\"]", "", "Elm, then ash.", true), RIGHT);
}

static void a_copy_is_exact_and_a_call_is_compared_as_json(void **state) {
    (void)state;
    const char *code = "[\"f:\\n  a = 1\"]", *call = "[\"{\\\"a\\\": 1, \\\"b\\\": 2}\"]";
    assert_int_equal(judged(IS_COPY, code, "f:\n", "  a = 1\n", false), RIGHT);
    assert_int_equal(judged(IS_COPY, code, "f:\n", "  a", false), UNDECIDED);
    assert_int_equal(judged(IS_COPY, code, "f:\n", "  a", true), WRONG);
    assert_int_equal(judged(IS_COPY, code, "f:\n", " a", false), WRONG);
    assert_int_equal(judged(IS_SAME_JSON, call, "{\"", "b\":2,\"a\":1} Done", false), RIGHT);
    assert_int_equal(judged(IS_SAME_JSON, call, "{\"", "b\":2,", false), UNDECIDED);
    assert_int_equal(judged(IS_SAME_JSON, call, "{\"", "B\":2,\"a\":1}", false), WRONG);
}

static void the_gate_holds_each_limit_exactly(void **state) {
    (void)state;
    static const struct {
        evidence found; /* cases, lost, hard cases, hard lost, contexts, KL */
        const char *verdict;
    } rows[] = {{{200, 4, 60, 3, 5, 0.01}, "pass"},
                {{200, 5, 60, 3, 5, 0}, "fail"},
                {{200, 4, 60, 4, 5, 0}, "fail"},
                {{200, 0, 60, 0, 5, 0.0101}, "fail"},
                {{1000, 20, 400, 20, 9, 0}, "pass"},
                {{1000, 21, 400, 0, 9, 0}, "fail"},
                {{199, 0, 60, 0, 5, 0}, "too-few-cases"},
                {{200, 0, 59, 0, 5, 0}, "too-few-cases"},
                {{200, 0, 60, 0, 4, 0}, "too-few-cases"},
                {{200, 0, 60, 0, 5, NAN}, "too-few-cases"},
                {{10, 4, 0, 0, 1, NAN}, "too-few-cases"},
                {{10, 5, 0, 0, 1, NAN}, "fail"},
                {{0, 0, 0, 0, 0, 0.5}, "fail"}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        cJSON *reasons = cJSON_CreateArray();
        assert_string_equal(gate_verdict(rows[i].found, reasons), rows[i].verdict);
        assert_int_equal(reasons->child == NULL, rows[i].verdict[0] == 'p');
        cJSON_Delete(reasons);
    }
}

static double interval_width(const series *values, int block) {
    cJSON *interval = series_interval(values, block);
    const double width = number_of(interval, "high") - number_of(interval, "low");
    assert_float_equal(number_of(interval, "mean"), 0.75, 1e-6);
    cJSON_Delete(interval);
    return width;
}

static void intervals_match_the_binomial_and_widen_for_runs(void **state) {
    (void)state;
    series values = {0};
    for (int i = 0; i < 1024; i++) series_add(&values, i / 32 % 4 != 0);
    const double binomial = 2 * 1.96 * sqrt(0.75 * 0.25 / 1024);
    assert_float_equal(interval_width(&values, 1), binomial, 0.1 * binomial);
    assert_true(interval_width(&values, 32) > 3 * binomial);
    assert_true(series_quantile(&values, 0.25) == 0 && series_quantile(&values, 0.251) == 1);
    free(values.values);
}

static int fewest_by_sorting(double *weights, int count, double left_out) {
    sort_numbers(weights, count);
    int dropped = 0;
    while (dropped < count && (left_out -= weights[dropped]) >= 0) dropped++;
    return count - dropped;
}

/* The "policy" reads every second page, so a good selector needs far less. */
static void the_oracle_agrees_with_sorting_the_true_weights(void **state) {
    (void)state;
    enum { PAGES = 24, ROWS = PAGES * PAGE, GROUP = 3, WIDTH = 32 };
    for (uint64_t seed = 0; seed < 6; seed++) {
        scene *self = scene_new((shape){.key_width = WIDTH,
                                        .group = GROUP,
                                        .lengths = {ROWS},
                                        .sinks = seed % 2,
                                        .seed = seed});
        self->batch.scale *= 8;
        double rows[ROWS] = {0}, pages[PAGES] = {0}, weights[ROWS], left_out = 0;
        float lse[GROUP];
        for (int head = 0; head < GROUP; head++) {
            const double dense = oracle_weights(self, 0, head, weights);
            double missed = 0;
            for (int row = 0; row < ROWS; row++) {
                rows[row] += weights[row] / GROUP;
                pages[row / PAGE] += weights[row] / GROUP;
                missed += row / PAGE % 2 ? weights[row] : 0;
            }
            lse[head] = (float)(dense + log1p(-missed));
            left_out += missed / GROUP;
        }
        oracle_sums sums = {0};
        assert_int_equal(oracle_add(self->context, &self->view, &self->batch, ROWS,
                                    (int32_t[]){ROWS / 2}, lse, &sums),
                         KVS_OK);
        assert_float_equal(sums.mass_left_out, left_out, 1e-4);
        assert_float_equal(sums.fewest_rows, fewest_by_sorting(rows, ROWS, left_out), 1);
        assert_int_equal(sums.fewest_page_rows, PAGE * fewest_by_sorting(pages, PAGES, left_out));
        assert_true(sums.fewest_rows < sums.fewest_page_rows &&
                    sums.fewest_page_rows < sums.rows_read);
        scene_free(self);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(answers_are_found_as_whole_words),
        cmocka_unit_test(a_copy_is_exact_and_a_call_is_compared_as_json),
        cmocka_unit_test(the_gate_holds_each_limit_exactly),
        cmocka_unit_test(intervals_match_the_binomial_and_widen_for_runs),
        cmocka_unit_test(the_oracle_agrees_with_sorting_the_true_weights)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
