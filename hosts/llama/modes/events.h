/* All that can happen to a cache's rows. Each event goes to the buffer's mode, which follows the
 * policy. */
#ifndef KVSKIM_EVENTS_H
#define KVSKIM_EVENTS_H

#include "ggml/team.h"
#include "modes/mode.h"

/* For what is not one buffer's. A policy that may pack does so here once any buffer has. */
const cache_mode *mode_of_policy(void);
/* Chosen at the buffer's first use, and again after it is cleared. */
const cache_mode *mode_of(cache_buffer *buffer);
/* Counts the bytes of the buffers that this thread has changed. */
void events_count_bytes(void);
/* The buffer's rows are lost. */
void events_close(cache_buffer *buffer);
void events_clear(cache_buffer *buffer, uint8_t value);

/* memcpy, where either side may lie in a cache. With a NULL `from`, it only makes ready. */
void events_copy(uint8_t *to, const uint8_t *from, size_t bytes);
/* These slots are about to get saved rows. */
void events_before_restore(cache_tensor *cache, slot_range slots);

/* Whether the node reads or writes a cache. */
bool events_concern(const ggml_tensor *node);
/* The host's own code will run the node, and read its inputs by their addresses. */
void events_before_reader(const ggml_tensor *node);
/* For any node but attention that we run, in the host's graph of this number. */
node_outcome events_before_node(const ggml_tensor *node, uint64_t graph);

#endif
