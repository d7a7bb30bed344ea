/* In 32-bit words, the state is:
 *
 *     magic, the sequence's id, streams, and 0 for each stream before the sequence's
 *     cells, and for each: position, 1, any words for M-RoPE or the token, and the sequence's id
 *     transposed, layers, and in newer versions the sizes of two rotations
 *     for each tensor: type, a row's bytes in two words, and its rows
 *     0 for each later stream, and the snapshot
 */
#include "disk/layout.h"

#include <string.h>

#include "common/system.h"
#include "util/util.h"

enum { WORD = sizeof(uint32_t), SHORT_CACHE_HEADER = 2 * WORD };

/* ---- A transfer hears of copies from any device ---- */

static _Thread_local bool transferring;

#define COPIES(function)                                                                           \
    EXPORTED void function(void *tensor, void *state, size_t offset, size_t bytes) {               \
        if (!transferring || !kvskim_plugin->transfers->takes(tensor, offset, state, bytes))       \
            NEXT(function)(tensor, state, offset, bytes);                                          \
    }                                                                                              \
    EXPORTED void function##_n(void **tensors, uint8_t *state, const size_t *offsets,              \
                               const size_t *sizes, const size_t *places, size_t count) {          \
        if (!transferring) NEXT(function##_n)(tensors, state, offsets, sizes, places, count);      \
        for (size_t i = 0; transferring && i < count; i++)                                         \
            function(tensors[i], state + places[i], offsets[i], sizes[i]);                         \
    }
COPIES(ggml_backend_tensor_get)
COPIES(ggml_backend_tensor_set)

static size_t get_state(const host_state *self, uint8_t *bytes, size_t count) {
    return NEXT(llama_state_seq_get_data_ext)(self->context, bytes, count, self->sequence, 0);
}

static size_t set_state(const host_state *self, uint8_t *bytes, size_t count) {
    return NEXT(llama_state_seq_set_data_ext)(self->context, bytes, count, self->sequence, 0);
}

static bool run(const layout *self, int id, transfer *own) {
    transferring = true;
    const bool whole = kvskim_plugin->transfers->run(
        own, &(host_state){own->saves ? get_state : set_state, self->context, id});
    transferring = false;
    return whole;
}

/* ---- Saving ---- */

static size_t size_of(const layout *self, int id, uint32_t flags) {
    return NEXT(llama_state_seq_get_size_ext)(self->context, id, flags);
}

/* Returns the state from its cells on, less the later streams and the snapshot, or no bytes. */
static kvs_reader survey(const layout *self, int id, int count, transfer *own) {
    *own = (transfer){.full_bytes = size_of(self, id, 0), .saves = true};
    own->rows_end = own->full_bytes;
    if (self->has_snapshots)
        own->rows_end -= size_of(self, id, LLAMA_PARTIAL_ONLY) - STATE_HEADER_BYTES;
    own->full = kvs_map_memory(own->full_bytes, KVS_ACCESS_SMALL_PAGES);
    if (!run(self, id, own)) return (kvs_reader){0};
    kvs_reader in = {own->full, own->rows_end};
    uint32_t streams = 0, cells = 0;
    kvs_take(&in, NULL, STATE_HEADER_BYTES);
    kvs_take(&in, &streams, WORD);
    while (streams && !cells && kvs_take(&in, &cells, WORD)) streams--;
    bool whole = cells == (uint32_t)count && in.left > streams * WORD;
    for (size_t i = 0; i < own->hole_count; i++) whole &= own->holes[i].cells == count;
    return whole ? (kvs_reader){in.bytes, in.left - streams * WORD} : (kvs_reader){0};
}

static void make_cell(const layout *self, int position, int32_t token, int32_t *words) {
    for (int i = 0; i < self->cell_words; i++) {
        const struct cell_word *word = &self->cell[i];
        words[i] = word->kind == WORD_POSITION ? position
                   : word->kind == WORD_TOKEN  ? token
                                               : word->constant;
    }
}

/* Checks that the cells are those that make_cell would give back, and sorts the holes' slots. */
static bool read_cells(const layout *self, kvs_reader *in, const int32_t *tokens, int count,
                       const transfer *own) {
    int32_t *places = reallocate(NULL, count, 2 * sizeof *places), *sorted = places + count;
    memset(places, -1, count * sizeof *places);
    bool whole = true, in_order = true;
    for (int i = 0; whole && i < count; i++) {
        int32_t words[MOST_CELL_WORDS], expected[MOST_CELL_WORDS];
        whole = kvs_take(in, words, self->cell_words * WORD) && *words >= 0 && *words < count &&
                places[*words] < 0;
        if (!whole) break;
        make_cell(self, *words, tokens[*words], expected);
        whole = memcmp(words, expected, (self->cell_words - 1) * WORD) == 0;
        places[*words] = i;
        in_order &= *words == i;
    }
    for (size_t i = 0; whole && !in_order && i < own->hole_count; i++) {
        for (int j = 0; j < count; j++) sorted[j] = own->holes[i].slots[places[j]];
        memcpy(own->holes[i].slots, sorted, count * sizeof *sorted);
    }
    free(places);
    return whole;
}

bool layout_find_rows(const layout *self, int id, const int32_t *tokens, int count, transfer *own) {
    kvs_reader in = survey(self, id, count, own);
    return own->hole_count == self->tensor_count && read_cells(self, &in, tokens, count, own);
}

/* ---- Learning ---- */

static bool learn_cells(layout *self, kvs_reader in, const int32_t *tokens, const transfer *own) {
    enum { LEAST_CELL_WORDS = 3, LAST = SAMPLE_TOKENS - 1 };
    const size_t bytes =
        own->hole_count ? own->full + own->holes->start - in.bytes - sizeof(struct tensor_header)
                        : in.left;
    const size_t words = (bytes - SHORT_CACHE_HEADER) / SAMPLE_TOKENS / WORD;
    if (words < LEAST_CELL_WORDS || words > MOST_CELL_WORDS) return false;
    self->cell_words = (int)words;
    self->cache_header_bytes = bytes - SAMPLE_TOKENS * words * WORD;
    for (size_t i = 0; i < words - 1; i++) { /* llama.cpp does not read the id back */
        int32_t word;
        memcpy(&word, in.bytes + (LAST * words + i) * WORD, WORD);
        self->cell[i] = (struct cell_word){word == LAST           ? WORD_POSITION
                                           : word == tokens[LAST] ? WORD_TOKEN
                                                                  : WORD_CONSTANT,
                                           word};
    }
    return self->cache_header_bytes <= sizeof self->cache_header;
}

static bool learn(layout *self, int id, const int32_t *tokens, digest *key, transfer *own) {
    kvs_reader in = survey(self, id, SAMPLE_TOKENS, own);
    if (!in.bytes || !learn_cells(self, in, tokens, own) ||
        !read_cells(self, &in, tokens, SAMPLE_TOKENS, own) ||
        !kvs_take(&in, self->cache_header, self->cache_header_bytes))
        return false;
    const uint32_t transposed = self->cache_header[0], layers = self->cache_header[1];
    if (transposed || own->hole_count < layers) return false;
    memcpy(&self->magic, own->full, WORD);
    memcpy(&self->streams, own->full + STATE_HEADER_BYTES, WORD);
    self->tensor_count = own->hole_count;
    self->tensors = reallocate(NULL, self->tensor_count + 1, sizeof *self->tensors);
    for (size_t i = 0; i < self->tensor_count; i++) {
        const hole *at = &own->holes[i];
        struct tensor_header *header = &self->tensors[i];
        if (!kvs_take(&in, header, sizeof *header) || header->row_bytes != at->cell_bytes ||
            kvs_take(&in, NULL, at->end - at->start) != own->full + at->start)
            return false;
        self->is_packed |= at->packed;
        *key = digest_of(digest_of(*key, header, sizeof *header), &at->packed, sizeof at->packed);
    }
    *key = digest_of(*key, self->cache_header, self->cache_header_bytes);
    if (self->has_snapshots) { /* which list the streams, and hold other layers' types */
        const size_t facts[] = {self->streams, own->full_bytes - own->rows_end};
        *key = digest_of(*key, facts, sizeof facts);
    }
    return kvs_is_all_read(in);
}

bool layout_learn(layout *self, int id, const int32_t *tokens, digest *key) {
    /* An older libllama saves a plain cache whole under this flag. */
    const size_t partial = size_of(self, id, LLAMA_PARTIAL_ONLY);
    self->has_snapshots = partial > STATE_HEADER_BYTES && partial < size_of(self, id, 0);
    transfer own;
    const bool known = learn(self, id, tokens, key, &own);
    kvskim_plugin->transfers->close(&own);
    return known;
}

/* ---- Restoring ---- */

static void write_frame(const layout *self, const int32_t *tokens, int count, kvs_reader snapshot,
                        transfer *own) {
    kvs_writer out = {own->full, own->full_bytes, 0};
    /* llama.cpp puts the cells in the sequence's stream, whichever lists them. */
    kvs_put(&out, (uint32_t[]){self->magic, 0, self->streams, count}, sizeof(uint32_t[4]));
    for (int i = 0; i < count; i++) {
        int32_t words[MOST_CELL_WORDS];
        make_cell(self, i, tokens[i], words);
        kvs_put(&out, words, self->cell_words * WORD);
    }
    kvs_put(&out, self->cache_header, self->cache_header_bytes);
    for (size_t i = 0; i < self->tensor_count; i++) {
        kvs_put(&out, &self->tensors[i], sizeof *self->tensors);
        own->holes[i] = (hole){.start = out.used};
        kvs_put(&out, NULL, (size_t)count * self->tensors[i].row_bytes);
        own->holes[i].end = out.used;
    }
    kvs_put(&out, NULL, (self->streams - 1) * WORD);
    own->rows_end = out.used;
    if (kvs_take(&snapshot, NULL, STATE_HEADER_BYTES)) kvs_put(&out, snapshot.bytes, snapshot.left);
    own->full_bytes = out.used;
}

bool layout_place_rows(const layout *self, int id, const int32_t *tokens, int count,
                       kvs_reader snapshot, transfer *own) {
    *own = (transfer){.hole_count = self->tensor_count,
                      .holes = reallocate(NULL, self->tensor_count + 1, sizeof(hole))};
    write_frame(self, tokens, count, snapshot, own); /* for its size */
    own->full = kvs_map_memory(own->full_bytes, KVS_ACCESS_SMALL_PAGES);
    write_frame(self, tokens, count, snapshot, own);
    return run(self, id, own);
}
