#include "disk/blocks.h"

#include <pthread.h>
#include <string.h>

#include "disk/folder.h"
#include "util/util.h"

#define TRANSFERS kvskim_plugin->transfers

/* ---- Names ---- */

static void reserve(chain *self, int count) {
    if (count < self->room) return;
    self->room = 2 * count + BLOCK_TOKENS;
    self->tokens = reallocate(self->tokens, self->room, sizeof *self->tokens);
    self->names = reallocate(self->names, self->room / BLOCK_TOKENS + 1, sizeof *self->names);
}

/* The name that follows the chain's blocks before `first`, for its tokens from there to `end`. */
static digest name_of(const chain *self, int first, int end) {
    return digest_of(self->names[first / BLOCK_TOKENS], self->tokens + first,
                     (end - first) * sizeof *self->tokens);
}

void chain_append(chain *self, int32_t token) {
    reserve(self, self->count + 1);
    self->tokens[self->count++] = token;
    if (self->count % BLOCK_TOKENS == 0)
        self->names[self->count / BLOCK_TOKENS] =
            name_of(self, self->count - BLOCK_TOKENS, self->count);
}

void chain_set(chain *self, digest key, const int32_t *tokens, int count) {
    reserve(self, count);
    self->names[self->count = 0] = key;
    for (int i = 0; i < count; i++) chain_append(self, tokens[i]);
}

void chain_free(chain *self) {
    free(self->tokens);
    free(self->names);
}

static file_name block_name(const chain *tokens, int first) {
    return (file_name){tokens->names[first / BLOCK_TOKENS + 1], first + BLOCK_TOKENS};
}

/* It counts as deeper than a block with the same end. */
static file_name snapshot_name(const chain *tokens, int count) {
    return (file_name){name_of(tokens, count - count % BLOCK_TOKENS, count), count + 1};
}

/* The files of its first `count` tokens, with room for one more. */
static folder_file *list_blocks(const chain *tokens, int count) {
    folder_file *files = reallocate(NULL, count / BLOCK_TOKENS + 1, sizeof *files);
    for (int first = 0; first < count; first += BLOCK_TOKENS)
        files[first / BLOCK_TOKENS] = (folder_file){.name = block_name(tokens, first)};
    return files;
}

/* ---- Looking ---- */

int blocks_final(const blocks *self, int tokens) {
    const int aged = tokens > self->exact_window ? tokens - self->exact_window : 0;
    return aged - aged % BLOCK_TOKENS;
}

int blocks_found(const chain *tokens, int first, int most) {
    while (first + BLOCK_TOKENS <= most && folder_has(block_name(tokens, first)))
        first += BLOCK_TOKENS;
    return first;
}

int blocks_best_start(const blocks *self, const chain *tokens, int least, int most) {
    /* Most calls are misses, which one block shows. */
    const int needed = blocks_final(self, least);
    if (most < least || (needed && !folder_has(block_name(tokens, needed - BLOCK_TOKENS))))
        return 0;
    int best = blocks_found(tokens, 0, most);
    if (self->layout.has_snapshots) {
        best += self->exact_window + BLOCK_TOKENS - 1;
        if (best > most) best = most;
        while (best >= least && !folder_has(snapshot_name(tokens, best))) best--;
    }
    return best >= least ? best : 0;
}

/* ---- Storing ---- */

static bool write_rows(const transfer *rows, int first, int end, kvs_writer *out) {
    for (const hole *at = rows->holes; first < end && at < rows->holes + rows->hole_count; at++) {
        if (!TRANSFERS->save_rows(at, at->slots + first, end - first, out)) return false;
    }
    return true;
}

/* These tokens' rows, after room for `lead` bytes. */
static bool copy_rows(const transfer *rows, int first, int end, size_t lead, folder_file *file) {
    kvs_writer out = {.used = lead};
    if (!write_rows(rows, first, end, &out)) return false;
    out = (kvs_writer){reallocate(NULL, out.used + 1, 1), out.used, lead};
    if (!write_rows(rows, first, end, &out)) return free(out.bytes), false;
    file->bytes = out.bytes;
    file->count = out.used;
    return true;
}

/* Its size, llama.cpp's bytes, and the rows. */
static bool copy_snapshot(const blocks *self, int id, const transfer *rows, int count,
                          folder_file *file) {
    llama_context *context = self->layout.context;
    const uint64_t size = NEXT(llama_state_seq_get_size_ext)(context, id, LLAMA_PARTIAL_ONLY);
    if (!copy_rows(rows, blocks_final(self, count), count, sizeof size + size, file)) return false;
    memcpy(file->bytes, &size, sizeof size);
    if (NEXT(llama_state_seq_get_data_ext)(context, file->bytes + sizeof size, size, id,
                                           LLAMA_PARTIAL_ONLY) == size)
        return true;
    return free(file->bytes), false;
}

bool blocks_store(const blocks *self, int id, const chain *tokens, int count, bool snapshot,
                  int *stored) {
    const int final = blocks_final(self, count);
    if (final <= *stored && !snapshot) return true;
    int64_t room = (int64_t)folder_queue_room();
    if (!room) return false;
    int done = *stored < final ? blocks_found(tokens, *stored, final) : final;
    folder_file *files = list_blocks(tokens, final), *last = &files[final / BLOCK_TOKENS];
    *last = (folder_file){.name = snapshot_name(tokens, count)};
    const bool copies_snapshot = snapshot && !folder_has(last->name);

    transfer rows = {0};
    bool fits = (done == final && !copies_snapshot) ||
                layout_find_rows(&self->layout, id, tokens->tokens, count, &rows);
    while (fits && done < final && room > 0) {
        folder_file *file = &files[done / BLOCK_TOKENS];
        if (!copy_rows(&rows, done, done + BLOCK_TOKENS, 0, file)) break;
        done += BLOCK_TOKENS;
        room -= (int64_t)file->count;
        fits = file->count * (done / BLOCK_TOKENS) < folder_capacity();
    }
    snapshot &=
        fits && done == final && (!copies_snapshot || copy_snapshot(self, id, &rows, count, last));
    TRANSFERS->close(&rows);
    folder_use(files, done / BLOCK_TOKENS + snapshot);
    *stored = fits ? done : final;
    return *stored == final;
}

/* ---- Loading ---- */

/* Files are read and checked by threads, some blocks ahead, which keeps the disk busy. */
enum { READERS = 8 };

typedef struct reader {
    folder_file file;
    pthread_t thread;
    bool started, whole;
} reader;

static void *read_file(void *self) {
    ((reader *)self)->whole = folder_read(&((reader *)self)->file);
    return NULL;
}

static void start_reading(reader *self, file_name name) {
    self->file.name = name;
    self->started = pthread_create(&self->thread, NULL, read_file, self) == 0;
    if (!self->started) read_file(self);
}

static kvs_reader finish_reading(reader *self) {
    if (self->started) pthread_join(self->thread, NULL);
    self->started = false;
    return self->whole ? (kvs_reader){self->file.bytes, self->file.count} : (kvs_reader){0};
}

static bool read_rows(const transfer *rows, int first, int end, kvs_reader in) {
    for (const hole *at = rows->holes; first < end && at < rows->holes + rows->hole_count; at++) {
        if (!in.bytes || !TRANSFERS->restore_rows(at, at->slots + first, end - first, &in))
            return false;
    }
    return kvs_is_all_read(in);
}

/* Returns the tokens before the first block that failed. */
static int read_blocks(const transfer *rows, const chain *tokens, int end) {
    reader readers[READERS] = {0};
    int done = 0;
    for (int ahead = 0; done < end; done += BLOCK_TOKENS) {
        for (; ahead < end && ahead < done + READERS * BLOCK_TOKENS; ahead += BLOCK_TOKENS)
            start_reading(&readers[ahead / BLOCK_TOKENS % READERS], block_name(tokens, ahead));
        const kvs_reader in = finish_reading(&readers[done / BLOCK_TOKENS % READERS]);
        if (!read_rows(rows, done, done + BLOCK_TOKENS, in)) break;
    }
    for (int i = 0; i < READERS; i++) finish_reading(&readers[i]), free(readers[i].file.bytes);
    if (done < end) folder_remove(block_name(tokens, done));
    return done;
}

static int load(const blocks *self, int id, const chain *tokens, int count, folder_file *last,
                transfer *rows) {
    const bool has_snapshot = self->layout.has_snapshots;
    const int end = has_snapshot ? blocks_final(self, count) : count;
    kvs_reader rest = {0}, snapshot = {0};
    if (has_snapshot) {
        if (folder_read(last)) rest = (kvs_reader){last->bytes, last->count};
        kvs_take(&rest, &snapshot.left, sizeof snapshot.left);
        snapshot.bytes = kvs_take(&rest, NULL, snapshot.left);
        if (!snapshot.bytes) return folder_remove(last->name), count - 1;
    }
    if (!layout_place_rows(&self->layout, id, tokens->tokens, count, snapshot, rows))
        return LOAD_REFUSED;
    const int done = read_blocks(rows, tokens, end);
    if (done < end) return done;
    if (has_snapshot && !read_rows(rows, end, count, rest))
        return folder_remove(last->name), count - 1;
    for (size_t i = 0; i < rows->hole_count; i++) TRANSFERS->note_in_order(&rows->holes[i]);

    folder_file *used = list_blocks(tokens, end);
    used[end / BLOCK_TOKENS] = (folder_file){.name = last->name};
    if (folder_queue_room()) {
        folder_use(used, end / BLOCK_TOKENS + has_snapshot);
    } else {
        free(used);
    }
    return count;
}

int blocks_load(const blocks *self, int id, const chain *tokens, int count) {
    folder_file last = {.name = snapshot_name(tokens, count)};
    transfer rows = {0};
    const int result = load(self, id, tokens, count, &last, &rows);
    TRANSFERS->close(&rows);
    free(last.bytes);
    return result;
}
