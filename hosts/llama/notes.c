#include "notes.h"

#include <stdlib.h>
#include <string.h>

#include "plugin.h"

static int smaller(int a, int b) { return a < b ? a : b; }

static size_t query_floats(const layer_notes *notes) { return (size_t)notes->heads * notes->width; }

static size_t lse_at(const layer_notes *notes, int query) {
    return notes->capacity * query_floats(notes) + (size_t)query * notes->heads;
}

static size_t mass_at(const layer_notes *notes, int token) {
    return lse_at(notes, notes->capacity) + (size_t)token * notes->mass_heads;
}

void notes_truncate(layer_notes *notes, int tokens) {
    if (!notes || notes->end <= tokens) return;
    const int gone = notes->end - tokens;
    notes->streak -= smaller(notes->streak, gone);
    notes->held -= smaller(notes->held, gone);
    /* Their part of the sums cannot be taken out, and would pile up on a prefix that is reused. */
    if (gone > SETTLING_TOKENS) {
        memset(notes->numbers + mass_at(notes, 0), 0, sizeof(float) * tokens * notes->mass_heads);
        notes->streak = 0;
    }
    notes->end = tokens;
}

layer_notes *notes_copy(const layer_notes *notes) {
    return notes ? memcpy(reallocate(NULL, notes->bytes, 1), notes, notes->bytes) : NULL;
}

/* Notes that end where the call starts, with room up to where it ends. */
static layer_notes *make_room(layer_notes *old, const layer_notes *wanted, const noted_call *call) {
    layer_notes shape = *wanted;
    const int first = call->tokens - call->queries;
    notes_truncate(old, first);
    if (old && old->capacity == shape.capacity && old->heads == shape.heads &&
        old->width == shape.width && old->mass_heads == shape.mass_heads)
        shape = *old;
    if (shape.end != first) shape.streak = shape.held = 0;
    shape.bytes = sizeof shape + mass_at(&shape, call->tokens) * sizeof(float);
    layer_notes *notes = reallocate(old, shape.bytes, 1);
    *notes = shape;
    memset(notes->numbers + mass_at(notes, notes->end), 0,
           sizeof(float) * (call->tokens - notes->end) * notes->mass_heads);
    return notes;
}

static void add_queries(layer_notes *notes, const noted_call *call) {
    const kvs_batch *batch = call->batch;
    const int added = smaller(call->queries, notes->capacity);
    const int kept = smaller(notes->held, notes->capacity - added), dropped = notes->held - kept;
    float *numbers = notes->numbers, *to = numbers + kept * query_floats(notes);
    memmove(numbers, numbers + dropped * query_floats(notes),
            kept * query_floats(notes) * sizeof *numbers);
    memmove(numbers + lse_at(notes, 0), numbers + lse_at(notes, dropped),
            sizeof *numbers * kept * notes->heads);
    for (int query = call->queries - added; query < call->queries; query++) {
        const uint8_t *from = (const uint8_t *)batch->queries + query * batch->query_stride;
        for (int head = 0; head < notes->heads; head++, to += notes->width)
            memcpy(to, from + head * batch->query_head_stride, notes->width * sizeof *to);
    }
    memcpy(numbers + lse_at(notes, kept),
           call->lse + (size_t)(call->queries - added) * notes->heads,
           sizeof *numbers * added * notes->heads);
    notes->held = kept + added;
}

static kvs_status add_mass(kvs_context *context, layer_notes *notes, const noted_call *call) {
    const size_t cells = call->batch->lengths[0], floats = cells * notes->mass_heads;
    float *by_cell = memset(reallocate(NULL, floats, sizeof(float)), 0, floats * sizeof(float));
    const kvs_status status = kvs_attention_mass(context, call->view, call->batch, call->lse,
                                                 (int32_t)cells, by_cell, NULL);
    for (int token = 0; !status && token < call->tokens; token++) {
        const size_t cell = call->slots[token] % call->view->block_tokens;
        for (int head = 0; cell < cells && head < notes->mass_heads; head++)
            notes->numbers[mass_at(notes, token) + head] += by_cell[head * cells + cell];
    }
    free(by_cell);
    return status;
}

kvs_status notes_add(kvs_context *context, layer_notes **notes, const noted_call *call,
                     int window_queries, bool sums_attention) {
    /* Twice the window, so that a short rollback leaves a whole one. */
    const layer_notes shape = {.capacity = 2 * window_queries,
                               .heads = call->batch->query_heads,
                               .width = call->view->key_width,
                               .mass_heads = sums_attention ? call->view->heads : 0,
                               .scale = call->batch->scale,
                               .softcap = call->batch->softcap};
    layer_notes *own = *notes = make_room(*notes, &shape, call);
    add_queries(own, call);
    own->streak += call->queries;
    own->end = call->tokens;
    return sums_attention ? add_mass(context, own, call) : KVS_OK;
}

bool notes_suffice(const layer_notes *notes, const kvs_policy_info *policy, int tokens) {
    if (!policy->window_queries && !policy->sums_attention) return true;
    if (!notes || notes->end != tokens) return false;
    return policy->sums_attention ? notes->mass_heads && notes->streak >= SETTLING_TOKENS
                                  : notes->held >= smaller(SETTLING_TOKENS, policy->window_queries);
}

kvs_status notes_evict(kvs_context *context, const layer_notes *notes,
                       const kvs_policy_info *policy, kvs_store *store, int layer) {
    kvs_ranking ranking = {.size = sizeof ranking};
    kvs_batch window;
    float *scores = NULL;
    if (policy->window_queries) {
        window = (kvs_batch){.size = sizeof window,
                             .queries = notes->numbers,
                             .query_stride = query_floats(notes) * sizeof(float),
                             .query_head_stride = notes->width * sizeof(float),
                             .query_counts = &notes->held,
                             .sequences = 1,
                             .query_heads = notes->heads,
                             .scale = notes->scale,
                             .softcap = notes->softcap};
        ranking.window = &window;
        ranking.lse = notes->numbers + lse_at(notes, 0);
    }
    if (policy->sums_attention) {
        ranking.head_scores = notes->end;
        ranking.scores = scores =
            reallocate(NULL, ranking.head_scores * notes->mass_heads, sizeof *scores);
        for (int token = 0; token < notes->end; token++) {
            for (int head = 0; head < notes->mass_heads; head++)
                scores[head * ranking.head_scores + token] =
                    notes->numbers[mass_at(notes, token) + head];
        }
    }
    const kvs_status status = kvs_store_evict(context, store, layer, &ranking);
    free(scores);
    return status;
}
