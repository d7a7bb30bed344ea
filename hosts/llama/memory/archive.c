#include "memory/archive.h"

#include <errno.h>
#include <string.h>

#include "common/system.h"
#include "util/util.h"

/* After one idle graph, another slot's prompt may still be being read, in graphs of its own. */
enum { LEAST_IDLE_GRAPHS = 2, TOKENS_PER_PAGE_OUT = 128 };

static void reserve(const cache_buffer *buffer) {
    if (!kvs_reserve_file(buffer->archive.file, 0, buffer->bytes))
        refuse("the archive cannot take a full cache of %zu MiB: %s; choose another folder or a "
               "smaller -c",
               buffer->bytes >> 20, strerror(errno));
}

void archive_open(cache_buffer *buffer, const char *folder) {
    const int file = buffer->archive.file = kvs_private_file(folder);
    if (file < 0) refuse("cannot write in the archive folder '%s': %s", folder, strerror(errno));
    reserve(buffer);
    if (!kvs_map_file(file, buffer->bytes, buffer->memory))
        refuse("cannot map the archive: %s", strerror(errno));
    if (kvs_file_is_in_memory(file))
        say("the archive folder '%s' is itself in memory (tmpfs), so it frees none", folder);
}

void archive_clear(cache_buffer *buffer) {
    if (buffer->archive.file < 0) return;
    archive_wake(buffer);
    if (ftruncate(buffer->archive.file, 0)) refuse("cannot clear the archive: %s", strerror(errno));
    reserve(buffer);
}

bool archive_prepare_write(const cache_buffer *buffer, const void *start, size_t bytes) {
    if (buffer->archive.file < 0 || kvs_prepare_write((void *)start, bytes)) return true;
    say("cannot write the archive: %s", strerror(errno));
    return false;
}

void archive_wake(cache_buffer *buffer) {
    if (!buffer->archive.bytes_out) return;
    kvs_expect(buffer->memory, buffer->bytes, KVS_ACCESS_USUAL);
    buffer->archive.bytes_out = 0;
}

bool archive_begin_graph(cache_buffer *buffer, size_t tokens) {
    cache_archive *archive = &buffer->archive;
    const bool idle = archive->layers_served >= buffer->layer_count && !archive->needed;
    archive->idle_graphs = idle ? archive->idle_graphs + 1 : 0;
    archive->layers_served = 0;
    archive->needed = false;
    archive->tokens_in += tokens;
    if (archive->file < 0 || archive->idle_graphs < LEAST_IDLE_GRAPHS ||
        (archive->bytes_out && archive->tokens_in < TOKENS_PER_PAGE_OUT))
        return true;
    if (!kvs_page_out(archive->file, buffer->memory, buffer->bytes)) {
        say("cannot write the archive: %s", strerror(errno));
        return false;
    }
    /* This turns off read-ahead, which would page evicted rows back in with each new token. */
    kvs_expect(buffer->memory, buffer->bytes, KVS_ACCESS_RARE);
    archive->bytes_out = buffer->bytes_written;
    archive->tokens_in = 0;
    return true;
}
