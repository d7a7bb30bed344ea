/* What follows from a call's policy and shapes alone. */
#include "attend/call.h"
#include "cuda/step.h"

static kvs_status check_rows(kvs_context *context, const kvs_view *view) {
    enum { LOAD_COLUMNS = KVS_CUDA_ALIGNMENT / sizeof(uint16_t) };
    KVS_REFUSE_IF(view->slot_map, "a slot_map does not serve a GPU");
    const bool latent = kvs_value_is_in_key(view);
    KVS_REFUSE_IF((view->key_type != KVS_F16 && view->key_type != KVS_BF16) ||
                      view->value_type != view->key_type,
                  "on a GPU, keys and values are both f16 or both bf16; not f32, fp8 or quantised");
    KVS_REFUSE_IF(view->key_width > (latent ? KVS_LATENT_WIDTH : KVS_CUDA_MAX_WIDTH) ||
                      view->value_width > (latent ? KVS_CUDA_MAX_LATENT : KVS_CUDA_MAX_WIDTH) ||
                      (view->key_width | view->value_width) % LOAD_COLUMNS,
                  "the rows are %d and %d wide; on a GPU a width is a multiple of %d, up to %d, or "
                  "for MLA up to %d and %d",
                  view->key_width, view->value_width, LOAD_COLUMNS, KVS_CUDA_MAX_WIDTH,
                  KVS_LATENT_WIDTH, KVS_CUDA_MAX_LATENT);
    KVS_REFUSE_IF(((uintptr_t)view->keys | view->key_block_stride | view->key_token_stride |
                   view->key_head_stride | (uintptr_t)view->values | view->value_block_stride |
                   view->value_token_stride | view->value_head_stride) %
                      KVS_CUDA_ALIGNMENT,
                  "on a GPU, the rows and their strides are aligned to %d bytes",
                  KVS_CUDA_ALIGNMENT);
    return KVS_OK;
}

kvs_status kvs_gpu_plan_view(kvs_context *context, const kvs_view *view, kvs_gpu_step *step) {
    kvs_status status = kvs_copy_sized(context, "view", view, &step->view, sizeof *view);
    if (!status) status = kvs_check_view(context, &step->view);
    KVS_REFUSE_IF(!status && step->view.pack, "a kvs_pack does not serve a GPU");
    if (status) return status;
    const kvs_gpu_method method = step->policy.method;
    step->latent = kvs_value_is_in_key(&step->view);
    KVS_REFUSE_IF(step->latent && method != KVS_GPU_DENSE && method != KVS_GPU_VESTIGE,
                  "on a GPU, moira, quest and skim take no MLA rows; vestige does");
    return check_rows(context, &step->view);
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
    KVS_REQUIRE(batch->scratch_tokens >= 0, "batch->scratch_tokens is negative");
    if (batch->block_table)
        KVS_REQUIRE_RANGE(batch->table_width, 1, KVS_MAX_LENGTH / view->block_tokens);
    return kvs_check_logits(context, view,
                            &(kvs_batch){.query_heads = batch->query_heads,
                                         .scale = batch->scale,
                                         .softcap = batch->softcap,
                                         .sliding_window = batch->sliding_window});
}

static kvs_status check_kept(kvs_context *context, const kvs_cuda_batch *batch,
                             const kvs_gpu_step *step) {
    KVS_REQUIRE(batch->kept || !step->policy.evicts,
                "the policy evicts, so batch->kept must list the rows that a kvs_store chose");
    if (!batch->kept) return KVS_OK;
    KVS_REQUIRE(step->policy.method == KVS_GPU_DENSE,
                "batch->kept is for a policy that evicts, or dense");
    KVS_REQUIRE(batch->kept_lengths && batch->evicted_at,
                "batch->kept needs kept_lengths and evicted_at");
    KVS_REQUIRE_RANGE(batch->kept_width, 1, KVS_MAX_LENGTH);
    KVS_REFUSE_IF(batch->sliding_window, "on a GPU, eviction takes no sliding window");
    return KVS_OK;
}

kvs_status kvs_gpu_plan_batch(kvs_context *context, const kvs_cuda_batch *batch,
                              kvs_gpu_step *step) {
    const kvs_view *view = &step->view;
    kvs_status status = kvs_copy_sized(context, "batch", batch, &step->batch, sizeof *batch);
    batch = &step->batch;
    if (!status) status = check_queries(context, view, batch);
    if (!status) status = check_kept(context, batch, step);
    if (status) return status;
    step->group = batch->query_heads / view->heads;
    step->panels =
        kvs_divide_up(step->group, KVS_PANEL_HEADS * (step->latent ? KVS_LATENT_PANELS : 1));
    step->lists = batch->sequences * view->heads;
    step->capacity = view->block_tokens * (batch->block_table ? batch->table_width : 1);
    step->pages = (step->capacity - 1) / KVS_PAGE_ROWS;
    KVS_REFUSE_IF(step->policy.method != KVS_GPU_DENSE && step->capacity > view->block_tokens &&
                      view->block_tokens % KVS_PAGE_ROWS,
                  "blocks have %d tokens; on a GPU, a policy that selects needs a multiple of %d",
                  view->block_tokens, KVS_PAGE_ROWS);
    KVS_REFUSE_IF(
        step->policy.method == KVS_GPU_VESTIGE &&
            (batch->sequences > 1 || batch->softcap || batch->sliding_window),
        "on a GPU, vestige takes one sequence in a call, and no soft-cap or sliding window");
    KVS_REQUIRE((int64_t)step->lists * (step->pages + 1) <= KVS_MAX_LENGTH,
                "%d sequences of up to %d tokens are too many for one call", batch->sequences,
                step->capacity);
    return KVS_OK;
}

/* Each grid is one wave: a thread block that waited for a place would double the time. */
static void plan_grids(kvs_gpu_step *step) {
    const int dim = kvs_max(step->view.key_width, step->view.value_width);
    const int processors = step->device.processors, sequences = step->batch.sequences;
    step->head_dim = dim <= 64 ? 64 : dim <= 128 ? 128 : 256;
    const int resident = step->latent ? 1 : KVS_RESIDENT_BLOCKS(step->head_dim);
    step->thread_blocks = kvs_max(processors * resident / step->panels, 1);
    step->wave_pieces =
        kvs_max(processors * KVS_RESIDENT_PIECES / (step->view.heads * step->panels), 1);
    /* Even the shortest sequence gets one. */
    step->most_pieces = kvs_min(step->wave_pieces + sequences, sequences * KVS_MOST_PIECES);
}

/* Few sequences are as long as they may be, so all share one stretch of pages. */
static int scratch_pages(const kvs_gpu_step *step, const kvs_gpu_sizes *sizes) {
    enum { DEFAULT_BYTES = 512 << 20 };
    const int64_t tokens = step->batch.scratch_tokens, longest = step->pages + 1;
    const size_t page_bytes =
        sizeof(kvs_item) + sizeof(int) + step->group * sizeof(float) + sizes->page_bytes;
    const int64_t wanted = tokens ? tokens / KVS_PAGE_ROWS
                                  : (int64_t)(DEFAULT_BYTES / (page_bytes * step->view.heads));
    const int64_t all = longest * step->batch.sequences;
    return (int)(wanted > all ? all : wanted < longest ? longest : wanted);
}

static void take_selectors_scratch(kvs_arena *arena, const kvs_gpu_sizes *sizes,
                                   kvs_gpu_step *step) {
    step->scratch_pages = scratch_pages(step, sizes);
    step->has_tails = sizes->has_tails;
    const size_t pages = (size_t)step->scratch_pages * step->view.heads;
    const size_t pieces = (size_t)step->most_pieces * step->view.heads;
    KVS_TAKE(arena, step->spans, step->batch.sequences);
    KVS_TAKE(arena, step->owners, step->most_pieces);
    KVS_TAKE(arena, step->listed, step->lists);
    KVS_TAKE(arena, step->items, pages);
    KVS_TAKE(arena, step->item_ends, pages);
    KVS_TAKE(arena, step->scores, pages * step->group);
    KVS_TAKE(arena, step->masses, (pieces + step->lists) * step->group);
    KVS_TAKE(arena, step->page_scratch, pages * sizes->page_bytes);
    KVS_TAKE(arena, step->piece_scratch, pieces * sizes->piece_bytes);
}

void kvs_gpu_plan_buffers(kvs_gpu_step *step) {
    const kvs_view *view = &step->view;
    const kvs_gpu_selector *selector = kvs_gpu_selector_of(step->policy.method);
    step->padded_dim = kvs_round_up(view->key_width, KVS_CHUNK_COLUMNS);
    step->pages_per_view_block = kvs_divide_up(view->block_tokens, KVS_PAGE_ROWS);
    const kvs_gpu_sizes sizes = selector ? selector->sizes(step) : (kvs_gpu_sizes){0};
    step->entry_bytes = sizes.entry_bytes;
    step->index_bytes = sizes.header_bytes + (size_t)view->blocks * step->pages_per_view_block *
                                                 view->heads * step->entry_bytes;
    const size_t lists = step->lists;
    if (!lists) return;

    plan_grids(step);
    kvs_arena arena = {.memory = step->buffers.scratch, .capacity = step->buffers.scratch_bytes};
    if (selector) take_selectors_scratch(&arena, &sizes, step);
    const size_t tails = sizes.has_tails ? (size_t)step->most_pieces * view->heads : 0;
    const size_t partials = (step->thread_blocks + lists + tails) * step->group;
    KVS_TAKE(&arena, step->ranges, lists);
    KVS_TAKE(&arena, step->partial_masses, partials);
    KVS_TAKE(&arena, step->partial_values, partials * step->view.value_width);
    step->scratch_bytes = arena.used;
}
