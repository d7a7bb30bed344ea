/* The layers take turns at blocks of a fixed size, so that each can grow. A block is
 * [keys, values][heads][tokens] rows. */
#include "cache/archive.h"

#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "common/system.h"

enum { BLOCK_BYTES = 1 << 20 };

kvs_status kvs_archive_open(kvs_context *context, const char *folder, int layers,
                            kvs_archive *archive) {
    *archive = (kvs_archive){*folder ? kvs_private_file(folder) : -1, .layers = layers};
    if (*folder && archive->file < 0)
        return kvs_fail(context, KVS_ERR_FILE, "cannot write in the archive folder '%.200s': %s",
                        folder, strerror(errno));
    return KVS_OK;
}

void kvs_archive_close(kvs_archive *archive) {
    kvs_unmap(archive->memory, archive->mapped);
    if (archive->file >= 0) close(archive->file);
}

static size_t token_bytes(const kvs_resident *rows) {
    return kvs_head_row_bytes(&rows->view) * rows->view.heads;
}

/* Whole pages, if a block has room for one. */
static int block_tokens(const kvs_resident *rows) {
    const int tokens = (int)(BLOCK_BYTES / token_bytes(rows));
    return tokens < KVS_PAGE ? tokens : tokens - tokens % KVS_PAGE;
}

static size_t block_offset(const kvs_archive *archive, int layer, int block) {
    return ((size_t)block * archive->layers + layer) * BLOCK_BYTES;
}

static bool map_up_to(kvs_archive *archive, size_t end) {
    if (end <= archive->mapped) return true;
    uint8_t *memory = kvs_map_file(archive->file, 2 * end, NULL);
    if (!memory) return false;
    kvs_unmap(archive->memory, archive->mapped);
    archive->memory = memory;
    archive->mapped = 2 * end;
    return true;
}

/* Copies the tokens from `first` up to `end`, of a layer that has `tokens` with none missing. */
static void copy_tokens(const kvs_archive *archive, int layer, const kvs_resident *rows, int first,
                        int end, int tokens, bool to_file) {
    const int size = block_tokens(rows);
    for (int count; first < end; first += count) {
        count = kvs_min(end - first, size - first % size);
        uint8_t *run = archive->memory + block_offset(archive, layer, first / size);
        for (kvs_part part = KVS_PART_KEYS; part <= KVS_PART_VALUES; part++) {
            const size_t bytes = rows->item_bytes[part];
            for (int head = 0; head < rows->view.heads; head++, run += size * bytes) {
                void *filed = run + first % size * bytes;
                void *held =
                    kvs_resident_at(rows, part, head, rows->lengths[head] - tokens + first);
                memcpy(to_file ? filed : held, to_file ? held : filed, count * bytes);
            }
        }
    }
}

static bool prepare_blocks(kvs_archive *archive, int layer, const kvs_resident *rows, int first,
                           int last) {
    const size_t bytes = block_tokens(rows) * token_bytes(rows);
    bool ready = map_up_to(archive, block_offset(archive, layer, last) + BLOCK_BYTES);
    for (int block = first; ready && block <= last; block++) {
        const size_t offset = block_offset(archive, layer, block);
        ready = kvs_reserve_file(archive->file, offset, bytes) &&
                kvs_prepare_write(archive->memory + offset, bytes);
    }
    return ready;
}

kvs_status kvs_archive_write(kvs_context *context, kvs_archive *archive, int layer,
                             const kvs_resident *rows, int first, int end) {
    const int size = block_tokens(rows);
    KVS_REFUSE_IF(!size, "an archive takes at most %d bytes for each token and layer", BLOCK_BYTES);
    if (first == end) return KVS_OK;
    const bool ready = prepare_blocks(archive, layer, rows, first / size, (end - 1) / size);
    if (ready) copy_tokens(archive, layer, rows, first, end, end, true);
    if (ready && kvs_page_out(archive->file, archive->memory, archive->mapped)) return KVS_OK;
    return kvs_fail(context, KVS_ERR_FILE, "cannot write the archive: %s", strerror(errno));
}

kvs_status kvs_archive_transfer(kvs_stream *io, kvs_archive *archive, int layer,
                                const kvs_resident *rows, int archived) {
    uint8_t *bytes = kvs_transfer(io, NULL, archived * token_bytes(rows));
    if (!bytes || !archived) return KVS_OK;
    kvs_resident flat = *rows;
    flat.view.block_tokens = archived;
    flat.parts[KVS_PART_KEYS] = bytes;
    flat.parts[KVS_PART_VALUES] = kvs_resident_at(&flat, KVS_PART_KEYS, rows->view.heads, 0);
    for (int head = 0; head < rows->view.heads; head++) flat.lengths[head] = archived;
    if (io->reads) return kvs_archive_write(io->context, archive, layer, &flat, 0, archived);
    copy_tokens(archive, layer, &flat, 0, archived, archived, false);
    kvs_archive_release(archive);
    return KVS_OK;
}

void kvs_archive_restore(const kvs_archive *archive, int layer, kvs_resident *rows, int archived,
                         int newer) {
    const int tokens = archived + newer;
    for (int head = 0; head < rows->view.heads; head++) {
        for (kvs_part part = KVS_PART_KEYS; part <= KVS_PART_VALUES; part++)
            memmove(kvs_resident_at(rows, part, head, archived),
                    kvs_resident_at(rows, part, head, rows->lengths[head] - newer),
                    newer * rows->item_bytes[part]);
        int32_t *positions = kvs_resident_at(rows, KVS_PART_POSITIONS, head, 0);
        float *scores = kvs_resident_at(rows, KVS_PART_SCORES, head, 0);
        for (int token = tokens - 1, row = rows->lengths[head] - 1; token >= 0; token--) {
            scores[token] = row >= 0 && positions[row] == token ? scores[row--] : 0;
            positions[token] = token;
        }
        rows->lengths[head] = tokens;
    }
    copy_tokens(archive, layer, rows, 0, archived, tokens, false);
    kvs_archive_release(archive);
}

kvs_view kvs_archive_view(const kvs_archive *archive, int layer, const kvs_resident *rows) {
    kvs_view view = rows->view;
    view.keys = view.values = archive->memory + block_offset(archive, layer, 0);
    view.key_block_stride = view.value_block_stride = block_offset(archive, 0, 1);
    view.block_tokens = block_tokens(rows);
    view.key_head_stride = view.block_tokens * view.key_token_stride;
    view.value_head_stride = view.block_tokens * view.value_token_stride;
    if (rows->item_bytes[KVS_PART_VALUES])
        view.values = (const uint8_t *)view.keys + view.heads * view.key_head_stride;
    view.blocks = (int)(archive->mapped / view.key_block_stride);
    return view;
}

/* ---- Single MLA rows ---- */

static size_t token_offset(const kvs_archive *archive, int layer, const kvs_resident *rows,
                           int token) {
    const int size = block_tokens(rows);
    return block_offset(archive, layer, token / size) + token % size * rows->view.key_token_stride;
}

static bool has_bit(const uint64_t *bits, int number) {
    return bits[number / KVS_PAGE] >> number % KVS_PAGE & 1;
}

static void request_run(const kvs_archive *archive, int layer, const kvs_resident *rows, int first,
                        int end) {
    /* The system cuts a longer request down to its read-ahead, which is at least this. */
    enum { MOST_BYTES = 120 << 10 };
    const int size = block_tokens(rows), most = MOST_BYTES / (int)rows->view.key_token_stride;
    for (int count; first < end; first += count) {
        count = kvs_min(kvs_min(end - first, size - first % size), most);
        kvs_read_ahead(archive->file, token_offset(archive, layer, rows, first),
                       count * rows->view.key_token_stride);
    }
}

void kvs_archive_request(const kvs_archive *archive, int layer, const kvs_resident *rows, int first,
                         int end, const uint64_t *wanted) {
    if (!wanted) request_run(archive, layer, rows, first, end);
    for (int start = first; wanted && start < end; start += KVS_PAGE) {
        for (uint64_t bits = wanted[start / KVS_PAGE]; bits; bits &= bits - 1) {
            const int token = start + __builtin_ctzll(bits);
            request_run(archive, layer, rows, token, token + 1);
        }
    }
}

void kvs_archive_release(const kvs_archive *archive) {
    kvs_forget_file(archive->file, archive->memory, archive->mapped);
}

void kvs_archive_fetch(const kvs_archive *archive, int layer, kvs_resident *rows,
                       const uint64_t *wanted, int end) {
    int32_t *positions = kvs_resident_at(rows, KVS_PART_POSITIONS, 0, 0);
    const int held = rows->lengths[0];
    int missing = 0;
    for (int token = 0, row = 0; token < end; token++) {
        if (row < held && positions[row] == token) {
            row++;
        } else if (has_bit(wanted, token)) {
            request_run(archive, layer, rows, token, token + 1);
            missing++;
        }
    }
    if (!missing) return;
    rows->lengths[0] += missing;
    /* A merge from the back, which ends when the rest are in place. */
    for (int from = held - 1, to = from + missing, token = end - 1; to > from; to--) {
        while (token >= 0 && !has_bit(wanted, token)) token--;
        const bool is_held = from >= 0 && positions[from] >= token;
        positions[to] = is_held ? positions[from] : token;
        memcpy(kvs_resident_at(rows, KVS_PART_KEYS, 0, to),
               is_held ? kvs_resident_at(rows, KVS_PART_KEYS, 0, from--)
                       : archive->memory + token_offset(archive, layer, rows, token),
               rows->view.key_token_stride);
        if (positions[to] == token) token--;
    }
    kvs_archive_release(archive);
}
