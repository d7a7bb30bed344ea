#include "scene_asserts.h"

#include <string.h>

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
