/* The exact rows of a pack's pages, in a private file that takes no page cache for long. */
#include <string.h>

#include "common/system.h"
#include "pack/pack.h"

static size_t row_offset(const kvs_packed *layer, int head, kvs_home home) {
    return layer->pages[kvs_page_of_home(home)].filed_at +
           ((size_t)head * KVS_PAGE + home % KVS_PAGE) * kvs_head_row_bytes(&layer->rows);
}

bool kvs_packed_file(const kvs_packed *layer, int page, int head, const kvs_page_rows *rows,
                     uint8_t *scratch) {
    const size_t bytes = kvs_head_row_bytes(&layer->rows);
    const size_t key_bytes = kvs_row_bytes(rows->keys.type, rows->keys.dim);
    for (int row = 0; row < KVS_PAGE; row++) {
        memcpy(scratch + row * bytes, rows->keys.at[row], key_bytes);
        memcpy(scratch + row * bytes + key_bytes, rows->values.at[row], bytes - key_bytes);
    }
    return kvs_write_file(layer->pack->file, row_offset(layer, head, kvs_home_at(page, 0)), scratch,
                          KVS_PAGE * bytes);
}

bool kvs_packed_copy_filed(const kvs_packed *layer, const kvs_packed *copy, int page) {
    uint8_t piece[1 << 15];
    const size_t bytes = kvs_head_row_bytes(&layer->rows) * layer->rows.heads * KVS_PAGE;
    for (size_t done = 0; done < bytes; done += sizeof piece) {
        const size_t size = bytes - done < sizeof piece ? bytes - done : sizeof piece;
        if (!kvs_read_file(layer->pack->file, layer->pages[page].filed_at + done, piece, size) ||
            !kvs_write_file(copy->pack->file, copy->pages[page].filed_at + done, piece, size))
            return false;
    }
    return true;
}

bool kvs_pack_sync(const kvs_pack *pack) {
    return kvs_sync_file(pack->file) && kvs_forget_file(pack->file, NULL, 0);
}

void kvs_pack_release(const kvs_pack *pack) { kvs_forget_file(pack->file, NULL, 0); }

bool kvs_packed_read_filed(const kvs_packed *layer, int head, kvs_home home, uint8_t *row) {
    return kvs_read_file(layer->pack->file, row_offset(layer, head, home), row,
                         kvs_head_row_bytes(&layer->rows));
}

/* Marks it as just used. -1 if it is not there. */
static int find_cached(kvs_row_cache *cache, kvs_home home) {
    for (int i = 0; i < KVS_PAGE; i++) {
        if (cache->homes[i] != home) continue;
        cache->used_at[i] = ++cache->clock;
        return i;
    }
    return -1;
}

bool kvs_packed_request(const kvs_packed *layer, int head, kvs_home home) {
    if (find_cached(&layer->caches[head], home) >= 0) return false;
    kvs_read_ahead(layer->pack->file, row_offset(layer, head, home),
                   kvs_head_row_bytes(&layer->rows));
    return true;
}

const uint8_t *kvs_packed_recall(const kvs_packed *layer, int head, kvs_home home) {
    kvs_row_cache *cache = &layer->caches[head];
    int place = find_cached(cache, home);
    if (place >= 0) return cache->rows + place * kvs_head_row_bytes(&layer->rows);
    place = 0;
    for (int i = 1; i < KVS_PAGE; i++) {
        if (cache->clock - cache->used_at[i] > cache->clock - cache->used_at[place]) place = i;
    }
    uint8_t *row = cache->rows + place * kvs_head_row_bytes(&layer->rows);
    const bool read = kvs_packed_read_filed(layer, head, home, row);
    cache->homes[place] = read ? home : KVS_EXACT;
    cache->used_at[place] = ++cache->clock;
    return read ? row : NULL;
}
