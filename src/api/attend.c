/* The public calls that attend over a host's cache. */
#include "api/step.h"
#include "attend/mass.h"
#include "keep/moments.h"

static bool suits(const kvs_pack *pack, const kvs_policy *policy) {
    const kvs_settings *own = &pack->settings, *wanted = &policy->settings;
    return own->key_bits == wanted->key_bits && own->value_bits == wanted->value_bits;
}

kvs_status kvs_attend(kvs_context *context, const kvs_policy *policy, kvs_index *index,
                      const kvs_view *view, const kvs_batch *batch, float *out, float *lse) {
    kvs_call call;
    const kvs_status status = kvs_call_open(context, view, batch, &call);
    if (status) return status;
    if (!policy) policy = &kvs_dense;
    KVS_REQUIRE(out, "out is NULL");
    kvs_policy packed;
    if (call.view.pack && policy->may_pack) {
        KVS_REFUSE_IF(!kvs_pack_suits(policy, &call.view), "auto packs no MLA rows; name pack");
        packed = kvs_as_pack(policy);
        policy = &packed;
    }
    KVS_REFUSE_IF(policy->evicts, "%.80s evicts rows, so it needs a kvs_store", policy->text);
    KVS_REFUSE_IF(policy->packs && !call.view.pack,
                  "pack needs a kvs_store, or a view that has a kvs_pack");
    KVS_REFUSE_IF(call.view.pack && policy->lossy && !policy->packs,
                  "a view that has a kvs_pack takes auto, pack or dense, and not %.80s",
                  policy->text);
    KVS_REFUSE_IF(policy->packs && !suits(call.view.pack, policy),
                  "the view's pack was made for other settings than %.80s", policy->text);
    KVS_REQUIRE(!index || (index->blocks == call.view.blocks &&
                           index->block_tokens == call.view.block_tokens),
                "the index covers %d blocks of %d tokens, and the view %d of %d", index->blocks,
                index->block_tokens, call.view.blocks, call.view.block_tokens);
    call.out = out;
    call.lse = lse;
    return kvs_run_steps(&(kvs_plan){.call = &call, .policy = policy, .index = index});
}

kvs_status kvs_attention_mass(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                              const float *lse, int32_t positions, float *mass, float *squares) {
    kvs_call call;
    kvs_status status = kvs_call_open(context, view, batch, &call);
    if (status) return status;
    KVS_REQUIRE(lse && mass, "lse or mass is NULL");
    for (int i = 0; i < call.batch.sequences; i++)
        KVS_REQUIRE(call.batch.lengths[i] <= positions,
                    "sequence %d has %d positions, and mass has room for %d", i,
                    call.batch.lengths[i], positions);
    kvs_mass_job job = {.call = &call, .sums = {.lse = lse, .positions = positions}};
    job.sums.mass = mass;
    job.sums.squares = squares;
    status = kvs_mass_open(&job);
    if (!status) kvs_mass_run(&job);
    return status;
}

kvs_status kvs_moments_add(kvs_context *context, const kvs_view *view, const kvs_batch *batch,
                           void *moments) {
    kvs_call call;
    kvs_status status = kvs_call_open(context, view, batch, &call);
    if (status) return status;
    KVS_REQUIRE(moments, "moments is NULL");
    KVS_REQUIRE(call.batch.sequences == 1, "batch->sequences is %d; moments are of one",
                call.batch.sequences);
    kvs_moments_job job = {.call = &call, .tokens = *call.batch.lengths, .moments = moments};
    status = kvs_moments_open(&job);
    if (!status) kvs_moments_run(&job);
    return status;
}
