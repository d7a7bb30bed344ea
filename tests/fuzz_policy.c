/* Damaged policy strings: each is refused with a message, or is a policy that really runs. */
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "api/policy.h"
#include "conversation.h"
#include "mutate.h"
#include "numbers.h"
#include "packed.h"
#include "random.h"

static const char *const words[] = {",",
                                    "=",
                                    "/",
                                    " ",
                                    "-",
                                    "0",
                                    "1",
                                    "9",
                                    ".",
                                    "e9",
                                    "e-320",
                                    "nan",
                                    "inf",
                                    "0x1p-2",
                                    "%s%n",
                                    "1073741824",
                                    "2147483648",
                                    "\xC3",
                                    ",base=cake",
                                    ",base=h2o",
                                    ",base=kvzip",
                                    ",gamma=1",
                                    ",gamma=1e-9",
                                    ",certify=1e-6",
                                    ",drafts=63",
                                    ",budget=1",
                                    ",budget=1073741824",
                                    ",keep=1e-300",
                                    ",keep=1/3",
                                    ",window=0",
                                    ",window=1",
                                    ",window=256",
                                    ",sinks=536870912",
                                    ",pool=255",
                                    ",heads=adaptive",
                                    ",sources=1",
                                    ",sources=1e-9",
                                    ",neighbours=256",
                                    ",rounds=16",
                                    ",block=65536",
                                    ",rank=4096",
                                    ",rank=1",
                                    ",tau=1",
                                    ",tau=1e-9",
                                    ",limit=0",
                                    ",recall=skim",
                                    ",key_bits=4",
                                    ",value_bits=6",
                                    ",recall=none",
                                    NULL};

static void assert_spelling_parses_back(kvs_context *context, const kvs_policy *policy) {
    kvs_policy *again;
    if (kvs_policy_parse(context, kvs_policy_text(policy), &again))
        fail_msg("%s: %s", kvs_policy_text(policy), kvs_context_error(context));
    assert_string_equal(kvs_policy_text(again), kvs_policy_text(policy));
    assert_int_equal(again->lossy, policy->lossy);
    kvs_policy_free(again);
}

/* Exact values lie within 1, and packed ones as far out as their codes put them. */
static void assert_within_values(stored *self) {
    const scene *source = self->scene;
    const kvs_view *view = &source->view;
    double peak = 1;
    for (int i = 0; source->value_slack && i < self->tokens * view->heads * view->value_width; i++)
        peak = fmax(peak, fabs(decode_number(view->value_type, view->values, i)));
    const int count = source->total_queries * source->batch.query_heads * source->view.value_width;
    for (int i = 0; i < count; i++)
        assert_true(fabsf(source->out[i]) <= 1.01 * peak + source->value_slack);
}

static void assert_outputs_are_means(stored *self) {
    stored_with_packed_rows(self, assert_within_values);
}

static void damaged_policies_are_refused_or_run(void **state) {
    (void)state;
    kvs_context *context;
    assert_ok(kvs_context_create(NULL, &context));
    int seeds = 1, accepted = 0;
    while (every_policy[seeds]) seeds++;
    const int cases = fuzz_cases(20000);
    for (uint64_t random = 0, i = 0; i < (uint64_t)cases; i++) {
        char seed[64], text[8192];
        snprintf(seed, sizeof seed, "%s", every_policy[random_below(&random, seeds)]);
        char *folder = strstr(seed, ",archive"); /* which damage could turn into any other */
        if (folder) *folder = '\0';
        mutate(&random, seed, words, text, sizeof text);
        kvs_policy *policy = NULL;
        if (kvs_policy_parse(context, text, &policy)) {
            assert_true(!policy && *kvs_context_error(context));
            continue;
        }
        assert_spelling_parses_back(context, policy);
        if (accepted++ % 4 == 0) {
            stored *self = conversation_new(kvs_policy_text(policy), i, 400);
            converse(self, 6, assert_outputs_are_means);
            stored_free(self);
        }
        kvs_policy_free(policy);
    }
    assert_in_range(accepted, cases / 100, cases / 2);
    kvs_context_free(context);
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(damaged_policies_are_refused_or_run)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
