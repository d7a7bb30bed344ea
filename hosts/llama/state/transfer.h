/* llama.cpp's saved state with holes for rows. llama.cpp writes or reads its own format, in memory
 * that costs nothing until it is touched, and tells which cells it would have copied. Their rows
 * can then be moved as they are held, and in any portions. */
#ifndef KVSKIM_TRANSFER_H
#define KVSKIM_TRANSFER_H

#include "common/record.h"
#include "util/controls.h"

/* Where one tensor's rows would lie. */
typedef struct hole {
    uint64_t start, end;
    struct ggml_tensor *tensor;
    struct cache_tensor *cache; /* NULL on a GPU */
    size_t cell_bytes;
    int32_t *slots;
    int cells;
    bool packed;
} hole;

/* One save or restore of one sequence. */
typedef struct transfer {
    uint8_t *full; /* from kvs_map_memory */
    uint64_t full_bytes, hole_count;
    hole *holes; /* in order, and from malloc. A restore sets their ends beforehand */
    /* If it is set, every tensor before it is a hole, and a save leaves out those after it.
     * Otherwise the packed layers are. */
    uint64_t rows_end;
    bool saves, failed;
} transfer;

/* For the plug-in, and through its controls for the cache folder. */
typedef struct transfer_calls {
    /* Makes the host's call. Returns whether that succeeded, and met each hole whole. */
    bool (*run)(transfer *own, const host_state *llama);
    /* For a copy between a tensor and saved state. True if it is a hole's, and is not to be made.
     */
    bool (*takes)(const struct ggml_tensor *tensor, size_t offset, const void *state, size_t bytes);
    /* Some of a hole's slots. A layer's keys go before its values. */
    bool (*save_rows)(const hole *at, const int32_t *slots, int count, kvs_writer *out);
    bool (*restore_rows)(const hole *at, const int32_t *slots, int count, kvs_reader *in);
    /* After a restore whose cells were in their tokens' order. */
    void (*note_in_order)(const hole *at);
    void (*close)(transfer *own);
} transfer_calls;

extern const transfer_calls transfers;

hole *transfer_add_hole(transfer *own, hole added);

#endif
