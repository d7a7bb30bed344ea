/* A sequence's saved state in llama.cpp's format, as far as it must be known to cut it into blocks
 * and to put those together again. */
#ifndef KVSKIM_LAYOUT_H
#define KVSKIM_LAYOUT_H

#include "disk/digest.h"
#include "disk/libllama.h"
#include "state/transfer.h"

enum { SAMPLE_TOKENS = 4, MOST_CELL_WORDS = 6, STATE_HEADER_BYTES = 8 };

typedef struct layout {
    llama_context *context;
    uint32_t magic, streams;
    /* Recurrent or sliding-window layers, whose state is good at one position only. It follows the
     * other layers' rows, and is what LLAMA_PARTIAL_ONLY saves. */
    bool has_snapshots;
    bool is_packed;
    int cell_words;
    struct cell_word {
        enum { WORD_CONSTANT, WORD_POSITION, WORD_TOKEN } kind;
        int32_t constant;
    } cell[MOST_CELL_WORDS];
    uint32_t cache_header[4];
    size_t cache_header_bytes, tensor_count;
    struct tensor_header {
        uint32_t type, row_bytes, zero;
    } * tensors;
} layout;

/* From a sequence of these SAMPLE_TOKENS, which differ from their positions. Adds the layout to the
 * key. False if it is not one that is known. */
bool layout_learn(layout *self, int id, const int32_t *tokens, digest *key);
/* Finds the rows of a sequence of these tokens: each hole's slots come in their order. Close the
 * transfer whatever the result. */
bool layout_find_rows(const layout *self, int id, const int32_t *tokens, int count, transfer *own);
/* Replaces the sequence with these tokens, whose rows are then to be restored to the holes. The
 * snapshot has its header. */
bool layout_place_rows(const layout *self, int id, const int32_t *tokens, int count,
                       kvs_reader snapshot, transfer *own);

#endif
