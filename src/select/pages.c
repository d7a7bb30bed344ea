#include "select/pages.h"

#include <string.h>

static size_t term_floats(const kvs_choice *choice) {
    return kvs_padded(2 * choice->call->view.key_width);
}

static size_t scores_before(const kvs_choice *choice, int split, int lane) {
    const size_t lanes = kvs_round_up(choice->call->group, KVS_QUAD);
    return (split * lanes + lane) * kvs_split_capacity(&choice->step->candidates);
}

void kvs_pages_take(const kvs_choice *choice, kvs_arena *lasting, kvs_arena *scratch) {
    kvs_page_choice *own = choice->state;
    const size_t pages = kvs_padded(choice->step->candidates.count);
    KVS_TAKE(lasting, own->terms, choice->call->group * term_floats(choice));
    KVS_TAKE(scratch, own->by_split, scores_before(choice, choice->step->candidates.splits, 0));
    KVS_TAKE(scratch, own->scores, pages * KVS_QUAD);
    KVS_TAKE(scratch, own->weights, pages);
    KVS_TAKE(scratch, own->keys, pages);
}

void kvs_pages_open(const kvs_choice *choice, kvs_terms *terms) {
    const kvs_page_choice *own = choice->state;
    const int dim = choice->call->view.key_width;
    for (int lane = 0; lane < choice->call->group; lane++) {
        float *first = own->terms + lane * term_floats(choice);
        kvs_scale_query(choice, lane, first, term_floats(choice));
        terms(first, first + dim, dim);
    }
}

void kvs_pages_score(const kvs_choice *choice, kvs_list *list) {
    const kvs_call *call = choice->call;
    const kvs_page_choice *own = choice->state;
    const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD];
    kvs_rows summaries = {.at = entries,
                          .ahead = entries + KVS_ENTRIES_AHEAD,
                          .dim = 2 * call->view.key_width,
                          .type = KVS_F16};
    for (int first = 0; first < list->count; first += KVS_PAGE) {
        summaries.count = kvs_list_entries(choice, list, first, entries);
        for (int lane = 0; lane < call->group; lane += KVS_QUAD)
            call->kernels->of_type[KVS_F16].qk(&summaries, own->terms + lane * term_floats(choice),
                                               kvs_min(KVS_QUAD, call->group - lane),
                                               own->by_split +
                                                   scores_before(choice, list->split, lane) +
                                                   (size_t)first * KVS_QUAD);
    }
    list->summary_bytes += choice->step->index->entry_bytes * list->count;
}

float *kvs_page_scores(const kvs_choice *choice, int first) {
    const kvs_page_choice *own = choice->state;
    for (int split = 0; split < choice->step->candidates.splits; split++) {
        const kvs_list list = choice->step->lists[split];
        const float *scores = own->by_split + scores_before(choice, split, first);
        for (int i = 0; i < list.count; i++, scores += KVS_QUAD)
            memcpy(own->scores + (size_t)kvs_page_of(&list, i) * KVS_QUAD, scores,
                   KVS_QUAD * sizeof *scores);
    }
    return own->scores;
}

float *kvs_page_weights(const kvs_choice *choice) {
    const kvs_page_choice *own = choice->state;
    return memset(own->weights, 0, choice->step->candidates.count * sizeof *own->weights);
}

uint32_t *kvs_page_keys(const kvs_choice *choice) {
    const kvs_page_choice *own = choice->state;
    const int pages = choice->step->candidates.count;
    for (int page = 0; page < pages; page++) own->keys[page] = kvs_sort_key(own->weights[page]);
    return own->keys;
}

void kvs_pages_emit(const kvs_choice *choice, kvs_list *list) {
    const kvs_page_choice *own = choice->state;
    uint64_t *masks = kvs_masks(list->pages, list->split, choice->head);
    for (int i = 0; i < list->count; i++) {
        const int page = kvs_page_of(list, i);
        masks[i] = list->pages->items[page].rows & -(uint64_t)(own->keys[page] == KVS_KEPT);
    }
}
