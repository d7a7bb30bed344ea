#include "select/pages.h"

#include <string.h>

static size_t lanes_of(const kvs_step *step) { return kvs_round_up(step->call->group, KVS_QUAD); }
static size_t term_floats(const kvs_step *step) {
    return kvs_padded(2 * step->call->view.key_width);
}
static size_t padded_pages(const kvs_step *step) { return kvs_padded(step->candidates.count); }

void kvs_pages_take(kvs_arena *arena, kvs_step *step) {
    kvs_page_choice *choice = step->state;
    const size_t heads = step->call->view.heads, lanes = heads * lanes_of(step);
    KVS_TAKE(arena, choice->terms, lanes * term_floats(step));
    KVS_TAKE(arena, choice->by_split,
             lanes * step->candidates.splits * kvs_split_capacity(&step->candidates));
    KVS_TAKE(arena, choice->scores, heads * padded_pages(step) * KVS_QUAD);
    KVS_TAKE(arena, choice->weights, heads * padded_pages(step));
    KVS_TAKE(arena, choice->keys, heads * padded_pages(step));
}

static float *terms_of(const kvs_step *step, int head, int lane) {
    const kvs_page_choice *choice = step->state;
    return choice->terms + (head * lanes_of(step) + lane) * term_floats(step);
}

static float *split_scores(const kvs_step *step, int split, int head, int lane) {
    const kvs_page_choice *choice = step->state;
    const size_t heads = (size_t)split * step->call->view.heads + head;
    return choice->by_split +
           (heads * lanes_of(step) + lane) * kvs_split_capacity(&step->candidates);
}

void kvs_pages_open(kvs_step *step, int head, kvs_terms *terms) {
    const kvs_call *call = step->call;
    const int dim = call->view.key_width;
    for (int lane = 0; lane < call->group; lane++) {
        const float *query = kvs_query(call, step->queries.first, head * call->group + lane);
        float *own = memset(terms_of(step, head, lane), 0, term_floats(step) * sizeof *own);
        for (int i = 0; i < dim; i++) own[i] = call->batch.scale * query[i];
        terms(own, own + dim, dim);
    }
}

void kvs_pages_score(kvs_step *step, kvs_list *list) {
    const kvs_call *call = step->call;
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    kvs_rows summaries = {.at = entries,
                          .ahead = entries + KVS_ENTRIES_AHEAD,
                          .dim = 2 * call->view.key_width,
                          .type = KVS_F16};
    for (int head = 0; head < call->view.heads; head++) {
        for (int first = 0; first < list->count; first += KVS_PAGE) {
            summaries.count = kvs_list_entries(step, list, head, first, entries);
            for (int lane = 0; lane < call->group; lane += KVS_QUAD)
                call->kernels->of_type[KVS_F16].qk(
                    &summaries, terms_of(step, head, lane), kvs_min(KVS_QUAD, call->group - lane),
                    split_scores(step, list->split, head, lane) + (size_t)first * KVS_QUAD);
        }
    }
    list->summary_bytes += step->index->entry_bytes * list->count * call->view.heads;
}

float *kvs_page_scores(const kvs_step *step, int head, int first) {
    const kvs_page_choice *choice = step->state;
    float *scores = choice->scores + head * padded_pages(step) * KVS_QUAD;
    for (const kvs_list *list = step->lists; list < step->lists + step->candidates.splits; list++) {
        const float *own = split_scores(step, list->split, head, first);
        for (int i = 0; i < list->count; i++, own += KVS_QUAD)
            memcpy(scores + (size_t)kvs_page_of(list, i) * KVS_QUAD, own, KVS_QUAD * sizeof *own);
    }
    return scores;
}

float *kvs_page_weights(const kvs_step *step, int head) {
    const kvs_page_choice *choice = step->state;
    return memset(choice->weights + head * padded_pages(step), 0,
                  padded_pages(step) * sizeof(float));
}

uint32_t *kvs_page_keys(const kvs_step *step, int head) {
    const kvs_page_choice *choice = step->state;
    const size_t first = head * padded_pages(step);
    for (size_t i = first; i < first + step->candidates.count; i++)
        choice->keys[i] = kvs_sort_key(choice->weights[i]);
    return choice->keys + first;
}

void kvs_pages_choose(const kvs_step *step, int head, const uint32_t *keys) {
    for (const kvs_list *list = step->lists; list < step->lists + step->candidates.splits; list++) {
        uint64_t *masks = kvs_masks(list->pages, list->split, head);
        for (int i = 0; i < list->count; i++) {
            const int page = kvs_page_of(list, i);
            masks[i] = keys[page] == KVS_KEPT ? list->pages->items[page].rows : 0;
        }
    }
}
