#include "modes/plain.h"

#include "settings/settings.h"
#include "tracker/observed.h"
#include "util/util.h"

bool is_decode(const sequence_call *call) {
    return *call->batch.query_counts == 1 && !*call->batch.prefill;
}

kvs_status attend_cells(sequence_call call, const kvs_policy *policy) {
    float *lse = NULL;
    if (call.observes && !call.run->sequence->hidden)
        lse = reallocate(NULL, (size_t)call.run->queries * call.batch.query_heads, sizeof *lse);
    kvs_status status = kvs_attend(call.context, policy, call.run ? call.cache->index : NULL,
                                   call.view, &call.batch, call.out, lse);
    if (!status && lse)
        status = observe(call.context, call.view, &call.batch, lse,
                         &call.run->sequence->observed[call.cache->number]);
    free(lse);
    return status;
}

kvs_status attend_all_cells(sequence_call call, kvs_fallback reason) {
    settings_count_fallbacks(reason, is_decode(&call));
    return attend_cells(call, NULL);
}

static kvs_status attend(sequence_call call) { return attend_cells(call, settings_policy()); }

const cache_mode plain_mode = {.attend = attend};
