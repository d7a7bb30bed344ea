/* A saved KV cache is a count of streams, and then for each, in u32 words:
 *
 *     cells, and unless that is 0:
 *     for each cell     position, sequences, 0, 2 or 3 words for M-RoPE, and each sequence's id
 *     transposed, layers, and in newer versions the sizes of two rotations
 *     each layer's K    type, a row's bytes (u64), and the rows
 *     each layer's V    the same; if transposed, type, a number's bytes, a row's numbers, and
 * columns
 *
 * MLA has no V. Nothing says which variant a state has, so each is tried until all sizes add up. */
#include "transpose.h"

#include <stdlib.h>
#include <string.h>

enum { WORD = sizeof(uint32_t), TENSOR_HEADER = 3 * WORD, MOST_SEQUENCES = 256, MOST_TYPES = 256 };
/* GGUF's numbers. A quantised V needs flash attention. */
enum { F32 = 0, F16 = 1, BF16 = 30 };
static const size_t lost = SIZE_MAX / 2; /* a place past any state */

typedef struct state {
    uint8_t *bytes;
    size_t size;
} state;

typedef struct stream {
    size_t cells, layers, flag_at, values_at, end;
} stream;

static size_t word_at(state self, size_t at) {
    uint32_t word = UINT32_MAX;
    if (at + WORD <= self.size) memcpy(&word, self.bytes + at, WORD);
    return word;
}

static size_t row_bytes(state self, size_t at, bool transposed) {
    const size_t first = word_at(self, at + WORD), second = word_at(self, at + 2UL * WORD);
    return transposed ? first * second : second ? 0 : first;
}

static size_t skip_cells(state self, size_t at, size_t cells, size_t extra_words) {
    for (size_t i = 0; i < cells; i++) {
        const size_t sequences = word_at(self, at + WORD);
        if (!sequences || sequences > MOST_SEQUENCES) return lost;
        at += (2 + extra_words + sequences) * WORD;
    }
    return at;
}

static size_t skip_tensors(state self, size_t at, const stream *own, bool transposed) {
    const size_t type = word_at(self, at);
    for (size_t i = 0; i < own->layers; i++) {
        const size_t row = row_bytes(self, at, transposed);
        if (type >= MOST_TYPES || word_at(self, at) != type || !row || row > self.size / own->cells)
            return lost;
        at += TENSOR_HEADER + own->cells * row;
    }
    return at <= self.size ? at : lost;
}

static bool read_stream(state self, size_t at, stream *own) {
    static const size_t extra_words[] = {0, 2, 3}, header_words[] = {4, 2};
    *own = (stream){.cells = word_at(self, at), .end = at + WORD};
    for (size_t i = 0; own->cells && i < 6; i++) {
        own->flag_at = skip_cells(self, at + WORD, own->cells, extra_words[i / 2]);
        own->layers = word_at(self, own->flag_at + WORD);
        const size_t transposed = word_at(self, own->flag_at);
        own->values_at = skip_tensors(self, own->flag_at + header_words[i % 2] * WORD, own, false);
        if (transposed > 1 || own->values_at == lost) continue;
        own->end = skip_tensors(self, own->values_at, own, transposed);
        if (own->end == lost) own->end = own->values_at;
        return true;
    }
    return !own->cells;
}

/* In bands, so that both sides stay in the CPU's cache. */
static inline void transpose(const uint8_t *from, uint8_t *to, size_t rows, size_t columns,
                             size_t number) {
    enum { BAND = 32 };
    for (size_t band = 0; band < rows; band += BAND) {
        const size_t end = band + BAND < rows ? band + BAND : rows;
        for (size_t column = 0; column < columns; column++) {
            for (size_t row = band; row < end; row++)
                memcpy(to + (column * rows + row) * number,
                       from + (row * columns + column) * number, number);
        }
    }
}

static bool lay_out_stream(state self, const stream *own, bool transposed) {
    if (!own->cells || word_at(self, own->flag_at) == transposed) return true;
    const size_t type = word_at(self, own->values_at), number = type == F32 ? 4 : 2;
    if (own->values_at < own->end && type != F32 && type != F16 && type != BF16) return false;
    uint8_t *copy = malloc(own->end - own->values_at + 1); /* only one layer of it is touched */
    if (!copy) return false;
    memcpy(self.bytes + own->flag_at, &(uint32_t){transposed}, WORD);
    for (size_t at = own->values_at; at < own->end;) {
        const size_t row = row_bytes(self, at, !transposed), width = row / number;
        const uint32_t sizes[] = {transposed ? number : row, transposed ? width : 0};
        memcpy(self.bytes + at + WORD, sizes, sizeof sizes);
        uint8_t *numbers = self.bytes + at + TENSOR_HEADER;
        memcpy(copy, numbers, own->cells * row);
        const size_t rows = transposed ? own->cells : width,
                     columns = transposed ? width : own->cells;
        if (number == 2) { /* as a constant, for the compiler */
            transpose(copy, numbers, rows, columns, 2);
        } else {
            transpose(copy, numbers, rows, columns, 4);
        }
        at += TENSOR_HEADER + own->cells * row;
    }
    free(copy);
    return true;
}

// NOLINTNEXTLINE(readability-non-const-parameter): it is written through `self`
__attribute__((visibility("default"))) bool kvskim_lay_out_values(uint8_t *caches, size_t bytes,
                                                                  bool transposed) {
    const state self = {caches, bytes};
    bool found = false;
    for (size_t at = 0, streams; (streams = word_at(self, at)) && streams <= MOST_SEQUENCES;) {
        stream own = {.end = at + WORD};
        for (size_t i = 0; i < streams; i++) {
            if (!read_stream(self, own.end, &own) || !lay_out_stream(self, &own, transposed))
                return found;
        }
        found = true;
        at = own.end;
    }
    return found;
}
