/* A saved sequence is: magic, sequence, streams, cells (u32 each); position, count and sequence
 * (u32 each) for each cell; "transposed", layers and two rotations' sizes (u32 each); every layer's
 * keys; every layer's values. llama.cpp does not promise this layout, so every byte must be
 * accounted for. */
#include "transpose.h"

#include <stdlib.h>
#include <string.h>

enum {
    STREAMS_AT = 8,
    CELLS_AT = 12,
    CELL_LIST_AT = 16,
    CELL_BYTES = 12,
    TENSOR_HEADER_BYTES = 12
};

static uint32_t word_at(saved_state state, size_t at) {
    uint32_t word = UINT32_MAX;
    if (at + sizeof word <= state.size) memcpy(&word, state.bytes + at, sizeof word);
    return word;
}

/* A tensor is its type (u32), its row's bytes (u64) and its rows. Returns SIZE_MAX / 2, which is
 * past any state, if it is not f16. */
static size_t tensor_end(saved_state state, size_t at, size_t cells) {
    if (word_at(state, at) != GGML_TYPE_F16 || word_at(state, at + 8) != 0) return SIZE_MAX / 2;
    return at + TENSOR_HEADER_BYTES + cells * word_at(state, at + 4);
}

/* Transposed, the header is the type, a number's bytes and a row's numbers (u32 each). */
static void transpose_tensor(saved_state state, size_t at, size_t cells) {
    enum { NUMBER = sizeof(ggml_fp16_t), BAND = 32 };
    const uint32_t width = word_at(state, at + 4) / NUMBER;
    memcpy(state.bytes + at + 4, (uint32_t[]){NUMBER, width}, 2 * sizeof(uint32_t));
    uint8_t *numbers = state.bytes + at + TENSOR_HEADER_BYTES;
    uint8_t *rows = memcpy(allocate(cells * width, NUMBER), numbers, cells * width * NUMBER);
    for (size_t band = 0; band < cells; band += BAND) {
        for (size_t column = 0; column < width; column++) {
            for (size_t cell = band; cell < cells && cell < band + BAND; cell++)
                memcpy(numbers + (column * cells + cell) * NUMBER,
                       rows + (cell * width + column) * NUMBER, NUMBER);
        }
    }
    free(rows);
}

bool transpose_values(saved_state state) {
    const size_t cells = word_at(state, CELLS_AT), flag_at = CELL_LIST_AT + cells * CELL_BYTES;
    if (word_at(state, STREAMS_AT) != 1 || word_at(state, flag_at) != 0) return false;
    const size_t layers = word_at(state, flag_at + 4);
    size_t at = flag_at + 16, values_at = 0, tensors = 0;
    for (; at < state.size; at = tensor_end(state, at, cells)) {
        if (tensors++ == layers) values_at = at;
    }
    if (at != state.size || tensors != 2 * layers) return false;

    memcpy(state.bytes + flag_at, &(uint32_t){1}, sizeof(uint32_t));
    for (at = values_at; layers && at < state.size;) {
        const size_t end = tensor_end(state, at, cells);
        transpose_tensor(state, at, cells);
        at = end;
    }
    return true;
}
