#include "modes/plain.h"

#include "settings/settings.h"
#include "tracker/observed.h"
#include "util/util.h"

bool is_decode(const sequence_call *call) {
    return !call->batch.query_counts || (call->queries == 1 && !*call->batch.prefill);
}

kvs_status attend_cells(sequence_call call, const kvs_policy *policy) {
    const bool observes = call.observes && !call.run->sequence->hidden;
    float *own_lse = NULL;
    if (observes && !call.lse)
        call.lse = own_lse =
            reallocate(NULL, (size_t)call.queries * call.batch.query_heads, sizeof *own_lse);
    kvs_status status = kvs_attend(call.context, policy, call.run ? call.cache->index : NULL,
                                   call.view, &call.batch, call.out, call.lse);
    if (!status && observes) status = observe(&call, &call.observed[call.layer]);
    free(own_lse);
    return status;
}

kvs_status attend_all_cells(sequence_call call, kvs_fallback reason) {
    if (is_decode(&call)) settings_count_fallbacks(reason, call.queries);
    return attend_cells(call, NULL);
}

static kvs_status attend(sequence_call call) { return attend_cells(call, settings_policy()); }

const cache_mode plain_mode = {.attend = attend};
