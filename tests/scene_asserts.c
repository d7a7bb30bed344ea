#include "scene_asserts.h"

#include <stdlib.h>
#include <string.h>

/* ONLY='*length*' runs just the tests whose names match. */
__attribute__((constructor)) static void choose_tests(void) {
    cmocka_set_test_filter(getenv("ONLY"));
}

kvs_counters scene_attend(scene *self, const char *policy) {
    if (scene_try(self, policy)) fail_msg("%s", kvs_context_error(self->context));
    kvs_counters counters = {.size = sizeof counters};
    assert_int_equal(kvs_context_take_counters(self->context, &counters), KVS_OK);
    return counters;
}

void assert_error_mentions(const kvs_context *context, const char *words) {
    if (!strstr(kvs_context_error(context), words))
        fail_msg("'%s' lacks '%s'", kvs_context_error(context), words);
}
