#include "cuda/plan.h"

#include "attend/call.h"
#include "recall/recall.h"

#define REFUSE_IF(condition, ...)                                                                  \
    do {                                                                                           \
        if (condition) return kvs_fail(context, KVS_ERR_UNSUPPORTED, __VA_ARGS__);                 \
    } while (0)

static kvs_status plan_policy(kvs_context *context, const kvs_policy *policy, kvs_step *step) {
    if (!policy) return KVS_OK;
    const kvs_settings *settings = &policy->settings;
    REFUSE_IF(policy->vestige, "vestige does not run on a GPU");
    REFUSE_IF(settings->certify, "certify does not run on a GPU");
    REFUSE_IF(settings->skims, "recall=skim does not run on a GPU");
    REFUSE_IF(*policy->archive, "an archive does not serve a GPU");
    step->lossy = policy->lossy;
    if (policy->scorer) step->rule = KVS_RULE_KEPT;
    /* A graph would launch auto's selection at every length, and that slows short steps. */
    if (!policy->recall || settings->least_rows) return KVS_OK;
    const kvs_summary summary = policy->recall->summary;
    step->rule = summary == KVS_SUMMARY_MOMENTS  ? KVS_RULE_MOIRA
                 : summary == KVS_SUMMARY_BOUNDS ? KVS_RULE_QUEST
                                                 : KVS_RULE_SKIM;
    step->allowance = (float)(1 - settings->gamma);
    step->budget = (int)settings->budget;
    step->keep = settings->keep;
    return KVS_OK;
}

static kvs_status check_rows(kvs_context *context, const kvs_view *view) {
    enum { LOAD_COLUMNS = KVS_CUDA_ALIGNMENT / sizeof(uint16_t) };
    REFUSE_IF(kvs_value_is_in_key(view), "MLA rows do not run on a GPU");
    REFUSE_IF((view->key_type != KVS_F16 && view->key_type != KVS_BF16) ||
                  view->value_type != view->key_type,
              "on a GPU, keys and values are both f16 or both bf16; not f32, fp8 or quantised");
    REFUSE_IF(kvs_max(view->key_width, view->value_width) > KVS_CUDA_MAX_WIDTH ||
                  (view->key_width | view->value_width) % LOAD_COLUMNS,
              "the rows are %d and %d wide; on a GPU a width is a multiple of %d, up to %d",
              view->key_width, view->value_width, LOAD_COLUMNS, KVS_CUDA_MAX_WIDTH);
    REFUSE_IF(((uintptr_t)view->keys | view->key_block_stride | view->key_token_stride |
               view->key_head_stride | (uintptr_t)view->values | view->value_block_stride |
               view->value_token_stride | view->value_head_stride) %
                  KVS_CUDA_ALIGNMENT,
              "on a GPU, the rows and their strides are aligned to %d bytes", KVS_CUDA_ALIGNMENT);
    return KVS_OK;
}

kvs_status kvs_plan_view(kvs_context *context, const kvs_policy *policy, const kvs_view *view,
                         kvs_step *step) {
    enum { SECTOR = 32 };
    if (!context) return KVS_ERR_ARGUMENT;
    *step = (kvs_step){0};
    kvs_status status = plan_policy(context, policy, step);
    if (!status) status = kvs_copy_sized(context, "view", view, &step->view, sizeof *view);
    if (!status) status = kvs_check_view(context, &step->view);
    if (!status) status = check_rows(context, &step->view);
    if (status || step->rule < KVS_RULE_MOIRA) return status;
    step->padded_dim = kvs_round_up(step->view.key_width, KVS_CHUNK_COLUMNS);
    step->pages_per_view_block = kvs_divide_up(step->view.block_tokens, KVS_PAGE_ROWS);
    step->entry_bytes = (int)kvs_row_bytes(KVS_F16, 2 * step->padded_dim);
    if (step->rule != KVS_RULE_SKIM) return KVS_OK;
    step->mean_at = step->entry_bytes + KVS_PAGE_ROWS * step->padded_dim / 2;
    step->entry_bytes =
        kvs_round_up(step->mean_at + (int)kvs_row_bytes(KVS_F16, step->view.value_width), SECTOR);
    return KVS_OK;
}

static kvs_status check_queries(kvs_context *context, const kvs_view *view,
                                const kvs_cuda_batch *batch) {
    KVS_REQUIRE_RANGE(batch->sequences, 0, KVS_CUDA_MAX_LISTS / view->heads);
    KVS_REQUIRE(((uintptr_t)batch->queries | batch->query_stride | batch->query_head_stride) %
                        KVS_CUDA_ALIGNMENT ==
                    0,
                "on a GPU, the queries and their strides are aligned to %d bytes",
                KVS_CUDA_ALIGNMENT);
    KVS_REQUIRE(batch->block_table || batch->sequences <= view->blocks,
                "%d sequences in %d blocks need a block table", batch->sequences, view->blocks);
    if (batch->block_table)
        KVS_REQUIRE_RANGE(batch->table_width, 1, KVS_MAX_LENGTH / view->block_tokens);
    return kvs_check_logits(context, view,
                            &(kvs_batch){.query_heads = batch->query_heads,
                                         .scale = batch->scale,
                                         .softcap = batch->softcap,
                                         .sliding_window = batch->sliding_window});
}

static kvs_status plan_kept(kvs_context *context, const kvs_cuda_batch *batch, kvs_step *step) {
    KVS_REQUIRE(batch->kept || step->rule != KVS_RULE_KEPT,
                "the policy evicts, so batch->kept must list the rows that a kvs_store chose");
    if (!batch->kept) return KVS_OK;
    KVS_REQUIRE(step->rule < KVS_RULE_MOIRA, "batch->kept is for a policy that evicts, or dense");
    KVS_REQUIRE(batch->kept_lengths && batch->evicted_at,
                "batch->kept needs kept_lengths and evicted_at");
    KVS_REQUIRE_RANGE(batch->kept_width, 1, KVS_MAX_LENGTH);
    REFUSE_IF(batch->sliding_window, "on a GPU, eviction takes no sliding window");
    step->rule = KVS_RULE_KEPT;
    return KVS_OK;
}

kvs_status kvs_plan_batch(kvs_context *context, const kvs_cuda_batch *batch, kvs_step *step) {
    const kvs_view *view = &step->view;
    kvs_status status = kvs_copy_sized(context, "batch", batch, &step->batch, sizeof *batch);
    batch = &step->batch;
    if (!status) status = check_queries(context, view, batch);
    if (!status) status = plan_kept(context, batch, step);
    if (status) return status;
    step->group = batch->query_heads / view->heads;
    step->lists = batch->sequences * view->heads;
    step->capacity = view->block_tokens * (batch->block_table ? batch->table_width : 1);
    step->pages = kvs_divide_up(step->capacity, KVS_PAGE_ROWS);
    REFUSE_IF(step->entry_bytes && step->capacity > view->block_tokens &&
                  view->block_tokens % KVS_PAGE_ROWS,
              "blocks have %d tokens; on a GPU, moira, quest and skim need a multiple of %d",
              view->block_tokens, KVS_PAGE_ROWS);
    KVS_REQUIRE((int64_t)step->lists * step->pages <= KVS_MAX_LENGTH,
                "%d sequences of up to %d tokens are too many for one call", batch->sequences,
                step->capacity);
    return KVS_OK;
}

size_t kvs_plan_index_bytes(const kvs_step *step) {
    return (size_t)step->view.blocks * step->pages_per_view_block * step->view.heads *
           step->entry_bytes;
}

static void take_selection(kvs_arena *arena, kvs_step *step) {
    const size_t lists = step->lists, heads = lists * step->group, pages = step->pages;
    const bool skims = step->rule == KVS_RULE_SKIM;
    step->chosen_stride = skims ? pages * KVS_PAGE_ROWS : pages;
    KVS_TAKE(arena, step->chosen, lists * step->chosen_stride);
    KVS_TAKE(arena, step->chosen_rows, lists);
    KVS_TAKE(arena, step->masses, heads * (1 + step->pieces * KVS_FLASH_WARPS));
    KVS_TAKE(arena, step->scores, heads * pages);
    if (skims) {
        KVS_TAKE(arena, step->row_weights, heads * pages * KVS_PAGE_ROWS);
        KVS_TAKE(arena, step->bins, lists * pages * KVS_PAGE_ROWS);
        KVS_TAKE(arena, step->histograms, lists * step->pieces * KVS_WEIGHT_BINS);
    } else {
        KVS_TAKE(arena, step->page_weights, lists * pages);
    }
}

size_t kvs_plan_scratch(const kvs_device *device, void *scratch, kvs_step *step) {
    enum { MOST_PIECES = 64 };
    if (!step->lists) return 0;
    const int panels = kvs_divide_up(step->group, KVS_PANEL_HEADS);
    /* Each grid is one wave: a block that had to wait for another's place would double the time. */
    step->thread_blocks =
        kvs_max(device->processors * kvs_resident_blocks(&step->view) / panels, 1);
    const int blocks_per_list = device->processors * KVS_RESIDENT_PIECES / (step->lists * panels);
    step->pieces = kvs_min(kvs_max(blocks_per_list - 1, 1), /* one takes the fixed rows */
                           kvs_min(MOST_PIECES, kvs_divide_up(step->pages, KVS_FLASH_WARPS)));
    const size_t tails = step->rule == KVS_RULE_SKIM ? (size_t)step->lists * step->pieces : 0;
    const size_t partials = (step->thread_blocks + step->lists + tails) * step->group;
    kvs_arena arena = {.memory = scratch, .capacity = SIZE_MAX};
    KVS_TAKE(&arena, step->ranges, step->lists);
    KVS_TAKE(&arena, step->partial_masses, partials);
    KVS_TAKE(&arena, step->partial_values, partials * step->view.value_width);
    if (step->entry_bytes) take_selection(&arena, step);
    return arena.used;
}
