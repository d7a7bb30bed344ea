#include "attend/flash.h"

#include "attend/packed.h"

KVS_INLINE void prefetch_rows(const kvs_rows *rows, int first, int end) {
    const size_t row_bytes = kvs_row_bytes(rows->type, rows->dim);
    if (rows->stream)
        kvs_prefetch_bytes(rows->stream + first * row_bytes, (end - first) * row_bytes);
    for (int i = first; !rows->stream && i < end; i++) {
        // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): MLA's values are not prefetched
        const uint8_t *row = rows->ahead[i] + rows->ahead_offset;
        kvs_prefetch_bytes(row, row_bytes);
        kvs_prefetch(row + row_bytes - 1); /* rows may straddle lines */
    }
}

int kvs_qk_panel(kvs_flash *flash, const kvs_tile *tile, const kvs_rows *keys,
                 const kvs_lanes *part) {
    const kvs_kernels *kernels = flash->call->kernels;
    const int rows = kvs_round_up(tile->rows, KVS_STRIP);
    if (flash->packed) return kvs_qk_packed_panel(flash, tile, part);
    if (flash->as_gemm) {
        const size_t stride = kvs_padded(keys->dim);
        for (int row = 0; row < rows; row += KVS_STRIP) {
            if (part->first == 0 && !keys->stream) prefetch_rows(keys, row, row + KVS_STRIP);
            float *scores = flash->scores + (size_t)row * part->padded;
            if (flash->in_pairs[KVS_KEYS]) {
                kernels->pairs->qk(flash->keys, row, keys->dim, part->queries, part->padded, scores,
                                   &flash->ahead[KVS_KEYS]);
            } else {
                kernels->gemm(flash->keys + row * stride, stride, 1, part->queries, keys->dim,
                              part->padded, NULL, scores, &flash->ahead[KVS_KEYS]);
            }
        }
    } else {
        kernels->of_type[keys->type].qk(keys, part->queries, part->lanes, flash->scores);
    }
    const float cap = flash->call->batch.softcap;
    if (cap > 0) kernels->softcap(flash->scores, (size_t)rows * part->padded, cap);
    if (!tile->plain) kvs_add_bias(flash, tile, part, flash->scores, 1, part->padded);
    for (int i = tile->rows * part->padded; i < rows * part->padded; i++)
        flash->scores[i] = -INFINITY;
    return rows;
}

/* Each chunk of a row has a scale of its own, so the weights are rounded again for each. */
static void pv_in_pairs(const kvs_flash *flash, const kvs_rows *values, const kvs_lanes *part,
                        size_t column, const float *rescale, kvs_fetch *ahead) {
    const kvs_pair_kernels *pairs = flash->call->kernels->pairs;
    const int rows = kvs_round_up(values->count, KVS_STRIP);
    const float *scales = kvs_scales_of_pairs(flash->values, values->dim);
    if (column % KVS_CHUNK == 0)
        pairs->pair_lanes(flash->scores, scales + column / KVS_CHUNK * KVS_PAGE, rows, part->padded,
                          flash->weights);
    pairs->pv(flash->values + column, values->dim, flash->weights, rows, part->padded, rescale,
              part->sums + column * part->padded, ahead);
}

static void pv_panel(kvs_flash *flash, const kvs_rows *values, const kvs_lanes *part,
                     const float *rescale) {
    const kvs_kernels *kernels = flash->call->kernels;
    if (!flash->as_gemm) {
        kernels->of_type[values->type].pv(values, flash->scores, rescale, part->lanes, part->sums);
        return;
    }
    const int strips = kvs_divide_up(values->dim, KVS_STRIP);
    const float *dequantised = flash->latent ? flash->keys : flash->values;
    const size_t stride = kvs_padded(flash->latent ? flash->call->view.key_width : values->dim);
    const bool in_key = kvs_value_is_in_key(&flash->call->view);
    kvs_fetch *ahead = &flash->ahead[in_key ? KVS_KEYS : KVS_VALUES];
    for (int strip = 0; strip < strips; strip++) {
        const size_t column = (size_t)strip * KVS_STRIP;
        if (part->first == 0 && !in_key && !values->stream)
            prefetch_rows(values, strip * values->count / strips,
                          (strip + 1) * values->count / strips);
        if (flash->in_pairs[KVS_VALUES]) {
            pv_in_pairs(flash, values, part, column, rescale, ahead);
        } else {
            kernels->gemm(dequantised + column, 1, stride, flash->scores, values->count,
                          part->padded, rescale, part->sums + column * part->padded, ahead);
        }
    }
}

/* Spreads a stream over the GEMMs of all panels. MLA's keys have those of PV too. */
static kvs_fetch plan_fetch(const kvs_flash *flash, const kvs_rows *rows) {
    const kvs_view *view = &flash->call->view;
    if (!rows->stream) return (kvs_fetch){(const uint8_t *)flash, 0};
    const int panels = kvs_divide_up(flash->lanes, flash->panel_lanes);
    const int depth = rows->dim + (kvs_value_is_in_key(view) ? view->value_width : 0);
    const int strip_bytes = (int)kvs_row_bytes(rows->type, rows->dim) * KVS_STRIP;
    return (kvs_fetch){rows->stream, kvs_divide_up(strip_bytes, panels * depth)};
}

void kvs_convert(kvs_flash *flash, const kvs_rows *rows, kvs_side side) {
    if (!flash->as_gemm) return;
    const kvs_kernels *kernels = flash->call->kernels;
    float *out = side == KVS_KEYS ? flash->keys : flash->values;
    flash->ahead[side] = plan_fetch(flash, rows);
    if (flash->in_pairs[side]) {
        kernels->pairs->widen(rows, side == KVS_VALUES, out);
    } else if (side == KVS_KEYS || !flash->latent) {
        kernels->of_type[rows->type].dequantise(rows, out);
    }
}

static void attend_head(kvs_flash *flash, const kvs_tile *tile, int head, const kvs_rows *keys,
                        const kvs_rows *values) {
    const kvs_kernels *kernels = flash->call->kernels;
    for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
        const kvs_lanes part = kvs_lanes_at(flash, head - flash->run.first_head, first);
        if (!kvs_lanes_see(flash, tile, &part)) continue;
        float rescale[KVS_MOST_PANEL_LANES];
        const int rows = kvs_qk_panel(flash, tile, keys, &part);
        kernels->softmax(flash->scores, rows, part.padded, part.max, part.sum, rescale);
        pv_panel(flash, values, &part, rescale);
    }
}

static void attend_tile(kvs_flash *flash, const kvs_view *view, kvs_tile *tile, kvs_tile *next) {
    kvs_tile_plan_prefetch(view, tile, next);
    kvs_read_bias(flash, tile);
    for (int i = 0; i < tile->heads.count; i++) {
        const kvs_rows keys = kvs_tile_rows(view, tile, next, i, KVS_KEYS);
        const kvs_rows values = kvs_tile_rows(view, tile, next, i, KVS_VALUES);
        /* A kernel prefetches only as many rows as it reads, which may be too few. */
        if (i + 1 == tile->heads.count && next->rows > tile->rows && !next->streamed) {
            prefetch_rows(&keys, tile->rows, next->rows);
            prefetch_rows(&values, tile->rows, next->rows);
        }
        kvs_convert(flash, &keys, KVS_KEYS);
        kvs_convert(flash, &values, KVS_VALUES);
        attend_head(flash, tile, tile->heads.numbers[i], &keys, &values);
    }
}

/* Returns whether it leaves a result. */
static bool attend_exact_list(kvs_flash *flash, kvs_list *list, int32_t *rows_read) {
    kvs_tile *tile = &flash->tiles[0], *next = &flash->tiles[1];
    kvs_cursor cursor;
    kvs_cursor_open(&cursor, flash->call, list);
    const bool has_rows = kvs_next_tile(&cursor, tile);
    if (!has_rows && list->partials) return false;
    for (kvs_side side = KVS_KEYS; has_rows && side <= KVS_VALUES; side++) {
        /* No tile runs before the first, so it is fetched while the queries are scaled. */
        kvs_rows first = kvs_tile_rows(list->pages->view, tile, tile, tile->heads.count - 1, side);
        prefetch_rows(&first, 0, tile->rows);
    }
    kvs_flash_start(flash, &list->queries);
    for (bool more = has_rows; more;) {
        more = kvs_next_tile(&cursor, next);
        attend_tile(flash, list->pages->view, tile, more ? next : tile);
        for (int i = 0; i < tile->heads.count; i++) rows_read[tile->heads.numbers[i]] += tile->rows;
        kvs_tile *done = tile;
        tile = next;
        next = done;
    }
    return true;
}

void kvs_flash_attend(const kvs_flash_room *room, int worker, kvs_list *list) {
    const kvs_call *call = room->call;
    kvs_flash own, *flash = &own;
    kvs_flash_open(room, worker, list, flash);
    int32_t rows_read[KVS_MAX_KV_HEADS] = {0};
    if (!(flash->packed ? kvs_attend_packed_list : attend_exact_list)(flash, list, rows_read))
        return;
    for (int head = 0; head < call->view.heads; head++) list->rows_read[head] += rows_read[head];
    for (int head = 0; head < list->queries.heads; head++) {
        for (int first = 0; first < flash->lanes; first += flash->panel_lanes) {
            const kvs_lanes part = kvs_lanes_at(flash, head, first);
            kvs_finish_panel(flash, &part, list);
        }
    }
}
