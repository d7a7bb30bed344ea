/* Reads a graph's mask once, for all its layers: splits the queries into runs, and gives each run
 * that is plainly causal a table of its sequence's pages. */
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

void plan_free(graph_plan *plan) {
    free(plan->slots);
    free(plan->runs);
    free(plan->numbers);
    free(plan->prefill);
}

/* The host samples from every decode token and every draft. So a run with a query whose logits it
 * does not take is a prompt, however the batch was cut. If it does not tell, drafts are exact. */
bool is_prompt(const uint8_t *unwanted, int first, int queries) {
    return unwanted ? memchr(unwanted + first, 1, queries) != NULL : queries > 1;
}

/* One node can hold several requests' decode tokens and another's prompt. A backend is not told
 * which is which, but a query continues the one before it exactly when it sees that one's cell. */
static void split_stream(graph_plan *plan, run whole) {
    run *last = NULL;
    for (int query = 0; query < whole.queries; query++, last->queries++) {
        const uint16_t *mask =
            (const uint16_t *)((const uint8_t *)whole.mask + query * whole.mask_stride);
        const int64_t last_cell = query ? whole.slots[query - 1] - whole.first_slot : 0;
        if (last && (last_cell < 0 || last_cell >= whole.cells || mask[last_cell] != MASK_HIDDEN))
            continue;
        last = &plan->runs[plan->run_count++];
        *last = whole;
        last->mask = mask;
        last->slots += query;
        last->first_query += query;
        last->queries = 0;
    }
}

static bool list_pages(cache_buffer *buffer, const run *own, int32_t *table) {
    const sequence *known = own->sequence;
    const int oldest =
        own->window && own->first_token >= own->window ? own->first_token + 1 - own->window : 0;
    for (int first = 0; first < known->tokens; first += PAGE_CELLS) {
        int32_t *entry = &table[first / PAGE_CELLS];
        *entry = 0;
        if (first + PAGE_CELLS <= oldest) continue; /* no query reads it */
        bool is_new;
        const int count = known->tokens - first < PAGE_CELLS ? known->tokens - first : PAGE_CELLS;
        *entry = cells_page(&buffer->tracker.table, known->slots + first, count, &is_new);
        if (*entry < 0) return false;
        for (int i = 0; is_new && i < buffer->layer_count; i++)
            kvs_index_invalidate(buffer->context, buffer->layers[i]->index,
                                 (int64_t)*entry * PAGE_CELLS, PAGE_CELLS);
    }
    return true;
}

void plan_graph(cache_buffer *buffer, const ggml_tensor *mask, int cells, int first_stream,
                int streams, const uint8_t *unwanted) {
    graph_plan *plan = &buffer->plan;
    const int queries = (int)plan->slot_count / streams;
    plan->first_stream = first_stream;
    plan->run_count = 0;
    plan->runs = reallocate(plan->runs, plan->slot_count, sizeof *plan->runs);
    for (int stream = 0; stream < streams; stream++)
        split_stream(plan, (run){.mask = (const uint16_t *)((const uint8_t *)mask->data +
                                                            stream % mask->ne[3] * mask->nb[3]),
                                 .mask_stride = mask->nb[1],
                                 .cells = cells,
                                 .first_slot = (first_stream + stream) * buffer->layers[0]->cells,
                                 .slots = plan->slots + (size_t)stream * queries,
                                 .first_query = stream * queries,
                                 .queries = queries});

    cell_table *table = &buffer->tracker.table;
    const bool grew = cells_reserve_pages(table, plan->run_count);
    for (int i = 0; grew && i < buffer->layer_count; i++) {
        kvs_index **index = &buffer->layers[i]->index;
        kvs_index_free(*index);
        if (kvs_index_create(buffer->context, table->page_count, PAGE_CELLS, index))
            refuse("out of memory");
    }

    /* A run's tokens are the cells that it sees, and at most three pages before a sliding window.
     */
    const size_t runs = plan->run_count;
    plan->table_width = (cells + queries) / PAGE_CELLS + 4;
    plan->numbers =
        reallocate(plan->numbers, runs * (2 + plan->table_width), sizeof *plan->numbers);
    plan->prefill = reallocate(plan->prefill, runs, 1);
    plan->query_counts = plan->numbers;
    plan->lengths = plan->numbers + runs;
    plan->tables = plan->numbers + 2 * runs;
    for (size_t i = 0; i < runs; i++) {
        run *own = &plan->runs[i];
        tracker_follow(&buffer->tracker, own);
        if (own->sequence && !list_pages(buffer, own, plan->tables + i * plan->table_width)) {
            sequence_drop_store(own->sequence);
            own->sequence = NULL;
        }
        plan->query_counts[i] = own->queries;
        plan->lengths[i] = own->first_token + own->queries;
        plan->prefill[i] = is_prompt(unwanted, own->first_query, own->queries);
    }
}
