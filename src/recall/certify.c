#include "recall/certify.h"

#include <math.h>

#include "attend/merge.h"
#include "recall/recall.h"

static float length_of(const float *numbers, size_t count) {
    float squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < count; i++) squares += numbers[i] * numbers[i];
    return sqrtf(squares);
}

float kvs_longest_fixed_key(const kvs_skim_head *head, kvs_sweep *sweep) {
    const kvs_call *call = sweep->call;
    const size_t width = kvs_padded(call->view.key_width);
    kvs_block block = head->fixed->block;
    block.first_head = head->number;
    block.heads = 1;
    kvs_tile_source source = {.end = head->fixed->count, .spans = head->fixed->spans};
    float longest = 0;
    for (kvs_tile *tile = sweep->tiles; kvs_next_tile(call, &block, &source, tile);) {
        const kvs_rows keys = kvs_tile_rows(&call->view, tile, tile, 0, KVS_KEYS);
        call->kernels->widen(&keys, sweep->keys);
        for (int row = 0; row < tile->rows; row++) {
            const float length = length_of(sweep->keys + row * width, width);
            if (length > longest) longest = length;
        }
    }
    return longest;
}

float kvs_certify_rounding(const kvs_skim *skim) {
    const kvs_call *call = skim->call;
    const kvs_code_shape *shape = &skim->index->codes;
    float key = skim->head->longest_fixed_key, query = 0, reference = 0;
    for (int page = 0; page < skim->pages; page++) {
        const float length = kvs_errors_of(shape, skim->entries[page])->length;
        if (length > key) key = length;
    }
    for (int lane = 0; lane < call->group; lane++) {
        query = fmaxf(query, length_of(skim->queries + (size_t)lane * shape->width, shape->width));
        reference = fmaxf(reference, fabsf(skim->references[lane]));
    }
    /* For one logit in the scan and one in attention, whose queries are 16-bit on quantised keys.
     */
    float products = (float)(shape->width + 64) * 0x1p-22F;
    if (kvs_is_quantised(call->view.key_type)) products += sqrtf((float)shape->width) * 0x1p-15F;
    /* The sum of the weights is rounded a few times for each tile of 16 rows or more. */
    const float sums = (float)skim->head->pages->block.length * 0x1p-25F + 0x1p-10F;
    return products * query * key + (reference + call->batch.softcap) * 0x1p-18F + sums;
}

double kvs_certified_bound(const kvs_call *call, const kvs_skim_head *head) {
    double most = 0;
    for (int lane = 0; lane < call->group; lane++) {
        const size_t at = lane * kvs_partial_floats(call);
        const double read =
            kvs_partial_lse(call, head->chosen.result + at, head->number * call->group + lane);
        const double odds = head->tails[at + KVS_PARTIAL_SUM] *
                            exp(head->tails[at + KVS_PARTIAL_MAX] - read + head->rounding);
        if (!isfinite(odds)) return 1;
        most = fmax(most, odds / (1 + odds));
    }
    return most;
}

const kvs_recall kvs_recall_certify = {KVS_SUMMARY_CERTIFIED_CODES, NULL};
