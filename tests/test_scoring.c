/* The arithmetic of `kvskim eval`: judging replies, the gate, intervals and the oracle. */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "advice.h"
#include "judge.h"
#include "ladder.h"
#include "logits.h"
#include "measure.h"
#include "oracle.h"
#include "random.h"
#include "scene_asserts.h"
#include "series.h"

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

static void part_of_a_number_or_of_a_word_is_not_the_answer(void **state) {
    (void)state;
    static const struct {
        const char *answer, *reply;
        judgement so_far, at_the_end;
    } rows[] = {{"250", "1,250 ", UNDECIDED, WRONG},
                {"250", "250,000 ", UNDECIDED, WRONG},
                {"250", "250.5 ", UNDECIDED, WRONG},
                {"250", " -250 ", UNDECIDED, WRONG},
                {"5 mg", "2.5 mg ", UNDECIDED, WRONG},
                {"5 mg", " .5 mg ", UNDECIDED, WRONG},
                {"2", "1/2 ", UNDECIDED, WRONG},
                {"5", "3\u20135 ", UNDECIDED, WRONG},
                {"250", " \u2212250 ", UNDECIDED, WRONG},
                {"1", "1\u202F250 ", UNDECIDED, WRONG},
                {"30", "12:30 ", UNDECIDED, WRONG},
                {"G", "G\u00FCnther ", UNDECIDED, WRONG},
                {"nther", "G\u00FCnther ", UNDECIDED, WRONG},
                {"Gu", "Gu\u0308nther ", UNDECIDED, WRONG},
                {"\u043A\u043E\u0442", "\u043A\u043E\u0442\u0435\u043B ", UNDECIDED, WRONG},
                {"G", "G\xC3", UNDECIDED, RIGHT},
                {"250", "250.", UNDECIDED, RIGHT},
                {"250", "250. It", RIGHT, RIGHT},
                {"250", "1,250 or 250, ", RIGHT, RIGHT},
                {"250", "No.250 ", RIGHT, RIGHT},
                {"19", "COVID-19 ", RIGHT, RIGHT},
                {"1,250", "$1,250 ", RIGHT, RIGHT},
                {"Ada", "\u201CAda\u2019s\u201D", RIGHT, RIGHT},
                {"\u5317\u4EAC", "\u662F\u5317\u4EAC\u5E02", RIGHT, RIGHT}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        cJSON *answers = cJSON_CreateStringArray(&rows[i].answer, 1);
        if (judge(HAS_ANY, answers, "", rows[i].reply, false) != rows[i].so_far ||
            judge(HAS_ANY, answers, "", rows[i].reply, true) != rows[i].at_the_end)
            fail_msg("'%s' in '%s'", rows[i].answer, rows[i].reply);
        cJSON_Delete(answers);
    }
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
        int cases, lost, hard_cases, hard_lost, contexts;
        double kl, answer_kl;
        bool idle, own_only;
        verdict expected;
    } rows[] = {{200, 4, 60, 3, 5, 0.01, 0.01, false, false, PASS},
                {200, 5, 60, 3, 5, 0, 0, false, false, FAIL},
                {200, 4, 60, 4, 5, 0, 0, false, false, FAIL},
                {200, 0, 60, 0, 5, 0.0101, 0, false, false, FAIL},
                {200, 0, 60, 0, 5, 0, 0.0101, false, false, FAIL},
                {1000, 20, 400, 20, 9, 0, 0, false, false, PASS},
                {1000, 21, 400, 0, 9, 0, 0, false, false, FAIL},
                {1000, 0, 400, 0, 9, 0, 0.0101, false, false, FAIL},
                {199, 0, 60, 0, 5, 0, 0, false, false, TOO_FEW_CASES},
                {200, 0, 59, 0, 5, 0, 0, false, false, TOO_FEW_CASES},
                {200, 0, 60, 0, 4, 0, 0, false, false, TOO_FEW_CASES},
                {200, 0, 60, 0, 5, NAN, 0, false, false, TOO_FEW_CASES},
                {10, 4, 0, 0, 1, NAN, 0.19, false, false, TOO_FEW_CASES},
                {10, 5, 0, 0, 1, NAN, 0, false, false, FAIL},
                {10, 0, 0, 0, 1, NAN, 0.21, false, false, FAIL},
                {0, 0, 0, 0, 0, 0.5, NAN, false, false, FAIL},
                {200, 0, 60, 0, 5, 0, 0, true, false, NOT_EXERCISED},
                {200, 4, 0, 0, 1, NAN, 0.01, false, true, PASS},
                {200, 5, 0, 0, 1, NAN, 0, false, true, FAIL},
                {200, 0, 0, 0, 1, NAN, 0.0101, false, true, FAIL},
                {199, 0, 0, 0, 1, NAN, 0, false, true, TOO_FEW_CASES}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        const evidence found = {rows[i].cases,
                                rows[i].lost,
                                rows[i].hard_cases,
                                rows[i].hard_lost,
                                rows[i].contexts,
                                rows[i].kl,
                                rows[i].answer_kl,
                                rows[i].idle,
                                rows[i].own_only,
                                false,
                                false,
                                0};
        cJSON *reasons = cJSON_CreateArray();
        const verdict given = gate_verdict(found, reasons);
        if (given != rows[i].expected) fail_msg("row %zu is %s", i, verdict_names[given]);
        assert_int_equal(reasons->child != NULL, given == FAIL || given == TOO_FEW_CASES);
        cJSON_Delete(reasons);
    }
}

static verdict verdict_on(evidence found) {
    cJSON *reasons = cJSON_CreateArray();
    const verdict given = gate_verdict(found, reasons);
    cJSON_Delete(reasons);
    return given;
}

static void a_pass_needs_both_prefill_and_decode_exercised(void **state) {
    (void)state;
    evidence found = {.cases = 200, .hard_cases = 60, .contexts = 5, .exact_steps = true};
    assert_int_equal(verdict_on(found), NOT_EXERCISED);
    found.exact_steps = false;
    assert_int_equal(verdict_on(found), PASS);
    found.exact_prompts = true;
    assert_int_equal(verdict_on(found), NOT_EXERCISED);
    found.lost = 5;
    assert_int_equal(verdict_on(found), FAIL);
}

static void near_ties_weigh_only_in_the_kl_on_answers(void **state) {
    (void)state;
    evidence found = {.cases = 100, .hard_cases = 60, .contexts = 5, .near_ties = 100};
    assert_int_equal(verdict_on(found), TOO_FEW_CASES);
    found.answer_kl = 0.0101;
    assert_int_equal(verdict_on(found), FAIL);
    found.near_ties = 0;
    assert_int_equal(verdict_on(found), TOO_FEW_CASES);
}

static void a_near_tie_has_a_runner_up_less_than_a_nat_behind(void **state) {
    (void)state;
    static const struct {
        float logits[3];
        bool near_tie;
    } rows[] = {{{3, 2, -5}, false},
                {{2.001F, -5, 3}, true},
                {{-7, -4, -4}, true},
                {{-INFINITY, 0, -INFINITY}, false}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        cJSON *result = cJSON_CreateObject();
        cJSON_AddNumberToObject(result, "margin", margin_of(rows[i].logits, 3));
        assert_int_equal(is_near_tie(result), rows[i].near_tie);
        cJSON_Delete(result);
    }
}

static void a_failure_that_may_be_rounding_noise_points_to_the_control(void **state) {
    (void)state;
    static const struct {
        const char *policy, *control_type;
        double answer_kl;
        const char *advice;
    } rows[] = {{"auto", "q8_0", 0.001, "--beside q8_0"},
                {"pack", "f16", 0.001, "--beside f16"},
                {"auto", "f16", 0.02, "reads or keeps more"},
                {"skim", "f16", 0.001, "reads or keeps more"},
                {"auto", NULL, 0.001, "reads or keeps more"},
                {"f16 cache", "f16", 0.001, "F16 weights"},
                {"q4_0 cache", "f16", 0.001, "to compare with"}};
    for (size_t i = 0; i < sizeof rows / sizeof *rows; i++) {
        cJSON *result = cJSON_CreateObject();
        add_verdict(
            result,
            &(finding){
                &(evaluation){.control_type = rows[i].control_type}, rows[i].policy,
                .found = {.cases = 200, .lost = 5, .kl = 0.005, .answer_kl = rows[i].answer_kl}});
        const char *next = text_of(result, "next");
        if (!strstr(next, rows[i].advice)) fail_msg("row %zu says: %s", i, next);
        cJSON_Delete(result);
    }
}

static void assert_interval(cJSON *interval, double low, double high) {
    assert_float_equal(number_of(interval, "low"), low, 1e-4);
    assert_float_equal(number_of(interval, "high"), high, 1e-4);
    cJSON_Delete(interval);
}

/* With no loss the lower end is 0.025^(1/n). The others are quantiles of the beta distribution. */
static void shares_have_exact_intervals(void **state) {
    (void)state;
    assert_interval(binomial_interval(10, 10), 0.6915, 1);
    assert_interval(binomial_interval(0, 10), 0, 0.3085);
    assert_interval(binomial_interval(5, 10), 0.1871, 0.8129);
    assert_interval(binomial_interval(196, 200), 0.9496, 0.9945);
    assert_interval(share_interval(&(series){(double[]){1, 1, 1, 1}, 4}, 2), 0.3976, 1);
}

static void pooling_the_unlikely_tokens_barely_changes_the_divergence(void **state) {
    (void)state;
    enum { TOKENS = 50000 };
    static float reference[TOKENS], other[TOKENS];
    uint64_t random = 0;
    for (int i = 0; i < TOKENS; i++) {
        reference[i] = -2 * logf((float)i + 1); /* Zipf's law, with a long tail */
        other[i] = reference[i] + 0.3F * random_signed(&random);
    }
    log_softmax(reference, TOKENS, reference);
    log_softmax(other, TOKENS, other);
    cJSON *pooled = pool_unlikely(reference, TOKENS);
    const double whole = divergence(reference, other, TOKENS);
    assert_true(whole > 0.005 && cJSON_GetArraySize(member(pooled, "tokens")) < TOKENS / 100);
    assert_float_equal(pooled_divergence(pooled, other, TOKENS), whole, whole / 100);
    assert_true(pooled_divergence(pooled, reference, TOKENS) == 0);
    cJSON_Delete(pooled);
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

static void a_ladder_advises_only_what_passed_and_gains(void **state) {
    (void)state;
    cJSON *summary =
        cJSON_Parse("{\"cache_type\": \"q8_0\", \"policies\": ["
                    "{\"policy\": \"auto\", \"verdict\": \"fail\", \"speed\": 2},"
                    "{\"policy\": \"skim\", \"verdict\": \"pass\", \"speed\": 0.9},"
                    "{\"policy\": \"pack\", \"verdict\": \"pass\", \"speed\": 0.9},"
                    "{\"policy\": \"moira\", \"verdict\": \"pass\", \"speed\": null}]}");
    static const char *const advised[] = {"dense", "dense", "pack", "moira"};
    ladder ladders[4];
    for (int i = 0; i < 4; i++) ladders[i] = (ladder){.need = "", .runner = FIRST_POLICY + i};
    add_commands(ladders, 4, "it's $a.gguf", summary);
    const cJSON *commands = member(summary, "commands");
    for (int i = 0; i < 4; i++)
        assert_string_equal(text_of(cJSON_GetArrayItem(commands, i), "policy"), advised[i]);
    assert_string_equal(
        text_of(cJSON_GetArrayItem(commands, 3), "command"),
        "kvskim exec -p moira -- llama-server -m 'it'\\''s $a.gguf' -ctk q8_0 -ctv q8_0");
    cJSON_Delete(summary);
    assert_true(gains_nothing("auto", "q8_0", 0.9) && !gains_nothing("auto", "bf16", 0.9));
}

static void a_reply_that_loops_repeats_its_phrases(void **state) {
    (void)state;
    int32_t ids[107];
    for (int i = 0; i < 107; i++) ids[i] = i < 50 ? i : 40 + i % 10;
    assert_float_equal(share_repeated(&(token_list){ids, 107}), 0.5, 1e-6);
    assert_true(share_repeated(&(token_list){ids, 57}) == 0);
    assert_true(share_repeated(&(token_list){ids, 3}) == 0);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_ladder_advises_only_what_passed_and_gains),
        cmocka_unit_test(a_reply_that_loops_repeats_its_phrases),
        cmocka_unit_test(answers_are_found_as_whole_words),
        cmocka_unit_test(part_of_a_number_or_of_a_word_is_not_the_answer),
        cmocka_unit_test(a_failure_that_may_be_rounding_noise_points_to_the_control),
        cmocka_unit_test(shares_have_exact_intervals),
        cmocka_unit_test(pooling_the_unlikely_tokens_barely_changes_the_divergence),
        cmocka_unit_test(a_copy_is_exact_and_a_call_is_compared_as_json),
        cmocka_unit_test(the_gate_holds_each_limit_exactly),
        cmocka_unit_test(a_pass_needs_both_prefill_and_decode_exercised),
        cmocka_unit_test(near_ties_weigh_only_in_the_kl_on_answers),
        cmocka_unit_test(a_near_tie_has_a_runner_up_less_than_a_nat_behind),
        cmocka_unit_test(intervals_match_the_binomial_and_widen_for_runs),
        cmocka_unit_test(the_oracle_agrees_with_sorting_the_true_weights)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
