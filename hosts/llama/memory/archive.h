/* A buffer in a file. llama.cpp still sees every row, and while stores serve all attention, none
 * of them needs memory. These calls do nothing to any other buffer. */
#ifndef KVSKIM_ARCHIVE_H
#define KVSKIM_ARCHIVE_H

#include "memory/cache.h"

void archive_open(cache_buffer *buffer, const char *folder);
void archive_clear(cache_buffer *buffer);
/* False, with a message, if writing these bytes would raise a bus error. */
bool archive_prepare_write(const cache_buffer *buffer, const void *start, size_t bytes);
/* Rows are about to be read in bulk. */
void archive_wake(cache_buffer *buffer);
/* Pages the buffer out if the last graphs did not need it. */
bool archive_begin_graph(cache_buffer *buffer, size_t tokens);

#endif
