/* Lays the lists end to end and gives each thread an equal share of their rows. */
#include "attend/ragged.h"

#include "attend/merge.h"

/* Less work than this, in rows times query heads, is not worth waking a thread for. */
enum { LEAST_SHARE = 512 };

void kvs_ragged_take(kvs_arena *arena, const kvs_call *call, kvs_ragged *ragged) {
    const int threads = call->context->threads;
    ragged->call = call;
    ragged->sweeps = kvs_sweeps_take(arena, call, 1, kvs_padded_lanes(call, 1) * call->view.heads);
    KVS_TAKE(arena, ragged->shares, threads + 1);
    for (int i = 0; i < threads; i++) {
        float *spill;
        KVS_TAKE(arena, spill, call->batch.query_heads * kvs_partial_floats(call));
        if (ragged->shares) ragged->shares[i].spill = spill;
    }
}

static uint64_t head_rows(const kvs_list *list, int span) {
    int heads = list->block.heads;
    if (list->chosen) {
        heads = 0;
        for (int head = 0; head < list->block.heads; head++)
            heads += list->chosen[head * list->chosen_stride + span];
    }
    return (uint64_t)heads * kvs_span_rows(&list->spans[span]);
}

static int cut_shares(const kvs_ragged *ragged) {
    uint64_t total = 0;
    for (int list = 0; list < ragged->list_count; list++) {
        for (int span = 0; span < ragged->lists[list].count; span++)
            total += head_rows(&ragged->lists[list], span);
    }
    if (!total) return 0;
    const uint64_t threads = ragged->call->context->threads;
    const uint64_t worthwhile = total * ragged->call->group / LEAST_SHARE + 1;
    const uint64_t wanted = worthwhile < threads ? worthwhile : threads;

    uint64_t shares = 0, before = 0;
    for (int list = 0; list < ragged->list_count && shares < wanted; list++) {
        for (int span = 0; span < ragged->lists[list].count && shares < wanted; span++) {
            const uint64_t rows = head_rows(&ragged->lists[list], span);
            if ((before + rows / 2) * wanted >= total * shares) {
                ragged->shares[shares].list = list;
                ragged->shares[shares++].span = span;
            }
            before += rows;
        }
    }
    ragged->shares[shares].list = ragged->list_count;
    ragged->shares[shares].span = 0;
    return (int)shares;
}

static void attend_share(void *job, int task, int worker) {
    const kvs_ragged *ragged = job;
    const kvs_call *call = ragged->call;
    kvs_share *share = &ragged->shares[task];
    const kvs_share *end = share + 1;
    kvs_sweep *sweep = &ragged->sweeps[worker];
    share->rows_read = 0;
    for (int i = share->list; i <= end->list && i < ragged->list_count; i++) {
        const kvs_list *list = &ragged->lists[i];
        kvs_tile_source source = {.next = i == share->list ? share->span : 0,
                                  .end = i == end->list ? end->span : list->count,
                                  .spans = list->spans,
                                  .chosen = list->chosen,
                                  .chosen_stride = list->chosen_stride};
        if (source.next == source.end) continue;
        const bool spills = source.next > 0;
        share->rows_read += kvs_sweep_attend(sweep, &list->block, &source);
        for (int head = 0; head < list->block.heads * call->group; head++) {
            const size_t at = head * kvs_partial_floats(call);
            kvs_sweep_partial(sweep, 0, head, spills ? share->spill + at : sweep->partial);
            if (!spills) kvs_partial_add(call, list->result + at, sweep->partial);
        }
    }
}

uint64_t kvs_ragged_attend(kvs_ragged *ragged, const kvs_list *lists, int count) {
    const kvs_call *call = ragged->call;
    ragged->lists = lists;
    ragged->list_count = count;
    const int shares = cut_shares(ragged);
    kvs_run_tasks(call->context, shares, attend_share, ragged);

    uint64_t rows_read = 0;
    for (const kvs_share *share = ragged->shares; share < ragged->shares + shares; share++) {
        rows_read += share->rows_read;
        const kvs_list *list = &lists[share->list];
        for (int head = 0; share->span > 0 && head < list->block.heads * call->group; head++) {
            const size_t at = head * kvs_partial_floats(call);
            kvs_partial_add(call, list->result + at, share->spill + at);
        }
    }
    return rows_read;
}
