#include "tiers.h"

#include <string.h>

#include "base/context.h"

const kvs_kernels *tier;

bool next_tier(void) {
    static int passed;
    const char *only = getenv("TIER");
    while ((tier = kvs_tiers[passed])) {
        passed++;
        if (only && strcmp(only, tier->name) != 0) continue;
        print_message("Kernels: %s\n", tier->name);
        return true;
    }
    return false;
}

scene *open_scene(shape wanted, int threads) {
    if (!tier->runs_here()) skip();
    scene *self = scene_new(wanted);
    self->context->kernels = tier;
    assert_int_equal(kvs_context_set_threads(self->context, threads), KVS_OK);
    return self;
}
