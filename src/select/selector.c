#include "select/selector.h"

#include <string.h>

void kvs_scale_query(const kvs_choice *choice, int lane, float *scaled, size_t floats) {
    const kvs_call *call = choice->call;
    const float *query =
        kvs_query(call, choice->step->queries.first, choice->head * call->group + lane);
    const float scale = call->batch.scale;
    const int dim = call->view.key_width;
    for (int i = 0; i < dim; i++) scaled[i] = scale * query[i];
    memset(scaled + dim, 0, (floats - dim) * sizeof *scaled);
}

int kvs_list_entries(const kvs_choice *choice, const kvs_list *list, int first,
                     const uint8_t *entries[KVS_PAGE + KVS_ENTRIES_AHEAD]) {
    const kvs_index *index = choice->step->index;
    const int count = kvs_min(list->count - first, KVS_PAGE);
    for (int i = 0, next = first, head = choice->head;
         i < kvs_round_up(count, KVS_STRIP) + KVS_ENTRIES_AHEAD; i++) {
        const int slot = list->pages->items[kvs_page_of(list, next)].slot;
        entries[i] = kvs_index_entry(index, head, kvs_index_page(index, slot));
        if (++next < list->count) continue;
        next = 0;
        head += head + 1 < list->queries.heads;
    }
    return count;
}
