/* The public entry to attention: sends decode steps one way and prompt chunks the other. */
#include "attend/decode.h"
#include "attend/prompt.h"
#include "policy/policy.h"
#include "recall/index.h"

kvs_status kvs_attend(kvs_context *context, const kvs_policy *policy, kvs_index *index,
                      const kvs_view *view, const kvs_batch *batch, float *out, float *lse) {
    kvs_call call;
    kvs_status status = kvs_call_open(context, view, batch, &call);
    if (status) return status;
    if (!out) return kvs_fail(context, KVS_ERR_ARGUMENT, "out is NULL");
    if (kvs_needs_store(policy))
        return kvs_fail(context, KVS_ERR_UNSUPPORTED, "%.80s evicts rows, so it needs a kvs_store",
                        policy->text);
    if (index &&
        (index->blocks != call.view.blocks || index->block_tokens != call.view.block_tokens))
        return kvs_fail(context, KVS_ERR_ARGUMENT,
                        "the index covers %d blocks of %d tokens, and the view %d of %d",
                        index->blocks, index->block_tokens, call.view.blocks,
                        call.view.block_tokens);
    call.out = out;
    call.lse = lse;
    kvs_prompt prompt;
    status = kvs_prompt_plan(&call, kvs_most_step_queries(policy, index) + 1, &prompt);
    if (!status) status = kvs_decode(&call, policy, index);
    if (!status) kvs_prompt_run(&prompt);
    return status;
}
