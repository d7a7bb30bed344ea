#include "memory/plan.h"

#include <string.h>

#include "util/util.h"

/* The host samples from every decode token and every draft. So a run with a query whose logits it
 * does not take is a prompt, however the batch was cut. If it does not tell, drafts are exact. */
bool is_prompt(const uint8_t *no_logits, int first, int queries) {
    return no_logits ? memchr(no_logits + first, 1, queries) != NULL : queries > 1;
}

/* A run of one query, which has no sequence yet. */
static run run_at(const cache_buffer *buffer, const masked_queries *node, int query) {
    const ggml_tensor *mask = node->mask;
    const int stream = query / node->queries;
    const size_t offset =
        stream % mask->ne[STREAMS] * mask->nb[STREAMS] + query % node->queries * mask->nb[TOKENS];
    return (run){.mask = (const uint16_t *)((const uint8_t *)mask->data + offset),
                 .mask_stride = mask->nb[TOKENS],
                 .cells = node->cells,
                 .first_slot = (node->first_stream + stream) * buffer->layers[0]->cells,
                 .slots = buffer->plan.slots + query,
                 .first_query = query,
                 .queries = 1};
}

/* Whether the run's first query sees this slot, or the slot is not in its stream. */
static bool may_see(const run *own, int64_t slot) {
    const int64_t at = slot - own->first_slot;
    return at < 0 || at >= own->cells || own->mask[at] != MASK_HIDDEN;
}

/* One node can hold several requests' decode tokens and another's prompt. A backend is not told
 * which is which, but a query continues the one before it exactly when it sees that one's cell. */
static void split_runs(cache_buffer *buffer, const masked_queries *node) {
    graph_plan *plan = &buffer->plan;
    plan->run_count = 0;
    plan->runs = reallocate(plan->runs, plan->slot_count, sizeof *plan->runs);
    for (int query = 0; query < (int)plan->slot_count; query++) {
        const run next = run_at(buffer, node, query);
        if (query % node->queries && may_see(&next, next.slots[-1])) {
            plan->runs[plan->run_count - 1].queries++;
        } else {
            plan->runs[plan->run_count++] = next;
        }
    }
    cell_table *table = &buffer->tracker.table;
    const bool grew = cells_reserve_pages(table, plan->run_count);
    for (int i = 0; grew && i < buffer->layer_count; i++) {
        kvs_index **index = &buffer->layers[i]->index;
        kvs_index_free(*index);
        if (kvs_index_create(buffer->context, table->page_count, PAGE_CELLS, index))
            refuse("out of memory");
    }
    /* A run's tokens are the cells that it sees, and up to three pages before a sliding window. */
    plan->table_width = (node->cells + node->queries) / PAGE_CELLS + 4;
}

/* Whether the query's mask shows just what the run's query at this token sees. */
static bool sees_as(const cell_table *table, const run *own, int token, const run *query) {
    const int first = own->window && token >= own->window ? token + 1 - own->window : 0;
    for (int i = first; i <= token; i++) {
        const int at = table->slot_map[own->pages[i / PAGE_CELLS] * PAGE_CELLS + i % PAGE_CELLS] -
                       own->first_slot;
        if (at >= query->cells || query->mask[at]) return false;
    }
    return count_visible(query->mask, query->cells) == token + 1 - first;
}

/* The query as a part of the planned run that it is one of. That is the last whose cell it sees. */
static run find_query(const cache_buffer *buffer, run query) {
    const graph_plan *plan = &buffer->plan;
    for (const run *own = plan->runs + plan->run_count; own-- > plan->runs;) {
        int at = own->first_slot == query.first_slot ? own->queries - 1 : -1;
        while (at >= 0 && !may_see(&query, own->slots[at])) at--;
        if (at < 0) continue;
        query.prefill = own->prefill;
        if (!own->sequence || !sees_as(&buffer->tracker.table, own, own->first_token + at, &query))
            break;
        run part = *own;
        part.slots += at;
        part.first_token += at;
        part.first_query = query.first_query;
        part.queries = 1;
        return part;
    }
    return query;
}

/* A later layer may have some of the graph's queries, under a mask of its own. Gemma 4's layers
 * that share earlier ones' rows have only the queries whose logits are wanted. */
static void select_runs(cache_buffer *buffer, const masked_queries *node) {
    graph_plan *plan = &buffer->plan;
    const int queries = node->queries * node->streams;
    run *runs = reallocate(NULL, queries, sizeof *runs), *last = NULL;
    for (int query = 0; query < queries; query++) {
        const run next = find_query(buffer, run_at(buffer, node, query));
        if (query % node->queries && next.sequence == last->sequence &&
            (!next.sequence || next.first_token == last->first_token + last->queries)) {
            last->queries++;
        } else {
            *(last = last ? last + 1 : runs) = next;
        }
    }
    free(plan->runs);
    plan->runs = runs;
    plan->run_count = (int)(last - runs) + 1;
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

/* Makes a kvs_batch's arrays. Runs that were selected already have their sequences and pages. */
static void make_batch(cache_buffer *buffer, const masked_queries *node, bool selected) {
    graph_plan *plan = &buffer->plan;
    const size_t runs = plan->run_count, width = plan->table_width;
    int32_t *earlier = plan->query_counts;
    plan->query_counts = reallocate(NULL, runs * (2 + width), sizeof *earlier);
    plan->lengths = plan->query_counts + runs;
    plan->prefill = reallocate(plan->prefill, runs, 1);
    for (size_t i = 0; i < runs; i++) {
        run *own = &plan->runs[i];
        int32_t *pages = plan->lengths + runs + i * width;
        if (!selected) {
            own->prefill = is_prompt(node->no_logits, own->first_query, own->queries);
            tracker_follow(&buffer->tracker, own);
        }
        if (own->pages) {
            memcpy(pages, own->pages, width * sizeof *pages);
        } else if (own->sequence && !list_pages(buffer, own, pages)) {
            sequence_drop_store(own->sequence);
            own->sequence = NULL;
        }
        own->pages = pages;
        plan->query_counts[i] = own->queries;
        plan->lengths[i] = own->first_token + own->queries;
        plan->prefill[i] = own->prefill;
    }
    free(earlier);
}

graph_plan *plan_for(const cache_tensor *keys, const masked_queries *node) {
    cache_buffer *buffer = keys->buffer;
    graph_plan *plan = &buffer->plan;
    const size_t queries = (size_t)node->queries * node->streams;
    if (!node->mask || plan->host_graph != node->graph ||
        keys->graph != buffer->tracker.table.graph ||
        (plan->mask ? queries > plan->slot_count : queries != plan->slot_count))
        return NULL;
    if (plan->mask == node->given_mask)
        return plan->first_stream == node->first_stream ? plan : NULL;
    (plan->mask ? select_runs : split_runs)(buffer, node);
    make_batch(buffer, node, plan->mask != NULL);
    plan->mask = node->given_mask;
    plan->first_stream = node->first_stream;
    return plan;
}
