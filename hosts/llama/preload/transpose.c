/* Without flash attention llama.cpp stores V transposed, and a context refuses saved state in the
 * other layout. The preloaded library exports this for Python.
 *
 * A saved KV cache is a count of streams, and then for each, in u32 words:
 *
 *     cells, and unless that is 0:
 *     for each cell     position, sequences, 0, 2 or 3 words for M-RoPE, and each sequence's id
 *     transposed, layers, and in newer versions the sizes of two rotations
 *     each layer's K    type, a row's bytes (u64), and the rows
 *     each layer's V    the same; if transposed, type, a number's bytes, a row's numbers, and
 * columns
 *
 * MLA has no V. Nothing says which variant a state has, or where among its header and its
 * recurrent layers a cache starts. So each is tried, until all the sizes add up. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include "util/controls.h"

enum { WORD = sizeof(uint32_t), TENSOR_HEADER = 3 * WORD, MOST_SEQUENCES = 256, MOST_TYPES = 256 };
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

/* 0 for a quantised type, whose V needs flash attention. The others' are GGUF's numbers. */
static size_t number_bytes(size_t type) {
    enum { F32 = 0, F16 = 1, BF16 = 30 };
    return type == F32 ? 4 : type == F16 || type == BF16 ? 2 : 0;
}

/* 0 if no tensor starts there. */
static size_t row_bytes(state self, size_t at, bool transposed) {
    const size_t first = word_at(self, at + WORD), second = word_at(self, at + 2UL * WORD);
    if (!transposed) return second ? 0 : first;
    return first == number_bytes(word_at(self, at)) ? first * second : 0;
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
        if (transposed > 1 || own->layers + own->cells < 2 || own->values_at == lost) continue;
        own->end = skip_tensors(self, own->values_at, own, transposed);
        /* The start of the next cache can pass for a tensor's header. */
        const size_t next_cells = word_at(self, own->values_at + WORD);
        if (own->end == lost ||
            (next_cells == own->cells && next_cells > 2 &&
             skip_cells(self, own->values_at + 2UL * WORD, next_cells, 0) != lost))
            own->end = own->values_at;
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
    const size_t number = number_bytes(word_at(self, own->values_at));
    if (own->values_at < own->end && !number) return false;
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

typedef struct cache {
    size_t start, end, cells; /* no cells if there is none at its start */
} cache;

static cache read_cache(state self, size_t at) {
    const size_t streams = word_at(self, at);
    cache found = {at, at + WORD, 0};
    for (size_t i = 0; streams <= MOST_SEQUENCES && i < streams; i++) {
        stream own;
        if (!read_stream(self, found.end, &own)) return (cache){0};
        found.end = own.end;
        found.cells += own.cells;
    }
    return found;
}

/* Beyond other data, only an indexer's cache can follow, which has the same cells. Small numbers in
 * that data could pass for a cache of a cell or so. */
static bool can_follow(cache last, cache next) {
    return next.cells &&
           (!last.cells || next.start == last.end || (next.cells == last.cells && next.cells > 1));
}

/* Rewrites in place the KV caches in a context's or a sequence's state, or in the file of one.
 * Returns whether it found any. */
EXPORTED bool kvskim_lay_out_values(void *saved, size_t bytes, bool transposed) {
    const state self = {saved, bytes};
    cache last = {0};
    /* A count of streams ends in a zero byte, and few other numbers do. */
    for (size_t at = 0; at + WORD <= bytes;) {
        const uint8_t *zero = memchr(self.bytes + at + WORD - 1, 0, bytes - at - WORD + 1);
        if (!zero) break;
        at = zero - self.bytes - (WORD - 1);
        const cache next = read_cache(self, at++);
        if (!can_follow(last, next)) continue;
        for (stream own = {.end = next.start + WORD}; own.end < next.end;) {
            read_stream(self, own.end, &own);
            if (!lay_out_stream(self, &own, transposed)) return false;
        }
        last = next;
        at = next.end;
    }
    return last.cells;
}
